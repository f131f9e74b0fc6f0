//! Where a TCP socket notes the frontend that it dialled, for `getpeername`.
//!
//! Allocating socket storage would triple what the hook adds to a `connect`. So a socket takes the
//! slot that its cookie points at until it is closed, and allocates only if another has that slot.

use lb_common::{Address, Stream};

use crate::{
    kernel::{self, Entries},
    maps::{STREAM_SLOTS, STREAMS},
};

/// Lets the wait for the slot's memory overlap with other work.
#[inline(always)]
pub fn prefetch(cookie: u64) {
    core::hint::black_box(slot(cookie).map_or(0, |slot| slot.claims));
}

/// False if the slot is another socket's.
#[inline(always)]
pub fn note(cookie: u64, frontend: &Address, backend: &Address) -> bool {
    let Some(slot) = slot(cookie) else { return false };
    if slot.socket_cookie != cookie {
        if !kernel::try_claim(&mut slot.claims) {
            return false;
        }
        slot.socket_cookie = cookie;
    }
    (slot.ip, slot.port, slot.backend) = (frontend.ip, frontend.port, backend.filter_bit() as u16);
    true
}

#[inline(always)]
pub fn frontend(cookie: u64, peer: &Address) -> Option<Address> {
    let slot =
        owned(cookie).filter(|slot| slot.port != 0 && slot.backend == peer.filter_bit() as u16)?;
    Some(Address { ip: slot.ip, port: slot.port, ..*peer })
}

/// For a socket that connects again, this time not to a Service.
#[inline(always)]
pub fn forget(cookie: u64) {
    if let Some(slot) = owned(cookie) {
        slot.port = 0;
    }
}

/// Returns the filter bit of its backend. The cookie may stay in the slot, as the kernel never gives
/// it out again.
#[inline(always)]
pub fn release(cookie: u64) -> Option<u16> {
    let slot = owned(cookie)?;
    let backend = (slot.port != 0).then_some(slot.backend);
    kernel::add_then_read(&mut slot.claims, -1);
    backend
}

#[inline(always)]
fn owned(cookie: u64) -> Option<&'static mut Stream> {
    slot(cookie).filter(|slot| slot.socket_cookie == cookie)
}

#[inline(always)]
fn slot(cookie: u64) -> Option<&'static mut Stream> {
    STREAMS.lookup_mut(&(cookie as u32 % STREAM_SLOTS as u32))
}
