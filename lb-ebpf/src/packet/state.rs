//! How far a flow has come.

use lb_common::{
    Flow, Sign,
    state::{
        BACKEND_FIN, BACKEND_RESET, CLASHED, CLIENT_FIN, CLIENT_RESET, CLOSED, ESTABLISHED,
        PROVISIONAL, REPLIED, SUSTAINED,
    },
};

use super::{
    Scratch,
    flow::{BACKEND, CLIENT, REPLY},
    parse::{ACK, FIN, RST, SYN, TCP, UDP},
};
use crate::{kernel::Entries, maps::FLOWS, witness};

/// Whether another flow may take its place and its ports.
#[inline(never)]
pub fn is_over(flow: &Flow, now: u32) -> bool {
    flow.roles == 0 || flow.state & (CLOSED | CLASHED) != 0 || flow.is_expired(now)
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

#[inline(never)]
pub fn note_packet(scratch: &mut Scratch) {
    let Some(flow) = FLOWS.lookup_mut(&scratch.number) else { return };
    let (flags, is_reply) = (scratch.packet.flags, scratch.role % 3 == REPLY);
    let old = flow.state;
    let mut state = old & !PROVISIONAL;
    if is_reply {
        state |= REPLIED;
    } else if state & REPLIED != 0 && flow.ends[CLIENT].protocol == UDP {
        state |= SUSTAINED;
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
    if flow.last_seen != scratch.now {
        flow.last_seen = scratch.now;
    }
    if state != old {
        flow.state = state;
        (scratch.flow.state, scratch.flow.last_seen, scratch.is_news) = (state, scratch.now, true);
    }
    if state & !old & REPLIED != 0 {
        let backend = &scratch.flow.ends[BACKEND];
        match flags & RST {
            0 => witness::answered_by(backend),
            _ => witness::failed(backend, Sign::REFUSED),
        }
    }
}
