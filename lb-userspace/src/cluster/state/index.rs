//! An index from a key to all the objects that have it.

use std::{collections::BTreeMap, sync::Arc};

pub struct Index<K, V>(BTreeMap<K, Vec<Arc<V>>>);

impl<K: Ord, V> Index<K, V> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// The values of the keys from `first` on, for as long as `is_wanted` holds.
    pub fn run<F: Fn(&K) -> bool>(&self, first: K, is_wanted: F) -> impl Iterator<Item = &V> {
        let entries = self.0.range(first..).take_while(move |(key, _)| is_wanted(key));
        entries.flat_map(|(_, values)| values).map(Arc::as_ref)
    }

    pub fn keys_from(&self, first: K) -> impl Iterator<Item = &K> {
        self.0.range(first..).map(|(key, _)| key)
    }

    pub fn get(&self, key: &K) -> impl Iterator<Item = &V> + use<'_, K, V> {
        self.0.get(key).into_iter().flatten().map(Arc::as_ref)
    }

    pub fn add(&mut self, key: K, value: &Arc<V>) {
        self.0.entry(key).or_insert_with(|| Vec::with_capacity(1)).push(value.clone());
    }

    pub fn remove(&mut self, key: &K, value: &Arc<V>) {
        if let Some(values) = self.0.get_mut(key) {
            values.retain(|other| !Arc::ptr_eq(other, value));
            if values.is_empty() {
                self.0.remove(key);
            }
        }
    }
}
