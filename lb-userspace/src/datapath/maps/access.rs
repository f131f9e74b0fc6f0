//! The traits through which the agent reads and writes maps, and their implementations for aya's
//! maps.

use std::{io, path::Path};

use aya::{
    Pod,
    maps::{self, Array, HashMap, IterableMap, MapData, MapError},
};
use lb_common::{Affinity, AffinityKey};

use crate::datapath::sys;

/// A map that can be written. Adding to a full map fails with
/// [`io::ErrorKind::ArgumentListTooLong`], which is the kernel's `E2BIG`.
pub trait WriteMap<K, V>: Send {
    fn put(&mut self, key: &K, value: &V) -> io::Result<()>;
    /// Deleting a key that is absent succeeds.
    fn delete(&mut self, key: &K) -> io::Result<()>;
}

pub trait Map<K, V>: WriteMap<K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>>;
    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_>;
}

/// A map that can be read whole, with many entries to a system call.
pub trait Scan<K, V> {
    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()>;
}

pub trait ScanMap<K, V>: Map<K, V> + Scan<K, V> {}

impl<K, V, T: Map<K, V> + Scan<K, V>> ScanMap<K, V> for T {}

/// An array map, in which every index always has a value.
pub trait ArrayMap<V>: Send {
    fn write(&mut self, index: u32, value: &V) -> io::Result<()>;
}

impl<K: Pod + bytemuck::Pod, V: Pod + bytemuck::Pod> Scan<K, V> for HashMap<MapData, K, V> {
    fn scan(&self, visit: &mut dyn FnMut(K, V)) -> io::Result<()> {
        sys::each(self.map(), visit)
    }
}

impl<V: Pod + Send> ArrayMap<V> for Array<MapData, V> {
    fn write(&mut self, index: u32, value: &V) -> io::Result<()> {
        self.set(index, value, 0).map_err(into_io)
    }
}

impl<K: Pod + Send, V: Pod + Send> WriteMap<K, V> for HashMap<MapData, K, V> {
    fn put(&mut self, key: &K, value: &V) -> io::Result<()> {
        self.insert(key, value, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &K) -> io::Result<()> {
        found(self.remove(key)).map(drop)
    }
}

impl<K: Pod + Send, V: Pod + Send> Map<K, V> for HashMap<MapData, K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>> {
        found(self.get(key, 0))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_> {
        Box::new(self.keys().map(|key| key.map_err(into_io)))
    }
}

pub fn hash_map<K: Pod, V: Pod>(map: MapData) -> anyhow::Result<HashMap<MapData, K, V>> {
    Ok(maps::Map::HashMap(map).try_into()?)
}

pub fn array<V: Pod>(map: MapData) -> anyhow::Result<Array<MapData, V>> {
    Ok(maps::Map::Array(map).try_into()?)
}

/// Carries the clients' affinity over from the pinned map at `from` to a new map of another size.
pub fn copy_affinity(from: &Path, to: MapData) -> anyhow::Result<()> {
    let open = |map| HashMap::<_, AffinityKey, Affinity>::try_from(maps::Map::LruHashMap(map));
    let (from, mut to) = (open(MapData::from_pin(from)?)?, open(to)?);
    // The walk is bounded, because it starts over whenever the hooks evict the entry that it has
    // reached.
    let max_steps = 2 * from.map().info()?.max_entries() as usize;
    for (key, value) in from.iter().take(max_steps).flatten() {
        to.insert(key, value, 0)?;
    }
    Ok(())
}

pub fn found<T>(outcome: Result<T, MapError>) -> io::Result<Option<T>> {
    match outcome.map_err(into_io) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub fn into_io(error: MapError) -> io::Error {
    match error {
        MapError::KeyNotFound => io::ErrorKind::NotFound.into(),
        MapError::SyscallError(error) => {
            io::Error::new(error.io_error.kind(), format!("{}: {}", error.call, error.io_error))
        }
        other => io::Error::other(other),
    }
}
