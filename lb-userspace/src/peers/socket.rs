//! The UDP socket on which an agent talks to its peers.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
};

use lb_common::BYPASS_PRIORITY;
use socket2::{Domain, Socket, Type};
use tokio::io::{Interest, unix::AsyncFd};

/// The buffer is large enough for every peer's record to arrive at once, as happens when a
/// partition heals.
const RECEIVE_BUFFER: usize = 1 << 20;

/// tokio's `UdpSocket` also polls for room to write, so each datagram that left would wake the
/// thread. This one polls only for datagrams to read.
pub struct PeerSocket(AsyncFd<UdpSocket>);

impl PeerSocket {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub fn listen(port: u16) -> io::Result<Self> {
        let socket = match bind(Ipv6Addr::UNSPECIFIED.into(), port) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
                bind(Ipv4Addr::UNSPECIFIED.into(), port)
            }
            outcome => outcome,
        }?;
        // SAFETY: the socket owns its descriptor, and is never swapped for another.
        Ok(Self(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?))
    }

    /// Returns the datagram's length and its sender. It is safe to cancel.
    pub async fn receive(&self, buffer: &mut [u8]) -> io::Result<(usize, IpAddr)> {
        let (length, from) = self.0.async_io(Interest::READABLE, |s| s.recv_from(buffer)).await?;
        Ok((length, from.ip().to_canonical()))
    }

    /// Fails at once if the socket's buffer is full.
    pub fn send(&self, datagram: &[u8], ip: IpAddr, port: u16) -> io::Result<usize> {
        self.0.get_ref().send_to(datagram, (ip, port))
    }
}

fn bind(ip: IpAddr, port: u16) -> io::Result<UdpSocket> {
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_priority(BYPASS_PRIORITY)?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    socket.bind(&address.into()).map(|()| socket.into())
}
