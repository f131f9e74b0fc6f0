//! Describes the node's network devices and addresses, and works out the role of each device.
//!
//! `monitor` keeps a [`Network`] up to date, from what `rtnetlink` reads and from what `pods` finds
//! in each pod's namespace. `firewall` inspects other tools' rules, and `neighbours` the neighbour
//! tables. `netlink` is the socket and the message format underneath, which the nftables and
//! conntrack code use too. `nftables_listener` hears of changes to any table, and `namespaces`
//! works out which path to Services suits each network namespace.

mod firewall;
mod monitor;
pub mod namespaces;
mod neighbours;
pub mod netlink;
mod nftables_listener;
mod pods;
mod rtnetlink;

use std::{collections::BTreeSet, fs, net::IpAddr};

pub use firewall::{forward_policy_warning, has_kube_proxy_rules};
use ipnet::IpNet;
pub use monitor::watch;
pub use neighbours::{keep_solicited_groups, neighbours};
pub use nftables_listener::NftablesListener;
pub use rtnetlink::{devices_with_qdiscs, filters, ingress_qdisc};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Network {
    pub devices: Vec<Device>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub index: u32,
    pub name: String,
    pub kind: Kind,
    pub is_ethernet: bool,
    /// The MAC address is present only while the device is up and has a carrier.
    pub mac: Option<[u8; 6]>,
    /// The index of the bridge or bond that the device is part of.
    pub controller: Option<u32>,
    /// The device's addresses of global scope, with the most permanent ones first.
    pub addresses: Vec<IpNet>,
    /// Whether the device can send a packet given only its link header, as the flow cache requires.
    /// An IPIP tunnel cannot, for example, because it takes its remote address from the packet's
    /// route.
    pub is_self_contained: bool,
    /// The pod at the other end, if the device is a veth or netkit pair that faces one.
    pub pod: Option<Pod>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub addresses: Vec<IpAddr>,
    /// Whether the pod has only one device, so that everything it sends comes through this node.
    pub is_single_homed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bridge,
    /// A veth, netkit or tap device, which are the kinds that lead to pods.
    Pair,
    /// Loopback, or a device such as macvlan whose packets also cross another device unchanged.
    Passive,
    /// A device that only holds addresses, like the one on which kube-proxy in IPVS mode puts all
    /// ClusterIPs.
    Dummy,
    Other,
}

impl Network {
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let devices = self.devices.iter().filter(|device| device.name != "kube-ipvs0");
        devices.flat_map(|device| &device.addresses).map(IpNet::addr).collect()
    }

    /// Whether this is the device on which the TC programs should see its packets, so that each
    /// packet is seen once. A bridge's packets are seen on its ports, and the packets of a bond's
    /// or a team's members are seen on the bond or team.
    pub fn sees_packets_once(&self, device: &Device) -> bool {
        !matches!(device.kind, Kind::Bridge | Kind::Passive | Kind::Dummy)
            && self
                .controller_of(device)
                .is_none_or(|controller| matches!(controller.kind, Kind::Bridge | Kind::Passive))
    }

    /// Whether the device leads to pods. A veth with a subnet of its own is an uplink instead, as
    /// on a node that is itself a container.
    pub fn faces_pods(&self, device: &Device) -> bool {
        match device.kind {
            Kind::Pair => {
                device.addresses.iter().all(|net| net.prefix_len() == net.max_prefix_len())
            }
            Kind::Bridge => {
                let mut ports =
                    self.devices.iter().filter(|port| port.controller == Some(device.index));
                ports.all(|port| port.kind == Kind::Pair)
            }
            _ => false,
        }
    }

    /// Whether outside clients can reach one of the node's addresses through this device.
    pub fn is_uplink(&self, device: &Device) -> bool {
        !self.faces_pods(device) && !self.routed_by(device).addresses.is_empty()
    }

    /// Returns the device that routes refer to for this one, which is its bridge or bond if it has
    /// one, and otherwise the device itself.
    pub fn routed_by<'a>(&'a self, device: &'a Device) -> &'a Device {
        self.controller_of(device).unwrap_or(device)
    }

    pub fn is_bridge_port(&self, device: &Device) -> bool {
        self.controller_of(device).is_some_and(|controller| controller.kind == Kind::Bridge)
    }

    /// Returns the Ethernet uplink on whose subnet `ip` is a valid host address.
    pub fn device_on_the_subnet_of(&self, ip: IpAddr) -> Option<&Device> {
        let has_host = |net: &IpNet| {
            net.contains(&ip) && ip != net.network() && (ip.is_ipv6() || ip != net.broadcast())
        };
        self.devices
            .iter()
            .find(|device| device.addresses.iter().any(has_host) && self.is_on_a_lan(device))
    }

    /// The addresses of the Ethernet uplinks, with their prefix lengths.
    pub fn subnets(&self) -> Vec<IpNet> {
        let with_addresses = self.devices.iter().filter(|device| !device.addresses.is_empty());
        let uplinks = with_addresses.filter(|device| self.is_on_a_lan(device));
        uplinks.flat_map(|device| device.addresses.iter().copied()).collect()
    }

    fn is_on_a_lan(&self, device: &Device) -> bool {
        device.is_ethernet && device.kind != Kind::Dummy && !self.faces_pods(device)
    }

    fn controller_of(&self, device: &Device) -> Option<&Device> {
        self.devices.iter().find(|other| Some(other.index) == device.controller)
    }
}

/// Reads a sysctl, given its path below `/proc/sys/net`.
pub fn sysctl(key: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/net/{key}")).ok()?.trim().into())
}

/// Returns a warning with the fix if the node does not forward packets. IPv6 is checked only if
/// there are IPv6 Services, since most other nodes do not forward it and need not.
pub fn forwarding_warning(serves_ipv6: bool) -> Option<String> {
    let keys =
        ["ipv4/ip_forward"].into_iter().chain(serves_ipv6.then_some("ipv6/conf/all/forwarding"));
    let off = keys.filter(|key| sysctl(key).is_some_and(|value| value == "0"));
    let fixes = Vec::from_iter(off.map(|key| format!("net.{}=1", key.replace('/', "."))));
    (!fixes.is_empty()).then(|| {
        let fixes = fixes.join(" and ");
        format!("outside clients cannot reach pods, or backends on other machines; set the sysctl {fixes}")
    })
}
