//! What the agent tells the kernel about Services.

use crate::{Address, Ip, map_type};

map_type! {
    /// Value of `frontends`, whose key is the frontend's [`Address`].
    #[derive(PartialEq, Eq)]
    pub struct Frontend, 128 bytes {
        /// Stands for the Service port, so that its frontends share their affinity. The upper half
        /// stands for its namespace.
        pub service_port: u64,
        /// Counted by the programs, from zero with each change of the entry.
        pub connections: u64,
        /// With the frontend's address, names the set of backends in use.
        pub generation: u32,
        /// The size of that set. Zero refuses clients.
        pub count: u32,
        /// Zero without ClientIP affinity.
        pub affinity_seconds: u32,
        /// How many source ranges follow the backends in the set. With none, every client may come.
        pub ranges: u16,
        pub flags: u8,
        /// Where the backends are, as an index into [`Frontend::TIERS`].
        pub tier: u8,
        /// Copies of the set's first slots, which spare most picks a second lookup.
        pub first: [CheckedBackend; Frontend::FIRST],
    }
}

impl Frontend {
    pub const FIRST: usize = 4;
    pub const TIERS: [&str; 8] =
        ["none", "node", "pool", "zone", "cluster", "any", "label", "hints"];

    /// Outside clients have a frontend of their own, with the scope [`Scope::Outside`].
    pub const HAS_OUTSIDE: u8 = 1;
    /// A Local policy has left the set empty, and other nodes have endpoints.
    pub const ONLY_ELSEWHERE: u8 = 2;
    /// One of the node's addresses is in the source ranges.
    pub const ADMITS_HOST: u8 = 4;
    /// To outside clients it is no frontend at all.
    pub const ONLY_INSIDE: u8 = 8;
    /// The node holds this ClusterIP itself, as NodeLocal DNSCache makes it. The hooks leave it to
    /// the packet path, where the holder's `notrack` rules decide who gets the traffic.
    pub const HELD_BY_NODE: u8 = 16;

    /// Those of its backends and source ranges. Draining backends follow them.
    pub fn slots(&self) -> u32 {
        self.count + u32::from(self.ranges)
    }
}

map_type! {
    /// A backend with proof of whose it is. The kernel reuses a replaced entry's memory at once, so
    /// a program can find another frontend's bytes in the entry that it has just looked up.
    #[derive(PartialEq, Eq)]
    pub struct CheckedBackend, 24 bytes {
        pub backend: Address,
        pub seal: u32,
    }
}

impl CheckedBackend {
    pub fn new(frontend: &Address, backend: &Address) -> Self {
        Self { backend: *backend, seal: Self::checksum(frontend, backend) }
    }

    #[inline(always)]
    pub fn checksum(frontend: &Address, backend: &Address) -> u32 {
        backend.mixed_into(frontend.mixed_into(1))
    }
}

map_type! {
    /// A set of backends, which never changes once its frontend points at it.
    ///
    /// The frontend is part of the name, so a stale or torn generation can miss but can never
    /// lead to another frontend's backends.
    #[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
    pub struct SetId, 24 bytes {
        pub frontend: Address,
        pub generation: u32,
    }
}

map_type! {
    /// Key of `backends`, whose value is the backend's [`Address`]. A source range is an address
    /// with no protocol, whose port is the length of its prefix. The slots after the ranges hold the
    /// draining backends, which keep their flows and get no new ones.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct SlotKey, 28 bytes {
        pub set: SetId,
        pub slot: u32,
    }
}

map_type! {
    /// Key of `members`, which tells in one lookup whether a remembered backend is still in use.
    /// The value is its slot. Only the sets of UDP frontends and those with affinity are listed.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct MemberKey, 44 bytes {
        pub set: SetId,
        pub backend: Address,
    }
}

impl MemberKey {
    /// Its length as a prefix in `member_spill`.
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;
}

map_type! {
    /// Key of `affinity`.
    pub struct AffinityKey, 24 bytes {
        pub service_port: u64,
        /// For a socket, eight `0xff` bytes and then its network namespace's cookie.
        pub client: Ip,
    }
}

map_type! {
    /// Value of `affinity`.
    pub struct Affinity, 24 bytes {
        pub backend: Address,
        /// Seconds since boot.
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
