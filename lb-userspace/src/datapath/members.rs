//! Which backends a set has: in a hash table while that has room, and else in a trie.

use std::io;

use aya::maps::{self, HashMap, LpmTrie, MapData, lpm_trie::Key};
use lb_common::MemberKey;

use super::maps::{Map, WriteMap, found, hash_map, into_io};

pub struct Members {
    table: HashMap<MapData, MemberKey, u32>,
    spill: LpmTrie<MapData, MemberKey, u32>,
}

impl Members {
    pub fn new(table: MapData, spill: MapData) -> anyhow::Result<Self> {
        Ok(Self { table: hash_map(table)?, spill: maps::Map::LpmTrie(spill).try_into()? })
    }

    pub fn contains(&self, key: &MemberKey) -> io::Result<bool> {
        Ok(Map::get(&self.table, key)?.is_some()
            || found(self.spill.get(&whole(key), 0))?.is_some())
    }
}

impl WriteMap<MemberKey, u32> for Members {
    fn put(&mut self, key: &MemberKey, slot: &u32) -> io::Result<()> {
        match self.table.put(key, slot) {
            Err(error) if error.kind() == io::ErrorKind::ArgumentListTooLong => {
                self.spill.insert(&whole(key), slot, 0).map_err(into_io)
            }
            outcome => outcome,
        }
    }

    fn delete(&mut self, key: &MemberKey) -> io::Result<()> {
        if found(self.table.remove(key))?.is_none() {
            found(self.spill.remove(&whole(key)))?;
        }
        Ok(())
    }
}

fn whole(key: &MemberKey) -> Key<MemberKey> {
    Key::new(MemberKey::BITS, *key)
}
