//! Who gets the room in the maps when there is not enough for all.

use std::collections::{BTreeMap, HashMap};

use lb_common::Address;

use crate::{
    cluster::{API_SERVICE, Problem, Service, State},
    plan::{Entry, Planner},
};

/// Frontends, and backends summed over the frontends. A source range counts as a backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Capacity {
    pub frontends: usize,
    pub backends: usize,
}

/// Each frontend that does not get all that it needs, with the number of its backends that fit,
/// or `None` if it does not fit itself.
pub type Truncations = BTreeMap<Address, Option<usize>>;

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
    /// Takes as much of what it lacks as all of `rooms` have.
    fn take_from(&mut self, rooms: &mut [&mut Capacity]) {
        let frontends = usize::from(self.granted.is_none());
        let ranges = frontends * self.ranges;
        let left = |room: &&mut Capacity| {
            (room.frontends >= frontends).then(|| room.backends.checked_sub(ranges))?
        };
        let Some(left) = rooms.iter().map(left).min().flatten() else { return };
        let more = left.min(self.backends - self.granted.unwrap_or(0));
        *self.granted.get_or_insert(0) += more;
        for room in rooms {
            room.frontends -= frontends;
            room.backends -= ranges + more;
        }
    }
}

/// In a first round a Service gets at most a quarter of the room, and a namespace half. What is
/// left then goes to whoever lacks more, so the shares cost nothing while all fits.
pub fn admit(planner: &Planner, state: &State, limits: Capacity) -> (Truncations, Vec<Problem>) {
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
    use super::*;
    use crate::plan::clusters::{for_each_history, planner};

    #[test]
    fn admission_stays_within_the_limits_and_wastes_no_room() {
        let (planner, mut pressed) = (planner(), 0);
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
            pressed += usize::from(!truncations.is_empty());
        });
        assert!(pressed > 100);
    }
}
