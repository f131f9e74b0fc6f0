//! Typed handles on the maps that the agent reads and writes.

use std::{io, os::fd::BorrowedFd, path::Path};

use aya::{
    Pod,
    maps::{self, HashMap, IterableMap, LpmTrie, MapData, MapError, SkStorage, lpm_trie::Key},
};
use lb_common::{
    Address, Affinity, AffinityKey, Connection, Frontend, MemberKey, RangeKey, SetId, SlotKey,
};

use super::{frontends::Frontends, members::Members, shortcuts::Shortcuts};

/// A map in the kernel. A full one fails with [`io::ErrorKind::ArgumentListTooLong`].
pub trait WriteMap<K, V>: Send {
    fn put(&mut self, key: &K, value: &V) -> io::Result<()>;
    /// An absent key is no error.
    fn delete(&mut self, key: &K) -> io::Result<()>;
}

pub trait Map<K, V>: WriteMap<K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>>;
    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_>;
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

pub struct ServiceMaps {
    pub frontends: Box<dyn Map<Address, Frontend>>,
    pub backends: Box<dyn Map<SlotKey, Address>>,
    pub members: Box<dyn WriteMap<MemberKey, u32>>,
    /// Keyed by a source range in the form that its slot has.
    pub ranges: Box<dyn WriteMap<MemberKey, u32>>,
    pub backend_capacity: usize,
}

impl ServiceMaps {
    pub(super) const NAMES: [&str; 8] = [
        "frontends",
        "frontend_filter",
        "shortcuts",
        "shortcut_mask",
        "backends",
        "members",
        "member_spill",
        "source_ranges",
    ];

    pub(super) fn new(open: impl Fn(&str) -> anyhow::Result<MapData>) -> anyhow::Result<Self> {
        let [frontends, filter, shortcuts, mask, backends, members, spill, ranges] =
            Self::NAMES.map(open);
        let (shortcuts, backends) = (Shortcuts::new(shortcuts?, mask?)?, backends?);
        Ok(Self {
            frontends: Box::new(Frontends::new(frontends?, filter?, shortcuts)?),
            backend_capacity: backends.info()?.max_entries() as usize,
            backends: Box::new(hash_map(backends)?),
            members: Box::new(Members::new(members?, spill?)?),
            ranges: Box::new(Ranges(maps::Map::LpmTrie(ranges?).try_into()?)),
        })
    }
}

pub(super) fn hash_map<K: Pod, V: Pod>(map: MapData) -> anyhow::Result<HashMap<MapData, K, V>> {
    Ok(maps::Map::HashMap(map).try_into()?)
}

struct Ranges(LpmTrie<MapData, RangeKey, u32>);

fn prefix(&MemberKey { set, backend: range }: &MemberKey) -> Key<RangeKey> {
    Key::new(RangeKey::SET_BITS + u32::from(range.port), RangeKey { set, client: range.ip })
}

impl WriteMap<MemberKey, u32> for Ranges {
    fn put(&mut self, key: &MemberKey, value: &u32) -> io::Result<()> {
        self.0.insert(&prefix(key), value, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &MemberKey) -> io::Result<()> {
        found(self.0.remove(&prefix(key))).map(drop)
    }
}

/// What the hooks keep on connected sockets, and the sets to judge it by.
pub struct Connections {
    stored: SkStorage<MapData, Connection>,
    frontends: HashMap<MapData, Address, Frontend>,
    backends: HashMap<MapData, SlotKey, Address>,
    members: Members,
}

impl Connections {
    pub(super) fn new(open: impl Fn(&str) -> anyhow::Result<MapData>) -> anyhow::Result<Self> {
        Ok(Self {
            stored: maps::Map::SkStorage(open("connections")?).try_into()?,
            frontends: hash_map(open("frontends")?)?,
            backends: hash_map(open("backends")?)?,
            members: Members::new(open("members")?, open("member_spill")?)?,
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

    /// Its backends, the draining ones too, and its source ranges.
    pub fn slots(&self, set: SetId) -> impl Iterator<Item = io::Result<Address>> {
        (0..).map_while(move |slot| Map::get(&self.backends, &SlotKey { set, slot }).transpose())
    }

    pub fn is_member(&self, key: &MemberKey) -> io::Result<bool> {
        self.members.contains(key)
    }
}

pub(super) fn copy_affinity(from: &Path, to: MapData) -> anyhow::Result<()> {
    let open = |map| HashMap::<_, AffinityKey, Affinity>::try_from(maps::Map::LruHashMap(map));
    let (from, mut to) = (open(MapData::from_pin(from)?)?, open(to)?);
    // The walk starts over when the hooks evict the entry that it is at.
    let most = 2 * from.map().info()?.max_entries() as usize;
    for (key, value) in from.iter().take(most).flatten() {
        to.insert(key, value, 0)?;
    }
    Ok(())
}

pub(super) fn found<T>(outcome: Result<T, MapError>) -> io::Result<Option<T>> {
    match outcome.map_err(into_io) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(super) fn into_io(error: MapError) -> io::Error {
    match error {
        MapError::KeyNotFound => io::ErrorKind::NotFound.into(),
        MapError::SyscallError(error) => {
            io::Error::new(error.io_error.kind(), format!("{}: {}", error.call, error.io_error))
        }
        other => io::Error::other(other),
    }
}
