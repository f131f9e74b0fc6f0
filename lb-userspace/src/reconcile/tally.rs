//! Connections by tier. A frontend's entry counts only its own, so those of replaced ones are here.

use std::collections::HashMap;

use lb_common::{Address, Frontend};

/// In the order of [`Frontend::TIERS`].
pub type ByTier = [u64; Frontend::TIERS.len()];

#[derive(Default)]
pub struct Tally {
    /// Only of frontends that have had a connection.
    by_frontend: HashMap<Address, ByTier>,
    /// Of all, also those that have gone.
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
