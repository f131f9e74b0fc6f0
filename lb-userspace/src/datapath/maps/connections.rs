//! What the helper threads read to decide whether a socket or a flow still has a valid backend.

use std::{io, os::fd::BorrowedFd};

use aya::maps::{self, HashMap, MapData, SkStorage};
use lb_common::{Address, Connection, Frontend, MemberKey, SetId};

use super::{
    access::{Map, found, hash_map, into_io},
    members::{Members, Spill},
    slots::{Slot, Slots, slots_from},
};

/// The translations that the hooks store on connected sockets, and read access to the Service maps.
pub struct Connections {
    stored: SkStorage<MapData, Connection>,
    frontends: HashMap<MapData, Address, Frontend>,
    backends: Slots,
    members: Members,
}

impl Connections {
    pub(in crate::datapath) fn new(
        open: impl Fn(&str) -> anyhow::Result<MapData>,
    ) -> anyhow::Result<Self> {
        let (members, spill) = (hash_map(open("members")?)?, Spill::new(open("member_spill")?)?);
        Ok(Self {
            stored: maps::Map::SkStorage(open("connections")?).try_into()?,
            frontends: hash_map(open("frontends")?)?,
            backends: Slots::new(open("backends")?)?,
            members: Members::new(Box::new(members), Box::new(spill)),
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

    /// Returns the set's backends, including those that are draining.
    pub fn backends(&self, set: SetId) -> impl Iterator<Item = io::Result<Address>> {
        slots_from(&self.backends, set, 0).filter_map(|slot| slot.map(Slot::backend).transpose())
    }

    pub fn is_member(&self, key: &MemberKey) -> io::Result<bool> {
        self.members.contains(key)
    }
}
