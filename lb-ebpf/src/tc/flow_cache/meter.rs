//! Finds the flows that are busy enough to be worth caching, and names them to the agent.

use lb_common::{Meter, Tuple};

use crate::{
    kernel::{self, Entries},
    shared::maps::{BUSY_FLOWS, METER_SLOTS, METERS},
    tc::parse::{FIN, Packet, RST, SYN, TCP, UDP},
};

/// In one period, both directions together.
const BUSY_PACKETS: u16 = 32;
const PERIOD_MS: u32 = 1024;

/// The packet has the request's tuple. A race between CPUs only miscounts.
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
    // Flows that share a slot in one period have different ones in the next.
    let flow = packet.tuple.flow_hash(kernel::seed() ^ period);
    let Some(slot) = METERS.lookup(&(flow % METER_SLOTS as u32)) else { return };
    let meter = slot.get();
    // A flow with one packet so far gives way, or a flood of those would hide the busy ones.
    if meter.period != period as u16 || meter.flow != flow && meter.packets == 1 {
        slot.set(&Meter { flow, period: period as u16, packets: 1 });
    } else if meter.flow == flow && meter.packets < BUSY_PACKETS {
        slot.write(|meter| &meter.packets, meter.packets + 1);
        if meter.packets + 1 == BUSY_PACKETS {
            report(&packet.tuple);
        }
    }
}

/// The agent finds the flow by the tuple of either direction, as it arrives.
#[inline(always)]
pub fn report(tuple: &Tuple) {
    // The ring is full only while no agent reads it, and a busy flow is reported again.
    let _ = BUSY_FLOWS.output::<Tuple>(tuple, 0);
}
