//! Opens the packet sockets that send and receive ARP and neighbour discovery.

use std::{io, net::IpAddr};

use libc::{BPF_ABS, BPF_B, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use socket2::{Domain, SockAddr, SockAddrStorage, SockFilter, Socket, Type};

use super::frames::{
    ARP, ARP_SENDER, ARP_TARGET, ETHER_TYPE, ICMP_TYPE, ICMPV6, IPV6, NEXT_HEADER, SOLICITATION,
    TARGET, solicited_group,
};

/// A filter for more addresses might not fit in a socket's option memory.
const MAX_FILTERED_ADDRESSES: usize = 64;

/// Sends frames on any device. Its socket has protocol 0, and so receives nothing (see packet(7)).
#[derive(Default)]
pub struct Sender(Option<Socket>);

impl Sender {
    pub fn send(&mut self, device: u32, frame: &[u8]) -> io::Result<()> {
        let socket = match &mut self.0 {
            Some(socket) => socket,
            none => none.insert(unbound()?),
        };
        let protocol = u16::from_be_bytes([frame[ETHER_TYPE], frame[ETHER_TYPE + 1]]);
        socket.send_to(frame, &link_address(device, protocol)).map(drop)
    }
}

fn unbound() -> io::Result<Socket> {
    Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)
}

/// Opens a socket that receives the frames about `ips`, which are all of one family.
pub fn open(device: u32, is_ipv4: bool, ips: &[IpAddr]) -> io::Result<Socket> {
    // The socket is bound last, so that no frame gets in before the filter is attached.
    let socket = unbound()?;
    listen_for(&socket, ips)?;
    socket.bind(&link_address(device, if is_ipv4 { ARP } else { IPV6 })).map(|()| socket)
}

/// Joins the solicited-node multicast group of an IPv6 address. While the returned socket is open,
/// the device and any switch that snoops MLD deliver the solicitations for `ip`.
pub fn join_solicited_group(device: u32, ip: IpAddr) -> io::Result<Option<Socket>> {
    let IpAddr::V6(ip) = ip else { return Ok(None) };
    let socket = Socket::new(Domain::IPV6, Type::DGRAM, None)?;
    socket.join_multicast_v6(&solicited_group(ip), device).map(|()| Some(socket))
}

/// Attaches a classic BPF filter, so that the rest of a busy LAN's ARP and neighbour discovery does
/// not wake the agent. It compares only the last four bytes of each address.
pub fn listen_for(socket: &Socket, ips: &[IpAddr]) -> io::Result<()> {
    let step = |code: u32, [if_true, if_false]: [u8; 2], operand| {
        SockFilter::new(code as u16, if_true, if_false, operand)
    };
    let load = |size, offset: usize| step(BPF_LD | size | BPF_ABS, [0; 2], offset as u32);
    let [accept, reject] = [u32::MAX, 0].map(|length| move || step(BPF_RET, [0; 2], length));
    let require = |test, byte: u8| [step(BPF_JMP | test, [1, 0], byte.into()), reject()];
    let (mut filter, mut offsets) = (Vec::new(), &[ARP_SENDER, ARP_TARGET][..]);
    if ips.iter().any(IpAddr::is_ipv6) {
        filter.push(load(BPF_B, NEXT_HEADER));
        filter.extend(require(BPF_JEQ, ICMPV6));
        filter.push(load(BPF_B, ICMP_TYPE));
        filter.extend(require(BPF_JGE, SOLICITATION));
        offsets = &[TARGET + 12];
    }
    let is_filtered = ips.len() <= MAX_FILTERED_ADDRESSES;
    for &offset in offsets.iter().filter(|_| is_filtered) {
        filter.push(load(BPF_W, offset));
        for ip in ips {
            let last_word = match ip {
                IpAddr::V4(ip) => ip.to_bits(),
                IpAddr::V6(ip) => ip.to_bits() as u32,
            };
            filter.extend([step(BPF_JMP | BPF_JEQ, [0, 1], last_word), accept()]);
        }
    }
    filter.push(if is_filtered { reject() } else { accept() });
    socket.attach_filter(&filter)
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
