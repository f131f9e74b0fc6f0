//! How flows pass from one release's table to another's, whatever the layout of either.
//!
//! Older and newer releases read these types too, so they never change.

use crate::{Address, Tuple, map_type};

/// How many keys `handover` holds.
pub const NEWS_CAPACITY: usize = 16_384;

map_type! {
    /// Value of `handover`, whose keys are those that the flow has in `flow_index`.
    pub struct Handed, 116 bytes {
        /// Client, frontend, the client as this node's stack sees it, backend, and the client as
        /// the backend sees it.
        pub ends: [Address; 5],
        /// Seconds since boot.
        pub last_seen: u32,
        pub state: u32,
        pub roles: u32,
        pub serial: u32,
    }
}

map_type! {
    /// Value of `handover_order`, whose keys are used in turn: what to forget when its turn comes.
    pub struct News, 44 bytes {
        pub key: Tuple,
        pub serial: u32,
    }
}

map_type! {
    /// The packet that the agent runs `export_flow` and `import_flow` on.
    pub struct Parcel, 140 bytes {
        /// The kernel takes this for an Ethernet header.
        pub head: [u32; 4],
        /// The place to export.
        pub number: u32,
        /// Not zero once the earlier programs are off every device. An export then empties the place.
        pub is_final: u32,
        pub flow: Handed,
    }
}

/// What those two programs return.
impl Parcel {
    pub const DONE: u32 = 0;
    /// The place is empty, or the flow found none.
    pub const NOTHING: u32 = 1;
    pub const PAST_THE_END: u32 = 2;
}
