//! Hears of the changes, in any network namespace, that can alter which path suits it.

use std::{
    io::{self, IoSliceMut},
    os::fd::{AsFd, BorrowedFd},
};

use netlink_packet_core::NetlinkBuffer;
use rustix::{
    io::Errno,
    net::{RecvAncillaryBuffer, RecvFlags, ReturnFlags, recvmsg},
};

use crate::network::netlink::{HEADER, Socket};

/// Addresses matter because IPv4 routes disappear unannounced with the address that they use.
const ROUTE_GROUPS: u32 = (libc::RTMGRP_LINK
    | libc::RTMGRP_IPV4_IFADDR
    | libc::RTMGRP_IPV6_IFADDR
    | libc::RTMGRP_IPV4_ROUTE
    | libc::RTMGRP_IPV6_ROUTE) as u32;
const NFTABLES_GROUP: u32 = 1 << (libc::NFNLGRP_NFTABLES - 1);
/// The last message of every nftables transaction.
const NEW_GENERATION: u16 = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_NEWGEN) as u16;
/// One call reads at most this many messages from a socket, so that a flood cannot hold it up.
const MAX_AT_ONCE: usize = 4096;

pub struct Changes([Socket; 2]);

impl Changes {
    pub fn listen() -> io::Result<Self> {
        let sockets = [Socket::route(ROUTE_GROUPS)?, Socket::netfilter(NFTABLES_GROUP)?];
        sockets.iter().try_for_each(|s| s.enable_option(libc::NETLINK_LISTEN_ALL_NSID))?;
        Ok(Self(sockets))
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        self.0.each_ref().map(Socket::as_fd)
    }

    /// Reads the pending notifications, and returns whether any of them matters.
    pub fn take(&self) -> bool {
        let [routes, nftables] = &self.0;
        let in_the_network = drain(routes, |start, _| match kind(start) {
            // The second byte of `rtmsg` is the length of the prefix.
            libc::RTM_NEWROUTE | libc::RTM_DELROUTE => start[HEADER + 1] <= 1,
            _ => true,
        });
        in_the_network | drain(nftables, |start, is_ours| kind(start) == NEW_GENERATION && !is_ours)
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
            // Only another namespace's messages come with an id, for which there is no room here.
            Ok(message) => matters(&start, !message.flags.contains(ReturnFlags::CTRUNC)),
            // Some notifications have been lost.
            Err(_) => true,
        };
    }
    has_changed
}
