//! The kernel modules that a VM loads as it boots. It cannot load any on demand.

use std::fs;

use super::kernel::Image;
use crate::shell::{Run, command};

const FOR_THE_HOSTS_FILES: &[&str] = &["virtio_pci", "9pnet_virtio", "9p"];
const FOR_NEARSIDE: &[&str] = &[
    "sch_ingress",
    "cls_bpf",
    // Conntrack and SCTP ask for this by its algorithm's name, which is no dependency to modprobe.
    "crc32c_generic",
    "nf_conntrack",
    "nf_conntrack_netlink",
    "nf_nat",
    "nf_tables",
    "nft_chain_nat",
    "nft_ct",
    "nft_fib_inet",
    "nft_masq",
    "nft_nat",
    "nft_reject",
    "nft_reject_inet",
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
/// For the rules of the scenarios, of firewalld and of kube-proxy.
const FOR_FIREWALLS: &[&str] =
    &["nft_limit", "nft_log", "nft_numgen", "nft_redir", "nft_reject_ipv4", "nft_reject_ipv6"];
/// ESP with AES-GCM, whose IVs are salted by the kernel's random generator. As above, the parts of
/// a cipher ask for each other by name.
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
/// Later kernels have made these a part of another module.
const WHERE_THEY_EXIST: &[&str] = &["nft_counter", "nft_objref"];
/// For a bridged pod network. It changes what every bridge does, so the other VMs go without.
pub const FOR_A_CLUSTER: &[&str] = &["br_netfilter"];

/// The files of the usual modules and of `more`, each after those that it depends on.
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
