//! Conntrack misses most segments of a cached connection, and must still track it correctly.

use std::{
    io::{ErrorKind, Read},
    net::{Shutdown, SocketAddr},
};

use nearside_lab::{Http, RawPacket, StackCounter, eventually, eventually_eq, output};

use super::{Edge, bulk::Transfer, cached_keys, served_by, warm_tcp};
use crate::packet::connect_from;

fn state(edge: &Edge, client: SocketAddr, frontend: SocketAddr) -> Option<String> {
    edge.n1.tracked_connection(client, frontend).map(|entry| entry.state)
}

#[test]
fn a_fin_erases_both_directions_and_conntrack_sees_the_end() {
    let edge = served_by(|edge| &edge.remote);
    for frontend in edge.node_ports() {
        let Http(mut stream) = warm_tcp(&edge, frontend);
        assert_eq!(cached_keys(&edge.n1).len(), 2);
        stream.shutdown(Shutdown::Write).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
        assert_eq!(cached_keys(&edge.n1).len(), 0);
        eventually_eq(
            || state(&edge, stream.local_addr().unwrap(), frontend),
            Some("TIME_WAIT".into()),
        );
    }
}

#[test]
fn a_real_reset_erases_both_directions_and_reaches_the_backend() {
    let mut edge = served_by(|edge| &edge.remote);
    // The probes of the backend's own agent end with a reset, which would be counted too.
    edge.n2.start_agent(&["--backend-health", "false"]);
    for frontend in edge.node_ports() {
        let connection = warm_tcp(&edge, frontend);
        let resets = edge.remote.statistic("Tcp", "EstabResets");
        // The lab's connections have no linger time, so dropping one sends a reset.
        drop(connection);
        eventually_eq(|| edge.remote.statistic("Tcp", "EstabResets"), resets + 1);
        assert_eq!(cached_keys(&edge.n1).len(), 0);
    }
}

#[test]
fn a_syn_erases_both_directions_so_conntrack_follows_a_new_connection_on_the_tuple() {
    let edge = served_by(|edge| &edge.remote);
    let frontend = edge.node_ports()[0];
    let old = connect_from(&edge.outside, 20_000, frontend);
    StackCounter::on(&edge.n1).warm(|| drop(old.ask().unwrap()));
    // The client loses power, so nothing tells the node that the connection is over.
    edge.outside.nft(
        "table inet own { chain out { type filter hook output priority 0; tcp flags rst drop; }; }",
    );
    socket2::SockRef::from(&old.0).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    drop(old);
    edge.outside.nft("delete table inet own");
    edge.set_backend(&edge.local);
    let new = connect_from(&edge.outside, 20_000, frontend);
    assert_eq!(cached_keys(&edge.n1).len(), 0);
    // Either backend may answer, because conntrack may or may not reuse the old entry.
    let backend = new.ask().unwrap();
    StackCounter::on(&edge.n1).warm(|| assert_eq!(new.ask().unwrap(), backend));
}

#[test]
fn a_cached_connection_whose_conntrack_entry_is_deleted_is_reset_and_erased() {
    let edge = served_by(|edge| &edge.remote);
    let connection = warm_tcp(&edge, edge.node_ports()[0]);
    // When an address is removed, the kernel deletes the conntrack entries that are masqueraded to
    // it.
    let own = format!("{}/24 dev eth0", edge.n1.ipv4);
    edge.n1.ip(&format!("address delete {own}\naddress add {own}\nroute add default via 10.0.0.1"));
    let error = eventually("a reset", || connection.ask().err().ok_or(()));
    assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    eventually_eq(|| cached_keys(&edge.n1).len(), 0);
}

#[test]
fn only_a_cached_connection_is_checked_less_strictly() {
    let edge = served_by(|edge| &edge.remote);
    let frontend = edge.node_ports()[0];
    let _cached = warm_tcp(&edge, frontend);
    edge.n1.nft("table inet own { chain marks { type filter hook forward priority 0; meta mark set meta mark | 1; }; }");
    let marked = edge.outside.connect(frontend).unwrap();
    assert!(StackCounter::on(&edge.n1).keeps_up_with(|| drop(marked.ask().unwrap())));
    let before = edge.n1.counter("dropped_invalid");
    let stray = |quarter: u32| {
        RawPacket::tcp_reset(marked.0.local_addr().unwrap(), frontend, quarter << 30)
    };
    edge.outside.send_raw(&[0, 1, 2, 3].map(stray));
    assert_eq!(edge.n1.counter("dropped_invalid"), before + 4, "conntrack itself has judged them");
    let setting =
        output(edge.n1.command("cat").arg("/proc/sys/net/netfilter/nf_conntrack_tcp_be_liberal"));
    assert_eq!(setting, "0\n");
}

fn a_burst_is_followed_by_idleness(has_agent: bool, has_stray_resets: bool) {
    let mut edge = served_by(|edge| &edge.remote);
    let transfers = edge.node_ports().map(|frontend| Transfer::between(&edge, frontend));
    transfers.iter().for_each(|transfer| StackCounter::on(&edge.n1).warm(|| transfer.send(1)));
    if !has_agent {
        drop(edge.n1.take_agent());
    }
    for transfer in &transfers {
        let (client, frontend) = transfer.ends();
        transfer.send(80 << 20);
        if has_stray_resets {
            let stray = |quarter: u32| RawPacket::tcp_reset(client, frontend, (quarter << 30) + 77);
            edge.outside.send_raw(&[0, 1, 2, 3].map(stray));
        }
        let entry = edge.n1.tracked_connection(client, frontend).unwrap();
        assert!(entry.state == "ESTABLISHED" && entry.timeout.as_secs() > 23 * 3600, "{entry:?}");
        transfer.send(1);
    }
}

#[test]
fn conntrack_keeps_an_idle_connection_after_a_burst() {
    a_burst_is_followed_by_idleness(true, false);
}

#[test]
fn conntrack_keeps_an_idle_connection_after_a_burst_and_stray_resets() {
    a_burst_is_followed_by_idleness(true, true);
}

#[test]
fn conntrack_keeps_an_idle_connection_after_a_burst_with_no_agent() {
    a_burst_is_followed_by_idleness(false, false);
}

#[test]
fn conntrack_keeps_an_idle_connection_after_a_burst_and_stray_resets_with_no_agent() {
    a_burst_is_followed_by_idleness(false, true);
}

/// The timeout gets shortened when another tool resets the sysctl to the kernel's default.
#[test]
fn the_agent_gives_a_quiet_connection_back_the_timeout_that_conntrack_has_shortened() {
    let edge = served_by(|edge| &edge.remote);
    edge.n1.sysctl("netfilter/nf_conntrack_tcp_timeout_unacknowledged", "300");
    let transfer = Transfer::between(&edge, edge.node_ports()[0]);
    let (client, frontend) = transfer.ends();
    let timeout = || edge.n1.tracked_connection(client, frontend).unwrap().timeout.as_secs();
    StackCounter::on(&edge.n1).warm(|| transfer.send(1));
    let mut size = 1;
    eventually("conntrack see data and miss its acknowledgement", || {
        // A segment that is larger than the last goes through the stack, but its acknowledgement
        // stays in the cache.
        size += 1;
        transfer.send(size);
        Some(timeout()).filter(|&seconds| seconds > 300).map_or(Ok(()), Err)
    });
    eventually("the long timeout", || {
        Some(timeout()).filter(|&seconds| seconds <= 300).map_or(Ok(()), Err)
    });
}
