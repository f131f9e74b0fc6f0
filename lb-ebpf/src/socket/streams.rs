//! Records the frontend that a TCP socket has dialled, so that `getpeername` can show it.
//!
//! Allocating socket storage would triple the time that the hook adds to a `connect`. So a socket
//! borrows the slot that its cookie selects until it is closed, and allocates storage only if
//! another socket has that slot.

use lb_common::{Address, Stream, WatchSlot};

use crate::{
    kernel::{Entries, Shared},
    shared::maps::{STREAM_SLOTS, STREAMS},
};

/// Starts loading the slot into the processor's cache, so that the wait overlaps with the pick.
#[inline(always)]
pub fn prefetch(cookie: u64) {
    if let Some(slot) = slot(cookie) {
        slot.read(|slot| &slot.claims);
    }
}

/// Returns false if another socket owns the slot.
#[inline(always)]
pub fn record(cookie: u64, frontend: &Address, backend: &Address) -> bool {
    let Some(slot) = slot(cookie) else { return false };
    if slot.read(|slot| &slot.socket_cookie) != cookie {
        if !slot.at(|slot| &slot.claims).try_claim() {
            return false;
        }
        slot.write(|slot| &slot.socket_cookie, cookie);
    }
    slot.at(|slot| &slot.ip).words::<4>().set(&frontend.ip_words());
    slot.write(|slot| &slot.port, frontend.port);
    slot.write(|slot| &slot.backend, WatchSlot::short_tag(WatchSlot::tag_of(backend)));
    true
}

#[inline(always)]
pub fn frontend(cookie: u64, peer: &Address) -> Option<Address> {
    let slot = owned(cookie)?;
    let mut frontend = Address { port: slot.read(|slot| &slot.port), ..*peer };
    frontend.set_ip_words(slot.at(|slot| &slot.ip).words::<4>().get());
    // Release 0.1.0 stored the filter bit, which differs from the short tag over IPv6.
    let backend = slot.read(|slot| &slot.backend);
    let is_current = backend == WatchSlot::short_tag(WatchSlot::tag_of(peer))
        || backend == peer.filter_bit() as u16;
    (frontend.port != 0 && is_current).then_some(frontend)
}

/// Clears the frontend of a socket that connects again, this time to something that is not a
/// Service.
#[inline(always)]
pub fn forget(cookie: u64) {
    if let Some(slot) = owned(cookie) {
        slot.write(|slot| &slot.port, 0);
    }
}

/// Frees the socket's slot, and returns the short tag of its backend. The cookie can stay in the
/// slot, because the kernel never gives the same cookie to another socket.
#[inline(always)]
pub fn release(cookie: u64) -> Option<u16> {
    let slot = owned(cookie)?;
    let backend = (slot.read(|slot| &slot.port) != 0).then(|| slot.read(|slot| &slot.backend));
    slot.at(|slot| &slot.claims).add_then_read(-1);
    backend
}

#[inline(always)]
fn owned(cookie: u64) -> Option<Shared<Stream>> {
    slot(cookie).filter(|slot| slot.read(|slot| &slot.socket_cookie) == cookie)
}

#[inline(always)]
fn slot(cookie: u64) -> Option<Shared<Stream>> {
    STREAMS.lookup(&(cookie as u32 % STREAM_SLOTS as u32))
}
