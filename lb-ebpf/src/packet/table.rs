//! The flow table: an array of places, and an index from each tuple that a flow's packets have.
//!
//! A flow is evicted whole, by the program that needs its place, so the table needs no agent.

use core::hint::black_box;

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use lb_common::{Event, Flow, Tuple, state::CLOSED};

use super::{
    Scratch, filter,
    flow::{
        BOTH_STAGES, FRONTEND, GUARD, INNER, NEW_DESTINATION, REPLY, REQUEST, ROLES, SOURCE,
        SOURCE_STAGE, copy_flow, is_moved_aside, write_key,
    },
    handover, note, state,
};
use crate::{
    kernel::{self, Entries},
    maps::{FLOW_INDEX, FLOWS, FRONTENDS},
    report::count,
};

/// Below the usual NodePort and ephemeral ranges.
const PORTS: core::ops::Range<u32> = 1024..30_000;
const PORT_TRIES: usize = 16;
const COMMON_TRIES: usize = 12;
const RESERVE_TRIES: usize = 8;

#[inline(always)]
pub fn random_port() -> u16 {
    (PORTS.start + kernel::random() % (PORTS.end - PORTS.start)) as u16
}

/// Empties place `scratch.number` and keeps it claimed. `None` if another CPU is at it.
#[inline(never)]
pub fn clear(scratch: &mut Scratch) -> Option<&'static mut Flow> {
    let flow = FLOWS.lookup_mut(&scratch.number)?;
    if !kernel::try_claim(&mut flow.claims) {
        return None;
    }
    if flow.roles != 0 {
        // Requests last, so that its own reply key is not taken for a displaced flow's.
        for role in (0..ROLES).rev() {
            unindex(scratch, flow, black_box(role));
        }
        filter::count(flow, -1);
        flow.roles = 0;
    }
    Some(flow)
}

#[inline(never)]
fn unindex(scratch: &mut Scratch, flow: &Flow, role: u32) {
    if flow.roles >> role & 1 != 0 {
        write_key(&flow.ends, role, &mut scratch.other_key);
        // A key that a newer flow has taken over is left.
        if FLOW_INDEX.lookup(&scratch.other_key) == Some(&(scratch.number * 8 + role)) {
            let key = &scratch.other_key;
            let _ = match displaced_guard(flow, role, key) {
                0 => FLOW_INDEX.remove(key),
                guard => FLOW_INDEX.insert(key, guard, BPF_ANY.into()),
            };
        }
    }
}

/// A flow that was moved aside has stood in for the guard of another, which may outlast it. Returns
/// that guard's entry, or zero.
#[inline(never)]
fn displaced_guard(flow: &Flow, role: u32, key: &Tuple) -> u32 {
    if role % 3 != REQUEST || !is_moved_aside(&flow.ends) {
        return 0;
    }
    let mut reply = Tuple { source: key.destination, destination: key.source };
    (reply.source.scope, reply.destination.scope) = (key.source.scope ^ 1, 0);
    let entry = FLOW_INDEX.lookup(&reply).copied().filter(|entry| entry % 8 == role + REPLY);
    entry.map_or(0, |entry| entry + GUARD - REPLY)
}

#[inline(always)]
pub fn release(place: &mut Flow) {
    kernel::add_then_read(&mut place.claims, -1);
}

/// Sets `scratch.number` to a place that is free, else to the stalest that is not established.
///
/// The last quarter of the table is a reserve. A namespace can reach only a quarter of that, and a
/// Service port a quarter of what its namespace can, so neither can leave the others with nothing.
#[inline(never)]
pub fn choose_place(scratch: &mut Scratch) -> bool {
    let reserve = kernel::max_flows() / 4;
    let common = kernel::max_flows() - reserve;
    scratch.stalest = u32::MAX;
    for _ in 0..COMMON_TRIES {
        if is_free(scratch, kernel::random() % common.max(1)) {
            return true;
        }
    }
    let frontend = FRONTENDS.lookup(&scratch.flow.ends[FRONTEND]);
    let owner = black_box(frontend.map_or(0, |frontend| frontend.service_port));
    for _ in 0..RESERVE_TRIES {
        let own = kernel::random() % (reserve / 16 + 1);
        let in_namespace = scatter(owner as u32, own) % (reserve / 4 + 1);
        if is_free(scratch, common + scatter((owner >> 32) as u32, in_namespace) % reserve.max(1)) {
            return true;
        }
    }
    if scratch.stalest == u32::MAX {
        note(Event::TableFull, &scratch.packet);
        return false;
    }
    count(Event::FlowEvicted);
    true
}

#[inline(always)]
fn scatter(seed: u32, number: u32) -> u32 {
    let mixed = (seed ^ number).wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 4
}

/// Takes note of the place if it is free, or the best to evict so far.
#[inline(never)]
fn is_free(scratch: &mut Scratch, number: u32) -> bool {
    let Some(flow) = FLOWS.lookup(&number) else { return false };
    let is_free = state::is_over(flow, scratch.now);
    if is_free || !flow.is_established() && flow.last_seen < scratch.stalest {
        (scratch.number, scratch.stalest) = (number, flow.last_seen);
    }
    is_free
}

/// Fills a cleared place from the scratch, as it is.
#[inline(always)]
pub fn fill(scratch: &Scratch, place: &mut Flow) {
    copy_flow!(place, &scratch.flow);
    filter::count(place, 1);
}

/// Opens the flow in the scratch in a cleared place, choosing ports where they clash.
#[inline(always)]
pub fn open(scratch: &mut Scratch, place: &mut Flow) -> bool {
    (scratch.flow.last_seen, scratch.flow.serial) = (scratch.now, kernel::random());
    fill(scratch, place);
    let stage = if place.roles == NEW_DESTINATION { 0 } else { SOURCE_STAGE };
    let is_open = index_stage(scratch, place, stage, scratch.role);
    if is_open {
        count(Event::FlowOpened);
    } else {
        place.state = CLOSED;
    }
    is_open
}

/// Gives a direct flow the keys that its packets have on their way through the stack.
#[inline(always)]
pub fn add_inner_keys(scratch: &mut Scratch) -> bool {
    let Some(place) = FLOWS.lookup_mut(&scratch.number) else { return false };
    let is_claimed = kernel::try_claim(&mut place.claims);
    if !is_claimed || place.serial != scratch.flow.serial || place.roles == 0 {
        if is_claimed {
            release(place);
        }
        note(Event::Contended, &scratch.packet);
        return false;
    }
    let is_done = index_stage(scratch, place, 0, SOURCE_STAGE + REQUEST);
    if is_done {
        (place.roles, scratch.flow.roles) = (BOTH_STAGES, BOTH_STAGES);
    }
    release(place);
    is_done
}

/// Adds a stage's reply and guard, and last the key in the role `request`, which makes them live.
#[inline(never)]
fn index_stage(scratch: &mut Scratch, flow: &mut Flow, stage: u32, request: u32) -> bool {
    let key = &mut scratch.other_key;
    let entry = scratch.number * 8;
    for attempt in 0..=PORT_TRIES {
        if attempt == PORT_TRIES {
            note(Event::NoPort, &scratch.packet);
            return false;
        }
        // The client keeps its port within the node if it can.
        if attempt > 0 || stage == SOURCE_STAGE {
            flow.ends[if stage == SOURCE_STAGE { SOURCE } else { INNER }].port = random_port();
        }
        write_key(&flow.ends, stage + REPLY, key);
        let may_replace = |owner| owner == entry + stage + REPLY || is_spare(owner, scratch.now);
        if !handover::has(key) && index(key, entry + stage + REPLY, may_replace) {
            break;
        }
    }
    write_key(&flow.ends, stage + GUARD, key);
    index_guard(key, entry + stage + GUARD);
    scratch.flow.ends[INNER].port = flow.ends[INNER].port;
    scratch.flow.ends[SOURCE].port = flow.ends[SOURCE].port;
    scratch.is_news = true;
    write_key(&flow.ends, request, key);
    FLOW_INDEX.insert(&*key, entry + request, BPF_ANY.into()).is_ok()
}

/// Whether the flow that an entry of the index leads to can do without it.
#[inline(always)]
fn is_spare(entry: u32, now: u32) -> bool {
    FLOWS.lookup(&(entry / 8)).is_some_and(|owner| state::is_over(owner, now))
}

/// Where a clashing flow has this tuple for its request, that serves as well.
#[inline(always)]
pub fn index_guard(key: &Tuple, entry: u32) {
    index(key, entry, |owner| owner % 8 % 3 == GUARD);
}

/// Adds a key that is free, or whose present entry may be replaced.
#[inline(always)]
pub fn index(key: &Tuple, entry: u32, may_replace: impl FnOnce(u32) -> bool) -> bool {
    FLOW_INDEX.insert(key, entry, BPF_NOEXIST.into()).is_ok()
        || FLOW_INDEX.lookup(key).is_some_and(|&owner| may_replace(owner))
            && FLOW_INDEX.insert(key, entry, BPF_ANY.into()).is_ok()
}
