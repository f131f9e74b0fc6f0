//! Counts failures, and sends the hooks' decisions to the agent while `nearside trace` runs.
//!
//! For the packet path, nftables counts and traces the decisions, because only it knows whether a
//! packet opens a connection.

use lb_common::{Address, Counter, PickMethod, TraceEvent};

use super::maps::{COUNTERS, TRACE_EVENTS, TRACING};
use crate::kernel::{self, Entries, Socket};

#[inline(always)]
pub fn count(counter: Counter) {
    kernel::update_per_cpu(&COUNTERS, |counters| *counters.of(counter) += 1);
}

#[inline(always)]
pub fn failure(counter: Counter, socket: &Socket, frontend: &Address) {
    count(counter);
    if is_tracing() {
        send_trace_event(counter as u32, socket, frontend, None);
    }
}

#[inline(always)]
pub fn choice(method: PickMethod, socket: &Socket, frontend: &Address, backend: &Address) {
    if is_tracing() {
        send_trace_event(method as u32, socket, frontend, Some(backend));
    }
}

#[inline(always)]
pub fn is_tracing() -> bool {
    TRACING.lookup(&0).is_some_and(|tracing| tracing.read(|tracing| &tracing.is_on) != 0)
}

#[inline(never)]
fn send_trace_event(outcome: u32, socket: &Socket, frontend: &Address, backend: Option<&Address>) {
    let fill = |event: &mut TraceEvent| {
        (event.frontend, event.outcome) = (*frontend, outcome);
        if let Some(backend) = backend {
            event.backend = *backend;
        }
        event.namespace = socket.namespace_cookie();
        event.process = socket.caller(&mut event.command);
    };
    if !kernel::send_record(&TRACE_EVENTS, fill)
        && let Some(tracing) = TRACING.lookup(&0)
    {
        tracing.at(|tracing| &tracing.lost).add_then_read(1);
    }
}
