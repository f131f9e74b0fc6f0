//! The maps that describe Services, bundled for the reconciler.

use std::io;

use aya::maps::MapData;
use lb_common::{Address, CheckedBackend, Chunk, ChunkKey, Frontend, MemberKey, SetId, SlotKey};

use super::{
    access::{ArrayMap, Map, ScanMap, array, hash_map},
    frontends::Frontends,
    source_ranges::{RangeTrie, SourceRange},
};

/// The Service maps as the reconciler sees them. A write to `frontends` also keeps the prefilter
/// in step.
pub struct ServiceMaps {
    pub frontends: Box<dyn ScanMap<Address, Frontend>>,
    pub sets: SetMaps,
    /// The map `shares`, and the number of chunks that fit in it.
    pub shares: (Box<dyn ScanMap<ChunkKey, Chunk>>, usize),
    pub ranges: Box<dyn Map<(SetId, SourceRange), u32>>,
}

/// The maps that hold the sets of backends.
pub struct SetMaps {
    pub backends: Box<dyn ScanMap<SlotKey, CheckedBackend>>,
    pub members: Box<dyn ScanMap<MemberKey, u32>>,
    /// The number of backends that fit, over all sets.
    pub capacity: usize,
}

/// The Service maps one by one, under the kernel's names for them. Tests supply maps in memory.
pub struct Stores {
    pub frontends: Box<dyn ScanMap<Address, Frontend>>,
    pub frontend_filter: Box<dyn ArrayMap<u64>>,
    pub backends: Box<dyn ScanMap<SlotKey, CheckedBackend>>,
    pub members: Box<dyn ScanMap<MemberKey, u32>>,
    pub source_ranges: Box<dyn Map<(SetId, SourceRange), u32>>,
    pub shares: Box<dyn ScanMap<ChunkKey, Chunk>>,
    pub backend_capacity: usize,
    pub chunk_capacity: usize,
}

impl ServiceMaps {
    pub(in crate::datapath) const NAMES: [&str; 6] =
        ["frontends", "frontend_filter", "backends", "members", "source_ranges", "shares"];

    pub(in crate::datapath) fn new(
        open: impl Fn(&str) -> anyhow::Result<MapData>,
    ) -> anyhow::Result<Self> {
        let [frontends, filter, backends, members, ranges, shares] = Self::NAMES.map(open);
        let (backends, shares) = (backends?, shares?);
        Ok(Self::from_stores(Stores {
            frontends: Box::new(hash_map(frontends?)?),
            frontend_filter: Box::new(array(filter?)?),
            backend_capacity: backends.info()?.max_entries() as usize,
            backends: Box::new(hash_map(backends)?),
            members: Box::new(hash_map(members?)?),
            source_ranges: Box::new(RangeTrie::new(ranges?)?),
            chunk_capacity: shares.info()?.max_entries() as usize,
            shares: Box::new(hash_map(shares)?),
        })?)
    }

    /// Bundles the maps, and rebuilds the prefilter from what `frontends` holds.
    pub fn from_stores(stores: Stores) -> io::Result<Self> {
        Ok(Self {
            frontends: Box::new(Frontends::new(stores.frontends, stores.frontend_filter)?),
            sets: SetMaps {
                backends: stores.backends,
                members: stores.members,
                capacity: stores.backend_capacity,
            },
            shares: (stores.shares, stores.chunk_capacity),
            ranges: stores.source_ranges,
        })
    }
}
