//! The files that configure containerd and its pod network.

use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    path::{Path, PathBuf},
};

use serde_json::json;

use super::image;
use crate::{Node, sandbox::path};

pub fn write(node: &Node, socket: &Path) -> PathBuf {
    let (networks, file) = (path("net.d"), path("containerd.toml"));
    fs::create_dir_all(&networks).unwrap();
    fs::write(networks.join("lab.conflist"), network(node)).unwrap();
    let config = format!(
        r#"version = 2
        root = "/var/lib/containerd"
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        grpc.address = {socket:?}
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = {:?}
        disable_apparmor = true
        cni = {{ bin_dir = "/usr/lib/cni", conf_dir = {networks:?} }}"#,
        image::NAME
    );
    fs::write(&file, config).unwrap();
    file
}

/// Three addresses in each family, handed out in turn. A reboot forgets who had which.
fn network(node: &Node) -> String {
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
    let plugins = [json!({ "type": "ptp", "ipam": ipam })];
    json!({ "cniVersion": "1.0.0", "name": "lab", "plugins": plugins }).to_string()
}
