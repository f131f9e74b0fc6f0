//! Turns weights and tier percentages into each backend's share of the new connections.
//!
//! All arithmetic is on whole numbers, so that every node comes to exactly the same result.

use lb_common::{Address, Frontend};

use super::select::Selection;
use crate::cluster::{Step, Tier};

/// The number of parts into which one percent is divided among a tier's backends. A hundred times
/// this number fits in 32 bits.
const PERCENT: u64 = 1 << 25;

/// The tiers that take new connections, each with its percentage of them.
pub type Split<'a> = Vec<(&'a Tier, u8)>;

/// Shares 100% out among the tiers that have backends, which are given in order. A tier takes all
/// that is left if it has no percentage, or if it is the last.
pub(super) fn split<'a>(with_backends: impl Iterator<Item = Step<'a>>) -> Split<'a> {
    let (mut steps, mut split, mut left) = (with_backends.peekable(), Vec::new(), 100);
    while left > 0
        && let Some(Step { tier, percent }) = steps.next()
    {
        let taken = percent.filter(|&p| p < left && steps.peek().is_some()).unwrap_or(left);
        split.extend((taken > 0).then_some((tier, taken)));
        left -= taken;
    }
    split
}

impl Selection<'_> {
    /// The backends' shares, as numbers in the right proportions that have no common divisor. The
    /// list is empty if all shares are equal.
    pub fn relative_shares(&self) -> Vec<u32> {
        if self.split.len() < 2 && self.backends.is_sorted_by(|a, b| a.weight == b.weight) {
            return Vec::new();
        }
        let mut shares = Vec::from_iter(self.backends.iter().map(|backend| backend.weight));
        for &(tier, percent) in self.split.iter().filter(|_| self.split.len() > 1) {
            let in_tier = || self.backends.iter().enumerate().filter(|(_, b)| b.tier == Some(tier));
            let total: u64 = in_tier().map(|(_, backend)| u64::from(backend.weight)).sum();
            for (index, backend) in in_tier() {
                let share = u64::from(percent) * PERCENT * u64::from(backend.weight) / total;
                shares[index] = share.max(1) as u32;
            }
        }
        reduced(shares)
    }

    /// The part of [`Frontend::WHOLE`] that the backends outside this node's pool take. It is zero
    /// or the whole only if all backends are on one side.
    pub(super) fn share_outside_pool(&self) -> u16 {
        match self.backends.iter().filter(|backend| !backend.is_in_pool).count() {
            0 => return 0,
            count if count == self.backends.len() => return Frontend::WHOLE,
            _ => {}
        }
        let (shares, mut sums) = (self.relative_shares(), [0, 0]);
        for (index, backend) in self.backends.iter().enumerate() {
            sums[usize::from(backend.is_in_pool)] += shares.get(index).map_or(1, |&s| u64::from(s));
        }
        let (outside, total) = (sums[0], sums[0] + sums[1]);
        let share = (outside * u64::from(Frontend::WHOLE) + total / 2) / total;
        (share as u16).clamp(1, Frontend::WHOLE - 1)
    }
}

/// Divides shares by their greatest common divisor. Returns an empty list if they are all equal.
pub fn reduced(mut shares: Vec<u32>) -> Vec<u32> {
    if shares.is_sorted_by(|a, b| a == b) {
        return Vec::new();
    }
    let divisor = shares.iter().copied().fold(0, greatest_common_divisor);
    shares.iter_mut().for_each(|share| *share /= divisor);
    shares
}

/// Sorts backends that are in the order of their `shares`, and returns their [`reduced`] shares in
/// the new order. Shares that do not match the backends in number count as equal.
pub fn sort_with_shares(backends: &mut Vec<Address>, shares: &[u32]) -> Vec<u32> {
    if shares.len() != backends.len() {
        backends.sort_unstable();
        return Vec::new();
    }
    let mut pairs = Vec::from_iter(backends.drain(..).zip(shares.iter().copied()));
    pairs.sort_unstable();
    backends.extend(pairs.iter().map(|&(backend, _)| backend));
    reduced(pairs.into_iter().map(|(_, share)| share).collect())
}

fn greatest_common_divisor(a: u32, b: u32) -> u32 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

/// Turns relative shares, or an empty list for equal ones, into `count` fractions of one.
pub fn fractions(shares: &[u32], count: usize) -> impl Iterator<Item = f64> {
    let total: f64 = shares.iter().copied().map(f64::from).sum();
    (0..count).map(move |index| {
        shares.get(index).map_or(1.0 / count as f64, |&share| f64::from(share) / total)
    })
}
