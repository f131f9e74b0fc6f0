//! The share tables in the kernel, each of which is used by all sets that have the same `recipe`.
//!
//! A table never changes. It is written whole before any frontend points at it, and is deleted a
//! grace period after its last user has released it.

mod recipe;

use std::{
    collections::{HashMap, VecDeque},
    io,
    rc::Rc,
    time::Instant,
};

use lb_common::{Chunk, ChunkKey, Frontend, SetId};
pub use recipe::Recipe;

use super::{GRACE_PERIOD, sets::next_free_id};
use crate::datapath::{Map, ScanMap};

#[derive(Default)]
struct Table {
    /// It is `None` if the table is retired, or is a previous agent's and cannot be read.
    recipe: Option<Rc<Recipe>>,
    /// The kernel has no chunk of this table with this number or a higher one.
    chunks: u32,
    /// The number of sets and frontends that point at the table.
    users: u32,
}

pub struct ShareTables {
    map: Box<dyn ScanMap<ChunkKey, Chunk>>,
    capacity: usize,
    tables: HashMap<SetId, Table>,
    by_recipe: HashMap<Rc<Recipe>, SetId>,
    last_id: SetId,
    /// The number of chunks in all tables, including the retired ones.
    used: usize,
    retired: VecDeque<(SetId, Instant)>,
}

/// Reads the recipe of a frontend's table from the kernel. Returns `None` if there is none.
pub fn read_recipe(map: &dyn Map<ChunkKey, Chunk>, entry: &Frontend) -> io::Result<Option<Recipe>> {
    let (table, is_hashed, mut cells) = (entry.share_table, entry.is_hashed != 0, Vec::new());
    for chunk in 0..Recipe::chunks(entry.count as usize, is_hashed) as u32 {
        let Some(found) = map.get(&ChunkKey { table, chunk })? else { return Ok(None) };
        cells.extend(found.cells.as_flattened());
    }
    Ok(Recipe::from_cells(&cells, entry.count, is_hashed))
}

impl ShareTables {
    /// Takes over the previous agent's tables, with each of `frontends` as a user.
    pub fn load<'a>(
        (map, capacity): (Box<dyn ScanMap<ChunkKey, Chunk>>, usize),
        frontends: impl Iterator<Item = &'a Frontend>,
    ) -> io::Result<Self> {
        let (mut tables, mut by_recipe) = (HashMap::<SetId, Table>::new(), HashMap::new());
        map.scan(&mut |ChunkKey { table, chunk }, _| {
            let chunks = &mut tables.entry(table).or_default().chunks;
            *chunks = chunk.saturating_add(1).max(*chunks);
        })?;
        for entry in frontends.filter(|entry| entry.share_table != 0) {
            let table = tables.entry(entry.share_table).or_default();
            if table.users == 0 {
                table.recipe = read_recipe(&*map, entry)?.map(Rc::new);
                by_recipe.extend(table.recipe.clone().zip(Some(entry.share_table)));
            }
            table.users += 1;
        }
        let unused = tables.iter().filter(|(_, table)| table.users == 0);
        let mut retired = Vec::from_iter(unused.map(|(&id, _)| id));
        retired.sort_unstable();
        Ok(Self {
            map,
            capacity,
            last_id: tables.keys().max().copied().unwrap_or_default(),
            used: tables.values().map(|table| table.chunks as usize).sum(),
            retired: retired.into_iter().map(|id| (id, Instant::now() + GRACE_PERIOD)).collect(),
            tables,
            by_recipe,
        })
    }

    pub fn recipe(&self, id: SetId) -> Option<&Recipe> {
        self.tables.get(&id)?.recipe.as_deref()
    }

    /// The number of further chunks that fit in the map.
    pub fn room(&self) -> usize {
        self.capacity.saturating_sub(self.used)
    }

    /// The number of chunks in the tables that are in use.
    pub fn live_size(&self) -> usize {
        let retired = self.retired.iter().filter_map(|(id, _)| self.tables.get(id));
        self.used - retired.map(|table| table.chunks as usize).sum::<usize>()
    }

    /// Finds or writes the table, and counts one more user of it. Returns zero if `recipe` is
    /// `None`.
    pub fn acquire(&mut self, recipe: Option<Recipe>) -> io::Result<SetId> {
        let Some(recipe) = recipe else { return Ok(0) };
        if let Some(&id) = self.by_recipe.get(&recipe) {
            self.add_user(id);
            return Ok(id);
        }
        let id = next_free_id(&mut self.last_id, |id| self.tables.contains_key(id));
        let (cells, recipe) = (recipe.cells(), Rc::new(recipe));
        let table = self.tables.entry(id).or_default();
        (table.recipe, table.users) = (Some(recipe.clone()), 1);
        self.by_recipe.insert(recipe, id);
        let outcome = cells.chunks(Chunk::CELLS as usize).try_for_each(|cells| {
            let mut chunk = Chunk::default();
            chunk.cells.as_flattened_mut()[..cells.len()].copy_from_slice(cells);
            self.map.put(&ChunkKey { table: id, chunk: table.chunks }, &chunk)?;
            table.chunks += 1;
            self.used += 1;
            Ok(())
        });
        outcome.map(|()| id).inspect_err(|_| self.release(id))
    }

    pub fn add_user(&mut self, id: SetId) {
        self.tables.entry(id).and_modify(|table| table.users += 1);
    }

    pub fn release(&mut self, id: SetId) {
        let Some(table) = self.tables.get_mut(&id).filter(|table| table.users > 0) else { return };
        table.users -= 1;
        if table.users == 0 {
            if let Some(recipe) = table.recipe.take()
                && self.by_recipe.get(&recipe) == Some(&id)
            {
                self.by_recipe.remove(&recipe);
            }
            self.retired.push_back((id, Instant::now() + GRACE_PERIOD));
        }
    }

    pub fn next_collection(&self) -> Option<Instant> {
        self.retired.front().map(|&(_, due)| due)
    }

    /// Deletes the retired tables whose grace period is over by `now`.
    pub fn collect(&mut self, now: Instant) -> io::Result<()> {
        while let Some(&(id, _)) = self.retired.front().filter(|&&(_, due)| due <= now) {
            while let Some(table) = self.tables.get_mut(&id).filter(|table| table.chunks > 0) {
                self.map.delete(&ChunkKey { table: id, chunk: table.chunks - 1 })?;
                table.chunks -= 1;
                self.used -= 1;
            }
            self.tables.remove(&id);
            self.retired.pop_front();
        }
        Ok(())
    }
}
