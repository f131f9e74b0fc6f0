//! Carries the plan of touched frontends into the maps, within the limits, and retries what fails.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    io,
    time::{Duration, Instant},
};

use lb_common::Address;
use tracing::error;

use super::RETRY_AFTER;
use crate::{
    cluster::{Corrections, Problem, State},
    datapath::Marks,
    plan::{Cuts, Planner, Room},
    reconcile::{FULL, Reconciler, Wanted},
};

/// Admission plans every frontend, so a node at its limits does it no more often than this.
const ADMISSION_GAP: Duration = Duration::from_secs(1);

pub struct Applier {
    pub reconciler: Reconciler,
    pub touched: BTreeSet<Address>,
    limits: Room,
    cuts: Cuts,
    /// Who lacks room.
    pub reported: HashSet<Problem>,
    /// New ones, to be reported.
    pub problems: Vec<Problem>,
    admitted_at: Option<Instant>,
    needs_admission: bool,
    /// Frontends that are newer in the maps than in the cluster state, and what the maps had for
    /// those that have come up.
    frozen: Marks,
    deferred: BTreeMap<Address, Option<Wanted>>,
    /// Those under which the earlier agent wrote them.
    inherited: Corrections,
    failed: HashMap<Address, io::ErrorKind>,
    /// nftables lacks a change.
    has_table_failed: bool,
    retry_at: Option<Instant>,
}

impl Applier {
    pub fn new(
        reconciler: Reconciler,
        limits: Room,
        frozen: Marks,
        inherited: Corrections,
    ) -> io::Result<Self> {
        Ok(Self {
            // What no Service claims any more must go.
            touched: reconciler.frontends()?.into_iter().collect(),
            reconciler,
            limits,
            cuts: Cuts::new(),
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
        self.touched.extend(std::mem::take(&mut self.deferred).into_keys());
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
        let due = || self.admitted_at.map_or_else(Instant::now, |last| last + ADMISSION_GAP);
        self.needs_admission.then(due)
    }

    /// An error is nftables' first since it last worked. The maps are written all the same.
    pub fn apply(&mut self, planner: &Planner, state: &State) -> io::Result<()> {
        let now = Instant::now();
        if self.retry_at.take_if(|due| *due <= now).is_some() {
            self.touched.extend(self.failed.keys());
        }
        self.needs_admission |= !self.cuts.is_empty() && !self.touched.is_empty();
        if self.next_admission().is_some_and(|due| due <= Instant::now()) {
            self.admit(planner, state);
        }
        let mut touched = Vec::from_iter(std::mem::take(&mut self.touched));
        let has_changes = !touched.is_empty();
        // Cuts and removals make room, and a set for outside clients must be there before it is
        // pointed at.
        touched.sort_by_cached_key(|frontend| {
            let grows =
                !self.cuts.contains_key(frontend) && state.claims_on(frontend).next().is_some();
            (grows, frontend.scope == Address::INSIDE)
        });
        // Before anything is staged, which has no users yet.
        let collection =
            self.reconciler.translations.as_mut().map_or(Ok(()), |ids| ids.collect(now));
        let plans = Vec::from_iter(touched.into_iter().map(|f| (f, self.stage(planner, state, f))));
        // First, so that nftables knows each backend before a program can pick it.
        let table_outcome = self.update_table(now, has_changes);
        for (frontend, wanted) in plans {
            self.apply_one(planner, state, frontend, wanted);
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
    ) -> io::Result<Option<Wanted>> {
        let wanted = match self.frozen.contains(&frontend) {
            true => self.found(state, frontend)?,
            false => self.planned(planner, state, frontend),
        };
        if let Some(translations) = &mut self.reconciler.translations {
            translations.stage(frontend, wanted.as_ref());
            translations
                .set_cluster_ip(frontend.ip_addr(), planner.served_by(state, frontend.ip_addr()));
        }
        Ok(wanted)
    }

    fn admit(&mut self, planner: &Planner, state: &State) {
        (self.needs_admission, self.admitted_at) = (false, Some(Instant::now()));
        let (cuts, problems) = planner.admit(state, self.limits);
        let either = cuts.keys().chain(self.cuts.keys());
        self.touched
            .extend(either.filter(|&frontend| cuts.get(frontend) != self.cuts.get(frontend)));
        self.touched.extend(self.failed.keys());
        self.problems.extend(problems.iter().filter(|&p| !self.reported.contains(p)).cloned());
        (self.cuts, self.reported) = (cuts, problems.into_iter().collect());
    }

    fn apply_one(
        &mut self,
        planner: &Planner,
        state: &State,
        frontend: Address,
        wanted: io::Result<Option<Wanted>>,
    ) {
        let Err(error) = wanted.and_then(|w| self.reconciler.apply(&frontend, w.as_ref())) else {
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

    fn planned(&mut self, planner: &Planner, state: &State, frontend: Address) -> Option<Wanted> {
        self.problems.extend(planner.problems(state, &frontend));
        let mut wanted = Wanted::from(&planner.entry(state, &frontend)?);
        if let Some(&room) = self.cuts.get(&frontend) {
            wanted.backends.truncate(room?);
            wanted.draining.clear();
        }
        Some(wanted)
    }

    fn found(&mut self, state: &State, frontend: Address) -> io::Result<Option<Wanted>> {
        if !self.deferred.contains_key(&frontend) {
            self.deferred.insert(frontend, self.reconciler.current(&frontend)?);
        }
        let mut wanted = self.deferred.get(&frontend).cloned().flatten();
        for set in wanted.iter_mut().flat_map(|wanted| [&mut wanted.backends, &mut wanted.draining])
        {
            state.sift(set, &self.inherited);
        }
        Ok(wanted)
    }
}
