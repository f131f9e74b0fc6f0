//! Services of the class `nearside/pool`, which each pool serves at its own addresses.

mod on_the_host;

use std::net::IpAddr;

use nearside_lab::{Host, Service, Site, at, eventually_eq, node};
use serde_json::{Value, json};

use crate::{
    TARGET_PORT,
    tools::{has_row, table},
};

/// A Service of the class with one TCP port, whose ClusterIPs end in `number`.
fn balanced(name: &str, number: u8, port: u16) -> Service {
    Service::new(name, &format!("10.96.0.{number},fd00:96::{number}"))
        .tcp(port, TARGET_PORT)
        .with("type", "LoadBalancer")
        .with("loadBalancerClass", "nearside/pool")
}

/// A Node at `ip`. With `addresses` empty, it has no annotation.
fn pool_node(name: &str, pool: &str, ip: impl Into<IpAddr>, addresses: &str) -> Value {
    let mut object = node(name, &[("nearside/pool", pool)]);
    object["status"]["addresses"] = json!([{ "type": "InternalIP", "address": ip.into() }]);
    if !addresses.is_empty() {
        object["metadata"]["annotations"]["nearside/pool-addresses"] = addresses.into();
    }
    object
}

fn offer(site: &Site, service: &Service, pods: &[&Host]) {
    site.apply(service.slice(pods));
    site.apply(service.slice6(pods));
    site.apply(service);
}

#[test]
fn a_lone_node_without_a_key_shares_out_its_addresses_and_remembers_them_through_a_reboot() {
    let site = Site::with_manifests();
    let (mut n1, client) = (site.bare_node("n1"), site.bare_node("client"));
    site.apply(pool_node("n1", "shop", n1.ipv4, ""));
    let pods = ["a", "b", "c"].map(|name| n1.pod(name));
    let _servers = pods.each_ref().map(|pod| pod.serve(TARGET_PORT));
    let [a, b, c] = &pods;
    let (first, second) = (balanced("m-first", 80, 80), balanced("n-second", 81, 80));
    offer(&site, &first, &[a]);
    offer(&site, &second, &[b]);
    offer(&site, &balanced("o-mqtt", 82, 1883), &[c]);
    let flags = ["--pool-address-hosts=240-241"];
    n1.start_agent(&flags);
    let is_at = |host: u8, port: u16, pod: &str| {
        for frontend in [format!("10.0.0.{host}:{port}"), format!("[fd00::{host:x}]:{port}")] {
            client.reaches(at(&frontend), &[pod]);
            c.reaches(at(&frontend), &[pod]);
        }
    };
    is_at(240, 80, "a");
    is_at(241, 80, "b");
    is_at(240, 1883, "c");

    // This Service's name sorts first, but it takes no other Service's address. It waits for one to
    // become free.
    let late = balanced("a-late", 83, 80);
    offer(&site, &late, &[a]);
    let why = "no pool address: 10.0.0.240:80/TCP belongs to Service default/m-first";
    n1.wait_for_log(&["default/a-late", why]);
    has_row(&table(&n1, "explain a-late"), why);
    has_row(&table(&n1, "explain n-second"), "10.0.0.241:80/TCP");
    site.delete(&late);
    site.delete(&first);
    eventually_eq(|| n1.kernel_view().contains_key("10.0.0.240:80/6"), false);

    assert!(n1.take_agent().terminate().success());
    n1.wipe_datapath();
    n1.start_agent(&flags);
    is_at(241, 80, "b");
    let plan = table(&n1, &format!("plan --manifests {} {}", site.manifests().display(), flags[0]));
    has_row(&plan, "default/n-second LoadBalancer 10.0.0.241:80/TCP");

    // An older Service that gains a taken port moves, and the port's owner stays.
    offer(&site, &balanced("o-mqtt", 82, 1883).created_in(2001), &[c]);
    offer(&site, &balanced("n-second", 81, 80).tcp(443, TARGET_PORT), &[b]);
    is_at(241, 443, "b");
    let greedy = balanced("o-mqtt", 82, 1883).created_in(2001).tcp(443, TARGET_PORT);
    offer(&site, &greedy.with("loadBalancerIP", "10.0.0.241"), &[c]);
    n1.wait_for_log(&["default/o-mqtt", "10.0.0.241:443/TCP belongs to Service default/n-second"]);
    is_at(241, 443, "b");
}
