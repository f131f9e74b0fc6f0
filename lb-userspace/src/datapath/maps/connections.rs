//! What the background threads read to decide whether a socket or a flow still has a valid backend.

use std::{io, os::fd::BorrowedFd};

use aya::maps::{self, HashMap, MapData, SkStorage};
use lb_common::{Address, CheckedBackend, Connection, Frontend, MemberKey, SlotKey};

use super::access::{Map, found, hash_map, into_io};

/// The translations that the hooks store on connected sockets, and read access to the Service maps.
pub struct Connections {
    stored: SkStorage<MapData, Connection>,
    frontends: HashMap<MapData, Address, Frontend>,
    backends: HashMap<MapData, SlotKey, CheckedBackend>,
    members: HashMap<MapData, MemberKey, u32>,
}

impl Connections {
    pub(in crate::datapath) fn new(
        open: impl Fn(&str) -> anyhow::Result<MapData>,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            stored: maps::Map::SkStorage(open("connections")?).try_into()?,
            frontends: hash_map(open("frontends")?)?,
            backends: hash_map(open("backends")?)?,
            members: hash_map(open("members")?)?,
        })
    }

    pub fn get(&self, socket: BorrowedFd) -> io::Result<Option<Connection>> {
        found(self.stored.get(&socket, 0))
    }

    pub fn set(&mut self, socket: BorrowedFd, connection: Connection) -> io::Result<()> {
        self.stored.insert(&socket, connection, 0).map_err(into_io)
    }

    pub fn frontend(&self, address: &Address) -> io::Result<Option<Frontend>> {
        Map::get(&self.frontends, address)
    }

    /// Returns the frontend's active backends. While a large set is being changed, the list may
    /// lack one that moves to another slot.
    pub fn backends(&self, entry: &Frontend) -> impl Iterator<Item = io::Result<Address>> {
        let keys = (0..entry.count).map(|slot| SlotKey { set: entry.set, slot });
        let slots = keys.filter_map(|key| Map::get(&self.backends, &key).transpose());
        slots.map(|slot| Ok(slot?.backend))
    }

    /// Whether the backend is active, draining or paused in the set. Only the sets of UDP frontends
    /// and of frontends with affinity have their members listed.
    pub fn is_member(&self, key: &MemberKey) -> io::Result<bool> {
        Ok(Map::get(&self.members, key)?.is_some())
    }
}
