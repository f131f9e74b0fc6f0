//! Counts connections by tier, and by whether they leave the pool.
//!
//! The kernel keeps one count for each frontend, which is divided here by the backends' shares.
//! That count starts from zero each time the shares change, so the earlier counts are added up in a
//! pinned map, where the next agent finds them.

use std::io;

use lb_common::{Address, Counts, Frontend, TierPercentages};

use crate::datapath::{Map, PinnedStore};

/// A count for each tier, in the order of [`Frontend::TIERS`].
pub type ByTier = [u64; Frontend::TIERS.len()];

/// The keys of the sums over all frontends. No frontend has the protocol 0.
const TOTAL: Address = Address { ip: [0; 16], port: 0, protocol: 0, scope: 0 };
const REPORTED: Address = Address { port: 1, ..TOTAL };

/// The store lists only the frontends that have had a connection. [`TOTAL`] includes those that
/// have been removed, and [`REPORTED`] is what [`Tally::report`] has last returned.
#[derive(Default)]
pub struct Tally(PinnedStore<Address, Counts>);

impl Tally {
    /// Drops the counts of the frontends that the kernel no longer has for the same Service port.
    pub(super) fn load(
        mut store: PinnedStore<Address, Counts>,
        frontends: &dyn Map<Address, Frontend>,
    ) -> io::Result<Self> {
        let mut kept = store.entries().clone();
        for (key, counts) in store.entries() {
            if frontends.get(key)?.is_none_or(|entry| entry.service_port != counts.service_port) {
                kept.remove(key);
            }
        }
        // The sums are written at once, so that they have their places if the map fills up.
        let sum = |key| (key, store.entries().get(&key).copied().unwrap_or_default());
        kept.extend([TOTAL, REPORTED].map(sum));
        store.set_all(&kept);
        Ok(Self(store))
    }

    /// Adds the connections that the kernel has counted for an entry.
    pub fn add(counts: &mut Counts, entry: &Frontend) {
        let (mut left, mut percent_left) = (entry.connections, 100_u64);
        // Each tier takes its part of what the earlier ones have left. Unlike rounding each part by
        // itself, that never makes a count go down as the total grows.
        for (count, percent) in
            counts.by_tier[1..].iter_mut().zip(percentages(entry).map(u64::from))
        {
            let part = (left.saturating_mul(percent) + percent_left / 2).checked_div(percent_left);
            let part = part.unwrap_or(0).min(left);
            *count += part;
            (left, percent_left) = (left - part, percent_left.saturating_sub(percent));
        }
        if let Some(count) = counts.by_tier.get_mut(usize::from(entry.tier)) {
            *count += left;
        }
        for (count, share) in counts.by_destination.iter_mut().zip(destinations(entry)) {
            *count = count.saturating_add(entry.connections.saturating_mul(share.into()));
        }
    }

    /// Whether two entries' connections are divided alike, so that one count can serve both.
    pub(super) fn counts_alike(a: &Frontend, b: &Frontend) -> bool {
        a.tier == b.tier && percentages(a) == percentages(b) && destinations(a) == destinations(b)
    }

    pub(super) fn close(&mut self, frontend: &Address, old: &Frontend, is_same_service: bool) {
        if old.connections > 0 {
            self.add_to(TOTAL, &Frontend { service_port: 0, ..*old });
        }
        if !is_same_service {
            self.0.set(*frontend, None);
        } else if old.connections > 0 {
            self.add_to(*frontend, old);
        }
    }

    fn add_to(&mut self, key: Address, entry: &Frontend) {
        let mut counts = Counts { service_port: entry.service_port, ..self.earlier(&key) };
        Self::add(&mut counts, entry);
        self.0.set(key, Some(counts));
    }

    /// The frontend's connections from before its entry started its count.
    pub fn earlier(&self, frontend: &Address) -> Counts {
        self.0.entries().get(frontend).copied().unwrap_or_default()
    }

    /// All connections since the boot that no entry counts any longer.
    pub fn closed(&self) -> Counts {
        self.earlier(&TOTAL)
    }

    pub fn of(&self, frontend: &Address) -> Option<&ByTier> {
        self.0.entries().get(frontend).map(|counts| &counts.by_tier)
    }

    /// Takes the sum of what the kernel counts now, and returns all connections since the boot.
    ///
    /// The kernel's counts can be lost, as when another tool flushes nftables. Prometheus would
    /// take the lower sum for a reset followed by a burst, so the loss is made up for here.
    pub fn report(&mut self, mut current: Counts) -> Counts {
        let (mut total, mut reported) = (self.closed(), self.reported());
        for ((total, reported), current) in
            numbers(&mut total).zip(numbers(&mut reported)).zip(numbers(&mut current))
        {
            *total = reported.saturating_sub(*current).max(*total);
            *reported = total.saturating_add(*current);
        }
        self.0.set(TOTAL, Some(total));
        self.0.set(REPORTED, Some(reported));
        reported
    }

    /// What [`Self::report`] has last returned, to this agent or to an earlier one.
    pub fn reported(&self) -> Counts {
        self.earlier(&REPORTED)
    }
}

fn numbers(counts: &mut Counts) -> impl Iterator<Item = &mut u64> {
    counts.by_tier.iter_mut().chain(&mut counts.by_destination)
}

/// Only random picks follow the shares. With affinity or `client-hash`, one busy client can
/// outweigh all others.
fn is_random(entry: &Frontend) -> bool {
    entry.affinity_seconds == 0 && entry.is_hashed == 0
}

/// The percentages by which the entry's connections are divided among tiers. If all are zero, the
/// connections are counted under the entry's own tier, which may be `mixed`.
fn percentages(entry: &Frontend) -> TierPercentages {
    if is_random(entry) { entry.tier_percentages } else { TierPercentages::default() }
}

/// The part of [`Frontend::WHOLE`] for each of [`Counts::DESTINATIONS`].
fn destinations(entry: &Frontend) -> [u16; 3] {
    match entry.outside_pool {
        1..Frontend::WHOLE if !is_random(entry) => [0, 0, Frontend::WHOLE],
        outside => [Frontend::WHOLE.saturating_sub(outside), outside, 0],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn counts_of(entry: Frontend) -> Counts {
        let mut counts = Counts::default();
        Tally::add(&mut counts, &entry);
        counts
    }

    #[test]
    fn a_count_is_divided_among_tiers_so_that_none_ever_goes_down() {
        let entry =
            Frontend { tier: 8, tier_percentages: [70, 17, 0, 0, 13, 0], ..Frontend::default() };
        let mut last = ByTier::default();
        for connections in 0..=1000 {
            let counts = counts_of(Frontend { connections, ..entry }).by_tier;
            assert_eq!(counts.iter().sum::<u64>(), connections);
            assert!(counts.iter().zip(last).all(|(&now, before)| now >= before));
            last = counts;
        }
        assert_eq!(last, [0, 700, 170, 0, 0, 130, 0, 0, 0]);
        assert_eq!(counts_of(Frontend { connections: 5, is_hashed: 1, ..entry }).by_tier[8], 5);
    }

    #[test]
    fn sticky_clients_have_a_destination_only_if_all_backends_are_on_one_side() {
        for (outside_pool, affinity_seconds, wanted) in [
            (2500, 0, [15_000, 5_000, 0]),
            (2500, 60, [0, 0, 20_000]),
            (0, 60, [20_000, 0, 0]),
            (Frontend::WHOLE, 60, [0, 20_000, 0]),
        ] {
            let entry =
                Frontend { connections: 2, outside_pool, affinity_seconds, ..Frontend::default() };
            assert_eq!(counts_of(entry).by_destination, wanted);
        }
    }

    #[test]
    fn the_reported_sum_goes_on_from_where_it_was_after_the_kernel_loses_a_count() {
        let entry = |connections| Frontend { connections, tier: 1, ..Frontend::default() };
        let mut tally = Tally::default();
        tally.close(&Address { protocol: 6, ..TOTAL }, &entry(10), false);
        let reports = [5, 0, 2].map(|count| tally.report(counts_of(entry(count))).by_tier[1]);
        assert_eq!(reports, [15, 15, 17]);
    }
}
