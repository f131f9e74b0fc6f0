//! Reads a share table, which takes one lookup however many backends there are.

use core::hint::black_box;

use lb_common::{Chunk, ChunkKey, Column, SetId};

use super::maps::SHARES;
use crate::kernel::Entries;

/// Returns the slot that `number` selects, or `u32::MAX`, which no set has, if the table is gone.
#[inline(never)]
pub fn slot(table: SetId, columns: u32, number: u32) -> u32 {
    let (index, part) = Column::locate(number, columns);
    let column = || {
        let chunk = SHARES.lookup(&ChunkKey { table, chunk: index / Chunk::CELLS })?;
        // The compiler would drop the bounds check, and the verifier cannot follow a remainder.
        let cell = (index % Chunk::CELLS) as usize;
        let group = chunk.at(|chunk| &chunk.cells).element(black_box(cell / 16))?;
        Some(Column(group.element(black_box(cell % 16))?.get()))
    };
    column().map_or(u32::MAX, |column| column.slot(index, part))
}
