//! The map types in which the socket hooks remember what they have done for a socket.

use crate::{Address, Ip, map_type};

/// The `SO_PRIORITY` of the agent's own sockets. Such sockets are never translated, so no Service
/// can cut the agent off from the API server. Only a privileged process can set this priority, and
/// queues treat it as priority 0.
pub const BYPASS_PRIORITY: u32 = 0x6e73_0000;

/// A connected UDP socket with no backend is parked, which means that it is connected to this port
/// of its own address. That needs no route, keeps the socket's source address, and makes the kernel
/// refuse what the socket sends. A socket that finds no backend when it connects is parked on
/// loopback instead, since it may have no address yet. Port 9 is the discard port.
pub const PARKING_PORT: u16 = 9;

map_type! {
    /// The value of the socket storage `connections`, which records the frontend that a connected
    /// socket dialled and the backend that it got.
    pub struct Connection, 40 bytes {
        pub frontend: Address,
        /// While the socket is parked, this is a local address with [`PARKING_PORT`].
        pub backend: Address,
    }
}

map_type! {
    /// The value of `streams`. A TCP socket borrows one of these slots, which is cheaper than
    /// allocating a [`Connection`].
    pub struct Stream, 32 bytes {
        /// The socket that owns the slot, or the last owner if `claims` is zero.
        pub socket_cookie: u64,
        pub claims: u32,
        /// This is the frontend's address, and `port` is its port. The port is set to zero if the
        /// socket later connects to something that is not a Service.
        pub ip: Ip,
        pub port: u16,
        /// The backend's [short tag](crate::WatchSlot::short_tag), which is stored in place of its
        /// address.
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
    /// A ring of a UDP socket's latest address translations. Older pairs move to the shared map
    /// `datagram_spill`.
    pub struct Recent, 164 bytes {
        pub pairs: [Pair; Recent::CAPACITY],
        /// The number of pairs that have ever been added, which also says which one is overwritten
        /// next.
        pub added: u32,
    }
}

impl Recent {
    pub const CAPACITY: usize = 4;
}

map_type! {
    /// The value of the socket storage `datagrams`, which records the Services that a UDP socket
    /// has sent to.
    pub struct Datagrams, 328 bytes {
        /// This maps each frontend to the backend that was chosen for it.
        pub choices: Recent,
        /// This maps each backend to the frontend that its replies must appear to come from, for
        /// reverse NAT.
        pub replies: Recent,
    }
}

map_type! {
    /// The key of `datagram_spill`, whose value is the `to` address of the [`Pair`].
    pub struct SpillKey, 32 bytes {
        pub socket_cookie: u64,
        pub from: Address,
        /// This is 0 for a pair of [`Datagrams::choices`], and 1 for a pair of
        /// [`Datagrams::replies`].
        pub table: u32,
    }
}
