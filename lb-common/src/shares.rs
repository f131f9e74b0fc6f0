//! Share tables, by which the picker turns a number into a slot when a frontend's backends have
//! unequal shares or are picked by the client's address.
//!
//! A table is a row of equally likely *columns*. Each column names a slot, and may keep a part of
//! its picks for the slot that has the column's own number. A table holds no address, so even the
//! wrong table leads only to the frontend's own backends.

use crate::{SetId, address::mix, map_type};

map_type! {
    /// The key of `shares`. A table's chunks are numbered from zero.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct ChunkKey, 8 bytes {
        pub table: SetId,
        pub chunk: u32,
    }
}

map_type! {
    /// The value of `shares`. With the kernel's overhead, an entry fills 512 bytes.
    #[derive(PartialEq, Eq)]
    pub struct Chunk, 448 bytes {
        /// A table's cells are its [`Column`]s, followed by the agent's record of what they were
        /// made from. They are in groups only because longer arrays have no `Default`.
        pub cells: [[u32; 16]; 7],
    }
}

impl Chunk {
    pub const CELLS: u32 = (size_of::<Self>() / size_of::<u32>()) as u32;
}

/// A slot's number in the low bits, and above it the part that the column keeps for its own slot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Column(pub u32);

impl Column {
    /// The number of columns in a table for `client-hash`. Maglev hashing needs a prime. All nodes
    /// must agree on it, so it cannot follow the number of backends.
    pub const HASHED: u32 = 16_381;
    /// This is enough for the 250,000 endpoints that a Service may have.
    const SLOT_BITS: u32 = 18;
    /// A column is divided into this many parts.
    pub const PARTS: u32 = 1 << (u32::BITS - Self::SLOT_BITS);

    /// `kept` must be less than [`Self::PARTS`].
    pub const fn new(slot: u32, kept: u32) -> Self {
        Self(kept << Self::SLOT_BITS | slot)
    }

    /// Returns the number of columns in the table of a set with `count` backends.
    #[inline(always)]
    pub const fn count(count: u32, is_hashed: bool) -> u32 {
        if is_hashed { Self::HASHED } else { count }
    }

    /// Splits an evenly distributed number into the index of a column and a part of that column.
    #[inline(always)]
    pub const fn locate(number: u32, columns: u32) -> (u32, u32) {
        let product = number as u64 * columns as u64;
        ((product >> u32::BITS) as u32, product as u32 >> Self::SLOT_BITS)
    }

    #[inline(always)]
    pub const fn slot(self, index: u32, part: u32) -> u32 {
        if part < self.0 >> Self::SLOT_BITS { index } else { self.0 & ((1 << Self::SLOT_BITS) - 1) }
    }
}

/// Hashes an IP address for `client-hash`. It has no secret seed, because all nodes must agree, and
/// any change to it moves every client during an upgrade.
#[inline(always)]
pub fn hash_of_ip([a, b, c, d]: [u32; 4]) -> u32 {
    // Neighbouring addresses differ only in their last bits, which take further rounds to spread.
    mix(mix(mix(mix(mix(mix(1, a), b), c), u32::from_be(d)), 1), 2)
}
