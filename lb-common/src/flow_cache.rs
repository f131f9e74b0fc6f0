//! The flow cache: busy flows that TC rewrites and forwards itself.
//!
//! The agent enters a flow with the translation that conntrack has for it. TC fills in the rest, from
//! a packet that it has watched go through the stack.

use crate::{Address, address::mix, map_type};

/// Two for each flow.
pub const FLOW_CACHE_ENTRIES: usize = 16_384;
pub const CACHE_FILTER_WORDS: u32 = 64;

/// The bit that `cache_filter` has set for each frontend and backend of a cached flow.
#[inline(always)]
pub fn cache_filter_bit(filter_bit: u32) -> u32 {
    filter_bit % (CACHE_FILTER_WORDS * 64)
}

map_type! {
    /// Key of `flow_cache`: a packet's ends as it arrives. As a record of the ring `busy_flows`, it
    /// asks the agent to look at the flow.
    #[derive(PartialEq, Eq, Hash)]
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
    /// Quicker than [`Self::mixed_into`], since its products do not wait for each other.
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

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u16)]
pub enum Approval {
    /// TC only finds out whether it could forward the flow. Conntrack still checks every segment.
    OnTrial,
    Granted,
}

map_type! {
    /// Value of `flow_cache`: one direction of a flow.
    pub struct CachedFlow, 112 bytes {
        /// The ends with which conntrack lets the packet leave.
        pub translated: Tuple,
        /// A [`Direction`].
        pub direction: u16,
        /// An [`Approval`].
        pub approval: u16,
        /// Seconds since boot at which a packet last took the stack.
        pub last_pass: u32,
        /// Not zero from then until that packet is seen leaving.
        pub is_probing: u32,
        /// How that packet came in. Only those that come in alike are forwarded.
        pub arrival: Arrival,
        pub next_hop: NextHop,
        /// By the programs' clock, in milliseconds.
        pub learnt_at: u32,
        /// A digest of the key, `translated` and `arrival`, or zero while nothing is learnt. The
        /// kernel reuses a deleted entry's memory at once, so a program may be reading another flow's.
        pub seal: u32,
        /// Forwarded since `learnt_at`.
        pub bytes: u32,
        pub sequence: Sequence,
    }
}

map_type! {
    pub struct Arrival, 12 bytes {
        pub device: u32,
        /// The frame's destination, or zeroes on a device that has no Ethernet header.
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
    pub fn mixed_into(&self, seed: u32) -> u32 {
        self.words().into_iter().fold(seed, mix)
    }
}

map_type! {
    /// What the stack did with a packet, besides translating it.
    pub struct NextHop, 24 bytes {
        pub device: u32,
        pub priority: u32,
        /// Both addresses and the type. The type is zero on a device that has no such header.
        pub ethernet: [u16; 7],
        /// That packet's size on the wire. A larger one might not fit the route.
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
    /// How far one side of a TCP connection has come. Conntrack no longer knows, once it misses
    /// segments, so resets are checked against this.
    pub struct Sequence, 12 bytes {
        pub is_known: u32,
        /// The number that follows the last byte sent.
        pub next: u32,
        pub acknowledged: u32,
    }
}

impl Sequence {
    /// More than any window, and far less than half of the sequence space.
    const MAX_IN_FLIGHT: u32 = 1 << 26;

    /// After a segment that ends at `end`. A retransmission does not move it back.
    #[inline(always)]
    pub fn advanced(&self, end: u32, acknowledged: u32) -> Self {
        let is_repeat = self.is_known != 0 && self.next.wrapping_sub(end) < Self::MAX_IN_FLIGHT;
        Self { is_known: 1, next: if is_repeat { self.next } else { end }, acknowledged }
    }

    /// Whether this side could have sent a reset with this number: one between what the `other` has
    /// acknowledged and what this one has sent (RFC 5961, section 3.2).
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

/// Value of `cache_devices`, whose key is the interface index. Flows of other devices take the stack.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(u32)]
pub enum DeviceUse {
    /// Another tool's ingress filter must see every packet that comes in by it.
    OnlyEgress,
    Both,
}

map_type! {
    /// Value of `meters`: counts one flow's packets for about a second.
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
