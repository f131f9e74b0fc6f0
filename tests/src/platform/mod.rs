//! Stand-ins for the edge platforms' API proxies, which listen on each node's loopback.

mod meta_server;
mod yurt_hub;

use std::{
    collections::BTreeMap,
    io::{self, BufRead, BufReader, ErrorKind, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;
use socket2::SockRef;

use crate::{
    ApiRequest, Host,
    api_request::{Upstream, read_request},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Platform {
    YurtHub,
    MetaServer,
}

impl Platform {
    /// Returns the platform that `LAB_PLATFORM` names, which every site of this run is then behind.
    pub(crate) fn of_this_run() -> Option<Self> {
        let name = std::env::var("LAB_PLATFORM").ok()?;
        let known = [Self::YurtHub, Self::MetaServer].into_iter();
        Some(known.into_iter().find(|known| format!("{known:?}") == name).expect("a platform"))
    }

    pub(crate) fn address(self) -> &'static str {
        match self {
            Self::YurtHub => "127.0.0.1:10261",
            Self::MetaServer => "127.0.0.1:10550",
        }
    }
}

pub struct PlatformProxy {
    listener: TcpListener,
    shared: Arc<Shared>,
}

struct Shared {
    upstream: Upstream,
    is_online: AtomicBool,
    /// Incrementing this ends all open watches.
    watch_generation: AtomicUsize,
    watches_begun: AtomicUsize,
    /// The cached objects, keyed by resource and then by namespace and name.
    store: Mutex<BTreeMap<String, BTreeMap<String, Value>>>,
    /// For each resource, the selectors of the one list that YurtHub caches.
    cached_selectors: Mutex<BTreeMap<String, [String; 2]>>,
}

impl PlatformProxy {
    pub(crate) fn start(platform: Platform, node: &Host, upstream: Upstream) -> Self {
        let listener = node.within(|| TcpListener::bind(platform.address())).unwrap();
        let (watch_generation, watches_begun, store, cached_selectors) = Default::default();
        let is_online = AtomicBool::new(true);
        let shared = Arc::new(Shared {
            upstream,
            is_online,
            watch_generation,
            watches_begun,
            store,
            cached_selectors,
        });
        let (accepting, state) = (listener.try_clone().unwrap(), shared.clone());
        thread::spawn(move || {
            while let Ok((client, _)) = accepting.accept() {
                let state = state.clone();
                thread::spawn(move || {
                    let exchange = Exchange::new(&state, &client)?;
                    match platform {
                        Platform::YurtHub => yurt_hub::serve(exchange),
                        Platform::MetaServer => meta_server::serve(exchange),
                    }
                });
            }
        });
        Self { listener, shared }
    }

    /// Cuts the link to the API server. Open watches stay open, but get no more events.
    pub fn go_offline(&self) {
        self.shared.is_online.store(false, Relaxed);
    }

    pub fn go_online(&self) {
        self.shared.is_online.store(true, Relaxed);
        self.shared.watch_generation.fetch_add(1, Relaxed);
    }

    pub fn lose_store(&self) {
        self.shared.store.lock().unwrap().clear();
    }

    pub fn watches_begun(&self) -> usize {
        self.shared.watches_begun.load(Relaxed)
    }
}

impl Drop for PlatformProxy {
    fn drop(&mut self) {
        self.shared.watch_generation.fetch_add(1, Relaxed);
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

/// One request and its answer.
struct Exchange<'a> {
    shared: &'a Shared,
    client: &'a TcpStream,
    request: ApiRequest,
    watch_generation: usize,
    due: Instant,
}

impl<'a> Exchange<'a> {
    fn new(shared: &'a Shared, client: &'a TcpStream) -> io::Result<Self> {
        let mut request = read_request(client)?;
        request.set_header("accept", "application/json");
        request.set_header("accept-encoding", "identity");
        let term = Duration::from_secs(request.parameter("timeoutSeconds").parse().unwrap_or(0));
        Ok(Self {
            shared,
            client,
            request,
            watch_generation: shared.watch_generation.load(Relaxed),
            due: Instant::now() + term,
        })
    }

    fn is_online(&self) -> bool {
        self.shared.is_online.load(Relaxed)
    }

    fn selectors(&self) -> [String; 2] {
        ["labelSelector", "fieldSelector"].map(|name| self.request.parameter(name))
    }

    fn with_store<T>(&self, work: impl FnOnce(&mut BTreeMap<String, Value>) -> T) -> T {
        work(self.shared.store.lock().unwrap().entry(self.request.resource().into()).or_default())
    }

    fn remember(&self, event: &Value) {
        self.with_store(|store| match event["type"].as_str() {
            Some("ADDED" | "MODIFIED") => {
                store.insert(key(&event["object"]), event["object"].clone())
            }
            Some("DELETED") => store.remove(&key(&event["object"])),
            _ => None,
        });
    }

    /// Forwards a request to the API server, and returns the response's head and a reader for its
    /// body.
    fn ask(&self, request: &ApiRequest) -> io::Result<(String, impl BufRead + use<>)> {
        let mut answer = BufReader::new(self.shared.upstream.send(request.clone(), "1.0")?);
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && answer.read_line(&mut head)? > 0 {}
        answer.get_ref().sock.set_read_timeout(request.is_watch().then_some(POLL_INTERVAL))?;
        Ok((head, answer))
    }

    fn begin(&mut self, status: &str, headers: &str) -> io::Result<()> {
        self.shared.watches_begun.fetch_add(self.request.is_watch().into(), Relaxed);
        write!(self.client, "HTTP/1.0 {status}\r\ncontent-type: application/json\r\n{headers}\r\n")
    }

    fn send(&mut self, value: &Value) -> io::Result<()> {
        self.client.write_all(format!("{value}\n").as_bytes())
    }

    /// Forwards watch events while the link is up, and then stays silent until the watch times out.
    fn relay(
        &mut self,
        events: Option<impl BufRead>,
        filter: fn(&Self, &mut Value),
    ) -> io::Result<()> {
        let (mut events, mut line) = (events, Vec::new());
        while Instant::now() < self.due
            && self.watch_generation == self.shared.watch_generation.load(Relaxed)
        {
            let read = events.as_mut().map(|events| events.read_until(b'\n', &mut line));
            match read.filter(|_| self.is_online()) {
                Some(Ok(1..)) => {
                    let mut event: Value = serde_json::from_slice(&std::mem::take(&mut line))?;
                    filter(self, &mut event);
                    self.send(&event)?;
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(_) => break,
                None => {
                    events = None;
                    thread::sleep(POLL_INTERVAL);
                }
            }
        }
        Ok(())
    }
}

fn key(object: &Value) -> String {
    format!("{}/{}", object["metadata"]["namespace"], object["metadata"]["name"])
}

fn status(head: &str) -> &str {
    head.lines().next().and_then(|line| line.split_once(' ')).map_or("502 Bad Gateway", |(_, s)| s)
}

fn read_json(answer: impl BufRead) -> Value {
    serde_json::Deserializer::from_reader(answer)
        .into_iter()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default()
}

fn redirect_api_service(object: &mut Value, (ip, port): (&str, u16)) {
    if key(object) == r#""default"/"kubernetes""# && object.get("endpoints").is_some() {
        object["endpoints"] = serde_json::json!([{ "addresses": [ip] }]);
        object["ports"][0]["port"] = port.into();
    }
}
