//! A retransmitted or duplicated SYN must reach the same backend as the first SYN.

use std::{io::ErrorKind, net::SocketAddr, thread, time::Duration};

use nearside_lab::{Host, Http, LinkFaults, SlowLink, eventually_eq};

use super::{Cache, Edge, is_served};
use crate::TARGET_PORT;

cold_and_warm!(a_late_copy_of_a_syn_leaves_its_connection_alone);

/// Runs `scenario` on a NodePort with three backends, which the outside client reaches over a slow
/// link.
fn behind_a_slow_link(scenario: impl FnOnce(&Edge, &SlowLink, [SocketAddr; 2])) {
    let edge = Edge::new();
    let third = edge.n2.pod("third");
    let _server = third.serve(TARGET_PORT);
    let backends: [&Host; 3] = [&edge.local, &edge.remote, &third];
    let port = edge.publish(1, &backends)[0].port();
    let link = SlowLink::between(&edge.n1, &edge.outside, 0);
    let frontends = link.near.map(|ip| SocketAddr::new(ip, port));
    frontends.into_iter().for_each(|frontend| is_served(&edge.outside, frontend, &backends));
    scenario(&edge, &link, frontends);
}

#[test]
fn a_client_whose_round_trip_outlasts_its_syn_timer_is_never_reset() {
    behind_a_slow_link(|edge, link, frontends| {
        // A client retransmits its SYN after one second, and this delay makes the round trip longer
        // than that.
        link.set_delay(Duration::from_millis(600));
        let client: &Host = &edge.outside;
        let failures: Vec<(SocketAddr, ErrorKind)> = thread::scope(|scope| {
            let ask = |frontend| {
                scope.spawn(move || client.ask(frontend).err().map(|e| (frontend, e.kind())))
            };
            let clients: Vec<_> = frontends.repeat(60).into_iter().map(ask).collect();
            clients.into_iter().filter_map(|client| client.join().unwrap()).collect()
        });
        assert!(failures.is_empty(), "{} of 120 failed: {failures:?}", failures.len());
        assert!(edge.outside_retransmissions() >= 120, "the SYNs were not repeated");
    });
}

fn a_late_copy_of_a_syn_leaves_its_connection_alone(cache: Cache) {
    behind_a_slow_link(|edge, link, frontends| {
        // A warm flow needs time to enter the cache before the duplicate SYN arrives.
        let repeat_after = Duration::from_millis(if cache == Cache::Warm { 2500 } else { 300 });
        link.set_faults(LinkFaults { repeated_syns: 1.0, repeat_after, ..LinkFaults::default() });
        let open = |frontend| edge.outside.connect(frontend).unwrap();
        let connections: Vec<_> = frontends.repeat(6).into_iter().map(open).collect();
        let ask = |connection: &Http| connection.ask().expect("the connection lives");
        let ask_all = || Vec::from_iter(connections.iter().map(ask));
        let backends = ask_all();
        let exchange = || assert_eq!(ask_all(), backends);

        cache.prepare(&edge.n1, exchange);
        let all_copies_came = || {
            if cache == Cache::Warm {
                exchange();
            }
            link.repeated_syns() >= connections.len()
        };
        eventually_eq(all_copies_came, true);
        exchange();
        cache.prepare(&edge.n1, exchange);
    });
}
