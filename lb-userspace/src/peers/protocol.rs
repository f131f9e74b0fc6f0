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
    LocalState, PeerView, Summaries, View,
    election::{self, Candidacy},
    keys::Keys,
    l2_announce::Term,
    membership::Membership,
    occupancy::{Claimant, Frame, Occupancy},
    peer::{Peer, PeerState},
    session::Verdict,
    survey::{Respondent, Survey},
    transfer::{self, Assembly},
    wire::{self, Bid, Content, Extension, NodeId, Part, Record, Rejection},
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
/// With more peers, SWIM's messages to each are so rare that watching them would double the
/// traffic.
const MAX_WATCHED_PEERS: usize = 4;

pub enum Action {
    Send(IpAddr, Vec<u8>),
    TcpProbe(NodeId, IpAddr),
    /// Asks for the MAC address of a peer.
    Solicit(IpAddr),
    /// Sends a frame about an outside address.
    Emit(IpAddr, Frame),
    /// Asks the agent for this node's summary, which it gives to [`PeerProtocol::set_summary`].
    Summarise,
    /// Hands over the result of [`PeerProtocol::start_survey`].
    EndSurvey(Summaries),
}

pub struct PeerProtocol {
    name: Name,
    id: NodeId,
    pub keys: Keys,
    peers: BTreeMap<NodeId, Peer>,
    membership: Membership,
    candidacy: Candidacy,
    /// One entry for each address that this node could hold.
    occupancy: BTreeMap<IpAddr, Occupancy>,
    /// This node's current record. `version` counts its changes, and `parts` is its encoded form.
    record: Record,
    version: u64,
    parts: Vec<Part>,
    next_contact: Instant,
    next_join: Instant,
    survey: Option<Survey>,
    respondent: Respondent,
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
            occupancy: BTreeMap::new(),
            record,
            version,
            parts,
            next_contact,
            next_join,
            survey: None,
            respondent: Respondent::default(),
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
            peer.is_awaited = own.awaited.contains(name);
        }
        self.note_members();
        self.candidacy.set_addresses(&own.shortfalls, now);
        self.occupancy.retain(|ip, _| own.shortfalls.contains_key(ip));
        own.shortfalls.keys().for_each(|&ip| _ = self.occupancy.entry(ip).or_default());
        let extension = Some(Extension {
            offers: own.offers.clone(),
            is_stopping: false,
            assignments: own.assignments.clone(),
        });
        self.publish(Record { report: own.report.clone(), extension, ..self.record.clone() });
        self.is_dirty = true;
    }

    /// Makes this node hold exactly the addresses that its kernel has leases on. Call it when the
    /// agent has started or has stalled, since a peer may have taken an address meanwhile.
    pub fn resume(&mut self, leased: &BTreeSet<IpAddr>) {
        let mut bids = BTreeMap::from_iter(self.record.bids.iter().map(|&bid| (bid.ip, bid)));
        for bid in bids.values_mut().filter(|bid| bid.is_held && !leased.contains(&bid.ip)) {
            bid.is_held = false;
            self.occupancy.entry(bid.ip).and_modify(|found| *found = Occupancy::default());
        }
        for &ip in leased {
            bids.entry(ip).or_insert(Bid { ip, shortfall: 0, is_held: true });
        }
        self.publish(Record { bids: bids.into_values().collect(), ..self.record.clone() });
        self.is_dirty = true;
    }

    /// Tells the peers that the agent stops, while its kernel goes on serving and answering.
    pub fn stop(&mut self) {
        let mut record = self.record.clone();
        record.extension.get_or_insert_default().is_stopping = true;
        self.publish(record);
    }

    /// Asks the alive peers for their summaries, unless that is under way already.
    pub fn start_survey(&mut self, now: Instant) {
        let peers = self.peers_where(|peer| peer.is_alive() && peer.record.extension.is_some());
        self.survey.get_or_insert_with(|| Survey::new(peers, now));
    }

    pub fn set_summary(&mut self, bytes: &[u8], now: Instant) {
        self.respondent.set_summary(bytes, now);
    }

    pub fn holds(&self, ip: IpAddr) -> bool {
        self.record.bids.iter().any(|bid| bid.ip == ip && bid.is_held)
    }

    pub fn lease_term(&self) -> Term {
        let are_all_new = self.peers.values().all(|peer| peer.record.extension.is_some());
        if are_all_new { Term::Endless } else { Term::Short }
    }

    /// Returns the peer that has this IP address.
    pub fn peer_at(&self, ip: IpAddr) -> Option<NodeId> {
        let is_there =
            |peer: &Peer| peer.address() == Some(ip) || peer.node_addresses.contains(&ip);
        self.peers_where(is_there).first().copied()
    }

    /// Notes that another machine has answered for an outside address, or has used it.
    pub fn note_claim(&mut self, ip: IpAddr, claimant: Claimant, now: Instant) {
        let Some(occupancy) = self.occupancy.get_mut(&ip) else { return };
        let before = occupancy.finding();
        let frame = occupancy.note_claim(claimant, |node| state_of(&self.peers, node), now);
        self.actions.extend(frame.map(|frame| Action::Emit(ip, frame)));
        self.is_dirty |= occupancy.finding() != before;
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
            Content::Ask => _ = self.respondent.askers.insert(sender),
            Content::Summary(part) => {
                self.survey.as_mut().map_or(Ok(()), |survey| survey.take_part(sender, part))?;
            }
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
            if peer.record.extension.as_ref().is_some_and(|extension| extension.is_stopping) {
                peer.note_stop();
            }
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
        self.check_peers(now);
        let is_dirty =
            std::mem::take(&mut self.is_dirty) || self.candidacy.due.is_some_and(|due| due <= now);
        if is_dirty {
            self.follow_holders(now);
        }
        let is_dirty = self.probe_addresses(now) || is_dirty;
        if is_dirty {
            self.elect(now);
            self.follow_holders(now);
        }
        self.send_record(now);
        self.advance_surveys(now);
        is_dirty.then(|| self.view())
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let is_busy =
            |peer: &Peer| peer.is_new() || peer.is_suspected() || self.needs_our_record(peer);
        let tick = self.peers.values().any(is_busy).then_some(now + TICK);
        let has_absent = self.peers.values().any(|peer| !peer.is_alive());
        let contact = has_absent.then_some(self.next_contact.max(now + TICK));
        let probes = self.occupancy.values().map(|occupancy| occupancy.next_timer(now));
        let survey = self.survey.as_ref().map(Survey::next_timer);
        let others = [tick, contact, self.membership.next_timer(), self.candidacy.due, survey];
        self.peers.values().map(Peer::next_timer).chain(probes).chain(others).flatten().min()
    }

    fn advance_surveys(&mut self, now: Instant) {
        if let Some(Survey { answers, .. }) = self.survey.take_if(|survey| survey.is_over(now)) {
            let named = |(id, summary)| Some((self.peers.get(&id)?.name.clone(), summary));
            self.actions.push(Action::EndSurvey(answers.into_iter().filter_map(named).collect()));
        }
        let (mut messages, needs_a_summary) = self.respondent.advance(now);
        self.actions.extend(needs_a_summary.then_some(Action::Summarise));
        messages.extend(self.survey.iter_mut().flat_map(|survey| survey.questions(now)));
        messages.into_iter().for_each(|(to, content)| self.send(to, None, content));
    }

    fn elect(&mut self, now: Instant) {
        let alive = Vec::from_iter(alive(&self.peers));
        let are_all_peers_alive = alive.len() == self.peers.len();
        let may_take = |ip| self.occupancy.get(&ip).is_some_and(|o| o.finding().may_be_taken);
        let own = (self.id, &self.record);
        let record = self.candidacy.next_record(own, &alive, are_all_peers_alive, may_take, now);
        self.publish(record);
    }

    /// Returns the records that count in the election.
    fn records(&self) -> impl Iterator<Item = (NodeId, &Record)> {
        alive(&self.peers).chain([(self.id, &self.record)])
    }

    fn follow_holders(&mut self, now: Instant) {
        let holders = election::holders(self.records());
        for (ip, occupancy) in &mut self.occupancy {
            let state_of = |node| state_of(&self.peers, node);
            occupancy.follow(holders.get(ip).copied(), self.id, state_of, now);
        }
    }

    /// Returns whether the finding for any address has changed.
    fn probe_addresses(&mut self, now: Instant) -> bool {
        let mut has_changed = false;
        for (&ip, occupancy) in &mut self.occupancy {
            let before = occupancy.finding();
            self.actions.extend(occupancy.advance(now).into_iter().map(|f| Action::Emit(ip, f)));
            has_changed |= occupancy.finding() != before;
        }
        has_changed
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

    fn check_peers(&mut self, now: Instant) {
        let pool_size = self.peers.len();
        let agentless = self.peers_where(Peer::is_probed).len() as u32;
        let mut to_ping = Vec::new();
        for (&id, peer) in &mut self.peers {
            let has_floating_ips = !self.record.bids.is_empty() || !peer.record.bids.is_empty();
            peer.is_watched = has_floating_ips && pool_size <= MAX_WATCHED_PEERS;
            peer.schedule_confirmation(pool_size as u32, now);
            let (before, checks) = (peer.state, peer.check(agentless, now));
            self.is_dirty |= peer.state != before;
            let Some(ip) = peer.address() else { continue };
            self.actions.extend(checks.solicit.then_some(Action::Solicit(ip)));
            self.actions.extend(checks.tcp_probe.then_some(Action::TcpProbe(id, ip)));
            to_ping.extend(checks.ping.then_some(id));
        }
        to_ping.into_iter().for_each(|id| self.send(id, None, Content::Ping));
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
        let findings = || self.occupancy.iter().map(|(&ip, occupancy)| (ip, occupancy.finding()));
        let name_of = |node| match self.peers.get(&node) {
            Some(peer) => Some(peer.name.clone()),
            None => (node == self.id).then(|| self.name.clone()),
        };
        let bids = self.records().flat_map(|(_, record)| &record.bids);
        let mut holders = BTreeMap::from_iter(bids.map(|bid| (bid.ip, None)));
        let leased = findings().filter_map(|(ip, found)| Some((ip, found.leaseholder?)));
        let held = leased.chain(election::holders(self.records()));
        holders.extend(held.map(|(ip, node)| (ip, name_of(node))));
        let conflicts = findings().filter_map(|(ip, found)| Some((ip, found.conflict?))).collect();
        let peers = self.peers.values().map(|peer| {
            let held_ips = peer.record.bids.iter().filter(|bid| bid.is_held).map(|bid| bid.ip);
            let (address, state, report) =
                (peer.address(), peer.state, Arc::clone(&peer.record.report));
            let Extension { offers, assignments, .. } =
                peer.record.extension.clone().unwrap_or_default();
            let (held, has_extension) = (held_ips.collect(), peer.record.extension.is_some());
            (
                peer.name.clone(),
                PeerView { address, state, report, held, offers, assignments, has_extension },
            )
        });
        View { peers: peers.collect(), holders, conflicts }
    }
}

fn alive(peers: &BTreeMap<NodeId, Peer>) -> impl Iterator<Item = (NodeId, &Record)> {
    peers.iter().filter(|(_, peer)| peer.is_alive()).map(|(&id, peer)| (id, &*peer.record))
}

/// A node that has left the pool counts as dead.
fn state_of(peers: &BTreeMap<NodeId, Peer>, node: NodeId) -> PeerState {
    peers.get(&node).map_or(PeerState::Dead, |peer| peer.state)
}
