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

use socket2::SockRef;

use crate::{
    ApiRequest, Site,
    api_request::{Upstream, read_request},
    eventually,
};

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
