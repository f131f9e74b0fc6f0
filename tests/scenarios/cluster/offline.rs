//! What the agent serves from its snapshot while the API server is unreachable.

use std::{fs, net::SocketAddr, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use nearside_lab::{
    Lane, Node, Service, Site, at, eventually, eventually_eq, node, output, under_load,
};
use serde_json::{Value, json};

use crate::{TARGET_PORT, VIP, packet::Edge};

fn online() -> Edge {
    Edge::on(Site::with_api_server(), Node::pod)
}

fn snapshot(edge: &Edge) -> PathBuf {
    edge.n1.state_dir().join("snapshot")
}

/// Stops N1's agent with SIGTERM, which makes it save its snapshot first.
pub fn save_and_stop(edge: &mut Edge) {
    assert!(edge.n1.take_agent().terminate().success());
}

pub fn healthz(edge: &Edge) -> (u16, Value) {
    let (status, _, body) =
        eventually("/healthz", || edge.n1.get(at("127.0.0.1:10256"), "/healthz"));
    (status, body["dataAgeSeconds"].clone())
}

#[test]
fn a_node_starts_and_keeps_up_with_no_api_server_and_no_default_route() {
    let mut edge = online();
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node,pool"));
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    let pod = edge.n1.pod("pod");
    pod.reaches(at(VIP), &["local"]);
    assert!(matches!(healthz(&edge), (200, Value::Number(_))));
    save_and_stop(&mut edge);
    assert_eq!(fs::metadata(snapshot(&edge)).unwrap().permissions().mode() & 0o777, 0o600);
    edge.site.api_server().stop();
    edge.n1.wipe_datapath();
    edge.n1.ip(&format!("route delete default\nroute add 10.244.2.0/24 via {}", edge.n2.ipv4));

    edge.n1.start_agent(&[]);
    assert_eq!([pod.ask(at(VIP)).unwrap(), edge.n1.ask(at(VIP)).unwrap()], ["local"; 2]);
    assert_eq!(edge.outside.ask(edge.node_ports()[0]).unwrap(), "local");
    assert!(matches!(healthz(&edge), (200, Value::Number(_))));

    // A board whose clock starts in 1970 sees a snapshot from the future, so it cannot know the
    // data's age.
    edge.n1.change_snapshot("saved_at", "2199-01-01T00:00:00Z");
    edge.n1.wipe_datapath();
    edge.n1.start_agent(&[]);
    assert_eq!(healthz(&edge), (200, Value::Null));

    edge.servers[0] = None;
    pod.reaches(at(VIP), &["remote"]);
    edge.n1.ip("address add 10.0.0.99/24 dev eth0");
    edge.outside
        .reaches(SocketAddr::from(([10, 0, 0, 99], edge.node_ports()[0].port())), &["remote"]);

    edge.site.api_server().resume(&edge.site.switch);
    edge.site.delete(&edge.service);
    eventually_eq(|| edge.n1.kernel_view().contains_key(&format!("{VIP}/6")), false);
}

#[test]
fn an_older_snapshot_never_overwrites_newer_maps() {
    let mut edge = online();
    let (gone, _server) = (edge.n1.pod("gone"), edge.n2.serve(TARGET_PORT));
    edge.site.apply(edge.service.slice(&[&gone, &edge.local]));
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 2);
    save_and_stop(&mut edge);
    edge.n1.start_agent(&["--log-level", "debug"]);
    edge.n1.wait_for_log(&["saved the snapshot"]);
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote, &edge.n2]));
    edge.n1.wait_for_backends(&format!("{VIP}/17"), 3);
    // The frontends are updated one after another, and the comparison below covers them all.
    let newer = eventually("three backends in every IPv4 frontend", || {
        let view = edge.n1.kernel_view();
        let is_ours = |key: &str| key.starts_with("10.") && key.contains("80/");
        let is_done = view.iter().all(|(key, backends)| !is_ours(key) || backends.len() == 3);
        if is_done { Ok(view) } else { Err(view) }
    });
    drop(edge.n1.take_agent());
    edge.site.api_server().stop();

    edge.n1.start_agent(&[]);
    assert_eq!(edge.n1.kernel_view(), newer);
    edge.servers[0] = None;
    edge.n1.reaches(at(VIP), &["n2", "remote"]);
    edge.n1.launch_agent(edge.n1.agent_command().arg("--max-backends=99"));
    edge.n1.wait_for_log(&["the earlier programs know more"]);
    edge.outside.reaches(edge.node_ports()[0], &["n2", "remote"]);
}

#[test]
fn after_an_offline_reboot_only_addresses_that_survive_reboots_are_used() {
    let mut edge = online();
    let mut n2 = node("n2", &[("nearside/pool", "shop")]);
    n2["status"]["addresses"] = json!([{ "type": "InternalIP", "address": edge.n2.ipv4 }]);
    edge.site.apply(n2);
    let _servers = [edge.n2.serve(TARGET_PORT), edge.outside.serve(TARGET_PORT)];
    let pod = |uid: &str| json!({ "targetRef": { "kind": "Pod", "name": uid, "uid": uid } });
    let slice =
        edge.service.slice(&[&edge.outside]).and(&edge.local, pod("a")).and(&edge.remote, pod("b"));
    edge.site.apply(slice.and(&edge.n2, pod("c")));
    let all = ["local", "n2", "outside", "remote"];
    edge.n1.reaches(at(VIP), &all);
    save_and_stop(&mut edge);
    edge.site.api_server().stop();
    edge.n1.change_snapshot("boot_id", "an earlier one");

    for (flags, count) in [(&["--stable-pod-addresses"][..], 4), (&[], 2), (&[], 2)] {
        edge.n1.wipe_datapath();
        edge.n1.start_agent(flags);
        assert_eq!(edge.n1.kernel_view()[&format!("{VIP}/6")].len(), count);
        save_and_stop(&mut edge);
    }
    edge.n1.start_agent(&[]);
    edge.n1.reaches(at(VIP), &["n2", "outside"]);
    edge.site.api_server().resume(&edge.site.switch);
    edge.n1.reaches(at(VIP), &all);
}

#[test]
fn a_bad_snapshot_or_disk_is_reported_and_does_not_stop_the_agent() {
    let mut edge = online();
    edge.set_backend(&edge.local);
    for (suffix, report) in
        [("damaged", "is damaged"), ("newer", "newer format 2"), ("foreign", "node \"n9\"")]
    {
        save_and_stop(&mut edge);
        match suffix {
            "damaged" => {
                fs::File::options().write(true).open(snapshot(&edge)).unwrap().set_len(200).unwrap()
            }
            "newer" => edge.n1.change_snapshot("version", 2),
            _ => edge.n1.change_snapshot("node", "n9"),
        }
        let bad = fs::read(snapshot(&edge)).unwrap();
        edge.n1.start_agent(&[]);
        edge.n1.wait_for_log(&[report, "set aside"]);
        assert_eq!(fs::read(snapshot(&edge).with_extension(suffix)).unwrap(), bad);
    }
    for (options, report, backend) in [("ro", "Read-only", 0), ("size=4k", "No space", 1)] {
        drop(edge.n1.take_agent());
        output(
            Command::new("mount")
                .args(["-t", "tmpfs", "-o", options, "none"])
                .arg(edge.n1.state_dir()),
        );
        let _ = fs::write(edge.n1.state_dir().join("ballast"), [0; 4096]);
        edge.n1.start_agent(&[]);
        edge.n1.wait_for_log(&["cannot save the snapshot", report]);
        edge.set_backend([&edge.remote, &edge.local][backend]);
        assert_eq!(healthz(&edge).0, 200);
    }
}

#[test]
#[ignore = "long"]
fn a_kill_during_a_save_leaves_a_readable_snapshot() {
    let mut edge = online();
    // These endpoints only make the save slow enough to be interrupted.
    for number in 0..10 {
        let mut slice = Value::from(
            Service::new("ballast", "10.96.0.99")
                .tcp(80, 80)
                .slice(&[])
                .named(&format!("ballast-{number}")),
        );
        slice["endpoints"] = (0..1000).map(|i| json!({ "addresses": [format!("10.{number}.{}.{}", 1 + i / 250, 1 + i % 250)] })).collect();
        edge.site.apply(slice);
    }
    edge.set_backend(&edge.local);
    save_and_stop(&mut edge);
    let draft = snapshot(&edge).with_extension("draft");
    let pod = edge.n1.pod("pod");
    let lanes = [
        Lane::steady(&pod, at(VIP), "local"),
        Lane::steady(&edge.outside, edge.node_ports()[0], "local"),
    ];
    let mut kill_while_saving = |_: &u32| {
        let _ = fs::remove_file(&draft);
        edge.n1.launch_agent(edge.n1.agent_command().arg("--log-level=debug"));
        eventually("a save", || {
            (draft.exists() || edge.n1.agent().log().contains("saved the")).then_some(()).ok_or(())
        });
        let log = edge.n1.take_agent().log();
        assert!(log.contains("from the snapshot") && !log.contains("set aside"), "{log}");
        draft.exists()
    };
    under_load(&lanes, || assert_eq!((0..40).filter(&mut kill_while_saving).take(3).count(), 3));
    edge.site.api_server().stop();
    edge.n1.wipe_datapath();
    edge.n1.start_agent(&[]);
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "local");
}

#[test]
fn backends_are_ejected_and_restored_offline_without_harming_other_connections() {
    let mut edge = online();
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    let (steady, pod) = (edge.n2.pod("steady"), edge.n1.pod("pod"));
    let (_server, unhooked) = (steady.serve(TARGET_PORT), edge.site.unhooked(&pod));
    let (other, frontend) = (
        Service::new("other", "10.96.0.81").tcp(80, TARGET_PORT).udp(80, TARGET_PORT),
        at("10.96.0.81:80"),
    );
    edge.site.apply(&other);
    edge.site.apply(other.slice(&[&steady]));
    edge.n1.wait_for_backends(&format!("{frontend}/17"), 1);
    unhooked.reaches(at(VIP), &["local", "remote"]);
    edge.site.api_server().stop();

    let clients = [&pod, &unhooked];
    let held: Vec<_> =
        clients.repeat(10).iter().map(|client| client.connect(at(VIP)).unwrap()).collect();
    let answers = || Vec::from_iter(held.iter().map(|connection| connection.ask().unwrap()));
    let before = answers();
    under_load(&clients.map(|client| Lane::steady(client, frontend, "steady")), || {
        for (client, (dying, left)) in clients.into_iter().zip([(0, "remote"), (1, "local")]) {
            let backend = [&edge.local, &edge.remote][dying];
            edge.servers[dying] = None;
            client.reaches(at(VIP), &[left]);
            edge.servers[dying] = Some(backend.serve(TARGET_PORT));
            client.reaches(at(VIP), &["local", "remote"]);
            backend.set_silent(true);
            client.reaches(at(VIP), &[left]);
            backend.set_silent(false);
            client.reaches(at(VIP), &["local", "remote"]);
        }
    });
    assert_eq!(answers(), before);
}

#[test]
fn trust_local_health_keeps_the_live_endpoints_of_a_node_whose_status_is_unknown() {
    let mut edge = online();
    let dead = edge.n2.pod("dead");
    let set_readiness = |edge: &Edge, status: &str| {
        let mut n2 = node("n2", &[("nearside/pool", "shop")]);
        n2["status"]["conditions"] = json!([{ "type": "Ready", "status": status }]);
        edge.site.apply(n2);
    };
    let unready = || json!({ "conditions": { "ready": false, "serving": false } });
    edge.set_backend(&edge.local);
    set_readiness(&edge, "Unknown");
    // The agent has never seen these two ready, so only the annotation can keep them.
    edge.site.apply(edge.service.slice(&[]).and(&edge.remote, unready()).and(&dead, unready()));
    edge.n1.is_refused(at(VIP));

    edge.site.apply(&edge.service.clone().annotated("nearside/trust-local-health", "true"));
    edge.n1.reaches(at(VIP), &["remote"]);
    edge.n1.wait_for_backends(&format!("{VIP}/17"), 1);
    let held = edge.n1.set_ids();
    edge.n1.start_agent(&[]);
    edge.n1.wait_for_log(&["from a full list"]);
    assert_eq!(edge.n1.set_ids(), held, "a restart has dropped it for a moment");
    let _revived = dead.serve(TARGET_PORT);
    edge.servers[1] = None;
    edge.n1.reaches(at(VIP), &["dead"]);
    // Once the node is Ready again, its kubelet's verdict on readiness overrides local health
    // checks.
    set_readiness(&edge, "True");
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 0);
}
