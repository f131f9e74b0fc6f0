//! Runs one cell on one side: its requests, its sessions and its kubelets.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::Mutex,
    thread::{self, Scope, ScopedJoinHandle},
    time::{Duration, Instant},
};

use nearside_lab::{Site, eventually, pod_reference};
use serde_json::{Value, json};
use socket2::Socket;

use super::{
    backend::{Backend, WORK},
    cell::{Cell, Fault, NODES, Protocol},
    client::Request,
    side::Side,
};

pub const FAULT_AT: Duration = Duration::from_secs(2);
const COUNT_FROM: Duration = Duration::from_secs(7);
const LENGTH: Duration = Duration::from_secs(25);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(3);
/// A readiness probe's shortest period, with the default timeout and failure threshold. With the
/// default period of 10 s, kube-proxy would use a hung backend for most of the trial.
const PROBE_PERIOD: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const FAILURE_THRESHOLD: u32 = 3;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub requests: u32,
    pub failed: u32,
    pub sessions: u32,
    /// How often a session left a backend that still served and had never been reported unready.
    pub moved: u32,
}

pub struct Trial<'a> {
    pub cell: Cell,
    site: &'a Site,
    side: &'a Side,
    backends: [Backend; NODES],
    is_ready: Mutex<[bool; NODES]>,
    was_unready: Mutex<[bool; NODES]>,
    pub tally: Mutex<Tally>,
}

pub fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}

impl<'a> Trial<'a> {
    pub fn create(site: &'a Site, side: &'a Side, cell: Cell) -> Self {
        let backends = std::array::from_fn(|node| {
            let member = &side.members[node];
            Backend::start(&member.pod, member.backend_ip(&cell), node, cell.protocol)
        });
        let (is_ready, was_unready, tally) =
            (Mutex::new([true; NODES]), Mutex::default(), Mutex::default());
        let trial = Self { cell, site, side, backends, is_ready, was_unready, tally };
        trial.objects([true; NODES]).flatten().for_each(|object| site.apply(object));
        trial
    }

    /// Returns whether each of the cell's Services has affinity. An HTTP session is a client with
    /// affinity, so an HTTP cell needs a second Service.
    fn affinities(&self) -> impl Iterator<Item = bool> + use<> {
        [false].into_iter().chain((self.cell.protocol == Protocol::Http).then_some(true))
    }

    fn objects(&self, is_ready: [bool; NODES]) -> impl Iterator<Item = [Value; 2]> {
        let endpoints = Value::from_iter((0..NODES).map(|node| {
            let ip = self.backends[node].ip;
            json!({
                "addresses": [ip], "nodeName": self.side.members[node].node.name,
                "targetRef": pod_reference(&ip.to_string())["targetRef"],
                "conditions": { "ready": is_ready[node], "serving": is_ready[node] },
            })
        }));
        let objects =
            move |affinity| self.cell.objects(self.side.number, affinity, endpoints.clone());
        self.affinities().map(objects)
    }

    fn request<'b>(&'b self, to: SocketAddr, word: &'b str, timeout: Duration) -> Request<'b> {
        Request { protocol: self.cell.protocol, to, word, timeout, backends: &self.backends }
    }

    pub fn wait_until_served(&self) {
        for (member, affinity) in
            self.side.members.iter().flat_map(|m| self.affinities().map(move |a| (m, a)))
        {
            let request = self.request(
                self.cell.frontend(self.side.number, affinity),
                "start",
                PROBE_TIMEOUT,
            );
            eventually(&format!("{:?} served", self.cell), || {
                request.send_from(&member.client).ok_or(())
            });
        }
    }

    /// Returns the time and the socket of each request. A pod's process makes one socket at a time,
    /// so requests would be delayed if each socket were made only when its request is due.
    pub fn prepare(&self, seed: u64) -> Vec<(Duration, Socket)> {
        let socket = |node: usize| self.work().new_socket(&self.side.members[node].client);
        let schedule = self.cell.schedule(seed, LENGTH).into_iter();
        schedule.map(|(time, node)| (time, socket(node))).collect()
    }

    fn work(&self) -> Request<'_> {
        self.request(self.cell.frontend(self.side.number, false), WORK, CLIENT_TIMEOUT)
    }

    pub fn spawn<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        requests: Vec<(Duration, Socket)>,
        start: Instant,
    ) {
        scope.spawn(move || self.send_requests(scope, requests, start));
        for node in 0..NODES {
            scope.spawn(move || self.hold_a_session(node, start));
            scope.spawn(move || {
                sleep_until(start + FAULT_AT);
                self.backends[node].set_fault(self.cell.fault_on(node));
                if self.cell.is_online {
                    self.report_readiness(node, start);
                }
            });
        }
    }

    /// Each request goes out on time, whatever has become of the earlier ones.
    fn send_requests<'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        requests: Vec<(Duration, Socket)>,
        start: Instant,
    ) {
        let mut open = VecDeque::<(Duration, ScopedJoinHandle<()>)>::new();
        for (time, socket) in requests {
            sleep_until(start + time);
            // Requests that outlast their timeout would pile up, and fail on both sides alike.
            open.retain(|(_, request)| !request.is_finished());
            let age = start.elapsed() - open.front().map_or(time, |&(due, _)| due);
            assert!(age < 2 * CLIENT_TIMEOUT, "this machine is too busy for the matrix");
            let request = scope.spawn(move || {
                let has_failed = self.work().send_from_new(socket).is_none();
                if time >= COUNT_FROM {
                    let mut tally = self.tally.lock().unwrap();
                    tally.requests += 1;
                    tally.failed += u32::from(has_failed);
                }
            });
            open.push_back((time, request));
        }
    }

    /// Asks once a second which backend has the session: a connected UDP socket, or for HTTP a
    /// client with affinity.
    fn hold_a_session(&self, node: usize, start: Instant) {
        let (client, is_http) =
            (&self.side.members[node].client, self.cell.protocol == Protocol::Http);
        let request =
            self.request(self.cell.frontend(self.side.number, is_http), "session", CLIENT_TIMEOUT);
        let socket = (!is_http).then(|| client.connect_udp(request.to));
        let mut last = None;
        while start.elapsed() < LENGTH {
            let asked_at = Instant::now();
            let served_by = match &socket {
                Some(socket) => request.send_on(socket),
                None => request.send_from(client),
            };
            if let Some(now) = served_by {
                let mut tally = self.tally.lock().unwrap();
                match last.replace(now) {
                    None => tally.sessions += 1,
                    Some(before) => {
                        tally.moved += u32::from(before != now && self.is_move_needless(before))
                    }
                }
            }
            sleep_until(asked_at + Duration::from_secs(1));
        }
    }

    fn is_move_needless(&self, from: usize) -> bool {
        !matches!(self.cell.fault_on(from), Fault::Killed | Fault::Hung)
            && !self.was_unready.lock().unwrap()[from]
    }

    /// Probes the backend from its node, and writes the slices when its readiness changes.
    fn report_readiness(&self, node: usize, start: Instant) {
        let (kubelet, ports) = (&self.side.members[node].node, self.cell.protocol.ports());
        let address = |port: usize| SocketAddr::from((self.backends[node].ip, ports[port].2));
        let mut failures = 0;
        while start.elapsed() < LENGTH {
            let probed_at = Instant::now();
            let has_passed = match self.cell.protocol {
                Protocol::OneWay => kubelet.connect_within(address(1), PROBE_TIMEOUT).is_ok(),
                _ => self.request(address(0), "ready", PROBE_TIMEOUT).send_from(kubelet).is_some(),
            };
            failures = if has_passed { 0 } else { failures + 1 };
            // A kubelet needs no probe to see that a container has exited.
            let verdict = failures < FAILURE_THRESHOLD && self.cell.fault_on(node) != Fault::Killed;
            let mut is_ready = self.is_ready.lock().unwrap();
            if std::mem::replace(&mut is_ready[node], verdict) != verdict {
                self.was_unready.lock().unwrap()[node] = true;
                self.objects(*is_ready).for_each(|[_, slice]| self.site.apply(slice));
            }
            drop(is_ready);
            sleep_until(probed_at + PROBE_PERIOD);
        }
    }
}
