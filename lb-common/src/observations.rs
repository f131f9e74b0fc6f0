//! What an agent leaves in pinned maps for the next agent of the same boot. No kernel program reads
//! it.

use crate::{Ip, map_type};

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

/// The bits in a value of `verdicts`, the map that holds the health state of each probed address.
pub mod verdict {
    pub const EJECTED: u32 = 1;
    pub const VOUCHED: u32 = 2;
    pub const PROVEN: u32 = 4;
}
