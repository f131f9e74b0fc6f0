//! The maps. The agent sets the capacities that are given as 1 here.

use aya_ebpf::{
    bindings::BPF_F_NO_PREALLOC,
    btf_maps::{Array, HashMap, LruHashMap, SkStorage},
    macros::btf_map,
};
use lb_common::{
    Address, Affinity, AffinityKey, Connection, Datagrams, Frontend, MemberKey, SlotKey, SpillKey,
    Stream,
};

/// Written by the agent, and allocated entry by entry so that unused capacity costs little.
type AgentMap<K, V> = HashMap<K, V, 1, { BPF_F_NO_PREALLOC as usize }>;

#[btf_map(name = "frontends")]
pub static FRONTENDS: AgentMap<Address, Frontend> = HashMap::new();

#[btf_map(name = "backends")]
pub static BACKENDS: AgentMap<SlotKey, Address> = HashMap::new();

#[btf_map(name = "members")]
pub static MEMBERS: AgentMap<MemberKey, u32> = HashMap::new();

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
pub static DATAGRAM_SPILL: LruHashMap<SpillKey, Address, 4096> = LruHashMap::new();
