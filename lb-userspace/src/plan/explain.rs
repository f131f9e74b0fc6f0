//! Why each endpoint is, or is not, among a frontend's backends.

use std::collections::HashMap;

use lb_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{Entry, Planner, Target, probes, select, tiers::Vantage};
use crate::cluster::{Endpoint, Slice, State, Tier, Word};

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    Chosen,
    /// Its slice lacks the Service's port.
    NoPort,
    /// Another pod may have its address by now.
    Unconfirmed,
    NotReady,
    Terminating,
    Ejected,
    /// The pool has lost its node.
    NodeDead,
    NotHinted,
    OutsideTiers,
    FartherTier,
}

pub struct Fate<'a> {
    pub slice: &'a Slice,
    pub endpoint: &'a Endpoint,
    /// With port 0 if its slice has none.
    pub address: Address,
    /// The first of the rule's tiers that it is in.
    pub tier: Option<&'a Tier>,
    pub reason: Reason,
    pub probe: Option<Target>,
}

impl Planner {
    /// For each of the Service's endpoints in the frontend's family, sorted by address.
    pub fn fates<'a>(&'a self, state: &'a State, entry: &Entry<'a>) -> Vec<Fate<'a>> {
        let Entry { service, port, frontend, selection, .. } = entry;
        let vantage = Vantage::new(state, &self.topology);
        let candidates = select::candidates(state, &vantage, service, port, frontend);
        let candidates: HashMap<_, _> =
            candidates.iter().map(|c| (std::ptr::from_ref(c.endpoint), c)).collect();
        let mut fates = Vec::new();
        for (slice, endpoints) in select::members(state, service, frontend) {
            let target = slice.ports.iter().find(|target| target.joins(port));
            for endpoint in endpoints {
                let candidate = candidates.get(&std::ptr::from_ref(endpoint));
                let tier = selection.tiers.iter().find(|tier| vantage.contains(tier, endpoint));
                let is_chosen = |address| {
                    selection.backends.binary_search_by_key(address, |b| b.address).is_ok()
                };
                let is_dead = state.peers_word(endpoint) == Some(&Word::Dead);
                let reason = match candidate {
                    None if target.is_none() => Reason::NoPort,
                    None if is_dead => Reason::NodeDead,
                    None => Reason::Unconfirmed,
                    Some(c) if is_chosen(&c.address) => Reason::Chosen,
                    Some(c) if !c.is_ready && !endpoint.draining => Reason::NotReady,
                    Some(_) if tier.is_none() && !selection.tiers.is_empty() => {
                        Reason::OutsideTiers
                    }
                    Some(c) if c.is_ejected && is_dead => Reason::NodeDead,
                    Some(c) if c.is_ejected => Reason::Ejected,
                    Some(c) if !c.is_ready && !selection.terminating => Reason::Terminating,
                    Some(_) if selection.tiers.is_empty() => Reason::NotHinted,
                    Some(_) => Reason::FartherTier,
                };
                let listed =
                    Address::new(endpoint.ip, target.map_or(0, |t| t.number), port.protocol);
                let probed = target.filter(|target| target.protocol != Protocol::Sctp);
                fates.push(Fate {
                    slice,
                    endpoint,
                    address: candidate.map_or(listed, |c| c.address),
                    tier,
                    reason,
                    probe: probed.and_then(|port| probes::target(state, slice, endpoint, port)),
                });
            }
        }
        fates.sort_by_key(|fate| (fate.address, &fate.endpoint.node));
        fates
    }
}
