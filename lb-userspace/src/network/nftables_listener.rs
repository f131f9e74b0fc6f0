//! The sockets on which the agent hears of changes to nftables.
//!
//! While any socket listens, the kernel allocates a page for each element of a transaction, and
//! holds all those pages until the transaction ends. That is 200 MiB for 50,000 endpoints, so the
//! agent stops listening during its own large transactions. The kernel knows only whether anyone
//! listens at all, which is why the sockets are listed for the whole process.

use std::{
    io,
    os::fd::AsRawFd,
    sync::{Arc, Mutex, PoisonError, Weak},
};

use netlink_packet_core::NetlinkBuffer;
use rustix::net::{SendFlags, send};

use super::netlink::{Socket, Writer};

const GROUP: u32 = libc::NFNLGRP_NFTABLES as u32;
/// The attribute that numbers a namespace's transactions, which is `NFTA_GEN_ID`.
const GENERATION: u16 = 1;

static LISTENERS: Mutex<Vec<Weak<NftablesListener>>> = Mutex::new(Vec::new());

pub struct NftablesListener {
    pub socket: Socket,
    port: u32,
    hears_all_namespaces: bool,
}

impl NftablesListener {
    pub fn open(hears_all_namespaces: bool) -> io::Result<Arc<Self>> {
        let socket = Socket::netfilter(1 << (GROUP - 1))?;
        socket.set_option(libc::NETLINK_LISTEN_ALL_NSID, hears_all_namespaces.into())?;
        let listener = Arc::new(Self { port: socket.port()?, socket, hears_all_namespaces });
        LISTENERS.lock().unwrap_or_else(PoisonError::into_inner).push(Arc::downgrade(&listener));
        Ok(listener)
    }

    /// Whether the message says that notifications may have been missed.
    pub fn tells_of_a_gap(&self, message: &[u8]) -> bool {
        NetlinkBuffer::new(message).port_number() == self.port
    }

    /// Commits a transaction on `socket` while nothing listens. Each listener that may have missed
    /// another program's change then gets a message that tells of the gap.
    pub fn pause_all_for(socket: &Socket, transaction: &Writer) -> io::Result<()> {
        let all = LISTENERS.lock().unwrap_or_else(PoisonError::into_inner);
        let listeners = || all.iter().filter_map(Weak::upgrade);
        let set = |option| listeners().try_for_each(|one| one.socket.set_option(option, GROUP));
        let before = generation(socket)?;
        let outcome = set(libc::NETLINK_DROP_MEMBERSHIP).and_then(|()| socket.execute(transaction));
        set(libc::NETLINK_ADD_MEMBERSHIP)?;
        let was_alone = generation(socket).is_ok_and(|after| after.wrapping_sub(before) <= 1);
        // The kernel's answer to this request wakes the listener. It carries the listener's own
        // port id, by which `tells_of_a_gap` recognises it.
        for listener in listeners().filter(|one| one.hears_all_namespaces || !was_alone) {
            send(&listener.socket, &request_for_the_generation().0, SendFlags::empty())?;
        }
        outcome
    }
}

fn request_for_the_generation() -> Writer {
    let mut request = Writer::default();
    request.message((libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETGEN) as u16, 0, 0, |_| {});
    request
}

fn generation(socket: &Socket) -> io::Result<u64> {
    let mut generation = 0;
    socket.query(&request_for_the_generation(), |answer| {
        generation = answer.number(&[GENERATION]).unwrap_or_default();
    })?;
    Ok(generation)
}

impl AsRawFd for NftablesListener {
    fn as_raw_fd(&self) -> i32 {
        self.socket.as_raw_fd()
    }
}
