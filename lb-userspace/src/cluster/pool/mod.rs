//! Shares out a pool's addresses among the Services of the class `nearside/pool`.
//!
//! `addresses` works out which addresses a pool has, and `allocator` gives each Service one of each
//! family. A Service keeps its address when others come and go, so the result depends on the past.
//! Two things record earlier results: the Service's status, which the controller writes, and the
//! pool's `assignments`, which each agent keeps on disk and sends to its peers. The agents and the
//! controller run the same allocator, and `vetoes` keeps the agents from granting what the
//! controller would refuse.

mod addresses;
mod allocator;
mod assignments;
mod refusal;
#[cfg(test)]
pub mod tests;
mod vetoes;

use std::net::IpAddr;

pub use addresses::{MAX_POOL_ADDRESSES, PoolAddresses, assumed_subnets};
pub use allocator::{Allocator, Applicant, Outcome};
pub use assignments::{Assignment, Assignments};
use ipnet::IpNet;
pub use refusal::Refusal;
pub(super) use vetoes::take_vetoed;

use super::{Node, Service, State, Topology};

/// The flags that decide which Services get which of a pool's addresses.
#[derive(Clone)]
pub struct PoolPolicy {
    pub topology: Topology,
    pub proxy_name: Option<Box<str>>,
    /// The flag `--default-load-balancer`.
    pub is_default: bool,
    /// The flag `--pool-address-hosts`.
    pub hosts: Vec<u32>,
    pub announce_ranges: Vec<IpNet>,
    pub external_ip_ranges: Vec<IpNet>,
}

impl PoolPolicy {
    /// Whether the Service is one that gets an address from its pool.
    pub fn covers(&self, service: &Service) -> bool {
        service.pool_request.as_ref().is_some_and(|request| request.has_class || self.is_default)
            && service.proxy_name == self.proxy_name
    }

    /// Whether a Node in the pool of `own` has the address. Sites often use the same private
    /// subnet, so the address of another pool's Node says nothing about this pool's LAN.
    fn is_a_members(&self, state: &State, own: Option<&Node>, ip: IpAddr) -> bool {
        let pool_of = |node| self.topology.pool_of(node);
        state.nodes_at(ip).any(|node| own.is_none_or(|own| pool_of(own) == pool_of(node)))
    }

    pub fn is_in_a_range(&self, ip: IpAddr) -> bool {
        self.announce_ranges.iter().chain(&self.external_ip_ranges).any(|range| range.contains(&ip))
    }
}

/// Whether an address is announced, but on a subnet that this node is not on, and so by another
/// pool.
pub fn is_announced_elsewhere(ip: IpAddr, ranges: &[IpNet], subnets: Option<&[IpNet]>) -> bool {
    let is_in = |nets: &[IpNet]| nets.iter().any(|net| net.contains(&ip));
    is_in(ranges) && subnets.is_some_and(|subnets| !is_in(subnets))
}
