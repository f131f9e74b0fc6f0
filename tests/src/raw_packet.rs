//! Builds IP packets byte by byte, for scenarios and benchmarks that ordinary sockets cannot drive.

use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::Host;

const TCP: u8 = 6;
const UDP: u8 = 17;
const IPV6_FRAGMENT: u8 = 44;
/// Fragment offsets count in units of eight bytes. This multiple of eight fits an MTU of 1,280.
const FRAGMENT_SIZE: usize = 1200;

/// An IPv4 or IPv6 packet, from its IP header on.
pub struct RawPacket {
    destination: IpAddr,
    pub bytes: Vec<u8>,
}

/// The fields of a TCP header that has no options.
#[derive(Clone, Copy, Default)]
pub struct Tcp {
    pub flags: u8,
    pub sequence: u32,
    pub acknowledged: u32,
    pub window: u16,
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
}

/// The fields of an IP header that a sender may choose.
#[derive(Clone, Copy)]
pub struct IpFields {
    pub identification: u16,
    pub ttl: u8,
    pub fragmentation: Fragmentation,
}

#[derive(Clone, Copy)]
pub enum Fragmentation {
    Allowed,
    /// The packet has IPv4's "don't fragment" flag.
    Forbidden,
    /// The packet is the fragment that starts `offset` bytes into its datagram.
    Fragment {
        offset: u16,
        is_last: bool,
    },
}

impl Default for IpFields {
    fn default() -> Self {
        Self { identification: 0, ttl: 64, fragmentation: Fragmentation::Allowed }
    }
}

impl RawPacket {
    /// Builds a TCP segment if `tcp` is given, and otherwise a UDP datagram.
    pub fn new(
        from: SocketAddr,
        to: SocketAddr,
        ip: IpFields,
        tcp: Option<Tcp>,
        payload: &[u8],
    ) -> Self {
        let (protocol, segment) = segment(from, to, tcp, payload);
        Self::with_ip_header(from.ip(), to.ip(), ip, protocol, &segment)
    }

    pub fn tcp_reset(from: SocketAddr, to: SocketAddr, sequence: u32) -> Self {
        let tcp = Tcp { flags: Tcp::RST, sequence, ..Tcp::default() };
        Self::new(from, to, IpFields::default(), Some(tcp), &[])
    }

    pub fn tcp_ack(from: SocketAddr, to: SocketAddr, sequence: u32) -> Self {
        let tcp = Tcp { flags: Tcp::ACK, sequence, ..Tcp::default() };
        Self::new(from, to, IpFields::default(), Some(tcp), &[])
    }

    /// Returns the fragments of one datagram, in order. Each datagram needs its own nonzero `id`.
    pub fn udp_fragments(from: SocketAddr, to: SocketAddr, id: u16, payload: &[u8]) -> Vec<Self> {
        let (protocol, datagram) = segment(from, to, None, payload);
        let fragments = datagram.chunks(FRAGMENT_SIZE).enumerate().map(|(index, piece)| {
            let offset = index * FRAGMENT_SIZE;
            let is_last = offset + piece.len() == datagram.len();
            let fragmentation = Fragmentation::Fragment { offset: offset as u16, is_last };
            let ip = IpFields { identification: id, fragmentation, ..IpFields::default() };
            Self::with_ip_header(from.ip(), to.ip(), ip, protocol, piece)
        });
        fragments.collect()
    }

    fn with_ip_header(from: IpAddr, to: IpAddr, ip: IpFields, protocol: u8, body: &[u8]) -> Self {
        let addresses = [octets(from), octets(to)].concat();
        let bytes = if to.is_ipv4() {
            let flags_and_offset = match ip.fragmentation {
                Fragmentation::Allowed => 0,
                Fragmentation::Forbidden => 1 << 14,
                Fragmentation::Fragment { offset, is_last } => {
                    (u16::from(!is_last) << 13) | (offset / 8)
                }
            };
            let start =
                words(&[0x4500, 20 + body.len() as u16, ip.identification, flags_and_offset]);
            let start = [&start[..], &[ip.ttl, protocol]].concat();
            [&start[..], &checksum(&[&start, &addresses]), &addresses, body].concat()
        } else {
            let (next, extension) = match ip.fragmentation {
                Fragmentation::Fragment { offset, is_last } => {
                    let offset_and_flag = offset | u16::from(!is_last);
                    let header = [u16::from(protocol) << 8, offset_and_flag, 0, ip.identification];
                    (IPV6_FRAGMENT, words(&header))
                }
                _ => (protocol, Vec::new()),
            };
            let start = words(&[0x6000, 0, (extension.len() + body.len()) as u16]);
            [&start[..], &[next, ip.ttl], &addresses, &extension, body].concat()
        };
        Self { destination: to, bytes }
    }
}

impl Host {
    #[track_caller]
    pub fn send_raw<'a>(&self, packets: impl IntoIterator<Item = &'a RawPacket>) {
        for packet in packets {
            let to = SocketAddr::new(packet.destination, 0);
            let open =
                || Socket::new(Domain::for_address(to), Type::RAW, Some(libc::IPPROTO_RAW.into()));
            self.within(open).unwrap().send_to(&packet.bytes, &to.into()).unwrap();
        }
    }
}

/// Returns the IP protocol number and the bytes of a TCP segment or a UDP datagram.
fn segment(from: SocketAddr, to: SocketAddr, tcp: Option<Tcp>, payload: &[u8]) -> (u8, Vec<u8>) {
    const FIVE_WORD_HEADER: u8 = 5 << 4;
    let mut segment = words(&[from.port(), to.port()]);
    let (protocol, checksum_offset) = match tcp {
        Some(Tcp { flags, sequence, acknowledged, window }) => {
            segment.extend(sequence.to_be_bytes());
            segment.extend(acknowledged.to_be_bytes());
            segment.extend([FIVE_WORD_HEADER, flags]);
            segment.extend(words(&[window, 0, 0]));
            (TCP, 16)
        }
        None => {
            segment.extend(words(&[u16::try_from(8 + payload.len()).unwrap(), 0]));
            (UDP, 6)
        }
    };
    segment.extend(payload);
    // The pseudo-headers of the two families differ only in order and padding, so they sum alike.
    let protocol_and_length = words(&[protocol.into(), segment.len() as u16]);
    let sum = checksum(&[&octets(from.ip()), &octets(to.ip()), &protocol_and_length, &segment]);
    segment[checksum_offset..][..2].copy_from_slice(&sum);
    (protocol, segment)
}

/// Returns the Internet checksum of RFC 1071. Only the last part may have an odd length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let word = |pair: &[u8]| u16::from_be_bytes([pair[0], *pair.get(1).unwrap_or(&0)]);
    let sum: u64 = parts.iter().flat_map(|part| part.chunks(2)).map(word).map(u64::from).sum();
    // The remainder is the one's complement sum. The result is never zero, which UDP reserves.
    (!((sum % 0xffff) as u16)).to_be_bytes()
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}
