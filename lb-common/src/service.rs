//! The map types in which the agent describes Services to the kernel programs.

use crate::{Address, Ip, map_type};

map_type! {
    /// The value of `frontends`, whose key is the frontend's [`Address`].
    #[derive(PartialEq, Eq)]
    pub struct Frontend, 128 bytes {
        /// A hash that identifies the Service port, so that all of its frontends share their
        /// affinity entries. The upper 32 bits identify the Service's namespace.
        pub service_port: u64,
        /// The number of connections that the hooks have counted since the agent last wrote this
        /// entry.
        pub connections: u64,
        /// The generation and the frontend's address together identify the current set of backends.
        pub generation: u32,
        /// The number of backends that take new connections. If it is zero, clients are refused.
        pub count: u32,
        /// The timeout of ClientIP affinity, or zero if the Service has no affinity.
        pub affinity_seconds: u32,
        /// The number of source ranges, which follow the backends in the set. If it is zero, every
        /// client is allowed.
        pub ranges: u16,
        pub flags: u8,
        /// The tier that the backends come from, as an index into [`Frontend::TIERS`].
        pub tier: u8,
        /// Copies of the set's first backends, which save most picks a lookup in `backends`.
        pub first: [CheckedBackend; Frontend::FIRST],
    }
}

impl Frontend {
    pub const FIRST: usize = 4;
    pub const TIERS: [&str; 8] =
        ["none", "node", "pool", "zone", "cluster", "any", "label", "hints"];

    /// This flag means that outside clients use a separate entry, with the scope
    /// [`Scope::Outside`].
    pub const HAS_OUTSIDE: u8 = 1;
    /// This flag means that a Local traffic policy has left the set empty, although other nodes
    /// have endpoints.
    pub const ONLY_ELSEWHERE: u8 = 2;
    /// This flag means that one of the node's own addresses is in the source ranges.
    pub const ADMITS_HOST: u8 = 4;
    /// This flag means that packets from outside clients are left untouched, as if there were no
    /// frontend.
    pub const ONLY_INSIDE: u8 = 8;
    /// This flag means that the ClusterIP is assigned to a device of the node, as NodeLocal
    /// DNSCache does. The hooks leave such a frontend to the packet path, where that tool's
    /// `notrack` rules decide who gets the traffic.
    pub const HELD_BY_NODE: u8 = 16;

    /// Returns the number of slots that the backends and source ranges take. The draining backends
    /// come after these slots, and are not counted anywhere.
    pub fn slots(&self) -> u32 {
        self.count + u32::from(self.ranges)
    }
}

map_type! {
    /// A backend with a checksum that ties it to its frontend. The kernel reuses a replaced entry's
    /// memory at once, so a program can find another frontend's bytes in the entry that it has just
    /// looked up.
    #[derive(PartialEq, Eq)]
    pub struct CheckedBackend, 24 bytes {
        pub backend: Address,
        /// This holds the [`checksum`](Self::checksum). The name `seal` is part of the pinned map's
        /// BTF.
        pub seal: u32,
    }
}

impl CheckedBackend {
    pub fn new(frontend: &Address, backend: &Address) -> Self {
        Self { backend: *backend, seal: Self::checksum(frontend, backend) }
    }

    #[inline(always)]
    pub fn checksum(frontend: &Address, backend: &Address) -> u32 {
        backend.hash_with(frontend.hash_with(1))
    }
}

map_type! {
    /// Identifies a set of backends. A set never changes once its frontend points at it.
    ///
    /// The frontend is part of the id, so a lookup with a stale or torn generation can fail, but
    /// can never find another frontend's backends.
    #[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct SetId, 24 bytes {
        pub frontend: Address,
        pub generation: u32,
    }
}

map_type! {
    /// The key of `backends`. A set's first slots hold the [`Address`] of each backend. Its source
    /// ranges come next, in an encoding that only the agent reads. The last slots hold the draining
    /// backends, which keep their flows and get no new ones.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct SlotKey, 28 bytes {
        pub set: SetId,
        pub slot: u32,
    }
}

map_type! {
    /// The key of `members`, which tells in one lookup whether a remembered backend is still in a
    /// set. The value is the backend's slot. Only the sets of UDP frontends and of frontends with
    /// affinity are listed.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct MemberKey, 44 bytes {
        pub set: SetId,
        pub backend: Address,
    }
}

impl MemberKey {
    /// The prefix length with which a whole key is stored in the `member_spill` trie.
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}

map_type! {
    /// The key of `affinity`, which remembers each client's backend for ClientIP affinity.
    pub struct AffinityKey, 24 bytes {
        pub service_port: u64,
        /// The client's IP address. A socket has none before it connects, so the hooks use eight
        /// `0xff` bytes followed by the cookie of its network namespace.
        pub client: Ip,
    }
}

map_type! {
    /// The value of `affinity`.
    pub struct Affinity, 24 bytes {
        pub backend: Address,
        /// The time of the client's last connection, in seconds since boot.
        pub last_used: u32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Protocol;

    #[test]
    fn a_checksum_matches_only_its_own_frontend_and_backend() {
        let address = |host: u8, port| Address::new([10, 0, 0, host].into(), port, Protocol::Tcp);
        let (frontend, backend) = (address(1, 80), address(2, 8080));
        let checksum = CheckedBackend::new(&frontend, &backend).seal;
        for other in (3..=255).flat_map(|host| [address(host, 80), address(host, 8080)]) {
            assert_ne!(CheckedBackend::checksum(&other, &backend), checksum);
            assert_ne!(CheckedBackend::checksum(&frontend, &other), checksum);
            assert_ne!(
                CheckedBackend::checksum(&other, &Address::default()),
                CheckedBackend::default().seal
            );
        }
    }
}
