//! Installs the chart with Helm on a real API server. The scenarios start the pods' programs
//! themselves, in place of a kubelet.

mod k3s;
mod uninstall;
mod values;

use std::process::Command;

use nearside_lab::{Chart, Node, Site, container_command, nearside, output};
use serde_json::Value;

const DAEMON_SET: &str = "/apis/apps/v1/namespaces/kube-system/daemonsets/nearside";

/// Installs or upgrades the release with these values, and returns its DaemonSet.
#[track_caller]
fn install(site: &Site, values: &Value) -> Value {
    let file = site.file("values.json");
    std::fs::write(&file, values.to_string()).unwrap();
    output(site.helm("upgrade").args([Chart::FOLDER, "--install", "--values"]).arg(file));
    site.api_server().get(DAEMON_SET).unwrap()
}

/// Returns the DaemonSet's command, with the lab's files in place of those that it mounts.
fn agent_command(site: &Site, node: &Node, daemon_set: &Value) -> Command {
    let mut agent = container_command(daemon_set, node.with_agent_settings(nearside()));
    agent.env("NEARSIDE_KUBECONFIG", site.api_server().agent_kubeconfig());
    agent.env("NEARSIDE_PEER_KEY_FILE", site.file("keys"));
    agent.env("NEARSIDE_RUNTIME_SOCKET", site.file("no-runtime.sock"));
    agent
}
