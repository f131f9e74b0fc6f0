//! The keys and values of nearside's BPF maps, shared by the kernel programs and the agent.
//!
//! These types are a stored format, because pinned maps outlive the agent that wrote them. Their
//! field names are visible too, since `bpftool` prints them from the maps' BTF.
//!
//! `service` and `shares` describe Services, and `socket` and `namespace` are for the socket hooks.
//! `packet`, `tag`, `flow_cache`, `spread` and `lease` belong to the packet path. `events` and
//! `passive_health` are what the programs report, and `observations` is what one agent leaves for
//! the next.
#![no_std]

mod address;
mod events;
mod flow_cache;
mod lease;
mod namespace;
mod observations;
mod packet;
mod passive_health;
mod service;
mod shares;
mod socket;
mod spread;
mod tag;

pub use address::{Address, Ip, Protocol, Scope};
pub use events::{Counter, Counters, PickMethod, TraceEvent, Tracing};
pub use flow_cache::{
    Approval, Arrival, CACHE_FILTER_WORDS, CachedFlow, DeviceUse, Direction, FLOW_CACHE_ENTRIES,
    Meter, NextHop, Sequence, Tuple, cache_filter_bit,
};
pub use lease::Lease;
pub use namespace::{Namespace, Path};
pub use observations::{Counts, ListedPod, verdict};
pub use packet::{
    Device, FILTER_WORDS, FRONTEND_FILTER_WORDS, Host, RangeKey, RecentPick, block_bit, filter_bit,
};
pub use passive_health::{HealthEvent, HealthEventKind, WATCH_SLOT_COUNT, WatchSlot};
pub use service::{
    Affinity, AffinityKey, CheckedBackend, Frontend, MemberKey, Membership, SetId, SlotKey,
    TierPercentages,
};
pub use shares::{Chunk, ChunkKey, Column, hash_of_ip};
pub use socket::{
    BYPASS_PRIORITY, Connection, Datagrams, PARKING_PORT, Pair, Recent, SpillKey, Stream,
};
pub use spread::{MacWords, NodeMac, NodeNumber, OfferKey, Rows, RowsKey, Spread, StoredOffer};
pub use tag::{Tag, Verdict};

/// This lists each map whose layout has changed since version 1, with its current version. Add a
/// map here whenever its key or value changes in meaning.
const LAYOUTS: &[(&str, u32)] = &[
    ("devices", 2),
    // The Service maps refer to each other, so they change their version together.
    ("frontends", 2),
    ("frontend_filter", 2),
    ("backends", 2),
    ("members", 2),
    ("shares", 2),
    ("source_ranges", 2),
];

/// Returns the version in the name of the folder where a map is pinned. Separate folders keep a
/// release from adopting a map that it would misread.
pub fn layout_version(map: &str) -> u32 {
    LAYOUTS.iter().find(|(name, _)| *name == map).map_or(1, |&(_, version)| version)
}

/// Declares a map key or value, and proves at compile time that it has no padding.
macro_rules! map_type {
    (
        $(#[$meta:meta])*
        pub struct $name:ident, $size:literal bytes {
            $($(#[$field_meta:meta])* pub $field:ident: $type:ty,)+
        }
    ) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default)]
        #[cfg_attr(feature = "user", derive(bytemuck::Pod, bytemuck::Zeroable))]
        pub struct $name {
            $($(#[$field_meta])* pub $field: $type,)+
        }

        const _: () = assert!(size_of::<$name>() == $size && $size == 0 $(+ size_of::<$type>())+);

        #[cfg(feature = "user")]
        #[expect(unsafe_code, reason = "aya moves map entries as bytes")]
        // SAFETY: the fields are integers, and the assertion above rules out padding.
        unsafe impl aya::Pod for $name {}
    };
}
use map_type;
