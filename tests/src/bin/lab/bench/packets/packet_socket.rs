//! Sends and reads whole frames on one device.

use std::{
    io::{self, IoSlice, Read},
    os::fd::AsRawFd,
    time::Duration,
};

use nearside_lab::Host;
use rustix::net::{MMsgHdr, SendAncillaryBuffer, SendFlags, sendmmsg};
use socket2::{Domain, Socket, Type};

use super::{super::traffic::TIMEOUT, stopwatch};

pub struct PacketSocket(Socket);

impl PacketSocket {
    /// Opens a socket that receives nothing, and so adds no cost to arriving packets.
    pub fn sender(host: &Host, device: &str) -> Self {
        Self::bind(host, device, 0)
    }

    /// Opens a socket that receives the IPv4 packets that arrive on the device.
    pub fn listener(host: &Host, device: &str) -> Self {
        Self::bind(host, device, libc::ETH_P_IP as u16)
    }

    #[expect(unsafe_code, reason = "no library here has a packet socket's address")]
    fn bind(host: &Host, device: &str, ether_type: u16) -> Self {
        let socket = host.socket(Domain::PACKET, Type::RAW);
        socket.set_read_timeout(Some(TIMEOUT)).unwrap();
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: ether_type.to_be(),
            sll_ifindex: host.device_index(device) as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let size = size_of_val(&address) as u32;
        // SAFETY: the kernel reads `size` bytes of the address, which outlives the call.
        let result = unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), size) };
        assert_eq!(result, 0, "cannot bind to {device}: {}", io::Error::last_os_error());
        Self(socket)
    }

    /// Sends the frames, and returns how long that took. The kernel carries a frame across veth
    /// pairs on the sending thread, so the time includes all of the node's processing.
    pub fn send(&self, frames: &[Vec<u8>]) -> Duration {
        let slices = Vec::from_iter(frames.iter().map(|frame| [IoSlice::new(frame)]));
        let mut controls = Vec::from_iter(frames.iter().map(|_| SendAncillaryBuffer::default()));
        let messages = slices.iter().zip(&mut controls);
        let mut messages =
            Vec::from_iter(messages.map(|(slice, control)| MMsgHdr::new(slice, control)));
        stopwatch::time(|| {
            for batch in messages.chunks_mut(libc::UIO_MAXIOV as usize) {
                assert_eq!(sendmmsg(&self.0, batch, SendFlags::empty()), Ok(batch.len()));
            }
        })
    }

    /// Returns the first 64 bytes of the next frame.
    pub fn receive(&self) -> [u8; 64] {
        let mut frame = [0; 64];
        assert_ne!((&self.0).read(&mut frame).expect("no frame came"), 0);
        frame
    }
}
