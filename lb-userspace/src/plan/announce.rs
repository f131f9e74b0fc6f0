//! Finds the outside addresses for which this node could answer ARP and neighbour solicitations.

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use super::Planner;
use crate::cluster::{Problem, State};

/// Each address takes room in the record that peers get, and an IPv6 one also needs a socket.
const MAX_ADDRESSES: usize = 256;
const MAX_PER_SERVICE: usize = 16;

impl Planner {
    /// Each external IP and LoadBalancer address in `ranges` at which this node can serve outside
    /// clients. If there are too many, the oldest Services get theirs.
    pub fn announceable(
        &self,
        state: &State,
        ranges: &[IpNet],
        is_on_a_subnet: impl Fn(IpAddr) -> bool,
    ) -> (BTreeSet<IpAddr>, Vec<Problem>) {
        let frontends = ranges.iter().flat_map(|&range| state.claimed_within(range));
        let frontends = frontends
            .filter(|f| is_on_a_subnet(f.ip_addr()) && !state.addresses().contains(&f.ip_addr()));
        let mut claims: Vec<_> =
            frontends.filter_map(|frontend| self.owner(state, frontend)).collect();
        // k3s gives its LoadBalancers the nodes' own addresses.
        claims.retain(|claim| claim.kind.is_at_an_outside_address() && !state.is_at_a_node(claim));
        claims.sort_by_key(|claim| claim.service.age_order());

        let (mut addresses, mut problems) = (BTreeSet::new(), Vec::new());
        for claims in claims.chunk_by(|a, b| a.service.name == b.service.name) {
            let room = MAX_ADDRESSES.min(addresses.len() + MAX_PER_SERVICE);
            let mut left_out = None;
            for claim in claims {
                let ip = claim.frontend.ip_addr();
                if addresses.len() < room {
                    addresses.insert(ip);
                } else if !addresses.contains(&ip) {
                    left_out.get_or_insert(ip);
                }
            }
            problems.extend(left_out.map(|ip| {
                let limits =
                    format!("a Service gets {MAX_PER_SERVICE}, and a pool {MAX_ADDRESSES}");
                Problem::of_service(claims[0].service, format!("{ip} is not announced: {limits}"))
            }));
        }
        (addresses, problems)
    }
}
