//! A simulated network of agents, with packet loss, partitions and a clock that the test advances.
//! Each node's kernel answers for [`ADDRESS`] under a lease, as the TC programs do.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::peers::{
    keys::Keys,
    occupancy::{Claimant, Frame},
    protocol::{Action, PeerProtocol},
    wire::NodeId,
    *,
};

pub const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
pub const KEY: &str = "the-first-shared-key";
const STEP: Duration = Duration::from_millis(10);
/// The size of the Ethernet, IPv4 and UDP headers, which count toward the traffic.
const HEADER_BYTES: usize = 42;
const SYN_BYTES: usize = 74;
const ARP_BYTES: usize = 42;
pub const STRANGER: Mac = [0xfe; 6];

pub fn keys(text: &str) -> Keys {
    Keys::parse(text.as_bytes()).unwrap()
}

pub fn name(node: usize) -> Name {
    format!("n{node}").as_str().into()
}

pub fn ip(node: usize) -> IpAddr {
    [10, 0, 0, node as u8].into()
}

struct Agent {
    protocol: PeerProtocol,
    own: LocalState,
    view: View,
    /// When the agent's next timer fires, or `None` if only a datagram can wake the agent.
    due: Option<Instant>,
}

pub struct Network {
    agents: Vec<Option<Agent>>,
    cut_off: Vec<usize>,
    /// The nodes whose kernels answer for the address.
    pub leases: BTreeSet<usize>,
    /// The nodes that have taken the address, in order.
    pub takers: Vec<usize>,
    /// Whether a device outside the pool answers for the address.
    pub has_stranger: bool,
    random: fastrand::Rng,
    pub now: Instant,
    pub loss_percent: u8,
    /// The senders and receivers between which a firewall drops datagrams.
    pub blocked: Vec<(usize, usize)>,
    pub bytes_sent: usize,
    /// Every datagram that node 0 has received, with its sender.
    pub recording: Vec<(usize, Vec<u8>)>,
    /// The nodes whose agents have been asked for a summary, and the results of the surveys so far.
    pub questions: Vec<usize>,
    pub surveys: Vec<Summaries>,
}

impl Network {
    /// Starts a pool and runs it until all peers are alive. Every node bids for [`ADDRESS`].
    pub fn settled(size: usize, seed: u64) -> Self {
        let mut network = Self::new(size, seed);
        network.run(Duration::from_secs(6));
        assert!(network.is_fully_connected());
        network
    }

    pub fn new(size: usize, seed: u64) -> Self {
        let (agents, random) = ((0..size).map(|_| None).collect(), fastrand::Rng::with_seed(seed));
        let (cut_off, loss_percent, bytes_sent, recording) = Default::default();
        let mut network = Self {
            agents,
            cut_off,
            leases: BTreeSet::new(),
            takers: Vec::new(),
            has_stranger: false,
            random,
            now: Instant::now(),
            loss_percent,
            blocked: Vec::new(),
            bytes_sent,
            recording,
            questions: Vec::new(),
            surveys: Vec::new(),
        };
        (0..size).for_each(|node| network.restart(node));
        network
    }

    pub fn restart(&mut self, node: usize) {
        let mut protocol = PeerProtocol::new(name(node), keys(KEY), self.random.u64(..), self.now);
        protocol.resume(&self.leased(node));
        let peers = (0..self.agents.len()).filter(|&other| other != node);
        let peers = peers.map(|other| (name(other), vec![ip(other)])).collect();
        let own = LocalState { peers, shortfalls: [(ADDRESS, 0)].into(), ..LocalState::default() };
        self.agents[node] = Some(Agent { protocol, own, view: View::default(), due: None });
        self.change(node, |_| {});
    }

    pub fn stop(&mut self, node: usize) {
        self.agents[node] = None;
    }

    /// Stops the agent as a signal does, which lets it send a last record.
    pub fn terminate(&mut self, node: usize) {
        self.protocol(node).stop();
        for receiver in self.wake(node) {
            self.agents[receiver].as_mut().unwrap().due = Some(self.now);
        }
        self.stop(node);
    }

    /// Runs the network while the agent does nothing.
    pub fn stall(&mut self, node: usize, length: Duration, check: impl Fn(&Self)) {
        let mut agent = self.agents[node].take().unwrap();
        self.run_checking(length, check);
        agent.protocol.resume(&self.leased(node));
        agent.due = Some(self.now);
        self.agents[node] = Some(agent);
    }

    fn leased(&self, node: usize) -> BTreeSet<IpAddr> {
        self.leases.contains(&node).then_some(ADDRESS).into_iter().collect()
    }

    pub fn partition(&mut self, nodes: &[usize]) {
        self.cut_off = nodes.into();
    }

    pub fn change(&mut self, node: usize, change: impl FnOnce(&mut LocalState)) {
        let agent = self.agents[node].as_mut().unwrap();
        change(&mut agent.own);
        agent.protocol.set_own(&agent.own, self.now);
        agent.due = Some(self.now);
    }

    pub fn protocol(&mut self, node: usize) -> &mut PeerProtocol {
        &mut self.agents[node].as_mut().unwrap().protocol
    }

    pub fn view(&self, node: usize) -> &View {
        &self.agents[node].as_ref().unwrap().view
    }

    pub fn state(&self, node: usize, peer: usize) -> PeerState {
        self.view(node).peers[&name(peer)].state
    }

    pub fn is_fully_connected(&self) -> bool {
        (0..self.agents.len())
            .all(|node| self.view(node).peers.values().all(|peer| peer.state == PeerState::Alive))
    }

    /// Returns the nodes that consider themselves the holder of [`ADDRESS`].
    pub fn holders(&self) -> Vec<usize> {
        let running = (0..self.agents.len()).filter(|&node| self.agents[node].is_some());
        running
            .filter(|&node| self.view(node).holders.get(&ADDRESS) == Some(&Some(name(node))))
            .collect()
    }

    pub fn run(&mut self, length: Duration) {
        self.run_checking(length, |_| {});
    }

    pub fn run_checking(&mut self, length: Duration, check: impl Fn(&Self)) {
        let end = self.now + length;
        while self.now < end {
            self.now += STEP;
            let is_due = |agent: &Agent| agent.due.is_some_and(|due| due <= self.now);
            let due = (0..self.agents.len())
                .filter(|&node| self.agents[node].as_ref().is_some_and(is_due));
            let mut woken: VecDeque<_> = due.collect();
            while let Some(node) = woken.pop_front() {
                let receivers = self.wake(node);
                woken.extend(Vec::from_iter(
                    receivers.into_iter().filter(|node| !woken.contains(node)),
                ));
            }
            check(self);
        }
    }

    /// Advances one agent and delivers its datagrams. Returns the nodes that received any.
    fn wake(&mut self, node: usize) -> BTreeSet<usize> {
        let agent = self.agents[node].as_mut().unwrap();
        agent.protocol.advance(self.now).into_iter().for_each(|view| agent.view = view);
        agent.due = agent.protocol.next_timer(self.now);
        let (actions, mut receivers) =
            (std::mem::take(&mut agent.protocol.actions), BTreeSet::new());
        if !agent.protocol.holds(ADDRESS) {
            self.leases.remove(&node);
        } else if self.leases.insert(node) {
            self.takers.push(node);
            self.emit(node, Frame::Announcement);
        }
        let node_at = |to| (0..=u8::MAX.into()).find(|&other| ip(other) == to).unwrap();
        for action in actions {
            match action {
                Action::TcpProbe(peer, to) => {
                    self.bytes_sent += SYN_BYTES;
                    if self.arrives(node, node_at(to)) {
                        self.protocol(node).kernel_answered(peer);
                        receivers.insert(node);
                    }
                }
                Action::Summarise => self.questions.push(node),
                Action::EndSurvey(summaries) => self.surveys.push(summaries),
                Action::Solicit(_) => self.bytes_sent += ARP_BYTES,
                Action::Emit(_, frame) => {
                    self.emit(node, frame);
                    receivers.insert(node);
                }
                Action::Send(to, datagram) => {
                    self.bytes_sent += HEADER_BYTES + datagram.len();
                    let to = node_at(to);
                    let arrives = self.arrives(node, to) && !self.blocked.contains(&(node, to));
                    if let Some(receiver) = self.agents[to].as_mut().filter(|_| arrives) {
                        receiver.protocol.receive(ip(node), &datagram);
                        self.recording.extend((to == 0).then_some((node, datagram)));
                        receivers.insert(to);
                    }
                }
            }
        }
        receivers
    }

    fn arrives(&mut self, from: usize, to: usize) -> bool {
        self.cut_off.contains(&from) == self.cut_off.contains(&to)
            && self.random.u8(..100) >= self.loss_percent
    }

    /// Delivers a frame to the nodes that have a lease, and their answers to the sender.
    fn emit(&mut self, sender: usize, frame: Frame) {
        self.bytes_sent += ARP_BYTES;
        let is_probe = matches!(frame, Frame::Probe(_));
        let stranger = Claimant { mac: STRANGER, peer: None };
        let mut claimants =
            Vec::from_iter((self.has_stranger && frame == Frame::Probe(None)).then_some(stranger));
        for node in self.leases.clone() {
            let mac = [node as u8; 6];
            let is_for_another =
                matches!(frame, Frame::Probe(Some(to)) | Frame::Eviction(to) if to != mac);
            if node == sender || is_for_another || !self.arrives(sender, node) {
                continue;
            }
            if is_probe {
                claimants.push(Claimant { mac, peer: Some(NodeId::of(&name(node))) });
            } else if self.agents[node].is_none() {
                self.leases.remove(&node);
            }
        }
        let now = self.now;
        claimants.into_iter().for_each(|c| self.protocol(sender).note_claim(ADDRESS, c, now));
    }
}
