//! The quick way to a backend, for a TCP socket.

use core::hint::black_box;

use lb_common::{Address, Decision, MemberKey, Shortcut};

use crate::{
    kernel::{self, Entries, Socket},
    maps::{SHORTCUT_MASK, SHORTCUTS},
    report,
};

/// Fills in `choice.backend`. False says nothing about the frontend.
#[inline(always)]
pub fn take(shared: &mut Shortcut, choice: &mut MemberKey, socket: &Socket, cookie: u64) -> bool {
    let frontend = &choice.set.frontend;
    // Cheaper than the kernel's random numbers. The count moves on a socket that dials again.
    let random = frontend.mixed_into(cookie as u32).wrapping_add(shared.connections as u32);
    let Some(backend) = { *shared }.backend(frontend, random) else { return false };
    choice.backend = backend;
    kernel::increment(&mut shared.connections);
    report::trace(Decision::AT_RANDOM, socket, frontend, &choice.backend);
    true
}

/// Without branches, so that the processor fetches the whole row at once.
#[inline(always)]
pub fn likeliest(frontend: &Address) -> Option<&'static mut Shortcut> {
    if !frontend.is_ipv4() {
        return None;
    }
    let first = Shortcut::first_place(frontend, *SHORTCUT_MASK.lookup(&0)?);
    let mut found = 0;
    for offset in 0..Shortcut::ROW {
        let other = SHORTCUTS.lookup(&(first + offset))?.frontend();
        let difference =
            (other.ip_words()[3] ^ frontend.ip_words()[3]) | u32::from(other.port ^ frontend.port);
        found |= (black_box(u64::from(difference).wrapping_sub(1)) >> 63) as u32 * offset;
    }
    SHORTCUTS.lookup_mut(&(first + found))
}
