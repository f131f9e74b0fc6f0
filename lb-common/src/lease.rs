//! The lease under which the TC programs answer for a floating IP, with or without an agent.

use crate::map_type;

map_type! {
    /// The value of `leases`, whose key is a floating IP that this node holds.
    pub struct Lease, 32 bytes {
        /// The lease is valid until this many seconds after the boot. TC sets it to zero when
        /// another machine announces the address.
        pub expires: u32,
        /// The index of the device that has the address's subnet, by which the answers leave.
        pub device: u32,
        /// If that device is a bridge, these are the ports on which TC sees the requests. Unused
        /// elements are zero.
        pub ports: [u32; 4],
        pub mac: [u8; 6],
        pub unused: u16,
    }
}

impl Lease {
    pub const CAPACITY: usize = 256;
}
