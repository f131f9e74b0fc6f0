//! The controller, with the plain manifest's command and RBAC.

use std::{env, time::Duration};

use nearside_lab::{Chart, Process, Service, Site, at, eventually, eventually_eq, output};
use serde_json::{Value, json};

use super::shown;
use crate::{
    TARGET_PORT, VIP,
    load_balancer::{balanced, offer, pool_node},
};

fn start_controller(site: &Site, flags: &[&str]) -> Process {
    let manifest = Chart::manifest();
    manifest.iter().for_each(|object| site.apply(object.clone()));
    let deployment = manifest.iter().find(|object| object["kind"] == "Deployment").unwrap();
    site.switch.spawn("controller", site.job_command(deployment).args(flags))
}

#[track_caller]
fn wait_for_event(site: &Site, service: &str, text: &str) {
    let object = site.api_server().get(&format!("/api/v1/namespaces/default/services/{service}"));
    // `kubectl describe` finds an object's Events by its UID.
    let uid = object.unwrap()["metadata"]["uid"].as_str().unwrap().to_string();
    let route = format!("/api/v1/namespaces/default/events?fieldSelector=involvedObject.uid={uid}");
    eventually(text, || {
        let events = site.api_server().get(&route).unwrap()["items"].to_string();
        (events.contains(text) && events.contains("NoPoolAddress")).then_some(()).ok_or(events)
    });
}

#[test]
fn the_status_records_each_address_and_an_event_says_why_there_is_none() {
    let site = Site::with_api_server();
    let [mut n1, client] = ["n1", "client"].map(|name| site.bare_node(name));
    site.apply(pool_node("n1", "shop", n1.ipv4, ""));
    let [a, b] = ["a", "b"].map(|name| n1.pod(name));
    let _servers = [&a, &b].map(|pod| pod.serve(TARGET_PORT));
    let (first, second) = (balanced("first", 80, 80), balanced("second", 81, 80));
    offer(&site, &first, &[&a]);
    offer(&site, &second, &[&b]);
    let controller = start_controller(&site, &[]);
    wait_for_event(&site, "first", "set the Node annotation nearside/pool-addresses");
    assert!(controller.terminate().success());

    // Serving does not wait for the controller.
    site.apply(pool_node("n1", "shop", n1.ipv4, "10.0.0.240-10.0.0.241, fd00::f0/127"));
    n1.start_agent(&[]);
    client.reaches(at("10.0.0.241:80"), &["b"]);
    let controller = start_controller(&site, &["--default-load-balancer"]);
    eventually_eq(|| shown(&site, "second"), ["10.0.0.241", "fd00::f1"]);

    let thief = balanced("thief", 82, 80);
    site.apply(&thief);
    wait_for_event(&site, "thief", "the pool has no other IPv4 address");
    site.apply(&thief.clone().with("loadBalancerIP", "10.0.0.241"));
    wait_for_event(&site, "thief", "10.0.0.241:80/TCP belongs to Service default/second");
    site.apply(&thief.clone().annotated("metallb.io/loadBalancerIPs", "10.0.0.1"));
    wait_for_event(&site, "thief", "10.0.0.1 is not among the pool's addresses");
    assert_eq!(shown(&site, "thief"), [""; 0]);
    let squatter = Service::new("squatter", "10.96.0.83").tcp(22, TARGET_PORT);
    site.apply(&squatter.with("externalIPs", json!(["10.0.0.241"])));
    n1.wait_for_log(&["default/squatter", "is at one of the pool's addresses"]);

    let classless =
        |name, ip| Service::new(name, ip).tcp(81, TARGET_PORT).with("type", "LoadBalancer");
    site.apply(&classless("classless", "10.96.0.84"));
    eventually_eq(|| shown(&site, "classless"), ["10.0.0.240"]);
    drop(controller);
    let theirs = json!([{ "ip": "192.0.2.1", "ipMode": "Proxy", "ports": [{ "port": 81, "protocol": "TCP" }] }]);
    site.apply(&classless("a-clouds", "10.96.0.85").balanced(theirs));
    site.delete(&first);
    let _controller = start_controller(&site, &[]);
    eventually_eq(|| shown(&site, "classless"), [""; 0]);

    for shop in 1..10 {
        let (name, range) = (format!("shop-{shop}"), format!("10.1.{shop}.240/31"));
        site.apply(pool_node(&name, &name, [10, 1, shop, 11], &range));
    }
    eventually_eq(|| shown(&site, "second"), ["ipv4-address-2.pool.nearside.invalid", "fd00::f1"]);
    assert_eq!(shown(&site, "a-clouds"), ["192.0.2.1"]);

    // A node with an empty disk learns the addresses from the Services' status. Later it has only
    // its snapshot to learn them from.
    n1.wipe_datapath();
    assert!(n1.state_dir().join("assignments").exists());
    output(n1.nearside("cleanup").arg("--state-dir").arg(n1.state_dir()));
    assert!(!n1.state_dir().join("assignments").exists());
    std::fs::remove_dir_all(n1.state_dir()).unwrap();
    n1.start_agent(&[]);
    n1.wait_for_backends("10.0.0.241:80/6", 1);
    assert!(n1.take_agent().terminate().success());
    n1.wipe_datapath();
    std::fs::remove_file(n1.state_dir().join("assignments")).unwrap();
    site.api_server().stop();
    n1.start_agent(&[]);
    client.reaches(at("10.0.0.241:80"), &["b"]);
    client.reaches(at("[fd00::f1]:80"), &["b"]);
}

#[test]
fn contested_ports_cost_the_controller_no_memory_for_each_pool() {
    let site = Site::with_api_server();
    for shop in 0..100 {
        let name = format!("shop-{shop}");
        site.apply(pool_node(&name, &name, [10, 1, shop, 11], &format!("10.1.{shop}.240/31")));
    }
    let controller = start_controller(&site, &[]);
    let peak_kilobytes_with = |ports: u16| {
        for (name, host) in [("a", 80), ("b", 81)] {
            let mut service = Value::from(&balanced(name, host, 80));
            let port = |n| json!({ "name": format!("p{n}"), "port": 1000 + n, "protocol": "TCP" });
            service["spec"]["ports"] = (0..ports).map(port).collect();
            service["spec"]["allocateLoadBalancerNodePorts"] = false.into();
            site.apply(service);
            let route = format!("/api/v1/namespaces/default/services/{name}");
            let recorded = || {
                let status = site.api_server().get(&route).unwrap()["status"].take();
                status["loadBalancer"]["ingress"][0]["ports"].as_array().map(Vec::len)
            };
            eventually_eq(recorded, Some(ports.into()));
        }
        let status = std::fs::read_to_string(format!("/proc/{}/status", controller.pid())).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let [few, many] = [1, 2000].map(peak_kilobytes_with);
    println!("the controller's peak: {few} kB with one port, {many} kB with 2,000");
    assert!(many < few + 16_000, "from {few} kB to {many} kB");
}

mod from_0_1_0 {
    use super::*;

    #[test]
    fn no_service_proxy_in_the_cloud_captures_a_shops_address() {
        let site = Site::with_api_server();
        let [mut shop, proxied, mut old, mut new] =
            ["shop", "proxied", "old", "new"].map(|name| site.bare_node(name));
        site.apply(pool_node("shop", "shop", shop.ipv4, "10.0.0.240"));
        let [in_the_shop, in_the_cloud] = [shop.pod("in-the-shop"), proxied.pod("in-the-cloud")];
        let _servers = [&in_the_shop, &in_the_cloud].map(|pod| pod.serve(TARGET_PORT));
        let service = balanced("s", 80, 80).annotated("nearside/locality", "node,any");
        offer(&site, &service, &[&in_the_shop, &in_the_cloud]);
        let _controller = start_controller(&site, &[]);
        eventually_eq(|| shown(&site, "s"), ["10.0.0.240"]);

        let _kube_proxy = proxied.start_kube_proxy(&site);
        for node in [&old, &new] {
            site.apply(pool_node(&node.name, "cloud", node.ipv4, ""));
        }
        let mut released = old.with_agent_settings(env::var_os("LAB_RELEASED_NEARSIDE").unwrap());
        released.arg("run").arg(old.source.0).arg(&old.source.1);
        old.launch_agent(&mut released);
        new.start_agent(&[]);
        let address = at("10.0.0.240:80");
        for node in [&proxied, &old, &new] {
            node.reaches(at(VIP), &["in-the-cloud", "in-the-shop"]);
            assert!(
                node.connect_within(address, Duration::from_millis(300)).is_err(),
                "{}",
                node.name
            );
        }
        shop.start_agent(&[]);
        for node in [&proxied, &old, &new] {
            node.reaches(address, &["in-the-shop"]);
        }

        for account in ["nearside", "nearside-controller"] {
            for (subresource, verb) in [("", "patch"), ("", "update"), ("status", "patch")] {
                let attributes =
                    json!({ "resource": "services", "subresource": subresource, "verb": verb });
                let user = format!("system:serviceaccount:kube-system:{account}");
                let review = json!({ "spec": { "user": user, "resourceAttributes": attributes } });
                let route = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
                let verdict = site.api_server().request("POST", route, review.to_string()).unwrap();
                let verdict: Value = serde_json::from_str(&verdict).unwrap();
                let is_needed = (account, subresource) == ("nearside-controller", "status");
                assert_eq!(verdict["status"]["allowed"], is_needed, "{account} {verb}");
            }
        }
    }
}
