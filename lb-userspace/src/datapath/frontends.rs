//! `frontends`, together with the two maps that must agree with it.

use std::io;

use aya::maps::{self, Array, HashMap, IterableMap, MapData};
use lb_common::{Address, FRONTEND_FILTER_WORDS, Frontend};

use super::{
    maps::{Map, WriteMap, hash_map, into_io},
    shortcuts::Shortcuts,
    sys,
};

pub struct Frontends {
    entries: HashMap<MapData, Address, Frontend>,
    shortcuts: Shortcuts,
    /// Has each frontend's bits. A spare bit costs only a lookup, so they are cleared only at the start.
    filter: Array<MapData, u64>,
    words: Vec<u64>,
}

impl Frontends {
    pub fn new(
        entries: MapData,
        filter: MapData,
        mut shortcuts: Shortcuts,
    ) -> anyhow::Result<Self> {
        let entries = hash_map(entries)?;
        shortcuts.check(&entries)?;
        let (mut words, mut outcome) = (vec![0; FRONTEND_FILTER_WORDS as usize], Ok(()));
        sys::each(entries.map(), |frontend: Address, entry: Frontend| {
            filter_bits(&frontend).into_iter().for_each(|(index, mask)| words[index] |= mask);
            if outcome.is_ok() {
                outcome = shortcuts.add(&frontend, &entry);
            }
        })?;
        outcome?;
        let mut filter: Array<_, u64> = maps::Map::Array(filter).try_into()?;
        (0..).zip(&words).try_for_each(|(index, word)| filter.set(index, word, 0))?;
        Ok(Self { entries, shortcuts, filter, words })
    }
}

/// Each as the index of its word and a mask.
fn filter_bits(frontend: &Address) -> [(usize, u64); 2] {
    [frontend.filter_bit(), frontend.block_bit()].map(|bit| (bit as usize / 64, 1 << (bit % 64)))
}

impl Map<Address, Frontend> for Frontends {
    fn get(&self, key: &Address) -> io::Result<Option<Frontend>> {
        let Some(mut entry) = Map::get(&self.entries, key)? else { return Ok(None) };
        entry.connections += self.shortcuts.connections(key)?;
        Ok(Some(entry))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<Address>> + '_> {
        Map::keys(&self.entries)
    }
}

impl WriteMap<Address, Frontend> for Frontends {
    fn put(&mut self, key: &Address, value: &Frontend) -> io::Result<()> {
        for (index, mask) in filter_bits(key) {
            if self.words[index] & mask == 0 {
                self.filter.set(index as u32, self.words[index] | mask, 0).map_err(into_io)?;
                self.words[index] |= mask;
            }
        }
        self.shortcuts.remove(key)?;
        self.entries.put(key, value)?;
        // The change is live, and must not be reported as failed. It serves as well without.
        let _ = self.shortcuts.add(key, value);
        Ok(())
    }

    fn delete(&mut self, key: &Address) -> io::Result<()> {
        self.shortcuts.remove(key)?;
        self.entries.delete(key)
    }
}
