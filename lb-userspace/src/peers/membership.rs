//! Membership by the SWIM protocol, as the `foca` crate implements it. SWIM notices a lost peer at
//! a cost for each node that does not grow with the size of the pool.

use std::{
    collections::BTreeSet,
    num::{NonZeroU8, NonZeroUsize},
    time::{Duration, Instant},
};

use foca::{
    AccumulatingRuntime, Codec, Config, Foca, Header, Message, NoCustomBroadcast, PeriodicParams,
    PostcardCodec, Timer,
};
use rand::{SeedableRng, rngs::SmallRng};
use serde::{Deserialize, Serialize};

use super::wire::{MAX_PAYLOAD_BYTES, NodeId};

const FAN_OUT: NonZeroUsize = NonZeroUsize::new(3).unwrap();

/// With these timers, a silent node in a pool of three is declared down within three probe periods
/// plus the suspicion timeout.
const CONFIG: Config = Config {
    probe_period: Duration::from_millis(250),
    probe_rtt: Duration::from_millis(100),
    suspect_to_down_after: Duration::from_millis(600),
    num_indirect_probes: FAN_OUT,
    // A node that misses every copy of an update notices the change many seconds late. Each further
    // transmission makes that about e (2.7) times less likely.
    max_transmissions: NonZeroU8::new(16).unwrap(),
    remove_down_after: Some(Duration::from_secs(60)),
    max_packet_size: NonZeroUsize::new(MAX_PAYLOAD_BYTES).unwrap(),
    notify_down_members: true,
    periodic_announce: None,
    periodic_announce_to_down_members: None,
    periodic_gossip: Some(PeriodicParams {
        frequency: Duration::from_millis(250),
        num_members: FAN_OUT,
    }),
};

/// A member's identity in SWIM. An agent starts at generation 0, and moves to the next generation
/// each time the others tell it that they consider it down.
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

    /// Handles a SWIM message. Returns false if foca rejects the message.
    pub fn receive(&mut self, message: &[u8]) -> bool {
        let is_valid = self.foca.handle_data(message, &mut self.output).is_ok();
        // foca sets a timer to look for the answer to each probe. Running that timer as soon as the
        // answer is here saves an idle agent a wake-up.
        if let Ok(Header::<Identity> { src, message: Message::Ack(_), .. }) =
            PostcardCodec.decode_header(message)
        {
            let awaits_it = |(_, timer): &mut (_, Timer<Identity>)| match timer {
                Timer::SendIndirectProbe { probed_id, .. } => *probed_id == src,
                _ => false,
            };
            for (_, timer) in self.timers.extract_if(.., awaits_it) {
                _ = self.foca.handle_timer(timer, &mut self.output);
            }
        }
        is_valid
    }

    pub fn next_timer(&self) -> Option<Instant> {
        self.timers.iter().map(|&(due, _)| due).min()
    }

    /// Runs the timers that are due. Returns the messages to send, and whether the set of members
    /// may have changed.
    pub fn advance(&mut self, now: Instant) -> (Vec<(NodeId, Vec<u8>)>, bool) {
        let mut due: Vec<_> = self.timers.extract_if(.., |(due, _)| *due <= now).collect();
        due.sort();
        // foca fails only on a timer that fires late, and it recovers from that by itself.
        due.into_iter().for_each(|(_, timer)| _ = self.foca.handle_timer(timer, &mut self.output));
        while let Some((delay, timer)) = self.output.to_schedule() {
            self.timers.push((now + delay, timer));
        }
        let has_changed = std::iter::from_fn(|| self.output.to_notify()).count() > 0;
        let messages = std::iter::from_fn(|| self.output.to_send());
        (messages.map(|(to, message)| (to.node, message.into())).collect(), has_changed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answered_probe_leaves_no_timer_before_the_next_probe() {
        let ids = ["a", "b"].map(|name| NodeId::of(&name.into()));
        let (mut nodes, mut now) = (ids.map(|id| Membership::new(id, 1)), Instant::now());
        nodes[0].join(ids[1]);
        for _ in 0..20 {
            for sender in [0, 1, 0, 1, 0, 1] {
                for (_, message) in nodes[sender].advance(now).0 {
                    assert!(nodes[1 - sender].receive(&message));
                }
            }
            now += CONFIG.probe_period;
            assert_eq!(nodes.each_ref().map(Membership::next_timer), [Some(now); 2]);
            assert_eq!(nodes[0].members(), [ids[1]].into());
        }
    }
}
