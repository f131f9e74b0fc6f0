//! Counts what goes wrong, and reports the hooks' decisions while someone traces.
//!
//! nftables does both for the packet path, since only it knows whether a packet opens a connection.

use lb_common::{Address, Counter, PickMethod, TraceEvent};

use crate::{
    kernel::{self, Entries, Socket},
    maps::{COUNTERS, DECISIONS, TRACING},
};

#[inline(always)]
pub fn count(event: Counter) {
    kernel::change_own(&COUNTERS, |counters| *counters.of(event) += 1);
}

#[inline(always)]
pub fn failure(event: Counter, socket: &Socket, frontend: &Address) {
    count(event);
    if is_tracing() {
        send(event as u32, socket, frontend, None);
    }
}

#[inline(always)]
pub fn choice(way: PickMethod, socket: &Socket, frontend: &Address, backend: &Address) {
    if is_tracing() {
        send(way as u32, socket, frontend, Some(backend));
    }
}

#[inline(always)]
pub fn is_tracing() -> bool {
    TRACING.lookup(&0).is_some_and(|tracing| tracing.read(|tracing| &tracing.is_on) != 0)
}

#[inline(never)]
fn send(outcome: u32, socket: &Socket, frontend: &Address, backend: Option<&Address>) {
    let fill = |decision: &mut TraceEvent| {
        (decision.frontend, decision.outcome) = (*frontend, outcome);
        if let Some(backend) = backend {
            decision.backend = *backend;
        }
        decision.process = socket.caller(&mut decision.command);
    };
    if !kernel::send_record(&DECISIONS, fill)
        && let Some(tracing) = TRACING.lookup(&0)
    {
        tracing.at(|tracing| &tracing.lost).add_then_read(1);
    }
}
