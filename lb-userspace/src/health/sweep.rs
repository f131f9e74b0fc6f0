//! Finds the backends that may have failed together with an unreachable one, so that probes
//! discover the extent of an outage before clients do.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use lb_common::Address;
use tokio::time::Instant;

use super::{
    degradation::Symptom,
    record::{Cause, Health},
};
use crate::{
    cluster::{Name, State},
    plan::{Planner, Target},
};

/// How many more backends of the Service are probed for each that has failed. One dead pod of a
/// large Service thus costs few probes, and a lost site is covered in two or three rounds.
const FAN_OUT: usize = 16;
const MAX_PER_NODE: usize = 64;

/// Returns the backends to probe because of `failed`. Only those in use are of interest, since the
/// others may be far away, and no client waits for them.
pub fn neighbours(
    planner: &Planner,
    state: &State,
    records: &BTreeMap<Address, Health>,
    failed: &BTreeSet<Address>,
    now: Instant,
) -> BTreeMap<Address, Cause> {
    let failed = Vec::from_iter(failed.iter().filter_map(|address| records.get(address)));
    let mut cache = BTreeMap::new();
    // This leaves out a Service whose network policy is known to block probes.
    let mut sweepable = |target: &Target| -> Rc<BTreeSet<Address>> {
        let key = (target.service_port.clone(), target.address.protocol, target.address.is_ipv4());
        let find = || {
            let mut backends = planner.remote_backends_beside(state, target);
            let known = || backends.iter().chain([&target.address]).filter_map(|b| records.get(b));
            let is_blocked =
                known().any(Health::is_probe_blocked) && !known().any(Health::is_probe_allowed);
            backends.retain(|b| {
                !is_blocked && records.get(b).is_none_or(|record| record.can_be_swept(now))
            });
            Rc::new(backends)
        };
        cache.entry(key).or_insert_with(find).clone()
    };

    let mut found = BTreeMap::new();
    for record in &failed {
        let mut backends = Vec::from_iter(sweepable(&record.target).iter().copied());
        backends.retain(|backend| !found.contains_key(backend));
        fastrand::shuffle(&mut backends);
        found.extend(
            backends.into_iter().take(FAN_OUT).map(|backend| (backend, Cause::SameService)),
        );
    }
    let unreachable = failed.iter().filter(|record| record.is_unreachable());
    let nodes: BTreeSet<&Name> =
        unreachable.filter_map(|record| record.target.node.as_ref()).collect();
    for node in nodes.into_iter().filter(|node| !state.is_live_peer(node.as_str())) {
        let has_answered =
            |target: &Target| records.get(&target.address).is_some_and(|r| r.has_answered);
        let targets =
            planner.targets_on(state, node.as_str()).filter(|t| t.must_answer() || has_answered(t));
        for target in
            targets.take(MAX_PER_NODE).filter(|target| sweepable(target).contains(&target.address))
        {
            found.entry(target.address).or_insert(Cause::SameNode);
        }
    }
    found
}

/// Returns the backends that take the clients of those in `failed` that lose requests. If all are
/// overloaded, leaving one of them out only wastes its capacity, so these must be tested at once.
pub fn stand_ins(
    planner: &Planner,
    state: &State,
    records: &BTreeMap<Address, Health>,
    failed: &BTreeSet<Address>,
) -> BTreeSet<Address> {
    let failed = failed.iter().filter_map(|address| records.get(address));
    let lossy = failed.filter(|record| record.degradation.symptom() == Some(Symptom::Loss));
    let beside = lossy.map(|record| planner.remote_backends_beside(state, &record.target));
    beside.flat_map(|backends| backends.into_iter().take(FAN_OUT)).collect()
}
