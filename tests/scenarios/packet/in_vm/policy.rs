//! `examples/network-policy`: pods that bypass the host, and a firewall that denies by default.

use std::{fs, io::ErrorKind, time::Duration};

use nearside_lab::{Host, Node, Site, at, example, example_file, output};

use crate::packet::{Edge, ask_both};
use crate::{TARGET_PORT, VIP, VIP6};

#[test]
fn ipvlan_and_macvlan_pods_reach_cluster_ips() {
    let edge = Edge::new();
    // One parent device cannot carry both kinds, and neither kind of pod can reach its own node.
    for (kind, node, backend) in
        [("ipvlan", &edge.n1, &edge.remote), ("macvlan", &edge.n2, &edge.local)]
    {
        let config = fs::read(example_file(&format!("network-policy/{kind}.conf"))).unwrap();
        let pod = node.pod_on_the_switch(kind, serde_json::from_slice(&config).unwrap());
        assert!(output(pod.command("ip").args(["-d", "link", "show", "eth0"])).contains(kind));
        edge.set_backend(backend);
        for (frontend, own) in [VIP, VIP6].map(at).into_iter().zip(pod.addresses()) {
            pod.reaches(frontend, &[&backend.name]);
            assert_eq!(ask_both(&pod, frontend), format!("{} {own}", backend.name));
        }
    }
}

fn enforce(node: &Node, stock: &Host, till: &Host) {
    output(node.command("nft").arg("-f").arg(example_file("network-policy/rules.nft")));
    for (set, pod) in [("stock", stock), ("till", till)] {
        output(
            node.command("nft")
                .arg(format!("add element ip network_policy {set} {{ {} }}", pod.ipv4)),
        );
    }
}

#[test]
fn network_policy_judges_the_real_client_on_either_path() {
    let site = Site::with_manifests();
    example("network-policy/policy.yaml").into_iter().for_each(|object| site.apply(object));
    let nodes = ["n1", "n2"].map(|name| site.node(name, "shop"));
    let [till, stranger] = ["till", "stranger"].map(|name| nodes[0].pod(name));
    let [unhooked_till, unhooked_stranger] = [&till, &stranger].map(|pod| site.unhooked(pod));
    let service =
        nearside_lab::Service::new("stock", "10.96.0.80").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
    for node in &nodes {
        let stock = node.pod(&format!("stock-on-{}", node.name));
        let server = stock.serve(TARGET_PORT);
        enforce(node, &stock, &till);
        site.apply(service.slice(&[&stock]));
        for (allowed, denied) in [(&till, &stranger), (&unhooked_till, &unhooked_stranger)] {
            allowed.reaches(at(VIP), &[&stock.name]);
            nodes[0].wait_for_backends(&format!("{VIP}/17"), 1);
            let attempt = denied.connect_within(at(VIP), Duration::from_millis(1200));
            assert_eq!(attempt.map(drop).map_err(|error| error.kind()), Err(ErrorKind::TimedOut));
            denied.udp(at(VIP)).send_to(b"?", at(VIP)).unwrap();
            assert_eq!(ask_both(allowed, at(VIP)), format!("{} {}", stock.name, till.ipv4));
            assert!(server.take_senders().iter().all(|sender| sender.ip() == till.ipv4));
        }
        // The policy must let the node reach the pod, for the kubelet's probes and the agent's.
        assert_eq!(node.ask((stock.ipv4, TARGET_PORT).into()).unwrap(), stock.name);
        let probed = crate::tools::json(node, "explain stock --probe");
        assert_eq!(probed["services"][0]["routes"][0]["endpoints"][0]["probe"], "answers");
        let history = crate::tools::json(node, "status")["history"].to_string();
        let is_ejected = history.contains(&format!("{}:{TARGET_PORT}", stock.ipv4));
        assert!(!is_ejected, "a denied client is no sign of a bad backend: {history}");
    }
}
