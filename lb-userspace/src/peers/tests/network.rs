//! A simulated network of agents, with packet loss, partitions and a clock that the test advances.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use crate::peers::{
    keys::Keys,
    protocol::{Action, PeerProtocol},
    *,
};

pub const ADDRESS: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 1));
pub const KEY: &str = "the-first-shared-key";
const STEP: Duration = Duration::from_millis(10);
/// The size of the Ethernet, IPv4 and UDP headers, which count toward the traffic.
const HEADER_BYTES: usize = 42;
const SYN_BYTES: usize = 74;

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
    random: fastrand::Rng,
    pub now: Instant,
    pub loss_percent: u8,
    /// The senders and receivers between which a firewall drops datagrams.
    pub blocked: Vec<(usize, usize)>,
    pub bytes_sent: usize,
    /// Every datagram that node 0 has received, with its sender.
    pub recording: Vec<(usize, Vec<u8>)>,
}

impl Network {
    /// Starts a pool and runs it until all peers are alive. Every node bids for [`ADDRESS`].
    pub fn settled(size: usize, seed: u64) -> Self {
        let (agents, random) = ((0..size).map(|_| None).collect(), fastrand::Rng::with_seed(seed));
        let (cut_off, loss_percent, bytes_sent, recording) = Default::default();
        let mut network = Self {
            agents,
            cut_off,
            random,
            now: Instant::now(),
            loss_percent,
            blocked: Vec::new(),
            bytes_sent,
            recording,
        };
        (0..size).for_each(|node| network.restart(node));
        network.run(Duration::from_secs(6));
        assert!(network.is_fully_connected());
        network
    }

    pub fn restart(&mut self, node: usize) {
        let protocol = PeerProtocol::new(name(node), keys(KEY), self.random.u64(..), self.now);
        let peers = (0..self.agents.len()).filter(|&other| other != node);
        let peers = peers.map(|other| (name(other), vec![ip(other)])).collect();
        let own = LocalState { peers, shortfalls: [(ADDRESS, 0)].into(), ..LocalState::default() };
        self.agents[node] = Some(Agent { protocol, own, view: View::default(), due: None });
        self.change(node, |_| {});
    }

    pub fn stop(&mut self, node: usize) {
        self.agents[node] = None;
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
        let mut receivers = BTreeSet::new();
        for action in std::mem::take(&mut agent.protocol.actions) {
            let (Action::Send(to, _) | Action::TcpProbe(_, to)) = action;
            let to = (0..self.agents.len()).find(|&other| ip(other) == to).unwrap();
            let arrives = self.cut_off.contains(&node) == self.cut_off.contains(&to)
                && self.random.u8(..100) >= self.loss_percent;
            self.bytes_sent += if matches!(action, Action::TcpProbe(..)) { SYN_BYTES } else { 0 };
            match action {
                Action::TcpProbe(peer, _) if arrives => self.protocol(node).kernel_answered(peer),
                Action::TcpProbe(..) => {}
                Action::Send(_, datagram) => {
                    self.bytes_sent += HEADER_BYTES + datagram.len();
                    let arrives = arrives && !self.blocked.contains(&(node, to));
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
}
