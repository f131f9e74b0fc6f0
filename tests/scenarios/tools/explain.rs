//! `nearside explain`, which gives the reason why each endpoint is used or not.

use nearside_lab::{Node, Pool, Service, Site, at, eventually_eq, node};
use serde_json::{Value, json};

use super::{has_row, json, run, table};
use crate::{TARGET_PORT, VIP, packet::Edge};

/// Returns the given fields of each endpoint of the first route, as one line per endpoint.
fn endpoints(explanation: &Value, fields: &[&str]) -> Vec<String> {
    let endpoints = explanation["services"][0]["routes"][0]["endpoints"].as_array().unwrap().iter();
    let line = |e: &Value| {
        Vec::from_iter(fields.iter().map(|f| e[f].to_string().replace('"', ""))).join(" ")
    };
    endpoints.map(line).collect()
}

#[test]
fn explain_gives_every_endpoints_tier_and_reason() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    edge.site.apply(node("far", &[("nearside/pool", "plant")]));
    let far = edge.site.bare_node("far");
    let [unready, leaving, portless] =
        ["unready", "leaving", "portless"].map(|name| edge.n1.pod(name));
    let stranger = far.pod("stranger");
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node,pool"));
    let slice = edge.service.slice(&[&edge.local, &edge.remote, &stranger]);
    let slice = slice.and(&unready, json!({ "conditions": { "ready": false, "serving": false } }));
    edge.site.apply(
        slice.and(&leaving, json!({ "conditions": { "ready": false, "terminating": true } })),
    );
    edge.site.apply(Service::new("s", "10.96.0.80").tcp(81, 81).slice(&[&portless]).named("odd"));
    let fields = ["address", "node", "pool", "tier", "used", "reason"];
    let explain = |edge: &Edge, flags: &str| json(&edge.n1, &format!("explain {VIP}/TCP {flags}"));
    eventually_eq(
        || endpoints(&explain(&edge, ""), &fields),
        [
            "10.244.1.2 n1 shop node true chosen",
            "10.244.1.3 n1 shop node false notReady",
            "10.244.1.4 n1 shop node false terminating",
            "10.244.1.5 n1 shop node false noPort",
            "10.244.2.2 n2 shop pool false fartherTier",
            "10.244.4.2 far plant null false outsideTiers",
        ],
    );
    let rows = table(&edge.n1, "explain s");
    has_row(&rows, "Service default/s, from node n1 in pool shop");
    has_row(&rows, "Rule: nearside/locality=node,pool; tier node is in use");
    has_row(&rows, "10.244.2.2:8080 n2 shop pool cluster no an earlier tier has backends");
    has_row(&rows, "From outside: 10.0.0.11:30080/TCP, a NodePort");
    assert_eq!(json(&edge.n1, "explain 10.244.2.2:8080")["services"][0]["name"], "s");

    edge.site.api_server().stop();
    edge.servers[0] = None;
    edge.n1.reaches(at(VIP), &["remote"]);
    far.set_silent(true);
    let probed = explain(&edge, "--probe");
    let lines = endpoints(&probed, &["used", "reason", "probe"]);
    assert_eq!(
        [&lines[0], &lines[4], &lines[5]],
        ["false ejected refuses", "true chosen answers", "false outsideTiers silent"]
    );
    assert_eq!(probed["unreachableNodes"], json!(["far"]));
    has_row(&table(&edge.n1, "explain s --probe"), "cannot be reached from here: far");

    edge.site.api_server().resume(&edge.site.switch);
    let syslog = Service::new("syslog", "10.96.0.81").udp(514, 514);
    edge.site.apply(syslog.slice(&[&stranger]));
    edge.site.apply(&syslog);
    edge.n1.wait_for_backends("10.96.0.81:514/17", 1);
    has_row(&table(&edge.n1, "explain syslog --probe"), "a probe proves nothing: far");
}

#[test]
fn explain_reports_conflicts_invalid_services_and_full_maps() {
    let mut edge = Edge::new();
    let ranges = json!(["10.0.0.0/24"]);
    let guarded = edge
        .service
        .clone()
        .balanced(json!([{ "ip": "192.0.2.1" }]))
        .with("loadBalancerSourceRanges", ranges);
    edge.site.apply(&guarded.with("externalTrafficPolicy", "Local"));
    edge.site.apply(edge.service.slice(&[&edge.remote]));
    edge.site.apply(
        &Service::new("thief", "10.96.0.81")
            .tcp(80, TARGET_PORT)
            .with("externalIPs", json!(["10.96.0.80"])),
    );
    edge.site.apply(&Service::new("broken", "__dns-ip__").tcp(80, TARGET_PORT));
    edge.n1.start_agent(&[]);
    let rows = table(&edge.n1, "explain 192.0.2.1:80/tcp");
    has_row(&rows, "Rule: externalTrafficPolicy=node; no endpoint can be used");
    has_row(&rows, "only from 10.0.0.0/24; not at this node");
    has_row(&table(&edge.n1, "explain thief"), "10.96.0.80:80/TCP belongs to Service default/s");
    for (target, code, message) in [
        ("broken", 1, "spec.clusterIP"),
        ("absent", 1, "does not exist"),
        ("10.96.0.80:81", 1, "left as it is"),
        ("a/b/c", 2, "write NAMESPACE/NAME"),
    ] {
        let outcome = run(&edge.n1, &format!("explain {target}"));
        assert!(outcome.0 == code && outcome.2.contains(message), "{outcome:?}");
    }
    edge.n1.start_agent(&["--max-backends", "1"]);
    let rows = table(&edge.n1, "explain s");
    has_row(&rows, "no chosen, but the maps are full");
    has_row(&rows, "raise --max-backends");
}

#[test]
fn explain_finds_a_service_as_clients_name_it_and_summarises_long_lists() {
    let edge = Edge::new();
    let service = Service::new("shop/web", "10.96.0.81").tcp(80, TARGET_PORT).node_port(30_081);
    let mut slice = Value::from(service.slice(&[]));
    slice["endpoints"] = Value::from_iter((1..=100).map(|host| {
        json!({ "addresses": [format!("10.244.2.{host}")], "conditions": { "ready": host != 99 } })
    }));
    edge.site.apply(slice);
    edge.site.apply(&service);
    edge.n1.wait_for_backends("10.0.0.11:30081/6", 99);
    for target in
        ["web -n shop", "shop/web -n x", "web.shop.svc.cluster.local", "30081", "30081/tcp"]
    {
        let explanation = json(&edge.n1, &format!("explain {target}"));
        assert_eq!(explanation["services"][0]["name"], "web");
        assert_eq!(endpoints(&explanation, &["address"]).len(), 100);
    }
    for (target, message) in [("web", "default/web does not exist"), ("80", "no NodePort 80")] {
        let outcome = run(&edge.n1, &format!("explain {target}"));
        assert!(outcome.0 == 1 && outcome.2.contains(message), "{outcome:?}");
    }
    let count = |rows: &[String]| rows.iter().filter(|row| row.starts_with("10.244.2.")).count();
    let rows = table(&edge.n1, "explain web.shop");
    has_row(&rows, "10.244.2.99:8080 - - any cluster no not ready");
    has_row(&rows, "and 91 more in use (tier any); --all lists them");
    assert_eq!([count(&rows), count(&table(&edge.n1, "explain web.shop --all"))], [9, 100]);
}

#[test]
fn explain_warns_of_an_endpoint_in_use_on_a_dead_node() {
    let pool = Pool::start(&[0, 1], &[("nearside/pool", "shop")]);
    let (n1, pod) = (&pool.members[0].node, &pool.members[1].places[0].0);
    // An endpoint that names no pod is not removed with its dead node's pods.
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    pool.site.apply(service.slice(&[pod]));
    pool.site.apply(&service);
    n1.wait_for_backends(&format!("{VIP}/6"), 1);
    let warnings =
        |name: &str| json(n1, &format!("explain {name}"))["services"][0]["warnings"].clone();
    assert_eq!(warnings("s"), json!([]));
    pool.set_cut_off(1, true);
    let warning = "node n2 is dead, and its endpoint 10.244.2.2 is still in use";
    eventually_eq(|| warnings("s"), json!([warning]));
    assert_eq!(table(n1, "explain s")[1], format!("Warning: {warning}"));
    eventually_eq(|| warnings("pod-2-1"), json!([]));
}
