//! Who gets the room in the maps when there is not enough for all.

use std::collections::{BTreeMap, HashMap};

use lb_common::Address;

use super::{Entry, Planner};
use crate::cluster::{API_SERVICE, Problem, Service, State};

/// Frontends, and backends summed over the frontends. A source range counts as a backend.
#[derive(Clone, Copy, Debug, Default)]
pub struct Room {
    pub frontends: usize,
    pub backends: usize,
}

/// Each frontend that does not get all that it needs, with the number of its backends that fit,
/// or `None` if it does not fit itself.
pub type Cuts = BTreeMap<Address, Option<usize>>;

impl Room {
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
    fn take_from(&mut self, rooms: &mut [&mut Room]) {
        let frontends = usize::from(self.granted.is_none());
        let ranges = frontends * self.ranges;
        let left = |room: &&mut Room| {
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

impl Planner {
    /// In a first round a Service gets at most a quarter of the room, and a namespace half. What is
    /// left then goes to whoever lacks more, so the shares cost nothing while all fits.
    pub fn admit(&self, state: &State, limits: Room) -> (Cuts, Vec<Problem>) {
        let frontends = state.frontends();
        let entries = frontends.iter().filter_map(|frontend| self.entry(state, frontend));
        let mut demands: Vec<_> = entries.map(Demand::from).collect();
        let slots: usize = demands.iter().map(|demand| demand.ranges + demand.backends).sum();
        if demands.len() <= limits.frontends && slots <= limits.backends {
            return Default::default();
        }
        demands.sort_by_key(|&Demand { service, .. }| {
            let is_ordinary =
                (service.name.as_str() != API_SERVICE, service.name.parts().0 != "kube-system");
            (is_ordinary, service.seniority())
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
                    format!("only {granted} of {backends} backends of {frontend} fit; raise --max-backends")
                }
            };
            Problem::of_service(service, message)
        });
        (
            demands.iter().map(|demand| (demand.frontend, demand.granted)).collect(),
            problems.collect(),
        )
    }
}
