//! The map types in which the agent describes Services to the kernel programs.

use crate::{Address, Ip, address::mix, map_type};

/// Identifies a set of backends or a set of source ranges. Many frontends can point at one set.
pub type SetId = u32;

/// A percentage for each tier that a rule can list, which are `node` to `label` in
/// [`Frontend::TIERS`].
pub type TierPercentages = [u8; 6];

map_type! {
    /// The value of `frontends`, whose key is the frontend's [`Address`].
    #[derive(PartialEq, Eq)]
    pub struct Frontend, 152 bytes {
        /// A hash that identifies the Service port, so that all of its frontends share their
        /// affinity entries. The upper 32 bits identify the Service's namespace.
        pub service_port: u64,
        /// The number of connections that the hooks have counted since the tiers or
        /// `outside_pool` last changed.
        pub connections: u64,
        /// The frontend's backends are in this set.
        pub set: SetId,
        /// The frontend's source ranges are in this set, if it has any.
        pub range_set: SetId,
        /// This holds the [`checksum`](Self::checksum) of the frontend's address and the two ids.
        pub seal: u32,
        /// The number of backends that take new connections. If it is zero, clients are refused.
        pub count: u32,
        /// The timeout of ClientIP affinity, or zero if the Service has no affinity.
        pub affinity_seconds: u32,
        /// The number of source ranges. If it is zero, every client is allowed.
        pub ranges: u16,
        pub flags: u8,
        /// The tier that the backends come from, as an index into [`Frontend::TIERS`].
        pub tier: u8,
        /// The table in `shares` that gives each slot its share, or zero if picks are even and
        /// random.
        pub share_table: SetId,
        /// This is 1 if that table is for `client-hash`.
        pub is_hashed: u32,
        /// Copies of the backends of a small set, which save a pick the lookup in `backends`.
        pub copies: [CheckedBackend; Frontend::COPIES],
        /// If the backends come from several tiers, each tier's percentage. Only the agent reads
        /// it.
        pub tier_percentages: TierPercentages,
        /// The share of new connections that goes to backends outside this node's pool, out of
        /// [`Frontend::WHOLE`]. Only the agent reads it.
        pub outside_pool: u16,
    }
}

impl Frontend {
    /// A set with no more backends than this is small. Only larger sets are changed in place.
    pub const COPIES: usize = 4;
    pub const TIERS: [&str; 9] =
        ["none", "node", "pool", "zone", "cluster", "any", "label", "hints", "mixed"];
    /// The value of `outside_pool` if every connection leaves the pool.
    pub const WHOLE: u16 = 10_000;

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
    /// This flag means that traffic from pods and the host is left untouched, as if there were no
    /// frontend.
    pub const ONLY_OUTSIDE: u8 = 32;
    /// This flag means that the address is the node's own, and that all traffic is left untouched
    /// while a socket of the host listens on the port.
    pub const YIELDS_TO_HOST: u8 = 64;
    /// This flag means that the entry for outside clients can have backends on other nodes, which
    /// need SNAT. That is so at a pool's address, unless the traffic policy is Local.
    pub const OUTSIDE_MAY_BE_REMOTE: u8 = 128;

    /// The kernel reuses a replaced entry's memory at once, so a program can find another
    /// frontend's bytes in the entry that it has just looked up. The checksum shows whose ids it
    /// has read.
    #[inline(always)]
    pub fn checksum(address: &Address, set: SetId, range_set: SetId) -> u32 {
        address.hash_with(mix(mix(1, set), range_set))
    }
}

map_type! {
    /// The value of `backends`. It has a checksum that ties it to its set, for the same reason that
    /// a [`Frontend`] has one.
    #[derive(PartialEq, Eq)]
    pub struct CheckedBackend, 24 bytes {
        pub backend: Address,
        pub seal: u32,
    }
}

impl CheckedBackend {
    pub fn new(set: SetId, backend: &Address) -> Self {
        Self { backend: *backend, seal: Self::checksum(set, backend) }
    }

    #[inline(always)]
    pub fn checksum(set: SetId, backend: &Address) -> u32 {
        backend.hash_with(mix(1, set))
    }
}

map_type! {
    /// The key of `backends`. A set's slots are numbered from zero, and each holds one backend that
    /// takes new connections.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct SlotKey, 8 bytes {
        pub set: SetId,
        pub slot: u32,
    }
}

map_type! {
    /// The key of `members`, which tells in one lookup whether a remembered backend is still in a
    /// set. The value is a [`Membership`]. Only the sets of UDP frontends and of frontends with
    /// affinity are listed.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct MemberKey, 24 bytes {
        pub set: SetId,
        pub backend: Address,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Membership {
    /// The backend has a slot, and takes new connections.
    Active = 1,
    /// The backend is terminating. It keeps its UDP flows, and has no slot.
    Draining = 2,
    /// The backend has a share of zero. It keeps its UDP flows and the clients that have affinity
    /// to it, and has no slot.
    Paused = 3,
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

    fn address(host: u8, port: u16) -> Address {
        Address::new([10, 0, 0, host].into(), port, Protocol::Tcp)
    }

    #[test]
    fn a_backends_checksum_matches_only_its_own_set_and_address() {
        let backend = address(2, 8080);
        let checksum = CheckedBackend::new(2, &backend).seal;
        for other in 3..=255 {
            assert_ne!(CheckedBackend::checksum(other.into(), &backend), checksum);
            assert_ne!(CheckedBackend::checksum(2, &address(other, 8080)), checksum);
            let of_nothing = CheckedBackend::checksum(other.into(), &Address::default());
            assert_ne!(of_nothing, CheckedBackend::default().seal);
        }
    }

    #[test]
    fn a_frontends_checksum_matches_only_its_own_address_and_sets() {
        let frontend = address(1, 80);
        let checksum = Frontend::checksum(&frontend, 1, 2);
        assert_ne!(Frontend::checksum(&frontend, 2, 1), checksum);
        for other in 3..=255 {
            assert_ne!(Frontend::checksum(&address(other, 80), 1, 2), checksum);
            assert_ne!(Frontend::checksum(&frontend, other.into(), 2), checksum);
            assert_ne!(Frontend::checksum(&frontend, 1, other.into()), checksum);
        }
    }
}
