//! `deploy/nearside-cleanup.sh`, which cleans a node that has no nearside binary.

use std::{fs, net::SocketAddr, process::Command, time::Duration};

use nearside_lab::{
    ForeignPrograms, Node, Service, Shop, Site, at, eventually_eq, output, pretend_to_lack_tcx,
};
use serde_json::json;

use crate::{
    TARGET_PORT,
    shipped::manual::{INSTALL, commands},
};

fn script(node: &Node) -> Command {
    let mut sh = node.with_agent_settings("sh");
    sh.args(["-ec", &commands(INSTALL, "A node that has left its cluster")]);
    sh.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy"));
    sh
}

fn shell(node: &Node, commands: &str) -> String {
    output(node.command("sh").args(["-ec", commands]))
}

fn frees_the_nodes(site: Site) {
    let mut shop = Shop::on(site, 2, Shop::LABELS);
    let _servers = Vec::from_iter(shop.pods.iter().map(|pod| pod.serve(TARGET_PORT)));
    shop.publish(&Shop::service("pool", 80).tcp(80, TARGET_PORT), &[0, 1], &[]);
    shop.wait_for_spread(&[0, 1], "pool", &[0, 1]);
    // k3s's ServiceLB publishes a Service at the node's own address.
    let own_port = SocketAddr::from((shop.nodes[0].ipv4, 443));
    let ingress = Service::new("ingress", "10.96.0.81").tcp(443, TARGET_PORT);
    let ingress = ingress.balanced(json!([{ "ip": own_port.ip(), "ipMode": "VIP" }]));
    shop.site.apply(ingress.slice(&[&shop.pods[0]]));
    shop.site.apply(&ingress);
    let own_port_leads_to = |shop: &Shop, name| {
        let clients = [&*shop.client, &*shop.nodes[0], &shop.pods[0]];
        clients.iter().for_each(|client| client.reaches(own_port, &[name]));
    };
    own_port_leads_to(&shop, "pod-0");

    let refusal = script(&shop.nodes[0]).output().unwrap();
    assert!(!refusal.status.success());
    assert!(String::from_utf8(refusal.stderr).unwrap().contains("an agent is running"));

    let theirs = ForeignPrograms::attach(&shop.nodes[0], "theirs");
    shell(&shop.nodes[0], "nft add table inet theirs; ip neighbour add proxy fd00::77 dev eth0");
    shop.nodes.iter_mut().for_each(|node| drop(node.take_agent()));
    own_port_leads_to(&shop, "pod-0");
    for frontend in Shop::frontends(80) {
        shop.client.reaches(frontend, &["pod-0", "pod-1"]);
    }
    assert!(shell(&shop.nodes[1], "nft list tables").contains("ip6 nearside"));

    fs::write(shop.nodes[1].state_dir().join("disabled"), "").unwrap();
    // The second run finds nothing left to remove.
    shop.nodes.iter().cycle().take(4).for_each(|node| _ = output(&mut script(node)));

    let [first, second] = &shop.nodes[..] else { unreachable!() };
    [&*shop.client, first, &shop.pods[0]].iter().for_each(|client| client.is_refused(own_port));
    eventually_eq(|| [first, second].map(|node| node.hooks_in_use().len()), [2, 0]);
    eventually_eq(|| second.tcx_programs("eth0"), 0);
    shop.client.ip("neighbour flush all");
    for frontend in Shop::frontends(80).into_iter().chain([at("10.96.0.80:80")]) {
        for client in [&*shop.client, &shop.pods[1]] {
            assert!(client.connect_within(frontend, Duration::from_millis(300)).is_err());
        }
        assert!(
            !shell(&shop.client, &format!("ip neighbour show {}", frontend.ip()))
                .contains("lladdr")
        );
    }
    let leftovers = "nft list tables; ip -6 neighbour show proxy
        for device in $(ip -brief link | cut -d' ' -f1 | cut -d@ -f1); do
            tc filter show dev $device ingress; tc filter show dev $device egress
        done";
    assert_eq!(shell(second, leftovers), "");
    let left = shell(first, leftovers);
    assert!(left.contains("inet theirs") && left.contains("fd00::77"), "{left}");
    assert!(!left.contains("nearside") && !left.contains("fd00::f0"), "{left}");
    assert!(!first.pin_dir().exists() && !second.pin_dir().exists() && !first.state_dir().exists());
    assert_eq!(shell(second, &format!("ls -A {}", second.state_dir().display())), "disabled\n");

    let (before, _own_server) = (theirs.runs(), first.serve_as(443, "node"));
    own_port_leads_to(&shop, "node");
    assert!(theirs.runs().iter().zip(before).all(|(&now, before)| now > before));
}

#[test]
fn the_script_frees_a_node_whose_agent_has_gone_with_its_cluster() {
    frees_the_nodes(Site::with_manifests());
}

mod on_the_host {
    use super::*;

    #[test]
    fn the_script_removes_the_filters_and_the_snapshot_of_a_kernel_without_tcx() {
        let site = Site::with_api_server();
        pretend_to_lack_tcx();
        frees_the_nodes(site);
    }
}
