//! What a tenant who may write Services can and cannot take, and Services that are not served.

use std::{fs, net::Ipv4Addr, process::Command};

use nearside_lab::{Node, Service, Site, at, eventually_eq, output};
use serde_json::{Value, json};

use crate::{
    Stage, TARGET_PORT, VIP,
    packet::{
        Edge,
        node_addresses::{all_reach, kubelet_of, tenant},
    },
    tools::{self, has_row, table},
};

/// Returns the exit code and the standard error of `nearside plan`.
fn plan(node: &Node, flags: &[&str]) -> (Option<i32>, String) {
    let mut command = node.nearside("plan");
    let output = command.arg(node.source.0).arg(&node.source.1).args(flags).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

fn addresses(count: u32) -> impl Iterator<Item = Ipv4Addr> {
    (1..=count).map(|host| Ipv4Addr::from_bits(Ipv4Addr::new(198, 18, 0, 0).to_bits() + host))
}

#[test]
fn a_tenant_takes_an_outside_servers_address_only_within_the_operators_ranges() {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    let (pod, server) = (edge.n1.pod("pod"), edge.site.bare_node("server"));
    let [unhooked_pod, unhooked_host] = [&pod, &*edge.n1].map(|host| edge.site.unhooked(host));
    let theirs = kubelet_of(&server);
    let _server = server.serve(theirs[0].port());
    for (ip, next_hop) in server.addresses().into_iter().zip(edge.n1.addresses()) {
        edge.outside.ip(&format!("route add {ip} via {next_hop}"));
    }
    let listed = format!("{}, {}", server.ipv4, server.ipv6);
    let annotated = tenant().annotated("nearside/addresses", &listed);
    edge.offer(&annotated, &edge.local, &[at("10.96.0.81:10250")]);
    edge.n1.wait_for_log(&[
        "default/tenant",
        "nearside/addresses",
        "ignored",
        "--external-ip-ranges",
    ]);
    has_row(&table(&edge.n1, "explain tenant"), &format!("{}/TCP is ignored", theirs[0]));
    all_reach(&[&pod, &unhooked_pod, &edge.n1], &theirs, "server");
    assert_eq!(plan(&edge.n1, &[]).0, Some(1));
    assert_eq!(
        plan(&edge.n1, &["--announce-ranges=10.0.0.0/24,fd00::/64"]),
        (Some(0), String::new())
    );

    let external = tenant().with("externalIPs", json!(server.addresses()));
    edge.offer(&external, &edge.local, &theirs);
    for devices in ["uplinks", "all"] {
        edge.n1.start_agent(&["--packet-path", devices]);
        edge.n1.wait_for_log(&["from a full list"]);
        all_reach(&[&pod, &unhooked_pod, &edge.n1, &unhooked_host], &theirs, "server");
        all_reach(&[&edge.outside], &theirs, "local");
    }
    has_row(&table(&edge.n1, "explain tenant"), "diverted only in --external-ip-ranges");

    for service in [external, annotated] {
        edge.site.apply(&service);
        edge.n1.start_agent(&["--external-ip-ranges=10.0.0.0/24,fd00::/64"]);
        edge.n1.wait_for_log(&["from a full list"]);
        all_reach(&[&pod, &unhooked_pod, &edge.n1, &edge.outside], &theirs, "local");
    }
}

#[test]
fn a_tenant_takes_no_traffic_to_a_pod_or_to_a_node_that_the_agent_does_not_watch() {
    let edge = Edge::on(Site::with_api_server(), Node::pod);
    let [victim, pod] = ["victim", "pod"].map(|name| edge.n1.pod(name));
    let (at_the_pod, at_n2) = (kubelet_of(&victim), kubelet_of(&edge.n2));
    let _servers = [&victim, &*edge.n2].map(|host| host.serve(at_n2[0].port()));
    for (family, ip) in [4, 6].into_iter().zip(victim.addresses()) {
        let known = || edge.n1.nft(&format!("list set inet nearside hairpins{family}"));
        eventually_eq(|| known().contains(&ip.to_string()), true);
    }
    edge.report_addresses(&edge.n1);
    let nodes = [&edge.n1, &edge.n2].into_iter().flat_map(|node| node.addresses());
    let service = tenant()
        .balanced(nodes.map(|ip| json!({ "ip": ip })).collect())
        .with("externalIPs", json!(victim.addresses()));
    edge.offer(&service, &edge.local, &[at_the_pod, at_n2].concat());

    all_reach(&[&pod, &edge.n1, &edge.remote, &edge.outside], &at_the_pod, "victim");
    all_reach(&[&pod, &edge.n1], &at_n2, "n2");
    all_reach(&[&pod, &edge.n1, &edge.outside], &kubelet_of(&edge.n1), "local");

    let sctp = Service::new("sctp", "10.96.0.82").port("SCTP", 38_412, 38_412);
    edge.site.apply(&sctp.with("externalIPs", json!([edge.n1.ipv4])));
    edge.n1.wait_for_log(&["default/sctp", "may be a port of this node's own"]);
}

#[test]
fn a_service_past_a_limit_is_refused_by_name_and_the_others_are_served() {
    let mut stage = Stage::on(Site::with_api_server());
    let large = |ports: u16, ips| {
        let service = Service::new("large", "10.96.0.81");
        (1..=ports)
            .fold(service, |service, port| service.tcp(port, TARGET_PORT))
            .with("externalIPs", json!(Vec::from_iter(addresses(ips))))
    };
    let is_refused = |node: &Node, why: &str| {
        let report = format!("Service default/large: refused: it has {why}");
        node.wait_for_log(&[&report]);
        eventually_eq(|| node.kernel_view().contains_key("10.96.0.81:1/6"), false);
        has_row(&table(node, "explain large"), &report);
        assert!(tools::json(node, "status")["agent"]["problems"].to_string().contains(&report));
        report
    };
    stage.site.apply(&large(2, 100));
    stage.node.wait_for_backends("198.18.0.100:2/6", 0);
    has_row(&table(&stage.node, "explain large"), "Not shown: 138 more frontends");
    has_row(&table(&stage.node, "explain 198.18.0.100:2"), "Frontend: 198.18.0.100:2/TCP");
    for (ports, ips, why) in [(1, 10_000, "10000 external addresses"), (40, 1000, "40040 pairs")] {
        stage.site.apply(&large(ports, ips));
        let report = is_refused(&stage.node, why);
        assert!(matches!(plan(&stage.node, &[]), (Some(1), errors) if errors.contains(&report)));
    }
    stage.set_backends(&[&stage.a]);

    // Release 0.1.0 stored such a Service whole.
    assert!(stage.node.take_agent().terminate().success());
    stage.site.api_server().stop();
    let (snapshot, plain) = (stage.node.state_dir().join("snapshot"), stage.site.file("plain"));
    let text = output(Command::new("zcat").stdin(fs::File::open(&snapshot).unwrap()));
    let lines = text.lines().map(|line| {
        let mut line: Value = serde_json::from_str(line).unwrap();
        if line["Service"]["name"] == "default/large" {
            let service = &mut line["Service"];
            service.as_object_mut().unwrap().remove("unserved").unwrap();
            service["ports"] = json!([{ "name": "", "number": 1, "protocol": "Tcp" }]);
            service["external"] = json!({
                "node_ports": [null], "load_balancer_ips": [], "source_ranges": [], "local": false,
                "external_ips": Vec::from_iter(addresses(9000)), "health_check_port": null,
            });
        }
        format!("{line}\n")
    });
    fs::write(&plain, lines.collect::<String>()).unwrap();
    output(Command::new("gzip").arg(&plain));
    fs::rename(plain.with_extension("gz"), snapshot).unwrap();
    stage.node.wipe_datapath();
    stage.node.start_agent(&[]);
    is_refused(&stage.node, "9000 external addresses");
    stage.client.reaches(at(VIP), &["a"]);
}

#[test]
fn plan_and_explain_say_why_a_headless_service_or_a_slice_of_host_names_is_unused() {
    let stage = Stage::on(Site::with_api_server());
    stage.site.apply(&Service::new("plain", "None").tcp(80, 80));
    stage.site.apply(&Service::new("mapped", "None").tcp(12_345, 80));
    let mut slice = Value::from(stage.service.slice(&[]).named("by-name"));
    slice["addressType"] = "FQDN".into();
    slice["endpoints"] = json!([{ "addresses": ["db.example.com"] }]);
    stage.site.apply(slice);

    let (code, warnings) = plan(&stage.node, &[]);
    assert_eq!((code, warnings.lines().count()), (Some(0), 2), "{warnings}");
    for (service, advice) in [
        ("mapped", "add default to --headless-ports"),
        ("s", "default/by-name is not used, since host names are not resolved; list IP addresses"),
    ] {
        assert!(warnings.contains(advice), "{warnings}");
        let explain = || stage.node.nearside("explain").arg(service).output().unwrap().stdout;
        eventually_eq(|| String::from_utf8(explain()).unwrap().contains(advice), true);
    }
    assert!(!plan(&stage.node, &["--headless-ports=default"]).1.contains("headless"));
}
