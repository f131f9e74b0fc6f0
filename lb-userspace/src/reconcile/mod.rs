//! Brings the kernel in line with the plan.
//!
//! `applier` is the entry point. It plans each dirty frontend, and turns the result into a
//! `desired` state. `admission` cuts that state down if the maps are too small, and `frozen` keeps
//! an old snapshot from overwriting newer entries. `groups` gathers the frontends that want the
//! same backends. `reconciler` then writes the difference to the maps, with `sets` for the
//! backends, `share_tables` for their shares and `range_sets` for the source ranges, while
//! `translations` keeps nftables in step. `retry` schedules another attempt for whatever has
//! failed, and `tally` keeps the connection counts of earlier backends.

mod admission;
mod applier;
mod desired;
mod frozen;
mod groups;
mod range_sets;
mod reconciler;
mod retry;
mod sets;
mod share_tables;
mod tally;
#[cfg(test)]
mod tests;
mod translations;

use std::{io, time::Duration};

pub use admission::Capacity;
pub use applier::Applier;
pub use frozen::Frozen;
pub use reconciler::Reconciler;
pub use share_tables::read_recipe;
pub use tally::{ByTier, Tally};
pub use translations::Translations;

/// The kind of error that means a map is full, which only a higher `--max-…` flag can fix.
const FULL: io::ErrorKind = io::ErrorKind::StorageFull;
/// How long a replaced set or an unused backend id is kept, for the programs that read the frontend
/// just before it changed.
const GRACE_PERIOD: Duration = Duration::from_millis(500);
