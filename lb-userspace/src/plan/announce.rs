//! The outside addresses that this node could answer for.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use lb_common::Address;

use super::{Planner, select, tiers::View};
use crate::cluster::{Claim, FrontendKind, State};

impl Planner {
    /// Each external IP and LoadBalancer address in `ranges` at which this node can serve outside
    /// clients, with a measure of how much there it cannot.
    pub fn announceable(&self, state: &State, ranges: &[IpNet]) -> BTreeMap<IpAddr, u16> {
        let mut addresses = BTreeMap::<IpAddr, (u16, bool)>::new();
        let frontends = ranges.iter().flat_map(|&range| state.claimed_within(range));
        for claim in frontends.filter_map(|frontend| self.owner(state, frontend)) {
            if matches!(claim.kind, FrontendKind::LoadBalancer | FrontendKind::ExternalIp) {
                let (lack, is_served) = self.shortfall(state, &claim);
                let (sum, is_any_served) = addresses.entry(claim.frontend.ip_addr()).or_default();
                (*sum, *is_any_served) = (sum.saturating_add(lack), *is_any_served || is_served);
            }
        }
        // k3s gives its LoadBalancers the nodes' own addresses.
        for ip in state.nodes().flat_map(|node| &node.addresses).chain(state.addresses()) {
            addresses.remove(ip);
        }
        addresses
            .into_iter()
            .filter_map(|(ip, (sum, is_served))| is_served.then_some((ip, sum)))
            .collect()
    }

    /// Under a Local policy, endpoints that are all out still count for more than none.
    fn shortfall(
        &self,
        state: &State,
        &Claim { service, port, frontend, .. }: &Claim,
    ) -> (u16, bool) {
        if service.external.as_ref().is_none_or(|external| !external.local) {
            return (0, true);
        }
        let outside = Address { scope: Address::OUTSIDE, ..frontend };
        let candidates =
            select::candidates(state, &View::new(state, &self.topology), service, port, &outside);
        let ready = candidates.iter().filter(|c| c.is_ready && state.is_here(c.endpoint));
        ready.map(|c| (u16::from(c.is_ejected), true)).min().unwrap_or((2, false))
    }
}
