//! Does to a packet of a cached flow what the stack would: translates it, spends a hop, and sends it.
//!
//! It writes through helpers. One direct write anywhere in a program makes the kernel copy every
//! cloned packet that meets that program, a Service's or not.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use lb_common::{Event, Ip, NextHop, Tuple};
use network_types::eth::EthHdr;

use super::{
    cache::Lookup,
    learn::Note,
    parse::{Ipv4, Ipv6, Packet, TCP},
};
use crate::{
    kernel::{self, Skb},
    report,
};

const TCP_CHECKSUM: u32 = 16;
const UDP_CHECKSUM: u32 = 6;

/// An IPv4 header from its hop count on, with the ports that follow it.
#[repr(C)]
struct Ipv4Rest {
    hops: u8,
    protocol: u8,
    checksum: u16,
    ips: [u32; 2],
    ports: u32,
}

#[inline(never)]
pub fn forward(skb: Skb, packet: &mut Packet, translated: &Tuple, next_hop: &NextHop) -> Lookup {
    let [.., ethernet_type] = next_hop.ethernet;
    // The redirect itself removes a header that the outgoing device has no use for.
    if ethernet_type != 0 && packet.network == 0 {
        if !skb.push_header(EthHdr::LEN as u32) {
            return Lookup::TakesTheStack;
        }
        packet.network = EthHdr::LEN as u32;
        packet.transport += EthHdr::LEN as u32;
    }
    if !translate(skb, packet, translated)
        || ethernet_type != 0 && !skb.store(0, &next_hop.ethernet, 0)
    {
        report::count(Event::RewriteFailed);
        return Lookup::Dropped;
    }
    skb.set_priority(next_hop.priority);
    Note::FORWARDED.leave(skb);
    Skb::redirect(next_hop.device);
    Lookup::Redirected
}

/// Keeps a device's sum over the whole packet right too: each store either cancels out against a
/// checksum field or is added to that sum.
#[inline(always)]
fn translate(skb: Skb, packet: &Packet, new: &Tuple) -> bool {
    let old = &packet.tuple;
    let (checksum, flags) = match packet.protocol() {
        TCP => (packet.transport + TCP_CHECKSUM, 0),
        _ => (packet.transport + UDP_CHECKSUM, BPF_F_MARK_MANGLED_0),
    };
    let change = checksum_change(old, new);
    let (ports, hops) = (port_word(new), packet.hops - 1);
    let are_checksums_mended =
        skb.mend_transport_checksum(checksum, 0, change, flags | BPF_F_PSEUDO_HDR)
            && skb.mend_transport_checksum(checksum, port_word(old), ports, flags | 4);
    if !are_checksums_mended {
        return false;
    }
    if !packet.is_ipv4 {
        let at = |field: usize| packet.network + field as u32;
        let ips = at(offset_of!(Ipv6, ips));
        return skb.store(at(offset_of!(Ipv6, hops)), &hops, BPF_F_RECOMPUTE_CSUM)
            && skb.store(ips, &new.source.ip, BPF_F_RECOMPUTE_CSUM)
            && skb.store(ips + size_of::<Ip>() as u32, &new.destination.ip, BPF_F_RECOMPUTE_CSUM)
            && skb.store(packet.transport, &ports, 0);
    }
    // By RFC 1624, from the old checksum, so that a header that came in damaged stays so.
    let one_hop = u16::from_ne_bytes([1, 0]);
    let sum = u64::from(!packet.checksum) + u64::from(change) + u64::from(!one_hop);
    let checksum = !(fold(fold(fold(sum, 16), 16), 16) as u16);
    let ips = [new.source.ip_words()[3], new.destination.ip_words()[3]];
    let rest = Ipv4Rest { hops, protocol: packet.protocol(), checksum, ips, ports };
    skb.store(packet.network + offset_of!(Ipv4, hops) as u32, &rest, 0)
}

#[inline(always)]
fn port_word(tuple: &Tuple) -> u32 {
    (u32::from(tuple.source.port) << 16 | u32::from(tuple.destination.port)).to_be()
}

/// What replacing the addresses adds to a checksum.
#[inline(never)]
fn checksum_change(old: &Tuple, new: &Tuple) -> u32 {
    let mut sum = 0;
    for (old, new) in [(&old.source, &new.source), (&old.destination, &new.destination)] {
        for (old, new) in old.ip_words().into_iter().zip(new.ip_words()) {
            sum += u64::from(!old) + u64::from(new);
        }
        kernel::keep_order();
    }
    fold(fold(sum, 32), 32) as u32
}

/// Adds the carries back in, as a one's complement sum of this many bits does.
#[inline(always)]
fn fold(sum: u64, bits: u32) -> u64 {
    (sum & ((1 << bits) - 1)) + (sum >> bits)
}
