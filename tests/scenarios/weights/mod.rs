//! Weights, tier percentages and `client-hash`.

mod on_the_host;

use std::collections::BTreeSet;

use nearside_lab::{Host, Lane, Service, Site, at, eventually, eventually_eq, under_load};
use serde_json::{Value, json};

use crate::{
    Stage, TARGET_PORT, VIP, VIP_MAPPED, VIP6,
    packet::Edge,
    tools::{self, has_row, table},
};

const WEIGHT: &str = "nearside/weight";
const BALANCE: &str = "nearside/balance";

/// Puts the hosts in a slice of their own for each family, with this weight.
fn apply_slices(site: &Site, service: &Service, name: &str, hosts: &[&Host], weight: &str) {
    for (family, slice) in [(4, service.slice(hosts)), (6, service.slice6(hosts))] {
        let mut slice = Value::from(slice.named(&format!("{name}-{family}")));
        slice["metadata"]["annotations"] = json!({ WEIGHT: weight });
        site.apply(slice);
    }
}

/// Waits until every frontend of Service `s` has these shares in the kernel, in tenths of a percent
/// and in the order of the backends' addresses.
#[track_caller]
fn wait_for_shares(node: &nearside_lab::Node, shares: &[u64]) {
    let in_the_kernel = || {
        let listed = tools::json(node, "services default/s");
        BTreeSet::from_iter(listed["frontends"].as_array().unwrap().iter().map(|frontend| {
            let backends = frontend["backends"].as_array().unwrap().iter();
            Vec::from_iter(backends.map(|b| (b["share"].as_f64().unwrap() * 1e3).round() as u64))
        }))
    };
    eventually_eq(in_the_kernel, BTreeSet::from([shares.to_vec()]));
}

impl Stage {
    fn set_weights(&self, [a, b]: [&str; 2], shares: &[u64]) {
        apply_slices(&self.site, &self.service, "a", &[&self.a], a);
        apply_slices(&self.site, &self.service, "b", &[&self.b], b);
        wait_for_shares(&self.node, shares);
    }
}

#[test]
fn weight_zero_takes_no_new_clients_and_keeps_its_sessions_on_either_path() {
    let mut stage = Stage::new();
    stage.set_weights(["100", "0"], &[1000]);
    let unhooked = stage.site.unhooked(&stage.client);
    let mut sockets = Vec::new();
    for (client, v) in [&stage.client, &unhooked].into_iter().flat_map(|c| [(c, VIP), (c, VIP6)]) {
        sockets.extend([(client.udp(at(v)), at(v)), (client.connect_udp(at(v)), at(v))]);
    }
    let open = stage.client.connect(at(VIP)).unwrap();
    let all_stay = || {
        sockets.iter().for_each(|(socket, v)| assert_eq!(socket.ask_at(*v).unwrap().0, "a"));
        assert_eq!(open.ask().unwrap(), "a");
    };
    all_stay();

    stage.set_weights(["1", "999"], &[1, 999]);
    all_stay();
    stage.set_weights(["0", "5"], &[1000]);
    for client in [&stage.client, &unhooked] {
        [VIP, VIP6].into_iter().for_each(|v| client.reaches(at(v), &["b"]));
    }
    all_stay();
    has_row(&table(&stage.node, "explain s"), "no 0 0% its weight is 0");

    // A new agent checks every socket and flow.
    stage.set_weights(["0", "0"], &[]);
    stage.node.start_agent(&[]);
    [&stage.client, &unhooked].iter().for_each(|client| client.is_refused(at(VIP)));
    all_stay();

    apply_slices(&stage.site, &stage.service, "a", &[], "0");
    apply_slices(&stage.site, &stage.service, "b", &[&stage.b], "100");
    for (socket, v) in &sockets {
        socket.wait_for_answer(Some("b"), |socket| socket.ask_at(*v));
    }
}

#[test]
fn a_node_whose_endpoints_have_weight_zero_fails_its_health_check() {
    let stage = Stage::new();
    let service = stage.service.clone().balanced(json!([])).with("externalTrafficPolicy", "Local");
    stage.site.apply(&service.with("healthCheckNodePort", 31_000));
    let status = || stage.node.get((stage.node.ipv4, 31_000).into(), "/").ok().map(|reply| reply.0);
    for (weight, expected) in [("1", 200), ("0", 503)] {
        apply_slices(&stage.site, &stage.service, "a", &[&stage.a], weight);
        eventually_eq(status, Some(expected));
    }
}

#[test]
fn a_client_with_affinity_stays_on_a_backend_of_weight_zero() {
    let stage = Stage::new();
    stage.site.apply(&stage.service.clone().with("sessionAffinity", "ClientIP"));
    stage.set_weights(["100", "0"], &[1000]);
    let old = [stage.node.pod("old"), stage.site.unhooked(&stage.client)];
    old.iter().for_each(|client| client.reaches(at(VIP), &["a"]));

    stage.set_weights(["0", "100"], &[1000]);
    // The shares look as they did before, so only the backend's address shows the change.
    let in_use = || tools::json(&stage.node, &format!("services {VIP}/tcp"))["frontends"].take();
    eventually_eq(|| in_use()[0]["backends"][0]["address"].clone(), stage.b.ipv4.to_string());
    stage.node.pod("new").reaches(at(VIP), &["b"]);
    old.iter().for_each(|client| assert_eq!(client.ask(at(VIP)).unwrap(), "a"));

    apply_slices(&stage.site, &stage.service, "a", &[], "0");
    old.iter().for_each(|client| client.reaches(at(VIP), &["b"]));
}

#[test]
fn a_client_gets_one_backend_on_either_path_at_every_port_and_from_every_node() {
    let edge = Edge::new();
    let pods = Vec::from_iter((0..4).map(|index| edge.n2.pod(&format!("pod-{index}"))));
    let _servers = Vec::from_iter(pods.iter().map(|pod| pod.serve(TARGET_PORT)));
    let clients = ["c1", "c2", "c3", "c4"].map(|name| edge.n1.pod(name));
    edge.site.apply(&edge.service.clone().annotated(BALANCE, " Client-Hash "));
    apply_slices(&edge.site, &edge.service, "all", &Vec::from_iter(&pods), "100");
    for node in [&edge.n1, &edge.n2] {
        // Services and slices have separate watches, so the annotation may come after the slices.
        eventually(&format!("client-hash on {}", node.name), || {
            let rows = table(node, "explain s");
            rows.iter().any(|row| row.contains("Balance: client-hash")).then_some(()).ok_or(rows)
        });
        wait_for_shares(node, &[250; 4]);
    }

    let mut backends = BTreeSet::new();
    for client in clients.iter().chain([&*edge.n1]) {
        // The host's untagged packets are not balanced, so only a pod has two paths here.
        let unhooked = (client.name != "n1").then(|| edge.site.unhooked(client));
        for (frontends, ip) in
            [&[VIP, VIP_MAPPED][..], &[VIP6]].into_iter().zip(edge.n2.addresses())
        {
            let frontends = Vec::from_iter(frontends.iter().map(|v| at(v)));
            // The other node can hash only the source address of the packets.
            let backend = client.ask((ip, 30_080).into()).unwrap();
            for (client, &v) in unhooked
                .iter()
                .chain([client])
                .flat_map(|c| [c].repeat(2).into_iter().zip(&frontends))
            {
                client.reaches(v, &[&backend]);
                assert_eq!(client.udp(v).ask_at(v).unwrap().0, backend);
                assert_eq!(client.connect_udp(v).ask().unwrap().0, backend);
            }
            backends.insert(backend);
        }
    }
    assert!(backends.len() > 1);
}

#[test]
fn percentages_spill_over_only_while_a_later_tier_has_backends() {
    let mut edge = Edge::new();
    let both = [&edge.local, &edge.remote];
    apply_slices(&edge.site, &edge.service, "all", &both, "100");
    edge.n1.start_agent(&["--default-locality", "node=60%, pool"]);
    wait_for_shares(&edge.n1, &[600, 400]);
    let rows = table(&edge.n1, "explain s");
    has_row(&rows, "Rule: default-locality=node=60,pool; tiers node=60,pool=40 are in use");
    has_row(&rows, "10.244.2.2:8080 n2 shop pool cluster yes 100 40% -");
    (0..10).for_each(|_| drop(edge.n1.ask(at(VIP)).unwrap()));
    let row =
        "10.96.0.80:80/TCP node=60,pool=40 node=6,pool=4 10.244.1.2:8080=60%,10.244.2.2:8080=40%";
    has_row(&table(&edge.n1, "services"), row);

    // The kernel keeps the shares while no agent runs.
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node=25,pool"));
    wait_for_shares(&edge.n1, &[250, 750]);
    drop(edge.n1.take_agent());
    has_row(&table(&edge.n1, "services"), "10.244.1.2:8080=25%,10.244.2.2:8080=75%");
    edge.n1.start_agent(&[]);
    wait_for_shares(&edge.n1, &[250, 750]);

    for only in both {
        apply_slices(&edge.site, &edge.service, "all", &[only], "100");
        edge.n1.reaches(at(VIP), &[&only.name]);
    }
    apply_slices(&edge.site, &edge.service, "all", &both, "100");
    edge.site.apply(&edge.service.clone().annotated("nearside/locality", "node=7O,pool"));
    edge.n1.wait_for_log(&["Service default/s", "nearside/locality", "\"7O\""]);
    edge.n1.reaches(at(VIP), &["local"]);
}

#[test]
fn no_request_fails_or_strays_while_shares_and_backends_change() {
    let stage = Stage::new();
    let pods = Vec::from_iter((0..7).map(|index| stage.node.pod(&format!("pod-{index}"))));
    let _servers = Vec::from_iter(pods.iter().map(|pod| pod.serve_as(TARGET_PORT, "s")));
    // At times this Service has the same shares as `s`, and the two then use one table of shares.
    let other = Service::new("other", "10.96.0.81").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
    stage.site.apply(&other);
    stage.servers.iter().for_each(|server| server.answer_as("other"));
    apply_slices(&stage.site, &other, "a", &[&stage.a], "300");
    apply_slices(&stage.site, &other, "b", &[&stage.b], "100");
    apply_slices(&stage.site, &stage.service, "first", &[&pods[0]], "300");
    wait_for_shares(&stage.node, &[1000]);
    stage.node.wait_for_backends("10.96.0.81:80/17", 2);
    stage.client.reaches(at("10.96.0.81:80"), &["other"]);

    let unhooked = stage.site.unhooked(&stage.client);
    let lanes = [
        Lane::churning(&stage.client, at(VIP), "s"),
        Lane::churning(&unhooked, at(VIP6), "s"),
        Lane::steady(&stage.client, at("10.96.0.81:80"), "other"),
    ];
    under_load(&lanes, || {
        for balance in ["random", "client-hash", "random"] {
            stage.site.apply(&stage.service.clone().annotated(BALANCE, balance));
            for count in [1, 6, 5, 3] {
                let rest = Vec::from_iter(pods.iter().rev().take(count));
                apply_slices(&stage.site, &stage.service, "rest", &rest, "100");
                let share = |weight: f64| (1e3 * weight / (3 + count) as f64).round() as u64;
                wait_for_shares(&stage.node, &[vec![share(3.0)], vec![share(1.0); count]].concat());
            }
        }
    });
    [&stage.service, &other].iter().for_each(|service| stage.site.delete(*service));
    eventually_eq(|| stage.node.dump("shares").len(), 0);
}

#[test]
fn a_service_with_too_many_tables_loses_only_its_own_shares() {
    let mut stage = Stage::new();
    stage.node.start_agent(&["--max-backends", "100"]);
    let hog =
        (1..=10).fold(Service::new("hog/s", "10.96.0.81"), |hog, port| hog.tcp(port, TARGET_PORT));
    let hog = hog.annotated(BALANCE, "client-hash").created_in(2020);
    // Each port has different shares, and so a table of its own.
    for port in 1..=10 {
        let one = Service::new("hog/s", "10.96.0.81").tcp(port, TARGET_PORT);
        apply_slices(&stage.site, &one, &format!("a{port}"), &[&stage.a], &port.to_string());
        apply_slices(&stage.site, &one, &format!("b{port}"), &[&stage.b], "100");
    }
    stage.site.apply(&hog);
    stage.node.wait_for_log(&["Service hog/s", "no room for the shares", "--max-backends"]);
    stage.site.apply(&stage.service.clone().annotated(BALANCE, "client-hash").created_in(2025));
    stage.set_weights(["300", "100"], &[750, 250]);
    stage.client.reaches(at("10.96.0.81:10"), &["a", "b"]);

    stage.site.delete(&stage.service);
    eventually("the room go back", || {
        let rows = table(&stage.node, "services hog/s");
        let hashed = rows.iter().filter(|row| row.contains("client-hash")).count();
        if hashed == 8 { Ok(()) } else { Err(rows) }
    });
}
