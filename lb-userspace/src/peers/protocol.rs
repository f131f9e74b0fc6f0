//! The state machine of the peers' protocol. It does no I/O: the caller passes in datagrams and the
//! time, and carries out the resulting [`Action`]s.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::error;

use super::{
    LocalState, PeerView, View,
    election::{self, Candidacy},
    keys::Keys,
    membership::Membership,
    peer::{Peer, PeerState},
    session::Verdict,
    transfer::{self, Assembly},
    wire::{self, Content, Extension, NodeId, Part, Record, Rejection},
};
use crate::cluster::{Name, PodReport};

/// How often the timers are checked while a peer is new, is suspected or lacks this node's record.
const TICK: Duration = Duration::from_millis(60);
const RESEND_INTERVAL: Duration = Duration::from_millis(300);
/// Only one absent peer is contacted in each interval, so the traffic does not grow with their
/// number.
const CONTACT_INTERVAL: Duration = Duration::from_millis(250);
const CONTACT_INTERVAL_PER_PEER: Duration = Duration::from_millis(750);
const JOIN_INTERVAL: Duration = Duration::from_millis(500);

pub enum Action {
    Send(IpAddr, Vec<u8>),
    TcpProbe(NodeId, IpAddr),
}

pub struct PeerProtocol {
    name: Name,
    id: NodeId,
    pub keys: Keys,
    peers: BTreeMap<NodeId, Peer>,
    membership: Membership,
    candidacy: Candidacy,
    /// This node's current record. `version` counts its changes, and `parts` is its encoded form.
    record: Record,
    version: u64,
    parts: Vec<Part>,
    next_contact: Instant,
    next_join: Instant,
    random: fastrand::Rng,
    /// Whether something has changed, so that the election and the view must be computed again.
    is_dirty: bool,
    pub actions: Vec<Action>,
    pub rejections: BTreeMap<Rejection, u64>,
}

impl PeerProtocol {
    pub fn new(name: Name, keys: Keys, seed: u64, now: Instant) -> Self {
        let id = NodeId::of(&name);
        let (peers, candidacy, record, parts, actions, rejections) = Default::default();
        let mut random = fastrand::Rng::with_seed(seed);
        let membership = Membership::new(id, random.u64(..));
        let (next_contact, next_join, version, is_dirty) = (now, now, 0, true);
        Self {
            name,
            id,
            keys,
            peers,
            membership,
            candidacy,
            record,
            version,
            parts,
            next_contact,
            next_join,
            random,
            is_dirty,
            actions,
            rejections,
        }
    }

    pub fn set_own(&mut self, own: &LocalState, now: Instant) {
        self.peers.retain(|_, peer| own.peers.contains_key(&peer.name));
        for (name, addresses) in &own.peers {
            let peer =
                self.peers.entry(NodeId::of(name)).or_insert_with(|| Peer::new(name.clone()));
            peer.node_addresses.clone_from(addresses);
        }
        self.note_members();
        self.candidacy.set_addresses(&own.shortfalls, now);
        let extension = Some(Extension { offers: own.offers.clone() });
        self.publish(Record { report: own.report.clone(), extension, ..self.record.clone() });
        self.is_dirty = true;
    }

    pub fn receive(&mut self, from: IpAddr, datagram: &[u8]) {
        if let Err(rejection) = self.try_receive(from, datagram) {
            *self.rejections.entry(rejection).or_default() += 1;
        }
    }

    fn try_receive(&mut self, from: IpAddr, datagram: &[u8]) -> Result<(), Rejection> {
        let packet = wire::open(datagram, self.id, &self.keys)?;
        let sender = packet.sender;
        let peer = self.peers.get_mut(&sender).ok_or(Rejection::UnknownSender)?;
        match peer.session.classify(&packet) {
            Verdict::Duplicate => return Err(Rejection::Replayed),
            refusal @ (Verdict::Hello | Verdict::Stale) => {
                let offer =
                    wire::seal(&peer.session.offer(self.id, packet.token), sender, &self.keys);
                self.actions.push(Action::Send(from, offer));
                return if refusal == Verdict::Stale { Err(Rejection::Replayed) } else { Ok(()) };
            }
            // A peer grants a new token after it has restarted or has declared this node lost, so
            // it needs this node's record again.
            Verdict::TokenGranted => {
                peer.note_packet_from(from);
                (peer.acked_version, peer.record_sent_at) = (None, None);
                return Ok(());
            }
            Verdict::FirstInSession => peer.assembly = Assembly::default(),
            Verdict::Fresh => {}
        }
        peer.note_packet_from(from);
        match packet.content {
            Content::Ping => self.send(sender, None, Content::Pong),
            Content::Membership(message) if !self.membership.receive(&message) => {
                return Err(Rejection::Malformed);
            }
            Content::Part(part) => self.take_part(sender, part)?,
            Content::Ack(version) => peer.acked_version = peer.acked_version.max(Some(version)),
            Content::Pong => peer.note_two_way_contact(),
            Content::Membership(_) | Content::Hello | Content::Offer(_) => {}
        }
        Ok(())
    }

    fn take_part(&mut self, sender: NodeId, part: Part) -> Result<(), Rejection> {
        let Some(peer) = self.peers.get_mut(&sender) else { return Ok(()) };
        if let Some(record) = peer.assembly.add(part)? {
            if !peer.is_alive() {
                peer.note_two_way_contact();
            }
            (peer.record, peer.state, self.is_dirty) = (record.into(), PeerState::Alive, true);
        }
        if let Some(version) = peer.assembly.complete_version() {
            self.send(sender, None, Content::Ack(version));
        }
        Ok(())
    }

    pub fn report_of(&self, node: NodeId) -> Option<&PodReport> {
        Some(&self.peers.get(&node)?.record.report)
    }

    pub fn kernel_answered(&mut self, node: NodeId) {
        self.peers.get_mut(&node).into_iter().for_each(Peer::kernel_answered);
    }

    /// Runs the timers that are due, and queues the resulting actions. Returns the view if it may
    /// have changed.
    pub fn advance(&mut self, now: Instant) -> Option<View> {
        self.contact_absent_peers(now);
        let (messages, has_changed) = self.membership.advance(now);
        messages
            .into_iter()
            .for_each(|(to, bytes)| self.send(to, None, Content::Membership(bytes)));
        if has_changed {
            self.note_members();
        }
        self.check_suspected_peers(now);
        let is_dirty =
            std::mem::take(&mut self.is_dirty) || self.candidacy.due.is_some_and(|due| due <= now);
        if is_dirty {
            let alive = Vec::from_iter(alive(&self.peers));
            let are_all_peers_alive = alive.len() == self.peers.len();
            let record = self.candidacy.next_record(
                (self.id, &self.record),
                &alive,
                are_all_peers_alive,
                now,
            );
            self.publish(record);
        }
        self.send_record(now);
        is_dirty.then(|| self.view())
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let is_busy =
            |peer: &Peer| peer.is_new() || peer.is_suspected() || self.needs_our_record(peer);
        let tick = self.peers.values().any(is_busy).then_some(now + TICK);
        let has_absent = self.peers.values().any(|peer| !peer.is_alive());
        let contact = has_absent.then_some(self.next_contact.max(now + TICK));
        [tick, contact, self.membership.next_timer(), self.candidacy.due]
            .into_iter()
            .flatten()
            .min()
    }

    fn note_members(&mut self) {
        let members = self.membership.members();
        self.peers.iter_mut().for_each(|(id, peer)| peer.is_member = members.contains(id));
    }

    /// Pings the peers that are not alive, and asks an alive peer that SWIM does not know to
    /// exchange members.
    fn contact_absent_peers(&mut self, now: Instant) {
        let is_new = |peer: &Peer| peer.is_new() && peer.has_waited(CONTACT_INTERVAL, now);
        let mut to_contact = self.peers_where(is_new);
        if self.next_contact <= now {
            self.next_contact = now + CONTACT_INTERVAL;
            let absent = self.peers.iter().filter(|(_, peer)| {
                !peer.is_alive() && peer.has_waited(CONTACT_INTERVAL_PER_PEER, now)
            });
            to_contact.extend(
                absent.min_by_key(|(_, peer)| peer.last_contact_attempt).map(|(&id, _)| id),
            );
        }
        for id in to_contact {
            let address = self.peers.get_mut(&id).and_then(|peer| peer.next_contact_address(now));
            self.send(id, address, Content::Ping);
        }
        let mut non_members =
            self.peers.iter().filter(|(_, peer)| peer.is_alive() && !peer.is_member);
        if self.next_join <= now
            && let count @ 1.. = non_members.clone().count()
            && let Some((&id, _)) = non_members.nth(self.random.usize(..count))
        {
            self.next_join = now + JOIN_INTERVAL;
            self.membership.join(id);
        }
    }

    fn check_suspected_peers(&mut self, now: Instant) {
        let pool_size = self.peers.len() as u32;
        self.peers.values_mut().for_each(|peer| peer.schedule_confirmation(pool_size, now));
        let is_agentless = |peer: &Peer| peer.state == PeerState::Agentless;
        let agentless = self.peers_where(is_agentless).len() as u32;
        for id in self.peers_where(|peer| peer.is_suspected() || is_agentless(peer)) {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            let (before, checks) = (peer.state, peer.check(agentless, now));
            self.is_dirty |= peer.state != before;
            self.actions.extend(
                peer.address().filter(|_| checks.tcp_probe).map(|ip| Action::TcpProbe(id, ip)),
            );
            if checks.ping {
                self.send(id, None, Content::Ping);
            }
        }
    }

    /// Makes `record` this node's current record, to be sent to every peer, unless it is unchanged.
    fn publish(&mut self, record: Record) {
        if record == self.record && !self.parts.is_empty() {
            return;
        }
        (self.record, self.version) = (record, self.version + 1);
        self.parts = transfer::split(&self.record, self.version).unwrap_or_else(|| {
            error!("this node has too many pods to report to its peers, so the peers will use none of them");
            let report = PodReport { excludes_unlisted_pods: true, ..PodReport::default() }.into();
            transfer::split(&Record { report, ..self.record.clone() }, self.version)
                .unwrap_or_default()
        });
        self.peers.values_mut().for_each(|peer| peer.record_sent_at = None);
    }

    /// Whether to send this node's record to `peer`. A peer that is not alive gets it only in
    /// response to a packet.
    fn needs_our_record(&self, peer: &Peer) -> bool {
        peer.acked_version != Some(self.version) && (peer.is_alive() || peer.seen_since_record_sent)
    }

    fn send_record(&mut self, now: Instant) {
        let is_due = |peer: &Peer| peer.record_sent_at.is_none_or(|at| at + RESEND_INTERVAL <= now);
        for id in self.peers_where(|peer| self.needs_our_record(peer) && is_due(peer)) {
            self.peers.entry(id).and_modify(|peer| {
                (peer.record_sent_at, peer.seen_since_record_sent) = (Some(now), false)
            });
            self.parts
                .clone()
                .into_iter()
                .for_each(|part| self.send(id, None, Content::Part(part)));
        }
    }

    fn peers_where(&self, predicate: impl Fn(&Peer) -> bool) -> BTreeSet<NodeId> {
        self.peers.iter().filter(|(_, peer)| predicate(peer)).map(|(&id, _)| id).collect()
    }

    fn send(&mut self, to: NodeId, address: Option<IpAddr>, content: Content) {
        let Some(peer) = self.peers.get_mut(&to) else { return };
        let Some(address) = address.or(peer.address()) else { return };
        let packet = peer.session.wrap(self.id, content);
        self.actions.push(Action::Send(address, wire::seal(&packet, to, &self.keys)));
    }

    fn view(&self) -> View {
        let records = alive(&self.peers).chain([(self.id, &self.record)]);
        let held = election::winners(records).into_iter().map(|(ip, (node, bid))| {
            let name = self.peers.get(&node).map_or(&self.name, |peer| &peer.name);
            (ip, bid.is_held.then(|| name.clone()))
        });
        let peers = self.peers.values().map(|peer| {
            let held_ips = peer.record.bids.iter().filter(|bid| bid.is_held).map(|bid| bid.ip);
            let (address, state, report) =
                (peer.address(), peer.state, Arc::clone(&peer.record.report));
            let offers =
                peer.record.extension.as_ref().map(|e| e.offers.clone()).unwrap_or_default();
            (
                peer.name.clone(),
                PeerView { address, state, report, held: held_ips.collect(), offers },
            )
        });
        View { peers: peers.collect(), holders: held.collect() }
    }
}

fn alive(peers: &BTreeMap<NodeId, Peer>) -> impl Iterator<Item = (NodeId, &Record)> {
    peers.iter().filter(|(_, peer)| peer.is_alive()).map(|(&id, peer)| (id, &*peer.record))
}
