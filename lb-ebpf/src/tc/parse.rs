//! Parses the parts of a packet's IP and transport headers that the packet path needs.

use lb_common::{Address, Counter, Protocol, Tuple};

use crate::{
    kernel::{self, Skb},
    shared::reports::count,
};

pub const IPV4: u32 = 0x0800_u16.to_be() as u32;
pub const IPV6: u32 = 0x86dd_u16.to_be() as u32;

pub const TCP: u8 = Protocol::Tcp as u8;
pub const UDP: u8 = Protocol::Udp as u8;
const SCTP: u8 = Protocol::Sctp as u8;
const ICMP: u8 = 1;
const ICMP6: u8 = 58;
const HOP_BY_HOP: u8 = 0;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;
/// A packet with more extension headers than this gets no tag, and nftables serves it as an
/// untagged packet.
const MAX_EXTENSION_HEADERS: usize = 3;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;

pub const NO_OPTIONS: u8 = 0x45;
/// This masks the more-fragments flag and the fragment offset of an IPv4 header.
pub const FRAGMENT_BITS: u16 = 0x3fff_u16.to_be();
const FRAGMENT_OFFSET: u16 = 0x1fff_u16.to_be();

/// An IPv4 header, in network byte order. The structs of the `network-types` crate declare their
/// fields as bytes, which would cost one load for each byte.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ipv4 {
    pub version_and_length: u8,
    pub tos: u8,
    pub length: u16,
    _id: u16,
    pub fragment: u16,
    pub hop_limit: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub ips: [u32; 2],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Ipv6 {
    /// This word holds the version, the traffic class and the flow label.
    pub first_word: u32,
    pub payload_length: u16,
    pub protocol: u8,
    pub hop_limit: u8,
    pub ips: [[u32; 4]; 2],
}

/// The part of a TCP header that comes before the checksum.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Tcp {
    ports: [u16; 2],
    pub sequence: u32,
    acknowledgement: u32,
    pub header_length: u8,
    pub flags: u8,
    _window: u16,
}

/// The first eight bytes of a UDP, SCTP or ICMP header, or of an IPv6 extension header.
#[derive(Clone, Copy, Default)]
#[repr(C, align(4))]
struct Start {
    /// These are an extension header's next protocol and length, or an ICMP message's type and
    /// code.
    bytes: [u8; 2],
    fragment: u16,
    _rest: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
#[repr(u8)]
pub enum Shape {
    /// The packet is not a fragment, and has no IP options or extension headers. Only such packets
    /// are forwarded by the flow cache.
    #[default]
    Plain,
    Unusual,
    /// The packet is the first of several fragments.
    Fragment,
    /// The packet is an ICMP "destination unreachable" error. The other fields of [`Packet`],
    /// except for the hop limit, describe the packet that it quotes.
    Unreachable,
    /// The packet is any other ICMP error, with the same fields as for `Unreachable`. It says
    /// nothing about a backend's health. IPv4's "fragmentation needed" is an example.
    OtherError,
}

#[derive(Default)]
#[repr(C, align(8))]
pub struct Packet {
    pub tuple: Tuple,
    /// This is the offset of the IP header in the packet, and `transport` is that of the transport
    /// header.
    pub network: u32,
    pub transport: u32,
    /// The length of the packet, counted from the start of the IP header.
    pub length: u32,
    /// The length of the IP and transport headers together.
    headers: u32,
    pub sequence: u32,
    pub acknowledgement: u32,
    pub dscp: u8,
    pub hop_limit: u8,
    /// The TCP flags, or zero for other protocols.
    pub flags: u8,
    pub shape: Shape,
    pub is_ipv4: bool,
    /// Whether the flow cache has the packet's flow, which shows that conntrack has it too.
    pub is_known: bool,
    _padding: [u8; 2],
}

impl Packet {
    #[inline(always)]
    pub fn protocol(&self) -> u8 {
        self.tuple.source.protocol
    }

    #[inline(always)]
    pub fn is_error(&self) -> bool {
        matches!(self.shape, Shape::Unreachable | Shape::OtherError)
    }

    /// Whether the packet could be the first of a connection. Only conntrack knows whether it
    /// really is.
    #[inline(always)]
    pub fn may_open_a_connection(&self) -> bool {
        self.protocol() != TCP || self.flags & (SYN | ACK | RST | FIN) == SYN
    }

    /// Returns the sequence number that follows the segment's data.
    #[inline(always)]
    pub fn end(&self) -> u32 {
        self.sequence.wrapping_add(self.length.wrapping_sub(self.headers))
    }

    /// Returns the packet's length, or the length of its largest segment if it is a GSO or GRO
    /// aggregate.
    #[inline(always)]
    pub fn size_on_the_wire(&self, skb: Skb) -> u32 {
        match skb.gso_size() {
            0 => self.length,
            segment => self.headers + segment,
        }
    }
}

/// Why a packet is of no use to the packet path.
#[derive(Clone, Copy)]
enum Unusable {
    Truncated,
    Malformed,
    /// The packet has another protocol, or is a later fragment and so has no ports.
    Other,
}

/// Fills in `packet`, or returns false if the packet cannot be traffic of a Service.
#[inline(always)]
pub fn parse(skb: Skb, link_header: u32, packet: &mut Packet) -> bool {
    packet.network = link_header;
    match read_packet(skb, packet) {
        Ok(()) => return true,
        Err(Unusable::Truncated) => count(Counter::Truncated),
        Err(Unusable::Malformed) => count(Counter::Malformed),
        Err(Unusable::Other) => {}
    }
    false
}

#[inline(never)]
fn read_packet(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    read_ip(skb, packet)?;
    if packet.network + packet.length > skb.len() {
        return Err(Unusable::Truncated);
    }
    match packet.protocol() {
        TCP => read_tcp(skb, packet),
        UDP | SCTP => read_ports(skb, packet),
        ICMP | ICMP6 => read_error(skb, packet),
        _ => Err(Unusable::Other),
    }
}

#[inline(always)]
fn load<T: Copy>(skb: Skb, offset: u32, into: &mut T) -> Result<(), Unusable> {
    if skb.load(offset, into) { Ok(()) } else { Err(Unusable::Truncated) }
}

#[inline(always)]
fn read_tcp(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    let tcp = &mut Tcp::default();
    load(skb, packet.transport, tcp)?;
    [packet.tuple.source.port, packet.tuple.destination.port] = tcp.ports.map(u16::from_be);
    (packet.sequence, packet.flags) = (u32::from_be(tcp.sequence), tcp.flags);
    packet.acknowledgement = u32::from_be(tcp.acknowledgement);
    set_header_length(packet, u32::from(tcp.header_length >> 4).max(5) * 4)
}

#[inline(always)]
fn read_ports(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    let ports = &mut [0_u16; 2];
    load(skb, packet.transport, ports)?;
    [packet.tuple.source.port, packet.tuple.destination.port] = ports.map(u16::from_be);
    set_header_length(packet, size_of::<Start>() as u32)
}

#[inline(always)]
fn set_header_length(packet: &mut Packet, length: u32) -> Result<(), Unusable> {
    packet.headers = packet.transport - packet.network + length;
    if packet.headers <= packet.length { Ok(()) } else { Err(Unusable::Truncated) }
}

#[inline(never)]
fn read_error(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    kernel::untrack(packet);
    let icmp = &mut Start::default();
    load(skb, packet.transport, icmp)?;
    let shape = match (packet.is_ipv4, icmp.bytes) {
        (true, [3, 4] | [11 | 12, _]) | (false, [2..=4, _]) => Shape::OtherError,
        (true, [3, _]) | (false, [1, _]) => Shape::Unreachable,
        _ => return Err(Unusable::Other),
    };
    let hop_limit = packet.hop_limit;
    packet.network = packet.transport + size_of::<Start>() as u32;
    read_ip(skb, packet)?;
    (packet.shape, packet.hop_limit) = (shape, hop_limit);
    read_ports(skb, packet)
}

#[inline(always)]
fn read_ip(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    match skb.protocol() {
        IPV4 => read_ipv4(skb, packet),
        IPV6 => read_ipv6(skb, packet),
        _ => Err(Unusable::Other),
    }
}

#[inline(always)]
fn read_ipv4(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    let ip = &mut Ipv4::default();
    load(skb, packet.network, ip)?;
    set_ips(packet, ip.ips.map(Address::mapped));
    set_protocol(packet, ip.protocol);
    let size = u32::from(ip.version_and_length & 0xf) * 4;
    packet.transport = packet.network + size;
    packet.length = length_or_all(skb, packet, ip.length, 0);
    (packet.is_ipv4, packet.hop_limit, packet.dscp) = (true, ip.hop_limit, ip.tos >> 2);
    if ip.fragment & FRAGMENT_BITS != 0 {
        packet.shape = Shape::Fragment;
    } else if ip.version_and_length != NO_OPTIONS {
        packet.shape = Shape::Unusual;
    }
    if ip.version_and_length >> 4 != 4 || size < size_of::<Ipv4>() as u32 || packet.length < size {
        return Err(Unusable::Malformed);
    }
    if ip.fragment & FRAGMENT_OFFSET == 0 { Ok(()) } else { Err(Unusable::Other) }
}

#[inline(always)]
fn read_ipv6(skb: Skb, packet: &mut Packet) -> Result<(), Unusable> {
    let ip = &mut Ipv6::default();
    load(skb, packet.network, ip)?;
    set_ips(packet, ip.ips);
    let (first_word, size) = (u32::from_be(ip.first_word), size_of::<Ipv6>() as u32);
    packet.transport = packet.network + size;
    packet.length = length_or_all(skb, packet, ip.payload_length, size);
    (packet.hop_limit, packet.dscp) = (ip.hop_limit, (first_word >> 22) as u8 & 0x3f);
    // An IPv6 packet with an IPv4-mapped address is rejected, because it could match an IPv4
    // frontend.
    if first_word >> 28 != 6 || packet.tuple.source.is_ipv4() || packet.tuple.destination.is_ipv4()
    {
        return Err(Unusable::Malformed);
    }
    let mut protocol = ip.protocol;
    for _ in 0..MAX_EXTENSION_HEADERS {
        if !matches!(protocol, HOP_BY_HOP | FRAGMENT | DESTINATION_OPTIONS) {
            break;
        }
        let header = &mut Start::default();
        load(skb, packet.transport, header)?;
        if protocol == FRAGMENT && u16::from_be(header.fragment) >> 3 != 0 {
            return Err(Unusable::Other);
        }
        let [next, more_units] = header.bytes;
        packet.transport += if protocol == FRAGMENT { 8 } else { (u32::from(more_units) + 1) * 8 };
        let is_fragment = protocol == FRAGMENT || packet.shape == Shape::Fragment;
        (protocol, packet.shape) =
            (next, if is_fragment { Shape::Fragment } else { Shape::Unusual });
    }
    set_protocol(packet, protocol);
    Ok(())
}

#[inline(always)]
fn set_ips(packet: &mut Packet, [source, destination]: [[u32; 4]; 2]) {
    packet.tuple.source.set_ip_words(source);
    packet.tuple.destination.set_ip_words(destination);
}

#[inline(always)]
fn set_protocol(packet: &mut Packet, protocol: u8) {
    (packet.tuple.source.protocol, packet.tuple.destination.protocol) = (protocol, protocol);
}

/// Returns the packet's length from its IP header. An aggregate of more than 64 KiB (BIG TCP) has
/// zero in that field, so the length of the buffer is used instead.
#[inline(always)]
fn length_or_all(skb: Skb, packet: &Packet, field: u16, header: u32) -> u32 {
    match u16::from_be(field) {
        0 if skb.gso_size() != 0 => skb.len() - packet.network,
        length => u32::from(length) + header,
    }
}
