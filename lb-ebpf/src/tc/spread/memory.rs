//! Remembers the node of each UDP flow, and of each client with affinity, so that it stays there
//! when the table changes.
//!
//! A single TCP connection needs no entry, because a node can tell that a segment is not the first,
//! and can pass the segment on. The map is only a cache: a flow that finds no room follows the
//! table.

use core::hint::black_box;

use lb_common::{NodeNumber, Spread};

use crate::{
    kernel::{self, Entries, Shared},
    shared::maps::{SPREAD_MEMORY, SPREAD_MEMORY_BUCKETS, SPREAD_MEMORY_WAYS},
    tc::parse::{Packet, TCP},
};

/// A remembered node, in one word so that no other CPU can see half of it. From the highest bits
/// down, it has the key, the node, a bit for [`Self::IS_KEPT`], and the time at which it expires.
#[derive(Clone, Copy)]
struct Slot(u64);

impl Slot {
    /// This bit keeps other flows from taking the slot. A UDP flow gets it only with its second
    /// packet, or a flood of one-off queries would leave no room for sessions.
    const IS_KEPT: u64 = 1 << 23;
    /// Times count units of 1,024 ms, and wrap when the kernel's milliseconds do.
    const TIME_MASK: u32 = (1 << 22) - 1;
    /// The longest affinity that Kubernetes allows.
    const MAX_SECONDS: u32 = 86_400;

    #[inline(always)]
    fn new(key: u32, node: NodeNumber, is_kept: bool, expiry: u32) -> Self {
        let low = u32::from(node) << 24 | expiry & Self::TIME_MASK;
        Self(u64::from(key) << 32 | u64::from(low) | if is_kept { Self::IS_KEPT } else { 0 })
    }

    #[inline(always)]
    fn is_live(self, now: u32) -> bool {
        (self.0 as u32).wrapping_sub(now) & Self::TIME_MASK <= Self::MAX_SECONDS
    }

    #[inline(always)]
    fn node(self) -> NodeNumber {
        (self.0 >> 24) as NodeNumber
    }
}

/// Returns the packet's remembered node if that node may still serve the flow, and otherwise the
/// node in the packet's row of the table.
#[inline(always)]
pub fn node_for(packet: &Packet, spread: Shared<Spread>) -> NodeNumber {
    let key = Spread::memory_key(&packet.tuple, spread.read(|spread| &spread.flags));
    let now = kernel::milliseconds() >> 10;
    let Some(place) = find(key, now) else { return super::row(packet, spread) as NodeNumber };
    let slot = Slot(place.get());
    let is_found = (slot.0 >> 32) as u32 == key && slot.is_live(now);
    let is_new_connection = packet.protocol() == TCP && packet.may_open_a_connection();
    let allowed = match is_new_connection {
        true => spread.at(|spread| &spread.keeps_clients),
        false => spread.at(|spread| &spread.keeps_flows),
    };
    let node = match is_found && has(allowed, slot.node()) {
        true => slot.node(),
        false => super::row(packet, spread) as NodeNumber,
    };
    if packet.may_open_a_connection() && !packet.is_error() {
        let is_kept = is_found || is_new_connection;
        let expiry = now + spread.read(|spread| &spread.memory_seconds);
        place.set(&Slot::new(key, node, is_kept, expiry).0);
    }
    node
}

/// Returns the key's slot, or else one that the key may take.
#[inline(always)]
fn find(key: u32, now: u32) -> Option<Shared<u64>> {
    let bucket = SPREAD_MEMORY.lookup(&(key % SPREAD_MEMORY_BUCKETS as u32))?;
    bucket.element(kernel::untracked(way_of(bucket, key, now).into()) as usize)
}

/// Returns a number past the last way if the bucket has no room.
#[inline(always)]
fn way_of(bucket: Shared<[u64; SPREAD_MEMORY_WAYS]>, key: u32, now: u32) -> u32 {
    let (mut expired, mut spare) = (None, None);
    for way in 0..SPREAD_MEMORY_WAYS as u32 {
        let slot = Slot(bucket.element(way as usize).map_or(0, Shared::get));
        if (slot.0 >> 32) as u32 == key {
            return way;
        } else if slot.0 == 0 || !slot.is_live(now) {
            expired = Some(way);
        } else if slot.0 & Slot::IS_KEPT == 0 {
            spare = Some(way);
        }
    }
    expired.or(spare).unwrap_or(u32::MAX)
}

#[inline(always)]
fn has(nodes: Shared<[u64; 4]>, node: NodeNumber) -> bool {
    let word = nodes.element(black_box(usize::from(node / 64)));
    word.is_some_and(|word| word.get() >> (node % 64) & 1 != 0)
}
