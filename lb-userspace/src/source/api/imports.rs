//! Whether to watch ServiceImports. Most clusters lack the resource, and must not pay for it.

use std::collections::HashSet;

use crate::cluster::{Change, Kind, Name, Object};

#[derive(Default)]
pub struct Imports {
    /// `None` until the server has said whether it serves them.
    pub are_served: Option<bool>,
    /// The first request has been answered, or has failed.
    pub is_asked: bool,
    /// A controller makes these only where the resource exists, or is about to.
    slices: HashSet<Name>,
}

impl Imports {
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Put(Object::Slice(slice)) if slice.imported.is_some() => {
                self.slices.insert(slice.name.clone());
            }
            Change::Put(Object::Slice(slice)) => _ = self.slices.remove(&slice.name),
            Change::Remove(Kind::Slice, name) => _ = self.slices.remove(name),
            Change::KeepOnly(Kind::Slice, kept) => self.slices.retain(|name| kept.contains(name)),
            _ => {}
        }
    }

    pub fn are_expected(&self) -> bool {
        !self.slices.is_empty()
    }

    pub fn are_wanted(&self) -> bool {
        self.are_served != Some(false) || self.are_expected()
    }
}
