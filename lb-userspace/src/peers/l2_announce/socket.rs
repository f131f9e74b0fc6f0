//! Opens the packet sockets that receive ARP requests and neighbour solicitations.

use std::{io, net::IpAddr};

use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

use super::frames::{ARP, ICMP_TYPE, ICMPV6, IPV6, NEXT_HEADER, SOLICITATION, solicited_group};

pub fn open(device: u32, is_ipv4: bool) -> io::Result<Socket> {
    // A packet socket with protocol 0 receives nothing until it is bound (see packet(7)), so no
    // frame gets in before the filter is attached.
    let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
    if !is_ipv4 {
        socket.attach_filter(&only_solicitations())?;
    }
    socket.bind(&link_address(device, if is_ipv4 { ARP } else { IPV6 })).map(|()| socket)
}

/// Joins the solicited-node multicast group of an IPv6 address. While the returned socket is open,
/// the device and any switch that snoops MLD deliver the solicitations for `ip`.
pub fn join_solicited_group(device: u32, ip: IpAddr) -> io::Result<Option<Socket>> {
    let IpAddr::V6(ip) = ip else { return Ok(None) };
    let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
    socket.join_multicast_v6(&solicited_group(ip), device).map(|()| Some(socket))
}

/// Builds a classic BPF filter that accepts only neighbour solicitations.
fn only_solicitations() -> [SockFilter; 6] {
    let step = |code: u32, skipped_unless, operand| {
        SockFilter::new(code as u16, 0, skipped_unless, operand)
    };
    let load = |offset: usize| step(libc::BPF_LD | libc::BPF_B | libc::BPF_ABS, 0, offset as u32);
    let require = |byte: u8, skipped| step(libc::BPF_JMP | libc::BPF_JEQ, skipped, byte.into());
    let keep = |length| step(libc::BPF_RET, 0, length);
    [
        load(NEXT_HEADER),
        require(ICMPV6, 3),
        load(ICMP_TYPE),
        require(SOLICITATION, 1),
        keep(u32::MAX),
        keep(0),
    ]
}

#[expect(unsafe_code, reason = "socket2 has no type for link addresses")]
fn link_address(device: u32, protocol: u16) -> SockAddr {
    let mut storage = SockAddrStorage::zeroed();
    // SAFETY: `sockaddr_ll` is a socket address type, and all zeros are a valid value of it.
    let address = unsafe { storage.view_as::<libc::sockaddr_ll>() };
    address.sll_family = libc::AF_PACKET as u16;
    (address.sll_protocol, address.sll_ifindex) = (protocol.to_be(), device as i32);
    // SAFETY: The storage holds an `AF_PACKET` address of exactly this length.
    unsafe { SockAddr::new(storage, size_of::<libc::sockaddr_ll>() as u32) }
}
