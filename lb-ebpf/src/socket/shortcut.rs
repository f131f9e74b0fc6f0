//! The fast path of a TCP `connect`, which finds the backend in the `shortcuts` table.

use core::hint::black_box;

use lb_common::{Address, Shortcut};

use super::streams;
use crate::{
    kernel::{Entries, Family, Shared, Socket},
    shared::{
        maps::{SHORTCUT_MASK, SHORTCUTS},
        passive_health, reports,
    },
};

/// Points the socket at a backend. If it returns `None`, nothing has changed and the caller must
/// take the slow path, since not every frontend has a shortcut.
#[inline(always)]
pub fn try_connect(socket: &Socket, family: Family, frontend: &Address) -> Option<()> {
    if !frontend.is_ipv4() || reports::is_tracing() {
        return None;
    }
    let shared = find(frontend)?;
    let cookie = socket.cookie();
    let copy = shared.get();
    let backend = copy.backend(frontend, copy.random_for(cookie))?;
    streams::record(cookie, frontend, &backend).then_some(())?;
    shared.at(|shortcut| &shortcut.connections).increment();
    passive_health::on_connect(&backend, passive_health::opener(cookie));
    socket.set_address(family, &backend);
    Some(())
}

#[inline(always)]
fn find(frontend: &Address) -> Option<Shared<Shortcut>> {
    let mask = SHORTCUT_MASK.lookup(&0)?.get();
    // The bound is hidden from the compiler, which would otherwise unroll the loop into eight times
    // the code.
    for choice in 0..black_box(Shortcut::ROW) {
        let shortcut = SHORTCUTS.lookup(&Shortcut::place(frontend, mask, choice))?;
        if shortcut.read(|shortcut| &shortcut.port) == frontend.port
            && shortcut.at(|shortcut| &shortcut.ip).words::<1>().get()[0] == frontend.ip_words()[3]
        {
            return Some(shortcut);
        }
    }
    None
}
