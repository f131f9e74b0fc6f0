//! Prometheus metrics and Kubernetes Events.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write},
    process::Command,
};

use nearside_lab::{Node, Service, Site, Slice, at, eventually, eventually_eq, output};
use serde_json::{Value, json};

use crate::{Stage, TARGET_PORT, VIP, packet::Edge};

pub const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring");

pub fn page(node: &Node) -> String {
    let mut stream = eventually("the port", || node.connect(at("127.0.0.1:10249"))).0;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

pub fn scrape(node: &Node) -> BTreeMap<String, f64> {
    let page = page(node);
    let samples =
        page.lines().filter(|line| !line.starts_with('#')).flat_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
}

/// Gives a slice the annotation by which the controller says that it has just changed.
pub fn just_changed(slice: Slice) -> Value {
    let (mut slice, now) =
        (Value::from(slice), output(Command::new("date").args(["-u", "+%FT%TZ"])));
    slice["metadata"]["annotations"] =
        json!({ "endpoints.kubernetes.io/last-change-trigger-time": now.trim() });
    slice
}

#[test]
fn metrics_follow_events_and_the_set_of_series_stays_the_same() {
    const CONNECTIONS: &str = "nearside_connections_total{tier=\"any\"}";
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    let first = scrape(&edge.n1);
    edge.n1.connect(at(VIP)).err().unwrap();
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        (0..4).for_each(|_| drop(edge.n1.ask(at(VIP)).unwrap()));
    }
    edge.site.apply(just_changed(edge.service.slice(&[&edge.local, &edge.remote])));
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 2);
    eventually_eq(|| scrape(&edge.n1)["kubeproxy_network_programming_duration_seconds_count"], 1.0);
    let second = scrape(&edge.n1);
    assert_eq!(
        [CONNECTIONS, "nearside_refusals_total{cause=\"no_backend\"}", "nearside_services"]
            .map(|name| second[name]),
        [8.0, 1.0, 2.0]
    );
    assert!(second["kubeproxy_sync_proxy_rules_duration_seconds_count"] >= 3.0);
    assert_eq!(
        second["nearside_map_entries{map=\"frontends\"}"],
        edge.n1.dump("frontends").len() as f64
    );

    edge.servers[0] = None;
    edge.n1.reaches(at(VIP), &["remote"]);
    let third = scrape(&edge.n1);
    assert_eq!(
        ["nearside_ejections_total", "nearside_ejected_backends"].map(|name| third[name]),
        [1.0; 2]
    );
    assert!(first.keys().eq(third.keys()));

    edge.n1.start_agent(&[]);
    edge.n1.ask(at(VIP)).unwrap();
    assert_eq!(scrape(&edge.n1)[CONNECTIONS], third[CONNECTIONS] + 1.0);
}

#[test]
fn promtool_passes_the_metrics_and_the_alerts() {
    let mut stage = Stage::new();
    stage.node.start_agent(&["--metrics-names", "services"]);
    let scraped = stage.site.file("scraped");
    fs::write(&scraped, page(&stage.node)).unwrap();
    let promtool = |words: [&str; 2]| {
        let mut command = Command::new("promtool");
        command.args(words).current_dir(MONITORING);
        command
    };
    output(promtool(["check", "metrics"]).stdin(File::open(scraped).unwrap()));
    output(promtool(["check", "rules"]).arg("alerts.yaml"));
    output(promtool(["test", "rules"]).arg("alerts.test.yaml"));
}

#[test]
fn a_bad_annotation_is_one_event_however_many_nodes_see_it_and_a_flood_is_slowed() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    let get = |edge: &Edge, route: &str| -> Value {
        let answer = edge.site.api_server().request(
            "GET",
            &format!("/api/v1/namespaces/default/{route}"),
            String::new(),
        );
        serde_json::from_str(&answer.unwrap()).unwrap()
    };
    let events = |edge: &Edge| {
        get(edge, "events?fieldSelector=reason=BadAnnotation")["items"].as_array().unwrap().clone()
    };
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "pol"));
    let event = eventually("an Event", || events(&edge).pop().ok_or(()));
    assert_eq!(event["involvedObject"]["uid"], get(&edge, "services/s")["metadata"]["uid"]);
    assert!(event["message"].as_str().unwrap().contains("unknown tier \"pol\""), "{event}");
    edge.n2.wait_for_log(&["unknown tier"]);
    drop(edge.n2.take_agent());

    let flood = (0..40)
        .fold(Service::new("flood", "10.96.0.81").tcp(80, TARGET_PORT), |flood, number| {
            flood.annotated(&format!("nearside/typo-{number:02}"), "x")
        });
    edge.site.apply(&flood);
    edge.n1.wait_for_log(&["typo-39"]);
    eventually_eq(|| events(&edge).len(), 5);
    assert_eq!(events(&edge).iter().filter(|e| e["involvedObject"]["name"] == "s").count(), 1);
    assert!(!edge.n1.agent().log().contains("cannot post"));
}
