//! A connection is reset when no node knows it any more, and never by a stray packet.

use std::{io::ErrorKind, net::SocketAddr, thread, time::Duration};

use nearside_lab::{Host, RawPacket, TrackedConnection, at, eventually};
use serde_json::json;

use super::{Cache, Edge, Flow, Target, is_served};

cold_and_warm!(
    an_idle_connection_outlives_resets_with_wrong_sequence_numbers,
    a_node_that_takes_over_an_address_resets_connections_that_it_does_not_know,
);

/// Long enough for the agent to see that a busy connection has gone quiet.
const QUIET_TIME: Duration = Duration::from_secs(3);

/// One from each quarter of the sequence space, so some lie behind the window and some ahead.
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

/// The same by the clock, which takes nothing about conntrack for granted.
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
