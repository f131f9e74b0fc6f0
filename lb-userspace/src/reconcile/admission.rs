//! Admission, which decides who gets the room in the maps when not every Service fits.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use lb_common::Address;

use super::desired::Desired;
use crate::{
    cluster::{API_SERVICE, Problem, Service, State},
    plan::{Entry, Planner},
};

/// Admission plans every frontend, so a node at its limits runs it no more often than this.
const ADMISSION_INTERVAL: Duration = Duration::from_secs(1);

/// A number of frontends, and a number of backends summed over all frontends. A source range counts
/// as a backend.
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
    last_run: Option<Instant>,
    is_requested: bool,
}

impl Admission {
    /// The first run is due at once.
    pub fn new(limits: Capacity) -> Self {
        Self { limits, truncations: Truncations::new(), last_run: None, is_requested: true }
    }

    pub fn next_run(&self, now: Instant) -> Option<Instant> {
        self.is_requested.then(|| self.last_run.map_or(now, |last| last + ADMISSION_INTERVAL))
    }

    /// Call this before writing changes. While some frontend is cut short, any change may free
    /// room.
    pub fn before_changes(&mut self) {
        self.is_requested |= !self.truncations.is_empty();
    }

    /// Call this after writing changes, which may have exceeded the limits.
    pub fn after_changes(&mut self, live_slots: usize, has_hit_a_full_map: bool) {
        self.is_requested |= has_hit_a_full_map || live_slots > self.limits.backends;
    }

    /// Shares out the capacity again. Returns the frontends whose share has changed, and a problem
    /// for each Service that does not fit.
    pub fn run(
        &mut self,
        planner: &Planner,
        state: &State,
        now: Instant,
    ) -> (Vec<Address>, Vec<Problem>) {
        let (truncations, problems) = admit(planner, state, self.limits);
        (self.record_run(truncations, now), problems)
    }

    fn record_run(&mut self, new: Truncations, now: Instant) -> Vec<Address> {
        (self.is_requested, self.last_run) = (false, Some(now));
        let old = std::mem::replace(&mut self.truncations, new);
        let new = &self.truncations;
        let all = old.keys().chain(new.keys().filter(|frontend| !old.contains_key(frontend)));
        all.filter(|frontend| old.get(frontend) != new.get(frontend)).copied().collect()
    }

    pub fn truncates(&self, frontend: &Address) -> bool {
        self.truncations.contains_key(frontend)
    }

    /// Cuts a frontend down to its share. Returns `None` if there is no room for the frontend
    /// itself.
    pub fn fit(&self, frontend: &Address, mut desired: Desired) -> Option<Desired> {
        if let Some(&share) = self.truncations.get(frontend) {
            desired.backends.truncate(share?);
            desired.draining.clear();
        }
        Some(desired)
    }
}

impl Capacity {
    fn divided_by(self, parts: usize) -> Self {
        Self { frontends: self.frontends.div_ceil(parts), backends: self.backends.div_ceil(parts) }
    }
}

struct Demand<'a> {
    frontend: Address,
    service: &'a Service,
    ranges: usize,
    backends: usize,
    granted: Option<usize>,
}

impl<'a> From<Entry<'a>> for Demand<'a> {
    fn from(Entry { frontend, service, source_ranges, selection, .. }: Entry<'a>) -> Self {
        let (ranges, backends) = (source_ranges.len(), selection.backends.len());
        Self { frontend, service, ranges, backends, granted: None }
    }
}

impl Demand<'_> {
    /// Takes as much of the unmet demand as every one of the `budgets` allows, and charges it to
    /// all of them.
    fn take_from(&mut self, budgets: &mut [&mut Capacity]) {
        let frontends = usize::from(self.granted.is_none());
        let ranges = frontends * self.ranges;
        let left = |room: &&mut Capacity| {
            (room.frontends >= frontends).then(|| room.backends.checked_sub(ranges))?
        };
        let Some(left) = budgets.iter().map(left).min().flatten() else { return };
        let more = left.min(self.backends - self.granted.unwrap_or(0));
        *self.granted.get_or_insert(0) += more;
        for room in budgets {
            room.frontends -= frontends;
            room.backends -= ranges + more;
        }
    }
}

/// Shares out the capacity in two rounds. In the first, a Service gets at most a quarter of it and
/// a namespace at most half. The second round hands what is left to those that still need more, so
/// the caps waste no room.
fn admit(planner: &Planner, state: &State, limits: Capacity) -> (Truncations, Vec<Problem>) {
    let frontends = state.frontends();
    let entries = frontends.iter().filter_map(|frontend| planner.entry(state, frontend));
    let mut demands: Vec<_> = entries.map(Demand::from).collect();
    let slots: usize = demands.iter().map(|demand| demand.ranges + demand.backends).sum();
    if demands.len() <= limits.frontends && slots <= limits.backends {
        return Default::default();
    }
    demands.sort_by_key(|&Demand { service, .. }| {
        let is_ordinary =
            (service.name.as_str() != API_SERVICE, service.name.parts().0 != "kube-system");
        (is_ordinary, service.age_order())
    });
    let same_service = |a: &Demand, b: &Demand| a.service.name == b.service.name;

    let (mut room, mut namespaces) = (limits, HashMap::new());
    for demands in demands.chunk_by_mut(same_service) {
        let mut share = limits.divided_by(4);
        for demand in demands {
            let namespace = namespaces.entry(demand.service.name.parts().0);
            let namespace = namespace.or_insert(limits.divided_by(2));
            demand.take_from(&mut [&mut room, namespace, &mut share]);
        }
    }
    demands.iter_mut().for_each(|demand| demand.take_from(&mut [&mut room]));

    demands.retain(|demand| demand.granted != Some(demand.backends));
    let problems = demands.chunk_by(same_service).map(|demands| {
        let Demand { frontend, service, backends, granted, .. } = &demands[0];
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
    (demands.iter().map(|demand| (demand.frontend, demand.granted)).collect(), problems.collect())
}

#[cfg(test)]
mod tests {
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
        let whole = Desired {
            backends: vec![address(81), address(82)],
            draining: vec![address(83)],
            ..Desired::default()
        };
        let part = Desired { backends: vec![address(81)], ..Desired::default() };
        let fitted = [1, 2, 3].map(|port| admission.fit(&address(port), whole.clone()));
        assert_eq!(fitted, [Some(part), None, Some(whole)]);
    }

    #[test]
    fn admission_stays_within_the_limits_and_wastes_no_room() {
        let (planner, mut truncated_runs) = (planner(), 0);
        for_each_history(|state, _, _, random| {
            let limits = Capacity { frontends: random.usize(1..16), backends: random.usize(1..8) };
            let (truncations, problems) = admit(&planner, state, limits);
            assert_eq!(truncations.is_empty(), problems.is_empty());
            let mut left = limits;
            for entry in planner.entries(state) {
                let whole = Some(entry.selection.backends.len());
                if let Some(backends) = truncations.get(&entry.frontend).copied().unwrap_or(whole) {
                    left.frontends = left.frontends.checked_sub(1).unwrap();
                    left.backends =
                        left.backends.checked_sub(backends + entry.source_ranges.len()).unwrap();
                }
            }
            assert!(truncations.is_empty() || left.frontends == 0 || left.backends == 0);
            truncated_runs += usize::from(!truncations.is_empty());
        });
        assert!(truncated_runs > 100);
    }
}
