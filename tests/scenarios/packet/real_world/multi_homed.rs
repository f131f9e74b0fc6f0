//! Local backends whose replies to an outside client would not be routed back through their node.

use nearside_lab::{Host, SlowLink};

use super::{Cache, Edge, Flow, Target, is_served, same_family};
use crate::{TARGET_PORT, packet::ask_both};

cold_and_warm!(
    a_backend_with_a_second_interface_on_the_clients_network_is_served,
    a_backend_with_a_vpn_for_its_default_route_is_served,
);

/// Checks that the local pod answers through both nodes, and that an ordinary pod on its node still
/// sees the client's address.
#[track_caller]
fn answers_through_every_node(edge: &Edge, cache: Cache) {
    let plain = edge.n1.pod("plain");
    let _server = plain.serve(TARGET_PORT);
    edge.apply_with_backends(&edge.service, &[&edge.local]);
    let (backend, port) = (&edge.local, edge.node_ports()[0].port());
    for node in [&edge.n2, &edge.n1] {
        let targets = node.addresses().map(|ip| Target { frontend: (ip, port).into(), backend });
        targets.iter().for_each(|target| is_served(&edge.outside, target.frontend, &[backend]));
        let flows = Flow::to_each(&edge.outside, &targets);
        cache.prepare(node, || Flow::check_all(&flows));
    }
    edge.wait_until_single_homed(&plain);
    for frontend in edge.publish(1, &[&plain]) {
        let client = same_family(edge.outside.addresses(), frontend);
        assert_eq!(ask_both(&edge.outside, frontend), format!("plain {client}"));
    }
}

/// Multus adds such an interface before the pod becomes an endpoint.
fn a_backend_with_a_second_interface_on_the_clients_network_is_served(cache: Cache) {
    let edge = Edge::new();
    edge.site.switch.ip(&format!(
        "link add multus type veth peer name net1 netns {}\nlink set multus master site up",
        edge.local.network_path()
    ));
    edge.local.ip("link set net1 up
        address add 10.0.0.50/24 dev net1
        address add fd00::50/64 dev net1");
    // The lab's UDP server has a wildcard socket, which must answer from the pod's own address.
    let Host { ipv4, ipv6, .. } = &edge.local;
    edge.local.ip(&format!(
        "route replace 10.0.0.0/24 dev net1 src {ipv4}
        route add fd00::/64 dev net1 src {ipv6} metric 1"
    ));
    answers_through_every_node(&edge, cache);
}

/// A sidecar sets up such a VPN some time after the pod has become an endpoint.
fn a_backend_with_a_vpn_for_its_default_route_is_served(cache: Cache) {
    let edge = Edge::new();
    edge.apply_with_backends(&edge.service, &[&edge.local]);
    edge.node_ports().into_iter().for_each(|port| is_served(&edge.outside, port, &[&edge.local]));

    let provider = edge.site.bare_node("vpn");
    let tunnel = SlowLink::between(&edge.local, &provider, 0);
    provider.set_silent(true);
    // Only the cluster's own addresses stay outside the tunnel.
    let ([n1, n1_v6], [n2, n2_v6]) = (edge.n1.addresses(), edge.n2.addresses());
    for network in ["10.244.0.0/16".into(), n1.to_string(), n2.to_string()] {
        edge.local.ip(&format!("route add {network} via 10.244.1.1 dev eth0 onlink"));
    }
    for network in ["fd00:f4::/32".into(), n1_v6.to_string(), n2_v6.to_string()] {
        edge.local.ip(&format!("route add {network} via fd00:f4:1::1 dev eth0 onlink"));
    }
    for half in ["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1"] {
        edge.local.ip(&format!("route add {half} dev {}", tunnel.device));
    }
    answers_through_every_node(&edge, cache);
}
