//! Declares the maps that the programs use. `docs/architecture.md` says what each one holds.
//!
//! Where a hash map or a trie has a capacity of 1 here, the agent sets the real capacity from its
//! flags.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, SkStorage},
    macros::{btf_map, map},
    maps::RingBuf,
};
use lb_common::{
    Address, Affinity, AffinityKey, CACHE_FILTER_WORDS, CachedFlow, CheckedBackend, Chunk,
    ChunkKey, Connection, Counters, Datagrams, Device, FLOW_CACHE_ENTRIES, FRONTEND_FILTER_WORDS,
    Frontend, Host, Ip, Lease, MemberKey, Meter, Namespace, NodeMac, RangeKey, RecentPick, Rows,
    RowsKey, SlotKey, SpillKey, Spread, Stream, Tracing, Tuple, WATCH_SLOT_COUNT, WatchSlot,
};

/// A hash map that allocates each entry when it is added, so that unused capacity costs little
/// memory.
type Sparse<K, V> = HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map(name = "frontends")]
pub static FRONTENDS: Sparse<Address, Frontend> = HashMap::new();

#[btf_map(name = "backends")]
pub static BACKENDS: Sparse<SlotKey, CheckedBackend> = HashMap::new();

#[btf_map(name = "shares")]
pub static SHARES: Sparse<ChunkKey, Chunk> = HashMap::new();

#[btf_map(name = "members")]
pub static MEMBERS: Sparse<MemberKey, u32> = HashMap::new();

#[btf_map(name = "affinity")]
pub static AFFINITY: LruHashMap<AffinityKey, Affinity, 1> = LruHashMap::new();

#[btf_map(name = "connections")]
pub static CONNECTIONS: SkStorage<Connection> = SkStorage::new();

pub const STREAM_SLOTS: usize = 8192;

#[btf_map(name = "streams")]
pub static STREAMS: Array<Stream, STREAM_SLOTS> = Array::new();

#[btf_map(name = "datagrams")]
pub static DATAGRAMS: SkStorage<Datagrams> = SkStorage::new();

#[btf_map(name = "datagram_spill")]
pub static DATAGRAM_SPILL: LruHashMap<SpillKey, Address, 2048> = LruHashMap::new();

#[btf_map(name = "host")]
pub static HOST: Array<Host, 1> = Array::new();

#[btf_map(name = "namespaces")]
pub static NAMESPACES: HashMap<u64, Namespace, 4096, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

pub const PLAIN_SLOTS: usize = 512;

#[btf_map(name = "plain_namespaces")]
pub static PLAIN_NAMESPACES: Array<u64, PLAIN_SLOTS> = Array::new();

#[map(name = "new_namespaces")]
pub static NEW_NAMESPACES: RingBuf = RingBuf::with_byte_size(4 << 10, 0);

#[btf_map(name = "namespace_cookies")]
pub static NAMESPACE_COOKIES: SkStorage<u64> = SkStorage::new();

#[btf_map(name = "source_ranges")]
pub static SOURCE_RANGES: LpmTrie<RangeKey, u32, 1> = LpmTrie::new();

#[btf_map(name = "frontend_filter")]
pub static FRONTEND_FILTER: Array<u64, { FRONTEND_FILTER_WORDS as usize }> = Array::new();

#[btf_map(name = "devices")]
pub static DEVICES: HashMap<u32, Device, 4096, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

/// This maps each backend to the id that stands for it in a tag and in nftables.
#[btf_map(name = "backend_ids")]
pub static BACKEND_IDS: Sparse<Address, u32> = HashMap::new();

#[btf_map(name = "leases")]
pub static LEASES: HashMap<Ip, Lease, { Lease::CAPACITY }, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

#[btf_map(name = "flow_cache")]
pub static FLOW_CACHE: HashMap<
    Tuple,
    CachedFlow,
    FLOW_CACHE_ENTRIES,
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();

#[btf_map(name = "cache_filter")]
pub static CACHE_FILTER: Array<u64, { CACHE_FILTER_WORDS as usize }> = Array::new();

/// The keys are interface indexes, and each value holds a [`DeviceUse`](lb_common::DeviceUse).
#[btf_map(name = "cache_devices")]
pub static CACHE_DEVICES: HashMap<u32, u32, 4096, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map(name = "spreads")]
pub static SPREADS: HashMap<
    Address,
    Spread,
    { Spread::MAX_FRONTENDS },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();

#[btf_map(name = "spread_rows")]
pub static SPREAD_ROWS: HashMap<
    RowsKey,
    Rows,
    { Spread::MAX_TABLES * Spread::CHUNKS },
    { BPF_F_NO_PREALLOC as usize },
> = HashMap::new();

#[btf_map(name = "spread_nodes")]
pub static SPREAD_NODES: Array<NodeMac, 256> = Array::new();

/// Each value is the node's number.
#[btf_map(name = "spread_senders")]
pub static SPREAD_SENDERS: HashMap<NodeMac, u32, 256, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

pub const SPREAD_MEMORY_BUCKETS: usize = 4096;
pub const SPREAD_MEMORY_WAYS: usize = 4;

#[btf_map(name = "spread_memory")]
pub static SPREAD_MEMORY: Array<[u64; SPREAD_MEMORY_WAYS], SPREAD_MEMORY_BUCKETS> = Array::new();

pub const METER_SLOTS: usize = 8192;

#[btf_map(name = "meters")]
pub static METERS: Array<Meter, METER_SLOTS> = Array::new();

#[map(name = "busy_flows")]
pub static BUSY_FLOWS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

#[btf_map(name = "counters")]
pub static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();

pub const RECENT_PICK_SLOTS: usize = 1024;

#[btf_map(name = "recent_picks")]
pub static RECENT_PICKS: Array<RecentPick, RECENT_PICK_SLOTS> = Array::new();

#[btf_map(name = "watch_slots")]
pub static WATCH_SLOTS: Array<WatchSlot, WATCH_SLOT_COUNT> = Array::new();

#[map(name = "health_events")]
pub static HEALTH_EVENTS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

#[btf_map(name = "tracing")]
pub static TRACING: Array<Tracing, 1> = Array::new();

#[map(name = "trace_events")]
pub static TRACE_EVENTS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);
