//! Counts packets as they enter the switch, after all of the sending node's NAT and encryption.

use crate::{Host, Node, Site, output};

pub struct Wiretap<'a> {
    switch: &'a Host,
    name: &'a str,
}

impl<'a> Wiretap<'a> {
    /// Counts the packets from `senders` that satisfy any of `matches`, which are nftables
    /// expressions.
    pub fn on(site: &'a Site, senders: &[&Node], name: &'a str, matches: &[&str]) -> Self {
        let mut script = format!("add table netdev {name}\nadd counter netdev {name} seen\n");
        for port in senders.iter().map(|node| format!("node{}", node.ipv4.octets()[3] - 10)) {
            let hook = format!("type filter hook ingress device {port} priority 0;");
            script += &format!("add chain netdev {name} {port} {{ {hook} }}\n");
            for condition in matches {
                script += &format!("add rule netdev {name} {port} {condition} counter name seen\n");
            }
        }
        output(site.switch.command("nft").arg(script));
        Self { switch: &site.switch, name }
    }

    pub fn packets(&self) -> u64 {
        self.switch.nft_counter(&format!("netdev {} seen", self.name))
    }
}
