//! Learns which devices may have lost a filter or a qdisc, so that the others need not be read.

use std::{collections::BTreeSet, io};

use crate::network::netlink::{HEADER, Socket};

pub struct FilterWatch(Socket);

impl FilterWatch {
    pub fn new() -> io::Result<Self> {
        Socket::route(libc::RTMGRP_TC as u32).map(Self)
    }

    /// Returns the indexes of the devices from which something has been deleted since the last
    /// call, or `None` if notifications have been lost. It does not block.
    pub fn take_suspects(&self) -> Option<BTreeSet<u32>> {
        let mut suspects = BTreeSet::new();
        let outcome = self.0.drain(|message| {
            let kind = netlink_packet_core::NetlinkBuffer::new(message).message_type();
            // In `tcmsg`, the interface index follows the family and its padding.
            let index = message.get(HEADER + 4..).and_then(|rest| rest.first_chunk());
            if matches!(kind, libc::RTM_DELQDISC | libc::RTM_DELTFILTER) {
                suspects.extend(index.map(|&index| u32::from_ne_bytes(index)));
            }
        });
        outcome.ok().map(|_| suspects)
    }
}
