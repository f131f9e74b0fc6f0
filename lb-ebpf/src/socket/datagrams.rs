//! Remembers which backend a UDP socket uses for each Service, and the reverse for its replies.
//!
//! The latest pairs are stored on the socket itself, where no other pod can evict them. Only a
//! socket that talks to more Services than fit there uses the shared map `datagram_spill`.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{Address, Datagrams, Pair, Recent, SpillKey};

use crate::{
    kernel::{Entries, Shared, Socket},
    shared::maps::{DATAGRAM_SPILL, DATAGRAMS},
};

#[derive(Clone, Copy)]
pub enum Table {
    Choices = 0,
    Replies = 1,
}

impl Table {
    #[inline(never)]
    pub fn get(self, socket: &Socket, from: &Address) -> Option<Shared<Address>> {
        let recent = self.of(socket.stored(&DATAGRAMS)?);
        let has_spilled = recent.added as usize > Recent::CAPACITY;
        match find(recent, from) {
            Some(pair) => Some(Shared::of(&mut pair.to)),
            None if has_spilled => DATAGRAM_SPILL.lookup(&self.spill_key(socket, from)),
            None => None,
        }
    }

    /// Returns false if the kernel is out of memory.
    #[inline(never)]
    pub fn put(self, socket: &Socket, from: &Address, to: &Address) -> bool {
        let Some(memory) = socket.stored_or_new(&DATAGRAMS) else {
            return false;
        };
        let recent = self.of(memory);
        if let Some(pair) = find(recent, from) {
            pair.to = *to;
            return true;
        }
        let oldest = &mut recent.pairs[recent.added as usize % Recent::CAPACITY];
        if oldest.from.port != 0 {
            let key = self.spill_key(socket, &oldest.from);
            // If this fails, the oldest pair is forgotten, just as when the shared map overflows.
            let _ = DATAGRAM_SPILL.insert(key, oldest.to, BPF_ANY.into());
        }
        oldest.from = *from;
        oldest.to = *to;
        recent.added = recent.added.wrapping_add(1);
        true
    }

    #[inline(always)]
    fn of(self, memory: &mut Datagrams) -> &mut Recent {
        match self {
            Self::Choices => &mut memory.choices,
            Self::Replies => &mut memory.replies,
        }
    }

    #[inline(always)]
    fn spill_key(self, socket: &Socket, from: &Address) -> SpillKey {
        SpillKey { socket_cookie: socket.cookie(), from: *from, table: self as u32 }
    }
}

/// Searches the pairs without branching, because the verifier would walk the rest of the program
/// once for each path through this function.
#[inline(always)]
fn find<'a>(recent: &'a mut Recent, from: &Address) -> Option<&'a mut Pair> {
    let mut position = 0;
    for (number, pair) in (1..).zip(&recent.pairs) {
        let is_same = black_box(u64::from(pair.from.difference(from)).wrapping_sub(1)) >> 63;
        position += is_same * number;
    }
    recent.pairs.get_mut((position as usize).wrapping_sub(1))
}
