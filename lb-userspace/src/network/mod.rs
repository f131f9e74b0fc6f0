//! The node's devices and addresses, and what each device is for.

mod netfilter;
mod netlink;

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;
pub use netfilter::has_kube_proxy_rules;
pub use netlink::{has_ingress_qdisc, watch};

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
        let holder = self.controller_of(device).unwrap_or(device);
        !self.faces_pods(device) && !holder.addresses.is_empty()
    }

    pub fn is_bridge_port(&self, device: &Device) -> bool {
        self.controller_of(device).is_some_and(|controller| controller.kind == Kind::Bridge)
    }

    /// The device's own address, else its bridge's, else any of the node's.
    pub fn source_for(&self, device: &Device, ipv4: bool) -> Option<IpAddr> {
        // Loopback comes last, as its addresses are often shared between nodes.
        let others =
            self.devices.iter().filter(|other| other.kind != Kind::Passive).chain(&self.devices);
        let devices = [device].into_iter().chain(self.controller_of(device)).chain(others);
        devices
            .flat_map(|device| &device.addresses)
            .map(IpNet::addr)
            .find(|ip| ip.is_ipv4() == ipv4)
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
