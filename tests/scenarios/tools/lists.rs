//! `nearside services`, `flows` and `status`, JSON logs and shell completion.

use std::process::Command;

use nearside_lab::{Node, Site, at, eventually, eventually_eq, nearside, output};
use serde_json::{Value, json};

use super::{has_row, json, run, table};
use crate::{VIP, packet::Edge};

#[test]
fn services_counts_by_tier_and_shows_the_kernel_even_with_no_agent() {
    let mut edge = Edge::new();
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node,pool"));
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    let first =
        |edge: &Edge| json(&edge.n1, &format!("services {VIP}/tcp"))["frontends"][0].clone();
    for (backend, tier, count) in [(&edge.local, "node", 3), (&edge.remote, "pool", 2)] {
        edge.set_backend(backend);
        eventually_eq(|| first(&edge)["tier"].clone(), tier);
        (0..count).for_each(|_| assert_eq!(pod.ask(at(VIP)).unwrap(), backend.name));
    }
    unhooked.reaches(at(crate::VIP6), &["remote"]);
    unhooked.ask(at(VIP)).unwrap();
    let socket = pod.udp(at(VIP));
    (0..5).for_each(|_| drop(socket.ask_at(at(VIP)).unwrap()));
    let expected = json!({
        "address": "10.96.0.80", "port": 80, "protocol": "TCP", "type": "ClusterIP", "clients": "all",
        "service": { "namespace": "default", "name": "s", "portName": "tcp-80" },
        "affinitySeconds": 0, "balance": "random", "tier": "pool", "connections": { "node": 3, "pool": 3 },
        "backends": [{ "address": "10.244.2.2", "port": 8080, "share": 1.0 }],
    });
    assert_eq!(first(&edge), expected);
    let rows = table(&edge.n1, "services default/s");
    assert_eq!(rows[0], "SERVICE TYPE FRONTEND TIER CONNECTIONS BACKENDS");
    has_row(&rows, "default/s ClusterIP 10.96.0.80:80/UDP pool pool=1 10.244.2.2:8080");
    has_row(&rows, "default/s NodePort 10.0.0.11:30080/TCP pool - 10.244.2.2:8080");
    assert_eq!(table(&edge.n1, "services default/other").len(), 1);

    drop(edge.n1.take_agent());
    has_row(
        &table(&edge.n1, "services"),
        "- - 10.96.0.80:80/TCP pool node=3,pool=3 10.244.2.2:8080",
    );
    assert!(run(&edge.n1, "services").2.contains("no agent listens"));
    edge.n1.wipe_datapath();
    let (code, _, error) = run(&edge.n1, "services");
    assert!(code == 1 && error.contains("does not serve this node"), "{error}");
}

#[test]
fn flows_shows_each_end_as_the_sockets_see_it() {
    let edge = Edge::new();
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        let connection = edge.outside.connect(edge.node_ports()[0]).unwrap();
        let (client, seen) =
            (connection.0.local_addr().unwrap(), connection.ask_for_client().unwrap());
        let flow = || json(&edge.n1, &format!("flows {client}"))["flows"][0].clone();
        let open = flow();
        assert_eq!(
            [&open["frontend"], &open["state"], &open["service"]["name"]],
            ["10.0.0.11:30080", "established", "s"]
        );
        assert_eq!(open["backend"], format!("{}:8080", backend.ipv4));
        assert_eq!(format!("{} {}", backend.name, at(open["seenAs"].as_str().unwrap()).ip()), seen);
        has_row(
            &table(&edge.n1, "flows default/s"),
            &format!("default/s TCP {client} 10.0.0.11:30080"),
        );
        drop(connection);
        eventually_eq(|| flow()["state"].clone(), "closed");
    }
}

#[test]
fn status_lists_past_incidents_and_keeps_them_through_a_restart() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    edge.n1.reaches(at(VIP), &["local", "remote"]);
    let status = json(&edge.n1, "status");
    let agent = &status["agent"];
    assert_eq!([&agent["node"], &agent["pool"], &agent["servingFrom"]], ["n1", "shop", "list"]);
    assert_eq!(status["maps"][1]["capacity"], 104_000);
    assert_eq!(status["maps"][0]["used"], edge.n1.dump("frontends").len());

    edge.site.api_server().stop();
    edge.servers[0] = None;
    edge.n1.reaches(at(VIP), &["remote"]);
    assert_eq!(json(&edge.n1, "status")["agent"]["ejected"], json!(["10.244.1.2:8080/TCP"]));
    edge.servers[0] = Some(edge.local.serve(crate::TARGET_PORT));
    edge.site.api_server().resume(&edge.site.switch);
    edge.site.apply(edge.service.slice(&[]));
    edge.n1.is_refused(at(VIP));
    edge.set_backend(&edge.local);
    let history = |node: &Node| json(node, "status")["history"].as_array().unwrap().clone();
    let past = eventually("all of it over", || {
        let history = history(&edge.n1);
        if history.iter().all(|episode| episode["until"] != Value::Null) {
            Ok(history)
        } else {
            Err(history)
        }
    });
    let rows = table(&edge.n1, "status");
    has_row(&rows, "backend 10.244.1.2:8080/TCP of default/s was out");
    has_row(&rows, "default/s had no backend at 10.96.0.80:80/TCP");
    has_row(&rows, "was lost: cannot watch");

    edge.n1.take_agent().terminate();
    assert_eq!((run(&edge.n1, "status").0, history(&edge.n1)), (1, past.clone()));
    edge.n1.start_agent(&[]);
    assert_eq!((run(&edge.n1, "status").0, history(&edge.n1)), (0, past));

    edge.site.apply(edge.service.slice(&[]));
    edge.n1.is_refused(at(VIP));
    edge.n1.take_agent().terminate();
    edge.n1.start_agent(&[]);
    has_row(&table(&edge.n1, "status"), "now 3 default/s had no backend at 10.96.0.80:80/TCP");
}

#[test]
fn logs_can_be_json_and_shells_can_complete() {
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--log-format", "json"]);
    for line in edge.n1.agent().log().lines() {
        let line: Value = serde_json::from_str(line).unwrap();
        assert!(
            ["timestamp", "level", "message"].iter().all(|key| line[key].is_string()),
            "{line}"
        );
    }
    let version = output(Command::new(nearside()).arg("--version"));
    assert_eq!(version.trim(), concat!("nearside ", env!("CARGO_PKG_VERSION")));
    let complete = r#"eval "$("$0" completions bash)"; COMP_WORDS=(nearside explain --pr); COMP_CWORD=2
        _nearside nearside --pr explain; echo "${COMPREPLY[@]}""#;
    assert_eq!(output(Command::new("bash").args(["-c", complete]).arg(nearside())), "--probe\n");
}
