//! Finds out who answers for each outside address on the link, where the records cannot tell.
//!
//! While no alive node holds an address, this node probes it with ARP or neighbour discovery, and
//! may take it only once the probes go unanswered (as in RFC 5227). An answer comes either from a
//! peer whose kernel has a lease while its agent is away, or from a device outside the pool.
//!
//! A device that appears after the pool has taken the address is only reported. Giving way would
//! let any misconfigured laptop take the site's Services down.

use std::time::{Duration, Instant};

use super::{PeerState, l2_announce::Mac, wire::NodeId};

const PROBE_INTERVAL: Duration = Duration::from_millis(175);
const MAX_UNANSWERED_PROBES: u8 = 4;
/// The interval between probes while another machine is expected to keep answering them.
const RECHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The interval at which a holder looks for a rival that has not announced itself.
const HOLDER_INTERVAL: Duration = Duration::from_secs(10);
/// A rival is reported only if it still answers after this time. A peer whose MAC address is not
/// known yet has been recognised by then, or has given way.
const CONFIRMATION_DELAY: Duration = Duration::from_millis(1500);
/// How long a peer without an agent keeps its addresses. That covers a restart. The peer's maps are
/// not updated meanwhile, so after this time a node with an agent takes over.
const LEASE_GRACE: Duration = Duration::from_secs(30);

/// A machine that has answered for an address, or has used it as its own.
#[derive(Clone, Copy, Debug)]
pub struct Claimant {
    pub mac: Mac,
    /// `None` if the MAC address is not known to be a peer's.
    pub peer: Option<NodeId>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Tenure {
    /// The pool is not known to have had the address, and the probes have not shown it to be free.
    #[default]
    Unknown,
    Free,
    Own,
    /// An alive peer holds the address.
    WithPeer(NodeId),
    /// A peer answers for the address without a current record that says so. After `until`, it is
    /// asked to stop, which it does unless an agent runs there.
    Leased {
        node: NodeId,
        mac: Option<Mac>,
        until: Instant,
    },
}

/// A machine that answers for an address which is unknown or is this node's own.
#[derive(Clone, Copy)]
struct Rival {
    claimant: Claimant,
    since: Instant,
    is_confirmed: bool,
}

/// A frame that must be sent for an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Frame {
    /// Asks one machine, or all of them, who has the address.
    Probe(Option<Mac>),
    /// Announces the address to one peer only, which ends its lease and changes no client's cache.
    Eviction(Mac),
    /// Announces the address again, since clients may have cached a rival's MAC address.
    Announcement,
}

/// What the election and the view need to know about an address.
#[derive(Clone, Copy, PartialEq)]
pub struct Finding {
    pub may_be_taken: bool,
    pub leaseholder: Option<NodeId>,
    /// The device outside the pool that answers for the address.
    pub conflict: Option<Mac>,
}

/// What this node knows about one address that it could hold.
#[derive(Default)]
pub struct Occupancy {
    tenure: Tenure,
    rival: Option<Rival>,
    probed_at: Option<Instant>,
    unanswered: u8,
}

impl Occupancy {
    pub fn finding(&self) -> Finding {
        let rival = self.rival.filter(|rival| rival.is_confirmed && rival.claimant.peer.is_none());
        let (may_be_taken, leaseholder) = match self.tenure {
            Tenure::Unknown => (false, None),
            Tenure::Leased { node, .. } => (false, Some(node)),
            Tenure::Free | Tenure::Own | Tenure::WithPeer(_) => (true, None),
        };
        Finding { may_be_taken, leaseholder, conflict: rival.map(|rival| rival.claimant.mac) }
    }

    /// Updates the tenure. `holder` is the alive node whose record says that it holds the address.
    pub fn follow(
        &mut self,
        holder: Option<NodeId>,
        own: NodeId,
        state_of: impl Fn(NodeId) -> PeerState,
        now: Instant,
    ) {
        let tenure = match (holder, self.tenure) {
            (Some(node), _) if node == own => Tenure::Own,
            (Some(node), _) => Tenure::WithPeer(node),
            (None, Tenure::WithPeer(node)) if state_of(node) == PeerState::Agentless => {
                Tenure::Leased { node, mac: None, until: now + LEASE_GRACE }
            }
            (None, Tenure::WithPeer(_) | Tenure::Own) => Tenure::Free,
            (None, unchanged) => unchanged,
        };
        if tenure != self.tenure {
            let probed_at = (tenure == Tenure::Own).then_some(now);
            *self = Self { tenure, probed_at, ..Self::default() };
        }
    }

    pub fn note_claim(
        &mut self,
        claimant: Claimant,
        state_of: impl Fn(NodeId) -> PeerState,
        now: Instant,
    ) -> Option<Frame> {
        let is_alive = claimant.peer.is_some_and(|node| state_of(node) == PeerState::Alive);
        match (&mut self.tenure, claimant.peer) {
            (Tenure::Free | Tenure::WithPeer(_), _) => {}
            // The election settles this.
            (Tenure::Own, Some(_)) if is_alive => {}
            // An alive peer's record would have arrived by now if it held the address, so the
            // answer comes from the cache of a switch or an access point.
            (Tenure::Leased { until, .. }, Some(_)) if is_alive && *until <= now => {}
            (Tenure::Leased { mac, .. }, Some(_)) => {
                (*mac, self.unanswered) = (Some(claimant.mac), 0)
            }
            // The peer may answer from a device other than the one that the agents' datagrams use.
            (Tenure::Leased { node, until, .. }, None) => {
                if state_of(*node) == PeerState::Agentless && now < *until {
                    self.unanswered = 0;
                }
            }
            (Tenure::Unknown, Some(node)) => {
                let (mac, until) = (Some(claimant.mac), now + LEASE_GRACE);
                (self.tenure, self.rival) = (Tenure::Leased { node, mac, until }, None);
                self.unanswered = 0;
            }
            (Tenure::Unknown | Tenure::Own, _) => return self.note_rival(claimant, now),
        }
        None
    }

    fn note_rival(&mut self, claimant: Claimant, now: Instant) -> Option<Frame> {
        let earlier = self.rival.map(|rival| rival.since);
        let since = earlier.unwrap_or(now);
        let is_confirmed = since + CONFIRMATION_DELAY <= now;
        (self.rival, self.unanswered) = (Some(Rival { claimant, since, is_confirmed }), 0);
        // The address is defended only once, or two defenders would go on for ever.
        (earlier.is_none() && self.tenure == Tenure::Own).then_some(Frame::Announcement)
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let interval = match self.tenure {
            Tenure::Free | Tenure::WithPeer(_) => return None,
            Tenure::Own if self.rival.is_none() => HOLDER_INTERVAL,
            Tenure::Leased { until, .. } if now < until => PROBE_INTERVAL,
            _ if self.unanswered > 0 => PROBE_INTERVAL,
            _ => RECHECK_INTERVAL,
        };
        Some(self.probed_at.map_or(now, |at| at + interval))
    }

    /// Returns the frames that are due. Probes are counted rather than timed, so that a stall of
    /// this agent does not make an address look free.
    pub fn advance(&mut self, now: Instant) -> Vec<Frame> {
        if self.next_timer(now).is_none_or(|due| now < due) {
            return Vec::new();
        }
        self.probed_at = Some(now);
        let is_own = self.tenure == Tenure::Own;
        if self.unanswered >= MAX_UNANSWERED_PROBES {
            (self.rival, self.unanswered) = (None, 0);
            self.tenure = if is_own { Tenure::Own } else { Tenure::Free };
            return Vec::from_iter(is_own.then_some(Frame::Announcement));
        }
        self.unanswered += u8::from(!is_own || self.rival.is_some());
        match self.tenure {
            Tenure::Leased { mac: Some(mac), until, .. } if until <= now => {
                vec![Frame::Eviction(mac), Frame::Probe(Some(mac))]
            }
            Tenure::Leased { mac, .. } => vec![Frame::Probe(mac)],
            _ => vec![Frame::Probe(None)],
        }
    }
}
