//! Open connections and sessions, while the pool's nodes and their endpoints change.

use std::{fs, io::ErrorKind, time::Duration};

use nearside_lab::{Shop, Wiretap, eventually, eventually_eq, output};

use super::{Fixture, Flow, Socket, all_stay, pods_of};
use crate::TARGET_PORT;

const ALL_PODS: [&str; 3] = ["pod-0", "pod-1", "pod-2"];

#[test]
fn connections_and_sessions_stay_when_their_nodes_share_changes() {
    let fixture = Fixture::new(&[0]);
    fixture.shop.enter_by(1);
    let early = fixture.open();
    assert_eq!(pods_of(&early), ["pod-0"]);

    // After this change, node n0 is neither the first nor the second choice in a third of the
    // spread table's rows.
    fixture.set_endpoints(&[0, 1, 2], &[]);
    let later = fixture.open();
    assert_eq!(pods_of(&later), ALL_PODS);
    all_stay(early.iter().chain(&later));

    fixture.set_endpoints(&[1, 2], &[0]);
    assert_eq!(pods_of(&fixture.open()), ["pod-1", "pod-2"]);
    all_stay(early.iter().chain(&later));

    // A pod that leaves the endpoints keeps its TCP connections, and loses its UDP sessions.
    fixture.set_endpoints(&[1, 2], &[]);
    let (connections, sessions): (Vec<_>, Vec<_>) = early.iter().partition(|flow| flow.is_tcp());
    for session in sessions {
        let Socket::Udp(socket) = &session.socket else { unreachable!() };
        // Deleting the session's conntrack entry loses the reply that is on its way.
        socket.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        eventually("the session leave its pod", || {
            match socket.send(b"client").and_then(|_| socket.answer()) {
                Ok((answer, _)) if !answer.starts_with("pod-0 ") => Ok(()),
                other => Err(other),
            }
        });
        socket.set_read_timeout(Some(Flow::TIMEOUT)).unwrap();
        assert_ne!(session.socket.ask(), "pod-0");
    }
    for node in 0..3 {
        fixture.shop.enter_by(node);
        all_stay(connections.iter().copied());
    }
}

#[test]
fn every_node_sends_a_flow_to_the_same_pod() {
    let fixture = Fixture::new(&[0, 1, 2]);
    let flows = fixture.open();
    assert_eq!(pods_of(&flows), ALL_PODS);
    let passed_on = ["ip daddr 10.0.0.240 ip ttl != 64", "ip6 daddr fd00::f0 ip6 hoplimit != 64"];
    let nodes = Vec::from_iter(&fixture.shop.nodes);
    let wiretap = Wiretap::on(&fixture.shop.site, &nodes, "passed_on", &passed_on);
    for node in 0..3 {
        fixture.shop.enter_by(node);
        all_stay(&flows);
    }
    assert_eq!(wiretap.packets(), 0, "only the MAC addresses change, and only once");
}

#[test]
fn a_passed_on_connection_closes_on_its_own_node() {
    let fixture = Fixture::new(&[0]);
    let flows = fixture.open();
    fixture.set_endpoints(&[1, 2], &[]);
    for (number, flow) in flows.into_iter().filter(|flow| flow.is_tcp()).enumerate() {
        let Socket::Tcp(stream) = flow.socket else { unreachable!() };
        // The lab's clients close with a reset, unless they are told otherwise.
        socket2::SockRef::from(&stream.0)
            .set_linger((number % 4 < 2).then_some(Default::default()))
            .unwrap();
    }
    eventually_eq(|| fixture.shop.pods[0].statistic("Tcp", "CurrEstab"), 0);
}

#[test]
fn a_connection_that_no_node_knows_is_reset_after_a_bounded_search() {
    let mut fixture = Fixture::new(&[0, 1, 2]);
    fixture.shop.enter_by(0);
    let flows = fixture.open();
    fixture.shop.cut_power(2);
    fixture.shop.wait_for_spread(&[0, 1], "s", &[0, 1]);
    all_stay(flows.iter().filter(|flow| flow.pod != "pod-2"));

    let to_the_pool = ["ip daddr 10.0.0.240 ip length > 60", "ip6 daddr fd00::f0 ip6 length > 40"];
    let nodes = Vec::from_iter(&fixture.shop.nodes[..2]);
    let wiretap = Wiretap::on(&fixture.shop.site, &nodes, "searched", &to_the_pool);
    let (lost, sessions): (Vec<_>, Vec<_>) =
        flows.iter().filter(|flow| flow.pod == "pod-2").partition(|flow| flow.is_tcp());
    let sent_before = fixture.shop.client.statistic("Tcp", "RetransSegs");
    for flow in &lost {
        let Socket::Tcp(stream) = &flow.socket else { unreachable!() };
        assert_eq!(stream.ask().map_err(|error| error.kind()), Err(ErrorKind::ConnectionReset));
    }
    let sent =
        lost.len() as u64 + fixture.shop.client.statistic("Tcp", "RetransSegs") - sent_before;
    assert!((1..=4 * sent).contains(&wiretap.packets()), "{} for {sent}", wiretap.packets());
    sessions.iter().for_each(|session| assert_ne!(session.socket.ask(), "pod-2"));
}

#[test]
fn a_restarted_agent_keeps_the_connections_of_peers_that_have_no_agent_and_notices_their_death() {
    let mut fixture = Fixture::new(&[0, 1, 2]);
    fixture.shop.enter_by(0);
    let flows = fixture.open();
    fixture.shop.nodes.iter_mut().for_each(|node| drop(node.take_agent()));
    all_stay(&flows);
    fixture.shop.start_agent(0);
    all_stay(&flows);
    assert_eq!(pods_of(&fixture.open()), ALL_PODS);

    fixture.shop.site.switch.ip("link set node4 nomaster");
    fixture.shop.wait_for_spread(&[0], "s", &[0, 1]);
    all_stay(flows.iter().filter(|flow| flow.pod != "pod-2"));
}

#[test]
fn the_rules_that_pass_packets_on_are_restored_can_be_saved_and_go_with_nearside() {
    let mut fixture = Fixture::new(&[0]);
    let flows = fixture.open();
    fixture.set_endpoints(&[1], &[]);
    let connections = || flows.iter().filter(|flow| flow.is_tcp());
    let tables = |shop: &Shop| output(shop.nodes[1].command("nft").args(["list", "tables"]));
    let all_tables = tables(&fixture.shop).lines().count();
    assert_eq!(all_tables, 3);

    fixture.shop.nodes[1].nft("delete table ip nearside\ndelete table ip6 nearside");
    eventually_eq(|| tables(&fixture.shop).lines().count(), all_tables);
    all_stay(connections());

    let node = &mut fixture.shop.nodes[1];
    drop(node.take_agent());
    let (listing, saved) = (
        output(node.command("nft").args(["list", "ruleset"])),
        fixture.shop.site.file("saved.nft"),
    );
    fs::write(&saved, format!("flush ruleset\n{listing}")).unwrap();
    output(node.command("nft").arg("-f").arg(saved));
    all_stay(connections());

    node.wipe_datapath();
    assert_eq!(tables(&fixture.shop), "");
}

#[test]
fn connections_are_passed_on_where_conntrack_picks_up_none_in_mid_stream() {
    let mut fixture = Fixture::new(&[0]);
    for node in 0..3 {
        fixture.shop.nodes[node].sysctl("netfilter/nf_conntrack_tcp_loose", "0");
        fixture.shop.start_agent(node);
    }
    let flows = fixture.open();
    fixture.set_endpoints(&[1, 2], &[]);
    all_stay(flows.iter().filter(|flow| flow.is_tcp()));
}

#[test]
fn a_node_that_is_disabled_gets_no_more_connections() {
    let fixture = Fixture::new(&[0, 1, 2]);
    fs::write(fixture.shop.nodes[2].state_dir().join("disabled"), "").unwrap();
    fixture.shop.wait_for_spread(&[0, 1], "s", &[0, 1]);
    eventually("the address leave the node", || {
        let holders = Shop::IPS.map(|ip| fixture.shop.holder(0, ip));
        if holders.contains(&2) { Err(holders) } else { Ok(()) }
    });
    assert_eq!(pods_of(&fixture.open()), ["pod-0", "pod-1"]);
}

#[test]
fn a_node_without_an_agent_gets_no_more_connections_once_its_pod_has_gone() {
    let mut fixture = Fixture::new(&[0, 1, 2]);
    fixture.shop.enter_by(0);
    let flows = fixture.open();
    assert!(fixture.shop.nodes[2].take_agent().terminate().success());
    fixture.shop.publish(&fixture.service, &[0, 1], &[]);
    fixture.shop.wait_for_spread(&[0, 1], "s", &[0, 1]);
    assert_eq!(pods_of(&fixture.open()), ["pod-0", "pod-1"]);
    all_stay(flows.iter().filter(|flow| flow.is_tcp()));
}

#[test]
fn a_node_that_joins_while_another_has_no_agent_waits_for_that_one() {
    let mut fixture = Fixture::new(&[0, 1, 2]);
    fixture.shop.enter_by(0);
    let flows = fixture.open();
    assert!(fixture.shop.nodes[2].take_agent().terminate().success());
    let shop = &mut fixture.shop;
    shop.add_node();
    let _server = shop.pods[3].serve(TARGET_PORT);
    shop.publish(&fixture.service, &[0, 1, 2, 3], &[]);
    shop.start_agent(3);
    // Once the new node spreads connections to the others, its own waiting period is over.
    shop.wait_for_spread(&[3], "s", &[0, 1, 3]);
    all_stay(&flows);
    assert!(!pods_of(&fixture.open()).contains(&"pod-3"));

    fixture.shop.start_agent(2);
    fixture.shop.wait_for_spread(&[0, 1, 2], "s", &[0, 1, 2, 3]);
    all_stay(&flows);
}

#[test]
fn the_address_stays_when_a_local_services_only_pod_moves() {
    let fixture = Fixture::with(Shop::LABELS, &[0], |s| s.with("externalTrafficPolicy", "Local"));
    let takings = || {
        Vec::from_iter(
            fixture
                .shop
                .nodes
                .iter()
                .map(|node| node.agent().log().matches("INFO answering for").count()),
        )
    };
    let before = takings();
    for pod in [1, 2, 0] {
        fixture.shop.publish(&fixture.service, &[], &[]);
        fixture.shop.nodes.iter().for_each(|node| node.wait_for_backends("[fd00::f0]:80/6", 0));
        fixture.set_endpoints(&[pod], &[]);
    }
    assert_eq!(takings(), before);
}
