//! NodePorts, LoadBalancer addresses and external IPs.

use std::{io::ErrorKind, net::SocketAddr, time::Duration};

use nearside_lab::{Host, Service, Udp, at, eventually, eventually_eq};
use serde_json::json;

use super::{Edge, NODE_PORT, ask_both};
use crate::{TARGET_PORT, VIP, VIP6, tools};

/// Waits until a connection times out and `counter` rises, which shows that nearside dropped the
/// SYN.
#[track_caller]
fn is_dropped(edge: &Edge, client: &Host, frontend: SocketAddr, counter: &str) {
    eventually(counter, || {
        let before = edge.n1.counter(counter);
        let outcome = client
            .connect_within(frontend, Duration::from_millis(100))
            .map(drop)
            .map_err(|e| e.kind());
        (outcome == Err(ErrorKind::TimedOut) && edge.n1.counter(counter) > before)
            .then_some(())
            .ok_or(outcome)
    });
}

#[test]
fn every_client_reaches_every_kind_of_backend_at_every_kind_of_address() {
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--external-ip-ranges", "192.0.2.0/24,2001:db8::/64"]);
    edge.service = (edge.service.clone())
        .balanced(json!([{ "ip": "192.0.2.1" }, { "ip": "2001:db8::1" }]))
        .with("externalIPs", json!(["192.0.2.2", "2001:db8::2"]));
    edge.site.apply(&edge.service);
    let _on_the_nodes = [edge.n1.serve(TARGET_PORT), edge.n2.serve(TARGET_PORT)];
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    let others = ["192.0.2.1:80", "[2001:db8::1]:80", "192.0.2.2:80", "[2001:db8::2]:80"].map(at);

    for backend in [&edge.local, &edge.remote, &edge.n1, &edge.n2] {
        edge.set_backend(backend);
        for frontend in edge.node_ports().into_iter().chain(others) {
            let seen_as = |host: &Host| {
                format!("{} {}", backend.name, host.addresses()[usize::from(frontend.is_ipv6())])
            };
            let is_local = backend.node == "n1";
            assert_eq!(
                ask_both(&edge.outside, frontend),
                seen_as(if is_local { &edge.outside } else { &edge.n1 })
            );
            for client in [&pod, &unhooked, &edge.n1] {
                assert_eq!(ask_both(client, frontend), seen_as(client));
            }
        }
        for frontend in [VIP, VIP6].map(at) {
            assert!(ask_both(&unhooked, frontend).starts_with(&backend.name));
        }
    }
}

#[test]
fn an_announced_address_works_whether_or_not_the_node_holds_it() {
    let mut edge = Edge::new();
    edge.service =
        edge.service.clone().balanced(json!([{ "ip": "10.0.0.200" }, { "ip": "10.0.0.201" }]));
    edge.site.apply(&edge.service);
    // MetalLB only answers ARP for its address, while kube-vip adds its address to the device.
    edge.n1.ip("link set eth0 address 02:00:00:00:00:11\naddress add 10.0.0.201/32 dev eth0");
    edge.outside.ip("neighbour add 10.0.0.200 lladdr 02:00:00:00:00:11 dev eth0");
    for (backend, seen) in [(&edge.local, "local 10.0.0.13"), (&edge.remote, "remote 10.0.0.11")] {
        edge.set_backend(backend);
        edge.n1.wait_for_backends("10.0.0.201:30080/6", 1);
        for frontend in ["10.0.0.200:80", "10.0.0.201:80"].map(at) {
            assert_eq!(ask_both(&edge.outside, frontend), seen);
        }
    }
}

#[test]
fn a_backend_reaches_itself_and_an_empty_service_refuses() {
    let edge = Edge::new();
    let itself = edge.site.unhooked(&edge.local);
    for (client, frontends) in [(&*edge.outside, edge.node_ports()), (&itself, [VIP, VIP6].map(at))]
    {
        for frontend in frontends {
            client.is_refused(frontend);
            let outcome = client.connect_udp(frontend).ask().map_err(|error| error.kind());
            assert_eq!(outcome, Err(ErrorKind::ConnectionRefused));
        }
    }
    edge.set_backend(&edge.local);
    for frontend in [VIP, VIP6].map(at).into_iter().chain(edge.node_ports()) {
        assert_eq!(ask_both(&itself, frontend), format!("local {}", frontend.ip()));
    }
}

#[test]
fn udp_flows_follow_their_service_and_tcp_connections_stay() {
    let edge = Edge::new();
    let frontend = edge.node_ports()[0];
    let socket = edge.outside.connect_udp(frontend);
    socket.wait_for_answer(None, Udp::ask);
    let mut open = Vec::new();
    for backend in [&edge.local, &edge.remote, &edge.local] {
        edge.set_backend(backend);
        socket.wait_for_answer(Some(&backend.name), Udp::ask);
        assert_eq!(socket.ask().unwrap(), (backend.name.clone(), frontend));
        open.push((edge.outside.connect(frontend).unwrap(), &backend.name));
    }
    edge.site.delete(&edge.service);
    socket.wait_for_answer(None, Udp::ask);
    open.iter().for_each(|(connection, name)| assert_eq!(connection.ask().unwrap(), **name));
}

#[test]
fn a_local_policy_keeps_outside_clients_on_the_node() {
    let edge = Edge::new();
    let service = edge.service.clone().with("externalTrafficPolicy", "Local");
    let frontend = edge.node_ports()[0];
    edge.site.apply(&service);
    edge.outside.is_refused(frontend);

    edge.site.apply(service.slice(&[&edge.remote]));
    is_dropped(&edge, &edge.outside, frontend, "dropped_no_local_backend");
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.outside.reaches(frontend, &["local"]);
    edge.n1.wait_for_backends(&format!("{frontend}/17 outside"), 1);
    assert_eq!(ask_both(&edge.outside, frontend), format!("local {}", edge.outside.ipv4));
    let pod = edge.n1.pod("pod");
    for client in [&edge.n1, &pod, &edge.site.unhooked(&pod)] {
        client.reaches(frontend, &["local", "remote"]);
    }
}

#[test]
fn affinity_is_shared_by_a_services_frontends() {
    let edge = Edge::new();
    let service = edge
        .service
        .clone()
        .with("sessionAffinity", "ClientIP")
        .with("externalIPs", json!(["192.0.2.2"]));
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.n1.wait_for_backends("192.0.2.2:80/6", 2);
    let first = edge.outside.ask(edge.node_ports()[0]).unwrap();
    for frontend in [edge.node_ports()[0], at("192.0.2.2:80")].repeat(15) {
        assert_eq!(edge.outside.ask(frontend).unwrap(), first);
    }
}

#[test]
fn source_ranges_guard_the_balancers_address_against_every_client() {
    let edge = Edge::new();
    edge.set_backend(&edge.local);
    let (pod, balancer) = (edge.n1.pod("pod"), at("192.0.2.1:80"));
    let admit = |host: &Host| {
        let ranges = json!([format!("{}/32", host.ipv4), "172.16.0.0/12"]);
        edge.site.apply(
            &edge
                .service
                .clone()
                .balanced(json!([{ "ip": "192.0.2.1" }]))
                .with("loadBalancerSourceRanges", ranges),
        );
        host.reaches(balancer, &["local"]);
    };
    for (admitted, other) in [(&*edge.outside, &pod), (&pod, &*edge.outside), (&*edge.n1, &pod)] {
        admit(admitted);
        is_dropped(&edge, other, balancer, "dropped_source_range");
        assert_eq!(other.ask(edge.node_ports()[0]).unwrap(), "local");
    }
    admit(&pod);
    assert!(edge.n1.connect_within(balancer, Duration::from_millis(200)).is_err());
    edge.site.apply(&edge.service);
    eventually_eq(|| edge.n1.dump("source_ranges").len(), 0);
}

#[test]
fn source_ranges_close_every_address_and_family_that_they_do_not_list() {
    const LEGACY: &str = "service.beta.kubernetes.io/load-balancer-source-ranges";
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--external-ip-ranges", "192.0.2.0/24,2001:db8::/64"]);
    edge.set_backend(&edge.local);
    let service = (edge.service.clone())
        .balanced(json!([{ "ip": "192.0.2.1" }, { "ip": "2001:db8::1" }]))
        .annotated("nearside/addresses", "192.0.2.2, 2001:db8::2");
    let ipv4 = ["192.0.2.1:80", "192.0.2.2:80"].map(at);
    let ipv6 = ["[2001:db8::1]:80", "[2001:db8::2]:80"].map(at);
    for (service, open, closed) in [
        (service.clone().with("loadBalancerSourceRanges", ["::/0"]), ipv6, ipv4),
        (service.annotated(LEGACY, "10.0.0.0/24, 172.16.0.0/12"), ipv4, ipv6),
    ] {
        edge.site.apply(&service);
        open.into_iter().for_each(|frontend| edge.outside.reaches(frontend, &["local"]));
        for frontend in closed {
            is_dropped(&edge, &edge.outside, frontend, "dropped_source_range");
        }
        is_dropped(&edge, &edge.n1, closed[1], "dropped_source_range");
    }
    tools::has_row(&tools::table(&edge.n1, "explain s"), "closed, since no valid source range");
}

#[test]
fn an_address_whose_source_ranges_do_not_fit_in_nftables_stays_closed() {
    let edge = Edge::new();
    edge.set_backend(&edge.local);
    let others = (0..999).map(|n| format!("172.{}.{}.1/32", 16 + n / 256, n % 256));
    let ranges = others.chain([format!("{}/32", edge.outside.ipv4)]);
    let service =
        edge.service.clone().balanced(json!([{ "ip": "192.0.2.1" }, { "ip": "192.0.2.2" }]));
    edge.site.apply(&service.with("loadBalancerSourceRanges", Vec::from_iter(ranges)));
    edge.n1.wait_for_backends("192.0.2.2:80/17", 1);
    for frontend in ["192.0.2.1:80", "192.0.2.2:80"].map(at) {
        edge.outside.reaches(frontend, &["local"]);
        is_dropped(&edge, &edge.n1, frontend, "dropped_source_range");
    }
}

#[test]
fn addresses_that_are_not_a_services_to_take_are_left_alone() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.local);
    let _servers = [edge.n1.serve(22), edge.n2.serve(80), edge.outside.serve(80)];
    let thief = Service::new("thief", "10.96.0.81")
        .tcp(80, TARGET_PORT)
        .balanced(json!([{ "ip": edge.n1.ipv4 }, { "ip": edge.n2.ipv4, "ipMode": "Proxy" }]))
        .with("externalIPs", json!(["10.96.0.80", edge.outside.ipv4]));
    edge.site.apply(&thief);
    edge.site.apply(thief.slice(&[&edge.remote]));
    edge.outside.reaches((edge.n1.ipv4, 80).into(), &["remote"]);
    assert_eq!(edge.outside.ask((edge.n1.ipv4, 22).into()).unwrap(), "n1");
    assert_eq!(edge.local.ask((edge.n2.ipv4, 80).into()).unwrap(), "n2");
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "local");
    edge.n1.wait_for_log(&[
        "Service default/thief",
        "spec.externalIPs",
        "belongs to Service default/s",
    ]);

    edge.n1.start_agent(&["--external-ip-ranges", "10.0.0.0/24"]);
    edge.local.reaches((edge.outside.ipv4, 80).into(), &["remote"]);
    edge.n1.start_agent(&[
        "--external-ip-ranges",
        "192.0.2.0/24",
        "--nodeport-addresses",
        "10.0.0.0/24",
    ]);
    assert_eq!(edge.local.ask((edge.outside.ipv4, 80).into()).unwrap(), "outside");
    assert_eq!(edge.outside.ask(edge.node_ports()[0]).unwrap(), "local");
    edge.outside.is_refused((edge.n1.ipv6, NODE_PORT).into());
}

#[test]
fn health_checks_answer_as_kube_proxys_do() {
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--nodeport-addresses", "10.0.0.0/24"]);
    let [proxy, check] = [10_256, 31_000].map(|port| SocketAddr::from((edge.n1.ipv4, port)));
    let becomes = |address, path, code| {
        eventually(path, || {
            edge.outside.get(address, path).ok().filter(|got| got.0 == code).ok_or(())
        })
    };
    let (.., body) = becomes(proxy, "/healthz", 200);
    assert_eq!([&body["healthy"], &body["nodeEligible"]], [true, true]);
    assert!(body["lastUpdated"].is_string() && body["currentTime"].is_string());
    let mut node = nearside_lab::node("n1", &[]);
    node["spec"]["taints"] =
        json!([{ "key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule" }]);
    edge.site.apply(node);
    assert_eq!(becomes(proxy, "/healthz", 503).2["nodeEligible"], false);
    becomes(proxy, "/livez", 200);

    let service = edge
        .service
        .clone()
        .balanced(json!([]))
        .with("externalTrafficPolicy", "Local")
        .with("healthCheckNodePort", 31_000);
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.remote]));
    assert_eq!(becomes(check, "/any", 503).2["localEndpoints"], 0);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.site.apply(service.slice6(&[&edge.local]));
    let (_, head, body) = becomes(check, "/", 200);
    assert!(head.contains("x-load-balancing-endpoint-weight: 1"));
    assert_eq!(
        body,
        json!({ "service": { "namespace": "default", "name": "s" }, "localEndpoints": 1, "serviceProxyHealthy": true })
    );
    assert!(edge.outside.get((edge.n1.ipv6, check.port()).into(), "/").is_err());
    edge.site.apply(&edge.service);
    edge.outside.is_refused(check);
}
