//! Carries the plan of dirty frontends into the maps, within the limits, and retries what fails.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io,
    time::{Duration, Instant},
};

use lb_common::{Address, Scope};
use tracing::error;

use super::{
    Desired, FULL, Reconciler,
    admission::{self, Capacity, Truncations},
};
use crate::{
    cluster::{PodIpOverrides, Problem, State},
    datapath::Marks,
    plan::Planner,
};

/// Admission plans every frontend, so a node at its limits does it no more often than this.
const ADMISSION_INTERVAL: Duration = Duration::from_secs(1);

const RETRY_AFTER: Duration = Duration::from_secs(1);

pub struct Applier {
    pub reconciler: Reconciler,
    pub dirty: BTreeSet<Address>,
    limits: Capacity,
    truncations: Truncations,
    /// Who lacks room.
    pub reported: HashSet<Problem>,
    /// New ones, to be reported.
    pub problems: Vec<Problem>,
    admitted_at: Option<Instant>,
    needs_admission: bool,
    /// Frontends that are newer in the maps than in the cluster state, and what the maps had for
    /// those that have come up.
    frozen: Marks,
    deferred: BTreeMap<Address, Option<Desired>>,
    /// Those under which the earlier agent wrote them.
    inherited: PodIpOverrides,
    failed: HashMap<Address, io::ErrorKind>,
    /// nftables lacks a change.
    has_table_failed: bool,
    retry_at: Option<Instant>,
}

impl Applier {
    pub fn new(
        reconciler: Reconciler,
        limits: Capacity,
        frozen: Marks,
        inherited: PodIpOverrides,
    ) -> io::Result<Self> {
        Ok(Self {
            // What no Service claims any more must go.
            dirty: reconciler.frontends()?.into_iter().collect(),
            reconciler,
            limits,
            truncations: Truncations::new(),
            reported: HashSet::new(),
            problems: Vec::new(),
            admitted_at: None,
            needs_admission: true,
            frozen,
            inherited,
            deferred: BTreeMap::new(),
            failed: HashMap::new(),
            has_table_failed: false,
            retry_at: None,
        })
    }

    pub fn thaw(&mut self) {
        (self.frozen, self.inherited) = Default::default();
        self.dirty.extend(std::mem::take(&mut self.deferred).into_keys());
    }

    /// A Service that is too large does not count, as it must not take the node out of use.
    pub fn is_behind(&self) -> bool {
        self.has_table_failed || self.failed.values().any(|&kind| kind != FULL)
    }

    pub fn next_timer(&self) -> Option<Instant> {
        let collection = self.reconciler.next_collection();
        [self.retry_at.or(collection), self.next_admission()].into_iter().flatten().min()
    }

    fn next_admission(&self) -> Option<Instant> {
        let due = || self.admitted_at.map_or_else(Instant::now, |last| last + ADMISSION_INTERVAL);
        self.needs_admission.then(due)
    }

    /// An error is nftables' first since it last worked. The maps are written all the same.
    pub fn apply(&mut self, planner: &Planner, state: &State) -> io::Result<()> {
        let now = Instant::now();
        if self.retry_at.take_if(|due| *due <= now).is_some() {
            self.dirty.extend(self.failed.keys());
        }
        self.needs_admission |= !self.truncations.is_empty() && !self.dirty.is_empty();
        if self.next_admission().is_some_and(|due| due <= Instant::now()) {
            self.admit(planner, state);
        }
        let mut dirty = Vec::from_iter(std::mem::take(&mut self.dirty));
        let has_changes = !dirty.is_empty();
        // Truncations and removals make room, and a set for outside clients must be there before it is
        // pointed at.
        dirty.sort_by_cached_key(|frontend| {
            let grows = !self.truncations.contains_key(frontend)
                && state.claims_on(frontend).next().is_some();
            (grows, frontend.has_scope(Scope::Inside))
        });
        // Before anything is staged, which has no users yet.
        let collection =
            self.reconciler.translations.as_mut().map_or(Ok(()), |ids| ids.collect(now));
        let plans = Vec::from_iter(dirty.into_iter().map(|f| (f, self.stage(planner, state, f))));
        // First, so that nftables knows each backend before a program can pick it.
        let table_outcome = self.update_table(now, has_changes);
        for (frontend, desired) in plans {
            self.apply_one(planner, state, frontend, desired);
        }
        self.needs_admission |= has_changes
            && (self.reconciler.live_slots() > self.limits.backends
                || self.failed.values().any(|&kind| kind == FULL));
        if let Err(error) = self.reconciler.collect(now).and(collection) {
            error!("cannot delete replaced backends: {error}");
            self.retry_at.get_or_insert(now + RETRY_AFTER);
        }
        table_outcome
    }

    fn update_table(&mut self, now: Instant, has_changes: bool) -> io::Result<()> {
        if self.has_table_failed && self.retry_at.is_some() && !has_changes {
            return Ok(());
        }
        let outcome = self.reconciler.commit_translations();
        if outcome.is_err() {
            self.retry_at.get_or_insert(now + RETRY_AFTER);
        }
        let had_failed = std::mem::replace(&mut self.has_table_failed, outcome.is_err());
        if had_failed { Ok(()) } else { outcome }
    }

    fn stage(
        &mut self,
        planner: &Planner,
        state: &State,
        frontend: Address,
    ) -> io::Result<Option<Desired>> {
        let desired = match self.frozen.contains(&frontend) {
            true => self.found(state, frontend)?,
            false => self.planned(planner, state, frontend),
        };
        if let Some(translations) = &mut self.reconciler.translations {
            translations.stage(frontend, desired.as_ref());
            translations
                .set_cluster_ip(frontend.ip_addr(), planner.served_by(state, frontend.ip_addr()));
        }
        Ok(desired)
    }

    fn admit(&mut self, planner: &Planner, state: &State) {
        (self.needs_admission, self.admitted_at) = (false, Some(Instant::now()));
        let (truncations, problems) = admission::admit(planner, state, self.limits);
        let either = truncations.keys().chain(self.truncations.keys());
        self.dirty.extend(
            either.filter(|&frontend| truncations.get(frontend) != self.truncations.get(frontend)),
        );
        self.dirty.extend(self.failed.keys());
        self.problems.extend(problems.iter().filter(|&p| !self.reported.contains(p)).cloned());
        (self.truncations, self.reported) = (truncations, problems.into_iter().collect());
    }

    fn apply_one(
        &mut self,
        planner: &Planner,
        state: &State,
        frontend: Address,
        desired: io::Result<Option<Desired>>,
    ) {
        let Err(error) = desired.and_then(|w| self.reconciler.apply(&frontend, w.as_ref())) else {
            self.failed.remove(&frontend);
            return;
        };
        self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_AFTER);
        // Admission decides who is to go without, and reports that.
        if self.failed.insert(frontend, error.kind()).is_none() && error.kind() != FULL {
            let entry = planner.entry(state, &frontend);
            let service = entry.map_or("(deleted)", |entry| entry.service.name.as_str());
            error!("Service {service}: cannot update {frontend}: {error}");
        }
    }

    fn planned(&mut self, planner: &Planner, state: &State, frontend: Address) -> Option<Desired> {
        self.problems.extend(planner.problems(state, &frontend));
        let mut desired = Desired::from(&planner.entry(state, &frontend)?);
        if let Some(&room) = self.truncations.get(&frontend) {
            desired.backends.truncate(room?);
            desired.draining.clear();
        }
        Some(desired)
    }

    fn found(&mut self, state: &State, frontend: Address) -> io::Result<Option<Desired>> {
        if !self.deferred.contains_key(&frontend) {
            self.deferred.insert(frontend, self.reconciler.current(&frontend)?);
        }
        let mut desired = self.deferred.get(&frontend).cloned().flatten();
        for set in
            desired.iter_mut().flat_map(|desired| [&mut desired.backends, &mut desired.draining])
        {
            state.retain_valid(set, &self.inherited);
        }
        Ok(desired)
    }
}
