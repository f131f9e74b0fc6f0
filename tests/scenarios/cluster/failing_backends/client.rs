//! Single requests in each protocol. None is repeated, so every failure counts.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream, UdpSocket},
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use nearside_lab::Host;
use socket2::{Domain, Socket, Type};

use super::{backend::Backend, cell::Protocol};

/// A single request. Each method that sends it returns the node of the backend that served it, or
/// `None` on a failure.
pub struct Request<'a> {
    pub protocol: Protocol,
    pub to: SocketAddr,
    /// The path, or the name to look up.
    pub word: &'a str,
    pub timeout: Duration,
    /// Where to look for a one-way datagram.
    pub backends: &'a [Backend],
}

impl Request<'_> {
    pub fn send_from(&self, client: &Host) -> Option<usize> {
        self.send_from_new(self.new_socket(client))
    }

    pub fn new_socket(&self, client: &Host) -> Socket {
        let kind = if self.protocol == Protocol::Http { Type::STREAM } else { Type::DGRAM };
        client.socket(Domain::IPV4, kind)
    }

    pub fn send_from_new(&self, socket: Socket) -> Option<usize> {
        if self.protocol != Protocol::Http {
            socket.connect(&self.to.into()).ok()?;
            return self.send_on(&socket.into());
        }
        let deadline = Instant::now() + self.timeout;
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        socket.connect_timeout(&self.to.into(), self.timeout).ok()?;
        let mut stream = TcpStream::from(socket);
        stream.set_read_timeout(Some(deadline.checked_duration_since(Instant::now())?)).ok()?;
        let request = format!("GET /{} HTTP/1.1\r\nHost: lab\r\n\r\n", self.word);
        stream.write_all(request.as_bytes()).ok()?;
        let mut response = [0; 128];
        let length = stream.read(&mut response).ok()?;
        response.starts_with(b"HTTP/1.1 200").then(|| response[length - 1].into())
    }

    pub fn send_on(&self, socket: &UdpSocket) -> Option<usize> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        let name = format!("{}-{}", self.word, SERIAL.fetch_add(1, Relaxed));
        let question = [&[name.len() as u8], name.as_bytes(), b"\0\0\x01\0\x01"].concat();
        let deadline = Instant::now() + self.timeout;
        let query = [b"id\x01\0\0\x01\0\0\0\0\0\0", &question[..]].concat();
        socket.send(&query).ok()?;
        loop {
            let left = deadline.checked_duration_since(Instant::now())?;
            if self.protocol == Protocol::OneWay {
                thread::sleep(self.timeout / 5);
                match self.backends.iter().position(|backend| backend.has_received(&query)) {
                    None => continue,
                    node => return node,
                }
            }
            let mut answer = [0; 512];
            socket.set_read_timeout(Some(left)).ok()?;
            let length = socket.recv(&mut answer).ok()?;
            // An answer to an earlier question may come late.
            if let [head @ .., node] = &answer[..length]
                && head.ends_with(&question)
            {
                return Some((*node).into());
            }
        }
    }
}
