//! Does to a cached flow's packet what the stack would do: applies the NAT, lowers the hop limit,
//! and sends the packet to the next hop.
//!
//! All writes go through helpers. A single direct write anywhere in a program makes the kernel copy
//! every cloned packet that reaches the program, whether or not the packet is for a Service.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use lb_common::{Counter, NextHop, Tuple};
use network_types::eth::EthHdr;

use super::{Lookup, learn::Marker};
use crate::{
    kernel::{self, Skb},
    shared::reports,
    tc::parse::{Ipv4, Ipv6, Packet, TCP},
};

const TCP_CHECKSUM: u32 = 16;
const UDP_CHECKSUM: u32 = 6;

/// Everything that changes in an IPv4 frame except the transport checksum, laid out so that one
/// helper call can write it.
#[derive(Default)]
#[repr(C)]
struct Ipv4Headers {
    _alignment: u16,
    ethernet: [u16; 7],
    ip: Ipv4,
    ports: u32,
}

#[inline(always)]
pub fn forward(skb: Skb, packet: &mut Packet, translated: &Tuple, next_hop: &NextHop) -> Lookup {
    // A missing Ethernet header must be added here. The opposite case needs no code, because
    // `bpf_redirect` removes the header for a device that has none.
    if next_hop.has_ethernet() && packet.network == 0 {
        if !skb.push_header(EthHdr::LEN as u32) {
            return Lookup::TakesTheStack;
        }
        packet.network = EthHdr::LEN as u32;
        packet.transport += EthHdr::LEN as u32;
    }
    if !translate(skb, packet, translated, next_hop) {
        reports::count(Counter::RewriteFailed);
        return Lookup::Dropped;
    }
    skb.set_priority(next_hop.priority);
    Marker::FORWARDED.attach_to(skb);
    Skb::redirect(next_hop.device);
    Lookup::Redirected
}

/// Rewrites the headers. It also keeps `skb->csum` right, which is the device's checksum of the
/// whole packet: each store either cancels out against a checksum field, or is added to that sum.
#[inline(always)]
fn translate(skb: Skb, packet: &Packet, new: &Tuple, next_hop: &NextHop) -> bool {
    let old = &packet.tuple;
    let (checksum, flags) = match packet.protocol() {
        TCP => (packet.transport + TCP_CHECKSUM, 0),
        _ => (packet.transport + UDP_CHECKSUM, BPF_F_MARK_MANGLED_0),
    };
    let change = checksum_change(old, new);
    skb.update_transport_checksum(checksum, 0, change, flags | BPF_F_PSEUDO_HDR)
        && skb.update_transport_checksum(checksum, port_word(old), port_word(new), flags | 4)
        && match packet.is_ipv4 {
            true => write_ipv4(skb, packet, new, next_hop, change),
            false => write_ipv6(skb, packet, new, next_hop),
        }
}

#[inline(always)]
fn write_ipv4(skb: Skb, packet: &Packet, new: &Tuple, next_hop: &NextHop, change: u32) -> bool {
    let headers = &mut Ipv4Headers::default();
    let ip = &mut kernel::keep_on_stack(headers).ip;
    if !skb.load(packet.network, ip) {
        return false;
    }
    kernel::compiler_barrier();
    // The checksum is updated incrementally (RFC 1624), so that a header that arrived damaged still
    // has a wrong checksum.
    let one_hop = u16::from_ne_bytes([1, 0]);
    let sum = u64::from(!ip.checksum) + u64::from(change) + u64::from(!one_hop);
    ip.checksum = !(fold(fold(fold(sum, 16), 16), 16) as u16);
    ip.hop_limit = packet.hop_limit - 1;
    ip.ips = [new.source.ip_words()[3], new.destination.ip_words()[3]];
    (headers.ethernet, headers.ports) = (next_hop.ethernet, port_word(new));
    if next_hop.has_ethernet() {
        skb.store_from::<{ offset_of!(Ipv4Headers, ethernet) }, _>(0, headers, 0)
    } else {
        skb.store_from::<{ offset_of!(Ipv4Headers, ip) }, _>(packet.network, headers, 0)
    }
}

#[inline(never)]
fn write_ipv6(skb: Skb, packet: &Packet, new: &Tuple, next_hop: &NextHop) -> bool {
    let ip = &mut Ipv6::default();
    if !skb.load(packet.network, ip) {
        return false;
    }
    (ip.hop_limit, ip.ips) =
        (packet.hop_limit - 1, [new.source.ip_words(), new.destination.ip_words()]);
    skb.store(packet.network, ip, BPF_F_RECOMPUTE_CSUM)
        && skb.store(packet.transport, &port_word(new), 0)
        && (!next_hop.has_ethernet() || skb.store(0, &next_hop.ethernet, 0))
}

#[inline(always)]
fn port_word(tuple: &Tuple) -> u32 {
    (u32::from(tuple.source.port) << 16 | u32::from(tuple.destination.port)).to_be()
}

/// Returns the amount that replacing the IP addresses adds to a one's complement checksum.
#[inline(always)]
fn checksum_change(old: &Tuple, new: &Tuple) -> u32 {
    let mut sum = 0;
    for (old, new) in [(&old.source, &new.source), (&old.destination, &new.destination)] {
        for (old, new) in old.ip_words().into_iter().zip(new.ip_words()) {
            sum += u64::from(!old) + u64::from(new);
        }
        kernel::compiler_barrier();
    }
    fold(fold(sum, 32), 32) as u32
}

/// Adds the carries above `bits` back into the sum, as one's complement addition requires.
#[inline(always)]
fn fold(sum: u64, bits: u32) -> u64 {
    (sum & ((1 << bits) - 1)) + (sum >> bits)
}
