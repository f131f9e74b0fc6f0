//! One other node of the pool, and what is known of its life.
//!
//! Membership only raises the doubt. A peer is lost when it then fails to answer this node itself,
//! so a rumour from a node that was cut off harms no one.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{session::Session, transfer::Assembly, wire::Record};
use crate::cluster::Name;

const PING_INTERVAL: Duration = Duration::from_millis(175);
const KNOCK_INTERVAL: Duration = Duration::from_millis(500);
/// Agentless peers take turns, but none waits as long as a reboot takes.
const LONGEST_KNOCK_INTERVAL: Duration = Duration::from_secs(5);
/// Counted, not timed, so that a stall of this agent is no one's death.
const PINGS_UNTIL_LOST: u8 = 4;
const KNOCKS_UNTIL_DEAD: u8 = 4;
/// A new peer is called this many times in quick succession, and then in its turn.
const EAGER_CALLS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PeerState {
    /// Not since this agent started.
    Unheard,
    Alive,
    /// Its agent is gone and its kernel has answered ever since, so its pods are where they were.
    Agentless,
    Dead,
}

impl PeerState {
    pub const ALL: [Self; 4] = [Self::Unheard, Self::Alive, Self::Agentless, Self::Dead];

    pub fn name(self) -> &'static str {
        match self {
            Self::Unheard => "unheard",
            Self::Alive => "alive",
            Self::Agentless => "agentless",
            Self::Dead => "dead",
        }
    }
}

#[derive(Default)]
pub struct Checks {
    pub ping: bool,
    /// A TCP connect, which the kernel refuses even when no agent runs.
    pub tcp_probe: bool,
}

pub struct Peer {
    pub name: Name,
    /// Its Node's.
    pub listed: Vec<IpAddr>,
    /// Where it last spoke from, which DHCP may have changed while the cloud was away.
    heard_from: Option<IpAddr>,
    pub session: Session,
    pub state: PeerState,
    pub is_member: bool,
    pub record: Arc<Record>,
    pub assembly: Assembly,
    /// The version of our record that it has.
    pub receipt: Option<u64>,
    pub record_sent_at: Option<Instant>,
    /// It has spoken since that.
    pub is_listening: bool,
    pub called_at: Option<Instant>,
    calls: usize,
    checked_at: Option<Instant>,
    missed: u8,
    has_kernel_answered: bool,
}

impl Peer {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            listed: Vec::new(),
            heard_from: None,
            session: Session::new(),
            state: PeerState::Unheard,
            is_member: false,
            record: Arc::default(),
            assembly: Assembly::default(),
            receipt: None,
            record_sent_at: None,
            is_listening: false,
            called_at: None,
            calls: 0,
            checked_at: None,
            missed: 0,
            has_kernel_answered: false,
        }
    }

    pub fn is_alive(&self) -> bool {
        self.state == PeerState::Alive
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.heard_from.or(self.listed.first().copied())
    }

    /// Where to look for it next, while it is not alive.
    pub fn call(&mut self, now: Instant) -> Option<IpAddr> {
        let others = self.listed.iter().filter(|&&ip| Some(ip) != self.heard_from);
        let addresses: Vec<_> = self.heard_from.iter().chain(others).copied().collect();
        (self.called_at, self.calls) = (Some(now), self.calls + 1);
        addresses.get((self.calls - 1).checked_rem(addresses.len())?).copied()
    }

    pub fn is_new(&self) -> bool {
        self.state == PeerState::Unheard && self.calls < EAGER_CALLS * self.listed.len()
    }

    pub fn has_waited(&self, gap: Duration, now: Instant) -> bool {
        self.called_at.is_none_or(|at| at + gap <= now)
    }

    pub fn is_in_doubt(&self) -> bool {
        self.is_alive() && !self.is_member
    }

    pub fn hear(&mut self, from: IpAddr) {
        (self.heard_from, self.missed, self.has_kernel_answered) = (Some(from), 0, false);
        self.is_listening = true;
    }

    pub fn kernel_answered(&mut self) {
        self.has_kernel_answered = true;
        if self.state == PeerState::Agentless {
            self.missed = 0;
        }
    }

    /// For one that is in doubt, or is among so many that are agentless.
    pub fn check(&mut self, agentless: u32, now: Instant) -> Checks {
        let gap = match (self.is_alive(), self.missed) {
            (true, _) => PING_INTERVAL,
            (false, 0) => LONGEST_KNOCK_INTERVAL.min(KNOCK_INTERVAL * agentless),
            (false, _) => KNOCK_INTERVAL,
        };
        if self.checked_at.is_some_and(|at| now < at + gap) {
            return Checks::default();
        }
        (self.checked_at, self.missed) = (Some(now), self.missed + 1);
        if self.is_alive() && self.missed > PINGS_UNTIL_LOST {
            self.session.void_tokens();
            self.state =
                if self.has_kernel_answered { PeerState::Agentless } else { PeerState::Dead };
            self.missed = 0;
        } else if self.missed > KNOCKS_UNTIL_DEAD {
            self.state = PeerState::Dead;
        }
        Checks {
            ping: self.is_alive(),
            tcp_probe: self.state == PeerState::Agentless || self.missed > 1,
        }
    }
}
