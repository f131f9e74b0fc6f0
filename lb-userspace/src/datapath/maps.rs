//! Typed handles on the maps that the agent reads and writes.

use std::{io, os::fd::BorrowedFd};

use aya::{
    Pod,
    maps::{self, HashMap, MapData, MapError, SkStorage},
};
use lb_common::{Address, Connection, Frontend, MemberKey, SlotKey};

/// A hash map in the kernel. A full one fails with [`io::ErrorKind::ArgumentListTooLong`].
pub trait Map<K, V>: Send {
    fn get(&self, key: &K) -> io::Result<Option<V>>;
    fn put(&mut self, key: &K, value: &V) -> io::Result<()>;
    /// An absent key is no error.
    fn delete(&mut self, key: &K) -> io::Result<()>;
    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_>;
}

impl<K: Pod + Send, V: Pod + Send> Map<K, V> for HashMap<MapData, K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>> {
        found(self.get(key, 0))
    }

    fn put(&mut self, key: &K, value: &V) -> io::Result<()> {
        self.insert(key, value, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &K) -> io::Result<()> {
        found(self.remove(key)).map(drop)
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_> {
        Box::new(self.keys().map(|key| key.map_err(into_io)))
    }
}

pub struct ServiceMaps {
    pub frontends: Box<dyn Map<Address, Frontend>>,
    pub backends: Box<dyn Map<SlotKey, Address>>,
    pub members: Box<dyn Map<MemberKey, u32>>,
    pub backend_capacity: usize,
}

impl ServiceMaps {
    pub(super) fn new(
        frontends: MapData,
        backends: MapData,
        members: MapData,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            backend_capacity: backends.info()?.max_entries() as usize,
            frontends: typed(frontends)?,
            backends: typed(backends)?,
            members: typed(members)?,
        })
    }
}

fn typed<K: Pod + Send, V: Pod + Send>(map: MapData) -> anyhow::Result<Box<dyn Map<K, V>>> {
    Ok(Box::new(HashMap::<_, K, V>::try_from(maps::Map::HashMap(map))?))
}

/// What the hooks keep on connected sockets.
pub struct Connections(SkStorage<MapData, Connection>);

impl Connections {
    pub(super) fn new(map: MapData) -> anyhow::Result<Self> {
        Ok(Self(maps::Map::SkStorage(map).try_into()?))
    }

    pub fn get(&self, socket: BorrowedFd) -> io::Result<Option<Connection>> {
        found(self.0.get(&socket, 0))
    }

    pub fn set(&mut self, socket: BorrowedFd, connection: Connection) -> io::Result<()> {
        self.0.insert(&socket, connection, 0).map_err(into_io)
    }
}

fn found<T>(outcome: Result<T, MapError>) -> io::Result<Option<T>> {
    match outcome.map_err(into_io) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

fn into_io(error: MapError) -> io::Error {
    match error {
        MapError::KeyNotFound => io::ErrorKind::NotFound.into(),
        MapError::SyscallError(error) => {
            io::Error::new(error.io_error.kind(), format!("{}: {}", error.call, error.io_error))
        }
        other => io::Error::other(other),
    }
}
