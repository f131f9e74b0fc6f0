//! What the hooks remember about a socket.

use crate::{Address, Ip, map_type};

/// The `SO_PRIORITY` of the agent's own sockets, which are never translated, so that no Service can
/// cut the agent off. Only a privileged process can set it, and queues treat it as priority 0.
pub const BYPASS_PRIORITY: u32 = 0x6e73_0000;

/// A connected UDP socket with no backend is parked on the discard port of its own address. That
/// needs no route, keeps its source address, and makes the kernel refuse what it sends.
pub const PARKING_PORT: u16 = 9;

map_type! {
    /// Value of `connections`: what a connected socket dialled, and where it was sent.
    pub struct Connection, 40 bytes {
        pub frontend: Address,
        /// The socket's own address with [`PARKING_PORT`] while it waits for a backend.
        pub backend: Address,
    }
}

map_type! {
    /// Value of `streams`: a slot that one TCP socket at a time uses in place of a [`Connection`].
    pub struct Stream, 32 bytes {
        /// The owner, or the last one if `claims` is zero.
        pub socket_cookie: u64,
        pub claims: u32,
        /// The frontend. Its port is zero once the socket has dialled something else.
        pub ip: Ip,
        pub port: u16,
        /// The backend's filter bit.
        pub backend: u16,
    }
}

map_type! {
    pub struct Pair, 40 bytes {
        pub from: Address,
        pub to: Address,
    }
}

map_type! {
    /// A socket's latest pairs. Older ones move to the shared map `datagram_spill`.
    pub struct Recent, 164 bytes {
        pub pairs: [Pair; Recent::CAPACITY],
        /// How many pairs were ever added.
        pub added: u32,
    }
}

impl Recent {
    pub const CAPACITY: usize = 4;
}

map_type! {
    /// Value of `datagrams`: the Services that a UDP socket has sent to.
    pub struct Datagrams, 328 bytes {
        /// From frontend to the backend chosen for it.
        pub choices: Recent,
        /// From backend to the frontend that its replies seem to come from.
        pub replies: Recent,
    }
}

map_type! {
    /// Key of `datagram_spill`, whose value is the other half of the [`Pair`].
    pub struct SpillKey, 32 bytes {
        pub socket_cookie: u64,
        pub from: Address,
        /// 0 for [`Datagrams::choices`], 1 for [`Datagrams::replies`].
        pub table: u32,
    }
}
