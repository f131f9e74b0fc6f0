//! Kubernetes' Service semantics: a frontend is an exact address, port and protocol.

use nearside_lab::{Service, at, eventually};
use serde_json::{Value, json};

use crate::{Stage, TARGET_PORT, VIP};

#[test]
fn tcp_and_udp_on_one_port_are_two_frontends() {
    let stage = Stage::new();
    let _servers = [stage.a.serve_as(5353, "tcp"), stage.a.serve_as(5354, "udp")];
    let (dns, v) = (Service::new("dns", "10.96.0.10"), at("10.96.0.10:53"));
    let both = dns.clone().tcp(53, 5353).udp(53, 5354);
    let frontends_become = |expected: &[&str]| {
        let of_dns =
            || stage.node.kernel_view().into_keys().filter(|f| f.starts_with("10.96.0.10:"));
        nearside_lab::eventually_eq(|| of_dns().collect::<Vec<_>>(), expected);
    };
    stage.site.apply(both.slice(&[&stage.a]));
    stage.site.apply(&both);
    frontends_become(&["10.96.0.10:53/17", "10.96.0.10:53/6"]);
    stage.client.reaches(v, &["tcp"]);
    stage.client.udp(v).wait_for_answer(Some("udp"), |socket| socket.ask_at(v));

    stage.site.apply(&dns.clone().udp(53, 5354));
    frontends_become(&["10.96.0.10:53/17"]);
    assert_eq!(stage.client.udp(v).ask_at(v).unwrap().0, "udp");

    stage.site.apply(&dns.tcp(53, 5353));
    frontends_become(&["10.96.0.10:53/6"]);
    assert_eq!(stage.client.ask(v).unwrap(), "tcp");
}

#[test]
fn connections_spread_evenly_over_any_number_of_backends() {
    let stage = Stage::new();
    let pods: Vec<_> = (0..7).map(|index| stage.node.pod(&format!("pod-{index}"))).collect();
    let _servers: Vec<_> = pods.iter().map(|pod| pod.serve(TARGET_PORT)).collect();
    for size in [4, 5, 7] {
        stage.set_backends(&pods[..size].iter().collect::<Vec<_>>());
    }
    let answers: Vec<_> = (0..700).map(|_| stage.client.ask(at(VIP)).unwrap()).collect();
    for pod in &pods {
        let share = answers.iter().filter(|answer| **answer == pod.name).count();
        assert!((45..=165).contains(&share), "{} answered {share} of 700", pod.name);
    }
}

#[test]
fn other_ports_of_an_external_ip_are_untouched() {
    let mut stage = Stage::new();
    stage.node.start_agent(&["--external-ip-ranges", "10.244.0.0/16"]);
    let _server = stage.b.serve(81);
    let on_b = Service::new("on-b", "10.96.0.81")
        .tcp(81, TARGET_PORT)
        .with("externalIPs", json!([stage.b.ipv4]));
    stage.site.apply(&on_b);
    stage.site.apply(on_b.slice(&[&stage.a]));
    let [taken, other] = [81, TARGET_PORT].map(|port| (stage.b.ipv4, port).into());
    stage.client.reaches(taken, &["a"]);

    assert_eq!(stage.client.ask(other).unwrap(), "b");
    assert_eq!(stage.client.udp(taken).ask_at(taken).unwrap().0, "b");
}

#[test]
fn an_open_connection_survives_flapping_readiness() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let open = stage.client.connect(at(VIP)).unwrap();
    for _ in 0..3 {
        let unready = json!({ "conditions": { "ready": false } });
        stage.site.apply(stage.service.slice(&[]).and(&stage.a, unready));
        stage.client.is_refused(at(VIP));
        assert_eq!(open.ask().unwrap(), "a");
        stage.set_backends(&[&stage.a]);
        assert_eq!(open.ask().unwrap(), "a");
    }
    assert_eq!(open.0.peer_addr().unwrap(), at(VIP));
}

#[test]
fn leading_zeros_are_decimal_and_an_invalid_address_affects_nothing_else() {
    let stage = Stage::new();
    let old = Service::new("old", "10.96.011.012").tcp(80, TARGET_PORT);
    let mut slice = Value::from(old.slice(&[&stage.b, &stage.a]));
    slice["endpoints"][0]["addresses"][0] = "garbage".into();
    slice["endpoints"][1]["addresses"][0] = "010.244.001.002".into();
    stage.site.apply(&Service::new("broken", "10.96.0.300").tcp(80, TARGET_PORT));
    stage.site.apply(&old);
    stage.site.apply(slice);

    stage.client.reaches(at("10.96.11.12:80"), &["a"]);
    stage.node.wait_for_log(&["Service default/broken", "spec.clusterIP", "10.96.0.300"]);
    stage.node.wait_for_log(&[
        "EndpointSlice default/old-ipv4",
        "endpoints[0].addresses[0]",
        "garbage",
    ]);
    stage.set_backends(&[&stage.b]);
}

#[test]
fn a_newer_service_cannot_take_an_older_ones_frontend() {
    let stage = Stage::new();
    let claim = |name: &str, created: &str, backend| {
        let service = Service::new(name, "10.96.0.81").tcp(80, TARGET_PORT);
        stage.site.apply(service.slice(&[backend]));
        let mut object = Value::from(&service);
        object["metadata"]["creationTimestamp"] = created.into();
        stage.site.apply(object);
        service
    };
    let owner = claim("z-owner", "2020-01-01T00:00:00Z", &stage.a);
    claim("a-latecomer", "2024-01-01T00:00:00Z", &stage.b);
    stage.node.wait_for_log(&["Service default/a-latecomer", "belongs to Service default/z-owner"]);
    stage.client.reaches(at("10.96.0.81:80"), &["a"]);

    stage.site.delete(&owner);
    stage.client.reaches(at("10.96.0.81:80"), &["b"]);
}

/// These scenarios test the socket hooks, so they are skipped when pods use the packet path.
mod hooks_only {
    use super::*;

    #[test]
    fn the_kernel_programs_log_through_the_agent() {
        let mut stage = Stage::new();
        stage.node.start_agent(&["--log-level", "debug"]);
        for (v, shown) in [(VIP, "10.96.0.80:80"), (crate::VIP6, "[fd00:96::80]:80")] {
            eventually("a refusal", || stage.client.connect(at(v)).err().ok_or(()));
            stage.node.wait_for_log(&["DEBUG", shown, "has no backend"]);
        }
    }
}
