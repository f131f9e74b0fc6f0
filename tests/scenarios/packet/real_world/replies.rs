//! A reply whose destination port happens to be a NodePort must reach the socket that asked.

use std::{net::SocketAddr, time::Duration};

use nearside_lab::{Host, Service, StackCounter};
use serde_json::{Value, json};

use super::{Cache, Edge, same_family};
use crate::TARGET_PORT;

cold_and_warm!(
    the_host_hears_replies_to_a_port_that_is_a_node_port,
    a_masqueraded_pod_hears_replies_to_a_port_that_is_a_node_port,
);

/// Sends a request from `port` to the outside machine, which must see it come from `node_port`, and
/// checks the reply.
#[track_caller]
fn hears_the_reply(edge: &Edge, cache: Cache, (client, port): (&Host, u16), node_port: SocketAddr) {
    let server = edge.outside.serve(TARGET_PORT);
    let outside = SocketAddr::new(same_family(edge.outside.addresses(), node_port), TARGET_PORT);
    let socket = client.transient_udp(outside, Duration::from_secs(20));
    let source = SocketAddr::new(same_family(client.addresses(), node_port), port);
    nearside_lab::bind(&*socket, source);

    let exchange = || {
        let answer = socket.ask_at(outside).map_err(|error| error.kind());
        assert_eq!(answer, Ok(("outside".into(), outside)), "from {source}");
    };
    exchange();
    assert_eq!(server.take_senders(), [node_port]);
    if cache == Cache::Warm {
        // This is not a Service flow, so it must never be cached, however busy it is.
        let is_forwarded = client.name != edge.n1.name;
        assert_eq!(StackCounter::on(&edge.n1).keeps_up_with(exchange), is_forwarded);
    }
}

fn the_host_hears_replies_to_a_port_that_is_a_node_port(cache: Cache) {
    let edge = Edge::new();
    for node_port in edge.publish(1, &[&edge.local]) {
        hears_the_reply(&edge, cache, (&edge.n1, node_port.port()), node_port);
    }
}

fn a_masqueraded_pod_hears_replies_to_a_port_that_is_a_node_port(cache: Cache) {
    const OTHER_PORT: u16 = 20_000;
    let edge = Edge::new();
    let [kept, picked] = [1, 2].map(|number| edge.publish(number, &[&edge.local]));
    let pod = edge.n1.pod("pod");
    // A CNI's masquerade keeps the pod's source port if it can. The first rule imitates a random
    // choice of port.
    edge.n1.nft(&format!(
        "add table inet cni
        add chain inet cni out {{ type nat hook postrouting priority srcnat; }}
        add rule inet cni out oifname eth0 udp sport {OTHER_PORT} masquerade to :{}
        add rule inet cni out oifname eth0 udp dport {TARGET_PORT} masquerade",
        picked[0].port()
    ));
    for (kept, picked) in kept.into_iter().zip(picked) {
        hears_the_reply(&edge, cache, (&pod, kept.port()), kept);
        hears_the_reply(&edge, cache, (&pod, OTHER_PORT), picked);
    }
}

#[test]
fn an_outside_client_hears_replies_when_its_own_masquerade_picks_a_node_port() {
    let edge = Edge::new();
    // With 500 of the 64,512 ports taken, some 15 of each family's 2,000 queries get one of them.
    let node_ports = 31_000..31_500;
    let port = |number: u16| {
        json!({
            "name": format!("p{number}"), "protocol": "UDP",
            "port": number, "nodePort": number, "targetPort": TARGET_PORT,
        })
    };
    let wide = Service::new("wide", "10.96.0.81,fd00:96::81")
        .with("type", "NodePort")
        .with("ports", Value::from_iter(node_ports.clone().map(port)));
    edge.apply_with_backends(&wide, &[&edge.local]);
    for frontend in edge.publish(1, &[&edge.remote]) {
        let last = SocketAddr::new(frontend.ip(), node_ports.end - 1);
        edge.outside.udp(last).wait_for_answer(Some("local"), |socket| socket.ask_at(last));
        for _ in 0..2000 {
            let socket = edge.outside.connect_udp(frontend);
            assert_eq!(socket.ask().unwrap(), ("remote".into(), frontend));
        }
    }
}
