//! Ethernet frames with an IPv4 packet in them, as a client or a backend would send.

use std::net::SocketAddrV4;

/// Every link of a wire has this MAC address at the node, and `END_MAC` at its other end.
pub const NODE_MAC: [u8; 6] = [2, 0, 0, 0, 2, 1];
pub const END_MAC: [u8; 6] = [2, 0, 0, 0, 2, 2];
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
const WINDOW: u16 = 502;
const DONT_FRAGMENT: [u8; 2] = [0x40, 0];

#[derive(Clone, Copy)]
pub struct Packet {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// The TCP header, or `None` for UDP.
    pub tcp: Option<Tcp>,
    pub payload: &'static [u8],
}

#[derive(Clone, Copy)]
pub struct Tcp {
    pub flags: u8,
    pub sequence: u32,
    pub acknowledged: u32,
}

impl Packet {
    /// Returns the Ethernet frame that carries this packet to the node.
    pub fn frame(&self, identification: u16, ttl: u8) -> Vec<u8> {
        let addresses = [self.from.ip().octets(), self.to.ip().octets()].concat();
        let mut segment = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        let (protocol, checksum_at) = match self.tcp {
            Some(Tcp { flags, sequence, acknowledged }) => {
                segment.extend(sequence.to_be_bytes());
                segment.extend(acknowledged.to_be_bytes());
                segment.extend([5 << 4, flags]);
                segment.extend(WINDOW.to_be_bytes());
                segment.extend([0; 4]);
                (libc::IPPROTO_TCP as u8, 16)
            }
            None => {
                segment.extend((8 + self.payload.len() as u16).to_be_bytes());
                segment.extend([0; 2]);
                (libc::IPPROTO_UDP as u8, 6)
            }
        };
        segment.extend(self.payload);
        let length = segment.len() as u16;
        let sum = checksum(&[&addresses, &[0, protocol][..], &length.to_be_bytes(), &segment]);
        segment[checksum_at..][..2].copy_from_slice(&sum);

        let [total, identification] = [20 + length, identification].map(u16::to_be_bytes);
        let header = [[0x45, 0], total, identification, DONT_FRAGMENT, [ttl, protocol]].concat();
        let sum = checksum(&[&header, &addresses]);
        let ether_type = (libc::ETH_P_IP as u16).to_be_bytes();
        [&NODE_MAC[..], &END_MAC, &ether_type, &header, &sum, &addresses, &segment].concat()
    }
}

impl Tcp {
    /// The destination port and the header of a frame that holds TCP and no IP options.
    pub fn parse(frame: &[u8]) -> Option<(u16, Self)> {
        let header = frame.get(34..54).filter(|_| i32::from(frame[23]) == libc::IPPROTO_TCP)?;
        let [ports, sequence, acknowledged] =
            [0, 1, 2].map(|word| u32::from_be_bytes(header.as_chunks().0[word]));
        Some((ports as u16, Self { flags: header[13], sequence, acknowledged }))
    }
}

/// The Internet checksum of RFC 1071, over parts of even length.
fn checksum(parts: &[&[u8]]) -> [u8; 2] {
    let words = parts.iter().flat_map(|part| part.as_chunks().0);
    let sum: u32 = words.map(|&word| u32::from(u16::from_be_bytes(word))).sum();
    // The remainder is the sum in one's complement. The result is never zero, which UDP reserves.
    (!((sum % 0xffff) as u16)).to_be_bytes()
}
