//! The HTTP health endpoints. `/healthz`, `/livez` and each Service's `healthCheckNodePort` answer
//! as kube-proxy's do, and `/readyz` is for the agent's own readiness probe.
//!
//! They are served on a thread of their own, so that a busy event loop cannot delay an answer.

use std::{
    collections::BTreeMap,
    future::ready,
    io,
    net::{Ipv6Addr, SocketAddr},
    sync::mpsc,
    thread,
    time::Duration,
};

use http::{Response, StatusCode};
use ipnet::IpNet;
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::{
    runtime::{self, Handle},
    sync::{oneshot, watch},
    time::Instant,
};

use crate::{
    admin::http_server::{self, Server, not_found},
    cluster::{Name, Service},
};

/// kube-proxy's health port. A disabled agent leaves it free, so that kube-proxy can take over.
pub const KUBE_PROXY_PORT: u16 = 10_256;

/// How long a change may stay unapplied, or the event loop may stay on one event, before the agent
/// counts as stuck.
const STUCK_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Default)]
pub struct Condition {
    /// Whether a change is still waiting because it could not be written to the maps.
    pub is_behind: bool,
    /// Whether the kernel lacks a program, a pin or the table, and the agent has not mended that.
    pub is_damaged: bool,
    pub node_is_leaving: bool,
}

/// How far the agent has got with writing the cluster state to the maps.
#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    /// There has been no pass over the maps yet. The agent is live, but not ready.
    #[default]
    Starting,
    /// The last pass wrote every change.
    InSync,
    /// Every pass since this time has left a change unwritten. The agent stops being live once
    /// that has lasted for [`STUCK_TIMEOUT`].
    Behind { since: Instant },
    /// nearside is disabled on this node. The agent reports ready, so that a rollout that
    /// disables it can finish.
    Disabled,
}

#[derive(Default)]
struct Status {
    phase: Phase,
    /// When the last pass over the maps ended. It is the Unix epoch until the first pass.
    last_updated: Timestamp,
    /// When the event loop last began an iteration. It is `None` if there is no event loop yet.
    heartbeat: Option<Instant>,
    is_damaged: bool,
    node_is_leaving: bool,
    /// A moment on the monotonic clock, and the age that the cluster state had at that moment.
    /// The current age follows from these, so a later step of the wall clock does not affect it.
    data_age: Option<(Instant, Duration)>,
    /// For each `healthCheckNodePort`, the Service and the number of its ready endpoints here.
    checks: BTreeMap<u16, (Name, usize)>,
}

pub struct Healthz {
    status: watch::Sender<Status>,
    runtime: Handle,
    _keeps_thread: oneshot::Sender<()>,
    _servers: Vec<Server>,
    check_servers: BTreeMap<u16, Server>,
    node_port_ranges: Vec<IpNet>,
}

impl Healthz {
    pub fn start(addresses: &[SocketAddr], node_port_ranges: Vec<IpNet>) -> io::Result<Self> {
        let (status, current) = watch::channel(Status::default());
        let (_keeps_thread, alive) = oneshot::channel();
        let runtime = start_thread(alive)?;
        let _on_that_thread = runtime.enter();
        let answer = move |path: &str| ready(current.borrow().probe(path));
        let serve = |&address| Server::start(address, Vec::new(), answer.clone());
        let _servers = addresses.iter().map(serve).collect();
        let (runtime, check_servers) = (runtime.clone(), BTreeMap::new());
        Ok(Self { status, runtime, _keeps_thread, _servers, check_servers, node_port_ranges })
    }

    /// After the first call, the agent is live only while the calls keep coming.
    pub fn note_heartbeat(&self) {
        self.status.send_modify(|status| status.heartbeat = Some(Instant::now()));
    }

    /// Records the result of a pass over the maps.
    pub fn set_condition(&self, condition: Condition) {
        self.status.send_modify(|status| {
            status.phase = match (condition.is_behind, status.phase) {
                (false, _) => Phase::InSync,
                (true, Phase::Behind { since }) => Phase::Behind { since },
                (true, _) => Phase::Behind { since: Instant::now() },
            };
            status.last_updated = Timestamp::now();
            status.is_damaged = condition.is_damaged;
            status.node_is_leaving = condition.node_is_leaving;
        });
    }

    pub fn set_disabled(&self) {
        self.status.send_modify(|status| status.phase = Phase::Disabled);
    }

    pub fn is_healthy(&self) -> bool {
        self.status.borrow().is_healthy()
    }

    pub fn data_age(&self) -> Option<Duration> {
        self.status.borrow().data_age()
    }

    /// Records that the cluster state was current at `moment`.
    pub fn set_synced_at(&self, moment: std::time::Instant) {
        self.status.send_modify(|status| status.data_age = Some((moment.into(), Duration::ZERO)));
    }

    /// Sets the data's age from a wall-clock time, such as the snapshot's. If that time is in the
    /// future, the age is unknown.
    pub fn set_data_time(&self, time: Timestamp) {
        let age = Duration::try_from(Timestamp::now().duration_since(time)).ok();
        self.status.send_modify(|status| status.data_age = age.map(|age| (Instant::now(), age)));
    }

    pub fn set_checks<'a>(&mut self, checks: impl Iterator<Item = (u16, &'a Service, usize)>) {
        let checks: BTreeMap<_, _> =
            checks.map(|(port, service, count)| (port, (service.name.clone(), count))).collect();
        self.check_servers.retain(|port, _| checks.contains_key(port));
        let _on_the_servers_thread = self.runtime.enter();
        for &port in checks.keys() {
            self.check_servers.entry(port).or_insert_with(|| {
                let (current, ranges) = (self.status.subscribe(), self.node_port_ranges.clone());
                let answer = move |_: &str| ready(current.borrow().check(port));
                Server::start((Ipv6Addr::UNSPECIFIED, port).into(), ranges, answer)
            });
        }
        self.status.send_modify(|status| status.checks = checks);
    }
}

/// Starts a runtime on a new thread, which ends when the sender of `alive` is dropped.
fn start_thread(alive: oneshot::Receiver<()>) -> io::Result<Handle> {
    let (sender, handle) = mpsc::channel();
    let run = move || match runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => {
            let _ = sender.send(Ok(runtime.handle().clone()));
            let _ = runtime.block_on(alive);
        }
        Err(error) => drop(sender.send(Err(error))),
    };
    thread::Builder::new().name("healthz".into()).spawn(run)?;
    handle.recv().map_err(io::Error::other)?
}

impl Status {
    fn is_live(&self) -> bool {
        let is_too_old = |moment: Instant| moment.elapsed() >= STUCK_TIMEOUT;
        !self.heartbeat.is_some_and(is_too_old)
            && !matches!(self.phase, Phase::Behind { since } if is_too_old(since))
    }

    fn is_healthy(&self) -> bool {
        let has_synced = matches!(self.phase, Phase::InSync | Phase::Behind { .. });
        has_synced && self.is_live() && !self.is_damaged
    }

    fn data_age(&self) -> Option<Duration> {
        self.data_age.map(|(at, age)| at.elapsed() + age)
    }

    fn probe(&self, path: &str) -> Response<String> {
        let mut body = json!({
            "lastUpdated": self.last_updated,
            "currentTime": Timestamp::now(),
            "healthy": self.is_live(),
            "dataAgeSeconds": self.data_age().map(|age| age.as_secs()),
        });
        match path {
            "/livez" => respond(self.is_live(), &body),
            "/readyz" => respond(self.is_healthy() || self.phase == Phase::Disabled, &body),
            "/healthz" => {
                let is_healthy = self.is_healthy();
                (body["healthy"], body["nodeEligible"]) =
                    (is_healthy.into(), (!self.node_is_leaving).into());
                respond(is_healthy && !self.node_is_leaving, &body)
            }
            _ => not_found(),
        }
    }

    fn check(&self, port: u16) -> Response<String> {
        let Some((service, count)) = self.checks.get(&port) else { return not_found() };
        let (namespace, name) = service.parts();
        let body = json!({
            "service": { "namespace": namespace, "name": name },
            "localEndpoints": count,
            "serviceProxyHealthy": self.is_healthy(),
        });
        let mut response = respond(*count > 0 && self.is_healthy(), &body);
        response.headers_mut().insert("x-load-balancing-endpoint-weight", (*count).into());
        response
    }
}

fn respond(is_ok: bool, body: &Value) -> Response<String> {
    let status = if is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    http_server::respond(status, "application/json", format!("{body}\n"))
}

#[cfg(test)]
mod tests {
    use std::{
        io::{Read, Write},
        net::{TcpListener, TcpStream},
    };

    use super::*;

    fn codes(health: &Healthz) -> [u16; 2] {
        ["/livez", "/healthz"].map(|path| health.status.borrow().probe(path).status().as_u16())
    }

    /// The request blocks the test's runtime, as a long pass blocks the event loop's.
    #[tokio::test]
    async fn livez_answers_while_the_event_loop_is_busy() {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let _health = Healthz::start(&[address], Vec::new()).unwrap();
        let connect = |_| {
            thread::sleep(Duration::from_millis(10));
            TcpStream::connect(address).ok()
        };
        let (mut stream, mut answer) = ((0..3000).find_map(connect).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(30))).unwrap();
        stream.write_all(b"GET /livez HTTP/1.0\r\n\r\n").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.0 200"), "{answer}");
    }

    #[tokio::test(start_paused = true)]
    async fn the_agent_is_stuck_once_the_event_loop_has_not_come_round_for_a_minute() {
        let health = Healthz::start(&[], Vec::new()).unwrap();
        health.set_condition(Condition::default());
        for (seconds, expected) in [(59, 200), (60, 503), (0, 200)] {
            health.note_heartbeat();
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(codes(&health), [expected; 2]);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_agent_is_stuck_once_a_change_has_waited_a_minute() {
        let health = Healthz::start(&[], Vec::new()).unwrap();
        assert_eq!(codes(&health), [200, 503]);
        for (is_behind, seconds, expected) in
            [(false, 600, 200), (true, 59, 200), (true, 1, 503), (false, 0, 200)]
        {
            health.set_condition(Condition { is_behind, ..Condition::default() });
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(codes(&health), [expected; 2]);
        }
    }
}
