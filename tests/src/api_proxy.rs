//! An API proxy in front of the real API server, which fails in the ways that a scenario asks for.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use rustls::{
    ClientConfig, ClientConnection, RootCertStore, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};
use socket2::SockRef;

use crate::{ApiServer, Site, eventually};

#[derive(Clone, Debug)]
pub struct ApiRequest {
    /// The path and the query.
    pub target: String,
    headers: Vec<(String, String)>,
}

impl ApiRequest {
    /// Whether this is a list request for `resource`, such as `services`.
    pub fn lists(&self, resource: &str) -> bool {
        self.target.contains(&format!("/{resource}?")) && !self.is_watch()
    }

    pub fn watches(&self, resource: &str) -> bool {
        self.target.contains(&format!("/{resource}?")) && self.is_watch()
    }

    pub fn is_watch(&self) -> bool {
        self.target.contains("watch=true")
    }

    pub fn resource(&self) -> &str {
        self.target.split('?').next().and_then(|path| path.rsplit('/').next()).unwrap()
    }

    /// Returns a query parameter, or an empty string if the request lacks it.
    pub fn parameter(&self, name: &str) -> String {
        let query = self.target.split_once('?').map_or("", |(_, query)| query);
        let found = form_urlencoded::parse(query.as_bytes()).find(|(key, _)| key == name);
        found.map(|(_, value)| value.into()).unwrap_or_default()
    }

    pub fn set_parameter(&mut self, name: &str, value: &str) {
        let prefix = format!("{name}=");
        let others = self.target.split('&').filter(|part| !part.starts_with(&prefix));
        self.target = format!("{}&{prefix}{value}", Vec::from_iter(others).join("&"));
    }

    /// Returns a header's value. `name` must be in lower case.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn set_header(&mut self, name: &str, value: &str) {
        self.headers.retain(|(key, _)| key != name);
        self.headers.push((name.into(), value.into()));
    }
}

pub enum Verdict {
    /// Forward the request, with any changes that the rule has made, to the API server.
    Pass,
    /// Hold the request, and call the rule again shortly.
    Hold,
    /// Answer with this status line and these headers, and no body.
    Refuse(&'static str),
    /// Forward the response's headers, then send nothing more and never close.
    Stall,
}

type Rule = Box<dyn FnMut(&mut ApiRequest) -> Verdict + Send>;

struct Shared {
    upstream: Upstream,
    rule: Mutex<Rule>,
    requests: Mutex<Vec<ApiRequest>>,
    /// The connections are stored so that they stay open after their threads end.
    connections: Mutex<Vec<Arc<TcpStream>>>,
    is_closed: AtomicBool,
}

/// The proxy speaks plain HTTP, as the edge platforms' API proxies do, with one request per
/// connection.
pub struct ApiProxy {
    listener: TcpListener,
    shared: Arc<Shared>,
}

impl ApiProxy {
    pub const FLAGS: [&str; 2] = ["--api-server", "http://10.0.0.1:8001"];

    pub fn start(site: &Site) -> Self {
        let shared = Arc::new(Shared {
            upstream: Upstream::new(site.api_server()),
            rule: Mutex::new(Box::new(|_| Verdict::Pass)),
            requests: Mutex::default(),
            connections: Mutex::default(),
            is_closed: AtomicBool::new(false),
        });
        let listener = TcpListener::bind(Self::FLAGS[1].trim_start_matches("http://")).unwrap();
        let (accepting, state) = (listener.try_clone().unwrap(), shared.clone());
        thread::spawn(move || {
            while let Ok((stream, _)) = accepting.accept() {
                let (stream, state) = (Arc::new(stream), state.clone());
                state.connections.lock().unwrap().push(stream.clone());
                thread::spawn(move || state.serve(&stream));
            }
        });
        Self { listener, shared }
    }

    /// Sets the rule that decides what happens to each request from now on, including held ones.
    pub fn set_rule(&self, rule: impl FnMut(&mut ApiRequest) -> Verdict + Send + 'static) {
        *self.shared.rule.lock().unwrap() = Box::new(rule);
    }

    pub fn pass_all(&self) {
        self.set_rule(|_| Verdict::Pass);
    }

    /// Closes every connection.
    pub fn cut(&self) {
        for connection in self.shared.connections.lock().unwrap().drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    /// Counts the matching requests so far, as the agent sent them and before the rule changed
    /// them.
    pub fn count(&self, wanted: impl Fn(&ApiRequest) -> bool) -> usize {
        self.shared.requests.lock().unwrap().iter().filter(|request| wanted(request)).count()
    }

    pub fn forget_requests(&self) {
        self.shared.requests.lock().unwrap().clear();
    }

    /// Waits until at least `count` matching requests have arrived.
    #[track_caller]
    pub fn wait_for_requests(&self, count: usize, wanted: impl Fn(&ApiRequest) -> bool) {
        eventually(&format!("{count} such requests"), || {
            let seen = self.count(&wanted);
            if seen >= count { Ok(()) } else { Err(seen) }
        });
    }
}

impl Drop for ApiProxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, Ordering::Relaxed);
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.cut();
    }
}

impl Shared {
    fn serve(&self, mut client: &TcpStream) -> io::Result<()> {
        let original = read_request(client)?;
        let mut request = original.clone();
        let mut verdict = self.rule.lock().unwrap()(&mut request);
        // The request is recorded after the rule has run, so a scenario that sees it knows which
        // rule applied.
        self.requests.lock().unwrap().push(original);
        while matches!(verdict, Verdict::Hold) && !self.is_closed.load(Ordering::Relaxed) {
            thread::sleep(Duration::from_millis(20));
            verdict = self.rule.lock().unwrap()(&mut request);
        }
        match verdict {
            Verdict::Hold => {}
            Verdict::Pass => drop(io::copy(&mut self.forward(request)?, &mut client)),
            Verdict::Refuse(head) => {
                write!(client, "HTTP/1.1 {head}\r\nconnection: close\r\n\r\n")?
            }
            Verdict::Stall => {
                let mut answer = BufReader::new(self.forward(request)?);
                let mut head = String::new();
                while !head.ends_with("\r\n\r\n") && answer.read_line(&mut head)? > 0 {}
                return client.write_all(head.as_bytes());
            }
        }
        client.shutdown(Shutdown::Both)
    }

    fn forward(&self, request: ApiRequest) -> io::Result<impl Read> {
        self.upstream.send(request, "1.1")
    }
}

/// A TLS client for forwarding requests to the real API server.
pub(crate) struct Upstream(Arc<ClientConfig>);

impl Upstream {
    pub fn new(api_server: &ApiServer) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(api_server.certificate()).unwrap()).unwrap();
        let tls = ClientConfig::builder_with_provider(crate::api_server::crypto());
        let tls = tls.with_safe_default_protocol_versions().unwrap();
        Self(tls.with_root_certificates(roots).with_no_client_auth().into())
    }

    pub fn send(
        &self,
        mut request: ApiRequest,
        http_version: &str,
    ) -> io::Result<StreamOwned<ClientConnection, TcpStream>> {
        let socket = TcpStream::connect(ApiServer::URL.trim_start_matches("https://"))?;
        let session = ClientConnection::new(self.0.clone(), socket.peer_addr()?.ip().into());
        let mut server = StreamOwned::new(session.unwrap(), socket);
        request.set_header("connection", "close");
        let headers = request.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n"));
        let headers = String::from_iter(headers);
        let head = format!("GET {} HTTP/{http_version}\r\n{headers}\r\n", request.target);
        server.write_all(head.as_bytes())?;
        Ok(server)
    }
}

pub(crate) fn read_request(client: &TcpStream) -> io::Result<ApiRequest> {
    let mut lines = BufReader::new(client).lines().map_while(Result::ok);
    let first = lines.next().ok_or(io::ErrorKind::UnexpectedEof)?;
    let headers = lines.map_while(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
    });
    Ok(ApiRequest { target: first.split(' ').nth(1).unwrap().into(), headers: headers.collect() })
}
