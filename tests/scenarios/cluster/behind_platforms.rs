//! Agents that reach the API server through stand-ins for YurtHub and MetaServer.
//!
//! `cargo xtask test --platforms` also runs the core scenarios behind these stand-ins.

use nearside_lab::{Node, Platform, Service, Site, at, eventually, eventually_eq, node};
use serde_json::json;

use super::offline::save_and_stop;
use crate::{TARGET_PORT, VIP, VIP6, packet::Edge, tools};

const API: &str = "10.96.0.1:443";

#[track_caller]
fn serves(edge: &Edge, names: &[&str]) {
    let unhooked = edge.site.unhooked(&edge.local);
    for (client, frontend) in
        [(&*edge.n1, at(VIP)), (&unhooked, at(VIP)), (&*edge.outside, edge.node_ports()[0])]
    {
        client.reaches(frontend, names);
        eventually("an answer by UDP", || {
            let socket = client.transient_udp(frontend, std::time::Duration::from_millis(300));
            let (name, from) = socket.ask_at(frontend).map_err(|error| error.to_string())?;
            (names.contains(&&*name) && from == frontend).then_some(()).ok_or(name)
        });
    }
}

fn keeps_up_online_and_serves_offline(platform: Platform) {
    let mut edge = Edge::on(Site::behind(platform), Node::pod);
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "pool"));
    edge.site.apply(edge.service.slice(&[&edge.local]));
    edge.site.apply(edge.service.slice6(&[&edge.remote]));
    serves(&edge, &["local"]);
    edge.n1.reaches(at(VIP6), &["remote"]);
    let second = |edge: &Edge| edge.service.slice(&[&edge.remote]).named("second");
    edge.site.apply(second(&edge));
    serves(&edge, &["local", "remote"]);

    edge.n1.platform().go_offline();
    edge.site.delete(second(&edge));
    edge.servers[0] = None;
    serves(&edge, &["remote"]);
    edge.servers[0] = Some(edge.local.serve(TARGET_PORT));
    serves(&edge, &["local", "remote"]);
    edge.n1.platform().go_online();
    serves(&edge, &["local"]);

    edge.site.apply(second(&edge));
    serves(&edge, &["local", "remote"]);
    edge.n1.platform().go_offline();
    for loses_its_store in [false, true] {
        save_and_stop(&mut edge);
        edge.n1.wipe_datapath();
        if loses_its_store {
            edge.n1.platform().lose_store();
        }
        edge.n1.start_agent(&[]);
        match (platform, loses_its_store) {
            (Platform::MetaServer, false) => edge.n1.wait_for_log(&["from a full list"]),
            (Platform::YurtHub, false) => edge.n1.wait_for_log(&["cannot watch Nodes", "ignored"]),
            (_, true) => edge.n1.wait_for_log(&["cannot watch Services", "the list is empty"]),
        }
        serves(&edge, &["local", "remote"]);
    }
    edge.site.delete(second(&edge));
    edge.n1.platform().go_online();
    serves(&edge, &["local"]);
}

#[test]
fn behind_yurthub_a_node_keeps_up_online_and_serves_offline() {
    keeps_up_online_and_serves_offline(Platform::YurtHub);
}

#[test]
fn behind_metaserver_a_node_keeps_up_online_and_serves_offline() {
    keeps_up_online_and_serves_offline(Platform::MetaServer);
}

#[test]
fn pod_addresses_from_an_api_proxys_cache_are_not_trusted_after_a_reboot() {
    let mut edge = Edge::on(Site::behind(Platform::MetaServer), Node::pod);
    let report_boot = |edge: &Edge, id: &str| {
        let mut n1 = node("n1", &[("nearside/pool", "shop")]);
        n1["status"]["nodeInfo"]["bootID"] = id.trim().into();
        edge.site.apply(n1);
    };
    let _server = edge.outside.serve(TARGET_PORT);
    let pod = json!({ "targetRef": { "kind": "Pod", "name": "p", "uid": "p" } });
    edge.site.apply(edge.service.slice(&[&edge.outside]).and(&edge.remote, pod));
    edge.n1.reaches(at(VIP), &["outside", "remote"]);
    report_boot(&edge, "an-earlier-one");
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 1);
    save_and_stop(&mut edge);
    edge.n1.change_snapshot("boot_id", "an-earlier-one");
    edge.n1.platform().go_offline();

    // The second agent starts from the first agent's snapshot, and the third starts with no
    // snapshot.
    for has_snapshot in [true, true, false] {
        edge.n1.wipe_datapath();
        if !has_snapshot {
            std::fs::remove_file(edge.n1.state_dir().join("snapshot")).unwrap();
        }
        edge.n1.start_agent(&[]);
        assert_eq!(edge.n1.kernel_view()[&format!("{VIP}/6")].len(), 1);
        edge.n1.wait_for_log(&["from a full list"]);
        assert_eq!(edge.n1.kernel_view()[&format!("{VIP}/6")].len(), 1);
        save_and_stop(&mut edge);
    }
    edge.n1.start_agent(&[]);
    report_boot(&edge, &std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap());
    edge.n1.platform().go_online();
    edge.n1.reaches(at(VIP), &["outside", "remote"]);
}

#[test]
fn pods_reach_the_platforms_proxy_but_never_the_nodes_loopback() {
    for (platform, address) in
        [(Platform::YurtHub, "169.254.2.1:10268"), (Platform::MetaServer, "169.254.30.10:10551")]
    {
        let on_its_own_thread = move || {
            let site = Site::behind(platform);
            let mut node = site.node("n1", "shop");
            node.ip(&format!("address add {}/32 dev lo", at(address).ip()));
            let _proxy = node.serve_as(at(address).port(), "the proxy");
            let pod = node.pod("pod");
            let clients = [site.unhooked(&pod), pod];
            if platform == Platform::MetaServer {
                node.wait_for_log(&["127.0.0.1", "set --kubernetes-backend"]);
                clients.iter().for_each(|client| client.is_refused(at(API)));
                let refusal =
                    node.agent_command().arg("--kubernetes-backend=127.0.0.1:10550").output();
                assert!(String::from_utf8_lossy(&refusal.unwrap().stderr).contains("loopback"));
                node.start_agent(&["--kubernetes-backend", address]);
            }
            clients.iter().for_each(|client| client.reaches(at(API), &["the proxy"]));
            assert_eq!(tools::json(&node, "status")["agent"]["problems"], json!([]));
        };
        std::thread::spawn(on_its_own_thread).join().unwrap();
    }
}

#[test]
fn metaservers_replayed_watches_change_nothing_and_cause_no_relist() {
    let site = Site::behind(Platform::MetaServer);
    site.apply(
        &Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT).annotated("nearside/locality", "pol"),
    );
    let node = site.node("n1", "shop");
    for round in 1..=3 {
        eventually_eq(|| node.platform().watches_begun() >= 7 * round, true);
        node.platform().go_online();
    }
    let log = node.agent().log();
    assert_eq!(
        [log.matches("unknown tier").count(), log.matches("again").count()],
        [1, 0],
        "{log}"
    );
}
