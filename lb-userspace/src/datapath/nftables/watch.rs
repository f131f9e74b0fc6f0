//! Notices when another program changes the table, as `nft flush ruleset` does.

use std::{io, sync::Arc};

use socket2::{SockFilter, SockRef};
use tokio::io::{Interest, unix::AsyncFd};

use super::{TABLE, Table, batch};
use crate::network::{NftablesListener, netlink::Attribute};

/// The offset of `nlmsg_pid` in a netlink header, which identifies the socket that caused a
/// notification.
const SENDER_OFFSET: u32 = 12;

pub struct Watch(AsyncFd<Arc<NftablesListener>>);

#[derive(PartialEq)]
pub enum Notice {
    Changed,
    /// Notifications have been lost or missed, so the table may or may not have changed.
    Unknown,
}

impl Watch {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub fn new(table: &Table) -> io::Result<Self> {
        use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
        let listener = NftablesListener::open(false)?;
        // A socket filter drops the notifications of the agent's own changes, which would overflow
        // the socket.
        SockRef::from(&listener.socket).attach_filter(&[
            SockFilter::new((BPF_LD | BPF_W | BPF_ABS) as u16, 0, 0, SENDER_OFFSET),
            SockFilter::new((BPF_JMP | BPF_JEQ) as u16, 0, 1, table.socket.port()?.to_be()),
            SockFilter::new(BPF_RET as u16, 0, 0, 0),
            SockFilter::new(BPF_RET as u16, 0, 0, u32::MAX),
        ])?;
        // SAFETY: the socket owns its descriptor, and is never swapped for another.
        Ok(Self(unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?))
    }

    /// Waits until the table may have changed. No notification is lost if the future is cancelled.
    pub async fn next(&self) -> io::Result<Notice> {
        loop {
            let (mut ready, mut is_ours) = (self.0.readable().await?, false);
            let (listener, mut has_a_gap) = (ready.get_inner(), false);
            let outcome = listener.socket.drain(|notice| {
                has_a_gap |= listener.tells_of_a_gap(notice);
                is_ours |= Attribute::of_message(notice).text(batch::TABLE) == Some(TABLE);
            });
            ready.clear_ready();
            match outcome {
                _ if is_ours => return Ok(Notice::Changed),
                Ok(_) if !has_a_gap => {}
                _ => return Ok(Notice::Unknown),
            }
        }
    }
}
