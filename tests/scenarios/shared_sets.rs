//! Frontends with the same backends share one set, and a large set is changed in place.

use std::{net::Ipv4Addr, time::Duration};

use nearside_lab::{Host, Service, at, eventually_eq, nth_ip, repeat_during};
use serde_json::{Value, json};

use crate::{Stage, TARGET_PORT, VIP, tools};

/// Gives a pod a block of further addresses, each of which can be an endpoint of its own.
fn add_addresses(stage: &Stage, pod: &Host, block: &str) {
    pod.ip(&format!("route add local {block} dev lo"));
    stage.node.ip(&format!("route add {block} via {}", pod.ipv4));
}

fn slice_with(service: &Service, ips: impl Iterator<Item = Ipv4Addr>) -> Value {
    let mut slice = Value::from(service.slice(&[]));
    slice["endpoints"] = ips.map(|ip| json!({ "addresses": [ip] })).collect();
    slice
}

#[test]
fn a_large_set_that_keeps_changing_gives_every_client_a_backend_of_its_own_service() {
    let stage = Stage::new();
    let other = Service::new("other", "10.96.0.81").tcp(80, TARGET_PORT);
    stage.site.apply(&other);
    let services = [(&stage.service, &stage.a, 64), (&other, &stage.b, 65)];
    let mut random = fastrand::Rng::with_seed(1);
    let mut change = || {
        for (service, _, network) in services {
            let hosts = Vec::from_iter((1..=30).filter(|&host| host <= 5 || random.bool()));
            let ips = hosts.iter().map(|&host| nth_ip([10, network, 0, 0], host));
            stage.site.apply(slice_with(service, ips));
            let vip = if network == 64 { VIP } else { "10.96.0.81:80" };
            let wanted = hosts.iter().map(|host| format!("10.{network}.0.{host}:{TARGET_PORT}/6"));
            let mut wanted = Vec::from_iter(wanted);
            wanted.sort();
            eventually_eq(|| stage.node.kernel_view().remove(&format!("{vip}/6")), Some(wanted));
        }
    };
    for (_, pod, network) in services {
        add_addresses(&stage, pod, &format!("10.{network}.0.0/24"));
    }
    change();
    let (sets, unhooked) = (stage.node.set_ids(), stage.site.unhooked(&stage.client));
    let lanes = [&stage.client, &unhooked].map(|client| {
        move || {
            assert_eq!(client.ask(at(VIP)).unwrap(), "a");
            assert_eq!(client.ask(at("10.96.0.81:80")).unwrap(), "b");
        }
    });
    repeat_during(Duration::ZERO, lanes, |_| (0..10).for_each(|_| change()));
    assert_eq!(stage.node.set_ids(), sets, "a set has been replaced instead of changed");
    eventually_eq(|| stage.node.dump("backends").len(), stage.node.slots_in_use());
}

#[test]
fn udp_sockets_and_affinity_keep_a_backend_that_moves_to_another_slot() {
    let stage = Stage::new();
    let pods = Vec::from_iter((0..7).map(|number| stage.node.pod(&format!("pod-{number}"))));
    let _servers = Vec::from_iter(pods.iter().map(|pod| pod.serve(TARGET_PORT)));
    let service = stage.service.clone().with("sessionAffinity", "ClientIP");
    let set_backends = |first: usize| {
        stage.site.apply(service.slice(&Vec::from_iter(&pods[first..])));
        for protocol in [6, 17] {
            stage.node.wait_for_backends(&format!("{VIP}/{protocol}"), pods.len() - first);
        }
    };
    stage.site.apply(&service);
    set_backends(0);
    let sockets = Vec::from_iter(pods.iter().map(|pod| pod.udp(at(VIP))));
    let answers = || {
        let by_tcp = pods.iter().map(|pod| pod.ask(at(VIP)).unwrap());
        Vec::from_iter(by_tcp.chain(sockets.iter().map(|socket| socket.ask_at(at(VIP)).unwrap().0)))
    };
    let before = answers();
    set_backends(2);
    let is_gone = |name: &str| ["pod-0", "pod-1"].contains(&name);
    eventually_eq(|| answers().iter().any(|name| is_gone(name)), false);
    for (before, after) in before.iter().zip(answers()) {
        assert!(is_gone(before) || *before == after, "a client has moved from {before} to {after}");
    }
}

mod on_the_host {
    use super::*;

    #[test]
    fn a_service_with_too_many_ports_times_endpoints_is_refused_alone_and_by_name() {
        let stage = Stage::new();
        add_addresses(&stage, &stage.a, "10.64.0.0/16");
        let wide = Service::new("wide", "10.96.0.81");
        let wide = (1..=500).fold(wide, |wide, port| wide.tcp(port, TARGET_PORT));
        let slice = |count| slice_with(&wide, (1..=count).map(|n| nth_ip([10, 64, 0, 0], n)));
        stage.site.apply(&wide);
        stage.site.apply(slice(501));
        stage.node.wait_for_log(&["Service default/wide", "over 250000 pairs"]);
        stage.client.is_refused(at("10.96.0.81:500"));
        stage.set_backends(&[&stage.b]);
        stage.site.apply(slice(2));
        stage.client.reaches(at("10.96.0.81:500"), &["a"]);
    }

    #[test]
    #[ignore = "long"]
    fn an_ingress_on_900_nodes_is_served_at_every_nodes_address_from_shared_sets() {
        const NODES: u32 = 900;
        let stage = Stage::new();
        stage.set_backends(&[&stage.b]);
        let outside = stage.site.bare_node("outside");
        outside.ip(&format!("route add 172.16.0.0/16 via {}", stage.node.ipv4));
        add_addresses(&stage, &stage.a, "10.64.0.0/16");
        let _https = stage.a.serve_as(8443, "a, 443");
        let others = (1..NODES).map(|number| nth_ip([172, 16, 0, 0], number));
        let status = others.chain([stage.node.ipv4]).map(|ip| json!({ "ip": ip })).collect();
        let ingress = Service::new("ingress", "10.96.0.81").tcp(80, TARGET_PORT).tcp(443, 8443);
        let ingress = ingress.balanced(status);
        stage.site.apply(&ingress);
        let used = || tools::json(&stage.node, "status")["maps"][1]["used"].clone();
        for endpoints in [NODES, NODES - 1] {
            stage
                .site
                .apply(slice_with(&ingress, (1..=endpoints).map(|n| nth_ip([10, 64, 0, 0], n))));
            // The other Service has one backend for each family and protocol.
            eventually_eq(used, json!(2 * endpoints + 4));
            for address in [stage.node.ipv4, nth_ip([172, 16, 0, 0], NODES - 1)] {
                outside.reaches((address, 80).into(), &["a"]);
                outside.reaches((address, 443).into(), &["a, 443"]);
            }
        }
        stage.client.reaches(at("10.96.0.81:443"), &["a, 443"]);
        stage.set_backends(&[&stage.a]);
        assert!(!stage.node.agent().log().contains("raise --max"));
    }
}
