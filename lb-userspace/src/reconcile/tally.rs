//! Counts connections by tier. A frontend's entry starts counting from zero each time its
//! tier changes, so the earlier counts are added up here.

use std::collections::HashMap;

use lb_common::{Address, Frontend, TierPercentages};

/// A count for each tier, in the order of [`Frontend::TIERS`].
pub type ByTier = [u64; Frontend::TIERS.len()];

#[derive(Default)]
pub struct Tally {
    /// Only the frontends that have had a connection are listed.
    by_frontend: HashMap<Address, ByTier>,
    /// The sum over all frontends, including those that have been removed.
    pub total: ByTier,
}

impl Tally {
    pub fn add(counts: &mut ByTier, entry: &Frontend) {
        let (mut left, mut percent_left) = (entry.connections, 100_u64);
        // Each tier takes its part of what the earlier ones have left. Unlike rounding each part by
        // itself, that never makes a count go down as the total grows.
        for (count, percent) in counts.iter_mut().zip(percentages(entry).map(u64::from)) {
            let part = (left.saturating_mul(percent) + percent_left / 2).checked_div(percent_left);
            let part = part.unwrap_or(0).min(left);
            *count += part;
            (left, percent_left) = (left - part, percent_left.saturating_sub(percent));
        }
        if let Some(count) = counts.get_mut(usize::from(entry.tier)) {
            *count += left;
        }
    }

    /// Whether two entries' connections go to the same tiers, so that one count can serve both.
    pub(super) fn counts_alike(a: &Frontend, b: &Frontend) -> bool {
        a.tier == b.tier && percentages(a) == percentages(b)
    }

    pub(super) fn close(&mut self, frontend: &Address, old: &Frontend, is_same_service: bool) {
        Self::add(&mut self.total, old);
        if !is_same_service {
            self.by_frontend.remove(frontend);
        } else if old.connections > 0 {
            Self::add(self.by_frontend.entry(*frontend).or_default(), old);
        }
    }

    pub fn of(&self, frontend: &Address) -> Option<&ByTier> {
        self.by_frontend.get(frontend)
    }
}

/// The kernel keeps one count for a frontend. Only random picks follow the percentages, so the
/// connections of any other frontend with several tiers stay under `mixed`.
fn percentages(entry: &Frontend) -> TierPercentages {
    let is_random = entry.affinity_seconds == 0 && entry.is_hashed == 0;
    if is_random { entry.tier_percentages } else { TierPercentages::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_is_divided_among_tiers_so_that_none_ever_goes_down() {
        let entry = Frontend {
            tier: 8,
            tier_percentages: [0, 70, 17, 0, 0, 13, 0, 0],
            ..Frontend::default()
        };
        let mut last = ByTier::default();
        for connections in 0..=1000 {
            let mut counts = ByTier::default();
            Tally::add(&mut counts, &Frontend { connections, ..entry });
            assert_eq!(counts.iter().sum::<u64>(), connections);
            assert!(counts.iter().zip(last).all(|(&now, before)| now >= before));
            last = counts;
        }
        assert_eq!(last, [0, 700, 170, 0, 0, 130, 0, 0, 0]);
        Tally::add(&mut last, &Frontend { connections: 5, is_hashed: 1, ..entry });
        assert_eq!(last[8], 5);
    }
}
