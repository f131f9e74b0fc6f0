//! Plans the dirty frontends and writes them to the kernel, within the limits and with retries.

use std::{
    collections::{BTreeSet, HashSet},
    io,
    time::Instant,
};

use lb_common::{Address, Scope};
use tracing::error;

use super::{
    FULL,
    admission::{Admission, Capacity},
    desired::{Converter, Desired},
    frozen::{Frozen, ValidSets},
    reconciler::Reconciler,
    retry::Retries,
};
use crate::{
    cluster::{Problem, State},
    plan::{Planner, Selections},
};

pub struct Applier {
    pub reconciler: Reconciler,
    /// The frontends that the next [`Self::apply`] plans and writes.
    pub dirty: BTreeSet<Address>,
    /// A problem for each Service that did not fit in the maps at the latest admission.
    pub reported: HashSet<Problem>,
    /// The problems that the caller has yet to take and report.
    pub problems: Vec<Problem>,
    admission: Admission,
    frozen: Frozen,
    retries: Retries,
}

impl Applier {
    pub fn new(reconciler: Reconciler, limits: Capacity, frozen: Frozen) -> io::Result<Self> {
        Ok(Self {
            // Every frontend in the kernel starts out dirty, so that those of deleted Services are
            // removed.
            dirty: reconciler.frontends()?.into_iter().chain(frozen.inherited()).collect(),
            reconciler,
            reported: HashSet::new(),
            problems: Vec::new(),
            admission: Admission::new(limits),
            frozen,
            retries: Retries::default(),
        })
    }

    /// Call this once the source has delivered a full list. From then on, the plan decides every
    /// frontend.
    pub fn thaw(&mut self) {
        self.dirty.extend(self.frozen.thaw());
    }

    /// Whether the frontend is newer in the kernel than in the state, and so is not planned.
    pub fn is_frozen(&self, frontend: &Address) -> bool {
        self.frozen.contains(frontend)
    }

    /// Whether a frozen frontend has any backend left that takes new connections.
    pub fn has_frozen_backends(&mut self, state: &State, frontend: Address) -> bool {
        let desired =
            self.frozen.desired(&self.reconciler, state, frontend, &mut ValidSets::default());
        desired.ok().flatten().is_some_and(|desired| !desired.backends.active.is_empty())
    }

    /// Whether a write has failed for another reason than a full map, and has not succeeded since.
    pub fn is_behind(&self) -> bool {
        self.retries.is_behind()
    }

    /// Returns the time at which [`Self::apply`] has work to do even if nothing is dirty.
    pub fn next_timer(&self) -> Option<Instant> {
        // A collection that has failed stays overdue, so it must wait for the retry.
        let retry_or_collection = self.retries.due().or(self.reconciler.next_collection());
        retry_or_collection.into_iter().chain(self.admission.next_run(Instant::now())).min()
    }

    /// Returns an error only for nftables' first failure in a row. The maps are written even then.
    pub fn apply(&mut self, planner: &Planner, state: &State) -> io::Result<()> {
        let now = Instant::now();
        self.dirty.extend(self.retries.take_due(now));
        if !self.dirty.is_empty() {
            self.admission.before_changes();
        }
        if self.admission.next_run(now).is_some_and(|due| due <= now) {
            self.admit(planner, state, now);
        }
        let has_changes = !self.dirty.is_empty();
        let writes_table = self.retries.should_write_table(has_changes);
        let changes = self.plan_dirty(planner, state);
        let outcome = self.reconciler.sync(&changes, writes_table, now);

        let table_outcome = outcome.table.map_or(Ok(()), |table| self.record_table(table, now));
        for (frontend, outcome) in outcome.frontends {
            match outcome {
                Ok(()) => self.retries.frontend_succeeded(&frontend),
                Err(error) => self.record_failure(planner, state, frontend, &error),
            }
        }
        if has_changes {
            self.admission
                .after_changes(self.reconciler.live_slots(), self.retries.has_hit_a_full_map());
            self.admission.after_table_changes(self.reconciler.live_chunks());
        }
        if let Err(error) = outcome.collection {
            error!("cannot delete replaced backends: {error}");
            self.retries.schedule(now);
        }
        table_outcome
    }

    fn admit(&mut self, planner: &Planner, state: &State, now: Instant) {
        let (changed, problems) = self.admission.run(planner, state, now);
        self.dirty.extend(changed.into_iter().chain(self.retries.failed_frontends()));
        self.problems.extend(problems.iter().filter(|&p| !self.reported.contains(p)).cloned());
        self.reported = problems.into_iter().collect();
    }

    /// Returns the desired state of each dirty frontend, in the order in which to write them.
    fn plan_dirty(&mut self, planner: &Planner, state: &State) -> Vec<(Address, Option<Desired>)> {
        let mut dirty = Vec::from_iter(std::mem::take(&mut self.dirty));
        // Truncations and removals go first, because they make room. An entry for outside clients
        // goes before the main entry, whose flag sends those clients to it.
        dirty.sort_by_cached_key(|frontend| {
            let may_grow =
                !self.admission.truncates(frontend) && state.claims_on(frontend).next().is_some();
            (may_grow, !frontend.has_scope(Scope::Outside))
        });
        let mut changes = Vec::with_capacity(dirty.len());
        let (mut selections, mut converter) = (Selections::default(), Converter::default());
        let mut valid_sets = ValidSets::default();
        for frontend in dirty {
            let desired = if self.frozen.contains(&frontend) {
                self.frozen.desired(&self.reconciler, state, frontend, &mut valid_sets)
            } else {
                self.problems.extend(planner.problems(state, &frontend));
                let entry = planner.entry_among(state, &frontend, &mut selections);
                Ok(entry.map(|entry| converter.convert(&entry)))
            };
            match desired {
                Ok(desired) => {
                    if let Some(translations) = &mut self.reconciler.translations {
                        let ip = frontend.ip_addr();
                        translations.set_cluster_ip(ip, planner.served_by(state, ip));
                    }
                    changes.push((frontend, desired));
                }
                Err(error) => self.record_failure(planner, state, frontend, &error),
            }
        }
        self.admission.fit(&mut changes, |frontend| self.frozen.contains(frontend));
        changes
    }

    /// Passes an error on only if it is the first in a row.
    fn record_table(&mut self, outcome: io::Result<()>, now: Instant) -> io::Result<()> {
        match outcome {
            Ok(()) => self.retries.table_succeeded(),
            Err(error) if self.retries.table_failed(now) => return Err(error),
            Err(_) => {}
        }
        Ok(())
    }

    fn record_failure(
        &mut self,
        planner: &Planner,
        state: &State,
        frontend: Address,
        error: &io::Error,
    ) {
        let is_first = self.retries.frontend_failed(frontend, error.kind(), Instant::now());
        // A full map is not logged here, because admission decides who goes without and reports
        // that.
        if is_first && error.kind() != FULL {
            let owner = planner.owner(state, &frontend);
            let service = owner.map_or("(deleted)", |owner| owner.service.name.as_str());
            error!("Service {service}: cannot update {frontend}: {error}");
        }
    }
}
