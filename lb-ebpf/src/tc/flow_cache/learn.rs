//! Learns a cached flow's next hop by watching one of its packets go through the network stack.
//!
//! The agent has recorded the addresses and ports with which the packet must leave. A packet that
//! the firewall drops, that IPsec encrypts or that conntrack translates differently never leaves
//! with them, so nothing is learnt from it.

use lb_common::{Address, Approval, Arrival, CachedFlow, DeviceUse, NextHop, Tuple};

use super::meter;
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::maps::{CACHE_DEVICES, FLOW_CACHE},
    tc::parse::{Packet, Shape},
};

/// A value that the ingress program leaves for the egress program in `skb->tc_index`, a field that
/// the network stack does not touch.
#[derive(Clone, Copy, PartialEq)]
pub struct Marker(u32);

impl Marker {
    const NONE: Self = Self(0);
    /// This marks a packet that the flow cache has forwarded past the stack, or that `spread` has
    /// handed to another node.
    pub const FORWARDED: Self = Self(0xe000);
    const PREFIX_MASK: u32 = 0xf000;

    /// Returns the marker for a packet that is being watched. Egress computes it again from the
    /// outgoing packet and the entry. The two agree only if the stack has lowered the hop limit by
    /// exactly one, and no other packet of the flow has arrived in a different way meanwhile.
    #[inline(always)]
    fn probe(arrival: &Arrival, next_hop_limit: u8) -> Self {
        let hash = arrival.hash_with(kernel::seed() ^ u32::from(next_hop_limit));
        Self(Self::FORWARDED.0 | hash & 0xfff | 1)
    }

    #[inline(always)]
    pub fn take(skb: Skb) -> Self {
        let index = skb.tc_index();
        if index & Self::PREFIX_MASK != Self::FORWARDED.0 {
            return Self::NONE;
        }
        skb.set_tc_index(0);
        Self(index)
    }

    #[inline(always)]
    pub fn attach_to(self, skb: Skb) {
        skb.set_tc_index(self.0);
    }

    #[inline(always)]
    pub fn is_probe(self) -> bool {
        self.0 > Self::FORWARDED.0
    }
}

/// Computes the checksum that marks an entry as learnt, which is never zero. `source` and
/// `destination` are the addresses after NAT.
#[inline(always)]
pub fn entry_checksum(
    key: &Tuple,
    source: &Address,
    destination: &Address,
    arrival: &Arrival,
) -> u32 {
    let mut hash = arrival.hash_with(1);
    for address in [&key.source, &key.destination, source, destination] {
        hash = address.fast_hash(hash);
        kernel::compiler_barrier();
    }
    hash | 1
}

/// Writes the key of the flow's other direction, which is this direction's tuple after NAT,
/// reversed.
#[inline(always)]
pub fn copy_other_key(entry: Shared<CachedFlow>, key: &mut Tuple) {
    entry.at(|entry| &entry.translated.source).copy_to(&mut key.destination);
    entry.at(|entry| &entry.translated.destination).copy_to(&mut key.source);
}

/// Starts watching a packet at ingress. Until egress has seen the packet, all packets in this
/// direction go through the stack.
#[inline(never)]
pub fn begin(skb: Skb, packet: &Packet, entry: Shared<CachedFlow>, arrival: &Arrival) {
    entry.write(|entry| &entry.seal, 0);
    entry.write(|entry| &entry.last_pass, kernel::seconds_since_boot());
    let device = CACHE_DEVICES.lookup(&arrival.device);
    // Nothing is learnt from a packet that IPsec has decrypted, because an unencrypted packet with
    // the same addresses could then skip the IPsec policy check.
    if device.is_some_and(|device| device.get() == DeviceUse::Both as u32)
        && skb.tc_index() == 0
        && !skb.has_ipsec_state()
    {
        entry.at(|entry| &entry.arrival).set(arrival);
        entry.write(|entry| &entry.is_probing, 1);
        Marker::probe(arrival, packet.hop_limit - 1).attach_to(skb);
    }
}

/// Records the next hop of a watched packet at egress. The caller has reversed the packet's tuple,
/// which makes it the key of the flow's other direction.
#[inline(never)]
pub fn finish(skb: Skb, packet: &Packet, marker: Marker) {
    let Some(other) = FLOW_CACHE.lookup(&packet.tuple) else { return };
    let key = &mut Tuple::default();
    copy_other_key(other, key);
    let Some(entry) = FLOW_CACHE.lookup(key) else { return };
    if entry.read(|entry| &entry.is_probing) == 0 {
        // A bridge that floods sends copies through several ports. Only one port is right, so what
        // was learnt from the first copy is discarded.
        if entry.read(|entry| &entry.next_hop.device) != skb.ifindex() {
            entry.write(|entry| &entry.seal, 0);
        }
        return;
    }
    entry.write(|entry| &entry.is_probing, 0);
    let arrival = &entry.read(|entry| &entry.arrival);
    let is_unchanged = marker == Marker::probe(arrival, packet.hop_limit)
        && u16::from(packet.dscp) == arrival.dscp
        && packet.shape == Shape::Plain
        && skb.mark() | skb.vlan_present() == 0;
    if is_unchanged
        && CACHE_DEVICES.lookup(&skb.ifindex()).is_some()
        && !skb.has_ipsec_state()
        && record_next_hop(skb, packet, entry)
    {
        entry.write(
            |entry| &entry.seal,
            entry_checksum(key, &packet.tuple.destination, &packet.tuple.source, arrival),
        );
        if entry.read(|entry| &entry.approval) == Approval::OnTrial as u16 {
            meter::report(key);
        }
    }
}

#[inline(never)]
fn record_next_hop(skb: Skb, packet: &Packet, entry: Shared<CachedFlow>) -> bool {
    let size = packet.size_on_the_wire(skb).min(u16::MAX.into()) as u16;
    let mut hop =
        NextHop { device: skb.ifindex(), priority: skb.priority(), size, ethernet: [0; 7] };
    if packet.network != 0 && !skb.load(0, &mut hop.ethernet) {
        return false;
    }
    entry.at(|entry| &entry.next_hop).set(&hop);
    entry.write(|entry| &entry.bytes, 0);
    entry.write(|entry| &entry.learnt_at, kernel::milliseconds());
    true
}
