//! Keeps connections open while one flow table takes over from another.
//!
//! Devices get their new programs one by one, so for a moment a flow's packets meet both. Each side
//! then writes what it opens or changes to `handover`, and reads that map before its own table.

use core::hint::black_box;

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    macros::classifier,
    programs::TcContext,
};
use lb_common::{Flow, Parcel, Tuple};

use super::{
    Scratch,
    flow::{GUARD, ROLES, copy_flow, first_role, write_key},
    state::{self, ESTABLISHED, FORGOTTEN, REPLIED, STREAM},
    table,
};
use crate::{
    kernel::{self, Entries, Skb},
    maps::{FLOW_INDEX, FLOWS, HANDOVER, HANDOVER_SWITCH, SCRATCH},
};

/// The agent's runs can be interrupted by packets, so they have working memory of their own.
const AGENTS_SCRATCH: u32 = 1;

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

/// Brings this table up to date on the packet's flow.
#[inline(always)]
pub fn catch_up(scratch: &mut Scratch) {
    if let Some(handed) = HANDOVER.lookup(&scratch.packet.key) {
        copy_flow!(&mut scratch.flow, handed);
        adopt(scratch, Cause::Packet);
    }
}

/// Tells the other table about the flow in the scratch.
#[inline(never)]
pub fn publish(scratch: &mut Scratch) {
    copy_flow!(&mut scratch.parcel.flow, &scratch.flow);
    for role in 0..ROLES {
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
        // A guard's tuple may be a clashing flow's request.
        let mode = if role % 3 == GUARD { BPF_NOEXIST } else { BPF_ANY };
        // With the map full, the flow works as long as it meets only this side's programs.
        let _ = HANDOVER.insert(&scratch.other_key, &scratch.parcel.flow, mode.into());
    }
}

/// Puts the flow in the scratch into this table, with the ports that it has. One that is over is
/// added only for a packet of its own, since a direct connection may have its tuple by now.
#[inline(never)]
fn adopt(scratch: &mut Scratch, cause: Cause) -> bool {
    let first = first_role(scratch.flow.roles);
    write_key(&scratch.flow.ends, first, &mut scratch.other_key);
    // The client may have opened a newer flow with the same tuple.
    if let Some(latest) = HANDOVER.lookup(&scratch.other_key) {
        let last_seen = scratch.flow.last_seen.max(latest.last_seen);
        copy_flow!(&mut scratch.flow, latest);
        scratch.flow.last_seen = last_seen;
    }
    // If it ends unseen by this table, no final copy comes, and it must not stay for a day.
    if cause == Cause::EarlyCopy && state::is_established(&scratch.flow) {
        scratch.flow.state = scratch.flow.state & !ESTABLISHED | STREAM;
        scratch.flow.last_seen = scratch.now;
    }
    let is_forgotten = scratch.flow.state & FORGOTTEN != 0;
    match FLOW_INDEX.lookup(&scratch.other_key).copied().filter(|entry| entry % 8 == first) {
        Some(entry) => {
            scratch.number = entry / 8;
            if FLOWS.lookup_mut(&scratch.number).is_some_and(|own| merge(own, &scratch.flow)) {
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
    if !is_forgotten {
        table::fill(scratch, place);
        for role in (0..ROLES).rev() {
            index_key(scratch, black_box(role));
        }
    }
    table::release(place);
    true
}

/// False if `own` must be replaced.
#[inline(always)]
fn merge(own: &mut Flow, handed: &Flow) -> bool {
    if own.serial != handed.serial {
        return own.last_seen > handed.last_seen;
    }
    own.state = handed.state | own.state & (REPLIED | ESTABLISHED);
    own.last_seen = own.last_seen.max(handed.last_seen);
    handed.roles & !own.roles == 0 && handed.state & FORGOTTEN == 0
}

#[inline(never)]
fn index_key(scratch: &mut Scratch, role: u32) {
    if scratch.flow.roles >> role & 1 == 0 {
        return;
    }
    write_key(&scratch.flow.ends, role, &mut scratch.other_key);
    let entry = scratch.number * 8 + role;
    if role % 3 == GUARD {
        table::index_guard(&scratch.other_key, entry);
    } else {
        // A flow that is over may have given its port to one that is not.
        let is_live = !state::is_over(&scratch.flow, scratch.now);
        table::index(&scratch.other_key, entry, |owner| {
            is_live || table::is_over(owner, scratch.now)
        });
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
        let cause = if scratch.parcel.is_final == 0 { Cause::EarlyCopy } else { Cause::FinalCopy };
        if adopt(scratch, cause) { Parcel::DONE } else { Parcel::NOTHING }
    })
}

#[inline(always)]
fn with_parcel(context: &TcContext, work: impl FnOnce(Skb, &mut Scratch) -> u32) -> i32 {
    let skb = Skb::new(context);
    let Some(scratch) = SCRATCH.lookup_mut(&AGENTS_SCRATCH) else { return Parcel::NOTHING as i32 };
    (if skb.load(0, &mut scratch.parcel) { work(skb, scratch) } else { Parcel::NOTHING }) as i32
}
