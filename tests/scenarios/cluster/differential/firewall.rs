//! The firewall rules that the comparison installs on both nodes.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use nearside_lab::{Host, output};

use super::{Case, Client, Side, Target};
use crate::TARGET_PORT;

/// A rule that drops some or all of one case's packets.
#[derive(Clone, Copy, Debug)]
pub enum Rule {
    PreroutingByPort(Target),
    PreroutingByClient(Client),
    ForwardByOriginalPort(Target),
    ForwardByBackend(Backend),
    /// Drops the packets for backends that run on the node itself.
    Input,
}

#[derive(Clone, Copy, Debug)]
pub enum Backend {
    Local,
    Far,
}

#[derive(Clone, Copy, Debug)]
pub enum ForwardPolicy {
    Accept,
    /// Accepts DNATed connections and little else, as firewalld does.
    DropUnlessDnat,
}

impl Rule {
    pub fn generate(case: &Case, random: &mut Rng) -> Option<Self> {
        let probes = Vec::from_iter(case.packet_path_probes());
        let (client, target) = random.choice(probes).unwrap();
        match random.u8(..12) {
            0 => Some(Self::PreroutingByPort(target)),
            1 => Some(Self::PreroutingByClient(client)),
            // The remaining rules depend on the backend. With affinity each side picks one backend
            // at random, so the sides would differ by chance.
            _ if case.has_affinity => None,
            2 => Some(Self::ForwardByOriginalPort(target)),
            3 => Some(Self::ForwardByBackend(Backend::Local)),
            4 => Some(Self::ForwardByBackend(Backend::Far)),
            5 => Some(Self::Input),
            _ => None,
        }
    }

    /// Returns the `nft` command for this rule. It matches on the case's ports, because all cases
    /// of a round are probed at once.
    fn command(self, case: &Case, side: &Side, far: &Host) -> String {
        let protocol = if case.is_udp { "udp" } else { "tcp" };
        let ports = [Target::ClusterIp, Target::NodePort].map(|target| case.port(target));
        let ports = format!("{{ {}, {} }}", ports[0], ports[1]);
        let original_port = format!("meta l4proto {protocol} ct original proto-dst");
        let rule = match self {
            Self::PreroutingByPort(target) => {
                format!("prerouting {protocol} dport {}", case.port(target))
            }
            Self::PreroutingByClient(client) => {
                let source = matching("saddr", case.ip_of(side.client(client)));
                format!("prerouting {source} {protocol} dport {ports}")
            }
            Self::ForwardByOriginalPort(target) => {
                format!("forward {original_port} {}", case.port(target))
            }
            Self::ForwardByBackend(backend) => {
                let host = if matches!(backend, Backend::Local) { &side.backend } else { far };
                format!("forward {} {original_port} {ports}", matching("daddr", case.ip_of(host)))
            }
            Self::Input => format!("input {original_port} {ports}"),
        };
        format!("insert rule inet firewall {rule} drop")
    }
}

impl Side {
    /// Replaces the node's firewall with the base chains, which hold no case's rule.
    pub fn reset_firewall(&self, policy: ForwardPolicy, sides: &[Side; 2]) {
        let policy = if matches!(policy, ForwardPolicy::Accept) { "accept" } else { "drop" };
        // Pods on the socket path and both nodes connect straight to a backend's address.
        let insiders = sides.iter().flat_map(|side| [side.pod.addresses(), side.node.addresses()]);
        let direct = String::from_iter(insiders.flatten().map(|ip| {
            let source = matching("saddr", ip);
            ["tcp", "udp"]
                .map(|l4| {
                    format!(
                        "{source} meta l4proto {l4} ct original proto-dst {TARGET_PORT} accept\n"
                    )
                })
                .concat()
        }));
        // These chains have firewalld's priority, so they run after kube-proxy's reject rules.
        self.run_nft(&format!(
            "table inet firewall
            delete table inet firewall
            table inet firewall {{
                chain prerouting {{ type filter hook prerouting priority raw; }}
                chain input {{ type filter hook input priority filter + 10; }}
                chain forward {{
                    type filter hook forward priority filter + 10; policy {policy};
                    ct state established,related accept
                    ct status dnat accept
                    {direct}
                }}
            }}"
        ));
    }

    pub fn add_rules(&self, cases: &[Case], far: &Host) {
        let commands = cases.iter().filter_map(|case| Some(case.rule?.command(case, self, far)));
        self.run_nft(&Vec::from_iter(commands).join("\n"));
    }

    /// Drops what one running flow sends from now on.
    pub fn block(&self, client: SocketAddr, frontend: SocketAddr) {
        self.run_nft(&format!(
            "add rule inet firewall prerouting {} th sport {} th dport {} drop",
            matching("saddr", client.ip()),
            client.port(),
            frontend.port()
        ));
    }

    fn run_nft(&self, commands: &str) {
        output(self.node.command("nft").arg(commands));
    }
}

fn matching(field: &str, ip: IpAddr) -> String {
    format!("{} {field} {ip}", if ip.is_ipv4() { "ip" } else { "ip6" })
}
