//! The kernel modules that the VM loads at boot, because it cannot load any on demand.

use std::fs;

use super::kernel::Image;
use crate::shell::{Run, command};

const FOR_THE_HOSTS_FILES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p"];
const FOR_NEARSIDE: &[&str] = &[
    "sch_ingress",
    "cls_bpf",
    // Conntrack and SCTP request this module by its algorithm's name, so modprobe does not see the
    // dependency.
    "crc32c_generic",
    "nf_conntrack",
    "nf_conntrack_netlink",
    "nf_nat",
    "nf_tables",
    "nft_chain_nat",
    "nft_ct",
    "nft_dup_ipv4",
    "nft_dup_ipv6",
    "nft_fib_inet",
    "nft_masq",
    "nft_nat",
    "nft_reject",
    "nft_reject_inet",
    "nft_socket",
];
const DEVICES_AND_PROTOCOLS: &[&str] = &[
    "veth",
    "bridge",
    "vxlan",
    "ipip",
    "8021q",
    "wireguard",
    "sctp",
    "tun",
    "bonding",
    "ipvlan",
    "macvlan",
];
/// The rules of the scenarios, of firewalld and of kube-proxy need these modules.
const FOR_FIREWALLS: &[&str] =
    &["nft_limit", "nft_log", "nft_numgen", "nft_redir", "nft_reject_ipv4", "nft_reject_ipv6"];
/// These modules provide ESP with AES-GCM and the random generator for its IVs. Crypto modules
/// request each other by algorithm name, so each must be listed.
const FOR_IPSEC: &[&str] = &[
    "aes_generic",
    "ctr",
    "sha512_generic",
    "jitterentropy_rng",
    "drbg",
    "ghash_generic",
    "gcm",
    "seqiv",
    "xfrm_user",
    "esp4",
    "esp6",
];
const FOR_THE_BANDWIDTH_PLUGIN: &[&str] = &["ifb", "sch_tbf", "cls_u32", "act_mirred"];
/// Later kernels have merged these modules into another, so they are loaded only where they exist.
const WHERE_THEY_EXIST: &[&str] = &["nft_counter", "nft_objref"];
/// A bridged pod network needs this module. It changes how every bridge behaves, so other VMs do
/// not load it.
pub const FOR_A_CLUSTER: &[&str] = &["br_netfilter"];

/// Returns the files of the usual modules and of `more`, each after the modules that it depends on.
pub fn files(image: &Image, more: &[&str]) -> anyhow::Result<Vec<String>> {
    let index = image.root.join(format!("lib/modules/{}/modules.dep", image.release));
    let index = fs::read_to_string(index)?;
    let optional = WHERE_THEY_EXIST.iter().filter(|name| index.contains(&format!("/{name}.ko")));
    let needed = [
        FOR_THE_HOSTS_FILES,
        FOR_NEARSIDE,
        DEVICES_AND_PROTOCOLS,
        FOR_FIREWALLS,
        FOR_IPSEC,
        FOR_THE_BANDWIDTH_PLUGIN,
        more,
    ];
    let mut modprobe = command("modprobe");
    modprobe.arg("--dirname").arg(&image.root).args(["--set-version", &image.release]);
    let steps =
        modprobe.args(["--all", "--show-depends"]).args(needed.concat()).args(optional).read()?;
    let mut files = Vec::new();
    for file in steps.lines().filter_map(|line| line.strip_prefix("insmod ")?.split(' ').next()) {
        if !files.iter().any(|earlier| earlier == file) {
            files.push(file.to_string());
        }
    }
    Ok(files)
}
