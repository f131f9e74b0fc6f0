//! Upgrading from release 0.1.0, which did NAT in its TC programs, and rolling back to it.

use std::{env, fs, path::PathBuf};

use nearside_lab::{Node, Site, at, eventually, eventually_eq, output};

use super::{set_backend, with_traffic};
use crate::{
    TARGET_PORT, VIP, VIP6,
    packet::{Edge, connect_from},
    tools::json,
};

pub fn released() -> PathBuf {
    env::var_os("LAB_RELEASED_NEARSIDE").expect("`cargo xtask test` builds that release").into()
}

#[track_caller]
fn start_released(node: &mut Node) {
    let mut command = node.with_agent_settings(released());
    node.launch_agent(command.arg("run").arg(node.source.0).arg(&node.source.1));
    assert!(node.wait_until_serving());
}

/// Returns a site whose first node runs release 0.1.0 from a clean state.
fn released_on(site: Site) -> Edge {
    let mut edge = Edge::on(site, Node::pod);
    drop(edge.n1.take_agent());
    output(&mut edge.n1.nearside("cleanup"));
    start_released(&mut edge.n1);
    edge
}

/// The rule turns conntrack on, which then has its own entries for the flows that 0.1.0 has
/// translated.
fn add_a_pod_networks_masquerade(node: &Node) {
    output(node.command("nft").arg(
        "table inet cni { chain postrouting { type nat hook postrouting priority 100; \
         ip saddr 10.244.0.0/16 ip daddr != 10.0.0.0/8 masquerade; }; }",
    ));
}

fn tables(node: &Node) -> String {
    output(node.command("nft").args(["list", "tables"]))
}

#[track_caller]
fn upgrade(node: &mut Node) {
    assert!(node.take_agent().terminate().success());
    node.start_agent(&[]);
    node.wait_for_log(&["open flows of release 0.1.0 into conntrack"]);
    has_nothing_left_of_it(node);
}

#[track_caller]
fn has_nothing_left_of_it(node: &Node) {
    let pins = ["v1/flows", "v1/frontend_filter", "v1/devices", "v1/handover", "exporters"];
    eventually_eq(|| pins.map(|pin| node.pin_dir().join(pin).exists()), [false; 5]);
    assert!(!tables(node).contains("nearside_upgrade"));
    let rules = output(node.command("nft").args("list chain inet nearside leaving4".split(' ')));
    assert!(rules.contains("masquerade") && !rules.contains("masquerade to"), "{rules}");
}

#[test]
fn no_connection_is_lost_on_a_node_without_conntrack() {
    with_traffic(&mut released_on(Site::with_manifests()), upgrade);
}

#[test]
fn no_connection_is_lost_where_conntrack_has_clashing_entries() {
    let mut edge = released_on(Site::with_manifests());
    add_a_pod_networks_masquerade(&edge.n1);
    with_traffic(&mut edge, upgrade);
}

#[test]
fn hairpin_and_port_translated_flows_survive_the_upgrade() {
    let mut edge = released_on(Site::with_manifests());
    add_a_pod_networks_masquerade(&edge.n1);
    set_backend(&edge, &edge.local);
    let (pod, itself) = (edge.n1.pod("pod"), edge.site.unhooked(&edge.local));
    let pod = edge.site.unhooked(&pod);
    pod.reaches(at(VIP), &["local"]);
    let [by_service, direct] =
        [at(VIP), (edge.local.ipv4, TARGET_PORT).into()].map(|to| connect_from(&pod, 20_000, to));
    let open = [by_service, direct, itself.connect(at(VIP)).unwrap()];
    let all_answer = || open.iter().for_each(|open| assert_eq!(open.ask().unwrap(), "local"));
    all_answer();
    upgrade(&mut edge.n1);
    all_answer();
}

#[test]
fn flows_that_another_tool_masquerades_survive_the_upgrade() {
    let mut edge = released_on(Site::with_manifests());
    edge.n1.nft(
        "table inet cni { chain postrouting { type nat hook postrouting priority 100; \
         iifname \"pod*\" oifname eth0 masquerade fully-random; }; }",
    );
    set_backend(&edge, &edge.remote);
    let pod = edge.site.unhooked(&edge.local);
    let open = [VIP, VIP6].map(|vip| (pod.connect(at(vip)).unwrap(), pod.connect_udp(at(vip))));
    let (server, node_ips) = (edge.servers[1].take().unwrap(), edge.n1.addresses());
    let all_answer = || {
        for ((connection, socket), node) in open.iter().zip(node_ips) {
            assert_eq!(connection.ask_for_client().unwrap(), format!("remote {node}"));
            assert_eq!(socket.ask().unwrap().0, "remote");
        }
        server.take_senders()
    };
    server.take_senders();
    let senders = all_answer();
    upgrade(&mut edge.n1);
    assert_eq!(all_answer(), senders, "the backend sees other UDP ports");
}

#[test]
fn a_rollback_and_a_second_upgrade_keep_connections_on_a_node_with_a_masquerade() {
    let mut edge = Edge::new();
    add_a_pod_networks_masquerade(&edge.n1);
    with_traffic(&mut edge, |node| {
        assert!(node.take_agent().terminate().success());
        start_released(node);
        // The manual gives this step for a rollback.
        output(node.command("nft").args("delete table inet nearside".split(' ')));
        assert!(!tables(node).contains("nearside"));
        upgrade(node);
    });
}

#[test]
fn a_connection_survives_the_upgrade_when_conntrack_still_has_an_earlier_one_on_its_ports() {
    let mut edge = Edge::new();
    add_a_pod_networks_masquerade(&edge.n1);
    set_backend(&edge, &edge.local);
    let frontend = edge.node_ports()[0];
    let earlier = connect_from(&edge.outside, 20_000, frontend);
    assert_eq!(earlier.ask().unwrap(), "local");
    socket2::SockRef::from(&earlier.0).set_linger(Some(std::time::Duration::ZERO)).unwrap();
    // The entry of the reset connection must still be there at the upgrade.
    edge.n1.sysctl("netfilter/nf_conntrack_tcp_timeout_close", "600");
    let client = earlier.0.local_addr().unwrap();
    drop(earlier);
    let state = |node: &Node| node.tracked_connection(client, frontend).map(|entry| entry.state);
    eventually_eq(|| state(&edge.n1), Some("CLOSE".to_string()));

    start_released(&mut edge.n1);
    edge.n1.nft(
        "delete table inet nearside
        table inet own { chain skip { type filter hook prerouting priority raw; notrack; }; }",
    );
    let connection = connect_from(&edge.outside, 20_000, frontend);
    assert_eq!(connection.ask().unwrap(), "local");
    edge.n1.nft("delete table inet own");
    upgrade(&mut edge.n1);
    assert_eq!(state(&edge.n1).as_deref(), Some("ESTABLISHED"));
    assert_eq!(connection.ask().unwrap(), "local");
}

mod on_the_host {
    use super::*;
    use crate::upgrade::on_the_host::fail_at_each_step;

    #[test]
    #[ignore = "long"]
    fn an_upgrade_that_fails_at_any_step_loses_no_connection() {
        let mut edge = released_on(Site::with_manifests());
        add_a_pod_networks_masquerade(&edge.n1);
        with_traffic(&mut edge, |node| {
            fail_at_each_step(node);
            node.start_agent(&[]);
        });
        has_nothing_left_of_it(&edge.n1);
    }

    #[test]
    fn changes_that_only_the_old_releases_maps_hold_are_served_with_no_api_server() {
        let mut edge = released_on(Site::with_api_server());
        edge.site.apply(edge.service.slice(&[&edge.local]));
        edge.outside.reaches(edge.node_ports()[0], &["local"]);
        assert!(edge.n1.take_agent().terminate().success());
        start_released(&mut edge.n1);
        edge.n1.wait_for_log(&["from a full list"]);
        let snapshot = edge.n1.state_dir().join("snapshot");
        let saved = fs::read(&snapshot).unwrap();
        // A folder in the snapshot's place keeps the agent from saving the next change.
        eventually("a folder, which a save can forestall", || {
            fs::remove_file(&snapshot).and_then(|()| fs::create_dir_all(snapshot.join("obstacle")))
        });
        edge.site.apply(edge.service.slice(&[&edge.remote]));
        edge.outside.reaches(edge.node_ports()[0], &["remote"]);
        drop(edge.n1.take_agent());
        fs::remove_dir_all(&snapshot).unwrap();
        fs::write(&snapshot, saved).unwrap();

        edge.site.api_server().stop();
        edge.n1.start_agent(&[]);
        edge.n1.wait_for_log(&["from the snapshot"]);
        has_nothing_left_of_it(&edge.n1);
        edge.outside.reaches(edge.node_ports()[0], &["remote"]);
        edge.local.reaches(at(VIP), &["remote"]);
    }

    #[test]
    fn the_old_releases_snapshot_and_history_open_with_no_api_server() {
        let mut edge = released_on(Site::with_api_server());
        set_backend(&edge, &edge.remote);
        edge.site.apply(edge.service.slice(&[]));
        edge.n1.is_refused(at(VIP));
        set_backend(&edge, &edge.remote);
        assert!(edge.n1.take_agent().terminate().success());
        let status = edge.n1.with_agent_settings(released()).args(["status", "-ojson"]).output();
        let status: serde_json::Value = serde_json::from_slice(&status.unwrap().stdout).unwrap();
        let past = status["history"].as_array().unwrap();
        assert!(!past.is_empty() && fs::exists(edge.n1.state_dir().join("snapshot")).unwrap());

        edge.site.api_server().stop();
        edge.n1.wipe_datapath();
        edge.n1.start_agent(&[]);
        edge.n1.wait_for_log(&["from the snapshot"]);
        edge.outside.reaches(edge.node_ports()[0], &["remote"]);
        eventually("the whole history", || {
            let history = json(&edge.n1, "status")["history"].as_array().unwrap().clone();
            past.iter().all(|episode| history.contains(episode)).then_some(()).ok_or(history)
        });
    }
}
