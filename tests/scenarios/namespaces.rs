//! Each network namespace gets the path that suits it, with no flag.

use std::{
    fs,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use lb_common::Path;
use nearside_lab::{Host, Node, at, eventually, eventually_eq, example_file, output};
use socket2::{Domain, Socket, Type};

use crate::{Stage, TARGET_PORT, VIP, VIP6, packet::Edge};

const ISTIO: u16 = 15001;
const LINKERD: u16 = 4140;
/// The packet mark that exempts a proxy's own connections from the redirect.
const PROXY_MARK: u32 = 0x539;

/// Waits until the agent has chosen this path for the namespace with these source addresses.
#[track_caller]
pub fn wait_for_path(node: &Node, sources: &[IpAddr], path: Path) {
    eventually(&format!("{path:?} for {sources:?}"), || {
        let entries = node.dump("namespaces");
        let has_it = |source: &IpAddr| {
            entries.iter().any(|entry| {
                let octets: [u8; 16] =
                    serde_json::from_value(entry["value"]["source"].clone()).unwrap();
                Ipv6Addr::from(octets).to_canonical() == *source
                    && entry["value"]["path"] == path as u16
            })
        };
        if sources.iter().all(has_it) { Ok(()) } else { Err(entries) }
    });
}

/// Opens a connection, and returns whether it reached the node with the Service's address.
#[track_caller]
pub fn takes_the_packet_path(node: &Node, client: &Host, frontend: SocketAddr) -> bool {
    let stream = client.connect(frontend).unwrap();
    stream.ask().unwrap();
    node.tracked_connection(stream.0.local_addr().unwrap(), frontend).is_some()
}

fn redirect_to(pod: &Host, port: u16) {
    pod.nft(&format!(
        "add table inet mesh
        add chain inet mesh out {{ type nat hook output priority -100; }}
        add rule inet mesh out meta mark != {PROXY_MARK} meta l4proto tcp redirect to :{port}"
    ));
}

fn listen(host: &Host, port: u16) -> Socket {
    let listener = host.socket(Domain::IPV6, Type::STREAM);
    nearside_lab::bind(&listener, SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)));
    listener.listen(8).unwrap();
    listener
}

/// Connects from the pod, and returns the destination that the proxy reads. The proxy then dials
/// that destination, which must lead to `backend`.
#[track_caller]
fn proxied(pod: &Host, proxy: (&Host, &Socket), frontend: SocketAddr, backend: &str) -> SocketAddr {
    let _stream = pod.connect(frontend).unwrap();
    let (accepted, _) = proxy.1.accept().unwrap();
    let original =
        if frontend.is_ipv4() { accepted.original_dst_v4() } else { accepted.original_dst_v6() };
    let (original, onward) =
        (original.unwrap(), proxy.0.socket(Domain::for_address(frontend), Type::STREAM));
    onward.set_mark(PROXY_MARK).unwrap();
    onward.connect_timeout(&original, Duration::from_secs(20)).unwrap();
    assert_eq!(nearside_lab::Http(onward.into()).ask().unwrap(), backend);
    original.as_socket().unwrap()
}

#[test]
fn a_sidecar_reads_the_service_address_from_the_first_connection_with_or_without_an_agent() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    for round in ["early", "late"] {
        for port in [ISTIO, LINKERD] {
            let pod = stage.node.pod(&format!("{round}-{port}"));
            redirect_to(&pod, port);
            let listener = listen(&pod, port);
            for v in [VIP, VIP6].map(at) {
                assert_eq!(proxied(&pod, (&pod, &listener), v, "a"), v);
                assert_eq!(pod.udp(v).ask_at(v).unwrap(), ("a".into(), v));
                assert!(!takes_the_packet_path(&stage.node, &stage.client, v));
                assert!(!takes_the_packet_path(&stage.node, &stage.node, v));
            }
        }
        if round == "early" {
            drop(stage.node.take_agent());
        }
    }
}

#[test]
fn a_running_pod_joins_and_leaves_an_ambient_mesh() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let (pod, v) = (&stage.client, at(VIP));
    for proxy in [stage.node.visitor(pod), stage.site.unhooked(pod)] {
        let connected = pod.connect_udp(v);
        redirect_to(pod, ISTIO);
        let listener = listen(&proxy, ISTIO);
        assert_eq!(proxied(pod, (&proxy, &listener), v, "a"), v);
        assert_eq!(connected.ask().unwrap(), ("a".into(), v));

        pod.nft("delete table inet mesh");
        drop(listener);
        eventually_eq(|| takes_the_packet_path(&stage.node, pod, v), false);
    }
}

#[test]
fn a_redirect_to_any_port_gets_the_service_address_and_keeps_it_across_a_restart() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let (pod, v) = (&stage.client, at(VIP));
    let moving = pod.connect_udp(v);
    redirect_to(pod, 7777);
    let listener = listen(pod, 7777);
    wait_for_path(&stage.node, &pod.addresses(), Path::PacketsOnly);
    assert_eq!(proxied(pod, (pod, &listener), v, "a"), v);
    drop(stage.node.take_agent());
    assert_eq!(proxied(pod, (pod, &listener), v, "a"), v);
    stage.node.start_agent(&[]);
    assert_eq!(proxied(pod, (pod, &listener), v, "a"), v);

    // A socket that the hooks had connected changes paths when its backend goes.
    stage.site.apply(stage.service.slice(&[&stage.b]));
    moving.wait_for_answer(Some("b"), nearside_lab::Udp::ask);
    assert_eq!(moving.peer_addr().unwrap(), v);
}

/// Gives `host` a Service at the fixture's addresses, as a kube-proxy in there would.
fn serve_inside(host: &Host, backend: &Host) {
    for (chain, hook) in [("pre", "prerouting"), ("out", "output")] {
        host.nft(&format!(
            "add table inet inner
            add chain inet inner {chain} {{ type nat hook {hook} priority -100; }}
            add rule inet inner {chain} ip daddr {} meta l4proto {{ tcp, udp }} dnat ip to {}:{TARGET_PORT}
            add rule inet inner {chain} ip6 daddr {} meta l4proto {{ tcp, udp }} dnat ip6 to [{}]:{TARGET_PORT}",
            at(VIP).ip(), backend.ipv4, at(VIP6).ip(), backend.ipv6
        ));
    }
}

#[track_caller]
fn all_reach(clients: &[&Host], backend: &str) {
    for (client, v) in clients.iter().flat_map(|client| [VIP, VIP6].map(|v| (client, at(v)))) {
        assert_eq!(client.ask(v).unwrap(), backend, "{} at {v}", client.name);
        assert_eq!(client.udp(v).ask_at(v).unwrap(), (backend.into(), v));
        assert_eq!(client.connect_udp(v).ask().unwrap(), (backend.into(), v));
    }
}

#[test]
fn a_nested_cluster_reaches_its_own_services_at_every_depth() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let pod = stage.node.pod("cluster");
    let [inner, middle] = [("inner", 1), ("middle", 2)].map(|(name, n)| pod.nest(name, n));
    let (deep, _server) = (middle.nest("deep", 3), inner.serve(TARGET_PORT));
    for host in [&pod, &middle, &deep] {
        wait_for_path(&stage.node, &host.addresses(), Path::PacketsOnly);
    }
    // Containers in a pod that has no Services of its own still reach the outer ones.
    all_reach(&[&pod, &middle, &deep], "a");
    serve_inside(&pod, &inner);
    all_reach(&[&pod, &middle, &deep], "inner");
    all_reach(&[&stage.client, &stage.node], "a");

    let entries = || stage.node.dump("namespaces").len();
    let before = entries();
    drop(deep);
    eventually_eq(entries, before - 2);
}

#[test]
fn a_nested_namespace_is_known_before_its_first_process_starts() {
    let stage = Stage::new();
    output(stage.client.command("ip").args(["netns", "add", "sandbox"]));
    stage.client.ip("link add inner up type veth peer name eth0 netns sandbox");
    for step in [
        "link set eth0 up",
        "address add 172.20.0.2/24 dev eth0",
        "route add default via 172.20.0.1",
    ] {
        output(std::process::Command::new("ip").args(["-n", "sandbox"]).args(step.split(' ')));
    }
    wait_for_path(&stage.node, &["172.20.0.2".parse().unwrap()], Path::PacketsOnly);
}

#[test]
fn a_nested_kube_proxy_is_noticed_by_its_health_port_without_an_agent() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    drop(stage.node.take_agent());
    let pod = stage.node.pod("cluster");
    serve_inside(&pod, &stage.b);
    let _health = listen(&pod, 10256);
    all_reach(&[&pod], "b");
}

#[test]
fn with_a_narrower_packet_path_the_hooks_serve_every_namespace() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let [meshed, outer] = ["meshed", "outer"].map(|name| stage.node.pod(name));
    let (nested, listener) = (outer.nest("nested", 1), listen(&meshed, ISTIO));
    redirect_to(&meshed, ISTIO);
    wait_for_path(&stage.node, &nested.addresses(), Path::PacketsOnly);
    for packet_path in ["off", "uplinks"] {
        stage.node.start_agent(&["--packet-path", packet_path]);
        let a = (stage.a.ipv4, TARGET_PORT).into();
        assert_eq!(proxied(&meshed, (&meshed, &listener), at(VIP), "a"), a);
        all_reach(&[&outer, &nested, &stage.node], "a");
        let port = if packet_path == "off" { 4000 } else { 4001 };
        assert_eq!(crate::packet::connect_from(&outer, port, at(VIP)).ask().unwrap(), "a");
    }
}

/// These scenarios need the CNI plugins.
mod bypassing_the_node {
    use super::*;

    /// `kind` is a CNI plugin whose pods' packets never pass through the node's stack.
    fn plug_in(node: &Node, kind: &str) -> Host {
        let config = fs::read(example_file(&format!("network-policy/{kind}.conf"))).unwrap();
        node.pod_on_the_switch(kind, serde_json::from_slice(&config).unwrap())
    }

    fn keeps_the_hooks_without_a_packet_path(kind: &str) {
        let mut edge = Edge::new();
        edge.set_backend(&edge.remote);
        drop(edge.n1.take_agent());
        let pod = plug_in(&edge.n1, kind);
        let (v, backend) = (at(VIP), (edge.remote.ipv4, TARGET_PORT).into());
        all_reach(&[&pod], "remote");
        assert_eq!(crate::packet::connect_from(&pod, 4000, v).ask().unwrap(), "remote");

        edge.n1.start_agent(&[]);
        assert_eq!(crate::packet::connect_from(&pod, 4001, v).ask().unwrap(), "remote");
        edge.site.apply(edge.service.slice(&[]));
        edge.n1.wait_for_backends(&format!("{VIP}/17"), 0);
        let early = pod.connect_udp(v);
        assert_eq!(early.ask().unwrap_err().kind(), std::io::ErrorKind::ConnectionRefused);
        edge.set_backend(&edge.remote);
        early.wait_for_answer(Some("remote"), nearside_lab::Udp::ask);

        // A sidecar in such a pod could not reach the Service's address, so it gets the backend's.
        // That needs the agent's first scan of namespaces, which may end after it begins to serve.
        wait_for_path(&edge.n1, &[pod.ipv4.into()], Path::HooksOnly);
        redirect_to(&pod, ISTIO);
        assert_eq!(proxied(&pod, (&pod, &listen(&pod, ISTIO)), v, "remote"), backend);
    }

    #[test]
    fn a_macvlan_pod_keeps_the_hooks_even_if_it_starts_without_an_agent() {
        keeps_the_hooks_without_a_packet_path("macvlan");
    }

    #[test]
    fn the_hooks_tell_the_agent_of_a_namespace_that_has_no_device_on_the_node() {
        let edge = Edge::new();
        edge.set_backend(&edge.remote);
        let pod = plug_in(&edge.n1, "macvlan");
        let _listener = listen(&pod, ISTIO);
        pod.reaches(at(VIP), &["remote"]);
    }

    mod in_vm {
        #[test]
        fn an_ipvlan_pod_keeps_the_hooks_even_if_it_starts_without_an_agent() {
            super::keeps_the_hooks_without_a_packet_path("ipvlan");
        }
    }
}
