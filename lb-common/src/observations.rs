//! What one agent leaves for the next of the same boot. No kernel program reads it.

use crate::{Ip, map_type};

map_type! {
    /// Key of `corrections`, whose value is the address that the container runtime or a peer gave, or
    /// zero for none.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    pub struct ListedPod, 24 bytes {
        /// A hash of the pod's UID.
        pub pod: u64,
        pub ip: Ip,
    }
}

/// Bits in a value of `verdicts`, whose key is a probed address.
pub mod verdict {
    pub const EJECTED: u32 = 1;
    pub const VOUCHED: u32 = 2;
    pub const PROVEN: u32 = 4;
}
