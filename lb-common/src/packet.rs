//! What the packet path keeps, and what the agent tells it about the node.

use crate::{Address, Ip, SetId, map_type};

map_type! {
    /// The data of a key of `source_ranges`.
    pub struct RangeKey, 40 bytes {
        pub set: SetId,
        pub client: Ip,
    }
}

impl RangeKey {
    pub const SET_BITS: u32 = 8 * size_of::<SetId>() as u32;
}

map_type! {
    /// Value of `devices`, whose key is the interface index.
    #[derive(PartialEq)]
    pub struct Device, 8 bytes {
        pub faces_pods: u32,
        pub is_bridge_port: u32,
    }
}

map_type! {
    /// Value of `recent_picks`. A backend on the node itself answers under the frontend's address, so
    /// only this tells whose answer it is.
    pub struct RecentPick, 8 bytes {
        /// The digest of the request's tuple.
        pub flow: u32,
        /// The `tag` of the backend's [`WatchSlot`](crate::WatchSlot).
        pub watch_tag: u32,
    }
}

map_type! {
    /// The one value of `host`.
    pub struct Host, 16 bytes {
        pub namespace_cookie: u64,
        /// While not zero, a socket of the agent's with this mark reveals the cookie.
        pub token: u64,
    }
}

/// The words of a table with a place for each [`filter_bit`].
pub const FILTER_WORDS: u32 = 1024;
/// `frontend_filter` has each frontend's [`filter_bit`] set, and its [`block_bit`].
pub const FRONTEND_FILTER_WORDS: u32 = FILTER_WORDS + BLOCK_WORDS;
const BLOCK_WORDS: u32 = 256;

/// A cheap 16-bit hash, by which most packets show that they are no Service's.
#[inline(always)]
pub fn filter_bit(last_ip_word: u32, port: u16) -> u32 {
    // A product carries a change only upward, so the byte that differs most must be the lowest.
    (u32::from_be(last_ip_word).wrapping_mul(0x9e37_79b1) ^ u32::from(port))
        .wrapping_mul(0x85eb_ca6b)
        >> 16
}

/// One bit for all addresses that differ only in the last two bytes of the IP. Few are set, and they
/// stay in the processor's cache, however many Services there are.
#[inline(always)]
pub fn block_bit(last_ip_word: u32, port: u16) -> u32 {
    let block = u32::from_be(last_ip_word) & 0xffff_0000 | u32::from(port);
    FILTER_WORDS * 64
        + (block.wrapping_mul(0x9e37_79b1) >> (u32::BITS - (BLOCK_WORDS * 64).ilog2()))
}

impl Address {
    #[inline(always)]
    pub fn filter_bit(&self) -> u32 {
        filter_bit(self.ip_words()[3], self.port)
    }

    #[inline(always)]
    pub fn block_bit(&self) -> u32 {
        block_bit(self.ip_words()[3], self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_filter_bits_of_one_nodes_pods_differ_in_their_low_bits() {
        let mut is_taken = [false; 2048];
        for host in 0..=255 {
            let bit = filter_bit(u32::from_ne_bytes([10, 244, 1, host]), 8080);
            is_taken[bit as usize % is_taken.len()] = true;
        }
        assert!(is_taken.iter().filter(|&&is_taken| is_taken).count() > 200);
    }
}
