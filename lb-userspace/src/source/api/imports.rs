//! Whether to watch ServiceImports. Most clusters lack the resource, and must not pay for it.

use std::collections::HashSet;

use crate::cluster::{Change, Kind, Name, Object, Problem, Severity};

#[derive(Default)]
pub struct Imports {
    /// `None` until the server has said whether it serves them.
    pub are_served: Option<bool>,
    /// The first request has been answered, or has failed.
    pub is_asked: bool,
    /// Why they are not served, as last reported.
    fault: Option<String>,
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

    pub fn note_listed(&mut self) {
        (self.are_served, self.is_asked, self.fault) = (Some(true), true, None);
    }

    /// It is no outage, and no news in a cluster that imports nothing.
    pub fn note_fault(&mut self, reason: String) -> Option<Problem> {
        self.is_asked = true;
        if !self.are_expected() || self.fault.as_ref() == Some(&reason) {
            return None;
        }
        let message = format!("cannot watch ServiceImports: {}", self.fault.insert(reason));
        let (file, object, field) = (None, None, None);
        Some(Problem { severity: Severity::Warning, file, object, field, message })
    }

    pub fn are_expected(&self) -> bool {
        !self.slices.is_empty()
    }

    pub fn are_wanted(&self) -> bool {
        self.are_served != Some(false) || self.are_expected()
    }
}
