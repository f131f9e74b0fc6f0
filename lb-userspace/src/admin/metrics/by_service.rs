//! Counts connections by Service, with a bounded number of series.
//!
//! Each scrape adds the connections since the last one to their Service's counter if that Service
//! is listed, and otherwise to a common counter. So no counter goes down when a Service loses a
//! frontend or its place in the list, and the rates add up to the node's.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    time::{Duration, Instant},
};

use lb_common::{Address, Counts};

use crate::cluster::Name;

const MAX_LISTED: usize = 32;
/// How often a busier Service can take another's place. It is long enough for a rate to be taken.
const RANKING_INTERVAL: Duration = Duration::from_secs(15 * 60);
/// The label of the common counter. A Service's label has a slash, so it cannot be this.
const OTHER: &str = "other";

pub type ByDestination = [u64; Counts::DESTINATIONS.len()];
/// The connections so far of each frontend that has had one, by its address and Service port.
type Frontends = HashMap<(Address, u64), ByDestination>;

#[derive(Default)]
pub struct ByService {
    /// The counts at the last scrape, and the time of the last ranking. The first scrape only fills
    /// this in, so that the counters start from zero.
    last: Option<(Frontends, Instant)>,
    /// A Service that leaves the list keeps its counter, to go on from there if it returns.
    services: BTreeMap<Name, Service>,
    other: ByDestination,
}

#[derive(Default)]
struct Service {
    counts: ByDestination,
    since_ranking: u64,
    is_listed: bool,
}

impl ByService {
    pub fn update(
        &mut self,
        frontends: Frontends,
        service_of: &dyn Fn(&Address) -> Option<Name>,
        now: Instant,
    ) {
        let Some((last, mut ranked_at)) = self.last.take() else {
            self.last = Some((frontends, now));
            return;
        };
        let mut news = BTreeMap::<_, ByDestination>::new();
        for (key, counts) in &frontends {
            let before = last.get(key).copied().unwrap_or_default();
            let new = std::array::from_fn(|index| counts[index].saturating_sub(before[index]));
            add(
                service_of(&key.0).map_or(&mut self.other, |name| news.entry(name).or_default()),
                new,
            );
        }
        self.services.retain(|name, _| news.contains_key(name));
        for (name, new) in &news {
            self.services.entry(name.clone()).or_default().since_ranking += new.iter().sum::<u64>();
        }
        let is_due = now.duration_since(ranked_at) >= RANKING_INTERVAL;
        self.rank(is_due);
        if is_due {
            self.services.values_mut().for_each(|service| service.since_ranking = 0);
            ranked_at = now;
        }
        // Both maps have the same keys at this point, so they can be zipped.
        for (service, new) in self.services.values_mut().zip(news.into_values()) {
            add(if service.is_listed { &mut service.counts } else { &mut self.other }, new);
        }
        self.last = Some((frontends, ranked_at));
    }

    /// Gives the free places to the busiest Services, or all places if `displaces` is set.
    fn rank(&mut self, displaces: bool) {
        let mut ranked = Vec::from_iter(self.services.values_mut());
        ranked.retain(|service| service.is_listed || service.since_ranking > 0);
        ranked.sort_by_key(|s| Reverse((s.is_listed && !displaces, s.since_ranking, s.is_listed)));
        for (place, service) in ranked.into_iter().enumerate() {
            service.is_listed = place < MAX_LISTED;
        }
    }

    /// Each counter, with its label.
    pub fn series(&self) -> impl Iterator<Item = (&str, ByDestination)> {
        let listed = self.services.iter().filter(|(_, service)| service.is_listed);
        listed.map(|(name, service)| (name.as_str(), service.counts)).chain([(OTHER, self.other)])
    }
}

fn add(counts: &mut ByDestination, new: ByDestination) {
    counts.iter_mut().zip(new).for_each(|(count, new)| *count += new);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each Service has the frontends whose ports end in its number.
    fn scrape(counter: &mut ByService, counts: &BTreeMap<u16, u64>, now: Instant) -> Series {
        let frontend =
            |(&port, &count)| ((Address { port, ..Address::default() }, 0), [count, 0, 0]);
        let service_of = |at: &Address| Some(Name::namespaced("a", &(at.port % 100).to_string()));
        counter.update(counts.iter().map(frontend).collect(), &service_of, now);
        counter.series().map(|(name, counts)| (name.into(), counts[0])).collect()
    }

    type Series = BTreeMap<String, u64>;

    #[test]
    fn the_counters_are_bounded_never_go_down_and_rise_by_the_new_connections() {
        let (mut random, mut now) = (fastrand::Rng::with_seed(1), Instant::now());
        let mut counts = BTreeMap::from_iter((0..200).map(|port| (port, 7)));
        let mut counter = ByService::default();
        let mut seen = scrape(&mut counter, &counts, now);
        for _ in 0..500 {
            now += Duration::from_secs(random.u64(..300));
            // A Service's second frontend comes and goes.
            let gone = random.u16(100..200);
            counts.remove(&gone);
            let ports = Vec::from_iter((0..20).map(|_| random.u16(..200)).filter(|&p| p != gone));
            ports.iter().for_each(|&port| *counts.entry(port).or_default() += 1);
            let series = scrape(&mut counter, &counts, now);
            assert!(series.len() <= MAX_LISTED + 1);
            let rise = |(name, count): (String, u64)| {
                count.checked_sub(seen.insert(name, count).unwrap_or(0)).unwrap()
            };
            assert_eq!(series.into_iter().map(rise).sum::<u64>(), ports.len() as u64);
        }
    }

    #[test]
    fn a_busy_service_gets_a_place_at_the_next_ranking_and_a_deleted_one_frees_its_place() {
        let (mut counter, start) = (ByService::default(), Instant::now());
        scrape(&mut counter, &BTreeMap::new(), start);
        let mut counts = BTreeMap::from_iter((0..MAX_LISTED as u16).map(|port| (port, 1)));
        scrape(&mut counter, &counts, start);
        counts.insert(99, 1000);
        assert_eq!(scrape(&mut counter, &counts, start)[OTHER], 1000);
        counts.insert(99, 1005);
        let later = start + RANKING_INTERVAL;
        assert_eq!(scrape(&mut counter, &counts, later)["a/99"], 5);

        counts.remove(&99);
        counts.insert(98, 3);
        let series = scrape(&mut counter, &counts, later);
        assert_eq!((series.get("a/99"), series["a/98"]), (None, 3));
    }
}
