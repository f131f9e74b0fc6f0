//! Admission, which divides the capacity of the maps among the Services when not all of them fit.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    rc::Rc,
    time::{Duration, Instant},
};

use lb_common::Address;

use super::{
    desired::{Backends, Converter, Desired, Numbering},
    share_tables::Recipe,
};
use crate::{
    cluster::{API_SERVICE, Problem, Service, State},
    datapath::max_chunks,
    plan::{Planner, Selections},
};

/// Admission plans every frontend, so a node at its limits runs it no more often than this.
const ADMISSION_INTERVAL: Duration = Duration::from_secs(1);

/// A number of frontends, and a number of backends summed over all sets. A source range counts as a
/// backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub frontends: usize,
    pub backends: usize,
}

/// Maps each frontend that does not fit in full to the number of its backends that do fit, or to
/// `None` if there is no room for the frontend itself.
type Truncations = BTreeMap<Address, Option<usize>>;

/// The outcome of the latest admission, and the schedule for the next one.
pub struct Admission {
    limits: Capacity,
    truncations: Truncations,
    /// The frontends whose share table does not fit. Their picks are even and random.
    without_table: BTreeSet<Address>,
    last_run: Option<Instant>,
    is_requested: bool,
}

impl Admission {
    /// The first run is due at once.
    pub fn new(limits: Capacity) -> Self {
        let (truncations, without_table) = Default::default();
        Self { limits, truncations, without_table, last_run: None, is_requested: true }
    }

    pub fn next_run(&self, now: Instant) -> Option<Instant> {
        self.is_requested.then(|| self.last_run.map_or(now, |last| last + ADMISSION_INTERVAL))
    }

    /// Call this before writing changes. While some frontend is truncated or lacks its share table,
    /// any change may free capacity.
    pub fn before_changes(&mut self) {
        self.is_requested |= !self.truncations.is_empty() || !self.without_table.is_empty();
    }

    /// Call this after writing changes, which may have exceeded the limits.
    pub fn after_changes(&mut self, live_slots: usize, has_hit_a_full_map: bool) {
        self.is_requested |= has_hit_a_full_map || live_slots > self.limits.backends;
    }

    /// Works like [`Self::after_changes`], for the share tables.
    pub fn after_table_changes(&mut self, live_chunks: usize) {
        self.is_requested |= live_chunks > max_chunks(self.limits.backends);
    }

    /// Shares out the capacity again. Returns the frontends whose share has changed, and a problem
    /// for each Service that does not fit.
    pub fn run(
        &mut self,
        planner: &Planner,
        state: &State,
        now: Instant,
    ) -> (Vec<Address>, Vec<Problem>) {
        let (mut demands, shares) = demands(planner, state);
        let (without_table, of_tables) =
            admit_tables(&mut demands, &shares, max_chunks(self.limits.backends));
        let (truncations, mut problems) = admit(demands, shares, self.limits);
        let mut changed = self.record_run(truncations, now);
        changed.extend(self.without_table.symmetric_difference(&without_table));
        self.without_table = without_table;
        problems.extend(of_tables);
        (changed, problems)
    }

    fn record_run(&mut self, new: Truncations, now: Instant) -> Vec<Address> {
        (self.is_requested, self.last_run) = (false, Some(now));
        let old = std::mem::replace(&mut self.truncations, new);
        let new = &self.truncations;
        let all = old.keys().chain(new.keys().filter(|frontend| !old.contains_key(frontend)));
        all.filter(|frontend| old.get(frontend) != new.get(frontend)).copied().collect()
    }

    pub fn truncates(&self, frontend: &Address) -> bool {
        self.truncations.contains_key(frontend) || self.without_table.contains(frontend)
    }

    /// Truncates each frontend to its share, and removes the frontends that do not fit at all.
    pub fn fit(
        &self,
        changes: &mut [(Address, Option<Desired>)],
        is_exempt: impl Fn(&Address) -> bool,
    ) {
        let (mut numbering, mut truncated) = (Numbering::new(), HashMap::new());
        let mut evened = HashMap::new();
        for (frontend, change) in changes.iter_mut().filter(|(frontend, _)| !is_exempt(frontend)) {
            if let Some(Desired { backends, .. }) = change
                && self.without_table.contains(frontend)
            {
                let known = evened.entry(numbering.number(backends));
                *backends = known.or_insert_with(|| Rc::new(backends.without_table())).clone();
            }
            match (self.truncations.get(frontend), change.as_mut()) {
                (Some(&Some(share)), Some(Desired { backends, .. })) => {
                    let known = truncated.entry((numbering.number(backends), share));
                    *backends = known.or_insert_with(|| Rc::new(backends.truncated(share))).clone();
                }
                (Some(None), _) => *change = None,
                _ => {}
            }
        }
    }
}

impl Capacity {
    fn divided_by(self, parts: usize) -> Self {
        Self { frontends: self.frontends.div_ceil(parts), backends: self.backends.div_ceil(parts) }
    }
}

/// What one frontend needs. The numbers of its sets are indices into [`Shares`].
struct Demand<'a> {
    frontend: Address,
    service: &'a Service,
    set: usize,
    range_set: usize,
    is_granted: bool,
}

#[derive(Clone, Copy)]
struct Share {
    wanted: usize,
    granted: usize,
}

/// The capacity that each set wants and has got. A set is charged once, however many frontends use
/// it.
#[derive(Default)]
struct Shares {
    sets: Vec<Share>,
    range_sets: Vec<Share>,
    /// For each set that needs a share table, the number of that table and its size in chunks.
    tables: HashMap<usize, (usize, usize)>,
}

fn demands<'a>(planner: &'a Planner, state: &'a State) -> (Vec<Demand<'a>>, Shares) {
    let (mut selections, mut converter) = (Selections::default(), Converter::default());
    let (mut sets, mut range_sets) = (Numbering::new(), Numbering::new());
    let (mut demands, mut shares) = (Vec::new(), Shares::default());
    let note = |shares: &mut Vec<Share>, number, wanted| {
        shares.extend((number == shares.len()).then_some(Share { wanted, granted: 0 }));
        number
    };
    let mut recipes = HashMap::new();
    let mut table_of = |backends: &Backends| {
        let next = recipes.len();
        (*recipes.entry(Recipe::new(backends, &backends.active)).or_insert(next), backends.chunks())
    };
    for frontend in state.frontends() {
        let Some(entry) = planner.entry_among(state, &frontend, &mut selections) else { continue };
        let Desired { backends, ranges, .. } = converter.convert(&entry);
        let (range_count, ranges) = (ranges.len(), Rc::new(ranges));
        let set = note(&mut shares.sets, sets.number(&backends), backends.active.len());
        if backends.needs_a_table() {
            shares.tables.entry(set).or_insert_with(|| table_of(&backends));
        }
        demands.push(Demand {
            frontend,
            service: entry.service,
            set,
            range_set: note(&mut shares.range_sets, range_sets.number(&ranges), range_count),
            is_granted: false,
        });
    }
    (demands, shares)
}

impl Demand<'_> {
    /// Takes as much of the unmet demand as every one of the `budgets` allows, and charges it to
    /// all of them.
    fn take_from(&mut self, budgets: &mut [&mut Capacity], shares: &mut Shares) {
        let (set, range_set) = (&mut shares.sets[self.set], &mut shares.range_sets[self.range_set]);
        let (frontends, ranges) =
            (usize::from(!self.is_granted), range_set.wanted - range_set.granted);
        let left = |room: &&mut Capacity| {
            (room.frontends >= frontends).then(|| room.backends.checked_sub(ranges))?
        };
        let Some(left) = budgets.iter().map(left).min().flatten() else { return };
        let more = left.min(set.wanted - set.granted);
        (self.is_granted, range_set.granted) = (true, range_set.wanted);
        set.granted += more;
        for room in budgets {
            room.frontends -= frontends;
            room.backends -= ranges + more;
        }
    }

    /// The number of backends that the frontend gets, or `None` if it does not fit itself.
    fn granted(&self, shares: &Shares) -> Option<usize> {
        self.is_granted.then_some(shares.sets[self.set].granted)
    }
}

fn sort_by_priority(demands: &mut [Demand]) {
    demands.sort_by_key(|&Demand { service, .. }| {
        let is_ordinary =
            (service.name.as_str() != API_SERVICE, service.name.parts().0 != "kube-system");
        (is_ordinary, service.age_order())
    });
}

fn same_service(a: &Demand, b: &Demand) -> bool {
    a.service.name == b.service.name
}

/// Divides the capacity for share tables in the same two rounds as [`admit`], and returns the
/// frontends that get no table. A table fits whole or not at all.
fn admit_tables(
    demands: &mut [Demand],
    shares: &Shares,
    limit: usize,
) -> (BTreeSet<Address>, Vec<Problem>) {
    let mut waiting = HashMap::<_, _>::from_iter(shares.tables.values().copied());
    if waiting.values().sum::<usize>() <= limit {
        return Default::default();
    }
    sort_by_priority(demands);
    let table_of = |demand: &Demand| shares.tables.get(&demand.set).map(|&(table, _)| table);
    let mut room = limit;
    for (per_service, per_namespace) in [(limit / 4, limit / 2), (limit, limit)] {
        let mut namespaces = HashMap::new();
        for demands in demands.chunk_by(same_service) {
            let namespace = namespaces.entry(demands[0].service.name.parts().0);
            let (namespace, mut own) = (namespace.or_insert(per_namespace), per_service);
            for table in demands.iter().filter_map(table_of) {
                let fits = |chunks: &usize| *chunks <= room.min(own).min(*namespace);
                let Some(chunks) = waiting.get(&table).copied().filter(fits) else { continue };
                waiting.remove(&table);
                (room, own, *namespace) = (room - chunks, own - chunks, *namespace - chunks);
            }
        }
    }
    let is_left_out = |d: &&Demand| table_of(d).is_some_and(|table| waiting.contains_key(&table));
    let problems = demands.chunk_by(same_service).filter_map(|demands| {
        let Demand { frontend, service, .. } = demands.iter().find(is_left_out)?;
        let message = format!(
            "no room for the shares of {frontend}, so it picks evenly at random; raise --max-backends"
        );
        Some(Problem::of_service(service, message))
    });
    (demands.iter().filter(is_left_out).map(|demand| demand.frontend).collect(), problems.collect())
}

/// Shares out the capacity in two rounds. In the first, a Service gets at most a quarter of it and
/// a namespace at most half. The second round hands what is left to those that still need more, so
/// the caps waste no room.
fn admit(
    mut demands: Vec<Demand>,
    mut shares: Shares,
    limits: Capacity,
) -> (Truncations, Vec<Problem>) {
    let slots: usize = shares.sets.iter().chain(&shares.range_sets).map(|set| set.wanted).sum();
    if demands.len() <= limits.frontends && slots <= limits.backends {
        return Default::default();
    }
    sort_by_priority(&mut demands);

    let (mut room, mut namespaces) = (limits, HashMap::new());
    for demands in demands.chunk_by_mut(same_service) {
        let mut share = limits.divided_by(4);
        for demand in demands {
            let namespace = namespaces.entry(demand.service.name.parts().0);
            let namespace = namespace.or_insert(limits.divided_by(2));
            demand.take_from(&mut [&mut room, namespace, &mut share], &mut shares);
        }
    }
    demands.iter_mut().for_each(|demand| demand.take_from(&mut [&mut room], &mut shares));

    demands.retain(|demand| demand.granted(&shares) != Some(shares.sets[demand.set].wanted));
    let problems = demands.chunk_by(same_service).map(|demands| {
        let first @ Demand { frontend, service, set, .. } = &demands[0];
        let (backends, granted) = (shares.sets[*set].wanted, first.granted(&shares));
        let message = match granted {
            None if room.frontends == 0 => format!("no room for {frontend}; raise --max-frontends"),
            _ => {
                let granted = granted.unwrap_or(0);
                format!(
                    "only {granted} of {backends} backends of {frontend} fit; raise --max-backends"
                )
            }
        };
        Problem::of_service(service, message)
    });
    let truncations = demands.iter().map(|demand| (demand.frontend, demand.granted(&shares)));
    (truncations.collect(), problems.collect())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use lb_common::Protocol;

    use super::*;
    use crate::plan::clusters::{for_each_history, planner};

    const LIMITS: Capacity = Capacity { frontends: 4, backends: 10 };

    fn address(port: u16) -> Address {
        Address::new([10, 96, 0, 1].into(), port, Protocol::Tcp)
    }

    fn truncations<const N: usize>(shares: [(u16, Option<usize>); N]) -> Truncations {
        shares.into_iter().map(|(port, share)| (address(port), share)).collect()
    }

    #[test]
    fn while_everything_fits_admission_runs_again_only_after_an_overflow() {
        for (live_slots, has_hit_a_full_map) in [(11, false), (0, true)] {
            let (mut admission, now) = (Admission::new(LIMITS), Instant::now());
            assert_eq!(admission.next_run(now), Some(now));
            admission.record_run(Truncations::new(), now);
            admission.before_changes();
            admission.after_changes(10, false);
            assert_eq!(admission.next_run(now), None);
            admission.after_changes(live_slots, has_hit_a_full_map);
            assert_eq!(admission.next_run(now), Some(now + ADMISSION_INTERVAL));
        }
    }

    #[test]
    fn while_a_frontend_is_truncated_any_change_schedules_admission() {
        let (mut admission, now) = (Admission::new(LIMITS), Instant::now());
        admission.record_run(truncations([(1, None)]), now);
        assert_eq!(admission.next_run(now), None);
        admission.before_changes();
        assert_eq!(admission.next_run(now), Some(now + ADMISSION_INTERVAL));
    }

    #[test]
    fn a_run_returns_only_the_frontends_whose_share_has_changed() {
        let (mut admission, now) = (Admission::new(LIMITS), Instant::now());
        admission.record_run(truncations([(1, Some(2)), (2, Some(2)), (3, None)]), now);
        let changed =
            admission.record_run(truncations([(1, Some(2)), (2, Some(3)), (4, None)]), now);
        assert_eq!(changed, [2, 3, 4].map(address));
    }

    #[test]
    fn a_truncated_frontend_keeps_its_share_of_backends_and_none_that_drain() {
        let mut admission = Admission::new(LIMITS);
        admission.record_run(truncations([(1, Some(1)), (2, None)]), Instant::now());
        let desired = |active: &[u16], draining: &[u16]| {
            let [active, draining] =
                [active, draining].map(|p| p.iter().map(|&p| address(p)).collect());
            let backends = Backends { active, draining, ..Backends::default() }.into();
            Some(Desired { backends, ..Desired::default() })
        };
        let mut changes = [1, 2, 3].map(|port| (address(port), desired(&[81, 82], &[83])));
        admission.fit(&mut changes, |_| false);
        let fitted = changes.map(|(_, desired)| desired);
        assert_eq!(fitted, [desired(&[81], &[]), None, desired(&[81, 82], &[83])]);
    }

    #[test]
    fn admission_stays_within_the_limits_and_wastes_no_room() {
        let (planner, mut truncated_runs) = (planner(), 0);
        for_each_history(|state, _, _, random| {
            let limits = Capacity { frontends: random.usize(1..16), backends: random.usize(1..8) };
            let (demands, shares) = demands(&planner, state);
            let (truncations, problems) = admit(demands, shares, limits);
            assert_eq!(truncations.is_empty(), problems.is_empty());
            let (mut left, mut converter) = (limits, Converter::default());
            let (mut sets, mut range_sets) = (HashSet::new(), HashSet::new());
            for entry in planner.entries(state) {
                let Desired { backends, ranges, .. } = converter.convert(&entry);
                let whole = Some(backends.active.len());
                if let Some(count) = truncations.get(&entry.frontend).copied().unwrap_or(whole) {
                    left.frontends = left.frontends.checked_sub(1).unwrap();
                    let taken = count * usize::from(sets.insert(backends))
                        + ranges.len() * usize::from(range_sets.insert(ranges));
                    left.backends = left.backends.checked_sub(taken).unwrap();
                }
            }
            assert!(truncations.is_empty() || left.frontends == 0 || left.backends == 0);
            truncated_runs += usize::from(!truncations.is_empty());
        });
        assert!(truncated_runs > 100);
    }
}
