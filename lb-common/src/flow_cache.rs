//! The types of the flow cache, which holds the busy flows that TC rewrites and forwards by itself.
//!
//! The agent adds a flow with the NAT that conntrack has for it. TC fills in the next hop, by
//! watching one of the flow's packets go through the network stack.

use crate::{Address, address::mix, map_type};

/// Each flow takes two entries, one for each direction.
pub const FLOW_CACHE_ENTRIES: usize = 16_384;
pub const CACHE_FILTER_WORDS: u32 = 64;

/// Returns the bit of `cache_filter` that is set while an address is the frontend or the backend of
/// a cached flow.
#[inline(always)]
pub fn cache_filter_bit(filter_bit: u32) -> u32 {
    filter_bit % (CACHE_FILTER_WORDS * 64)
}

map_type! {
    /// The source and destination of a packet. As the key of `flow_cache`, it describes the packet
    /// before NAT. As a record in the ring `busy_flows`, it asks the agent to consider the flow for
    /// the cache.
    #[derive(PartialEq, Eq)]
    #[cfg_attr(feature = "user", derive(Hash))]
    pub struct Tuple, 40 bytes {
        pub source: Address,
        pub destination: Address,
    }
}

impl Tuple {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self { source: self.destination, destination: self.source }
    }

    #[inline(always)]
    pub fn flow_hash(&self, seed: u32) -> u32 {
        mix(self.destination.fast_hash(self.source.fast_hash(seed)), 0)
    }
}

impl Address {
    /// Hashes the address faster than [`Self::hash_with`], because the processor can do these
    /// multiplications in parallel.
    #[inline(always)]
    pub fn fast_hash(&self, seed: u32) -> u32 {
        let [a, b, c, d] = self.ip_words();
        let sum = (u32::from(self.port) | u32::from(self.protocol) << 16)
            .wrapping_add(a.wrapping_mul(0x85eb_ca6b))
            .wrapping_add(b.wrapping_mul(0xc2b2_ae35))
            .wrapping_add(c.wrapping_mul(0x27d4_eb2f))
            .wrapping_add(u32::from_be(d).wrapping_mul(0x1656_67b1));
        mix(seed, sum)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u16)]
pub enum Direction {
    Request,
    Reply,
}

/// Whether the agent allows TC to forward a cached flow by itself.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u16)]
pub enum Approval {
    /// TC only tests whether it could forward the flow, and conntrack still sees every segment.
    OnTrial,
    Granted,
}

map_type! {
    /// The value of `flow_cache`, which describes one direction of a flow.
    pub struct CachedFlow, 112 bytes {
        /// The packet's source and destination after conntrack's NAT.
        pub translated: Tuple,
        /// This holds a [`Direction`].
        pub direction: u16,
        /// This holds an [`Approval`].
        pub approval: u16,
        /// The time at which a packet last went through the network stack, in seconds since boot.
        pub last_pass: u32,
        /// This is nonzero while a packet is in the stack and egress has yet to learn the next hop
        /// from it.
        pub is_probing: u32,
        /// How the packet that TC learnt from came in. Only packets that come in the same way are
        /// forwarded.
        pub arrival: Arrival,
        pub next_hop: NextHop,
        /// The time at which `next_hop` was learnt, in milliseconds on the programs' clock.
        pub learnt_at: u32,
        /// A checksum of the key, `translated` and `arrival`, or zero while no next hop is known.
        /// The kernel reuses a deleted entry's memory at once, so a program needs the checksum to
        /// tell that it is not reading another flow's entry. The name `seal` is part of the pinned
        /// map's BTF.
        pub seal: u32,
        /// The number of bytes that TC has forwarded since `learnt_at`.
        pub bytes: u32,
        pub sequence: Sequence,
    }
}

map_type! {
    /// The properties of an incoming packet that could change what the stack does with it.
    pub struct Arrival, 12 bytes {
        pub device: u32,
        /// The frame's destination MAC address, or zeroes on a device that has no Ethernet header.
        pub mac: [u16; 3],
        pub dscp: u16,
    }
}

impl Arrival {
    #[inline(always)]
    pub fn words(&self) -> [u32; 3] {
        let pair = |low: u16, high: u16| u32::from(low) | u32::from(high) << 16;
        [self.device, pair(self.mac[0], self.mac[1]), pair(self.mac[2], self.dscp)]
    }

    #[inline(always)]
    pub fn hash_with(&self, seed: u32) -> u32 {
        self.words().into_iter().fold(seed, mix)
    }
}

map_type! {
    /// Where the network stack has sent a packet, and with which link header and priority.
    pub struct NextHop, 24 bytes {
        pub device: u32,
        pub priority: u32,
        /// The Ethernet header, with both addresses and the EtherType. The EtherType is zero if the
        /// device has no such header.
        pub ethernet: [u16; 7],
        /// The size on the wire of the packet that was watched. A larger packet might exceed the
        /// route's MTU, so it goes through the stack.
        pub size: u16,
    }
}

impl NextHop {
    #[inline(always)]
    pub fn has_ethernet(&self) -> bool {
        self.ethernet[6] != 0
    }
}

map_type! {
    /// The sequence numbers that one side of a TCP connection has reached. Conntrack misses the
    /// segments of a cached connection, so TC checks resets against these numbers instead.
    pub struct Sequence, 12 bytes {
        pub is_known: u32,
        /// The sequence number that follows the last byte that this side has sent.
        pub next: u32,
        pub acknowledged: u32,
    }
}

impl Sequence {
    /// This is more than any window in practice, and far less than half of the sequence space.
    const MAX_IN_FLIGHT: u32 = 1 << 26;

    /// Returns the state after a segment that ends at `end`. A retransmission does not move `next`
    /// back.
    #[inline(always)]
    pub fn advanced(&self, end: u32, acknowledged: u32) -> Self {
        let is_repeat = self.is_known != 0 && self.next.wrapping_sub(end) < Self::MAX_IN_FLIGHT;
        Self { is_known: 1, next: if is_repeat { self.next } else { end }, acknowledged }
    }

    /// Whether this side could have sent a reset with this sequence number. The number must lie
    /// between what the `other` side has acknowledged and what this side has sent (RFC 5961,
    /// section 3.2).
    #[inline(always)]
    pub fn accepts_reset(&self, number: u32, other: &Self) -> bool {
        let in_flight = self.next.wrapping_sub(other.acknowledged);
        self.is_known == 0
            || number == self.next
            || other.is_known != 0
                && number.wrapping_sub(other.acknowledged)
                    <= if in_flight < Self::MAX_IN_FLIGHT { in_flight } else { 0 }
    }
}

/// The value of `cache_devices`, whose key is the interface index. Flows that use a device with no
/// entry go through the network stack.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum DeviceUse {
    /// Cached packets may leave by the device but not enter by it, because another tool's ingress
    /// filter must see every packet.
    OnlyEgress,
    Both,
}

map_type! {
    /// The value of `meters`, which counts one flow's packets for about a second.
    pub struct Meter, 8 bytes {
        pub flow: u32,
        pub period: u16,
        pub packets: u16,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Protocol;

    #[test]
    fn a_reset_is_accepted_only_between_the_acknowledged_and_the_sent_sequence_number() {
        for start in [0, 5000, u32::MAX - 100] {
            let at = |offset| start.wrapping_add(offset);
            let sent = Sequence::default().advanced(at(300), 0).advanced(at(200), 0);
            let other = Sequence::default().advanced(7, at(100));
            let accepted =
                [99, 100, 250, 300, 301, 1 << 31].map(|n| sent.accepts_reset(at(n), &other));
            assert_eq!(accepted, [false, true, true, true, false, false], "from {start}");
        }
    }

    #[test]
    fn any_reset_is_accepted_while_no_sequence_number_is_known() {
        assert!(Sequence::default().accepts_reset(12_345, &Sequence::default()));
    }

    #[test]
    fn consecutive_client_ports_spread_evenly_over_backends() {
        let destination = Address::new([10, 96, 0, 1].into(), 80, Protocol::Tcp);
        for backends in [2, 3, 4, 7] {
            let mut counts = [0_u32; 7];
            for port in (32_768..60_768).step_by(2) {
                let source = Address::new([10, 0, 0, 9].into(), port, Protocol::Tcp);
                counts[Tuple { source, destination }.flow_hash(1) as usize % backends] += 1;
            }
            let even = 14_000 / backends as u32;
            assert!(counts[..backends].iter().all(|n| n.abs_diff(even) < even / 10), "{counts:?}");
        }
    }
}
