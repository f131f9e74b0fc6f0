//! The `flow_cache` map, which has one entry for each direction of a cached flow.

use std::{collections::HashMap, io};

use aya::maps::{self, MapData};
use aya_obj::generated::BPF_EXIST;
use lb_common::{CachedFlow, Tuple};

use super::access::{Map, Scan, WriteMap, found, hash_map};

pub struct CachedFlows(maps::HashMap<MapData, Tuple, CachedFlow>);

impl CachedFlows {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        hash_map(map).map(Self)
    }

    pub fn get(&self, key: &Tuple) -> io::Result<Option<CachedFlow>> {
        Map::get(&self.0, key)
    }

    pub fn all(&self) -> io::Result<HashMap<Tuple, CachedFlow>> {
        let mut all = HashMap::new();
        self.0.scan(&mut |key, entry| _ = all.insert(key, entry))?;
        Ok(all)
    }

    pub fn put(&mut self, key: &Tuple, entry: &CachedFlow) -> io::Result<()> {
        self.0.put(key, entry)
    }

    /// Replaces an entry, and does nothing if the entry has been deleted.
    pub fn update(&mut self, key: &Tuple, entry: &CachedFlow) -> io::Result<()> {
        found(self.0.insert(key, entry, BPF_EXIST.into())).map(drop)
    }

    pub fn delete(&mut self, key: &Tuple) -> io::Result<()> {
        self.0.delete(key)
    }

    /// Deletes both directions of a flow.
    pub fn delete_flow(&mut self, original: &Tuple, reply: &Tuple) -> io::Result<()> {
        self.delete(original).and(self.delete(reply))
    }

    pub fn clear(&mut self) -> io::Result<()> {
        self.all()?.keys().try_for_each(|key| self.delete(key))
    }
}
