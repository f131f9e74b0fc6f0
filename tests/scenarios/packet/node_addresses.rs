//! External IPs and LoadBalancer addresses that belong to nodes, as k3s's ServiceLB lists them.

use std::{fs, net::SocketAddr};

use nearside_lab::{Host, Node, Service, eventually, eventually_eq, output};
use serde_json::{Value, json};

use super::{Edge, connect_from};
use crate::{TARGET_PORT, tools};

const KUBELET: u16 = 10_250;

impl Edge {
    /// Lists the machine's addresses in its Node object, as its kubelet would.
    pub fn report_addresses(&self, node: &Node) {
        let mut object = nearside_lab::node(&node.name, &[("nearside/pool", "shop")]);
        // A server-side apply allows each type only once.
        object["status"] = json!({ "addresses": [
            { "type": "InternalIP", "address": node.ipv4 },
            { "type": "ExternalIP", "address": node.ipv6 },
        ] });
        self.site.apply(object);
    }

    /// Applies a Service with one backend, and waits until N1 has the backend for `frontends`.
    #[track_caller]
    pub fn offer(&self, service: &Service, backend: &Host, frontends: &[SocketAddr]) {
        self.site.apply(service.slice(&[backend]));
        self.site.apply(service.slice6(&[backend]));
        self.site.apply(service);
        for (frontend, protocol) in frontends.iter().flat_map(|f| [(f, 6), (f, 17)]) {
            self.n1.wait_for_backends(&format!("{frontend}/{protocol}"), 1);
        }
    }
}

/// A dual-stack Service that asks for the kubelet's port, over TCP and UDP.
pub fn tenant() -> Service {
    Service::new("tenant", "10.96.0.81,fd00:96::81")
        .tcp(KUBELET, TARGET_PORT)
        .udp(KUBELET, TARGET_PORT)
}

pub fn kubelet_of(host: &Host) -> [SocketAddr; 2] {
    host.addresses().map(|ip| (ip, KUBELET).into())
}

/// Asserts who answers each client's very next connection and datagram.
#[track_caller]
pub fn all_reach(clients: &[&Host], addresses: &[SocketAddr], name: &str) {
    for (client, &address) in clients.iter().flat_map(|c| addresses.iter().map(move |a| (c, a))) {
        let by_tcp = client.ask(address).map_err(|error| error.kind());
        let by_udp = client.udp(address).ask_at(address).map_err(|error| error.kind());
        let wanted = (Ok(name.into()), Ok((name.into(), address)));
        assert_eq!((by_tcp, by_udp), wanted, "from {} to {address}", client.name);
    }
}

fn status_of(node: &Node) -> Value {
    node.addresses().iter().map(|ip| json!({ "ip": ip })).collect()
}

#[test]
fn a_port_of_the_nodes_own_address_is_the_hosts_whenever_the_host_listens_on_it() {
    let mut edge = Edge::new();
    let (pod, own) = (edge.n1.pod("pod"), kubelet_of(&edge.n1));
    let [unhooked_pod, unhooked_host] = [&pod, &*edge.n1].map(|host| edge.site.unhooked(host));
    edge.offer(&tenant().with("externalIPs", json!(edge.n1.addresses())), &edge.local, &own);
    // nftables alone serves the pods in the second round, and no agent runs during either.
    for devices in ["all", "uplinks"] {
        edge.n1.start_agent(&["--packet-path", devices]);
        drop(edge.n1.take_agent());
        let clients = [&*edge.outside, &pod, &unhooked_pod, &*edge.n1];
        all_reach(&clients, &own, "local");
        let kubelet = edge.n1.serve(KUBELET);
        all_reach(&clients, &own, "n1");
        all_reach(&[&unhooked_host], &own, "n1");
        drop(kubelet);
        // A process that another scenario is starting may hold the socket for a moment longer.
        let bound =
            || output(edge.n1.command("ss").args(["-Hlun", &format!("sport = :{KUBELET}")]));
        eventually_eq(bound, "");
        all_reach(&clients, &own, "local");
    }
}

#[test]
fn the_host_can_mount_a_service_at_its_own_address() {
    let edge = Edge::new();
    let own = SocketAddr::from((edge.n1.ipv4, KUBELET));
    edge.offer(&tenant().with("externalIPs", [own.ip().to_string()]), &edge.local, &[own]);
    assert_eq!(connect_from(&edge.n1, 700, own).ask().unwrap(), "local");
}

#[test]
fn a_change_of_backends_leaves_the_flows_that_a_service_does_not_take() {
    let edge = Edge::new();
    edge.report_addresses(&edge.n2);
    let (theirs, _kubelet) = (kubelet_of(&edge.n2)[0], edge.n2.serve(KUBELET));
    let service = tenant().with("externalIPs", [theirs.ip().to_string()]);
    edge.offer(&service, &edge.local, &[theirs]);
    let (pod, mut backends) = (edge.n1.pod("pod"), [&edge.remote, &edge.local].into_iter().cycle());
    edge.outside.ip(&format!("route add {} via {}", edge.n2.ipv4, edge.n1.ipv4));
    let (taken, left) = (edge.outside.udp(theirs), pod.udp(theirs));
    // The sweeps for the new frontend may still be to come, so the first rounds can fail.
    eventually("an untranslated flow outlive a sweep", || {
        left.wait_for_answer(Some("n2"), |socket| socket.ask_at(theirs));
        taken.ask_at(theirs).unwrap();
        let backend = backends.next().unwrap();
        edge.site.apply(service.slice(&[backend]));
        taken.wait_for_answer(Some(&backend.name), |socket| socket.ask_at(theirs));
        let table = edge.n1.within(|| fs::read_to_string("/proc/thread-self/net/nf_conntrack"));
        let table = table.unwrap();
        table.contains(&format!("src={} dst={}", pod.ipv4, theirs.ip())).then_some(()).ok_or(table)
    });
}

#[test]
fn no_setting_of_a_load_balancer_keeps_clients_from_the_hosts_listener() {
    let edge = Edge::new();
    edge.report_addresses(&edge.n1);
    let (pod, own) = (edge.n1.pod("pod"), kubelet_of(&edge.n1));
    let balancer = tenant().balanced(status_of(&edge.n1));
    edge.offer(&balancer, &edge.local, &own);
    let clients = [&*edge.outside, &pod, &*edge.n1];
    all_reach(&clients, &own, "local");
    let _kubelet = edge.n1.serve(KUBELET);
    all_reach(&clients, &own, "n1");
    tools::has_row(&tools::table(&edge.n1, "explain tenant"), "not while the host itself listens");

    let closed = balancer.with("loadBalancerSourceRanges", ["172.16.0.0/12"]);
    edge.site.apply(&closed.clone().with("externalTrafficPolicy", "Local"));
    edge.site.apply(closed.slice(&[]));
    edge.n1.wait_for_backends(&format!("{}/6 outside", own[0]), 0);
    edge.n1.wait_for_backends(&format!("{}/17", own[0]), 0);
    all_reach(&clients, &own, "n1");
}

#[test]
fn a_balancers_address_that_the_node_only_holds_is_served_beside_a_wildcard_listener() {
    let edge = Edge::new();
    edge.report_addresses(&edge.n1);
    let _kubelet = edge.n1.serve(KUBELET);
    edge.n1.ip("address add 10.0.0.201/32 dev eth0");
    edge.n1.wait_for_backends("10.0.0.201:30080/6", 0);
    let held = [SocketAddr::from(([10, 0, 0, 201], KUBELET))];
    edge.offer(&tenant().balanced(json!([{ "ip": "10.0.0.201" }])), &edge.local, &held);
    all_reach(&[&edge.outside], &held, "local");
}

#[test]
fn traffic_to_another_node_travels_there_on_every_path() {
    let mut edge = Edge::new();
    let (pod, theirs) = (edge.n1.pod("pod"), kubelet_of(&edge.n2));
    let [unhooked_pod, unhooked_host] = [&pod, &*edge.n1].map(|host| edge.site.unhooked(host));
    let _kubelet = edge.n2.serve(KUBELET);
    let everywhere = "--external-ip-ranges=0.0.0.0/0,::/0";
    edge.n1.start_agent(&[everywhere]);
    edge.offer(&tenant().with("externalIPs", json!(edge.n2.addresses())), &edge.local, &theirs);
    let connected = pod.connect_udp(theirs[0]);
    assert_eq!(connected.ask().unwrap().0, "local");

    edge.report_addresses(&edge.n2);
    let clients = || {
        let listed = tools::json(&edge.n1, &format!("services {}", edge.n2.ipv6));
        listed["frontends"][1]["clients"].clone()
    };
    eventually_eq(clients, "outside");
    connected.wait_for_answer(Some("n2"), nearside_lab::Udp::ask);
    for devices in ["all", "uplinks"] {
        edge.n1.start_agent(&[everywhere, "--packet-path", devices]);
        all_reach(&[&pod, &unhooked_pod, &edge.n1, &unhooked_host], &theirs, "n2");
    }
}
