//! Keeps connections open while one flow table takes over from another.
//!
//! Devices get their new programs one by one, so for a moment a flow's packets meet both. Each side
//! then writes what it opens or changes to `handover`, and reads that map before its own table.

use core::hint::black_box;

use aya_ebpf::{bindings::BPF_ANY, macros::classifier, maps::lpm_trie::Key, programs::TcContext};
use lb_common::{
    Event, Flow, NEWS_CAPACITY, News, Parcel, Tuple,
    state::{CLOSED, FORGOTTEN, PROVISIONAL},
};

use super::{
    Scratch,
    flow::{GUARD, INNER, ROLES, copy_flow, first_role, is_moved_aside, write_key},
    note, state, table,
};
use crate::{
    kernel::{self, Entries, Skb},
    maps::{FLOW_INDEX, FLOWS, HANDOVER, HANDOVER_ORDER, HANDOVER_SWITCH, SCRATCH},
};

/// The agent's runs can be interrupted by packets, so they have working memory of their own.
const AGENTS_SCRATCH: u32 = 1;
/// Leaves room for the keys that are never forgotten because two CPUs took one turn.
const TURNS: u32 = NEWS_CAPACITY as u32 / 16 * 15;

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    Packet,
    /// Before the programs are swapped, and after.
    EarlyCopy,
    FinalCopy,
}

#[inline(always)]
pub fn is_on() -> bool {
    HANDOVER_SWITCH.lookup(&0).is_some_and(|&switch| switch != 0)
}

/// Whether the other table may have given out this key, unknown to this one.
#[inline(always)]
pub fn has(key: &Tuple) -> bool {
    is_on() && HANDOVER.lookup(key).is_some()
}

/// Brings this table up to date on the packet's flow. False if the packet must be dropped.
#[inline(always)]
pub fn catch_up(scratch: &mut Scratch) -> bool {
    let Some(handed) = HANDOVER.lookup(&scratch.packet.key) else { return true };
    copy_flow!(&mut scratch.flow, handed);
    scratch.stalest = 0;
    let is_known = adopt(scratch, Cause::Packet) || state::is_over(&scratch.flow, scratch.now);
    // A full table has been counted already.
    if !is_known && scratch.stalest != u32::MAX {
        note(Event::Contended, &scratch.packet);
    }
    is_known
}

/// Tells the other table about the flow in the scratch.
#[inline(never)]
pub fn publish(scratch: &mut Scratch) {
    copy_flow!(&mut scratch.parcel.flow, &scratch.flow);
    // Guards first, so that no reply key is there without its guard.
    for role in (0..ROLES).rev() {
        publish_key(scratch, black_box(role));
    }
}

#[inline(always)]
pub fn publish_as_forgotten(scratch: &mut Scratch) {
    if is_on() {
        scratch.flow.state |= FORGOTTEN;
        publish(scratch);
    }
}

#[inline(never)]
fn publish_key(scratch: &mut Scratch, role: u32) {
    if scratch.flow.roles >> role & 1 != 0 {
        write_key(&scratch.flow.ends, role, &mut scratch.other_key);
        let other = HANDOVER.lookup(&scratch.other_key);
        // A guard's tuple may be the request of a flow that was moved aside.
        if role % 3 == GUARD
            && other.is_some_and(|other| {
                is_moved_aside(&other.ends) && other.state & (CLOSED | FORGOTTEN) == 0
            })
        {
            return;
        }
        if other.is_none_or(|other| other.serial != scratch.flow.serial) {
            make_room(scratch);
        }
        let _ = HANDOVER.insert(&scratch.other_key, &scratch.parcel.flow, BPF_ANY.into());
    }
}

/// Forgets the oldest key for the one in the scratch. A crash can leave a handover open for any time,
/// and it is a new flow's reply that the other table must know.
#[inline(never)]
fn make_room(scratch: &mut Scratch) {
    let Some(turn) = HANDOVER_SWITCH.lookup_mut(&1) else { return };
    let turn = Key::new(u32::BITS, kernel::add_then_read(turn, 1) % TURNS);
    if let Some(oldest) = HANDOVER_ORDER.get(&turn)
        && HANDOVER.lookup(&oldest.key).is_some_and(|flow| flow.serial == oldest.serial)
    {
        let _ = HANDOVER.remove(&oldest.key);
    }
    scratch.news = News { key: scratch.other_key, serial: scratch.flow.serial };
    let _ = HANDOVER_ORDER.insert(&turn, &scratch.news, BPF_ANY.into());
}

/// Puts the flow in the scratch into this table, with the ports that it has. One that is over is
/// added only for a packet of its own, since a direct connection may have its tuple by now.
#[inline(never)]
fn adopt(scratch: &mut Scratch, cause: Cause) -> bool {
    let first = first_role(scratch.flow.roles);
    write_key(&scratch.flow.ends, first, &mut scratch.other_key);
    // The client may have opened a newer flow with the same tuple. Another flow's guard is not that.
    if let Some(latest) = HANDOVER.lookup(&scratch.other_key)
        && is_moved_aside(&latest.ends) == is_moved_aside(&scratch.flow.ends)
    {
        let is_same = latest.serial == scratch.flow.serial;
        let last_seen = (scratch.flow.last_seen * u32::from(is_same)).max(latest.last_seen);
        copy_flow!(&mut scratch.flow, latest);
        scratch.flow.last_seen = last_seen;
    }
    scratch.flow.state &= !PROVISIONAL;
    let is_forgotten = scratch.flow.state & FORGOTTEN != 0;
    match FLOW_INDEX.lookup(&scratch.other_key).copied().filter(|entry| entry % 8 == first) {
        Some(entry) => {
            scratch.number = entry / 8;
            let Some(own) = FLOWS.lookup_mut(&scratch.number) else { return false };
            if own.serial != scratch.flow.serial {
                if is_newer(own, scratch, cause) {
                    return true;
                }
            } else if !is_forgotten {
                if merge(own, &scratch.flow, cause) {
                    index_keys(scratch, cause);
                }
                return true;
            }
        }
        None if is_forgotten
            || cause != Cause::Packet && state::is_over(&scratch.flow, scratch.now) =>
        {
            return true;
        }
        None if table::choose_place(scratch) => {}
        None => return false,
    }
    let Some(place) = table::clear(scratch) else { return false };
    if cause == Cause::EarlyCopy {
        scratch.flow.state |= PROVISIONAL;
    }
    if !is_forgotten {
        table::fill(scratch, place);
        index_keys(scratch, cause);
    }
    table::release(place);
    true
}

/// Whether `own` came after the flow in the scratch, which has the same tuple. Times are in seconds.
#[inline(always)]
fn is_newer(own: &Flow, scratch: &Scratch, cause: Cause) -> bool {
    let wins_a_tie = cause != Cause::Packet && !state::is_over(own, scratch.now);
    own.state & PROVISIONAL == 0 && own.last_seen + u32::from(wins_a_tie) > scratch.flow.last_seen
}

/// Each table may have seen some of the flow's packets. True if it has gained keys.
#[inline(always)]
fn merge(own: &mut Flow, handed: &Flow, cause: Cause) -> bool {
    own.state |= handed.state;
    if cause != Cause::EarlyCopy {
        own.state &= !PROVISIONAL;
    }
    own.last_seen = own.last_seen.max(handed.last_seen);
    let has_gained = handed.roles & !own.roles != 0;
    if has_gained {
        (own.ends[INNER].port, own.roles) = (handed.ends[INNER].port, handed.roles);
    }
    has_gained
}

#[inline(never)]
fn index_keys(scratch: &mut Scratch, cause: Cause) {
    // A flow that is over, or a stale copy of one, may have given its port to another.
    let is_in_use = cause == Cause::Packet && !state::is_over(&scratch.flow, scratch.now);
    for role in (0..ROLES).rev() {
        index_key(scratch, black_box(role), black_box(is_in_use));
    }
}

#[inline(never)]
fn index_key(scratch: &mut Scratch, role: u32, is_in_use: bool) {
    if scratch.flow.roles >> role & 1 == 0 {
        return;
    }
    write_key(&scratch.flow.ends, role, &mut scratch.other_key);
    let entry = scratch.number * 8 + role;
    // A guard gives way to a clashing flow's request.
    let gives_way = |owner: u32| {
        let is_stale =
            |owner: &Flow| owner.state & PROVISIONAL != 0 || state::is_over(owner, scratch.now);
        is_in_use || owner % 8 % 3 == GUARD || FLOWS.lookup(&(owner / 8)).is_some_and(is_stale)
    };
    if role % 3 == GUARD {
        table::index_guard(&scratch.other_key, entry);
    } else {
        table::index(&scratch.other_key, entry, gives_way);
    }
}

/// Pinned, so that any other release can read this table.
#[classifier]
pub fn export_flow(context: TcContext) -> i32 {
    with_parcel(&context, |skb, scratch| {
        scratch.number = scratch.parcel.number;
        let Some(flow) = FLOWS.lookup(&scratch.number) else { return Parcel::PAST_THE_END };
        copy_flow!(&mut scratch.parcel.flow, flow);
        // A place that is being filled is published by the program that fills it.
        if flow.claims != 0 || flow.roles == 0 || flow.serial != scratch.parcel.flow.serial {
            return Parcel::NOTHING;
        }
        // Emptied, because the two tables count their flows in one filter.
        if scratch.parcel.is_final != 0
            && let Some(place) = table::clear(scratch)
        {
            table::release(place);
        }
        if skb.store(0, &scratch.parcel, 0) { Parcel::DONE } else { Parcel::NOTHING }
    })
}

#[classifier]
pub fn import_flow(context: TcContext) -> i32 {
    with_parcel(&context, |_, scratch| {
        copy_flow!(&mut scratch.flow, &scratch.parcel.flow);
        scratch.now = kernel::seconds_since_boot();
        // An early copy in a table that never took over confirms nothing.
        let is_early = scratch.parcel.is_final == 0 || scratch.flow.state & PROVISIONAL != 0;
        let cause = if is_early { Cause::EarlyCopy } else { Cause::FinalCopy };
        if adopt(scratch, cause) { Parcel::DONE } else { Parcel::NOTHING }
    })
}

/// Empties a place whose early copy has ended unseen, and would else be kept for a day.
#[classifier]
pub fn sweep_flow(context: TcContext) -> i32 {
    with_parcel(&context, |_, scratch| {
        scratch.number = scratch.parcel.number;
        let Some(flow) = FLOWS.lookup(&scratch.number) else { return Parcel::PAST_THE_END };
        if flow.state & PROVISIONAL != 0
            && let Some(place) = table::clear(scratch)
        {
            table::release(place);
        }
        Parcel::DONE
    })
}

#[inline(always)]
fn with_parcel(context: &TcContext, work: impl FnOnce(Skb, &mut Scratch) -> u32) -> i32 {
    let skb = Skb::new(context);
    let Some(scratch) = SCRATCH.lookup_mut(&AGENTS_SCRATCH) else { return Parcel::NOTHING as i32 };
    (if skb.load(0, &mut scratch.parcel) { work(skb, scratch) } else { Parcel::NOTHING }) as i32
}
