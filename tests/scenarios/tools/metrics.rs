//! Prometheus metrics, the dashboard and alerts that use them, and Kubernetes Events.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Read, Write},
    process::Command,
};

use nearside_lab::{Node, Service, Site, at, eventually, eventually_eq, output};
use serde_json::{Value, json};

use crate::{TARGET_PORT, VIP, packet::Edge};

const MONITORING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/monitoring");

fn page(node: &Node) -> String {
    let mut stream = eventually("the port", || node.connect(at("127.0.0.1:10249"))).0;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response.split_once("\r\n\r\n").unwrap().1.into()
}

fn scrape(node: &Node) -> BTreeMap<String, f64> {
    let page = page(node);
    let samples =
        page.lines().filter(|line| !line.starts_with('#')).flat_map(|line| line.rsplit_once(' '));
    samples.map(|(name, value)| (name.into(), value.parse().unwrap())).collect()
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
    let mut slice = Value::from(edge.service.slice(&[&edge.local, &edge.remote]));
    let now = output(Command::new("date").args(["-u", "+%FT%TZ"]));
    slice["metadata"]["annotations"] =
        json!({ "endpoints.kubernetes.io/last-change-trigger-time": now.trim() });
    edge.site.apply(slice);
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

    // Counters restart from zero. Resuming from the part that the maps hold would look like a
    // burst.
    edge.n1.start_agent(&[]);
    edge.n1.ask(at(VIP)).unwrap();
    assert_eq!(scrape(&edge.n1)[CONNECTIONS], 1.0);
}

#[test]
fn promtool_passes_and_the_dashboard_and_alerts_use_only_metrics_that_exist() {
    let site = Site::with_api_server();
    let node = site.node("n1", "shop");
    let (page, scraped, rules) = (page(&node), site.file("scraped"), site.file("dashboard.yaml"));
    fs::write(&scraped, &page).unwrap();
    let promtool = |words: [&str; 2]| {
        let mut command = Command::new("promtool");
        command.args(words).current_dir(MONITORING);
        command
    };
    output(promtool(["check", "metrics"]).stdin(File::open(scraped).unwrap()));
    output(promtool(["test", "rules"]).arg("alerts.test.yaml"));

    let [dashboard, alerts] = ["dashboard.json", "alerts.yaml"]
        .map(|name| fs::read_to_string(format!("{MONITORING}/{name}")).unwrap());
    let panels = serde_json::from_str::<Value>(&dashboard).unwrap()["panels"].take();
    let targets =
        panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = targets.enumerate().map(|(number, target)| {
        json!({ "record": format!("query{number}"), "expr": target["expr"].as_str().unwrap().replace("$__rate_interval", "5m") })
    });
    fs::write(
        &rules,
        json!({ "groups": [{ "name": "dashboard", "rules": Value::from_iter(queries) }] })
            .to_string(),
    )
    .unwrap();
    output(promtool(["check", "rules"]).arg("alerts.yaml").arg(rules));

    let both = dashboard + &alerts;
    let words = both.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names: Vec<_> = words
        .filter(|word| ["nearside_", "kubeproxy_", "process_"].iter().any(|p| word.starts_with(p)))
        .collect();
    assert!(names.len() > 15);
    for name in names {
        assert!(page.lines().any(|line| line.split(['{', ' ']).next() == Some(name)), "no {name}");
    }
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
