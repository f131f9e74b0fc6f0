//! A key-value store in a pinned map, which survives a crash of the agent but not a reboot, and
//! needs no disk.

use std::collections::BTreeMap;

use aya::{
    Pod,
    maps::{HashMap, MapData},
};

use super::access::{WriteMap, hash_map};

pub struct PinnedStore<K, V> {
    map: Option<HashMap<MapData, K, V>>,
    entries: BTreeMap<K, V>,
}

/// A store with no map behind it, whose entries end with the agent.
impl<K, V> Default for PinnedStore<K, V> {
    fn default() -> Self {
        Self { map: None, entries: BTreeMap::new() }
    }
}

impl<K: Pod + Ord + Send, V: Pod + PartialEq + Send> PinnedStore<K, V> {
    pub(in crate::datapath) fn new(map: MapData) -> anyhow::Result<Self> {
        let map = hash_map(map)?;
        Ok(Self { entries: map.iter().collect::<Result<_, _>>()?, map: Some(map) })
    }

    pub fn entries(&self) -> &BTreeMap<K, V> {
        &self.entries
    }

    /// Sets or removes an entry. A failure is only logged, since all that it costs is that the next
    /// agent has to find the value out for itself.
    pub fn set(&mut self, key: K, value: Option<V>) {
        let outcome = match value {
            Some(value) if self.entries.insert(key, value) != Some(value) => {
                self.map.as_mut().map(|map| map.put(&key, &value))
            }
            None if self.entries.remove(&key).is_some() => {
                self.map.as_mut().map(|map| map.delete(&key))
            }
            _ => None,
        };
        if let Some(Err(error)) = outcome {
            tracing::debug!("cannot store an entry in a pinned map for the next agent: {error}");
        }
    }

    pub fn set_all(&mut self, new: &BTreeMap<K, V>) {
        let gone: Vec<_> =
            self.entries.keys().filter(|key| !new.contains_key(key)).copied().collect();
        gone.into_iter().for_each(|key| self.set(key, None));
        new.iter().for_each(|(&key, &value)| self.set(key, Some(value)));
    }
}
