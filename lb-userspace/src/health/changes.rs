//! Remembers which Services have changed, so that only their backends are looked up again.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::{Address, Protocol};

use crate::{
    cluster::{Endpoint, Name, Slice, State},
    plan::{Planner, Target},
};

#[derive(Default)]
pub struct Changes {
    services: BTreeSet<Name>,
    /// The addresses of the frontends that have gone. A headless Service's frontend has the same
    /// address as a backend.
    unclaimed: BTreeSet<IpAddr>,
}

impl Changes {
    pub fn note(&mut self, state: &State, dirty: &BTreeSet<Address>) {
        for frontend in dirty {
            let mut claims = state.claims_on(frontend).peekable();
            self.unclaimed.extend(claims.peek().is_none().then(|| frontend.ip_addr()));
            self.services.extend(claims.map(|claim| claim.service.name.clone()));
        }
    }

    /// Takes backends with the Services that listed them before the changes. For each one that the
    /// changes can affect, it returns what [`Planner::targets`] says now.
    pub fn look_up<'a>(
        &self,
        planner: &Planner,
        state: &State,
        known: impl Iterator<Item = (Address, &'a [Name])>,
    ) -> BTreeMap<Address, Option<(Target, Vec<Name>)>> {
        // The slices of an import belong to other Services.
        let slices = self.services.iter().flat_map(|name| state.slices_of(name));
        let changed = BTreeSet::from_iter(slices.map(|slice| &slice.service).chain(&self.services));
        let listed = endpoints_of(state, &changed).filter_map(|(_, e)| state.address_of(e));
        let ips = BTreeSet::from_iter(listed.chain(self.unclaimed.iter().copied()));
        let (mut backends, mut services) = (BTreeSet::new(), changed.clone());
        for (backend, listed_by) in known {
            let has_changed = |name| changed.contains(name) || state.service(name).is_none();
            if ips.contains(&backend.ip_addr()) || listed_by.iter().any(has_changed) {
                backends.insert(backend);
                services.extend(listed_by);
            }
        }
        let mut targets = planner.targets(state, endpoints_of(state, &services), &backends);
        backends.into_iter().map(|backend| (backend, targets.remove(&backend))).collect()
    }
}

/// Returns the not-ready backends of the dirty frontends that have UDP flows or affinity.
pub fn not_ready(state: &State, dirty: &BTreeSet<Address>) -> BTreeSet<Address> {
    let claims = dirty.iter().flat_map(|frontend| state.claims_on(frontend));
    let with_sessions = claims
        .filter(|claim| claim.port.protocol == Protocol::Udp || claim.service.affinity_seconds > 0);
    let services = BTreeSet::from_iter(with_sessions.map(|claim| &claim.service.name));
    let mut backends = BTreeSet::new();
    for (slice, endpoint) in endpoints_of(state, &services).filter(|(_, e)| !e.ready) {
        let ip = state.address_of(endpoint).filter(|_| !endpoint.terminating);
        let ports = ip.into_iter().flat_map(|ip| slice.ports.iter().map(move |port| (ip, port)));
        backends.extend(ports.map(|(ip, port)| Address::new(ip, port.number, port.protocol)));
    }
    backends
}

fn endpoints_of<'a>(
    state: &'a State,
    services: &BTreeSet<&Name>,
) -> impl Iterator<Item = (&'a Slice, &'a Endpoint)> {
    let slices = services.iter().flat_map(|name| state.slices_of(name));
    slices.flat_map(|slice| slice.endpoints.iter().map(move |endpoint| (slice, endpoint)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::clusters::{for_each_history, planner};

    #[test]
    fn looking_up_what_has_changed_finds_the_same_as_reading_every_slice() {
        let (planner, mut before) = (planner(), BTreeMap::<_, (Target, Vec<Name>)>::new());
        let (mut looked_up, mut spared) = (0, 0);
        for_each_history(|state, dirty, given, _| {
            if given.observations.is_empty() {
                before.clear();
            }
            let backends = state.backends().map(|(_, backend)| backend).collect();
            let now = planner.targets(state, state.endpoints(), &backends);
            let mut changes = Changes::default();
            changes.note(state, dirty);
            let known = before.iter().map(|(&backend, (_, names))| (backend, &names[..]));
            let found = changes.look_up(&planner, state, known);
            for (backend, old) in &before {
                // A change to a Service that has no frontend marks no frontend dirty.
                let is_served = |name: &Name| {
                    state.service(name).is_none_or(|service| {
                        !service.is_headless() && state.frontends_claimed_by(name).next().is_some()
                    })
                };
                let new = now.get(backend);
                if new.into_iter().chain([old]).flat_map(|(_, names)| names).all(is_served) {
                    assert_eq!(found.get(backend).map_or(Some(old), Option::as_ref), new);
                    *if found.contains_key(backend) { &mut looked_up } else { &mut spared } += 1;
                }
            }
            before = now;
        });
        assert!(looked_up > 1000 && spared > 1000, "{looked_up} and {spared}");
    }
}
