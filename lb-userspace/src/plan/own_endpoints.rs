//! Plans what a node does with the connections that are spread to it at an announced address.
//!
//! It serves them from its own endpoints, so that it can keep the client's address and reply
//! directly. What it tells its peers about those endpoints decides how many connections it gets.

use lb_common::{Address, Scope};

use super::{
    Planner, Selections,
    endpoints::Reason,
    select::{Rule, Selection, select_with},
    slice_ports::SlicePorts,
};
use crate::{
    cluster::{Balance, Claim, State, Step, Tier},
    spread::{Endpoints, Grade, Keeps, OwnPort, seed_of},
};

/// Selects the backends for outside clients, under `externalTrafficPolicy: Cluster`.
pub(super) fn select<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
    slice_ports: &mut SlicePorts<'a>,
) -> Selection<'a> {
    // A client is no nearer to one node than to another, so the `node` tier does not apply.
    let whole = select_with(planner, state, claim, frontend, slice_ports, |rule, mut tiers| {
        if tiers.iter().any(|step| *step.tier != Tier::Node) {
            tiers.retain(|step| *step.tier != Tier::Node);
        }
        (rule, tiers)
    });
    let mut chosen = whole.candidates.iter().filter(|c| c.reason == Reason::Chosen);
    let Some(own_tier) = chosen.find(|c| state.is_here(c.endpoint)).map(|own| own.tier) else {
        return whole;
    };
    // This node's endpoints stand for their whole tier, and any other tier keeps its percentage.
    let mut tiers = vec![Step::from(&Tier::Node)];
    for &(tier, percent) in whole.split.iter().filter(|_| whole.split.len() > 1) {
        let is_own = own_tier == Some(tier);
        tiers[0].percent = tiers[0].percent.or(is_own.then_some(percent));
        tiers.push(Step { tier, percent: Some(if is_own { 0 } else { percent }) });
    }
    select_with(planner, state, claim, frontend, slice_ports, |_, _| (Rule::PoolAddress, tiers))
}

impl Planner {
    /// `None` unless a Service has the frontend at an announced address.
    pub fn own_port<'a>(
        &'a self,
        state: &'a State,
        frontend: &Address,
        selections: &mut Selections<'a>,
    ) -> Option<OwnPort> {
        let outside = frontend.with_scope(Scope::Outside);
        let entry = state
            .is_announced(frontend.ip_addr())
            .then(|| self.entry_among(state, &outside, selections))??;
        let selection = &entry.selection;
        let mut own =
            Vec::from_iter(selection.candidates.iter().filter(|c| state.is_here(c.endpoint)));
        own.dedup_by_key(|candidate| (candidate.address, candidate.reason));
        let chosen = || own.iter().filter(|candidate| candidate.reason == Reason::Chosen);
        let grade = match chosen().next() {
            None => Grade::None,
            Some(_) if chosen().all(|candidate| candidate.is_ejected()) => Grade::Ejected,
            Some(_) if selection.terminating => Grade::Terminating,
            Some(_) => Grade::Ready,
        };
        let has_one_of =
            |list: &[Address]| own.iter().any(|c| list.binary_search(&c.address).is_ok());
        let keeps = if grade == Grade::Ready || has_one_of(&selection.paused) {
            Keeps::Clients
        } else if grade == Grade::Terminating || has_one_of(&selection.draining) {
            Keeps::Flows
        } else {
            Keeps::Nothing
        };
        let weight = chosen().fold(0, |sum: u32, candidate| sum.saturating_add(candidate.weight));
        let serving = selection
            .candidates
            .iter()
            .filter(|c| (c.is_ready() || c.is_draining()) && !c.is_ejected());
        let absent = serving.filter_map(|c| c.endpoint.node_name()).filter(|node| {
            let is_peer = state.node(node).zip(state.node(state.own_node().as_str()));
            is_peer.is_some_and(|(it, own)| self.topology.pool_of(it) == self.topology.pool_of(own))
                && !state.is_live_peer(node)
        });
        let (created, name) = entry.service.age_order();
        Some(OwnPort {
            service: Some((created, name.clone())),
            absent_peers_with_endpoints: absent.map(seed_of).collect(),
            endpoints: Endpoints { grade, weight, keeps },
            is_local: selection.rule == Rule::ExternalPolicy,
            affinity_seconds: entry.service.affinity_seconds,
            hashes_clients: selection.balance == Balance::ClientHash,
        })
    }
}
