//! A list in which an item can be found by its key without a walk over the others.

use std::{net::IpAddr, ops::Deref};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A list of up to this many items is searched from end to end, and so needs no index.
const MAX_UNINDEXED: usize = 8;

pub trait Keyed {
    type Key: Copy + Ord;

    fn key(&self) -> Self::Key;
}

impl Keyed for IpAddr {
    type Key = Self;

    fn key(&self) -> Self {
        *self
    }
}

impl Keyed for Option<u16> {
    type Key = Self;

    fn key(&self) -> Self {
        *self
    }
}

/// The items keep their order, and are stored as a plain list.
#[derive(Clone, Debug, PartialEq)]
pub struct Indexed<T> {
    items: Box<[T]>,
    /// The items' positions in the order of their keys, or nothing if the list is short.
    by_key: Box<[usize]>,
}

impl<T: Keyed> Indexed<T> {
    /// The positions of the items that have this key.
    pub fn positions_of(&self, key: T::Key) -> impl Iterator<Item = usize> {
        let has_key = move |&at: &usize| self.items[at].key() == key;
        let unindexed = if self.by_key.is_empty() { 0..self.items.len() } else { 0..0 };
        let first = self.by_key.partition_point(|&at| self.items[at].key() < key);
        unindexed.filter(has_key).chain(self.by_key[first..].iter().copied().take_while(has_key))
    }

    pub fn has(&self, key: T::Key) -> bool {
        self.positions_of(key).next().is_some()
    }
}

impl<T: Keyed> FromIterator<T> for Indexed<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let items = Box::from_iter(items);
        let indexed = if items.len() > MAX_UNINDEXED { items.len() } else { 0 };
        let mut by_key = Box::from_iter(0..indexed);
        by_key.sort_by_key(|&at| items[at].key());
        Self { items, by_key }
    }
}

impl<T> Default for Indexed<T> {
    fn default() -> Self {
        Self { items: [].into(), by_key: [].into() }
    }
}

impl<T> Deref for Indexed<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items
    }
}

impl<T: Serialize> Serialize for Indexed<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.items.serialize(serializer)
    }
}

impl<'de, T: Deserialize<'de> + Keyed> Deserialize<'de> for Indexed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::deserialize(deserializer).map(Self::from_iter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lookup_finds_the_same_positions_as_a_walk_at_any_length() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..40 {
            let list = Indexed::from_iter((0..length).map(|_| random.u16(..12).checked_sub(1)));
            for key in (0..13_u16).map(|key| key.checked_sub(1)) {
                assert!(list.positions_of(key).eq((0..length).filter(|&at| list[at] == key)));
            }
        }
    }
}
