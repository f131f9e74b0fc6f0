//! Keeps the monitor's records in step with the cluster: which backends exist, how each is probed,
//! and which need probes although no client has failed.

use std::{collections::BTreeSet, time::Duration};

use lb_common::Address;
use tokio::time::Instant;
use tracing::info;

use super::{
    HealthMonitor,
    changes::{self, Changes},
    readiness::Readiness,
    record::{Cause, Health},
};
use crate::{
    cluster::{Observation, State},
    plan::{Check, Planner, Target},
};

/// How long after a change of the cluster state the backends that have gone are forgotten.
const PRUNE_DELAY: Duration = Duration::from_secs(5);
/// How long after a change this node's pods are listed again. It also gives a new pod time to
/// listen.
const ROUTINE_DELAY: Duration = Duration::from_secs(1);
const ROUTINE_INTERVAL: Duration = Duration::from_secs(2);
/// With many ports the interval grows, so that a node sends at most one routine probe in this time.
const MIN_ROUTINE_SPACING: Duration = Duration::from_millis(10);

impl HealthMonitor {
    /// Updates which backends need probing. Call it with the frontends that have become dirty.
    pub fn follow(&mut self, planner: &Planner, state: &State, dirty: &BTreeSet<Address>) {
        let now = Instant::now();
        if !self.unprobed.is_empty() || !self.records.is_empty() {
            self.changes.note(state, dirty);
            self.prune_at.get_or_insert(now + PRUNE_DELAY);
        }
        if !self.records.is_empty() {
            for backend in changes::not_ready(state, dirty) {
                self.update(state, backend, |record| record.degradation.turned_unready(now));
            }
        }
        if self.readiness.0 != Readiness::Reported {
            self.routine_at.get_or_insert(now + ROUTINE_DELAY);
        }
        let new =
            BTreeSet::from_iter(planner.targets_on_lost_nodes(state).iter().map(|t| t.address));
        let old = std::mem::replace(&mut self.on_lost_nodes, new.clone());
        for &address in old.difference(&new) {
            self.update(state, address, |r| {
                (r.requires_probe, r.has_passed_probe) = (false, false)
            });
        }
        self.look_up(planner, state, &new - &old);
        for &address in new.difference(&old) {
            self.update(state, address, |record| record.requires_probe = true);
        }
        // The control plane may be right that a kept backend's node is down, and no client should
        // have to find that out.
        let kept = planner.kept_backends(state);
        let old = std::mem::replace(&mut self.kept, kept.clone());
        let changed = kept.keys().chain(old.keys()).filter(|&b| kept.get(b) != old.get(b));
        let (in_doubt, others): (BTreeSet<Address>, _) =
            changed.partition(|&b| kept.get(b) == Some(&true));
        self.look_up(planner, state, in_doubt.clone());
        for address in in_doubt {
            self.update(state, address, |record| record.sweep(Cause::SameNode));
        }
        others.into_iter().for_each(|address| self.update(state, address, |_| {}));
    }

    /// Restores the previous agent's verdicts. A verdict for an address that the snapshot lacks is
    /// kept until the full list has arrived.
    pub fn resume(&mut self, planner: &Planner, state: &State, is_full_list: bool) {
        self.look_up(planner, state, self.inherited.keys().copied().collect());
        for (address, verdict) in std::mem::take(&mut self.inherited) {
            if self.records.contains_key(&address) {
                self.update(state, address, |record| record.resume(verdict, Instant::now()));
            } else if is_full_list {
                self.verdicts.set(address, None);
            } else {
                self.inherited.insert(address, verdict);
            }
        }
    }

    /// Gives each of `backends` a record, if it has none yet and has a probe target. That reads
    /// every slice, so from then on the record follows only the changes.
    pub(super) fn look_up(
        &mut self,
        planner: &Planner,
        state: &State,
        mut backends: BTreeSet<Address>,
    ) {
        backends.retain(|backend| !self.records.contains_key(backend));
        let mut targets = planner.targets(state, state.endpoints(), &backends);
        for backend in backends {
            match targets.remove(&backend) {
                Some((target, listed_by)) => {
                    self.unprobed.remove(&backend);
                    self.records.entry(backend).or_insert(Health::new(target)).listed_by =
                        listed_by;
                }
                None => _ = self.unprobed.insert(backend),
            }
        }
        // The events that were waiting for these records must come before any later event or probe.
        // Otherwise an old success would overrule a newer failure.
        let waiting = self.unresolved.extract_if(.., |e| self.records.contains_key(&e.backend));
        for event in Vec::from_iter(waiting) {
            self.handle_event(state, event);
        }
    }

    /// Updates the probe targets that have changed. Returns the backends that have none any more.
    fn follow_changes(&mut self, planner: &Planner, state: &State) -> Vec<Address> {
        let known = self.records.iter().map(|(&backend, record)| (backend, &record.listed_by[..]));
        let mut gone = Vec::new();
        for (backend, found) in self.changes.look_up(planner, state, known) {
            match self.records.get_mut(&backend).zip(found) {
                Some((record, (target, listed_by))) => {
                    record.listed_by = listed_by;
                    if record.target != target {
                        self.update(state, backend, |record| record.set_target(target));
                    }
                }
                None => gone.push(backend),
            }
        }
        gone
    }

    /// Forgets the backends that no endpoint has any more, and withdraws the observations about
    /// them.
    pub(super) fn prune(&mut self, planner: &Planner, state: &State) {
        self.unprobed.clear();
        let gone = self.follow_changes(planner, state);
        self.changes = Changes::default();
        for address in gone {
            let Some(record) = self.records.remove(&address) else { continue };
            self.timers.extend(self.slots.release(&address).map(|next| (Instant::now(), next)));
            if record.verdict() != 0 || record.is_degraded() || record.is_on_probation() {
                self.observations.extend([
                    Observation::Ejected(address, false),
                    Observation::Degraded(address, false),
                    Observation::OnProbation(address, false),
                    Observation::PassedProbe(address, false),
                ]);
                self.verdicts.set(address, None);
                self.outages.remove(&address);
            }
        }
        let nodes =
            BTreeSet::from_iter(self.records.values().filter_map(|r| r.target.node.as_ref()));
        self.nodes_seen_at.retain(|node, _| nodes.contains(node));
    }

    pub(super) fn follow_readiness(&mut self, state: &State, now: Instant) {
        let before = self.readiness.0;
        self.readiness = self.source.readiness(now);
        // The agent may reach the API server while the kubelet does not.
        let own = state.node(state.own_node().as_str());
        if own.is_some_and(|own| own.is_unreachable) || state.keeps_own_pods() {
            self.readiness = (Readiness::Interrupted, None);
        }
        if self.readiness.0 == before {
            return;
        }
        self.routine_at = Some(now);
        if self.readiness.0 == Readiness::Reported {
            info!("the cluster reports readiness again, so routine probes end");
            // Other sites are likely to have come back together with the API server.
            for backend in Vec::from_iter(self.outages.backends()) {
                self.update(state, backend, Health::recheck);
            }
        } else if self.readiness.0 == Readiness::Interrupted {
            info!("the cluster cannot report readiness, so this node probes its own pods");
        }
    }

    /// Decides which of this node's pods are probed although no client has failed.
    pub(super) fn choose_routine(&mut self, planner: &Planner, state: &State) {
        let readiness = self.readiness.0;
        let is_wanted = |target: &Target| {
            let knows_protocol =
                target.declared.is_some() || matches!(target.check, Check::Http | Check::Dns);
            target.is_local
                && match readiness {
                    Readiness::Reported => false,
                    // This may last for ever, so only probes that see more than clients do are
                    // sent.
                    Readiness::Unconfirmed => knows_protocol,
                    Readiness::Interrupted => knows_protocol || target.is_tcp(),
                }
        };
        let own = planner.targets_on(state, state.own_node().as_str()).filter(is_wanted);
        let mut wanted = BTreeSet::from_iter(own.map(|target| target.address));
        self.follow_changes(planner, state);
        self.look_up(planner, state, wanted.clone());
        wanted.retain(|address| {
            self.records.get(address).is_some_and(|record| is_wanted(&record.target))
        });
        let interval = ROUTINE_INTERVAL.max(MIN_ROUTINE_SPACING * wanted.len() as u32);
        let changes = self.records.iter().filter_map(|(&address, record)| {
            let interval = wanted.contains(&address).then_some(interval);
            (interval != record.routine_interval).then_some((address, interval))
        });
        for (address, interval) in Vec::from_iter(changes) {
            self.update(state, address, |record| record.routine_interval = interval);
        }
    }
}
