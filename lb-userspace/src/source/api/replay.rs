//! Copes with a server, such as KubeEdge's MetaServer, that starts every watch with all that it has.
//!
//! What it replays may be older than the list, and it never tells of a deletion between two watches.

use std::{
    collections::{HashMap, HashSet},
    hash::BuildHasher,
};

use crate::cluster::Name;

/// Objects are kept by a hash of their names.
#[derive(Default)]
pub struct Replays {
    known: HashSet<u64>,
    list_version: Option<u64>,
    /// The server has been seen to replay.
    are_expected: bool,
    /// The versions that such a server has sent since the list.
    newer: HashMap<u64, u64>,
    /// What the current watch has named, until that has been compared with `known`.
    named: Option<HashSet<u64>>,
    /// A server that lacks an object for good must not cause list after list.
    last_difference: u64,
}

impl Replays {
    pub fn begin_list(&mut self, version: &str) {
        self.known.clear();
        self.newer.clear();
        self.list_version = version.parse().ok();
    }

    pub fn listed(&mut self, name: &Name) {
        self.known.insert(hash(name));
    }

    pub fn begin_watch(&mut self) {
        self.named = Some(HashSet::new());
    }

    /// Notes an object that a watch has added or changed. False if that is old news.
    pub fn is_news(&mut self, name: &Name, version: Option<&str>, is_added: bool) -> bool {
        let (id, version) = (hash(name), version.and_then(|text| text.parse().ok()));
        let latest = self.newer.get(&id).copied().or(self.list_version);
        let is_old = is_added && version.is_some() && version <= latest;
        self.are_expected |= is_old || is_added && self.known.contains(&id);
        if self.are_expected {
            self.named.as_mut().map(|named| named.insert(id));
            self.newer.extend(version.filter(|_| !is_old).map(|version| (id, version)));
        }
        if !is_old {
            self.known.insert(id);
        }
        !is_old
    }

    pub fn deleted(&mut self, name: &Name) {
        let id = hash(name);
        self.known.remove(&id);
        self.newer.remove(&id);
        self.named.as_mut().map(|named| named.remove(&id));
    }

    pub fn await_comparison(&self) -> bool {
        self.are_expected && self.named.is_some()
    }

    /// For when the replay is over: whether it differs from what is known, so that a list must tell.
    pub fn need_a_list(&mut self) -> bool {
        let Some(named) = self.named.take().filter(|_| self.are_expected) else { return false };
        let difference = named.symmetric_difference(&self.known).fold(0, |all, id| all ^ id);
        std::mem::replace(&mut self.last_difference, difference) != difference && difference != 0
    }
}

fn hash(name: &Name) -> u64 {
    std::hash::BuildHasherDefault::<std::hash::DefaultHasher>::default().hash_one(name)
}
