//! The maps. The agent sets the capacities that are given as 1 here.
//!
//! Two releases' programs use `flow_filter` and the `handover` maps at once during an upgrade, so
//! those never change.

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, SkStorage},
    macros::{btf_map, map},
    maps::RingBuf,
};
use lb_common::{
    Address, Affinity, AffinityKey, Connection, Counters, Datagrams, Device, FILTER_WORDS,
    FRONTEND_FILTER_WORDS, Flow, FragmentKey, Fragmented, Frontend, Handed, Host, Ip, Listed,
    MemberKey, NEWS_CAPACITY, News, RangeKey, Shortcut, SlotKey, SpillKey, Stream, Tracing, Tuple,
    Witness,
};

use crate::packet::Scratch;

/// Allocated entry by entry so that unused capacity costs little.
type Sparse<K, V> = HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map(name = "frontends")]
pub static FRONTENDS: Sparse<Address, Frontend> = HashMap::new();

/// The flag makes it start on a page, so that no place lies across two lines of the cache.
#[btf_map(name = "shortcuts")]
pub static SHORTCUTS: Array<
    Shortcut,
    { (Shortcut::MOST_ROWS * Shortcut::ROW) as usize },
    { BPF_F_MMAPABLE as usize },
> = Array::new();

#[btf_map(name = "shortcut_mask")]
pub static SHORTCUT_MASK: Array<u32, 1> = Array::new();

#[btf_map(name = "backends")]
pub static BACKENDS: Sparse<SlotKey, Address> = HashMap::new();

#[btf_map(name = "members")]
pub static MEMBERS: Sparse<MemberKey, u32> = HashMap::new();

/// Those that `members` has no room for. A trie is slower, but has no buckets to pay for in advance.
#[btf_map(name = "member_spill")]
pub static MEMBER_SPILL: LpmTrie<MemberKey, u32, 1> = LpmTrie::new();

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

#[btf_map(name = "source_ranges")]
pub static SOURCE_RANGES: LpmTrie<RangeKey, u32, 1> = LpmTrie::new();

#[btf_map(name = "frontend_filter")]
pub static FRONTEND_FILTER: Array<u64, { FRONTEND_FILTER_WORDS as usize }> = Array::new();

#[btf_map(name = "devices")]
pub static DEVICES: HashMap<u32, Device, 4096, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map(name = "flows")]
pub static FLOWS: Array<Flow, 1> = Array::new();

#[btf_map(name = "flow_index")]
pub static FLOW_INDEX: Sparse<Tuple, u32> = HashMap::new();

pub const FLOW_FILTER_ADDRESSES: u32 = 16_384;
pub const FLOW_FILTER_IPS: u32 = 2048;

/// Two counts an entry, as the kernel gives each entry eight bytes.
#[btf_map(name = "flow_filter")]
pub static FLOW_FILTER: Array<
    [u32; 2],
    { (FLOW_FILTER_ADDRESSES + FLOW_FILTER_IPS) as usize / 2 },
> = Array::new();

#[btf_map(name = "fragments")]
pub static FRAGMENTS: LruHashMap<FragmentKey, Fragmented, 1024> = LruHashMap::new();

#[btf_map(name = "counters")]
pub static COUNTERS: PerCpuArray<Counters, 1> = PerCpuArray::new();

#[btf_map(name = "scratch")]
pub static SCRATCH: PerCpuArray<Scratch, 2> = PerCpuArray::new();

#[btf_map(name = "handover")]
pub static HANDOVER: HashMap<Tuple, Handed, NEWS_CAPACITY, { BPF_F_NO_PREALLOC as usize }> =
    HashMap::new();

/// A trie, because that takes no memory between handovers.
#[btf_map(name = "handover_order")]
pub static HANDOVER_ORDER: LpmTrie<u32, News, NEWS_CAPACITY> = LpmTrie::new();

/// Whether a handover is on, and the turn in `handover_order`.
#[btf_map(name = "handover_switch")]
pub static HANDOVER_SWITCH: Array<u32, 2> = Array::new();

pub const WITNESS_SLOTS: usize = 2048;

#[btf_map(name = "witnesses")]
pub static WITNESSES: Array<Witness, WITNESS_SLOTS> = Array::new();

#[map(name = "signs")]
pub static SIGNS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

#[btf_map(name = "tracing")]
pub static TRACING: Array<Tracing, 1> = Array::new();

#[map(name = "decisions")]
pub static DECISIONS: RingBuf = RingBuf::with_byte_size(64 << 10, 0);

// Only agents use the rest.

#[btf_map(name = "corrections")]
pub static CORRECTIONS: HashMap<Listed, Ip, 2048, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map(name = "verdicts")]
pub static VERDICTS: HashMap<Address, u32, 2048, { BPF_F_NO_PREALLOC as usize }> = HashMap::new();

#[btf_map(name = "unsaved")]
pub static UNSAVED: Array<u64, { FILTER_WORDS as usize }> = Array::new();
