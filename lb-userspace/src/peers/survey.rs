//! Asks the peers for their summaries when an operator wants to see the whole pool, and answers
//! such questions. Nothing is sent or kept while nobody asks.
//!
//! A summary is only bytes here. `admin::overview` writes and reads it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use super::{
    transfer::{self, Assembly},
    wire::{Content, MAX_PAYLOAD_BYTES, NodeId, Part, Rejection},
};

/// How long a survey waits for a peer that does not answer.
pub const SURVEY_TIMEOUT: Duration = Duration::from_secs(1);
const ASK_INTERVAL: Duration = Duration::from_millis(200);
/// How long this node's summary is reused, so that many questions cost the agent no more than one.
const SUMMARY_LIFETIME: Duration = Duration::from_millis(500);
const MAX_SUMMARY_PARTS: usize = 16;
pub const MAX_SUMMARY_BYTES: usize = MAX_SUMMARY_PARTS * MAX_PAYLOAD_BYTES;

/// One round of questions from this node.
pub struct Survey {
    deadline: Instant,
    next_ask: Instant,
    awaited: BTreeMap<NodeId, Assembly>,
    pub answers: BTreeMap<NodeId, Vec<u8>>,
}

impl Survey {
    pub fn new(peers: BTreeSet<NodeId>, now: Instant) -> Self {
        let awaited = peers.into_iter().map(|peer| (peer, Assembly::default())).collect();
        Self { deadline: now + SURVEY_TIMEOUT, next_ask: now, awaited, answers: BTreeMap::new() }
    }

    pub fn is_over(&self, now: Instant) -> bool {
        self.awaited.is_empty() || self.deadline <= now
    }

    pub fn next_timer(&self) -> Instant {
        self.next_ask.min(self.deadline)
    }

    /// Returns the questions that are due. They are repeated, since any datagram may be lost.
    pub fn questions(&mut self, now: Instant) -> Vec<(NodeId, Content)> {
        if now < self.next_ask {
            return Vec::new();
        }
        self.next_ask = now + ASK_INTERVAL;
        self.awaited.keys().map(|&peer| (peer, Content::Ask)).collect()
    }

    /// A part that nothing awaits is ignored without an error, because it answers a repeated
    /// question.
    pub fn take_part(&mut self, sender: NodeId, part: Part) -> Result<(), Rejection> {
        let Some(assembly) = self.awaited.get_mut(&sender) else { return Ok(()) };
        if let Some(summary) = assembly.add_with(part, MAX_SUMMARY_PARTS, Some)? {
            self.awaited.remove(&sender);
            self.answers.insert(sender, summary);
        }
        Ok(())
    }
}

/// This node's side of its peers' surveys.
#[derive(Default)]
pub struct Respondent {
    /// The peers that wait for an answer.
    pub askers: BTreeSet<NodeId>,
    summary: Summary,
    /// Counts the summaries, so that a peer never joins the parts of two.
    version: u64,
}

#[derive(Default)]
enum Summary {
    #[default]
    Absent,
    /// The agent has been asked to write one.
    Requested,
    Ready {
        parts: Vec<Part>,
        until: Instant,
    },
}

impl Respondent {
    pub fn set_summary(&mut self, bytes: &[u8], now: Instant) {
        self.version += 1;
        let parts = transfer::split_bytes(bytes, self.version, MAX_SUMMARY_PARTS);
        self.summary =
            Summary::Ready { parts: parts.unwrap_or_default(), until: now + SUMMARY_LIFETIME };
    }

    /// Returns the answers to send, and whether the agent must now be asked for a summary.
    pub fn advance(&mut self, now: Instant) -> (Vec<(NodeId, Content)>, bool) {
        match &self.summary {
            Summary::Ready { parts, until } if now < *until => {
                let answer = |peer| parts.iter().map(move |p| (peer, Content::Summary(p.clone())));
                (std::mem::take(&mut self.askers).into_iter().flat_map(answer).collect(), false)
            }
            Summary::Requested => (Vec::new(), false),
            Summary::Ready { .. } | Summary::Absent => {
                let is_wanted = !self.askers.is_empty();
                self.summary = if is_wanted { Summary::Requested } else { Summary::Absent };
                (Vec::new(), is_wanted)
            }
        }
    }
}
