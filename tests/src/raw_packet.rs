//! Packets that ordinary sockets cannot be made to send.

use std::net::{IpAddr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::Host;

const TCP: u8 = 6;
const UDP: u8 = 17;
const IPV6_FRAGMENT: u8 = 44;
const HOP_LIMIT: u8 = 64;
/// A multiple of eight, as offsets count in those, that fits a link of 1,280 bytes.
const FRAGMENT_SIZE: usize = 1200;

/// An IPv4 or IPv6 packet, from its IP header on.
pub struct RawPacket {
    destination: IpAddr,
    bytes: Vec<u8>,
}

struct Fragment {
    id: u16,
    offset: u16,
    is_last: bool,
}

impl RawPacket {
    pub fn tcp_reset(from: SocketAddr, to: SocketAddr, sequence: u32) -> Self {
        const RST: u8 = 0x04;
        Self::tcp(from, to, sequence, RST)
    }

    pub fn tcp_ack(from: SocketAddr, to: SocketAddr, sequence: u32) -> Self {
        const ACK: u8 = 0x10;
        Self::tcp(from, to, sequence, ACK)
    }

    fn tcp(from: SocketAddr, to: SocketAddr, sequence: u32, flags: u8) -> Self {
        const FIVE_WORDS: u8 = 0x50;
        let rest = [&sequence.to_be_bytes()[..], &[0; 4], &[FIVE_WORDS, flags], &[0; 6]].concat();
        Self::new(from.ip(), to.ip(), TCP, None, &segment(from, to, TCP, &rest))
    }

    /// The fragments of one datagram, in order. Each datagram needs its own `id`, other than zero.
    pub fn udp_fragments(from: SocketAddr, to: SocketAddr, id: u16, payload: &[u8]) -> Vec<Self> {
        let length = u16::try_from(8 + payload.len()).unwrap();
        let datagram =
            segment(from, to, UDP, &[&length.to_be_bytes()[..], &[0; 2], payload].concat());
        let fragments = datagram.chunks(FRAGMENT_SIZE).enumerate().map(|(index, piece)| {
            let offset = index * FRAGMENT_SIZE;
            let is_last = offset + piece.len() == datagram.len();
            let fragment = Fragment { id, offset: offset as u16, is_last };
            Self::new(from.ip(), to.ip(), UDP, Some(fragment), piece)
        });
        fragments.collect()
    }

    fn new(from: IpAddr, to: IpAddr, protocol: u8, part: Option<Fragment>, body: &[u8]) -> Self {
        let addresses = [octets(from), octets(to)].concat();
        let bytes = if to.is_ipv4() {
            let (id, place) = part.map_or((0, 0), |part| {
                (part.id, (u16::from(!part.is_last) << 13) | (part.offset / 8))
            });
            // The kernel fills in the length and the header's checksum.
            let start = [0x4500, 0, id, place].map(u16::to_be_bytes).concat();
            [&start[..], &[HOP_LIMIT, protocol, 0, 0], &addresses, body].concat()
        } else {
            let (next, extension) = part.map_or((protocol, Vec::new()), |part| {
                let place = part.offset | u16::from(!part.is_last);
                let words = [u16::from(protocol) << 8, place, 0, part.id];
                (IPV6_FRAGMENT, words.map(u16::to_be_bytes).concat())
            });
            let length = (extension.len() + body.len()) as u16;
            let start = [0x6000, 0, length].map(u16::to_be_bytes).concat();
            [&start[..], &[next, HOP_LIMIT], &addresses, &extension, body].concat()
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

/// Puts the ports before the `rest` of a TCP segment or a UDP datagram, and fills in its checksum.
fn segment(from: SocketAddr, to: SocketAddr, protocol: u8, rest: &[u8]) -> Vec<u8> {
    let mut segment = [&from.port().to_be_bytes()[..], &to.port().to_be_bytes(), rest].concat();
    // The pseudo-headers of the two families differ only in order and padding, so they sum alike.
    let words = [protocol.into(), segment.len() as u16].map(u16::to_be_bytes).concat();
    let covered = [&octets(from.ip())[..], &octets(to.ip()), &words, &segment, &[0]].concat();
    let words =
        covered.chunks_exact(2).map(|pair| u64::from(u16::from_be_bytes([pair[0], pair[1]])));
    // This is the one's complement sum. It never gives the checksum zero, which UDP reserves.
    let checksum = !((words.sum::<u64>() % 0xffff) as u16);
    let place = if protocol == TCP { 16 } else { 6 };
    segment[place..][..2].copy_from_slice(&checksum.to_be_bytes());
    segment
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::VIP6(ip) => ip.octets().into(),
    }
}
