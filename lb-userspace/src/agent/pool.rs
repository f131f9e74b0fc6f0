//! Joins the cluster state to the pool's other agents.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
};

use ipnet::IpNet;
use lb_common::Address;
use tracing::{error, info, warn};

use super::credence::{Contact, Credence};
use crate::{
    announce::Place,
    cluster::{Finding, Name, Node, Problem, State, Word},
    control::{Holder, PeerStatus, PoolStatus},
    network::Network,
    peers::{Link, Own, PeerState, View},
    plan::Planner,
};

const MOST_PEERS: usize = 250;

pub struct Settings {
    pub key_file: PathBuf,
    pub port: u16,
    pub announce_ranges: Vec<IpNet>,
}

pub struct Pool {
    pub link: Link,
    announce_ranges: Vec<IpNet>,
    view: View,
    /// Each with what the state has been told of it.
    credences: BTreeMap<Name, (Credence, Option<Word>)>,
    /// Services with more addresses than are announced.
    pub left_out: Vec<Problem>,
    is_too_large: bool,
}

impl Pool {
    pub fn start(node: &Name, settings: Settings) -> anyhow::Result<Self> {
        let Settings { key_file, port, announce_ranges } = settings;
        let link = Link::start(node.clone(), &key_file, port)?;
        Ok(Self {
            link,
            announce_ranges,
            view: View::default(),
            credences: BTreeMap::new(),
            left_out: Vec::new(),
            is_too_large: false,
        })
    }

    pub fn take_view(&mut self) {
        let view = self.link.view.borrow_and_update().clone();
        for (name, peer) in &view.peers {
            let before = self.view.peers.get(name).map_or(PeerState::Unheard, |peer| peer.state);
            match peer.state {
                same if same == before => continue,
                PeerState::Alive => info!("peer {name} is alive"),
                PeerState::Agentless => {
                    warn!("peer {name} has no agent; its endpoints stay in use")
                }
                PeerState::Dead => warn!("peer {name} is dead; its pods are taken out"),
                PeerState::Unheard => {}
            }
            self.credences
                .entry(name.clone())
                .and_modify(|(credence, _)| credence.note_new_state());
        }
        self.view = view;
    }

    pub fn cluster_heard(&mut self, contact: Contact) {
        for (name, (credence, _)) in &mut self.credences {
            let state = self.view.peers.get(name).map(|peer| peer.state);
            credence.note_contact(state.unwrap_or(PeerState::Unheard), contact);
        }
    }

    pub fn acquaintances(&self) -> BTreeSet<Name> {
        let known = self
            .credences
            .iter()
            .filter(|(_, (credence, _))| credence.is_acquainted && !credence.has_lapsed);
        known.map(|(name, _)| name.clone()).collect()
    }

    /// Gives the state what stands for each peer. True if that has changed.
    pub fn inform(
        &mut self,
        planner: &Planner,
        state: &mut State,
        touched: &mut BTreeSet<Address>,
    ) -> bool {
        let names: BTreeSet<_> =
            self.nodes(planner, state).iter().map(|n| n.name.clone()).collect();
        let gone = self.credences.extract_if(.., |name, _| !names.contains(name));
        let mut changes: Vec<_> = gone.map(|(name, _)| (name, None)).collect();
        for name in names {
            let (credence, word) = self.credences.entry(name.clone()).or_default();
            credence.is_acquainted |= state.acquaintances().contains(&name);
            if state.has_rebooted() {
                credence.note_reboot();
            }
            if std::mem::replace(word, credence.word(self.view.peers.get(&name))) != *word {
                changes.push((name, word.clone()));
            }
        }
        let has_changed = !changes.is_empty();
        if has_changed {
            state.note(Finding::Peers(changes), touched);
        }
        has_changed
    }

    /// Tells the pool what this node has. Call it once the maps serve that.
    pub fn publish(
        &mut self,
        planner: &Planner,
        state: &State,
        network: &Network,
        takes_outside_clients: bool,
    ) {
        let peers = self.nodes(planner, state).into_iter().map(|node| {
            let mut addresses = node.addresses.to_vec();
            addresses.sort_by_key(|&ip| network.device_on_the_subnet_of(ip).is_none());
            (node.name.clone(), addresses)
        });
        let peers = peers.collect();
        // With no view of its pool, a node cannot know that no other one answers.
        let knows_its_pool = !self.is_too_large && state.node(state.own_node().as_str()).is_some();
        let place = |ip| {
            let device = network.device_on_the_subnet_of(ip);
            let device = device.filter(|_| knows_its_pool && takes_outside_clients)?;
            Some(Place { device: device.index, mac: device.mac? })
        };
        let (shortfalls, left_out) =
            planner.announceable(state, &self.announce_ranges, |ip| place(ip).is_some());
        for problem in left_out.iter().filter(|problem| !self.left_out.contains(problem)) {
            error!("{problem}");
        }
        self.left_out = left_out;
        let places = shortfalls.keys().filter_map(|&ip| Some((ip, place(ip)?))).collect();
        self.link.set_own(Own { peers, report: state.report().into(), shortfalls, places });
    }

    /// Nodes without a pool count as one.
    fn nodes<'a>(&mut self, planner: &Planner, state: &'a State) -> Vec<&'a Node> {
        let Some(own) = state.node(state.own_node().as_str()) else { return Vec::new() };
        let pool_of = |node| planner.topology.pool_of(node);
        let peers =
            state.nodes().filter(|node| node.name != own.name && pool_of(node) == pool_of(own));
        let peers: Vec<_> = peers.take(MOST_PEERS + 1).collect();
        if !std::mem::replace(&mut self.is_too_large, peers.len() > MOST_PEERS) && self.is_too_large
        {
            error!("this node has over {MOST_PEERS} peers, so it talks to none; split its pool");
        }
        if self.is_too_large { Vec::new() } else { peers }
    }

    pub fn state_of(&self, node: &str) -> Option<PeerState> {
        self.view.peers.get(node).map(|peer| peer.state)
    }

    /// `None` if the address is not one that the pool announces.
    pub fn holder_of(&self, ip: IpAddr) -> Option<Holder> {
        let node = self.view.holders.get(&ip).cloned().flatten().map(|name| name.to_string());
        let is_ours =
            node.is_some() || self.announce_ranges.iter().any(|range| range.contains(&ip));
        is_ours.then_some(Holder { address: ip, node })
    }

    pub fn status(&self) -> PoolStatus {
        let peers = self.view.peers.iter().map(|(name, peer)| PeerStatus {
            node: name.to_string(),
            address: peer.address,
            state: peer.state,
            is_heeded: self.credences.get(name).is_some_and(|(credence, _)| !credence.has_lapsed),
            pods: peer.report.pods.values().filter(|ips| !ips.is_empty()).count(),
        });
        PoolStatus {
            peers: peers.collect(),
            addresses: self.view.holders.keys().filter_map(|&ip| self.holder_of(ip)).collect(),
            rejected: self.link.rejections().map(|(cause, count)| (cause.into(), count)).into(),
        }
    }
}
