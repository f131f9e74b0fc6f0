//! The one API server that all contenders read, and the objects on it.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    ops::Range,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    thread,
};

use nearside_lab::{Host, Node, Service, Site};
use serde_json::Value;

use super::{
    shape::{self, ENDPOINT_RANGES, endpoint, frontend, slice},
    traffic::{Backend, PORT},
};

/// The number of endpoints of the Services that are not part of the mix in `shape`.
pub const ENDPOINTS: u32 = 3;
pub const NODE_PORT: u16 = 30_080;
pub const UDP_FRONTEND: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 96, 0, 53)), 53);
/// Services that are added one at a time are numbered from here.
const FIRST_EXTRA_SERVICE: u32 = 50_000;

pub struct Cluster {
    /// The remote backend, on a node with no balancer.
    pub far: Backend,
    pub far_node: Node,
    pub outside: Node,
    services: AtomicU32,
    extra_services: AtomicU32,
    nodes: AtomicU32,
    pub site: Site,
}

pub fn backend(node: &Node, pod: Host) -> Backend {
    for (range, hop) in ENDPOINT_RANGES.into_iter().zip(pod.addresses()) {
        node.ip(&format!("route add {range} via {hop}"));
        pod.ip(&format!("route add local {range} dev lo"));
    }
    let own = (pod.ipv4, PORT).into();
    Backend::on(pod, (0..ENDPOINTS).map(endpoint).chain([own]))
}

impl Cluster {
    pub fn new() -> Self {
        let site = Site::with_api_server();
        // A real switch costs the nodes nothing, so this one skips netfilter. The sysctl exists
        // only with br_netfilter.
        let _ = site
            .switch
            .within(|| std::fs::write("/proc/sys/net/bridge/bridge-nf-call-iptables", "0"));
        let (far_node, outside) = (site.bare_node("far"), site.bare_node("outside"));
        let pod = far_node.pod("far-pod");
        let far =
            Service::new("far", "10.96.0.80").tcp(80, PORT).udp(80, PORT).node_port(NODE_PORT);
        site.apply(&far);
        site.apply(far.slice(&[&pod]));
        let udp =
            Service::new("udp", &UDP_FRONTEND.ip().to_string()).udp(UDP_FRONTEND.port(), PORT);
        site.apply(&udp);
        site.apply(slice(&udp, 0..ENDPOINTS));
        let [services, extra_services, nodes] = [0, FIRST_EXTRA_SERVICE, 0].map(AtomicU32::new);
        let far = backend(&far_node, pod);
        Self { far, far_node, outside, services, extra_services, nodes, site }
    }

    pub fn services(&self) -> u32 {
        self.services.load(Relaxed)
    }

    /// Adds Services until there are `count`. The last is added alone, so a node that has it has
    /// them all.
    pub fn grow_to(&self, count: u32) {
        let first = self.services.swap(count, Relaxed);
        if first < count {
            in_parallel(first..count - 1, |number| self.add(shape::objects(number)));
            self.add(shape::objects(count - 1));
        }
    }

    /// Adds one more Service, which `services` does not count, and returns its frontend.
    pub fn add_extra_service(&self) -> SocketAddr {
        let number = self.extra_services.fetch_add(1, Relaxed);
        let service = shape::plain_service(number);
        let slices = vec![slice(&service, 0..ENDPOINTS)];
        self.add((service, slices));
        frontend(number)
    }

    fn add(&self, (service, slices): (Service, Vec<Value>)) {
        self.create("/api/v1/namespaces/default/services", &Value::from(&service));
        let route = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        slices.iter().for_each(|slice| self.create(route, slice));
    }

    /// Creates an object with POST, which takes the API server less time than server-side apply.
    pub fn create(&self, route: &str, object: &Value) {
        self.site.api_server().request("POST", route, object.to_string()).unwrap();
    }

    /// Returns a new node with a unique name.
    pub fn new_node(&self, kind: &str) -> Node {
        self.site.bare_node(&format!("{kind}-{}", self.nodes.fetch_add(1, Relaxed)))
    }
}

pub fn in_parallel(numbers: Range<u32>, work: impl Fn(u32) + Sync) {
    /// The HTTP client keeps no more than this many connections open.
    const WORKERS: usize = 3;
    thread::scope(|scope| {
        for worker in 0..WORKERS {
            let share = numbers.clone().skip(worker).step_by(WORKERS);
            scope.spawn(|| share.for_each(&work));
        }
    });
}
