//! Tracks which frontends are newer in the maps than in the snapshot on disk.
//!
//! An agent that starts from the snapshot leaves those frontends alone, because it would otherwise
//! bring back their old backends.

use std::io;

use aya::maps::{Array, MapData};
use lb_common::{Address, FILTER_WORDS};

use super::access::{array, into_io};

/// A set of frontends, stored as a bitmap of their hashes. It can have false positives, but never
/// misses a frontend.
#[derive(Clone, PartialEq)]
pub struct FrontendBitmap(Vec<u64>);

impl Default for FrontendBitmap {
    fn default() -> Self {
        Self(vec![0; FILTER_WORDS as usize])
    }
}

impl FrontendBitmap {
    pub fn contains(&self, frontend: &Address) -> bool {
        let bit = frontend.filter_bit();
        self.0[bit as usize / 64] >> (bit % 64) & 1 != 0
    }

    pub fn word(&self, index: u32) -> u64 {
        self.0[index as usize]
    }

    /// Marks the frontend, and returns the index of the word that holds its bit.
    pub fn add(&mut self, frontend: &Address) -> u32 {
        let bit = frontend.filter_bit();
        self.0[bit as usize / 64] |= 1 << (bit % 64);
        bit / 64
    }
}

pub struct Unsaved {
    map: Array<MapData, u64>,
    marks: FrontendBitmap,
}

impl Unsaved {
    pub(in crate::datapath) fn new(map: MapData) -> anyhow::Result<Self> {
        let map = array(map)?;
        Ok(Self { marks: FrontendBitmap(map.iter().collect::<Result<_, _>>()?), map })
    }

    pub fn marks(&self) -> &FrontendBitmap {
        &self.marks
    }

    pub fn add(&mut self, frontend: &Address) -> io::Result<()> {
        if self.marks.contains(frontend) {
            return Ok(());
        }
        let index = self.marks.add(frontend);
        self.map.set(index, self.marks.word(index), 0).map_err(into_io)
    }

    pub fn set(&mut self, marks: FrontendBitmap) -> io::Result<()> {
        for (index, (old, new)) in (0..).zip(self.marks.0.iter_mut().zip(marks.0)) {
            if *old != new {
                self.map.set(index, new, 0).map_err(into_io)?;
                *old = new;
            }
        }
        Ok(())
    }
}
