//! Runs the real kube-proxy on a lab node.

use std::process::Command;

use crate::{Node, Process, Site};

impl Node {
    /// Starts the real kube-proxy in nftables mode.
    pub fn start_kube_proxy(&self, site: &Site) -> Process {
        self.spawn("kube-proxy", &mut self.kube_proxy_command(site, "nftables"))
    }

    /// Registers the Node, and returns a kube-proxy command that leaves the machine's conntrack
    /// settings alone.
    pub fn kube_proxy_command(&self, site: &Site, mode: &str) -> Command {
        // Without an address on its Node, kube-proxy would wait half a minute before starting.
        let mut node = crate::node(&self.name, &[]);
        node["status"]["addresses"] =
            serde_json::json!([{ "type": "InternalIP", "address": self.ipv4 }]);
        site.apply(node);
        let mut command = self.command("kube-proxy");
        command.arg("--kubeconfig").arg(site.api_server().admin_kubeconfig()).args([
            &format!("--proxy-mode={mode}"),
            &format!("--hostname-override={}", self.name),
            "--cluster-cidr=10.244.0.0/16,fd00:f4::/32",
            "--nodeport-addresses=10.0.0.0/24,fd00::/64",
            "--conntrack-max-per-core=0",
            "--conntrack-tcp-timeout-established=0",
            "--conntrack-tcp-timeout-close-wait=0",
        ]);
        command
    }
}
