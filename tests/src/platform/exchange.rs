//! The HTTP on both sides of a stand-in API proxy: its client's request, and its own request to the
//! API server.

use std::{
    io::{self, BufRead, BufReader, ErrorKind, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use flate2::{Compression, write::GzEncoder};
use rustix::net::{RecvFlags, recv};
use rustls::{ClientConnection, ServerConfig, ServerConnection, StreamOwned};
use serde_json::{Value, json};
use socket2::SockRef;

use crate::{
    ApiRequest, Host,
    api_request::{Upstream, read_request},
};

pub const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Kubernetes' HTTP library compresses a response from this size.
const MIN_COMPRESSED_BYTES: usize = 128 << 10;

/// Serves each connection on a thread of its own, until it is dropped.
pub struct Listener(TcpListener);

impl Listener {
    pub fn start(
        (node, address): (&Host, &str),
        tls: Option<Arc<ServerConfig>>,
        serve: impl Fn(Exchange) -> io::Result<()> + Clone + Send + 'static,
    ) -> Self {
        let listener = node.within(|| TcpListener::bind(address)).unwrap();
        let accepting = listener.try_clone().unwrap();
        thread::spawn(move || {
            while let Ok((socket, _)) = accepting.accept() {
                let (serve, tls) = (serve.clone(), tls.clone());
                thread::spawn(move || serve(Exchange::new(socket, tls)?));
            }
        });
        Self(listener)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

/// One request and its response, which is JSON in chunks. Dropping it without [`Self::end`] breaks
/// the connection.
pub struct Exchange {
    pub request: ApiRequest,
    /// When a watch should end.
    pub due: Instant,
    socket: TcpStream,
    client: Box<dyn Write>,
}

impl Exchange {
    fn new(socket: TcpStream, tls: Option<Arc<ServerConfig>>) -> io::Result<Self> {
        fn read(
            mut client: impl Read + Write + 'static,
        ) -> io::Result<(ApiRequest, Box<dyn Write>)> {
            Ok((read_request(&mut client)?, Box::new(client)))
        }
        socket.set_nodelay(true)?;
        let (request, client) = match (tls, socket.try_clone()?) {
            (Some(tls), plain) => {
                read(StreamOwned::new(ServerConnection::new(tls).unwrap(), plain))
            }
            (None, plain) => read(plain),
        }?;
        let term = Duration::from_secs(request.parameter("timeoutSeconds").parse().unwrap_or(1800));
        Ok(Self { request, due: Instant::now() + term, socket, client })
    }

    pub fn begin(&mut self, code: u16, headers: &str) -> io::Result<()> {
        let fixed = "content-type: application/json\r\ntransfer-encoding: chunked";
        let head = format!("HTTP/1.1 {code} \r\n{fixed}\r\nconnection: close\r\n{headers}\r\n");
        self.client.write_all(head.as_bytes())
    }

    pub fn send(&mut self, event: &Value) -> io::Result<()> {
        self.chunk(format!("{event}\n").as_bytes())
    }

    pub fn end(mut self) -> io::Result<()> {
        self.chunk(&[])
    }

    pub fn answer(mut self, code: u16, headers: &str, body: &Value) -> io::Result<()> {
        let (mut body, mut headers) = (body.to_string().into_bytes(), headers.to_string());
        if body.len() >= MIN_COMPRESSED_BYTES && self.request.header("accept-encoding").is_some() {
            let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
            encoder.write_all(&body)?;
            body = encoder.finish()?;
            headers.push_str("content-encoding: gzip\r\n");
        }
        self.begin(code, &headers)?;
        self.chunk(&body)?;
        self.end()
    }

    pub fn refuse(self, code: u16, headers: &str, message: &str) -> io::Result<()> {
        self.answer(code, headers, &json!({ "kind": "Status", "code": code, "message": message }))
    }

    pub fn has_client_left(&self) -> bool {
        let peeked = recv(&self.socket, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        peeked != Err(rustix::io::Errno::AGAIN)
    }

    fn chunk(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.client
            .write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }
}

/// The API server's response.
pub struct Answer {
    pub code: u16,
    /// The whole line of the `Audit-Id` header.
    pub audit_id: String,
    body: BufReader<StreamOwned<ClientConnection, TcpStream>>,
    line: Vec<u8>,
}

impl Answer {
    pub fn to(upstream: &Upstream, mut request: ApiRequest) -> io::Result<Self> {
        request.set_header("accept", "application/json");
        request.set_header("accept-encoding", "identity");
        let (mut body, mut head) = (BufReader::new(upstream.send(request, "1.0")?), String::new());
        while !head.ends_with("\r\n\r\n") && body.read_line(&mut head)? > 0 {}
        let code = head.split(' ').nth(1).and_then(|code| code.parse().ok()).unwrap_or(502);
        let audit_id = head.split_inclusive('\n').find(|line| line.starts_with("Audit-Id"));
        Ok(Self { code, audit_id: audit_id.unwrap_or_default().into(), body, line: Vec::new() })
    }

    pub fn json(self) -> Value {
        let mut values = serde_json::Deserializer::from_reader(self.body).into_iter();
        values.next().and_then(Result::ok).unwrap_or_default()
    }

    /// Waits briefly for a watch's next event. The end of the watch is an error.
    pub fn next_event(&mut self) -> io::Result<Option<Value>> {
        self.body.get_ref().sock.set_read_timeout(Some(POLL_INTERVAL))?;
        match self.body.read_until(b'\n', &mut self.line) {
            Ok(_) => Ok(Some(serde_json::from_slice(&std::mem::take(&mut self.line))?)),
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }
}
