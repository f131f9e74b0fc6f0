//! Keeps a pool from serving a Service to which the controller will give no status.
//!
//! Where statuses name positions, a Service may have settled at an address other than the one at
//! its position. A controller that has restarted does not know that, and may count an address as
//! taken although it is free in the pool. A Service that got that address would never have it
//! recorded, and the next Service's status would take it.

use super::{Applicant, Assignments, Outcome, Refusal};
use crate::cluster::Name;

/// Removes the applicants that have no status and would get no address by the statuses alone, and
/// returns their outcomes. `by_the_statuses` allocates without any assignments.
pub fn take_vetoed<'a, 't>(
    applicants: &mut Vec<Applicant<'a>>,
    tables: impl Iterator<Item = &'t Assignments> + Clone,
    by_the_statuses: impl FnOnce(&[Applicant<'a>]) -> Vec<Outcome>,
) -> Vec<(Name, Outcome)> {
    let has_position = |one: &Applicant| one.position(true).or(one.position(false)).is_some();
    let is_new = |one: &Applicant| {
        let mut assignments = tables.clone().flat_map(|table| table.list.iter());
        one.request.recorded.places.is_empty() && !assignments.any(|a| one.awaits_a_status_for(a))
    };
    if !applicants.iter().any(has_position) || !applicants.iter().any(is_new) {
        return Vec::new();
    }
    let (mut outcomes, mut vetoed) = (by_the_statuses(applicants).into_iter(), Vec::new());
    applicants.retain(|one| {
        let is_short = |outcome: &Outcome| {
            outcome.ips.is_empty()
                && outcome
                    .refusals
                    .iter()
                    .any(|why| matches!(why, Refusal::Taken(..) | Refusal::Full(..)))
        };
        let outcome = outcomes.next().filter(|outcome| is_short(outcome) && is_new(one));
        let stays = outcome.is_none();
        vetoed.extend(outcome.map(|outcome| (one.service.name.clone(), outcome)));
        stays
    });
    vetoed
}
