//! The files that configure containerd and its pod network.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::image;
use crate::{Node, sandbox::path};

pub fn write(plugin: &Value, socket: &Path) -> PathBuf {
    let (networks, file) = (path("net.d"), path("containerd.toml"));
    fs::create_dir_all(&networks).unwrap();
    let network = json!({ "cniVersion": "1.0.0", "name": "lab", "plugins": [plugin] });
    fs::write(networks.join("lab.conflist"), network.to_string()).unwrap();
    let config = format!(
        r#"version = 2
        root = "/var/lib/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = {socket:?}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = {:?}
        disable_apparmor = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {networks:?} }}"#,
        image::BUSYBOX
    );
    fs::write(&file, config).unwrap();
    file
}

/// Returns a CNI config with only three addresses per family, handed out in turn. A reboot forgets
/// the assignments.
pub fn three_addresses(node: &Node) -> Value {
    let (gateway4, gateway6) = node.pod_gateways();
    let ipv4 = |host: u8| Ipv4Addr::from_bits(gateway4.to_bits() - 1 + u32::from(host));
    let ipv6 = |host: u8| Ipv6Addr::from_bits(gateway6.to_bits() - 1 + u128::from(host));
    let ipam = json!({
        "type": "host-local",
        "dataDir": path("ipam"),
        "ranges": [
            [{ "subnet": format!("{}/24", ipv4(0)), "rangeStart": ipv4(100), "rangeEnd": ipv4(102) }],
            [{ "subnet": format!("{}/64", ipv6(0)), "rangeStart": ipv6(100), "rangeEnd": ipv6(102) }],
        ],
        "routes": [{ "dst": "0.0.0.0/0" }, { "dst": "::/0" }],
    });
    json!({ "type": "ptp", "ipam": ipam })
}

/// Returns a CNI config for IPv4 on a bridge, as flannel has on each node.
pub fn bridge(node: &Node) -> Value {
    let subnet = format!("{}/24", Ipv4Addr::from_bits(node.pod_gateways().0.to_bits() - 1));
    let ipam = json!({ "type": "host-local", "dataDir": path("ipam"), "subnet": subnet });
    json!({ "type": "bridge", "isDefaultGateway": true, "hairpinMode": true, "ipam": ipam })
}
