//! Pod networks that are built with the real CNI plugins, and a VXLAN overlay like flannel's.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
};

use serde_json::{Value, json};

use crate::{Host, Node, output, sandbox};

impl Node {
    /// Creates a pod by running these CNI plugins in order. The first plugin assigns the pod's
    /// addresses.
    pub fn cni_pod(&self, name: &str, plugins: &[Value]) -> Host {
        let pod = self.unplugged_pod(name);
        self.plug_in(&pod, self.pod_gateways(), plugins);
        pod
    }

    /// Creates a pod by running only the first plugin of a chain, and returns that plugin's result
    /// too.
    pub fn half_plugged_pod(&self, name: &str, plugin: &Value) -> (Host, Value) {
        let pod = self.unplugged_pod(name);
        let result = self.plug_in(&pod, self.pod_gateways(), std::slice::from_ref(plugin));
        (pod, result)
    }

    pub(crate) fn plug_in(
        &self,
        pod: &Host,
        (gateway4, gateway6): (Ipv4Addr, Ipv6Addr),
        plugins: &[Value],
    ) -> Value {
        let mut plugins = plugins.to_vec();
        plugins[0]["ipam"] = json!({
            "type": "static",
            "addresses": [
                { "address": format!("{}/24", pod.ipv4), "gateway": gateway4 },
                { "address": format!("{}/64", pod.ipv6), "gateway": gateway6 },
            ],
            "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }],
        });
        let run = |previous, plugin| self.run_cni_plugin(pod, plugin, previous);
        plugins.into_iter().fold(Value::Null, run)
    }

    /// Runs one CNI plugin, and returns its result. `previous` is the preceding plugin's result, or
    /// null.
    pub fn run_cni_plugin(&self, pod: &Host, mut config: Value, previous: Value) -> Value {
        let folder = "/usr/lib/cni";
        (config["cniVersion"], config["name"]) = ("1.0.0".into(), "lab".into());
        if !previous.is_null() {
            config["prevResult"] = previous;
        }
        let input = sandbox::path("cni.json");
        fs::write(&input, config.to_string()).unwrap();
        let mut command = self.command(format!("{folder}/{}", config["type"].as_str().unwrap()));
        command.envs([
            ("CNI_COMMAND", "ADD"),
            ("CNI_IFNAME", "eth0"),
            ("CNI_PATH", folder),
            ("CNI_CONTAINERID", &pod.name),
        ]);
        command.env("CNI_NETNS", pod.network_path()).stdin(fs::File::open(input).unwrap());
        serde_json::from_str(&output(&mut command)).unwrap()
    }
}

/// Carries the nodes' pod traffic over VXLAN, with flannel's devices, routes and static entries.
pub fn overlay(nodes: &[&Node]) {
    let tunnel_end = |node: &Node| {
        let number = node.pod_gateways().0.octets()[2];
        (
            format!("10.244.{number}.0"),
            format!("fd00:f4:{number:x}::"),
            format!("02:00:00:00:01:{number:02x}"),
        )
    };
    for node in nodes {
        let (ipv4, ipv6, mac) = tunnel_end(node);
        node.ip(&format!(
            "link add flannel.1 address {mac} type vxlan id 1 local {} dev eth0 dstport 8472 nolearning
            link set flannel.1 up
            address add {ipv4}/32 dev flannel.1
            address add {ipv6}/128 dev flannel.1",
            node.ipv4
        ));
        for peer in nodes.iter().filter(|peer| peer.name != node.name) {
            let (ipv4, ipv6, mac) = tunnel_end(peer);
            let entry = format!("fdb add {mac} dev flannel.1 dst {}", peer.ipv4);
            output(node.command("bridge").args(entry.split(' ')));
            // The routes come last. A packet that took one earlier would create the neighbour, and
            // adding it would then fail.
            node.ip(&format!(
                "neighbour add {ipv4} lladdr {mac} dev flannel.1
                neighbour add {ipv6} lladdr {mac} dev flannel.1
                route add {ipv4}/24 via {ipv4} dev flannel.1 onlink
                route add {ipv6}/64 via {ipv6} dev flannel.1 onlink"
            ));
        }
    }
}
