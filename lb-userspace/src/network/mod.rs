//! The node's devices and addresses, and what each device is for.

mod firewall;
mod monitor;
pub mod netlink;
mod pods;
mod rtnetlink;

use std::{collections::BTreeSet, fs, net::IpAddr};

pub use firewall::{forward_policy_warning, has_kube_proxy_rules};
use ipnet::IpNet;
pub use monitor::watch;
pub use rtnetlink::{devices_with_qdiscs, has_ingress_qdisc, ingress_filters};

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
    /// Only while it is up and has a link.
    pub mac: Option<[u8; 6]>,
    /// The bridge or bond that it is part of.
    pub controller: Option<u32>,
    /// Those of global scope, the likeliest to last first.
    pub addresses: Vec<IpNet>,
    /// Whether it needs nothing of a packet's route but the link header. An IPIP tunnel, for one,
    /// takes its far end from the route.
    pub is_self_contained: bool,
    /// At the far end of a veth or netkit pair that faces pods.
    pub pod: Option<Pod>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub addresses: Vec<IpAddr>,
    /// It has no other device, so all that it sends comes through this node.
    pub is_single_homed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Bridge,
    /// A veth, netkit or tap device, as pods have.
    Pair,
    /// Loopback, and devices such as macvlan whose packets also cross another device unchanged.
    Passive,
    /// Holds addresses only, as kube-proxy's does for all ClusterIPs in IPVS mode.
    Dummy,
    Other,
}

impl Network {
    pub fn addresses(&self) -> BTreeSet<IpAddr> {
        let devices = self.devices.iter().filter(|device| device.name != "kube-ipvs0");
        devices.flat_map(|device| &device.addresses).map(IpNet::addr).collect()
    }

    /// A bridge's packets are met on its ports, and those of a bond's or team's members on the bond.
    pub fn sees_packets_once(&self, device: &Device) -> bool {
        !matches!(device.kind, Kind::Bridge | Kind::Passive | Kind::Dummy)
            && self
                .controller_of(device)
                .is_none_or(|controller| matches!(controller.kind, Kind::Bridge | Kind::Passive))
    }

    /// A veth with a subnet of its own is an uplink, as in a node that is a container.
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

    /// Whether outside clients may reach one of the node's addresses by it.
    pub fn is_uplink(&self, device: &Device) -> bool {
        !self.faces_pods(device) && !self.routed_by(device).addresses.is_empty()
    }

    /// The device that routes name in its place: its bridge or bond, or else itself.
    pub fn routed_by<'a>(&'a self, device: &'a Device) -> &'a Device {
        self.controller_of(device).unwrap_or(device)
    }

    pub fn is_bridge_port(&self, device: &Device) -> bool {
        self.controller_of(device).is_some_and(|controller| controller.kind == Kind::Bridge)
    }

    /// The Ethernet uplink on whose subnet a host could have `ip`.
    pub fn device_on_the_subnet_of(&self, ip: IpAddr) -> Option<&Device> {
        let has_host = |net: &IpNet| {
            net.contains(&ip) && ip != net.network() && (ip.is_ipv6() || ip != net.broadcast())
        };
        self.devices.iter().find(|device| {
            device.addresses.iter().any(has_host)
                && device.is_ethernet
                && device.kind != Kind::Dummy
                && !self.faces_pods(device)
        })
    }

    fn controller_of(&self, device: &Device) -> Option<&Device> {
        self.devices.iter().find(|other| Some(other.index) == device.controller)
    }
}

/// A key below `/proc/sys/net`.
pub fn sysctl(key: &str) -> Option<String> {
    Some(fs::read_to_string(format!("/proc/sys/net/{key}")).ok()?.trim().into())
}

/// What to do if the node does not forward packets. Most nodes without IPv6 Services do not forward
/// IPv6, and need not.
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
