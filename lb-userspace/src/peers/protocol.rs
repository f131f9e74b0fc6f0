//! This agent's protocol with its pool. No I/O: datagrams and the time come in, and actions go out.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::error;

use super::{
    Own, PeerView, View,
    election::{self, Candidacy},
    keys::Keys,
    membership::Membership,
    peer::{Peer, PeerState},
    session::Freshness,
    transfer::{self, Assembly},
    wire::{self, Content, NodeId, Part, Record, Rejection},
};
use crate::cluster::{Name, PodReport};

const TICK: Duration = Duration::from_millis(60);
const RESEND_INTERVAL: Duration = Duration::from_millis(300);
/// Peers that are not alive are called one at a time, so that their number costs nothing.
const CALL_INTERVAL: Duration = Duration::from_millis(250);
const RECALL_INTERVAL: Duration = Duration::from_millis(750);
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
    record: Record,
    version: u64,
    parts: Vec<Part>,
    next_call: Instant,
    next_join: Instant,
    random: fastrand::Rng,
    /// The election and the view must be worked out again.
    has_news: bool,
    pub actions: Vec<Action>,
    pub rejections: BTreeMap<Rejection, u64>,
}

impl PeerProtocol {
    pub fn new(name: Name, keys: Keys, seed: u64, now: Instant) -> Self {
        let id = NodeId::of(&name);
        let (peers, candidacy, record, parts, actions, rejections) = Default::default();
        let mut random = fastrand::Rng::with_seed(seed);
        let membership = Membership::new(id, random.u64(..));
        let (next_call, next_join, version, has_news) = (now, now, 0, true);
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
            next_call,
            next_join,
            random,
            has_news,
            actions,
            rejections,
        }
    }

    pub fn set_own(&mut self, own: &Own, now: Instant) {
        self.peers.retain(|_, peer| own.peers.contains_key(&peer.name));
        for (name, addresses) in &own.peers {
            let peer =
                self.peers.entry(NodeId::of(name)).or_insert_with(|| Peer::new(name.clone()));
            peer.listed.clone_from(addresses);
        }
        self.note_members();
        self.candidacy.want(&own.shortfalls, now);
        self.publish(Record { report: own.report.clone(), ..self.record.clone() });
        self.has_news = true;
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
        match peer.session.judge(&packet) {
            Freshness::Duplicate => return Err(Rejection::Replayed),
            refusal @ (Freshness::Hello | Freshness::Stale) => {
                let offer =
                    wire::seal(&peer.session.offer(self.id, packet.token), sender, &self.keys);
                self.actions.push(Action::Send(from, offer));
                return if refusal == Freshness::Stale { Err(Rejection::Replayed) } else { Ok(()) };
            }
            // It has restarted or had given us up, so it lacks our record.
            Freshness::Admitted => {
                peer.hear(from);
                (peer.receipt, peer.record_sent_at) = (None, None);
                return Ok(());
            }
            Freshness::Opening => peer.assembly = Assembly::default(),
            Freshness::Fresh => {}
        }
        peer.hear(from);
        match packet.content {
            Content::Ping => self.send(sender, None, Content::Pong),
            Content::Membership(message) if !self.membership.receive(&message) => {
                return Err(Rejection::Malformed);
            }
            Content::Part(part) => self.take_part(sender, part)?,
            Content::Receipt(version) => peer.receipt = peer.receipt.max(Some(version)),
            Content::Membership(_) | Content::Pong | Content::Hello | Content::Offer(_) => {}
        }
        Ok(())
    }

    fn take_part(&mut self, sender: NodeId, part: Part) -> Result<(), Rejection> {
        let Some(peer) = self.peers.get_mut(&sender) else { return Ok(()) };
        if let Some(record) = peer.assembly.add(part)? {
            (peer.record, peer.state, self.has_news) = (record.into(), PeerState::Alive, true);
        }
        if let Some(version) = peer.assembly.whole_version() {
            self.send(sender, None, Content::Receipt(version));
        }
        Ok(())
    }

    pub fn kernel_answered(&mut self, node: NodeId) {
        self.peers.get_mut(&node).into_iter().for_each(Peer::kernel_answered);
    }

    /// Does what is due. Returns the view if it may have changed.
    pub fn advance(&mut self, now: Instant) -> Option<View> {
        self.call_the_absent(now);
        let (messages, has_changed) = self.membership.advance(now);
        messages
            .into_iter()
            .for_each(|(to, bytes)| self.send(to, None, Content::Membership(bytes)));
        if has_changed {
            self.note_members();
        }
        self.check_the_doubted(now);
        let has_news =
            std::mem::take(&mut self.has_news) || self.candidacy.due.is_some_and(|due| due <= now);
        if has_news {
            let alive = Vec::from_iter(alive(&self.peers));
            let is_whole = alive.len() == self.peers.len();
            let record = self.candidacy.stand((self.id, &self.record), &alive, is_whole, now);
            self.publish(record);
        }
        self.send_record(now);
        has_news.then(|| self.view())
    }

    pub fn next_timer(&self, now: Instant) -> Option<Instant> {
        let is_busy = |peer: &Peer| peer.is_new() || peer.is_in_doubt() || self.owes_record(peer);
        let tick = self.peers.values().any(is_busy).then_some(now + TICK);
        let has_absent = self.peers.values().any(|peer| !peer.is_alive());
        let call = has_absent.then_some(self.next_call.max(now + TICK));
        [tick, call, self.membership.next_timer(), self.candidacy.due].into_iter().flatten().min()
    }

    fn note_members(&mut self) {
        let members = self.membership.members();
        self.peers.iter_mut().for_each(|(id, peer)| peer.is_member = members.contains(id));
    }

    fn call_the_absent(&mut self, now: Instant) {
        let is_new = |peer: &Peer| peer.is_new() && peer.has_waited(CALL_INTERVAL, now);
        let mut called = self.those(is_new);
        if self.next_call <= now {
            self.next_call = now + CALL_INTERVAL;
            let absent = self
                .peers
                .iter()
                .filter(|(_, peer)| !peer.is_alive() && peer.has_waited(RECALL_INTERVAL, now));
            called.extend(absent.min_by_key(|(_, peer)| peer.called_at).map(|(&id, _)| id));
        }
        for id in called {
            let address = self.peers.get_mut(&id).and_then(|peer| peer.call(now));
            self.send(id, address, Content::Ping);
        }
        let mut strangers =
            self.peers.iter().filter(|(_, peer)| peer.is_alive() && !peer.is_member);
        if self.next_join <= now
            && let count @ 1.. = strangers.clone().count()
            && let Some((&id, _)) = strangers.nth(self.random.usize(..count))
        {
            self.next_join = now + JOIN_INTERVAL;
            self.membership.join(id);
        }
    }

    fn check_the_doubted(&mut self, now: Instant) {
        let is_agentless = |peer: &Peer| peer.state == PeerState::Agentless;
        let agentless = self.those(is_agentless).len() as u32;
        for id in self.those(|peer| peer.is_in_doubt() || is_agentless(peer)) {
            let Some(peer) = self.peers.get_mut(&id) else { continue };
            let (before, checks) = (peer.state, peer.check(agentless, now));
            self.has_news |= peer.state != before;
            self.actions.extend(
                peer.address().filter(|_| checks.tcp_probe).map(|ip| Action::TcpProbe(id, ip)),
            );
            if checks.ping {
                self.send(id, None, Content::Ping);
            }
        }
    }

    fn publish(&mut self, record: Record) {
        if record == self.record && !self.parts.is_empty() {
            return;
        }
        (self.record, self.version) = (record, self.version + 1);
        self.parts = transfer::split(&self.record, self.version).unwrap_or_else(|| {
            error!("this node has too many pods to tell its peers of them, so they use none");
            let report = PodReport { excludes_unlisted_pods: true, ..PodReport::default() }.into();
            transfer::split(&Record { report, ..self.record.clone() }, self.version)
                .unwrap_or_default()
        });
        self.peers.values_mut().for_each(|peer| peer.record_sent_at = None);
    }

    /// A peer that is not alive gets it only in answer.
    fn owes_record(&self, peer: &Peer) -> bool {
        peer.receipt != Some(self.version) && (peer.is_alive() || peer.is_listening)
    }

    fn send_record(&mut self, now: Instant) {
        let is_due = |peer: &Peer| peer.record_sent_at.is_none_or(|at| at + RESEND_INTERVAL <= now);
        for id in self.those(|peer| self.owes_record(peer) && is_due(peer)) {
            self.peers
                .entry(id)
                .and_modify(|peer| (peer.record_sent_at, peer.is_listening) = (Some(now), false));
            self.parts
                .clone()
                .into_iter()
                .for_each(|part| self.send(id, None, Content::Part(part)));
        }
    }

    fn those(&self, is_wanted: impl Fn(&Peer) -> bool) -> BTreeSet<NodeId> {
        self.peers.iter().filter(|(_, peer)| is_wanted(peer)).map(|(&id, _)| id).collect()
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
            let rivals = peer.record.bids.iter().filter(|bid| bid.is_held).map(|bid| bid.ip);
            let (address, state, report) =
                (peer.address(), peer.state, Arc::clone(&peer.record.report));
            (peer.name.clone(), PeerView { address, state, report, held: rivals.collect() })
        });
        View { peers: peers.collect(), holders: held.collect() }
    }
}

fn alive(peers: &BTreeMap<NodeId, Peer>) -> impl Iterator<Item = (NodeId, &Record)> {
    peers.iter().filter(|(_, peer)| peer.is_alive()).map(|(&id, peer)| (id, &*peer.record))
}
