//! `nearside trace`, which shows the datapath's decisions as they are made.

use std::{process::Command, time::Duration};

use lb_common::Path;
use nearside_lab::{Node, Pool, Process, at, eventually, eventually_eq, output};
use serde_json::{Value, json};

use crate::{VIP, namespaces::wait_for_path, packet::Edge};

fn start(node: &Node, name: &str, words: &[&str]) -> Process {
    let trace = node.spawn(name, node.nearside("trace").args(words));
    eventually("tracing", || trace.log().contains("tracing;").then_some(()).ok_or(trace.log()));
    trace
}

fn is_on(node: &Node) -> bool {
    let bpftool = |words: &[&str]| -> Value {
        serde_json::from_str(&output(Command::new("bpftool").args(words))).unwrap()
    };
    let link = node.pin_dir().join("links/connect4");
    let program =
        bpftool(&["-j", "link", "show", "pinned", link.to_str().unwrap()])["prog_id"].to_string();
    let maps = bpftool(&["-j", "prog", "show", "id", &program])["map_ids"].clone();
    let mut maps = maps.as_array().unwrap().iter().map(Value::to_string);
    let switch =
        maps.find(|id| bpftool(&["-j", "map", "show", "id", id])["name"] == "tracing").unwrap();
    bpftool(&["map", "dump", "id", &switch])[0]["value"]["is_on"] == 1
}

#[test]
fn trace_shows_decisions_with_their_causes_and_is_off_without_a_reader() {
    let edge = Edge::new();
    let service = edge
        .service
        .clone()
        .with("sessionAffinity", "ClientIP")
        .with("externalTrafficPolicy", "Local");
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.remote]));
    edge.n1.wait_for_backends("10.0.0.11:30080/17 outside", 0);
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 1);
    assert!(!is_on(&edge.n1));
    let trace = start(&edge.n1, "json", &["-o", "json"]);
    let mut text = start(&edge.n1, "text", &[VIP, "--count", "1"]);
    assert!(is_on(&edge.n1));

    let pod = edge.n1.pod("pod");
    let node_port = edge.node_ports()[0];
    edge.outside.transient_udp(node_port, Duration::from_secs(1)).send_to(b"?", node_port).unwrap();
    eventually_eq(|| edge.n1.counter("dropped_no_local_backend"), 1);
    (0..2).for_each(|_| drop(pod.ask(at(VIP)).unwrap()));
    pod.connect((edge.remote.ipv4, 8080).into()).unwrap();
    pod.connect(at(crate::VIP6)).err().unwrap();
    let lines =
        || -> Vec<Value> { trace.log().lines().skip(1).flat_map(serde_json::from_str).collect() };
    let summary = |line: &Value| {
        json!([line["outcome"], line["cause"], line["frontend"], line["backend"], line["node"]])
    };
    eventually_eq(
        || Value::from_iter(lines().iter().map(summary)),
        json!([
            ["dropped", "no_local_backend", "10.0.0.11:30080", null, null],
            ["sent", "random", VIP, "10.244.2.2:8080", "n2"],
            ["sent", "affinity", VIP, "10.244.2.2:8080", "n2"],
            ["refused", "no_backend", crate::VIP6, null, null],
        ]),
    );
    assert!(lines()[0]["client"].as_str().unwrap().starts_with(&edge.outside.ipv4.to_string()));
    assert!(lines()[1]["process"].as_u64() > Some(0) && lines()[1]["service"]["name"] == "s");
    eventually_eq(|| text.has_exited(), true);
    assert!(
        text.log().ends_with(
            "-> 10.96.0.80:80/TCP  default/s  sent to 10.244.2.2:8080 on n2, tier any, random\n"
        ),
        "{}",
        text.log()
    );
    drop(trace);
    eventually_eq(|| is_on(&edge.n1), false);
}

#[test]
fn trace_counts_the_events_that_it_loses() {
    let edge = Edge::new();
    let trace = start(&edge.n1, "json", &["-o", "json"]);
    let socket = edge.n1.transient_udp(at(VIP), Duration::from_secs(1));
    edge.n1.agent().pause();
    (0..2000).for_each(|_| drop(socket.send_to(b"?", at(VIP))));
    edge.n1.agent().signal(rustix::process::Signal::CONT);
    let refusals = edge.n1.counter("refused_no_backend");
    let lines = || -> Vec<Value> { trace.log().lines().flat_map(serde_json::from_str).collect() };
    eventually_eq(|| lines().iter().flat_map(|line| line["count"].as_u64()).sum::<u64>(), refusals);
    assert!(refusals >= 2000 && lines().iter().any(|line| line["outcome"] == "lost"));
}

#[test]
fn trace_names_the_pods_on_both_paths_even_after_the_client_has_exited() {
    let pool = Pool::start(&[2], &[("nearside/pool", "shop")]);
    let member = &pool.members[0];
    let (node, client, frontend) =
        (&member.node, &member.places[0].0, member.frontend_of("pod-1-2"));
    client.reaches(frontend, &["pod-1-2"]);
    // The names come from the runtime and from the scan of namespaces, and the agent may serve
    // before it has either.
    eventually_eq(|| super::json(node, "status")["agent"]["runtimeConnected"].take(), true);
    wait_for_path(node, &client.addresses(), Path::Pod);
    let (trace, text) = (start(node, "json", &["-o", "json"]), start(node, "text", &[]));
    node.agent().pause();
    output(client.command("socat").args(["-u", "/dev/null", &format!("TCP:{frontend}")]));
    node.agent().signal(rustix::process::Signal::CONT);
    let pods = || {
        let lines: Vec<Value> = trace.log().lines().flat_map(serde_json::from_str).collect();
        Value::from_iter(lines.iter().map(|line| json!([line["pod"], line["backendPod"]])))
    };
    let both = json!(["default/pod-1-1", "default/pod-1-2"]);
    eventually_eq(pods, json!([both]));
    pool.site.unhooked(client).ask(frontend).unwrap();
    eventually_eq(pods, json!([both, both]));
    node.ask(frontend).unwrap();
    eventually_eq(pods, json!([both, both, [null, "default/pod-1-2"]]));
    let line = " (default/pod-1-1) -> 10.96.1.2:80/TCP  default/pod-1-2  sent to 10.244.1.3:8080 (default/pod-1-2) on n1";
    eventually_eq(|| text.log().matches(line).count(), 2);
}
