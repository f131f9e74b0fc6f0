//! A contender is a node with a client pod, a backend pod, and one load balancer or none.

use std::{
    fs,
    net::SocketAddr,
    process::Command,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Node, Process, output};
use rustix::process::Signal;

use super::{
    cluster::{self, Cluster},
    shape::{ENDPOINT_RANGES, dialled, frontend},
    traffic::Backend,
};

/// With 10,000 Services, kube-proxy's first rules take ten minutes in iptables mode.
const START_TIMEOUT: Duration = Duration::from_mins(30);
/// This is longer than the interval at which kube-proxy batches its changes.
const QUIET_TIME: Duration = Duration::from_millis(1100);
const QUIET_SAMPLES: u32 = 5;

#[derive(Clone, Copy, PartialEq)]
pub enum Balancer {
    Nearside,
    Nftables,
    Iptables,
}

impl Balancer {
    pub const ALL: [Self; 3] = [Self::Nearside, Self::Nftables, Self::Iptables];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nearside => "nearside",
            Self::Nftables => "nftables",
            Self::Iptables => "iptables",
        }
    }
}

/// Where the Services' endpoints are.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Remote,
    Local,
}

pub struct Contender<'a> {
    pub balancer: Option<Balancer>,
    pub process: Option<Process>,
    pub client: Host,
    pub backend: Backend,
    pub node: Node,
    pub cluster: &'a Cluster,
}

impl<'a> Contender<'a> {
    pub fn new(cluster: &'a Cluster, balancer: Option<Balancer>) -> Self {
        let node = cluster.new_node(balancer.map_or("direct", Balancer::name));
        let [client, pod] = ["client", "backend"].map(|name| node.pod(name));
        let backend = cluster::backend(&node, pod);
        for (client, hop) in client.addresses().into_iter().zip(node.addresses()) {
            cluster.far_node.ip(&format!("route add {client} via {hop}"));
        }
        let contender = Self { balancer, process: None, client, backend, node, cluster };
        contender.join("site");
        contender
    }

    pub fn join(&self, pool: &str) {
        self.cluster.site.apply(nearside_lab::node(&self.node.name, &[("nearside/pool", pool)]));
    }

    pub fn route_endpoints_to(&self, place: Place) {
        let hop = if place == Place::Local { &self.backend.pod } else { &*self.cluster.far_node };
        for (range, hop) in ENDPOINT_RANGES.into_iter().zip(hop.addresses()) {
            self.node.ip(&format!("route replace {range} via {hop}"));
        }
    }

    pub fn backend_at(&self, place: Place) -> &Backend {
        if place == Place::Local { &self.backend } else { &self.cluster.far }
    }

    pub fn is_nearside(&self) -> bool {
        self.balancer == Some(Balancer::Nearside)
    }

    /// Returns the command that starts the balancer with its default flags.
    pub fn command(&self) -> Command {
        match self.balancer.expect("the direct node runs nothing") {
            Balancer::Nearside => self.node.agent_command(),
            mode => self.node.kube_proxy_command(&self.cluster.site, mode.name()),
        }
    }

    pub fn launch(&mut self, command: &mut Command) {
        self.process = Some(self.node.spawn("balancer", command));
    }

    /// Starts the balancer, and returns the seconds until every Service answers. Each balancer
    /// applies its first rules for a family in one step, so one Service is timed in both families,
    /// and the others must then answer at once.
    pub fn start(&mut self, command: &mut Command) -> f64 {
        let (started, count) = (Instant::now(), self.cluster.services());
        self.launch(command);
        self.answers(frontend(count - 1), started);
        let seconds = self.answers(dialled(count - 1), started);
        for number in 0..count {
            self.backend.connect(&self.client, dialled(number), Duration::from_secs(3)).unwrap();
        }
        seconds
    }

    /// Polls with backoff until `frontend` answers, and returns the seconds since `started`.
    pub fn answers(&self, frontend: SocketAddr, started: Instant) -> f64 {
        loop {
            let (asked, pause) = (Instant::now(), started.elapsed() / 100);
            let timeout = pause.max(Duration::from_millis(1));
            if self.backend.connect(&self.client, frontend, timeout).is_ok() {
                return started.elapsed().as_secs_f64();
            }
            let name = &self.node.name;
            assert!(!self.has_exited(), "the balancer on {name} has exited");
            assert!(started.elapsed() < START_TIMEOUT, "{frontend} never answered on {name}");
            thread::sleep(pause.saturating_sub(asked.elapsed()));
        }
    }

    pub fn process(&self) -> &Process {
        self.process.as_ref().expect("no balancer runs")
    }

    fn has_exited(&self) -> bool {
        self.status().contains("(zombie)")
    }

    fn status(&self) -> String {
        fs::read_to_string(format!("/proc/{}/status", self.process().pid())).unwrap()
    }

    /// Pauses or resumes the balancer, so that only the one being measured uses the CPU.
    pub fn set_paused(&self, is_paused: bool) {
        self.process().signal(if is_paused { Signal::STOP } else { Signal::CONT });
    }

    /// Returns the CPU seconds, user and system, that the balancer and its children have used.
    pub fn cpu(&self) -> f64 {
        cpu_of(&self.node)
    }

    pub fn settle(&self) {
        settle(&self.node);
    }

    /// Returns the CPU seconds that `work` costs the balancer, until the balancer is idle again.
    pub fn cpu_for(&self, work: impl FnOnce()) -> f64 {
        let before = self.cpu();
        work();
        self.settle();
        self.cpu() - before
    }

    /// Returns the balancer's current and peak resident memory, in MiB.
    pub fn memory(&self) -> [f64; 2] {
        let status = self.status();
        ["VmRSS:", "VmHWM:"].map(|field| number_after(&status, field) / 1024.0)
    }

    /// Adds flannel's masquerade rule, which sends all of the node's traffic through conntrack.
    pub fn masquerade(&self) {
        output(self.node.command("nft").arg(
            "table inet cni { chain postrouting { type nat hook postrouting priority 100; \
             ip saddr 10.244.0.0/16 ip daddr != 10.244.0.0/16 masquerade; \
             ip6 saddr fd00:f4::/32 ip6 daddr != fd00:f4::/32 masquerade; }; }",
        ));
    }
}

impl Drop for Contender<'_> {
    fn drop(&mut self) {
        self.process = None;
        if self.is_nearside() && !thread::panicking() {
            self.node.wipe_datapath();
        }
    }
}

/// Returns the CPU seconds that the processes on a node's host network have used.
pub fn cpu_of(node: &Node) -> f64 {
    let usage = fs::read_to_string(node.cgroup().join("cpu.stat")).unwrap();
    number_after(&usage, "usage_usec") / 1e6
}

/// Waits until the node's balancer has used under 2% of a core for `QUIET_TIME`.
pub fn settle(node: &Node) {
    let (started, interval, mut quiet) = (Instant::now(), QUIET_TIME / QUIET_SAMPLES, 0);
    while quiet < QUIET_SAMPLES {
        let before = cpu_of(node);
        thread::sleep(interval);
        quiet = if cpu_of(node) - before < interval.as_secs_f64() / 50.0 { quiet + 1 } else { 0 };
        assert!(started.elapsed() < START_TIMEOUT, "{} never came to rest", node.name);
    }
}

/// Parses the number that follows `name` in text with lines such as `VmRSS: 100 kB`.
pub fn number_after(text: &str, name: &str) -> f64 {
    let mut words = text.split_whitespace().skip_while(|&word| word != name);
    words.nth(1).and_then(|word| word.parse().ok()).unwrap_or_else(|| panic!("no {name} in {text}"))
}
