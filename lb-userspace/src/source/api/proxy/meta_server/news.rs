//! Picks the real changes out of a MetaServer watch.
//!
//! A watch replays the whole store, which keeps every object that was deleted during an outage, and
//! then sends whatever the store lacked. Only an event that is newer than the list is a change.

use std::collections::HashMap;

use crate::{
    cluster::{Kind, Name},
    source::{
        api::{
            watch::Event,
            wire::{Action, WatchEvent},
        },
        decode::decode,
    },
};

pub struct News {
    kind: Kind,
    /// Events up to this `resourceVersion` are dropped. It is the list's version, or, until the
    /// list ends, a version from before the watch was opened.
    floor: u64,
    /// The latest version of each object that has changed since, or has been deleted.
    latest: HashMap<Name, u64>,
    /// The events that wait for the list to end, with their versions.
    held: HashMap<Name, (u64, Event)>,
}

impl News {
    pub fn after(kind: Kind, version: u64) -> Self {
        Self { kind, floor: version, latest: HashMap::new(), held: HashMap::new() }
    }

    pub fn hold(&mut self, event: WatchEvent) {
        let accepted = self.accept(event);
        self.held.extend(accepted);
    }

    /// Returns the held events that are newer than the list, which had this version. `repaired`
    /// has the versions of the objects that were read again after the list's start.
    pub fn release(&mut self, version: u64, repaired: Vec<(Name, u64)>) -> Vec<Event> {
        self.floor = version;
        for (name, version) in repaired {
            self.held.retain(|held, (held_version, _)| *held != name || *held_version > version);
            self.is_newer(&name, version);
        }
        let held = std::mem::take(&mut self.held).into_values();
        held.filter(|&(held_version, _)| held_version > version).map(|(_, event)| event).collect()
    }

    pub fn take(&mut self, event: WatchEvent) -> Option<Event> {
        self.accept(event).map(|(_, (_, event))| event)
    }

    fn accept(&mut self, event: WatchEvent) -> Option<(Name, (u64, Event))> {
        let version = event.version?.parse().ok().filter(|&version| version > self.floor)?;
        let decoded = decode(self.kind, &event.object, None);
        let name = decoded.name.clone().filter(|name| self.is_newer(name, version))?;
        let event = match event.action {
            Action::Add | Action::Change => Event::Put(decoded),
            Action::Delete => Event::Deleted(name.clone()),
            Action::Bookmark => return None,
        };
        Some((name, (version, event)))
    }

    fn is_newer(&mut self, name: &Name, version: u64) -> bool {
        let latest = self.latest.entry(name.clone()).or_default();
        std::mem::replace(latest, version.max(*latest)) < version
    }
}
