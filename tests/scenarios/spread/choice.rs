//! Which node and which pod a new connection to a pool's address gets.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use nearside_lab::{Host, Http, Shop, eventually};
use serde_json::{Value, json};
use socket2::{Domain, Type};

use super::{Fixture, Flow, all_stay, pods_of};
use crate::{TARGET_PORT, tools};

/// Gives the client 30 more addresses in each family, and returns them.
fn many_addresses(client: &Host) -> Vec<IpAddr> {
    let of_host = |host: u8| -> [IpAddr; 2] {
        [
            Ipv4Addr::new(10, 0, 0, host).into(),
            Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host.into()).into(),
        ]
    };
    let ips = Vec::from_iter((100..130).flat_map(of_host));
    client.ip(&String::from_iter(ips.iter().map(|ip| format!("address add {ip} dev eth0\n"))));
    ips
}

fn ask_from(client: &Host, ip: IpAddr, timeout: Duration) -> std::io::Result<String> {
    let frontend = Shop::frontends(80)[usize::from(ip.is_ipv6())];
    let socket = client.socket(Domain::for_address(frontend), Type::STREAM);
    socket.bind(&SocketAddr::new(ip, 0).into())?;
    socket.set_read_timeout(Some(Flow::TIMEOUT))?;
    socket.connect_timeout(&frontend.into(), timeout)?;
    Http(socket.into()).ask()
}

fn pod_of_each(client: &Host, ips: &[IpAddr]) -> Vec<String> {
    ips.iter().map(|&ip| ask_from(client, ip, Flow::TIMEOUT).unwrap()).collect()
}

/// Returns each pod's percentage of many new connections.
fn percentages(shop: &Shop, connections: u32) -> BTreeMap<String, f64> {
    let mut shares = BTreeMap::new();
    for frontend in Shop::frontends(80).into_iter().cycle().take(connections as usize) {
        *shares.entry(shop.client.ask(frontend).unwrap()).or_default() +=
            100.0 / f64::from(connections);
    }
    shares
}

#[test]
fn two_local_services_share_the_address_with_their_pods_on_different_nodes() {
    let local = |service: nearside_lab::Service| service.with("externalTrafficPolicy", "Local");
    let fixture = Fixture::with(Shop::LABELS, &[0], local);
    let other = local(Shop::service("other", 81).tcp(81, TARGET_PORT));
    fixture.shop.publish(&other, &[1], &[]);
    fixture.shop.wait_for_spread(&[0, 1, 2], "other", &[1]);
    for entrance in [None, Some(0), Some(1), Some(2)] {
        entrance.into_iter().for_each(|node| fixture.shop.enter_by(node));
        assert_eq!(pods_of(&fixture.open()), ["pod-0"]);
        for (frontend, own) in Shop::frontends(81).into_iter().zip(fixture.shop.client.addresses())
        {
            let answer = fixture.shop.client.connect(frontend).unwrap().ask_for_client();
            assert_eq!(answer.unwrap(), format!("pod-1 {own}"));
        }
    }
}

#[test]
fn nodes_without_a_pool_label_serve_a_service_that_must_stay_in_its_pool() {
    let fixture =
        Fixture::with(&[], &[1], |service| service.annotated("nearside/locality", "pool"));
    for node in 0..3 {
        fixture.shop.enter_by(node);
        assert_eq!(pods_of(&fixture.open()), ["pod-1"]);
    }
}

#[test]
fn the_node_tier_does_not_keep_connections_on_the_holder() {
    for tiers in ["node,pool,any", "node", "node=90,pool"] {
        let fixture =
            Fixture::with(Shop::LABELS, &[0, 1, 2], |s| s.annotated("nearside/locality", tiers));
        assert_eq!(pods_of(&fixture.open()).len(), 3, "{tiers}");
    }
}

#[test]
fn a_backend_beyond_the_pool_is_reached_by_masquerade_only_when_the_pool_has_none() {
    let fixture = Fixture::new(&[0]);
    let shop = &fixture.shop;
    let cloud = shop.site.bare_node("cloud");
    let far = cloud.pod("far");
    let _server = far.serve(TARGET_PORT);
    shop.site.apply(fixture.service.slice(&[&far]).named("far-4"));
    shop.site.apply(fixture.service.slice6(&[&far]).named("far-6"));
    shop.nodes.iter().for_each(|node| node.wait_for_backends("[fd00::f0]:80/6", 2));
    shop.enter_by(1);
    assert_eq!(pods_of(&fixture.open()), ["pod-0"]);

    shop.publish(&fixture.service, &[], &[]);
    let streams = Shop::frontends(80).map(|frontend| {
        shop.client.reaches(frontend, &["far"]);
        // Until N1 hears that N0 has lost its pod, it hands connections to N0, which masquerades
        // them too.
        let node = shop.nodes[1].addresses()[usize::from(frontend.is_ipv6())];
        eventually("N1 masquerade a connection", || {
            let stream = shop.client.connect(frontend).unwrap();
            let answer = stream.ask_for_client().unwrap();
            if answer == format!("far {node}") { Ok(stream) } else { Err(answer) }
        })
    });
    // The connections stay on the node that has masqueraded them.
    fixture.set_endpoints(&[0], &[]);
    shop.enter_by(2);
    for (stream, node) in streams.iter().zip(shop.nodes[1].addresses()) {
        assert_eq!(stream.ask_for_client().unwrap(), format!("far {node}"));
    }
}

#[test]
fn a_client_with_affinity_keeps_its_pod_through_a_new_endpoint_and_a_new_holder() {
    let fixture = Fixture::with(Shop::LABELS, &[0, 1], |s| s.with("sessionAffinity", "ClientIP"));
    let (shop, ips) = (&fixture.shop, many_addresses(&fixture.shop.client));
    shop.enter_by(0);
    let first = pod_of_each(&shop.client, &ips);
    assert!(first.contains(&"pod-0".into()) && first.contains(&"pod-1".into()));
    shop.enter_by(2);
    assert_eq!(pod_of_each(&shop.client, &ips), first);
    fixture.set_endpoints(&[0, 1, 2], &[]);
    assert_eq!(pod_of_each(&shop.client, &ips), first);

    fixture.set_endpoints(&[1, 2], &[0]);
    for (before, after) in first.iter().zip(pod_of_each(&shop.client, &ips)) {
        assert!(
            after != "pod-0" && (before == "pod-0" || *before == after),
            "{before}, then {after}"
        );
    }
}

#[test]
fn client_hash_sends_a_client_to_one_pod_by_way_of_any_node() {
    let fixture =
        Fixture::with(Shop::LABELS, &[0, 1, 2], |s| s.annotated("nearside/balance", "client-hash"));
    let (shop, ips) = (&fixture.shop, many_addresses(&fixture.shop.client));
    let first = pod_of_each(&shop.client, &ips);
    for node in 0..3 {
        assert!(first.contains(&format!("pod-{node}")));
        shop.enter_by(node);
        assert_eq!(pod_of_each(&shop.client, &ips), first);
    }
    fixture.set_endpoints(&[0, 1], &[]);
    for (before, after) in first.iter().zip(pod_of_each(&shop.client, &ips)) {
        assert!(before == "pod-2" || *before == after, "{before}, then {after}");
    }
}

#[test]
fn source_ranges_hold_on_the_node_that_is_handed_the_connection() {
    let ranges = json!(["10.0.0.100/32", "fd00::64/128"]);
    let fixture = Fixture::with(Shop::LABELS, &[0], |s| s.with("loadBalancerSourceRanges", ranges));
    let (shop, ips) = (&fixture.shop, many_addresses(&fixture.shop.client));
    shop.enter_by(1);
    assert_eq!(pod_of_each(&shop.client, &ips[..2]), ["pod-0"; 2]);
    for &stranger in &ips[2..4] {
        let dropped = || shop.nodes[0].counter("dropped_source_range");
        let before = dropped();
        eventually("a dropped connection", || {
            assert!(ask_from(&shop.client, stranger, Duration::from_millis(200)).is_err());
            if dropped() > before { Ok(()) } else { Err(before) }
        });
    }
}

#[test]
fn a_node_whose_address_is_on_a_bridge_spreads_and_is_spread_to() {
    let fixture = Fixture::new(&[0]);
    let (shop, node) = (&fixture.shop, &fixture.shop.nodes[1]);
    // A bridge with only veth ports would lead to pods, so its port is a tunnel to the switch.
    shop.site.switch.ip("link set node3 nomaster
        address add 192.0.2.1/30 dev node3
        link add tunnel master site up type vxlan id 9 remote 192.0.2.2 dstport 4789");
    node.ip(&format!(
        "link add br0 address 02:00:00:00:0b:01 up type bridge
        link add tunnel master br0 up type vxlan id 9 remote 192.0.2.1 dstport 4789
        address add {}/24 dev br0
        address add {}/64 dev br0
        address flush dev eth0
        address add 192.0.2.2/30 dev eth0
        route replace default via 10.0.0.1
        route replace default via fd00::1",
        node.ipv4, node.ipv6
    ));
    shop.nodes.iter().for_each(|other| other.ip("neighbour flush all"));
    fixture.set_endpoints(&[0, 1], &[]);
    for ip in Shop::IPS {
        shop.client.ip(&format!("neighbour replace {ip} lladdr 02:00:00:00:0b:01 dev eth0"));
    }
    let flows = fixture.open();
    assert_eq!(pods_of(&flows), ["pod-0", "pod-1"]);
    fixture.set_endpoints(&[1], &[0]);
    shop.enter_by(2);
    all_stay(flows.iter().filter(|flow| flow.is_tcp()));
}

/// The nodes weigh 1, 2 and 1, and a pod beyond the pool gets a fifth of all connections.
fn weights_and_percentages_hold(connections: u32, tolerance: f64) {
    let fixture = Fixture::with(Shop::LABELS, &[0, 1, 2], |s| {
        s.annotated("nearside/locality", "node,pool=80,any")
    });
    let shop = &fixture.shop;
    let cloud = shop.site.bare_node("cloud");
    let far = cloud.pod("far");
    let _server = far.serve(TARGET_PORT);
    shop.site.apply(fixture.service.slice(&[&far]).named("far-4"));
    shop.site.apply(fixture.service.slice6(&[&far]).named("far-6"));
    let mut heavy = shop.node_object(1);
    heavy["metadata"]["labels"]["nearside/weight"] = Value::from("200");
    shop.site.apply(heavy);
    for (asked, node) in shop.nodes.iter().enumerate() {
        node.wait_for_backends("[fd00::f0]:80/6 outside", 2);
        let is_weighted = |frontend: &Vec<_>| frontend.contains(&("n1".into(), 0.5));
        eventually("n1 get half of every frontend", || {
            let shares = shop.shares(asked, "s");
            (shares.len() >= 2 && shares.iter().all(is_weighted)).then_some(()).ok_or(shares)
        });
    }
    let explained = tools::table(&shop.nodes[0], "explain s");
    tools::has_row(&explained, "Spread: 10.0.0.240:80/TCP over n0 25%, n1 50%, n2 25%");
    let shares = percentages(shop, connections);
    for (pod, wanted) in [("pod-0", 20.0), ("pod-1", 40.0), ("pod-2", 20.0), ("far", 20.0)] {
        assert!((shares[pod] - wanted).abs() < tolerance, "{shares:?}");
    }
}

#[test]
fn weights_and_percentages_hold_at_a_pools_address() {
    weights_and_percentages_hold(1000, 7.0);
}

#[test]
#[ignore = "long"]
fn weights_and_percentages_hold_within_one_percent_at_a_pools_address() {
    weights_and_percentages_hold(100_000, 1.0);
}
