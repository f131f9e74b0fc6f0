//! Listens for the changes, in any network namespace, that can alter which path to Services suits
//! that namespace.

use std::{
    io::{self, IoSliceMut},
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
};

use netlink_packet_core::NetlinkBuffer;
use rustix::{
    io::Errno,
    net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, recvmsg},
};

use crate::network::{
    NftablesListener,
    netlink::{HEADER, Socket},
};

/// Addresses matter because IPv4 routes disappear unannounced with the address that they use.
const ROUTE_GROUPS: u32 = (libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_ROUTE) as u32;
/// The last message of every nftables transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// One call reads at most this many messages from a socket, so that a flood cannot hold it up.
const MAX_AT_ONCE: usize = 4096;

pub struct Changes {
    routes: Socket,
    nftables: Arc<NftablesListener>,
}

impl Changes {
    pub fn listen() -> io::Result<Self> {
        let routes = Socket::route(ROUTE_GROUPS)?;
        routes.set_option(libc::NETLINK_LISTEN_ALL_NSID, 1)?;
        Ok(Self { routes, nftables: NftablesListener::open(true)? })
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.routes.as_fd(), self.nftables.socket.as_fd()]
    }

    /// Reads the pending notifications, and returns whether any of them matters.
    pub fn take(&self) -> bool {
        let Self { routes, nftables } = self;
        let in_the_network = drain(routes, |start, _| match kind(start) {
            // The second byte of `rtmsg` is the length of the prefix.
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => start[HEADER + 1] <= 1,
            _ => true,
        });
        let in_nftables = drain(&nftables.socket, |start, is_ours| {
            kind(start) == NEW_GENERATION && (!is_ours || nftables.tells_of_a_gap(start))
        });
        in_the_network || in_nftables
    }
}

fn kind(message: &[u8]) -> u16 {
    NetlinkBuffer::new(message).message_type()
}

/// `matters` gets the start of each message, and whether it is from the node's own namespace.
fn drain(socket: &Socket, matters: impl Fn(&[u8], bool) -> bool) -> bool {
    let mut has_changed = false;
    for _ in 0..MAX_AT_ONCE {
        let (mut start, mut control) = ([0; HEADER + 2], RecvAncillaryBuffer::default());
        let buffers = &mut [IoSliceMut::new(&mut start)];
        has_changed |= match recvmsg(socket, buffers, &mut control, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => break,
            // Only another namespace's messages carry a namespace id as ancillary data. The control
            // buffer is empty, so the kernel sets `MSG_CTRUNC` on just those.
            Ok(message) => matters(&start, !message.flags.contains(ReturnFlags::CTRUNC)),
            // Some notifications have been lost.
            Err(_) => true,
        };
    }
    has_changed
}
