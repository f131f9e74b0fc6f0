//! The addresses that a pool has, from its Nodes' annotations or from `--pool-address-hosts`.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;

use super::PoolPolicy;
use crate::cluster::{Node, State};

/// The most addresses of one family that a pool can have.
pub const MAX_POOL_ADDRESSES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct PoolAddresses {
    /// The IPv6 addresses and then the IPv4 ones, each in the order in which they are handed out.
    lists: [Vec<IpAddr>; 2],
    /// The listed addresses that no Node of the pool has. The others stay in the lists, so that a
    /// position means the same in every pool.
    usable: BTreeSet<IpAddr>,
    /// Whether the addresses come from host numbers in [`assumed_subnets`].
    pub is_assumed: bool,
}

impl PoolAddresses {
    /// The addresses as the node `own` sees them. `members` are the nodes of its pool, and
    /// `subnets` are its addresses with their prefix lengths, if those are known.
    pub fn of<'a>(
        policy: &PoolPolicy,
        state: &State,
        own: Option<&Node>,
        members: impl Iterator<Item = &'a Node>,
        subnets: Option<&[IpNet]>,
    ) -> Self {
        let assumed = own.map(assumed_subnets).unwrap_or_default();
        let (is_assumed, subnets) = (subnets.is_none(), subnets.unwrap_or(&assumed));
        let is_nearby = |ip: &IpAddr| subnets.iter().any(|subnet| subnet.contains(ip));
        // Nodes without a pool may be at different sites, each with addresses of its own.
        let has_pool = own.is_some_and(|own| policy.topology.pool_of(own).is_some());
        let mut declared = Vec::from_iter(members.filter_map(|node| {
            let ips = node.pool_addresses.as_deref()?;
            let counts = has_pool
                || own.is_some_and(|own| own.name == node.name)
                || node.addresses.iter().chain(ips).any(is_nearby);
            counts.then_some((&node.name, ips))
        }));
        declared.sort();
        let is_free = |ip| !policy.is_a_members(state, own, ip);
        if declared.is_empty() {
            let subnets = [true, false].map(|is_ipv4| main_subnet(own, subnets, is_ipv4));
            let ips = subnets.into_iter().flatten().flat_map(|subnet| {
                policy.hosts.iter().filter_map(move |&number| host_in(subnet, number))
            });
            let numbered = Self::listing(ips, is_free);
            return Self { is_assumed: is_assumed && !numbered.usable.is_empty(), ..numbered };
        }
        Self::listing(declared.into_iter().flat_map(|(_, ips)| ips).copied(), is_free)
    }

    fn listing(ips: impl Iterator<Item = IpAddr>, is_free: impl Fn(IpAddr) -> bool) -> Self {
        let mut addresses = Self::default();
        for ip in ips {
            let list = &mut addresses.lists[usize::from(ip.is_ipv4())];
            if list.len() < MAX_POOL_ADDRESSES && addresses.usable.insert(ip) {
                list.push(ip);
            }
        }
        addresses.usable.retain(|&ip| is_free(ip));
        addresses
    }

    /// The addresses of one family in their order, including those that cannot be used.
    pub fn list(&self, is_ipv4: bool) -> &[IpAddr] {
        &self.lists[usize::from(is_ipv4)]
    }

    pub fn usable(&self) -> &BTreeSet<IpAddr> {
        &self.usable
    }

    pub fn position_of(&self, ip: IpAddr) -> Option<usize> {
        self.list(ip.is_ipv4()).iter().position(|&listed| listed == ip)
    }
}

/// A Node object has no prefix lengths, so away from the node itself the usual ones are assumed.
pub fn assumed_subnets(node: &Node) -> Vec<IpNet> {
    let subnet = |&ip: &IpAddr| IpNet::new(ip, if ip.is_ipv4() { 24 } else { 64 }).ok();
    node.addresses.iter().filter_map(subnet).collect()
}

/// The subnet of the Node's first address of this family that is on a LAN. For a Node without one,
/// it is the lowest subnet, which its neighbours choose too, whatever the order of their devices.
fn main_subnet(own: Option<&Node>, subnets: &[IpNet], is_ipv4: bool) -> Option<IpNet> {
    let in_family = || {
        let has_hosts = |subnet: &IpNet| subnet.prefix_len() < subnet.max_prefix_len();
        subnets.iter().copied().filter(has_hosts).filter(|net| net.addr().is_ipv4() == is_ipv4)
    };
    let mut listed = own.into_iter().flat_map(|own| &own.addresses);
    listed.find_map(|ip| in_family().find(|subnet| subnet.contains(ip))).or(in_family().min())
}

/// `None` if the subnet is too small to have a host with that number.
fn host_in(subnet: IpNet, number: u32) -> Option<IpAddr> {
    let ip: IpAddr = match subnet.network() {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits().checked_add(number)?).into(),
        IpAddr::V6(first) => {
            Ipv6Addr::from_bits(first.to_bits().checked_add(number.into())?).into()
        }
    };
    (subnet.contains(&ip) && (ip.is_ipv6() || ip != subnet.broadcast())).then_some(ip)
}
