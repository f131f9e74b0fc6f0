//! What an agent leaves in pinned maps for the next agent of the same boot. No kernel program reads
//! it.

use crate::{Frontend, Ip, map_type};

map_type! {
    /// A pod and the address that the cluster lists for it. This is the key of `corrections`, the
    /// map of pod IP overrides. The value is the address that the container runtime or a peer has
    /// reported for the pod, or zero if it has none.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct ListedPod, 24 bytes {
        /// A hash of the pod's UID.
        pub pod: u64,
        pub ip: Ip,
    }
}

map_type! {
    /// The value of `tally`, the map of the connections that `frontends` no longer counts. Its key
    /// is the frontend.
    #[derive(PartialEq, Eq)]
    pub struct Counts, 104 bytes {
        /// The Service port that had the frontend, as in [`Frontend`].
        pub service_port: u64,
        /// The connections to each of [`Frontend::TIERS`].
        pub by_tier: [u64; Frontend::TIERS.len()],
        /// The same connections, counted for each of [`Counts::DESTINATIONS`]. One connection
        /// counts as [`Frontend::WHOLE`], so that it can be divided without rounding.
        pub by_destination: [u64; Counts::DESTINATIONS.len()],
    }
}

impl Counts {
    /// Where a connection's backend is, as seen from this node's pool.
    pub const DESTINATIONS: [&str; 3] = ["inside", "outside", "unknown"];

    /// Returns each tier that has had connections, by name.
    pub fn used_tiers(self) -> impl Iterator<Item = (&'static str, u64)> {
        Frontend::TIERS.into_iter().zip(self.by_tier).filter(|&(_, count)| count > 0)
    }
}

/// The bits in a value of `verdicts`, the map that holds the health state of each probed address.
pub mod verdict {
    pub const EJECTED: u32 = 1;
    pub const VOUCHED: u32 = 2;
    pub const PROVEN: u32 = 4;
}
