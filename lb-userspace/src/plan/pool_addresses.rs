//! Which outside addresses are this pool's, and which are another's.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use super::Planner;
use crate::cluster::{PoolPolicy, Problem, Service, Severity, State, is_announced_elsewhere};

impl Planner {
    pub fn pool_policy(&self) -> PoolPolicy {
        PoolPolicy {
            topology: self.topology.clone(),
            proxy_name: self.proxy_name.clone(),
            is_default: self.is_default_load_balancer,
            hosts: self.pool_address_hosts.clone(),
            announce_ranges: self.announce_ranges.clone(),
            external_ip_ranges: self.external_ip_ranges.clone(),
        }
    }

    /// The ranges in which this pool announces addresses: `--announce-ranges` and the pool's own
    /// addresses. They are in order, and none overlaps another.
    pub fn announced_ranges(&self, state: &State) -> Vec<IpNet> {
        let own = state.pool_addresses().usable().iter().map(|&ip| IpNet::from(ip));
        IpNet::aggregate(&own.chain(self.announce_ranges.iter().copied()).collect())
    }

    /// Warns that a plan which is made away from the node may have the wrong addresses.
    pub fn assumed_subnet_warning(&self, state: &State) -> Option<Problem> {
        state.pool_addresses().is_assumed.then(|| Problem {
            severity: Severity::Warning,
            file: None,
            object: Some(format!("Node {}", self.topology.node)),
            field: None,
            message: "--pool-address-hosts is applied to an assumed /24 or /64; run this on the node for its real subnet".into(),
        })
    }

    /// Whether another pool announces the address. This node has no frontend there, so its clients'
    /// traffic travels to that pool.
    pub(super) fn is_another_pools(&self, state: &State, ip: IpAddr) -> bool {
        is_announced_elsewhere(ip, &self.announce_ranges, state.subnets())
            && !state.pool_addresses().usable().contains(&ip)
    }

    /// Says which of the addresses that a Service lists are left to other pools, if any are.
    pub(super) fn other_pools_note(&self, state: &State, service: &Service) -> Option<String> {
        let claims = service.claims().filter(|claim| claim.kind.is_at_an_outside_address());
        let ips = claims.map(|claim| claim.frontend.ip_addr());
        let ips = BTreeSet::from_iter(ips.filter(|&ip| self.is_another_pools(state, ip)));
        let which = match (ips.first()?, ips.len() - 1) {
            (first, 0) => format!("{first} is"),
            (first, more) => format!("{first} and {more} more are"),
        };
        Some(format!(
            "{which} in --announce-ranges but on none of this node's subnets, and so left to other pools"
        ))
    }
}
