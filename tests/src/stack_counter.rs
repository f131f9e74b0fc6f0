//! Detects whether a flow is cached, by counting the packets that the node's stack forwards.

use std::time::{Duration, Instant};

use crate::{Host, eventually, output};

/// The number of exchanges between two readings. One round is enough for a flow to count as busy.
const ROUND: u64 = 64;
/// This is several times as long as the agent takes to cache a busy flow.
const BUSY_TIME: Duration = Duration::from_millis(1500);

/// Counts every packet that reaches a node's forward hook, whatever its other rules then do.
pub struct StackCounter<'a> {
    node: &'a Host,
}

impl<'a> StackCounter<'a> {
    /// Several counters on one node share one count.
    pub fn on(node: &'a Host) -> Self {
        output(node.command("nft").arg(
            "add table inet stack_counter
            add counter inet stack_counter forwarded
            add chain inet stack_counter forward { type filter hook forward priority -500; }
            flush chain inet stack_counter forward
            add rule inet stack_counter forward counter name forwarded",
        ));
        Self { node }
    }

    pub fn packets(&self) -> u64 {
        self.node.nft_counter("inet stack_counter forwarded")
    }

    /// Returns how many packets the stack forwards while `work` runs.
    pub fn packets_during(&self, work: impl FnOnce()) -> u64 {
        let before = self.packets();
        work();
        self.packets() - before
    }

    /// Repeats `exchange` until the cache carries every direction of it.
    ///
    /// The exchange must send at least one packet through the node, on the same flow each time,
    /// and the node must forward little else meanwhile.
    #[track_caller]
    pub fn warm(&self, mut exchange: impl FnMut()) {
        eventually("the flow cache take over from the stack", || {
            let start = Instant::now();
            let packets = self.packets_during(|| (0..ROUND).for_each(|_| exchange()));
            // A cached direction takes the stack once a second, which adds up in a slow VM. One
            // that is not cached takes it at least `ROUND` times, and so is always noticed.
            let limit = ROUND.min(ROUND / 4 * (1 + start.elapsed().as_secs()));
            match packets {
                packets if packets < limit => Ok(()),
                packets => Err(format!("{packets} packets in the stack for {ROUND} exchanges")),
            }
        });
    }

    /// Repeats `exchange` for long enough that the cache would take the flow if it were allowed to.
    /// Returns whether the stack still saw a packet for each exchange of the last round.
    pub fn keeps_up_with(&self, mut exchange: impl FnMut()) -> bool {
        let start = Instant::now();
        while start.elapsed() < BUSY_TIME {
            exchange();
            // This is still a hundred times the rate of a busy flow, and leaves the CPU to others.
            std::thread::sleep(Duration::from_micros(200));
        }
        self.packets_during(|| (0..ROUND).for_each(|_| exchange())) >= ROUND
    }
}
