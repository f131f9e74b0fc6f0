//! Finds the flows that are busy enough to be worth caching, and reports them to the agent.

use lb_common::{Meter, Tuple};

use crate::{
    kernel::{self, Entries},
    shared::maps::{BUSY_FLOWS, METER_SLOTS, METERS},
    tc::parse::{FIN, Packet, RST, SYN, TCP, UDP},
};

/// A flow is busy once it has this many packets in one period, counting both directions.
const BUSY_PACKETS: u16 = 32;
const PERIOD_MS: u32 = 1024;

/// Counts a packet toward its flow. The packet's tuple must be in the request's direction. A race
/// between CPUs can only make the count inexact.
#[inline(always)]
pub fn count(packet: &Packet) {
    let is_cacheable =
        matches!(packet.protocol(), TCP | UDP) && packet.flags & (SYN | FIN | RST) == 0;
    if kernel::caches_flows() && is_cacheable {
        count_cacheable(packet);
    }
}

#[inline(never)]
fn count_cacheable(packet: &Packet) {
    let period = kernel::milliseconds() / PERIOD_MS;
    // The period is part of the seed, so two flows that share a slot now will have different slots
    // in the next period.
    let flow = packet.tuple.flow_hash(kernel::seed() ^ period);
    let Some(slot) = METERS.lookup(&(flow % METER_SLOTS as u32)) else { return };
    let meter = slot.get();
    // A flow with only one packet so far gives up its slot. Otherwise a flood of one-packet flows
    // would hide the busy ones.
    if meter.period != period as u16 || meter.flow != flow && meter.packets == 1 {
        slot.set(&Meter { flow, period: period as u16, packets: 1 });
    } else if meter.flow == flow && meter.packets < BUSY_PACKETS {
        slot.write(|meter| &meter.packets, meter.packets + 1);
        if meter.packets + 1 == BUSY_PACKETS {
            report(&packet.tuple);
        }
    }
}

/// Asks the agent to look at a flow. The tuple can be that of either direction, before NAT.
#[inline(always)]
pub fn report(tuple: &Tuple) {
    // The ring fills up only while no agent reads it, and a flow that stays busy is reported again.
    let _ = BUSY_FLOWS.output::<Tuple>(tuple, 0);
}
