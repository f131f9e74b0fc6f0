//! Flows follow the node's own routes and addresses, including when those change.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, StackCounter, at, eventually_eq, output, overlay};

use super::{Cache, Edge, Flow, Target, is_served, same_family};
use crate::packet::ask_both;

cold_and_warm!(
    replies_leave_by_the_uplink_that_a_connection_mark_names,
    masquerade_takes_the_address_on_the_next_hops_subnet,
    a_udp_stream_that_took_the_default_route_recovers_when_its_own_route_comes,
    a_udp_stream_recovers_when_the_nodes_address_changes,
);

/// Joins the outside machine to N1 by `eth1`, and returns `targets` at N1's addresses there.
fn add_second_uplink<'a>(edge: &Edge, targets: &[Target<'a>]) -> Vec<Target<'a>> {
    edge.n1.ip(&format!(
        "link add eth1 type veth peer name eth1 netns {}",
        edge.outside.network_path()
    ));
    for (host, number) in [(&edge.n1, 1), (&edge.outside, 2)] {
        host.ip(&format!(
            "link set eth1 up
            address add 172.16.0.{number}/24 dev eth1
            address add fd00:16::{number}/64 dev eth1"
        ));
    }
    let moved = targets.iter().map(|&Target { frontend: first, backend }| {
        let mut frontend = same_family(["172.16.0.1:0", "[fd00:16::1]:0"].map(at), first);
        frontend.set_port(first.port());
        is_served(&edge.outside, frontend, &[backend]);
        Target { frontend, backend }
    });
    moved.collect()
}

fn udp_streams<'a>(client: &Host, targets: &[Target<'a>]) -> Vec<Flow<'a>> {
    targets.iter().map(|&target| Flow::udp(client, target)).collect()
}

/// Checks that each stream is answered again within five seconds, and keeps being answered.
#[track_caller]
fn recover(streams: &[Flow]) {
    let start = Instant::now();
    let mut silent = Vec::from_iter(streams);
    silent.iter().for_each(|stream| drop(stream.take_answers()));
    while let Some(stream) = silent.first() {
        assert!(start.elapsed() < Duration::from_secs(5), "{stream} has not recovered");
        silent.iter().for_each(|stream| stream.send());
        thread::sleep(Duration::from_millis(50));
        silent.retain(|stream| stream.take_answers().is_empty());
    }
    (0..10).for_each(|_| Flow::check_all(streams));
}

/// The AWS VPC CNI installs such rules, with the same mark.
fn replies_leave_by_the_uplink_that_a_connection_mark_names(cache: Cache) {
    let edge = Edge::new();
    let targets = add_second_uplink(&edge, &edge.publish_each(&[&edge.local, &edge.remote]));
    // N1's main routing table sends this client's addresses to the switch, which drops them.
    edge.outside.ip("address add 198.51.100.7/32 dev lo
        address add 2001:db8:7::7/128 dev lo nodad
        route add 172.16.0.1/32 dev eth1 src 198.51.100.7
        route add fd00:16::1/128 dev eth1 src 2001:db8:7::7");
    edge.n1.sysctl("ipv4/conf/eth1/rp_filter", "2");
    edge.n1.ip("route add default via 172.16.0.2 table 100
        route add default via fd00:16::2 table 100
        rule add fwmark 0x80/0x80 table 100");
    output(edge.n1.command("ip").args("-6 rule add fwmark 0x80/0x80 table 100".split(' ')));
    edge.n1.nft(
        "add table inet uplinks
        add chain inet uplinks steer { type filter hook prerouting priority mangle; }
        add rule inet uplinks steer iifname eth1 ct state new ct mark set 0x80
        add rule inet uplinks steer iifname != eth1 ct mark 0x80 meta mark set 0x80",
    );

    let flows = Flow::to_each(&edge.outside, &targets);
    Flow::check_all(&flows);
    assert_eq!(flows[0].client().ip(), at("198.51.100.7:0").ip());
    if cache == Cache::Warm {
        // A flow with a mark stays in the stack, however busy it is.
        assert!(StackCounter::on(&edge.n1).keeps_up_with(|| Flow::check_all(&flows)));
    }
}

fn masquerade_takes_the_address_on_the_next_hops_subnet(cache: Cache) {
    let edge = Edge::new();
    let targets = edge.publish_each(&[&edge.remote]);
    // Linux prefers the IPv6 source with the longest prefix in common with the destination, so this
    // subnet is close to the pods'.
    for (node, number) in [(&edge.n1, 1), (&edge.n2, 2)] {
        node.ip(&format!(
            "address add 192.168.77.{number}/24 dev eth0
            address add fd00:f4:77::{number}/64 dev eth0"
        ));
    }
    edge.n1
        .ip("route add 10.244.2.0/24 via 192.168.77.2\nroute add fd00:f4:2::/64 via fd00:f4:77::2");
    edge.n2
        .ip(&format!("route add blackhole {}\nroute add blackhole {}", edge.n1.ipv4, edge.n1.ipv6));

    for &Target { frontend, .. } in &targets {
        let source = same_family(["192.168.77.1", "fd00:f4:77::1"], frontend);
        assert_eq!(ask_both(&edge.outside, frontend), format!("remote {source}"));
    }
    let flows = Flow::to_each(&edge.outside, &targets);
    cache.prepare(&edge.n1, || Flow::check_all(&flows));
}

#[test]
fn a_udp_stream_that_began_with_no_route_recovers_when_one_comes() {
    let edge = Edge::new();
    let targets = edge.publish_each(&[&edge.remote]);
    edge.n1.ip("route delete default via 10.0.0.1\nroute delete default via fd00::1");
    let streams = udp_streams(&edge.outside, &targets);
    go_unanswered(&streams);
    edge.n1.ip("route add default via 10.0.0.1\nroute add default via fd00::1");
    recover(&streams);
}

#[track_caller]
fn go_unanswered(streams: &[Flow]) {
    for _ in 0..5 {
        streams.iter().for_each(Flow::send);
        thread::sleep(Duration::from_millis(20));
    }
    streams.iter().for_each(|stream| assert_eq!(stream.take_answers(), "", "{stream}"));
}

/// This happens at boot, when clients are back before the overlay network is.
fn a_udp_stream_that_took_the_default_route_recovers_when_its_own_route_comes(cache: Cache) {
    let edge = Edge::new();
    let targets = edge.publish_each(&[&edge.remote]);
    edge.site.switch.ip("route delete 10.244.2.0/24\nroute delete fd00:f4:2::/64");
    let streams = udp_streams(&edge.outside, &targets);
    go_unanswered(&streams);
    cache.prepare(&edge.n1, || streams.iter().for_each(Flow::send));
    overlay(&[&edge.n1, &edge.n2]);
    recover(&streams);
}

fn a_udp_stream_recovers_when_the_nodes_address_changes(cache: Cache) {
    let edge = Edge::new();
    // The client uses a second uplink, so that only the masquerade address changes.
    let targets = add_second_uplink(&edge, &edge.publish_each(&[&edge.remote]));
    let streams = udp_streams(&edge.outside, &targets);
    cache.prepare(&edge.n1, || Flow::check_all(&streams));

    edge.n1.sysctl("ipv4/conf/all/promote_secondaries", "1");
    edge.n1.ip(&format!(
        "address add 10.0.0.99/24 dev eth0
        address add fd00::99/64 dev eth0
        address delete {}/24 dev eth0
        address delete {}/64 dev eth0",
        edge.n1.ipv4, edge.n1.ipv6
    ));
    // Otherwise N2's neighbour cache would keep the old address reachable for a while.
    edge.n2.ip("neighbour flush all");
    recover(&streams);

    let backend = edge.servers[1].as_ref().unwrap();
    backend.take_senders();
    // A stream may still have an earlier answer to read, and then does not wait for the backend.
    let mut sources = BTreeSet::<IpAddr>::new();
    let sources_so_far = || {
        Flow::check_all(&streams);
        sources.extend(backend.take_senders().iter().map(|from| from.ip()));
        Vec::from_iter(sources.iter().map(IpAddr::to_string))
    };
    eventually_eq(sources_so_far, ["10.0.0.99", "fd00::99"]);
}
