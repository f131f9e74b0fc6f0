//! Ethernet frames with an IPv4 packet in them, as a client or a backend would send.

use std::net::SocketAddrV4;

use nearside_lab::{Fragmentation, IpFields, RawPacket, Tcp};

/// Every link of a wire has this MAC address at the node, and `END_MAC` at its other end.
pub const NODE_MAC: [u8; 6] = [2, 0, 0, 0, 2, 1];
pub const END_MAC: [u8; 6] = [2, 0, 0, 0, 2, 2];

#[derive(Clone, Copy)]
pub struct Packet {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    /// The TCP header, or `None` for UDP.
    pub tcp: Option<Tcp>,
    pub payload: &'static [u8],
}

impl Packet {
    /// Returns the Ethernet frame that carries this packet to the node.
    pub fn frame(&self, identification: u16, ttl: u8) -> Vec<u8> {
        let ip = IpFields { identification, ttl, fragmentation: Fragmentation::Forbidden };
        let packet = RawPacket::new(self.from.into(), self.to.into(), ip, self.tcp, self.payload);
        let ether_type = (libc::ETH_P_IP as u16).to_be_bytes();
        [&NODE_MAC[..], &END_MAC, &ether_type, &packet.bytes].concat()
    }
}

/// Returns the destination port and the TCP header of a frame that has TCP and no IP options.
pub fn parse_tcp(frame: &[u8]) -> Option<(u16, Tcp)> {
    let header = frame.get(34..54).filter(|_| i32::from(frame[23]) == libc::IPPROTO_TCP)?;
    let [ports, sequence, acknowledged, flags_and_window] =
        [0, 1, 2, 3].map(|word| u32::from_be_bytes(header.as_chunks().0[word]));
    let tcp = Tcp { flags: header[13], sequence, acknowledged, window: flags_and_window as u16 };
    Some((ports as u16, tcp))
}
