//! The state of one other node of the pool, and the checks that decide whether it is alive.
//!
//! SWIM only makes a peer a suspect. The peer counts as lost once it also fails to answer this
//! node's own pings, so outdated gossip from a node that was cut off does no harm.
//!
//! SWIM counts a peer as alive if it can be reached through a third node, but records travel only
//! directly. So each peer must also answer a direct ping now and then. Otherwise a firewall between
//! two nodes would leave each with an old record, which would override the API server for ever.
//!
//! SWIM takes two seconds, which is too long for the connections to a floating IP. So in a small
//! pool that has one, each peer is also *watched*: a short silence is enough to start the pings.
//! Only a node whose kernel is silent too is lost that way, so a slow agent raises no alarm.

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use serde::{Deserialize, Serialize};

use super::{session::Session, transfer::Assembly, wire::Record};
use crate::cluster::Name;

const PING_INTERVAL: Duration = Duration::from_millis(175);
const TCP_PROBE_INTERVAL: Duration = Duration::from_millis(500);
/// The interval between TCP probes grows with the number of agentless peers, up to this limit. The
/// limit is shorter than a reboot, so that no peer can reboot unnoticed.
const MAX_TCP_PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// Missed pings are counted rather than timed, so that a stall of this agent does not make a peer
/// look dead.
const MAX_MISSED_PINGS: u8 = 4;
/// The limit for a peer that SWIM does not suspect, or whose packets still arrive. Every peer is
/// tested like this again and again, so the limit must be too high for packet loss alone to reach
/// it.
const MAX_UNANSWERED_PINGS: u8 = 16;
/// The interval between one peer's confirmations is this times the number of peers, so that the
/// traffic does not grow with the pool.
const CONFIRMATION_INTERVAL: Duration = Duration::from_millis(2500);
const MAX_MISSED_TCP_PROBES: u8 = 4;
/// A watched peer is pinged after this much silence, which SWIM's own messages mostly prevent. With
/// the next two values, a node is dead 1.1 s after its last packet. That is in time for a TCP
/// client's third retransmission, at 1.4 s.
const MAX_SILENCE: Duration = Duration::from_millis(500);
const WATCH_PING_INTERVAL: Duration = Duration::from_millis(100);
const MAX_WATCH_PINGS: u8 = 6;
/// The interval after an unanswered TCP probe of a watched peer that is agentless.
const WATCH_TCP_PROBE_INTERVAL: Duration = Duration::from_millis(150);
/// Each address of a new peer is tried this many times in quick succession. After that, the peer
/// takes turns with the other absent peers.
const INITIAL_CONTACT_ATTEMPTS: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum PeerState {
    /// No record has arrived from the peer since this agent started.
    Unheard,
    /// The peer has sent its record, and has not failed this node's pings since.
    Alive,
    /// The peer's agent is gone, but its kernel has kept answering TCP probes. The node has not
    /// rebooted, so its pods still have the same addresses.
    Agentless,
    /// The peer has stopped answering. It may come back with its pods at other addresses.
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

/// Whether datagrams are known to travel directly to the peer and back.
#[derive(Clone, Copy)]
enum Confirmation {
    /// A round trip has just succeeded, and the next test is not scheduled yet.
    Fresh,
    ValidUntil(Instant),
    /// A `Pong` is needed.
    Due,
}

/// The checks that are due for a peer.
#[derive(Default)]
pub struct Checks {
    pub ping: bool,
    /// Whether to try a TCP connection, which the peer's kernel refuses even when no agent runs.
    pub tcp_probe: bool,
    /// Whether to ask for the peer's MAC address, in case either node has lost the other's.
    pub solicit: bool,
}

pub struct Peer {
    pub name: Name,
    /// The addresses in the peer's Node object.
    pub node_addresses: Vec<IpAddr>,
    /// The source address of the peer's last packet. It can differ from the Node's addresses if
    /// DHCP changed it while the API server was unreachable.
    last_seen_address: Option<IpAddr>,
    pub session: Session,
    pub state: PeerState,
    /// Whether SWIM counts the peer as a member.
    pub is_member: bool,
    pub record: Arc<Record>,
    pub assembly: Assembly,
    /// The latest version of this node's record that the peer has acknowledged.
    pub acked_version: Option<u64>,
    pub record_sent_at: Option<Instant>,
    /// Whether a packet has arrived from the peer since this node last sent it the record.
    pub seen_since_record_sent: bool,
    pub last_contact_attempt: Option<Instant>,
    contact_attempts: usize,
    checked_at: Option<Instant>,
    /// The pings sent to this suspected peer since its last packet.
    missed_pings: u8,
    /// The pings sent to this suspected peer since its last `Pong`.
    unanswered_pings: u8,
    confirmation: Confirmation,
    /// The TCP probes sent to this agentless peer since its kernel or its agent last answered.
    missed_tcp_probes: u8,
    /// Whether a TCP probe has been answered since the peer's last packet.
    has_kernel_answered: bool,
    pub is_watched: bool,
    /// Whether a previous agent of this boot knew the peer to be up, and left connections to it.
    pub is_awaited: bool,
    /// When the peer's silence calls for a ping, or `None` if a packet has just arrived.
    watch_due: Option<Instant>,
    /// The pings that the peer's silence has caused since its last packet.
    watch_pings: u8,
}

impl Peer {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            node_addresses: Vec::new(),
            last_seen_address: None,
            session: Session::new(),
            state: PeerState::Unheard,
            is_member: false,
            record: Arc::default(),
            assembly: Assembly::default(),
            acked_version: None,
            record_sent_at: None,
            seen_since_record_sent: false,
            last_contact_attempt: None,
            contact_attempts: 0,
            checked_at: None,
            missed_pings: 0,
            unanswered_pings: 0,
            confirmation: Confirmation::Fresh,
            missed_tcp_probes: 0,
            has_kernel_answered: false,
            is_watched: false,
            is_awaited: false,
            watch_due: None,
            watch_pings: 0,
        }
    }

    pub fn is_alive(&self) -> bool {
        self.state == PeerState::Alive
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.last_seen_address.or(self.node_addresses.first().copied())
    }

    /// Records an attempt to contact this absent peer, and returns the address to try. The attempts
    /// cycle through all of the peer's addresses.
    pub fn next_contact_address(&mut self, now: Instant) -> Option<IpAddr> {
        let others = self.node_addresses.iter().filter(|&&ip| Some(ip) != self.last_seen_address);
        let addresses: Vec<_> = self.last_seen_address.iter().chain(others).copied().collect();
        (self.last_contact_attempt, self.contact_attempts) = (Some(now), self.contact_attempts + 1);
        addresses.get((self.contact_attempts - 1).checked_rem(addresses.len())?).copied()
    }

    pub fn is_new(&self) -> bool {
        self.state == PeerState::Unheard
            && self.contact_attempts < INITIAL_CONTACT_ATTEMPTS * self.node_addresses.len()
    }

    pub fn has_waited(&self, interval: Duration, now: Instant) -> bool {
        self.last_contact_attempt.is_none_or(|at| at + interval <= now)
    }

    /// Whether only TCP probes can show that the peer's node is still up.
    pub fn is_probed(&self) -> bool {
        self.state == PeerState::Agentless || self.state == PeerState::Unheard && self.is_awaited
    }

    pub fn is_suspected(&self) -> bool {
        self.is_alive() && (!self.is_member || matches!(self.confirmation, Confirmation::Due))
    }

    pub fn note_two_way_contact(&mut self) {
        (self.confirmation, self.unanswered_pings) = (Confirmation::Fresh, 0);
    }

    pub fn schedule_confirmation(&mut self, peers: u32, now: Instant) {
        self.confirmation = match self.confirmation {
            Confirmation::Fresh => Confirmation::ValidUntil(now + CONFIRMATION_INTERVAL * peers),
            Confirmation::ValidUntil(end) if end <= now => Confirmation::Due,
            unchanged => unchanged,
        };
    }

    pub fn note_packet_from(&mut self, from: IpAddr) {
        self.last_seen_address = Some(from);
        (self.missed_pings, self.missed_tcp_probes, self.has_kernel_answered) = (0, 0, false);
        (self.watch_due, self.watch_pings) = (None, 0);
        self.seen_since_record_sent = true;
    }

    pub fn kernel_answered(&mut self) {
        self.has_kernel_answered = true;
        self.missed_tcp_probes = 0;
    }

    /// Notes that the peer's agent has said that it stops.
    pub fn note_stop(&mut self) {
        self.lose(PeerState::Agentless);
    }

    /// When a watched peer's next check is due. Other peers' checks may run a little late.
    pub fn next_timer(&self) -> Option<Instant> {
        match self.state {
            PeerState::Alive if self.is_silence_watched() => self.watch_due,
            _ if self.is_probed() && self.is_watched => {
                Some(self.checked_at? + self.check_interval(1))
            }
            _ => None,
        }
    }

    /// Returns the checks that are due, and changes the peer's state if it has missed too many.
    /// `agentless_peers` is the number of such peers in the pool.
    pub fn check(&mut self, agentless_peers: u32, now: Instant) -> Checks {
        let for_silence = self.check_silence(now);
        let interval = self.check_interval(agentless_peers);
        if !(self.is_suspected() || self.is_probed())
            || self.checked_at.is_some_and(|at| now < at + interval)
        {
            return for_silence;
        }
        self.checked_at = Some(now);
        let checks = if self.is_alive() { self.check_suspected() } else { self.check_agentless() };
        Checks {
            ping: checks.ping || for_silence.ping,
            tcp_probe: checks.tcp_probe || for_silence.tcp_probe,
            solicit: checks.solicit || for_silence.solicit,
        }
    }

    fn check_interval(&self, agentless_peers: u32) -> Duration {
        match (self.is_alive(), self.missed_tcp_probes, self.is_watched) {
            (true, ..) => PING_INTERVAL,
            (false, 0, false) => MAX_TCP_PROBE_INTERVAL.min(TCP_PROBE_INTERVAL * agentless_peers),
            (false, 1.., true) => WATCH_TCP_PROBE_INTERVAL,
            (false, ..) => TCP_PROBE_INTERVAL,
        }
    }

    /// Once the kernel has answered, it is left to SWIM to find out whether the agent has gone.
    fn is_silence_watched(&self) -> bool {
        self.is_watched && self.is_alive() && !self.has_kernel_answered
    }

    fn check_silence(&mut self, now: Instant) -> Checks {
        if !self.is_silence_watched() || now < *self.watch_due.get_or_insert(now + MAX_SILENCE) {
            return Checks::default();
        }
        if self.watch_pings >= MAX_WATCH_PINGS {
            self.lose(PeerState::Dead);
            return Checks::default();
        }
        (self.watch_due, self.watch_pings) =
            (Some(now + WATCH_PING_INTERVAL), self.watch_pings + 1);
        Checks { ping: true, tcp_probe: self.watch_pings > 1, solicit: self.watch_pings > 1 }
    }

    fn check_suspected(&mut self) -> Checks {
        let is_silent = self.missed_pings >= MAX_MISSED_PINGS;
        if self.unanswered_pings < MAX_UNANSWERED_PINGS && (self.is_member || !is_silent) {
            self.missed_pings += 1;
            self.unanswered_pings += 1;
            return Checks { ping: true, tcp_probe: self.missed_pings > 1, solicit: false };
        }
        let is_up = self.has_kernel_answered || !is_silent;
        self.lose(if is_up { PeerState::Agentless } else { PeerState::Dead });
        Checks { tcp_probe: is_up, ..Checks::default() }
    }

    fn check_agentless(&mut self) -> Checks {
        self.missed_tcp_probes += 1;
        if self.missed_tcp_probes > MAX_MISSED_TCP_PROBES {
            self.state = PeerState::Dead;
        }
        let solicit = self.is_watched && self.missed_tcp_probes > 1;
        Checks { ping: false, tcp_probe: true, solicit }
    }

    fn lose(&mut self, state: PeerState) {
        self.session.revoke_tokens();
        self.state = state;
    }
}
