//! The map types of the packet path, and the hashes that its prefilter uses.

use crate::{Address, Ip, SetId, map_type};

map_type! {
    /// The data in a key of the `source_ranges` trie. A prefix covers the whole set id and the
    /// leading bits of the client's address.
    pub struct RangeKey, 20 bytes {
        pub set: SetId,
        pub client: Ip,
    }
}

impl RangeKey {
    pub const SET_BITS: u32 = 8 * size_of::<SetId>() as u32;
}

map_type! {
    /// The value of `devices`, whose key is the interface index. Each field is 0 or 1.
    #[derive(PartialEq)]
    pub struct Device, 8 bytes {
        pub faces_pods: u32,
        pub is_bridge_port: u32,
    }
}

map_type! {
    /// The value of `recent_picks`, which remembers the backend that TC picked for a flow. A
    /// backend on the node itself is seen replying only after reverse NAT, so passive health needs
    /// this to tell which backend has replied.
    pub struct RecentPick, 8 bytes {
        /// The hash of the request's tuple.
        pub flow: u32,
        /// This matches the `tag` of the backend's [`WatchSlot`](crate::WatchSlot).
        pub watch_tag: u32,
    }
}

map_type! {
    /// The only value of the map `host`, which identifies the node's own network namespace.
    pub struct Host, 16 bytes {
        pub namespace_cookie: u64,
        /// While this is nonzero, a `connect` on an agent's socket with this mark makes the hook
        /// fill in the cookie. Kernels before 5.14 offer no other way to read it.
        pub token: u64,
    }
}

/// The number of 64-bit words in a bitmap that has a bit for every [`filter_bit`].
pub const FILTER_WORDS: u32 = 1024;
/// The size of `frontend_filter`, in which each frontend's [`filter_bit`] and [`block_bit`] are
/// set.
pub const FRONTEND_FILTER_WORDS: u32 = FILTER_WORDS + BLOCK_WORDS;
const BLOCK_WORDS: u32 = 256;

/// Computes a cheap 16-bit hash, with which the prefilter can tell that most packets are not for a
/// Service.
#[inline(always)]
pub fn filter_bit(last_ip_word: u32, port: u16) -> u32 {
    filter_hash(last_ip_word, port) >> 16
}

#[inline(always)]
pub(crate) fn filter_hash(last_ip_word: u32, port: u16) -> u32 {
    // A multiplication spreads a change only toward the higher bits. So the address is converted to
    // host order, which puts the byte that varies most at the low end.
    (u32::from_be(last_ip_word).wrapping_mul(0x9e37_79b1) ^ u32::from(port))
        .wrapping_mul(0x85eb_ca6b)
}

/// Returns one bit for a whole block of addresses that differ only in the last two bytes of the IP.
/// Few of these bits are set however many Services there are, so they stay in the processor's
/// cache.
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
