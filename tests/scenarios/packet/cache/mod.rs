//! The flow cache must change nothing but speed.

mod bulk;
mod guards;
mod tcp;

use std::{net::SocketAddr, process::Command};

use nearside_lab::{Host, Http, Lane, Node, StackCounter, Udp, eventually, under_load};
use serde_json::Value;

use super::{Edge, busy};

fn served_by(backend: impl Fn(&Edge) -> &Host) -> Edge {
    let edge = Edge::new();
    edge.set_backend(backend(&edge));
    edge
}

#[track_caller]
fn warm_udp(edge: &Edge, frontend: SocketAddr) -> Udp {
    let socket = edge.outside.connect_udp(frontend);
    StackCounter::on(&edge.n1).warm(|| drop(socket.ask().unwrap()));
    socket
}

#[track_caller]
fn warm_tcp(edge: &Edge, frontend: SocketAddr) -> Http {
    let connection = edge.outside.connect(frontend).unwrap();
    StackCounter::on(&edge.n1).warm(|| drop(connection.ask().unwrap()));
    connection
}

/// Returns the cache's keys, one for each direction of a flow, as the hex bytes that `bpftool`
/// takes.
fn cached_keys(node: &Node) -> Vec<Vec<String>> {
    let mut dump = Command::new("bpftool");
    dump.args(["-j", "map", "dump", "pinned"]).arg(node.pinned_map("flow_cache"));
    let entries: Vec<Value> =
        eventually("a dump", || serde_json::from_slice(&dump.output().unwrap().stdout));
    entries.iter().flat_map(|entry| serde_json::from_value(entry["key"].clone())).collect()
}

#[test]
fn emptying_the_cache_at_random_moments_under_load_loses_nothing() {
    let edge = served_by(|edge| &edge.remote);
    let lanes = edge.node_ports().map(|frontend| Lane::steady(&edge.outside, frontend, "remote"));
    let transfer = bulk::Transfer::between(&edge, edge.node_ports()[0]);
    let (mut random, mut erased) = (fastrand::Rng::with_seed(16), 0);
    under_load(&lanes, || {
        transfer.meanwhile(|| {
            eventually("40 entries erased", || {
                // Some entries are skipped, so a flow can lose just one of its two directions.
                for key in cached_keys(&edge.n1).iter().filter(|_| random.u8(..4) > 0) {
                    let mut delete = Command::new("bpftool");
                    delete.args(["map", "delete", "pinned"]).arg(edge.n1.pinned_map("flow_cache"));
                    erased +=
                        u32::from(delete.arg("key").args(key).output().unwrap().status.success());
                }
                if erased >= 40 { Ok(()) } else { Err(erased) }
            });
        });
    });
}

#[test]
fn with_the_cache_off_every_packet_takes_the_stack() {
    let mut edge = served_by(|edge| &edge.remote);
    let connection = warm_tcp(&edge, edge.node_ports()[0]);
    edge.n1.start_agent(&["--flow-cache", "false"]);
    let stack = StackCounter::on(&edge.n1);
    assert!(stack.keeps_up_with(|| drop(connection.ask().unwrap())));
    for exchange in busy::open(&edge.outside, edge.node_ports()[1], &edge.remote) {
        assert!(stack.keeps_up_with(exchange));
    }
    assert_eq!(cached_keys(&edge.n1).len(), 0);
}

#[test]
fn a_flow_that_is_busy_only_with_replies_is_cached() {
    let mut edge = served_by(|edge| &edge.remote);
    edge.servers[1] = None;
    for frontend in edge.node_ports() {
        let server = edge.remote.transient_udp(frontend, std::time::Duration::from_secs(20));
        let own = SocketAddr::new(
            edge.remote.addresses()[usize::from(frontend.is_ipv6())],
            crate::TARGET_PORT,
        );
        nearside_lab::bind(&*server, own);
        let viewer = edge.outside.connect_udp(frontend);
        viewer.send(b"play").unwrap();
        let requests = std::iter::repeat_with(|| server.answer().unwrap());
        let (_, seen_as) = requests.take(10).find(|(request, _)| request == "play").unwrap();
        StackCounter::on(&edge.n1).warm(|| {
            server.send_to(b"frame", seen_as).unwrap();
            assert_eq!(viewer.answer().unwrap(), ("frame".into(), frontend));
        });
    }
}
