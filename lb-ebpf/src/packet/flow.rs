//! The flow table: an array of flows, and an index from each tuple that their packets have.
//!
//! A flow is evicted whole, by the program that needs its place, so the table needs no agent.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use lb_common::{Address, Flow, Tuple};

use super::{
    Scratch, count,
    parse::{ACK, FIN, RST, SYN, TCP, UDP},
};
use crate::{
    kernel::{self, Entries},
    maps::{FLOW_FILTER, FLOW_FILTER_SIZE, FLOW_INDEX, FLOWS},
};

/// Indices into [`Flow::ends`].
pub const CLIENT: usize = 0;
pub const FRONTEND: usize = 1;
pub const INNER: usize = 2;
pub const BACKEND: usize = 3;
pub const SOURCE: usize = 4;

/// A stage has three roles. Those of the stage at egress are these plus [`SOURCE_STAGE`].
pub const REQUEST: u32 = 0;
pub const REPLY: u32 = 1;
/// The tuple that a request is given. A packet that comes with it belongs to a clashing flow.
pub const GUARD: u32 = 2;
pub const SOURCE_STAGE: u32 = 3;

/// For each role, a hexadecimal digit: role 0 is the rightmost.
const HOOKS: u32 = 0x101_010;
const SOURCES: u32 = 0x432_230;
const DESTINATIONS: u32 = 0x343_321;
const NEW_SOURCES: u32 = 0x034_012;
const NEW_DESTINATIONS: u32 = 0x023_003;

const REPLIED: u32 = 1;
const ESTABLISHED: u32 = 2;
const CLIENT_FIN: u32 = 4;
const BACKEND_FIN: u32 = 8;
const CLIENT_RESET: u32 = 16;
const BACKEND_RESET: u32 = 32;
const CLOSED: u32 = 64;
/// UDP that has gone on after its first exchange.
const STREAM: u32 = 128;
/// The backend already has a connection with this flow's tuple.
const CLASHED: u32 = 256;

/// Below the usual NodePort and ephemeral ranges.
const PORTS: core::ops::Range<u32> = 1024..30_000;
const PORT_TRIES: usize = 16;
const PLACE_TRIES: usize = 16;

#[inline(always)]
fn end(flow: &Flow, table: u32, role: u32) -> &Address {
    let index = core::hint::black_box((table >> (role * 4 % 32) & 7) as usize);
    flow.ends.get(index).unwrap_or(&flow.ends[CLIENT])
}

#[inline(always)]
fn write_key(flow: &Flow, role: u32, key: &mut Tuple) {
    key.source = *end(flow, SOURCES, role);
    key.destination = *end(flow, DESTINATIONS, role);
    key.source.scope = (HOOKS >> (role * 4 % 32) & 1) as u8;
}

/// One at a time: in one go, the compiler stages all of them on the stack.
#[inline(always)]
fn copy_ends(to: &mut Flow, from: &Flow) {
    for (to, from) in to.ends.iter_mut().zip(&from.ends) {
        *to = *from;
        core::hint::black_box(());
    }
}

/// What a packet in this role leaves the hook with.
#[inline(always)]
pub fn new_ends(flow: &Flow, role: u32) -> (&Address, &Address) {
    (end(flow, NEW_SOURCES, role), end(flow, NEW_DESTINATIONS, role))
}

/// Whether an address with this filter bit may be some flow's frontend or backend.
#[inline(always)]
pub fn involves(filter_bit: u32) -> bool {
    FLOW_FILTER.lookup(&(filter_bit % FLOW_FILTER_SIZE as u32)).is_some_and(|&flows| flows != 0)
}

#[inline(always)]
fn add_to_filter(flow: &Flow, amount: i64) {
    for end in [FRONTEND, BACKEND] {
        let index = flow.ends[end].filter_bit() % FLOW_FILTER_SIZE as u32;
        if let Some(flows) = FLOW_FILTER.lookup_mut(&index) {
            kernel::add_then_read(flows, amount);
        }
    }
}

#[inline(always)]
pub fn is_established(flow: &Flow) -> bool {
    flow.state & (ESTABLISHED | CLOSED) == ESTABLISHED
}

#[inline(always)]
pub fn is_expired(flow: &Flow, now: u32) -> bool {
    let timeout = if flow.state & CLOSED != 0 {
        60
    } else if flow.state & ESTABLISHED != 0 {
        // A half-closed connection can still carry data, but is more often abandoned.
        if flow.state & (CLIENT_FIN | BACKEND_FIN) != 0 { 3600 } else { 86_400 }
    } else if flow.state & STREAM != 0 {
        120
    } else {
        30
    };
    now.saturating_sub(flow.last_seen) > timeout
}

/// Whether another flow may take its place and its ports.
#[inline(always)]
pub fn is_over(flow: &Flow, now: u32) -> bool {
    flow.stages == 0 || flow.state & (CLOSED | CLASHED) != 0 || is_expired(flow, now)
}

/// Copies the packet's flow into the scratch, with its number and the packet's role.
#[inline(never)]
pub fn find(scratch: &mut Scratch) -> bool {
    let Scratch { packet, flow, other_key, .. } = scratch;
    let Some(&entry) = FLOW_INDEX.lookup(&packet.key) else { return false };
    let Some(shared) = FLOWS.lookup(&(entry / 8)) else { return false };
    copy_ends(flow, shared);
    (flow.last_seen, flow.state, flow.stages) = (shared.last_seen, shared.state, shared.stages);
    (scratch.number, scratch.role) = (entry / 8, entry % 8);
    // The place may have gone to another flow since the lookup.
    write_key(flow, entry % 8, other_key);
    let key = &packet.key;
    key.source.difference(&other_key.source) | key.destination.difference(&other_key.destination)
        == 0
}

/// Whether the packet is a reply that belongs to an older, direct connection with the same tuple.
/// The flow is then marked, so that its next SYN gets another port.
#[inline(always)]
pub fn notice_clash(scratch: &Scratch) -> bool {
    let is_clash = scratch.role % 3 == REPLY
        && scratch.flow.state & REPLIED == 0
        && scratch.packet.key.source.protocol == TCP
        && scratch.packet.flags & (SYN | RST | ACK) == ACK;
    if is_clash && let Some(flow) = FLOWS.lookup_mut(&scratch.number) {
        flow.state |= CLASHED;
    }
    is_clash
}

#[inline(always)]
pub fn has_clashed(flow: &Flow) -> bool {
    flow.state & CLASHED != 0
}

#[inline(always)]
pub fn random_port() -> u16 {
    (PORTS.start + kernel::random() % (PORTS.end - PORTS.start)) as u16
}

#[inline(never)]
pub fn note_packet(scratch: &Scratch) {
    let Some(flow) = FLOWS.lookup_mut(&scratch.number) else { return };
    let (flags, is_reply) = (scratch.packet.flags, scratch.role % 3 == REPLY);
    let mut state = flow.state;
    if is_reply {
        state |= REPLIED;
    } else if state & REPLIED != 0 && flow.ends[CLIENT].protocol == UDP {
        state |= STREAM;
    } else if state & REPLIED != 0 && flags & ACK != 0 {
        state |= ESTABLISHED;
    }
    let (fin, reset) =
        if is_reply { (BACKEND_FIN, BACKEND_RESET) } else { (CLIENT_FIN, CLIENT_RESET) };
    if flags & FIN != 0 {
        state |= fin;
    }
    // A side that goes on after its reset did not send it.
    state = if flags & RST != 0 { state | reset } else { state & !reset };
    let is_closed = state & (CLIENT_RESET | BACKEND_RESET) != 0
        || state & (CLIENT_FIN | BACKEND_FIN) == CLIENT_FIN | BACKEND_FIN;
    state = if is_closed { state | CLOSED } else { state & !CLOSED };
    // Only on change, as the two directions may run on two CPUs.
    if state != flow.state {
        flow.state = state;
    }
    if flow.last_seen != scratch.now {
        flow.last_seen = scratch.now;
    }
}

/// Empties place `scratch.number` and keeps it claimed. `None` if another CPU is at it.
#[inline(never)]
pub fn clear(scratch: &mut Scratch) -> Option<&'static mut Flow> {
    let flow = FLOWS.lookup_mut(&scratch.number)?;
    if !kernel::try_claim(&mut flow.claims) {
        return None;
    }
    if flow.stages != 0 {
        let last = if flow.stages & 2 != 0 { 6 } else { 3 };
        for role in (0..6).take_while(|&role| role < last) {
            write_key(flow, role, &mut scratch.other_key);
            // A key that a newer flow has taken over is left.
            if FLOW_INDEX.lookup(&scratch.other_key) == Some(&(scratch.number * 8 + role)) {
                let _ = FLOW_INDEX.remove(&scratch.other_key);
            }
        }
        add_to_filter(flow, -1);
        flow.stages = 0;
    }
    Some(flow)
}

/// Sets `scratch.number` to a place that is free, else to the stalest that is not established.
#[inline(never)]
pub fn choose_place(scratch: &mut Scratch) -> bool {
    let mut oldest = u32::MAX;
    for _ in 0..PLACE_TRIES {
        let number = kernel::random() % kernel::max_flows();
        let Some(flow) = FLOWS.lookup(&number) else { return false };
        if is_over(flow, scratch.now) {
            scratch.number = number;
            return true;
        }
        if !is_established(flow) && flow.last_seen < core::hint::black_box(oldest) {
            (scratch.number, oldest) = (number, flow.last_seen);
        }
    }
    if oldest == u32::MAX {
        count(|counters| &mut counters.dropped_table_full);
        return false;
    }
    count(|counters| &mut counters.flows_evicted);
    true
}

/// Fills a cleared place from the scratch, choosing ports where they clash.
#[inline(always)]
pub fn insert(scratch: &mut Scratch, place: &mut Flow) -> bool {
    copy_ends(place, &scratch.flow);
    (place.last_seen, place.state, place.stages) = (scratch.now, 0, scratch.flow.stages);
    add_to_filter(place, 1);
    for (bit, stage) in [(1, 0), (2, SOURCE_STAGE)] {
        if place.stages & bit != 0 && !index_stage(scratch, place, stage) {
            place.state = CLOSED;
            count(|counters| &mut counters.dropped_no_port);
            return false;
        }
    }
    // The request's key last, as it makes the flow live.
    write_key(place, scratch.role, &mut scratch.other_key);
    copy_ends(&mut scratch.flow, place);
    count(|counters| &mut counters.flows_opened);
    FLOW_INDEX.insert(&scratch.other_key, scratch.number * 8 + scratch.role, BPF_ANY.into()).is_ok()
}

#[inline(never)]
fn index_stage(scratch: &mut Scratch, flow: &mut Flow, stage: u32) -> bool {
    let key = &mut scratch.other_key;
    let entry = scratch.number * 8 + stage;
    for attempt in 0..=PORT_TRIES {
        if attempt == PORT_TRIES {
            return false;
        }
        // The client keeps its port within the node if it can.
        if attempt > 0 || stage == SOURCE_STAGE {
            flow.ends[if stage == SOURCE_STAGE { SOURCE } else { INNER }].port = random_port();
        }
        write_key(flow, stage + REPLY, key);
        if index(key, entry + REPLY, |owner| {
            FLOWS.lookup(&(owner / 8)).is_some_and(|owner| is_over(owner, scratch.now))
        }) {
            break;
        }
    }
    write_key(flow, stage + GUARD, key);
    // Where a clashing flow has this tuple for its request, that serves as well.
    index(key, entry + GUARD, |owner| owner % 8 % 3 == GUARD);
    write_key(flow, stage + REQUEST, key);
    stage == scratch.role || FLOW_INDEX.insert(&*key, entry + REQUEST, BPF_ANY.into()).is_ok()
}

/// Adds a key that is free, or whose present entry may be replaced.
#[inline(always)]
fn index(key: &Tuple, entry: u32, may_replace: impl FnOnce(u32) -> bool) -> bool {
    FLOW_INDEX.insert(key, entry, BPF_NOEXIST.into()).is_ok()
        || FLOW_INDEX.lookup(key).is_some_and(|&owner| may_replace(owner))
            && FLOW_INDEX.insert(key, entry, BPF_ANY.into()).is_ok()
}
