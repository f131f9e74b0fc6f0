//! Pod networks made by the real CNI plugins, behind a strict firewall.

use nearside_lab::{Host, Node, Site, at, output, overlay};
use serde_json::{Value, json};

use super::{Edge, ask_both, echo_datagram, echo_megabyte};
use crate::{TARGET_PORT, VIP, VIP6, tools};

/// Turns on strict `rp_filter`, sets the FORWARD policy to DROP, and adds flannel's accept and
/// masquerade rules.
fn harden(node: &Node) {
    node.sysctl("ipv4/conf/all/rp_filter", "1");
    for (tool, pods) in [("iptables", "10.244.0.0/16"), ("ip6tables", "fd00:f4::/32")] {
        for rule in [
            "-P FORWARD DROP".into(),
            "-A FORWARD -m conntrack --ctstate INVALID -j DROP".into(),
            format!("-A FORWARD -s {pods} -j ACCEPT"),
            format!("-A FORWARD -d {pods} -j ACCEPT"),
            format!("-t nat -I POSTROUTING -s {pods} -d {pods} -j ACCEPT"),
            format!("-t nat -A POSTROUTING -s {pods} ! -d {pods} -j MASQUERADE --random-fully"),
        ] {
            output(node.command(tool).args(rule.split(' ')));
        }
    }
}

fn accept_as_status_advises(node: &Node) {
    let warnings = || tools::json(node, "status")["agent"]["warnings"].clone();
    let warning = warnings()[0].as_str().unwrap().to_string();
    assert!(warning.contains("FORWARD policy is DROP"), "{warning}");
    output(node.command("sh").args(["-ec", warning.split('`').nth(1).unwrap()]));
    assert_eq!(warnings(), json!([]));
}

fn serves_everything(plugin: &Value, is_overlaid: bool, bridge_netfilter: bool) {
    let mut plugin = plugin.clone();
    plugin["mtu"] = if is_overlaid { 1450 } else { 1500 }.into();
    let edge = Edge::on(Site::with_manifests(), |node, name| {
        node.cni_pod(name, std::slice::from_ref(&plugin))
    });
    let mapping = json!({ "portMappings": [{ "hostPort": 8000, "containerPort": TARGET_PORT, "protocol": "tcp" }] });
    let pod = edge
        .n1
        .cni_pod("pod", &[plugin.clone(), json!({ "type": "portmap", "runtimeConfig": mapping })]);
    let _servers = [pod.serve(TARGET_PORT), edge.n2.serve(TARGET_PORT)];
    if is_overlaid {
        overlay(&[&edge.n1, &edge.n2]);
    }
    for node in [&edge.n1, &edge.n2] {
        harden(node);
        for key in ["bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables"] {
            node.sysctl(key, if bridge_netfilter { "1" } else { "0" });
        }
        if !bridge_netfilter {
            // Without br_netfilter, conntrack misses the replies between two pods on one bridge and
            // would call their flows invalid.
            for tool in ["iptables", "ip6tables"] {
                output(node.command(tool).args(["-D", "FORWARD", "1"]));
            }
        }
    }
    let (unhooked, itself) = (edge.site.unhooked(&pod), edge.site.unhooked(&edge.local));
    let cluster_ips = [VIP, VIP6].map(at);
    let clients: [(&Host, _); 5] = [
        (&edge.outside, edge.node_ports()),
        (&pod, cluster_ips),
        (&unhooked, cluster_ips),
        (&unhooked, edge.node_ports()),
        (&itself, cluster_ips),
    ];
    for backend in [&edge.local, &edge.remote, &edge.n2] {
        edge.set_backend(backend);
        if backend.name == "n2" {
            // The pod network's rules accept nothing between an outside client and another node.
            accept_as_status_advises(&edge.n1);
        }
        for (client, frontends) in clients {
            for frontend in frontends {
                println!("{} to {} at {frontend}", client.name, backend.name);
                client.reaches(frontend, &[&backend.name]);
                assert!(ask_both(client, frontend).starts_with(&backend.name));
                echo_megabyte(client, frontend);
                echo_datagram(client, frontend, 3000);
            }
        }
    }
    assert_eq!(edge.outside.ask((edge.n1.ipv4, 8000).into()).unwrap(), "pod");
}

fn bridge() -> Value {
    json!({ "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true, "ipMasq": true })
}

fn ptp() -> Value {
    json!({ "type": "ptp", "ipMasq": true })
}

macro_rules! networks {
    ($($name:ident: $plugin:ident, $is_overlaid:literal, $bridge_netfilter:literal;)+) => {$(
        #[test]
        fn $name() {
            serves_everything(&$plugin(), $is_overlaid, $bridge_netfilter);
        }
    )+};
}

networks! {
    services_work_with_routed_ptp: ptp, false, true;
    services_work_with_ptp_over_vxlan: ptp, true, true;
    services_work_with_a_routed_bridge_and_br_netfilter: bridge, false, true;
    services_work_with_a_routed_bridge_and_no_br_netfilter: bridge, false, false;
    services_work_with_a_bridge_over_vxlan_and_br_netfilter: bridge, true, true;
    services_work_with_a_bridge_over_vxlan_and_no_br_netfilter: bridge, true, false;
}
