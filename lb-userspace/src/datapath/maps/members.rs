//! The index by which the picker checks in one lookup that a remembered backend is still in a set.
//!
//! Entries go into the hash map `members` while it has room, and then into the trie `member_spill`.

use std::io;

use aya::maps::{self, LpmTrie, MapData, lpm_trie::Key};
use lb_common::MemberKey;

use super::access::{Map, Scan, WriteMap, found, into_io};

pub struct Members {
    table: Box<dyn Map<MemberKey, u32>>,
    spill: Box<dyn Map<MemberKey, u32>>,
}

impl Members {
    pub fn new(table: Box<dyn Map<MemberKey, u32>>, spill: Box<dyn Map<MemberKey, u32>>) -> Self {
        Self { table, spill }
    }
}

impl Map<MemberKey, u32> for Members {
    fn get(&self, key: &MemberKey) -> io::Result<Option<u32>> {
        self.table.get(key)?.map_or_else(|| self.spill.get(key), |found| Ok(Some(found)))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<MemberKey>> + '_> {
        Box::new(self.table.keys().chain(self.spill.keys()))
    }
}

/// A trie cannot be read in batches, so this looks each key up.
impl Scan<MemberKey, u32> for Members {
    fn scan(&self, visit: &mut dyn FnMut(MemberKey, u32)) -> io::Result<()> {
        for key in self.keys() {
            let key = key?;
            self.get(&key)?.into_iter().for_each(|membership| visit(key, membership));
        }
        Ok(())
    }
}

impl WriteMap<MemberKey, u32> for Members {
    fn put(&mut self, key: &MemberKey, membership: &u32) -> io::Result<()> {
        // A key that is in both maps would be listed twice, so one that has spilled stays there.
        if self.spill.get(key)?.is_some() {
            return self.spill.put(key, membership);
        }
        match self.table.put(key, membership) {
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                self.spill.put(key, membership)
            }
            outcome => outcome,
        }
    }

    fn delete(&mut self, key: &MemberKey) -> io::Result<()> {
        self.table.delete(key)?;
        self.spill.delete(key)
    }
}

/// The `member_spill` trie. Every prefix in it is a whole key, so it behaves like a hash map.
pub struct Spill(LpmTrie<MapData, MemberKey, u32>);

impl Spill {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        Ok(Self(maps::Map::LpmTrie(map).try_into()?))
    }
}

impl Map<MemberKey, u32> for Spill {
    fn get(&self, key: &MemberKey) -> io::Result<Option<u32>> {
        found(self.0.get(&trie_key(key), 0))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<MemberKey>> + '_> {
        Box::new(self.0.keys().map(|key| Ok(key.map_err(into_io)?.data())))
    }
}

impl WriteMap<MemberKey, u32> for Spill {
    fn put(&mut self, key: &MemberKey, membership: &u32) -> io::Result<()> {
        self.0.insert(&trie_key(key), membership, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &MemberKey) -> io::Result<()> {
        found(self.0.remove(&trie_key(key))).map(drop)
    }
}

fn trie_key(key: &MemberKey) -> Key<MemberKey> {
    Key::new(MemberKey::BITS, *key)
}
