//! The map types with which TC spreads the connections to a pool's address over the pool's nodes.

use crate::{Address, Ip, Tuple, map_type};

/// Identifies a node of the pool within this node's maps and tags. Other nodes number it
/// differently.
pub type NodeNumber = u8;
/// A MAC address, in the units in which a frame's header is aligned.
pub type MacWords = [u16; 3];

map_type! {
    /// The value of `spreads`, whose key is a frontend at a pool's address.
    #[derive(PartialEq)]
    pub struct Spread, 104 bytes {
        /// A bit for each node that takes new connections from the clients with affinity to it.
        pub keeps_clients: [u64; 4],
        /// A bit for each node that keeps the flows that it has.
        pub keeps_flows: [u64; 4],
        /// The [`NodeMac::filter_bit`] of every other node is set here, which spares most clients'
        /// frames the lookup in `spread_senders`.
        pub senders: u64,
        /// The frontend's table in `spread_rows`, or zero if every flow goes to `first`.
        pub table: u32,
        /// The index of this node's device on the address's subnet.
        pub device: u32,
        /// How long a quiet flow's or client's node is remembered, or zero if it is not.
        pub memory_seconds: u32,
        /// The MAC address of `device`.
        pub mac: MacWords,
        /// The node for a flow that has no row.
        pub first: NodeNumber,
        /// The node after this one, in a ring that all nodes order alike.
        pub next: NodeNumber,
        /// A packet's hop limit is lowered to this when the packet is first passed on.
        pub passing_hop_limit: u8,
        pub flags: u8,
        /// This field and the next three hold what this node has offered to its peers for the
        /// frontend. Only a later agent reads them.
        pub own_grade: u8,
        pub own_keeps: u8,
        pub own_weight: u32,
        pub is_local: u32,
    }
}

impl Spread {
    pub const MAX_FRONTENDS: usize = 1024;
    /// Half of this is room for the tables that are being replaced.
    pub const MAX_TABLES: usize = 256;
    /// With this many rows, a node's share differs from the share that its weight asks for by about
    /// a quarter of a percentage point.
    pub const ROWS: usize = Self::CHUNKS * Self::CHUNK_ROWS;
    pub const CHUNKS: usize = 8;
    /// A chunk and the kernel's header for it just fit in one page.
    pub const CHUNK_ROWS: usize = 2000;

    pub const THIS_NODE: NodeNumber = 0;
    /// A packet with this hop limit is passed on no further. The remaining hops let it reach a
    /// backend.
    pub const LAST_HOP_LIMIT: u8 = 8;

    /// This flag means that only the client's IP address selects the row.
    pub const HASHES_CLIENTS: u8 = 1;
    /// This flag means that a node is remembered for each client, and not for each flow.
    pub const REMEMBERS_CLIENTS: u8 = 2;
    /// This flag means that nftables has the rules that pass a tagged packet to another node.
    pub const CAN_PASS_ON: u8 = 4;

    /// Returns the row for a client's packet. Every node of every release must agree on it, so the
    /// seed is fixed.
    #[inline(always)]
    pub fn row_of(tuple: &Tuple, flags: u8) -> u32 {
        let hash = match flags & Self::HASHES_CLIENTS {
            0 => tuple.flow_hash(1),
            _ => client_hash(tuple.source.ip, 1),
        };
        ((u64::from(hash) * Self::ROWS as u64) >> u32::BITS) as u32
    }

    /// Returns the hash under which the node of a client's packet is remembered.
    #[inline(always)]
    pub fn memory_key(tuple: &Tuple, flags: u8) -> u32 {
        match flags & Self::REMEMBERS_CLIENTS {
            0 => tuple.flow_hash(2),
            _ => client_hash(tuple.source.ip, tuple.destination.fast_hash(2)),
        }
    }
}

#[inline(always)]
fn client_hash(ip: Ip, seed: u32) -> u32 {
    Address { ip, ..Address::default() }.hash_with(seed)
}

map_type! {
    /// The key of `spread_rows`.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct RowsKey, 8 bytes {
        pub table: u32,
        pub chunk: u32,
    }
}

/// The value of `spread_rows`. A row's low byte is the node that takes its new connections, and its
/// high byte is the node most likely to have the open connections that the first does not know.
pub type Rows = [u16; Spread::CHUNK_ROWS];

map_type! {
    /// The value of `spread_nodes`, whose index is the node's number, and the key of
    /// `spread_senders`.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct NodeMac, 8 bytes {
        pub mac: MacWords,
        pub unused: u16,
    }
}

impl NodeMac {
    /// Only the last two bytes are hashed, because one vendor's MAC addresses share their first
    /// bytes.
    #[inline(always)]
    pub fn filter_bit(&self) -> u64 {
        1 << (u32::from(self.mac[2]).wrapping_mul(0x9e37_79b1) >> 26)
    }
}

map_type! {
    /// The key of `peer_offers`, in which an agent leaves its peers' offers for the next agent.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct OfferKey, 24 bytes {
        pub frontend: Address,
        /// A hash of the peer's name.
        pub node: u32,
    }
}

map_type! {
    /// The value of `peer_offers`.
    #[derive(PartialEq)]
    pub struct StoredOffer, 28 bytes {
        pub node_ip: Ip,
        pub weight: u32,
        pub mac: [u8; 6],
        pub grade: u8,
        pub keeps: u8,
    }
}
