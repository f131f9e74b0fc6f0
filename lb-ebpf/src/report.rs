//! Counts what goes wrong, and reports each decision while someone traces.

use lb_common::{Address, Decision, Event};

use crate::{
    kernel::{self, Entries},
    maps::{COUNTERS, DECISIONS, TRACING},
};

/// Who has sent the packet or made the system call.
pub trait Origin {
    fn introduce(&self, decision: &mut Decision);
}

impl Origin for Address {
    #[inline(always)]
    fn introduce(&self, decision: &mut Decision) {
        decision.client = *self;
    }
}

#[inline(always)]
pub fn count(event: Event) {
    if let Some(counters) = COUNTERS.lookup_mut(&0) {
        *counters.of(event) += 1;
    }
}

#[inline(always)]
pub fn failure(event: Event, origin: &impl Origin, frontend: &Address) {
    count(event);
    trace(event as u32, origin, frontend, frontend);
}

#[inline(always)]
pub fn is_tracing() -> bool {
    TRACING.lookup(&0).is_some_and(|tracing| tracing.is_on != 0)
}

#[inline(always)]
pub fn trace(outcome: u32, origin: &impl Origin, frontend: &Address, backend: &Address) {
    if is_tracing() {
        send(outcome, origin, frontend, backend);
    }
}

#[inline(never)]
fn send(outcome: u32, origin: &impl Origin, frontend: &Address, backend: &Address) {
    let fill = |decision: &mut Decision| {
        (decision.frontend, decision.outcome) = (*frontend, outcome);
        if outcome >= Decision::AT_RANDOM {
            decision.backend = *backend;
        }
        origin.introduce(decision);
    };
    if !kernel::send_record(&DECISIONS, fill)
        && let Some(tracing) = TRACING.lookup_mut(&0)
    {
        kernel::add_then_read(&mut tracing.lost, 1);
    }
}
