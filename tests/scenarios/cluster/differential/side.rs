//! One balancer's node, with its clients and backends.

use std::time::Duration;

use fastrand::Rng;
use nearside_lab::{Host, LinkFaults, Node, Site, SlowLink};

pub struct Side {
    pub backend: Host,
    pub pod: Host,
    unhooked: Host,
    outside: Node,
    /// The slow link between the node and the distant client.
    pub link: SlowLink,
    distant: Node,
    pub node: Node,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Client {
    Pod,
    /// A pod that bypasses the socket hooks, as a pod in a VM does. To kube-proxy it is an ordinary
    /// pod.
    UnhookedPod,
    Host,
    Outside,
    /// An outside client behind a link that delays and loses packets and duplicates SYNs.
    Distant,
}

impl Client {
    /// The socket hooks serve the other clients, so a firewall never sees the Service's address in
    /// their packets.
    pub fn uses_the_packet_path(self) -> bool {
        !matches!(self, Self::Pod | Self::Host)
    }
}

/// The longest delay of the distant client's link, each way.
pub const MAX_DELAY: Duration = Duration::from_millis(40);

impl Side {
    pub fn new(site: &Site, node: Node) -> Self {
        let name = |role| format!("{}-{role}", node.name);
        let [backend, pod] = ["backend", "pod"].map(|role| node.pod(&name(role)));
        let [outside, distant] = ["outside", "distant"].map(|role| site.bare_node(&name(role)));
        let link = SlowLink::between(&node, &distant, node.ipv4.octets()[3]);
        for (family, external) in ["192.0.2.0/24", "2001:db8::/64"].into_iter().enumerate() {
            let (node_ip, client_ip) = (node.addresses()[family], distant.addresses()[family]);
            outside.ip(&format!("route add {external} via {node_ip}"));
            distant.ip(&format!(
                "route add {external} dev {device} src {client_ip}
                route add {node_ip} dev {device} src {client_ip}",
                device = link.device
            ));
            node.ip(&format!("route add {client_ip} dev {} src {node_ip}", link.device));
        }
        // Short timeouts keep a client that reuses a port from hitting an earlier round's conntrack
        // entry. They apply to this network namespace only.
        node.sysctl("netfilter/nf_conntrack_tcp_timeout_syn_sent", "5");
        node.sysctl("netfilter/nf_conntrack_udp_timeout", "5");
        Self { backend, unhooked: site.unhooked(&pod), pod, outside, link, distant, node }
    }

    pub fn client(&self, client: Client) -> &Host {
        match client {
            Client::Pod => &self.pod,
            Client::UnhookedPod => &self.unhooked,
            Client::Host => &self.node,
            Client::Outside => &self.outside,
            Client::Distant => &self.distant,
        }
    }
}

/// Gives both links the same new delay and faults, and returns them for a failure's message.
pub fn change_links(sides: &[Side; 2], random: &mut Rng) -> String {
    let delay = MAX_DELAY * random.u32(1..=8) / 8;
    let faults = LinkFaults {
        seed: random.u64(..),
        loss: f64::from(random.u8(1..=5)) / 100.0,
        repeated_syns: f64::from(random.u8(1..=4)) / 4.0,
        // The handshake completes at the node after two delays, so duplicate SYNs arrive both
        // before and after it.
        repeat_after: delay * random.u32(1..=6) / 2,
    };
    for side in sides {
        side.link.set_delay(delay);
        side.link.set_faults(faults);
    }
    format!("a delay of {delay:?} and {faults:?}")
}
