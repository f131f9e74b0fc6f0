//! Sorts a batch of changes into groups, so that the work for a set of backends is done once,
//! however many frontends share it.

use lb_common::Address;

use super::desired::{Backends, Desired, Numbering};

pub enum Group<'a> {
    Removal(Address),
    /// The frontends that want these backends.
    Sharing(&'a Backends, Vec<(Address, &'a Desired)>),
}

/// A group takes the place of its first frontend, and keeps the order of its frontends.
pub fn group_by_backends(changes: &[(Address, Option<Desired>)]) -> Vec<Group<'_>> {
    let (mut numbering, mut positions, mut groups) = (Numbering::new(), Vec::new(), Vec::new());
    for (address, desired) in changes {
        let Some(desired) = desired else {
            groups.push(Group::Removal(*address));
            continue;
        };
        let number = numbering.number(&desired.backends);
        if number == positions.len() {
            positions.push(groups.len());
            groups.push(Group::Sharing(&desired.backends, Vec::with_capacity(1)));
        }
        if let Group::Sharing(_, frontends) = &mut groups[positions[number]] {
            frontends.push((*address, desired));
        }
    }
    groups
}
