//! Finds the outside addresses for which this node could answer ARP and neighbour solicitations.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

use super::{Planner, endpoints, tiers::TierMatcher};
use crate::cluster::{Claim, FrontendKind, Problem, State};

/// Each address takes room in the record that peers get, and an IPv6 one also needs a socket.
const MAX_ADDRESSES: usize = 256;
const MAX_PER_SERVICE: usize = 16;

impl Planner {
    /// Each external IP and LoadBalancer address in `ranges` at which this node can serve outside
    /// clients. Each comes with its shortfall, which grows with the ports that the node serves badly
    /// or not at all. If there are too many addresses, the oldest Services get theirs.
    pub fn announceable(
        &self,
        state: &State,
        ranges: &[IpNet],
        is_on_a_subnet: impl Fn(IpAddr) -> bool,
    ) -> (BTreeMap<IpAddr, u16>, Vec<Problem>) {
        // k3s gives its LoadBalancers the nodes' own addresses.
        let is_a_nodes =
            |ip| state.addresses().contains(&ip) || state.nodes_at(ip).next().is_some();
        let frontends = ranges.iter().flat_map(|&range| state.claimed_within(range));
        let frontends =
            frontends.filter(|f| is_on_a_subnet(f.ip_addr()) && !is_a_nodes(f.ip_addr()));
        let mut claims: Vec<_> =
            frontends.filter_map(|frontend| self.owner(state, frontend)).collect();
        claims.retain(|claim| {
            matches!(claim.kind, FrontendKind::LoadBalancer | FrontendKind::ExternalIp)
        });
        claims.sort_by_key(|claim| claim.service.age_order());

        let (mut addresses, mut problems) = (BTreeMap::<IpAddr, (u16, bool)>::new(), Vec::new());
        for claims in claims.chunk_by(|a, b| a.service.name == b.service.name) {
            let room = MAX_ADDRESSES.min(addresses.len() + MAX_PER_SERVICE);
            let mut left_out = None;
            for claim in claims {
                let ip = claim.frontend.ip_addr();
                if addresses.len() >= room && !addresses.contains_key(&ip) {
                    left_out.get_or_insert(ip);
                    continue;
                }
                let (shortfall, is_served) = self.shortfall(state, claim);
                let (sum, is_any_served) = addresses.entry(ip).or_default();
                (*sum, *is_any_served) =
                    (sum.saturating_add(shortfall), *is_any_served || is_served);
            }
            problems.extend(left_out.map(|ip| {
                let limits =
                    format!("a Service gets {MAX_PER_SERVICE}, and a pool {MAX_ADDRESSES}");
                Problem::of_service(claims[0].service, format!("{ip} is not announced: {limits}"))
            }));
        }
        let served = addresses
            .into_iter()
            .filter_map(|(ip, (sum, is_served))| is_served.then_some((ip, sum)));
        (served.collect(), problems)
    }

    /// The shortfall of one port, and whether the port is served. Under a Local policy it is 1 if
    /// all ready endpoints on this node are ejected, and 2 if there are none.
    fn shortfall(
        &self,
        state: &State,
        &Claim { service, port, frontend, .. }: &Claim,
    ) -> (u16, bool) {
        if service.external.as_ref().is_none_or(|external| !external.local) {
            return (0, true);
        }
        let matcher = TierMatcher::new(state, &self.topology);
        let candidates = endpoints::candidates(
            state,
            &matcher,
            service,
            port,
            &frontend,
            &mut Default::default(),
        );
        let ready = candidates.iter().filter(|c| c.is_ready() && state.is_here(c.endpoint));
        ready.map(|c| (u16::from(c.is_ejected()), true)).min().unwrap_or((2, false))
    }
}
