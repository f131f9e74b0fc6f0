//! Where a TCP socket notes the frontend that it dialled, for `getpeername`.
//!
//! Allocating socket storage would triple what the hook adds to a `connect`. So a socket takes the
//! slot that its cookie points at until it is closed, and allocates only if another has that slot.

use lb_common::{Address, Stream};

use crate::{
    kernel::{self, Entries},
    maps::{STREAM_SLOTS, STREAMS},
};

/// False if the slot is another socket's.
#[inline(always)]
pub fn note(cookie: u64, frontend: &Address) -> bool {
    let Some(slot) = slot(cookie) else { return false };
    if slot.socket_cookie != cookie {
        if !kernel::try_claim(&mut slot.claims) {
            return false;
        }
        slot.socket_cookie = cookie;
    }
    slot.frontend = *frontend;
    true
}

#[inline(always)]
pub fn frontend(cookie: u64) -> Option<&'static Address> {
    owned(cookie).map(|slot| &slot.frontend).filter(|frontend| frontend.port != 0)
}

/// True too if the slot is another socket's, since this one would then have used its storage.
#[inline(always)]
pub fn may_have_frontend(cookie: u64) -> bool {
    slot(cookie).is_some_and(|slot| match slot.socket_cookie == cookie {
        true => slot.frontend.port != 0,
        false => slot.claims != 0,
    })
}

/// For a socket that connects again, this time not to a Service.
#[inline(always)]
pub fn forget(cookie: u64) {
    if let Some(slot) = owned(cookie) {
        slot.frontend.port = 0;
    }
}

/// The cookie may stay in the slot, as the kernel never gives it out again.
#[inline(always)]
pub fn release(cookie: u64) {
    if let Some(slot) = owned(cookie) {
        kernel::add_then_read(&mut slot.claims, -1);
    }
}

#[inline(always)]
fn owned(cookie: u64) -> Option<&'static mut Stream> {
    slot(cookie).filter(|slot| slot.socket_cookie == cookie)
}

#[inline(always)]
fn slot(cookie: u64) -> Option<&'static mut Stream> {
    STREAMS.lookup_mut(&(cookie as u32 % STREAM_SLOTS as u32))
}
