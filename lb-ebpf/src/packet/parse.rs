//! Finds a packet's flow key.

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{Address, Device, Event, FragmentKey, Fragmented, Ip, Protocol, Tuple};
use network_types::ip::{Ipv4Hdr, Ipv6Hdr};

use super::{IPV4, filter};
use crate::{
    kernel::{Entries, Skb},
    maps::FRAGMENTS,
    report::count,
    witness,
};

pub const TCP: u8 = Protocol::Tcp as u8;
pub const UDP: u8 = Protocol::Udp as u8;
pub const SCTP: u8 = Protocol::Sctp as u8;
const ICMP: u8 = 1;
const ICMP6: u8 = 58;
const ICMP_HEADER: u32 = 8;
const MAX_EXTENSION_HEADERS: usize = 4;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

pub const WHOLE: u8 = 0;
pub const FIRST_FRAGMENT: u8 = 1;
pub const LATER_FRAGMENT: u8 = 2;

#[repr(C)]
pub struct Headers {
    pub tuple: Tuple,
    /// Offsets in the packet.
    pub network: u32,
    pub transport: u32,
    /// From the IP header on.
    pub length: u32,
    pub fragment_id: u32,
    pub fragment: u8,
    pub hops_left: u8,
    pub is_ipv4: bool,
}

#[repr(C)]
pub struct Packet {
    /// For an ICMP error, that of a reply to the packet that it quotes.
    pub key: Tuple,
    pub outer: Headers,
    /// Has a `network` of zero unless this is an ICMP error.
    pub quoted: Headers,
    pub fragment_key: FragmentKey,
    /// TCP's, or what an SCTP packet's first chunk amounts to.
    pub flags: u8,
    /// Of TCP, UDP or SCTP.
    pub header_length: u8,
    /// Room for the largest IP header.
    raw: Raw,
}

#[repr(C, align(4))]
struct Raw {
    ipv4: Ipv4Hdr,
    ipv6: Ipv6Hdr,
    next: [u8; 8],
}

impl Packet {
    #[inline(always)]
    pub fn is_error(&self) -> bool {
        self.quoted.network != 0
    }

    /// The device's address in this packet's family.
    #[inline(always)]
    pub fn source_on<'a>(&self, device: &'a Device) -> &'a Ip {
        // The verifier does not know that a `bool` is 0 or 1.
        &device.source[core::hint::black_box(usize::from(!self.outer.is_ipv4)) & 1]
    }

    #[inline(always)]
    pub fn is_bare_syn(&self) -> bool {
        self.flags & (SYN | ACK | RST | FIN) == SYN
    }
}

/// Starts from `outer.network` and the hook in `key`. False if the packet cannot be a Service's.
#[inline(never)]
pub fn parse(skb: Skb, packet: &mut Packet) -> bool {
    packet.quoted.network = 0;
    packet.flags = 0;
    if !read_headers(skb, &mut packet.outer, &mut packet.raw) {
        return false;
    }
    let hook = packet.key.source.scope;
    let outer = &packet.outer;
    if outer.network + outer.length > skb.len() {
        count(Event::Truncated);
        return false;
    }
    if outer.tuple.source.protocol == if outer.is_ipv4 { ICMP } else { ICMP6 } {
        let kind = packet.raw.next[0];
        let is_error = if outer.is_ipv4 { matches!(kind, 3 | 11 | 12) } else { kind < 128 };
        // Other than "too big", which says that the backend may be well.
        let is_unreachable =
            if outer.is_ipv4 { kind == 3 && packet.raw.next[1] != 4 } else { kind == 1 };
        packet.quoted.network = outer.transport + ICMP_HEADER;
        if !is_error
            || outer.fragment != WHOLE
            || !read_headers(skb, &mut packet.quoted, &mut packet.raw)
            || packet.quoted.fragment == LATER_FRAGMENT
        {
            return false;
        }
        packet.key.source = packet.quoted.tuple.destination;
        packet.key.destination = packet.quoted.tuple.source;
        packet.key.source.scope = hook;
        if is_unreachable {
            witness::unreachable(&packet.quoted.tuple.destination);
        }
        return true;
    }
    packet.key = outer.tuple;
    packet.key.source.scope = hook;
    if outer.fragment != WHOLE && !join_fragment(packet) {
        return false;
    }
    filter::may_be_ours(&packet.key)
        && (packet.outer.fragment == LATER_FRAGMENT || read_flags(skb, packet))
}

/// Gives a later fragment the ports of its first. One that overtook its first is passed on.
#[inline(always)]
fn join_fragment(packet: &mut Packet) -> bool {
    let Packet { key, outer, fragment_key, .. } = packet;
    fragment_key.without_ports = *key;
    fragment_key.without_ports.source.port = 0;
    fragment_key.without_ports.destination.port = 0;
    fragment_key.id = outer.fragment_id;
    if outer.fragment == FIRST_FRAGMENT {
        // An earlier datagram with this id may have been a Service's.
        let _ = FRAGMENTS.remove(&*fragment_key);
        return true;
    }
    let Some(first) = FRAGMENTS.lookup(fragment_key) else { return false };
    (key.source.port, key.destination.port) = (first.source_port, first.destination_port);
    true
}

/// Called for a first fragment that is being translated.
#[inline(always)]
pub fn expect_fragments(packet: &Packet, through_stack: bool) {
    let (source_port, destination_port) = (packet.key.source.port, packet.key.destination.port);
    let ports = Fragmented { source_port, destination_port, through_stack: through_stack.into() };
    // On failure the later fragments stay untranslated, and the datagram is lost.
    let _ = FRAGMENTS.insert(&packet.fragment_key, ports, BPF_ANY.into());
}

#[inline(always)]
fn read_flags(skb: Skb, packet: &mut Packet) -> bool {
    let outer = &packet.outer;
    let (needed, protocol) = match outer.tuple.source.protocol {
        TCP => (20, TCP),
        UDP => (8, UDP),
        SCTP => (16, SCTP),
        _ => return false,
    };
    packet.header_length = 8;
    let mut bytes = [0_u8; 2];
    if outer.transport + needed > outer.network + outer.length
        || protocol != UDP && !skb.load(outer.transport + 12, &mut bytes)
    {
        count(Event::Truncated);
        return false;
    }
    if protocol == TCP {
        (packet.header_length, packet.flags) = (bytes[0] >> 4 << 2, bytes[1]);
    } else if protocol == SCTP {
        // INIT, ABORT and SHUTDOWN COMPLETE.
        packet.flags = match bytes[0] {
            1 => SYN,
            6 | 14 => RST,
            _ => ACK,
        };
    }
    true
}

/// Leaves the first eight bytes after the IP headers in `raw.next`.
#[inline(never)]
fn read_headers(skb: Skb, headers: &mut Headers, raw: &mut Raw) -> bool {
    headers.is_ipv4 = skb.protocol() == IPV4;
    headers.fragment = WHOLE;
    let read =
        if headers.is_ipv4 { read_ipv4(skb, headers, raw) } else { read_ipv6(skb, headers, raw) };
    let Some(is_sound) = read else {
        count(Event::Truncated);
        return false;
    };
    if !is_sound {
        count(Event::Malformed);
        return false;
    }
    let Tuple { source, destination } = &mut headers.tuple;
    destination.protocol = source.protocol;
    if headers.fragment != LATER_FRAGMENT && !skb.load(headers.transport, &mut raw.next) {
        count(Event::Truncated);
        return false;
    }
    source.port = u16::from_be_bytes([raw.next[0], raw.next[1]]);
    destination.port = u16::from_be_bytes([raw.next[2], raw.next[3]]);
    true
}

/// `None` if the packet ends too soon, else whether the header makes sense.
#[inline(always)]
fn read_ipv4(skb: Skb, headers: &mut Headers, raw: &mut Raw) -> Option<bool> {
    let ip = &mut raw.ipv4;
    skb.load(headers.network, ip).then_some(())?;
    let mapped = |ip| Address::mapped(u32::from_ne_bytes(ip));
    headers.tuple.source.set_ip_words(mapped(ip.src_addr));
    headers.tuple.destination.set_ip_words(mapped(ip.dst_addr));
    headers.tuple.source.protocol = ip.proto;
    let size = u32::from(ip.vihl & 0xf) * 4;
    headers.transport = headers.network + size;
    headers.length = length_or_all(skb, headers, ip.tot_len, 0);
    headers.hops_left = ip.ttl;
    headers.fragment_id = u16::from_be_bytes(ip.id).into();
    // The more-fragments flag and the offset.
    headers.fragment = match u16::from_be_bytes(ip.frags) & 0x3fff {
        0 => WHOLE,
        0x2000 => FIRST_FRAGMENT,
        _ => LATER_FRAGMENT,
    };
    Some(ip.vihl >> 4 == 4 && size >= Ipv4Hdr::LEN as u32 && headers.length >= size)
}

#[inline(always)]
fn read_ipv6(skb: Skb, headers: &mut Headers, raw: &mut Raw) -> Option<bool> {
    let Raw { ipv6: ip, next, .. } = raw;
    skb.load(headers.network, ip).then_some(())?;
    let Tuple { source, destination } = &mut headers.tuple;
    (source.ip, destination.ip, source.protocol) = (ip.src_addr, ip.dst_addr, ip.next_hdr);
    // On the wire, a mapped address could pass for an IPv4 frontend.
    let is_sound = ip.vcf[0] >> 4 == 6 && !source.is_ipv4() && !destination.is_ipv4();
    headers.transport = headers.network + Ipv6Hdr::LEN as u32;
    headers.length = length_or_all(skb, headers, ip.payload_len, Ipv6Hdr::LEN as u32);
    headers.hops_left = ip.hop_limit;
    for _ in 0..MAX_EXTENSION_HEADERS {
        // Hop-by-hop, destination options and fragment. A routing header changes the checksum's terms.
        let kind = headers.tuple.source.protocol;
        if !matches!(kind, 0 | 60 | 44) || headers.fragment == LATER_FRAGMENT {
            break;
        }
        skb.load(headers.transport, next).then_some(())?;
        headers.tuple.source.protocol = next[0];
        if kind == 44 {
            let offset = u16::from_be_bytes([next[2], next[3]]) >> 3;
            headers.fragment = if offset == 0 { FIRST_FRAGMENT } else { LATER_FRAGMENT };
            headers.fragment_id = u32::from_ne_bytes([next[4], next[5], next[6], next[7]]);
            next[1] = 0;
        }
        headers.transport += (u32::from(next[1]) + 1) * 8;
    }
    Some(is_sound)
}

/// An aggregate of more than 64 KiB has a length field of zero.
#[inline(always)]
fn length_or_all(skb: Skb, headers: &Headers, field: [u8; 2], header: u32) -> u32 {
    match u16::from_be_bytes(field) {
        0 if skb.gso_size() != 0 => skb.len() - headers.network,
        length => u32::from(length) + header,
    }
}
