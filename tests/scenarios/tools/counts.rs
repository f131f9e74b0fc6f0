//! The counts of connections by tier, by whether they leave the pool, and by Service.

use std::collections::BTreeMap;

use nearside_lab::{Host, Node, Service, Slice, at, eventually_eq, node};
use serde_json::{Value, json};

use super::{json, metrics::scrape};
use crate::{TARGET_PORT, VIP, packet::Edge};

/// The node's connections inside the pool, outside it, and to an unknown destination.
fn destinations(node: &Node) -> [f64; 3] {
    let metrics = scrape(node);
    ["inside", "outside", "unknown"].map(|label| {
        metrics[&format!("nearside_pool_connections_total{{destination=\"{label}\"}}")]
    })
}

#[test]
fn the_share_that_leaves_the_pool_is_what_clients_see_under_every_rule_on_both_paths() {
    const CONNECTIONS: usize = 200;
    let edge = Edge::new();
    let Edge { site, n1, local, remote, .. } = &edge;
    let labels =
        |pool| [("nearside/pool", pool), ("topology.kubernetes.io/zone", "z"), ("x.io/rack", "1")];
    site.apply(node("n1", &labels("shop")));
    site.apply(node("far", &labels("plant")));
    let far_node = site.bare_node("far");
    let (far, client) = (far_node.pod("far"), n1.pod("client"));
    let (_server, unhooked) = (far.serve(TARGET_PORT), site.unhooked(&client));
    let hinted = json!({ "hints": { "forZones": [{ "name": "z" }] } });
    // Each case has its locality, the fields of all its endpoints, and the share of the pod in the
    // other pool.
    let cases = [
        ("", json!({}), 1.0 / 3.0),
        ("", hinted, 1.0 / 3.0),
        ("node", json!({}), 0.0),
        ("pool,any", json!({}), 0.0),
        ("zone", json!({}), 0.5),
        ("x.io/rack", json!({}), 0.5),
        ("cluster", json!({}), 1.0 / 3.0),
        ("node=70,any", json!({}), 0.15),
        ("pool=0,any", json!({}), 1.0),
    ];
    let check = |frontend: &str, share: f64| {
        let share_in_the_kernel = || {
            let backends =
                json(n1, &format!("services {frontend}"))["frontends"][0]["backends"].clone();
            let far = backends.as_array()?.iter().find(|b| b["address"] == far.ipv4.to_string());
            let share = far.map_or(0.0, |far| far["share"].as_f64().unwrap());
            backends[0].is_object().then(|| (share * 100.0).round())
        };
        eventually_eq(share_in_the_kernel, Some((share * 100.0).round()));
        for client in [&client, &unhooked] {
            let before = destinations(n1);
            let answers = (0..CONNECTIONS).map(|_| client.ask(at(frontend)).unwrap());
            let seen = answers.filter(|name| name == "far").count() as f64;
            let after = destinations(n1);
            let [inside, outside] = [0, 1].map(|index| after[index] - before[index]);
            let all = CONNECTIONS as f64;
            let case =
                format!("{} to {frontend}: {inside} and {outside}, but saw {seen}", client.name);
            assert!(
                (inside + outside - all).abs() < 0.01 && (outside - share * all).abs() < 0.1,
                "{case}"
            );
            // The picks are random, and this allows five standard deviations.
            assert!(
                (outside - seen).abs() <= 5.0 * (all * share * (1.0 - share)).sqrt() + 0.01,
                "{case}"
            );
        }
    };
    for (number, (locality, fields, share)) in (100..).zip(cases) {
        let service = Service::new(&format!("s{number}"), &format!("10.96.0.{number}"));
        let service = service.tcp(80, TARGET_PORT).annotated("nearside/locality", locality);
        let add = |slice: Slice, pod: &&Host| slice.and(pod, fields.clone());
        site.apply([local, remote, &far].iter().fold(service.slice(&[]), add));
        site.apply(&service);
        check(&format!("10.96.0.{number}:80"), share);
    }

    // A change of weights affects only how later connections are counted.
    let before = destinations(n1);
    site.apply(node("far", &[("nearside/pool", "plant"), ("nearside/weight", "300")]));
    check("10.96.0.100:80", 0.6);
    assert!((destinations(n1)[1] - before[1] - 1.2 * CONNECTIONS as f64).abs() < 0.1);

    let sticky = edge.service.clone().with("sessionAffinity", "ClientIP");
    site.apply(&sticky);
    site.apply(sticky.slice(&[local, &far]));
    n1.wait_for_backends(&format!("{VIP}/6"), 2);
    let rise = || {
        let before = destinations(n1);
        client.ask(at(VIP)).unwrap();
        let after = destinations(n1);
        [0, 1, 2].map(|index| (after[index] - before[index]).round())
    };
    eventually_eq(rise, [0.0, 0.0, 1.0]);
    site.apply(node("far", &labels("shop")));
    eventually_eq(rise, [1.0, 0.0, 0.0]);
}

#[test]
fn counts_by_tier_survive_restarts_and_the_metrics_never_go_down() {
    let mut edge = Edge::new();
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node,pool"));
    let pod = edge.n1.pod("pod");
    let clients = [edge.site.unhooked(&pod), pod];
    let shown = |edge: &Edge, field: &str| -> Value {
        json(&edge.n1, &format!("services {VIP}/tcp"))["frontends"][0][field].clone()
    };
    let connect = || clients.iter().for_each(|client| drop(client.ask(at(VIP)).unwrap()));
    let metrics = |edge: &Edge| {
        let all = scrape(&edge.n1);
        let [node, pool] = ["node", "pool"]
            .map(|tier| all[&format!("nearside_connections_total{{tier=\"{tier}\"}}")]);
        [node, pool, destinations(&edge.n1)[0]]
    };
    for (backend, tier) in [(&edge.local, "node"), (&edge.remote, "pool")] {
        edge.set_backend(backend);
        eventually_eq(|| shown(&edge, "tier"), tier);
        connect();
    }
    drop(edge.n1.take_agent());
    connect();
    // The tier also changes while no agent runs.
    edge.site.apply(edge.service.slice(&[&edge.local]));
    edge.n1.start_agent(&[]);
    connect();
    assert_eq!(shown(&edge, "connections"), json!({ "node": 4, "pool": 4 }));
    assert_eq!(metrics(&edge), [4.0, 4.0, 8.0]);

    // The kernel loses its counts when the nftables table is deleted or the maps are resized.
    edge.n1.nft("delete table inet nearside");
    edge.n1.wait_for_log(&["something else has"]);
    assert_eq!(metrics(&edge), [4.0, 4.0, 8.0]);
    edge.n1.start_agent(&["--max-frontends", "1000"]);
    assert_eq!(metrics(&edge), [4.0, 4.0, 8.0]);
    connect();
    edge.site.delete(&edge.service);
    eventually_eq(|| edge.n1.kernel_view().len(), 0);
    assert_eq!(metrics(&edge), [6.0, 4.0, 10.0]);
    assert_eq!(edge.n1.dump("tally").len(), 2, "only the sums are left");
}

#[test]
fn only_the_busiest_services_get_series_and_the_others_share_one() {
    let mut edge = Edge::new();
    for number in 100..140 {
        let service =
            Service::new(&format!("s{number}"), &format!("10.96.0.{number}")).tcp(80, TARGET_PORT);
        edge.site.apply(service.slice(&[&edge.local]));
        edge.site.apply(&service);
    }
    edge.n1.start_agent(&["--metrics-names", "services"]);
    let inside = || {
        let is_it = |name: &str| name.starts_with("nearside_service_") && name.contains("inside");
        let series = scrape(&edge.n1).into_iter().filter(|(name, _)| is_it(name));
        let service =
            |name: &str| name.split("service_name=\"").nth(1)?.split('"').next().map(String::from);
        BTreeMap::from_iter(series.map(|(name, count)| (service(&name).unwrap(), count)))
    };
    assert_eq!(inside().len(), 1);
    for number in (100..140).chain([139; 4]) {
        edge.n1.ask(at(&format!("10.96.0.{number}:80"))).unwrap();
    }
    let series = inside();
    assert_eq!((series.len(), series["default/s139"], series["other"]), (33, 5.0, 8.0));
}
