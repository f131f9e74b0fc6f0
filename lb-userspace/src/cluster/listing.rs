//! Holds a source's first list back until it is complete. Applying a part of it would remove
//! objects that the snapshot has and that are still to be listed.

use std::collections::{BTreeMap, BTreeSet};

use super::{Change, Kind, Name, Object, State};

#[derive(Default)]
pub struct Listing {
    objects: BTreeMap<(Kind, Name), Object>,
    /// The kinds that have been listed. If an optional kind has not, the snapshot's objects of that
    /// kind stay.
    listed_kinds: BTreeSet<Kind>,
}

impl Listing {
    pub fn take(&mut self, change: Change, state: &State) {
        match change {
            Change::Put(object) => {
                // Most objects equal the snapshot's, so sharing those saves memory.
                let (kind, name) = object.id();
                let object =
                    state.object(kind, name).filter(|same| *same == object).unwrap_or(object);
                let (kind, name) = object.id();
                self.objects.insert((kind, name.clone()), object);
            }
            Change::Remove(kind, name) => _ = self.objects.remove(&(kind, name)),
            Change::KeepOnly(kind, listed) => {
                self.listed_kinds.insert(kind);
                self.objects.retain(|(other, name), _| *other != kind || listed.contains(name));
            }
            Change::Addresses(_) => {}
        }
    }

    /// Changes that turn any state into the one that was listed.
    pub fn into_changes(self) -> impl Iterator<Item = Change> {
        let names =
            |kind| self.objects.keys().filter(|id| id.0 == kind).map(|id| id.1.clone()).collect();
        let is_listed = |kind: &Kind| !kind.is_optional() || self.listed_kinds.contains(kind);
        let kinds = Kind::ALL.into_iter().filter(is_listed);
        let removals = Vec::from_iter(kinds.map(|kind| Change::KeepOnly(kind, names(kind))));
        removals.into_iter().chain(self.objects.into_values().map(Change::Put))
    }
}
