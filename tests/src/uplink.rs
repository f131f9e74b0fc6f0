//! Meters and cuts the link between the site's nodes and the API server.

use serde_json::Value;

use crate::{Host, Site, output};

pub struct Uplink<'a> {
    switch: &'a Host,
}

impl<'a> Uplink<'a> {
    /// Starts counting the IP bytes between the API server and each of `nodes`.
    pub fn meter(site: &'a Site, nodes: &[&Host]) -> Self {
        let uplink = Self { switch: &site.switch };
        uplink.nft(
            "add table ip uplink
            add set ip uplink cut { type ipv4_addr; }
            add chain ip uplink down { type filter hook output priority 0; }
            add chain ip uplink up { type filter hook input priority 0; }
            add rule ip uplink down tcp sport 6443 ip daddr @cut drop
            add rule ip uplink up tcp dport 6443 ip saddr @cut drop",
        );
        for Host { name, ipv4, .. } in nodes {
            uplink.nft(&format!(
                "add counter ip uplink {name}-down
                add counter ip uplink {name}-up
                add rule ip uplink down tcp sport 6443 ip daddr {ipv4} counter name {name}-down
                add rule ip uplink up tcp dport 6443 ip saddr {ipv4} counter name {name}-up"
            ));
        }
        uplink
    }

    /// Drops every packet between `node` and the API server, with no reset and no ICMP error.
    pub fn cut(&self, node: &Host) {
        self.nft(&format!("add element ip uplink cut {{ {} }}", node.ipv4));
    }

    pub fn restore(&self) {
        self.nft("flush set ip uplink cut");
    }

    /// Returns the bytes from the API server and to it since the last call.
    pub fn take_bytes(&self, node: &Host) -> [u64; 2] {
        ["down", "up"].map(|way| {
            let printed = self.nft(&format!("reset counter ip uplink {}-{way}", node.name));
            let printed: Value = serde_json::from_str(&printed).unwrap();
            let mut entries = printed["nftables"].as_array().unwrap().iter();
            entries.find_map(|entry| entry["counter"]["bytes"].as_u64()).unwrap()
        })
    }

    fn nft(&self, commands: &str) -> String {
        output(self.switch.command("nft").args(["-j", commands]))
    }
}
