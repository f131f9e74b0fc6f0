//! Several nodes and several pools, from manifests.

use std::{fs, net::Ipv4Addr};

use nearside_lab::{Node, Pool, Service, Site, at, eventually_eq};
use serde_json::{Value, json};

use crate::{
    TARGET_PORT,
    load_balancer::{balanced, offer, pool_node},
    tools::{has_row, table},
};

fn start_with_key(site: &Site, node: &mut Node, flags: &[&str]) {
    let key = site.file("keys");
    if !key.exists() {
        fs::write(&key, Pool::KEY).unwrap();
    }
    node.start_agent(&[flags, &["--peer-key-file", key.to_str().unwrap()]].concat());
}

#[test]
fn a_node_that_joins_or_returns_takes_the_addresses_that_its_pool_has_given() {
    let site = Site::with_manifests();
    let [mut n1, mut n2, client] = ["n1", "n2", "client"].map(|name| site.bare_node(name));
    site.apply(pool_node("n1", "shop", n1.ipv4, "10.0.0.240-10.0.0.242"));
    site.apply(pool_node("n2", "shop", n2.ipv4, ""));
    let [a, b] = ["a", "b"].map(|name| n2.pod(name));
    let _servers = [&a, &b].map(|pod| pod.serve(TARGET_PORT));
    let (first, second) = (balanced("first", 80, 80), balanced("second", 81, 80));
    offer(&site, &first, &[&a]);
    offer(&site, &second, &[&b]);
    start_with_key(&site, &mut n1, &[]);
    let has_only = |node: &Node, hosts: &[u8]| {
        let has = |host: &u8| node.kernel_view().contains_key(&format!("10.0.0.{host}:80/6"));
        eventually_eq(|| Vec::from_iter((240..=242).filter(has)), hosts);
    };
    has_only(&n1, &[240, 241]);
    site.delete(&first);
    has_only(&n1, &[241]);

    // By the files alone, the second Service would get the first address.
    start_with_key(&site, &mut n2, &[]);
    has_only(&n2, &[241]);
    has_only(&n1, &[241]);
    assert!(n1.take_agent().terminate().success());
    n1.wipe_datapath();
    client.reaches(at("10.0.0.241:80"), &["b"]);

    // The two Services swap addresses while n1 is off, so that n1's saved assignments are wrong.
    site.delete(&second);
    has_only(&n2, &[]);
    site.apply(&second);
    has_only(&n2, &[240]);
    site.apply(&first);
    has_only(&n2, &[240, 241]);
    start_with_key(&site, &mut n1, &[]);
    for host in [&n1, &n2, &client] {
        host.reaches(at("10.0.0.240:80"), &["b"]);
        host.reaches(at("10.0.0.241:80"), &["a"]);
    }
}

#[test]
fn a_client_that_dials_another_pools_address_reaches_that_pool() {
    let site = Site::with_manifests();
    let [mut near, mut far, till] = ["near", "far", "till"].map(|name| site.bare_node(name));
    site.switch.ip("address add 10.0.1.1/24 dev site\naddress add fd00:1::1/64 dev site");
    far.ip("address add 10.0.1.12/24 dev eth0\naddress add fd00:1::12/64 dev eth0");
    // The near node is this client's router.
    till.ip("route add 10.0.1.0/24 via 10.0.0.11\nroute add fd00:1::/64 via fd00::b");
    site.apply(pool_node("near", "a", near.ipv4, "10.0.0.200, fd00::c8"));
    site.apply(pool_node("far", "b", [10, 0, 1, 12], "10.0.1.200, fd00:1::c8"));
    let [ours, theirs, pod] = [near.pod("ours"), far.pod("theirs"), near.pod("pod")];
    let _servers = [&ours, &theirs].map(|pod| pod.serve(TARGET_PORT));
    let listing = |name, ips| Service::new(name, ips).tcp(80, TARGET_PORT);
    for service in [
        balanced("class", 80, 80),
        listing("field", "10.96.0.81,fd00:96::81")
            .with("externalIPs", json!(["10.0.0.240", "10.0.1.240", "fd00:1::f0"])),
        listing("annotation", "10.96.0.82,fd00:96::82")
            .annotated("nearside/addresses", "10.0.0.241, 10.0.1.241, fd00:1::f1"),
    ] {
        offer(&site, &service.annotated("nearside/locality", "pool"), &[&ours, &theirs]);
    }
    let ranges = "--announce-ranges=10.0.0.240/28,10.0.1.240/28,fd00:1::f0/124";
    start_with_key(&site, &mut near, &[ranges]);
    start_with_key(&site, &mut far, &[ranges]);

    for host in [200, 240, 241] {
        pod.reaches(at(&format!("10.0.0.{host}:80")), &["ours"]);
        for client in [&pod, &*near, &site.unhooked(&pod), &*till] {
            client.reaches(at(&format!("10.0.1.{host}:80")), &["theirs"]);
            client.reaches(at(&format!("[fd00:1::{host:x}]:80")), &["theirs"]);
        }
    }
    has_row(&table(&near, "explain field"), "left to other pools");
}

#[test]
fn one_service_is_served_in_each_of_300_pools_with_maps_no_larger_than_for_one() {
    let site = Site::with_manifests();
    let mut n1 = site.bare_node("n1");
    let [server, client] = ["server", "client"].map(|name| n1.pod(name));
    let _server = server.serve(TARGET_PORT);
    let in_shop = |shop: u32, host: u32| Ipv4Addr::from_bits(0x0a64_0000 + shop * 256 + host);
    let service = balanced("s", 80, 80).annotated("nearside/locality", "node,pool");
    let open_shops = |count: u32| {
        let nodes = (0..count).map(|shop| {
            let name = format!("shop-{shop}");
            pool_node(&name, &name, in_shop(shop, 11), &in_shop(shop, 240).to_string())
        });
        let mut slice = Value::from(service.slice(&[&server]));
        slice["endpoints"].as_array_mut().unwrap().extend((0..count).map(
            |shop| json!({ "addresses": [in_shop(shop, 12)], "nodeName": format!("shop-{shop}") }),
        ));
        let objects = Value::from_iter(nodes.chain([slice]));
        fs::write(site.manifests().join("shops.json"), objects.to_string()).unwrap();
    };
    site.apply(&service);
    open_shops(1);
    n1.start_agent(&[]);
    // The one real node joins each shop in turn.
    let serves_in = |shop| {
        site.apply(pool_node("n1", &format!("shop-{shop}"), n1.ipv4, ""));
        n1.wait_for_backends(&format!("{}:80/6", in_shop(shop, 240)), 1);
        assert_eq!(client.ask((in_shop(shop, 240), 80).into()).unwrap(), "server");
    };
    let sizes = || ["frontends", "backends", "backend_ids"].map(|map| n1.dump(map).len());
    serves_in(0);
    let with_one_pool = sizes();
    open_shops(300);
    (0..300).rev().for_each(serves_in);
    eventually_eq(|| sizes().iter().zip(with_one_pool).all(|(&now, then)| now <= then), true);
    assert_eq!(sizes()[0], with_one_pool[0]);
}
