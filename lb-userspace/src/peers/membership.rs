//! SWIM, by foca: it notices a lost peer at a cost that does not grow with the pool.

use std::{
    collections::BTreeSet,
    num::{NonZeroU8, NonZeroUsize},
    time::{Duration, Instant},
};

use foca::{
    AccumulatingRuntime, Config, Foca, NoCustomBroadcast, PeriodicParams, PostcardCodec, Timer,
};
use rand::{SeedableRng, rngs::SmallRng};
use serde::{Deserialize, Serialize};

use super::wire::{LARGEST_PAYLOAD, NodeId};

const FAN_OUT: NonZeroUsize = NonZeroUsize::new(3).unwrap();

/// In a pool of three, a silent node is down within three probes and the suspicion.
const CONFIG: Config = Config {
    probe_period: Duration::from_millis(250),
    probe_rtt: Duration::from_millis(100),
    suspect_to_down_after: Duration::from_millis(600),
    num_indirect_probes: FAN_OUT,
    // A node that misses a rumour is many seconds late. Each repeat makes that e times rarer.
    max_transmissions: NonZeroU8::new(16).unwrap(),
    remove_down_after: Some(Duration::from_secs(60)),
    max_packet_size: NonZeroUsize::new(LARGEST_PAYLOAD).unwrap(),
    notify_down_members: true,
    periodic_announce: None,
    periodic_announce_to_down_members: None,
    periodic_gossip: Some(PeriodicParams {
        frequency: Duration::from_millis(250),
        num_members: FAN_OUT,
    }),
};

/// A new agent starts at generation 0, and counts up for as long as it is told that it is down.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
struct Identity {
    node: NodeId,
    generation: u32,
}

impl foca::Identity for Identity {
    type Addr = NodeId;

    fn renew(&self) -> Option<Self> {
        Some(Self { generation: self.generation.checked_add(1)?, ..*self })
    }

    fn addr(&self) -> NodeId {
        self.node
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.generation > other.generation
    }
}

pub struct Membership {
    foca: Foca<Identity, PostcardCodec, SmallRng, NoCustomBroadcast>,
    output: AccumulatingRuntime<Identity>,
    timers: Vec<(Instant, Timer<Identity>)>,
}

impl Membership {
    pub fn new(node: NodeId, seed: u64) -> Self {
        let (identity, random) = (Identity { node, generation: 0 }, SmallRng::seed_from_u64(seed));
        let foca = Foca::new(identity, CONFIG, random, PostcardCodec);
        Self { foca, output: AccumulatingRuntime::new(), timers: Vec::new() }
    }

    pub fn members(&self) -> BTreeSet<NodeId> {
        self.foca.iter_members().map(|member| member.id().node).collect()
    }

    pub fn join(&mut self, node: NodeId) {
        let _ = self.foca.announce(Identity { node, generation: 0 }, &mut self.output);
    }

    /// False if it cannot be read.
    pub fn receive(&mut self, message: &[u8]) -> bool {
        self.foca.handle_data(message, &mut self.output).is_ok()
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.iter().map(|&(due, _)| due).min()
    }

    /// Returns the messages to send, and whether the members have changed.
    pub fn advance(&mut self, now: Instant) -> (Vec<(NodeId, Vec<u8>)>, bool) {
        let mut due: Vec<_> = self.timers.extract_if(.., |(due, _)| *due <= now).collect();
        due.sort();
        // It fails only for a timer that came late, and recovers by itself.
        due.into_iter().for_each(|(_, timer)| _ = self.foca.handle_timer(timer, &mut self.output));
        while let Some((delay, timer)) = self.output.to_schedule() {
            self.timers.push((now + delay, timer));
        }
        let has_changed = std::iter::from_fn(|| self.output.to_notify()).count() > 0;
        let messages = std::iter::from_fn(|| self.output.to_send());
        (messages.map(|(to, message)| (to.node, message.into())).collect(), has_changed)
    }
}
