//! Looks a packet up in the flow cache, and decides whether it may skip the network stack.

use lb_common::{Approval, Arrival, CachedFlow, NextHop, Sequence, Tuple};

use super::{Lookup, learn, meter, rewrite};
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::{maps::FLOW_CACHE, passive_health},
    tc::{
        parse::{ACK, FIN, Packet, RST, SYN, Shape, TCP, UDP},
        prefilter::FilterKey,
    },
};

/// After this long a packet goes through the stack again, which refreshes conntrack's timer and
/// applies any new firewall rules.
const LIFETIME_MS: u32 = 1000;
/// The most bytes that may be forwarded between two packets that conntrack sees. This is far below
/// 2³¹, where sequence numbers would appear to go backward.
const MAX_BYTES: u32 = 64 << 20;

#[inline(always)]
pub fn look_up(skb: Skb, packet: &mut Packet) -> Lookup {
    let Tuple { source, destination } = &packet.tuple;
    if !FilterKey::of(source).may_be_cached() && !FilterKey::of(destination).may_be_cached() {
        return Lookup::Unknown;
    }
    let Some(entry) = FLOW_CACHE.lookup(&packet.tuple) else { return Lookup::Unknown };
    if packet.protocol() == TCP {
        if packet.flags & (SYN | FIN | RST | ACK) == ACK {
            let sequence = entry.at(|entry| &entry.sequence);
            sequence.set(&sequence.get().advanced(packet.end(), packet.acknowledgement));
        } else if end_connection(packet, entry) {
            return Lookup::Unknown;
        }
    }
    // A reset that gets here has a wrong sequence number. Conntrack has missed segments and would
    // accept it, so it must not enter the stack. It is forwarded if possible, because the receiver
    // can judge it, and may need it to find out that the sender has lost the connection.
    match try_forwarding(skb, packet, entry) {
        Lookup::TakesTheStack if packet.flags & RST != 0 => Lookup::Dropped,
        outcome => outcome,
    }
}

/// Everything that this function does for a forwarded packet is inlined into it, because a call
/// costs more than any one of the steps.
#[inline(never)]
fn try_forwarding(skb: Skb, packet: &mut Packet, entry: Shared<CachedFlow>) -> Lookup {
    // Fragments, IP options, marked packets and packets whose hop limit runs out are all left to
    // the stack.
    if packet.shape != Shape::Plain || packet.hop_limit <= 1 || skb.mark() != 0 {
        return Lookup::TakesTheStack;
    }
    let mut arrival =
        Arrival { device: skb.ifindex(), dscp: packet.dscp.into(), ..Arrival::default() };
    if packet.network != 0 {
        let Some(mac) = skb.peek::<[u16; 3]>(0) else { return Lookup::TakesTheStack };
        arrival.mac = *mac;
    }
    kernel::keep_on_stack(&mut arrival);
    let (translated, next_hop) = (&mut Tuple::default(), &mut NextHop::default());
    entry.at(|entry| &entry.translated).copy_to(kernel::keep_on_stack(translated));
    entry.at(|entry| &entry.next_hop).copy_to(kernel::keep_on_stack(next_hop));
    // The checksum is read last, so that it covers everything that was copied before it.
    if is_current(entry, &arrival)
        && packet.size_on_the_wire(skb) <= next_hop.size.into()
        && entry.read(|entry| &entry.seal)
            == learn::entry_checksum(
                &packet.tuple,
                &translated.source,
                &translated.destination,
                &arrival,
            )
    {
        if entry.read(|entry| &entry.approval) != Approval::Granted as u16 {
            return Lookup::TakesTheStack;
        }
        let bytes = entry.read(|entry| &entry.bytes) + packet.length;
        if bytes < MAX_BYTES {
            entry.write(|entry| &entry.bytes, bytes);
            // The egress program skips this packet, so passive health is told here. For a reply
            // this does nothing, because clients are not watched.
            if packet.protocol() == UDP {
                passive_health::on_request_if_watched(passive_health::tag_of(
                    &translated.destination,
                ));
            }
            return rewrite::forward(skb, packet, translated, next_hop);
        }
        // The report makes the agent clear the sequence numbers that conntrack remembers, which are
        // now far behind.
        meter::report(&packet.tuple);
    }
    if packet.flags & RST == 0 {
        learn::begin(skb, packet, entry, &arrival);
    }
    Lookup::TakesTheStack
}

/// Whether the stack has recently forwarded a packet that came in the same way as this one.
#[inline(always)]
fn is_current(entry: Shared<CachedFlow>, arrival: &Arrival) -> bool {
    let ([a, b, c], [x, y, z]) = (arrival.words(), entry.read(|entry| &entry.arrival).words());
    let age = kernel::milliseconds().wrapping_sub(entry.read(|entry| &entry.learnt_at));
    (a ^ x) | (b ^ y) | (c ^ z) == 0 && age < LIFETIME_MS
}

/// Removes a connection from the cache on a SYN, a FIN or a reset, so that conntrack sees every
/// segment again. Returns false, and keeps the connection, for a reset with a wrong sequence
/// number.
#[inline(never)]
fn end_connection(packet: &Packet, entry: Shared<CachedFlow>) -> bool {
    let other_key = &mut Tuple::default();
    learn::copy_other_key(entry, other_key);
    if packet.flags & RST != 0 && entry.read(|entry| &entry.approval) == Approval::Granted as u16 {
        let other = FLOW_CACHE.lookup(other_key);
        let other = other.map_or(Sequence::default(), |other| other.read(|other| &other.sequence));
        if !entry.read(|entry| &entry.sequence).accepts_reset(packet.sequence, &other) {
            return false;
        }
    }
    // Either entry may have been removed already, so errors are ignored.
    let _ = [FLOW_CACHE.remove(&*other_key), FLOW_CACHE.remove(&packet.tuple)];
    true
}
