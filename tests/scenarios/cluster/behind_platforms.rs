//! Agents that reach the API server through stand-ins for YurtHub and MetaServer.
//!
//! `cargo xtask test --platforms` also runs the core scenarios behind these stand-ins.

use nearside_lab::{Node, Platform, Service, Site, at, eventually, node, output};
use serde_json::{Value, json};

use super::offline::{healthz, save_and_stop};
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
    for loses_its_store in [false, true] {
        save_and_stop(&mut edge);
        edge.n1.wipe_datapath();
        if loses_its_store {
            edge.n1.platform().lose_store();
        }
        edge.n1.start_agent(&[]);
        edge.n1.wait_for_log(&["cannot watch Services", "the cloud"]);
        serves(&edge, &["local", "remote"]);
    }
    edge.n1.platform().go_online();
    serves(&edge, &["local"]);
    edge.site.apply(second(&edge));
    serves(&edge, &["local", "remote"]);
}

#[test]
fn behind_yurthub_1_5_a_node_keeps_up_online_and_serves_offline() {
    keeps_up_online_and_serves_offline(Platform::YurtHub);
}

#[test]
fn behind_yurthub_1_6_a_node_keeps_up_online_and_serves_offline() {
    keeps_up_online_and_serves_offline(Platform::YurtHubMultiplexer);
}

#[test]
#[ignore = "long"]
fn behind_metaserver_a_node_keeps_up_online_and_serves_offline() {
    keeps_up_online_and_serves_offline(Platform::MetaServer);
}

/// The agent lists the weighted Nodes and the ServiceCIDRs separately, so the platform must pass
/// both of those lists on.
fn has_weights_and_service_ranges_and_no_complaint(platform: Platform) {
    let site = Site::behind(platform);
    let [drained, far] = ["drained", "far"].map(|name| site.bare_node(name));
    let _servers = [&drained, &far].map(|node| node.serve(TARGET_PORT));
    site.apply(node("drained", &[("nearside/pool", "plant"), ("nearside/weight", "0")]));
    site.apply(node("far", &[("nearside/pool", "plant")]));
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    site.apply(&service.clone().annotated("nearside/locality", "any"));
    site.apply(service.slice(&[&drained, &far]));
    let node = site.node("n1", "shop");
    node.reaches(at(VIP), &["far"]);
    node.is_refused(at("10.96.9.9:80"));
    let (log, status) = (node.agent().log(), tools::json(&node, "status"));
    assert!(!log.contains("ERROR") && !log.contains("cannot watch"), "{log}");
    assert_eq!(status["agent"]["problems"], json!([]));
    assert!(status["agent"]["dataAgeSeconds"].is_number(), "{status}");
}

#[test]
fn behind_yurthub_1_5_a_node_has_weights_and_service_ranges_and_no_complaint() {
    has_weights_and_service_ranges_and_no_complaint(Platform::YurtHub);
}

#[test]
fn behind_yurthub_1_6_a_node_has_weights_and_service_ranges_and_no_complaint() {
    has_weights_and_service_ranges_and_no_complaint(Platform::YurtHubMultiplexer);
}

#[test]
fn behind_metaserver_a_node_has_weights_and_service_ranges_and_no_complaint() {
    has_weights_and_service_ranges_and_no_complaint(Platform::MetaServer);
}

#[test]
fn yurthubs_cache_keeps_every_service_although_some_lists_of_nodes_are_empty() {
    let mut edge = Edge::on(Site::behind(Platform::YurtHub), Node::pod);
    edge.set_backend(&edge.local);
    edge.n1.start_agent(&["--pool-label=nearside/pool", "--default-locality=pool"]);
    edge.n1.wait_for_log(&["from a full list"]);
    edge.site.apply(node("n1", &[("nearside/pool", "alone")]));
    eventually("the new pool", || {
        (tools::json(&edge.n1, "status")["agent"]["pool"] == "alone").then_some(()).ok_or(())
    });
    edge.n1.platform().go_offline();
    let mut curl = edge.n1.command("curl");
    curl.args(["--silent", "--noproxy", "*", "http://127.0.0.1:10261/api/v1/services"]);
    let cached: Value = serde_json::from_str(&output(&mut curl)).unwrap();
    assert_eq!(cached["items"].as_array().map(Vec::len), Some(2), "{cached}");
}

#[test]
#[ignore = "long"]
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
    // The store fills only once the agent has opened its watches, and a watch replays it.
    let remote = edge.remote.ipv4.to_string();
    for (route, words) in [
        ("api/v1/services", ["10.96.0.1", "10.96.0.80"]),
        ("apis/discovery.k8s.io/v1/endpointslices", [r#""name":"kubernetes""#, &remote]),
        ("api/v1/nodes", ["an-earlier-one", "n2"]),
    ] {
        // The watch's timeout includes the time that the cloud takes to accept the watch.
        let mut seconds = 1;
        eventually(route, || {
            seconds += 2;
            let url = format!("http://127.0.0.1:10550/{route}?watch=true&timeoutSeconds={seconds}");
            let replay = output(edge.n1.command("curl").args(["--silent", "--noproxy", "*", &url]));
            words.iter().all(|word| replay.contains(word)).then_some(()).ok_or(replay)
        });
    }
    edge.site.apply(&Service::new("later", "10.96.0.81").tcp(80, TARGET_PORT));
    edge.n1.wait_for_backends("10.96.0.81:80/6", 0);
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
        edge.n1.wait_for_log(&["cannot watch Services"]);
        assert_eq!(edge.n1.kernel_view()[&format!("{VIP}/6")].len(), 1);
        assert_eq!(healthz(&edge).1.is_null(), !has_snapshot, "a cache's age is unknown");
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
                node.wait_for_log(&["INFO", "127.0.0.1", "set --kubernetes-backend"]);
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
