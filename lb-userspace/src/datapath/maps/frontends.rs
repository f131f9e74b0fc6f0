//! Writes the `frontends` map, and keeps the prefilter consistent with it.

use std::io;

use lb_common::{Address, FRONTEND_FILTER_WORDS, Frontend};

use super::access::{ArrayMap, Map, Scan, ScanMap, WriteMap};

pub struct Frontends {
    entries: Box<dyn ScanMap<Address, Frontend>>,
    /// The `frontend_filter` map, in which each frontend's bits are set. A leftover bit costs only
    /// a needless lookup, so bits are cleared only when the agent starts.
    filter: Box<dyn ArrayMap<u64>>,
    words: Vec<u64>,
}

impl Frontends {
    pub fn new(
        entries: Box<dyn ScanMap<Address, Frontend>>,
        mut filter: Box<dyn ArrayMap<u64>>,
    ) -> io::Result<Self> {
        let mut words = vec![0; FRONTEND_FILTER_WORDS as usize];
        entries.scan(&mut |frontend, _| {
            filter_bits(&frontend).into_iter().for_each(|(index, mask)| words[index] |= mask);
        })?;
        (0..).zip(&words).try_for_each(|(index, word)| filter.write(index, word))?;
        Ok(Self { entries, filter, words })
    }
}

/// Returns the frontend's two bits in the filter, each as the index of a word and a mask.
fn filter_bits(frontend: &Address) -> [(usize, u64); 2] {
    [frontend.filter_bit(), frontend.block_bit()].map(|bit| (bit as usize / 64, 1 << (bit % 64)))
}

impl Map<Address, Frontend> for Frontends {
    fn get(&self, key: &Address) -> io::Result<Option<Frontend>> {
        self.entries.get(key)
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<Address>> + '_> {
        self.entries.keys()
    }
}

impl Scan<Address, Frontend> for Frontends {
    fn scan(&self, visit: &mut dyn FnMut(Address, Frontend)) -> io::Result<()> {
        self.entries.scan(visit)
    }
}

impl WriteMap<Address, Frontend> for Frontends {
    fn put(&mut self, key: &Address, value: &Frontend) -> io::Result<()> {
        for (index, mask) in filter_bits(key) {
            if self.words[index] & mask == 0 {
                self.filter.write(index as u32, &(self.words[index] | mask))?;
                self.words[index] |= mask;
            }
        }
        self.entries.put(key, value)
    }

    fn delete(&mut self, key: &Address) -> io::Result<()> {
        self.entries.delete(key)
    }
}
