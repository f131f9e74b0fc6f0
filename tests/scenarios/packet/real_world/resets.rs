//! A connection is reset when the node has lost track of it, and never because of a stray packet.

use std::{
    io::{ErrorKind, Read},
    net::{SocketAddr, TcpListener},
    thread,
    time::Duration,
};

use nearside_lab::{Host, RawPacket, TrackedConnection, at, bind, eventually};
use serde_json::json;
use socket2::{Domain, SockRef, Type};

use super::{Cache, Edge, Flow, Target, is_served};
use crate::TARGET_PORT;

cold_and_warm!(
    an_idle_connection_outlives_resets_with_wrong_sequence_numbers,
    a_node_that_takes_over_an_address_resets_connections_that_it_does_not_know,
);

/// This is long enough for the agent to notice that a busy connection has gone quiet.
const QUIET_TIME: Duration = Duration::from_secs(3);

/// Sends one reset from each quarter of the sequence space, so some are behind the window and some
/// ahead.
fn send_stray_resets(host: &Host, (from, to): (SocketAddr, SocketAddr)) {
    let reset = |quarter: u32| RawPacket::tcp_reset(from, to, (quarter << 30) + 12_345);
    host.send_raw(&[0, 1, 2, 3].map(reset));
}

/// Waits until conntrack would keep the connection through an idle hour.
#[track_caller]
fn is_kept(node: &Host, flow: &Flow) -> TrackedConnection {
    eventually(&format!("a lasting conntrack entry for {flow}"), || {
        match node.tracked_connection(flow.client(), flow.target.frontend) {
            Some(entry) if entry.state == "ESTABLISHED" && entry.timeout.as_secs() > 3600 => {
                Ok(entry)
            }
            other => Err(format!("{other:?}")),
        }
    })
}

fn connections_to_both_backends(edge: &Edge) -> Vec<Flow<'_>> {
    let targets = edge.publish_each(&[&edge.local, &edge.remote]);
    targets.into_iter().map(|target| Flow::tcp(&edge.outside, target)).collect()
}

fn an_idle_connection_outlives_resets_with_wrong_sequence_numbers(cache: Cache) {
    let edge = Edge::new();
    let flows = connections_to_both_backends(&edge);
    let entries = Vec::from_iter(flows.iter().map(|flow| is_kept(&edge.n1, flow)));
    // Conntrack checks a cached connection less strictly until the agent finds it quiet.
    let pauses: &[_] = match cache {
        Cache::Cold => &[Duration::ZERO],
        Cache::Warm => &[Duration::ZERO, QUIET_TIME],
    };
    for &pause in pauses {
        for is_from_client in [true, false] {
            println!("after {pause:?}, from the {}", if is_from_client { "client" } else { "pod" });
            cache.prepare(&edge.n1, || Flow::check_all(&flows));
            thread::sleep(pause);
            for (flow, entry) in flows.iter().zip(&entries) {
                match is_from_client {
                    true => send_stray_resets(&edge.outside, entry.original),
                    false => send_stray_resets(flow.target.backend, entry.reply),
                }
            }
            flows.iter().for_each(|flow| drop(is_kept(&edge.n1, flow)));
            Flow::check_all(&flows);
        }
    }
}

#[test]
fn a_backends_segment_outside_the_window_brings_no_reset_from_the_node() {
    let mut edge = Edge::new();
    // Without this, nearside on the backend's own node would drop the stray segments first.
    edge.n2.wipe_datapath();
    // The agent's probes end with a reset, which would be counted too.
    edge.n1.start_agent(&["--backend-health", "false"]);
    let targets = edge.publish_each(&[&edge.remote]);
    let flows = Vec::from_iter(targets.into_iter().map(|target| Flow::tcp(&edge.outside, target)));
    let resets = edge.n1.statistic("Tcp", "OutRsts");
    for flow in &flows {
        let ((from, to), dropped) =
            (is_kept(&edge.n1, flow).reply, edge.n1.counter("dropped_invalid"));
        let strays = [0, 1, 2, 3].map(|quarter| RawPacket::tcp_ack(from, to, quarter << 30));
        edge.remote.send_raw(&strays);
        let is_dropped = || (edge.n1.counter("dropped_invalid") > dropped).then_some(()).ok_or(());
        eventually("a drop", is_dropped);
    }
    assert_eq!(edge.n1.statistic("Tcp", "OutRsts"), resets);
    Flow::check_all(&flows);
}

/// After each boot, the agent's own watches of the API server are such connections.
#[test]
fn a_direct_connection_that_is_older_than_conntrack_hears_its_backend_hang_up() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    edge.servers[1] = None;
    let listener = edge.remote.socket(Domain::IPV6, Type::STREAM);
    listener.set_reuse_address(true).unwrap();
    bind(&listener, at(&format!("[::]:{TARGET_PORT}")));
    listener.listen(128).unwrap();
    let listener = TcpListener::from(listener);

    let mut node = edge.site.bare_node("n3");
    let pod = node.pod("client");
    let mut connections = Vec::new();
    for (client, is_reset) in [(&*node, false), (&node, true), (&pod, false), (&pod, true)] {
        for ip in edge.remote.addresses() {
            let ours = client.connect((ip, TARGET_PORT).into()).unwrap().0;
            let own = ours.local_addr().unwrap();
            let mut accepted = std::iter::repeat_with(|| listener.accept().unwrap());
            let is_ours = |peer: &SocketAddr| {
                (peer.ip().to_canonical(), peer.port()) == (own.ip(), own.port())
            };
            let (theirs, _) = accepted.find(|(_, peer)| is_ours(peer)).unwrap();
            SockRef::from(&theirs).set_linger(is_reset.then_some(Duration::ZERO)).unwrap();
            connections.push((ours, theirs, is_reset));
        }
    }
    edge.site.apply(nearside_lab::node("n3", &[]));
    node.start_agent(&[]);
    for (mut ours, theirs, is_reset) in connections {
        drop(theirs);
        let ending = if is_reset { Err(ErrorKind::ConnectionReset) } else { Ok(0) };
        assert_eq!(ours.read(&mut [0]).map_err(|error| error.kind()), ending, "{ours:?}");
    }
}

/// This scenario really waits, so that it does not rely on reading conntrack's timeouts.
#[test]
#[ignore = "long"]
fn an_idle_connection_still_works_70_s_after_a_stray_reset() {
    let edge = Edge::new();
    let flows = connections_to_both_backends(&edge);
    Flow::check_all(&flows);
    for flow in &flows {
        send_stray_resets(&edge.outside, (flow.client(), flow.target.frontend));
    }
    thread::sleep(Duration::from_secs(70));
    Flow::check_all(&flows);
}

fn a_node_that_takes_over_an_address_resets_connections_that_it_does_not_know(cache: Cache) {
    let edge = Edge::new();
    let service = edge.service.clone().with("externalIPs", json!(["192.0.2.2", "2001:db8::2"]));
    let frontends = ["192.0.2.2:80", "[2001:db8::2]:80"].map(at);
    let move_to = |node: &Host| {
        edge.outside.ip(&format!(
            "route replace 192.0.2.0/24 via {}\nroute replace 2001:db8::/64 via {}",
            node.ipv4, node.ipv6
        ));
    };
    for backend in [&edge.local, &edge.remote] {
        edge.apply_with_backends(&service, &[backend]);
        for node in [&edge.n2, &edge.n1] {
            move_to(node);
            frontends.iter().for_each(|&frontend| is_served(&edge.outside, frontend, &[backend]));
        }
        let flows =
            frontends.map(|frontend| Flow::tcp(&edge.outside, Target { frontend, backend }));
        cache.prepare(&edge.n1, || Flow::check_all(&flows));

        move_to(&edge.n2);
        let before = edge.outside_retransmissions();
        for flow in &flows {
            assert_eq!(flow.ask().map_err(|e| e.kind()), Err(ErrorKind::ConnectionReset), "{flow}");
        }
        assert_eq!(edge.outside_retransmissions(), before, "the first packet brought no reset");
    }
}
