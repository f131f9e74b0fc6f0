//! Lets most packets go on without a helper call or a hash lookup.
//!
//! What is not TCP over IPv4 is kept out of line. The rest of the kernel pushes this code out of the
//! processor's cache between packets, so the usual way through it must be short and in one piece.

use core::mem::offset_of;

use lb_common::BYPASS_PRIORITY;

use super::{
    INGRESS, IPV4, IPV6,
    filter::End,
    parse::{ACK, RST, SYN, TCP, UDP},
};
use crate::{kernel::Skb, witness};

const TCP_FLAGS: usize = 13;
const NO_OPTIONS: u8 = 0x45;
/// The more-fragments flag and the offset.
const FRAGMENT_BITS: u16 = 0x3fff_u16.to_be();

/// Headers in whole words. Those of network-types are in bytes, each of which is a load of its own.
#[repr(C)]
struct Ipv4 {
    version_and_length: u8,
    _before_fragment: [u8; 5],
    fragment: u16,
    _hops: u8,
    protocol: u8,
    _checksum: u16,
    ips: [u32; 2],
    ports: [u16; 2],
}

#[repr(C)]
struct Ipv6 {
    _before_protocol: [u8; 6],
    protocol: u8,
    _hops: u8,
    ips: [[u32; 4]; 2],
    ports: [u16; 2],
}

/// Decides for plain TCP and UDP, and shows the witnesses what they need of it.
#[inline(always)]
pub fn is_surely_not_ours(skb: Skb, hook: u8, offset: usize) -> bool {
    // A tagged packet is seen again, untagged, on its VLAN device.
    if skb.vlan_present() != 0 {
        return true;
    }
    let family = skb.protocol();
    if family != IPV4 {
        return family != IPV6 || ipv6_is_not_ours(skb, hook, offset);
    }
    match skb.peek::<Ipv4>(offset) {
        Some(ip) if ip.version_and_length == NO_OPTIONS && ip.fragment & FRAGMENT_BITS == 0 => {
            let ends = [End::new(ip.ips[0], ip.ports[0]), End::new(ip.ips[1], ip.ports[1])];
            transport_is_not_ours(skb, hook, ip.protocol, ends, offset + offset_of!(Ipv4, ports))
        }
        _ => false,
    }
}

#[inline(never)]
fn ipv6_is_not_ours(skb: Skb, hook: u8, offset: usize) -> bool {
    let Some(ip) = skb.peek::<Ipv6>(offset) else { return false };
    let ends = [End::new(ip.ips[0][3], ip.ports[0]), End::new(ip.ips[1][3], ip.ports[1])];
    transport_is_not_ours(skb, hook, ip.protocol, ends, offset + offset_of!(Ipv6, ports))
}

#[inline(always)]
fn transport_is_not_ours(skb: Skb, hook: u8, protocol: u8, ends: [End; 2], offset: usize) -> bool {
    let [source, destination] = ends;
    // First and without a branch, so that the processor fetches both while it does the rest.
    let flows_at_ips = source.flows_at_ip() | destination.flows_at_ip();
    // No hook sees a handshake, or what a UDP socket does after its `connect`.
    let may_open_a_flow = match protocol {
        TCP => {
            let Some(flags) = skb.peek::<u8>(offset + TCP_FLAGS) else { return false };
            let flags = flags & (SYN | RST | ACK);
            flags != ACK && watch_handshake(skb, hook, source, destination, flags)
        }
        UDP => watch_datagram(skb, hook, source, destination),
        _ => return false,
    };
    !may_open_a_flow && (flows_at_ips == 0 || !either_has_flows(source, destination))
}

#[inline(never)]
fn either_has_flows(source: End, destination: End) -> bool {
    source.has_flows() || destination.has_flows()
}

/// Like the two below, it returns whether the packet may open a flow.
#[inline(always)]
fn watch_handshake(skb: Skb, hook: u8, source: End, destination: End, flags: u8) -> bool {
    if flags == SYN {
        return watch_request(skb, hook, destination, TCP);
    }
    let tag = witness::tag(source.filter_bit(), TCP);
    if flags == SYN | ACK {
        witness::answered(tag);
    } else if flags == RST | ACK {
        witness::hung_up(tag, true);
    }
    false
}

#[inline(never)]
fn watch_datagram(skb: Skb, hook: u8, source: End, destination: End) -> bool {
    witness::answered(witness::tag(source.filter_bit(), UDP));
    watch_request(skb, hook, destination, UDP)
}

#[inline(always)]
fn watch_request(skb: Skb, hook: u8, destination: End, protocol: u8) -> bool {
    // The agent's probes must not raise the suspicion that they are to settle.
    if skb.priority() != BYPASS_PRIORITY {
        witness::asked(witness::tag(destination.filter_bit(), protocol));
    }
    hook == INGRESS && destination.may_be_frontend()
}
