//! Counts connections by tier. A frontend's entry starts counting from zero each time its
//! tier changes, so the earlier counts are added up here.

use std::collections::HashMap;

use lb_common::{Address, Frontend};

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
        if let Some(count) = counts.get_mut(usize::from(entry.tier)) {
            *count += entry.connections;
        }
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
