//! The values of the `HelmChart` manifest, on a node that reaches its API server as k3s's nodes do.

use std::path::Path;

use nearside_lab::{Chart, Service, Site, at, eventually, node, objects_in};
use serde_json::Value;

use super::{agent_command, install};
use crate::{TARGET_PORT, VIP6};

/// Moves the Service `kubernetes` to where an IPv6-first API server puts it. The lab's API server
/// recreates that Service every few seconds, so the replacement can lose the race and is retried.
fn make_ipv6_first(site: &Site) {
    let service = Value::from(&Service::new("kubernetes", "fd00:96::1").tcp(443, 6443));
    eventually("the Service replaced", || {
        site.delete(service.clone());
        site.api_server().request(
            "POST",
            "/api/v1/namespaces/default/services",
            service.to_string(),
        )
    });
}

#[test]
fn the_agents_dial_the_loopback_address_of_the_clusters_first_family() {
    let site = Site::with_api_server();
    let manifest = objects_in(&Path::new(Chart::FOLDER).with_file_name("nearside-k3s.yaml"));
    let values = manifest[0]["spec"]["valuesContent"].as_str().unwrap();
    let mut values: Value = serde_saphyr::from_str(values).unwrap();
    assert!(install(&site, &values).to_string().contains(r#""https://127.0.0.1:6444""#));

    make_ipv6_first(&site);
    let daemon_set = install(&site, &values);
    site.apply(node("n1", &[]));
    let mut node = site.bare_node("n1");
    let relay = ["TCP6-LISTEN:6444,bind=[::1],fork", "TCP4:10.0.0.1:6443"];
    let _balancer = node.spawn("balancer", node.command("socat").args(relay));
    node.launch_agent(&mut agent_command(&site, &node, &daemon_set));
    let (pod, service) = (node.pod("a"), Service::new("s", "fd00:96::80").tcp(80, TARGET_PORT));
    let _server = pod.serve(TARGET_PORT);
    site.apply(&service);
    site.apply(service.slice6(&[&pod]));
    node.wait_for_log(&["listing from https://[::1]:6444"]);
    assert!(node.wait_until_serving());
    node.reaches(at(VIP6), &["a"]);

    values["apiServer"] = "https://127.0.0.1:7444".into();
    assert!(install(&site, &values).to_string().contains(r#""https://127.0.0.1:7444""#));
}
