//! Feeds the [`Spreader`] with the announced addresses, their plans and the peers' offers.

use std::collections::BTreeSet;

use lb_common::{Address, Scope};

use super::{Agent, Inputs};
use crate::{
    admin::control::{NodeShare, SpreadView},
    plan::Selections,
    spread::{Grade, Keeps},
};

impl Agent {
    /// Call it before the dirty frontends are planned, since it changes how they are served.
    pub(super) fn follow_announced_addresses(&mut self) {
        let Inputs { state, pool: Some(pool), dirty, .. } = &mut self.inputs else { return };
        let Some(spreader) = &mut self.kernel.spreader else { return };
        // The previous agent's maps may serve addresses that its snapshot lacks.
        let frozen = spreader.ports().keys().filter(|frontend| self.applier.is_frozen(frontend));
        let (network, frozen) = (&self.kernel.devices.network, frozen.map(Address::ip_addr));
        if let Some(places) = pool.new_places(&self.planner, state, network, frozen) {
            state.set_announced(places.keys().copied().collect(), dirty);
            let inherited = spreader.ports().iter().filter(|(_, port)| port.service.is_none());
            dirty.extend(inherited.map(|(frontend, _)| frontend));
            spreader.set_places(places);
        }
    }

    /// Works out what this node offers at the frontends that are about to be written.
    pub(super) fn plan_offers(&mut self) {
        let Some(spreader) = &mut self.kernel.spreader else { return };
        let (state, mut selections) = (&self.inputs.state, Selections::default());
        let is_of_interest = |frontend: &&Address| {
            frontend.has_scope(Scope::Inside)
                && (state.is_announced(frontend.ip_addr())
                    || spreader.ports().contains_key(frontend))
        };
        let mut has_changed = false;
        for frontend in Vec::from_iter(self.applier.dirty.iter().filter(is_of_interest).copied()) {
            let port = match self.applier.is_frozen(&frontend) {
                // A frozen frontend keeps its backends, and so its offer, unless they fail.
                true => spreader.ports().get(&frontend).cloned().map(|mut port| {
                    if !self.applier.has_frozen_backends(state, frontend.with_scope(Scope::Outside))
                    {
                        (port.endpoints.grade, port.endpoints.keeps) =
                            (Grade::None, Keeps::Nothing);
                    }
                    port
                }),
                false => self.planner.own_port(state, &frontend, &mut selections),
            };
            has_changed |= spreader.set_port(frontend, port);
        }
        if has_changed {
            self.inputs.note_news_for_peers();
        }
    }

    pub(super) fn write_spreads(&mut self) {
        let translations = self.applier.reconciler.translations.as_mut();
        let Some((spreader, translations)) = self.kernel.spreader.as_mut().zip(translations) else {
            return;
        };
        // The peers' offers decide this node's shortfalls.
        if spreader.set_peers(self.inputs.pool.iter().flat_map(|pool| pool.offers_of_peers())) {
            self.inputs.note_news_for_peers();
        }
        spreader.write_if_due(&mut translations.table);
    }

    /// How the outside clients of each of these frontends are shared among the nodes, if they are.
    pub(super) fn spread_views(&self, frontends: BTreeSet<Address>) -> Vec<SpreadView> {
        let view = |frontend: Address| {
            let shares = self.kernel.spreader.as_ref()?.shares(&frontend).into_iter();
            let nodes = Vec::from_iter(shares.map(|(node, share)| NodeShare {
                node: node.unwrap_or(self.inputs.state.own_node()).to_string(),
                share,
            }));
            (!nodes.is_empty()).then(|| SpreadView { frontend: frontend.to_string(), nodes })
        };
        frontends.into_iter().filter_map(view).collect()
    }
}
