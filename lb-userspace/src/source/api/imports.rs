//! Decides whether to watch ServiceImports.
//!
//! Most clusters do not have that resource, and they should not get a stream of failing requests
//! for it. After a refusal, the agent asks again only once an imported EndpointSlice exists.

use std::collections::HashSet;

use crate::cluster::{Change, Kind, Name, Object, Problem, Severity};

/// What the agent knows about whether the server serves ServiceImports.
#[derive(Clone, Copy, Default, PartialEq)]
enum Availability {
    /// The first request has had no result yet, and the first plan waits for that result.
    #[default]
    Pending,
    /// The first request has failed or is slow. The agent keeps asking, but no longer waits.
    Unknown,
    /// The server has listed ServiceImports.
    Served,
    /// The server has answered 403 or 404.
    NotServed,
}

#[derive(Default)]
pub struct Imports {
    availability: Availability,
    /// The error that was last reported, so that the same one is not reported twice in a row.
    last_error: Option<String>,
    /// The EndpointSlices that belong to ServiceImports. A controller creates such slices only in
    /// a cluster that has the resource, or is about to get it.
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
        (self.availability, self.last_error) = (Availability::Served, None);
    }

    pub fn note_not_served(&mut self) {
        self.availability = Availability::NotServed;
    }

    /// Returns the warning to report, if any. A failed request for ServiceImports never counts as
    /// an outage, and it is not worth a warning in a cluster that imports nothing.
    pub fn note_error(&mut self, reason: String) -> Option<Problem> {
        self.stop_waiting();
        if self.slices.is_empty() || self.last_error.as_ref() == Some(&reason) {
            return None;
        }
        let message = format!("cannot watch ServiceImports: {}", self.last_error.insert(reason));
        let (file, object, field) = (None, None, None);
        Some(Problem { severity: Severity::Warning, file, object, field, message })
    }

    pub fn is_pending(&self) -> bool {
        self.availability == Availability::Pending
    }

    /// Lets the first plan go ahead without ServiceImports.
    pub fn stop_waiting(&mut self) {
        if self.is_pending() {
            self.availability = Availability::Unknown;
        }
    }

    pub fn should_watch(&self) -> bool {
        self.availability != Availability::NotServed || !self.slices.is_empty()
    }
}
