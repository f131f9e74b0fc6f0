//! Copes with a server, such as KubeEdge's MetaServer, that starts every watch by replaying all of
//! its objects as `ADDED` events.
//!
//! A replayed object may be older than the listed one, and must then be ignored. Such a server also
//! never reports an object that was deleted between two watches, so the agent compares each replay
//! with the objects that it knows, and lists again if they differ.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
};

use crate::cluster::Name;

/// Tracks the replays of one kind of object. To save memory, it identifies each object by a hash of
/// its name.
#[derive(Default)]
pub struct Replays {
    /// The objects that exist, according to the last list and the events since.
    known: HashSet<u64>,
    list_version: Option<u64>,
    /// Whether this server has ever been seen to replay.
    server_replays: bool,
    /// The latest `resourceVersion` of each object that a replaying server has sent since the list.
    versions_since_list: HashMap<u64, u64>,
    /// The objects that the current watch has sent. It becomes `None` once they have been compared
    /// with `known`.
    replayed: Option<HashSet<u64>>,
    /// A hash of the difference that the last comparison found. The same difference causes only one
    /// new list, since a server may lack an object permanently.
    last_difference: u64,
}

impl Replays {
    pub fn begin_list(&mut self, version: &str) {
        self.known.clear();
        self.versions_since_list.clear();
        self.list_version = version.parse().ok();
    }

    pub fn listed(&mut self, name: &Name) {
        self.known.insert(hash(name));
    }

    pub fn begin_watch(&mut self) {
        self.replayed = Some(HashSet::new());
    }

    /// Records an object that a watch has added or changed. Returns false if the event only replays
    /// a version that is no newer than the known one.
    pub fn is_new(&mut self, name: &Name, version: Option<&str>, is_added: bool) -> bool {
        let (id, version) = (hash(name), version.and_then(|text| text.parse().ok()));
        let latest = self.versions_since_list.get(&id).copied().or(self.list_version);
        let is_old = is_added && version.is_some() && version <= latest;
        self.server_replays |= is_old || is_added && self.known.contains(&id);
        if self.server_replays {
            self.replayed.as_mut().map(|replayed| replayed.insert(id));
            self.versions_since_list
                .extend(version.filter(|_| !is_old).map(|version| (id, version)));
        }
        if !is_old {
            self.known.insert(id);
        }
        !is_old
    }

    pub fn deleted(&mut self, name: &Name) {
        let id = hash(name);
        self.known.remove(&id);
        self.versions_since_list.remove(&id);
        self.replayed.as_mut().map(|replayed| replayed.remove(&id));
    }

    pub fn is_replay_in_progress(&self) -> bool {
        self.server_replays && self.replayed.is_some()
    }

    /// Compares the finished replay with the known objects. Returns true if they differ in a new
    /// way, so that the kind must be listed again.
    pub fn end_replay(&mut self) -> bool {
        let Some(replayed) = self.replayed.take().filter(|_| self.server_replays) else {
            return false;
        };
        let difference = replayed.symmetric_difference(&self.known).fold(0, |all, id| all ^ id);
        std::mem::replace(&mut self.last_difference, difference) != difference && difference != 0
    }
}

fn hash(name: &Name) -> u64 {
    std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default().hash_one(name)
}
