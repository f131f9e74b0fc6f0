//! Connects the cluster state to the peers: their reports come in, and this node's goes out.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    path::PathBuf,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use lb_common::Address;
use tracing::{error, info, warn};

use crate::{
    admin::control::{Holder, PeerStatus, PoolStatus},
    cluster::{Contact, Name, Node, Observation, PeerReport, PodReport, Problem, State},
    datapath::Element,
    network::Network,
    peers::{
        Interface, Leases, Link, LocalState, MAX_NEARBY_PEERS, Mac, PeerState, PeersWithoutPool,
        ReportExpiry, View, show_mac,
    },
    plan::Planner,
    spread::{PeerOffers, Place, Spreader},
};

/// The peers' thread lists the peers within this time, unless it lacks its port or its key.
const PEERS_START_TIME: Duration = Duration::from_secs(3);
const MAX_PEERS: usize = 250;
/// A cordoned or leaving node adds this to its shortfall for each address, which measures the
/// traffic that the node could not serve there. The node then loses the election to any node that
/// serves the address equally well, and still holds an address that no other node would serve.
const CORDON_SHORTFALL: u16 = 1;

#[derive(Clone)]
pub struct Settings {
    /// `None` with peers off. Only a node that is alone in its pool then holds addresses.
    pub key_file: Option<PathBuf>,
    pub port: u16,
    pub without_pool: PeersWithoutPool,
}

pub struct Pool {
    pub link: Link,
    node: Name,
    key_file: Option<PathBuf>,
    without_pool: PeersWithoutPool,
    /// The ranges that the pool announces, as of the last [`Self::new_places`].
    announce_ranges: Vec<IpNet>,
    view: View,
    /// For each peer, when its report expires, and the report that the cluster state has now.
    expiries: BTreeMap<Name, (ReportExpiry, Option<PeerReport>)>,
    /// A problem for each Service that has more addresses than can be announced.
    pub left_out: Vec<Problem>,
    is_too_large: bool,
    /// When the list of peers given to the peers' thread last stopped being empty. `None` while
    /// that list is empty.
    has_peers_since: Option<Instant>,
    /// Whether what this node tells its peers may have changed.
    has_news: bool,
    /// Whether the holders have changed since nftables was last told of them.
    has_new_holders: bool,
    /// Whether `view` has changes that are not in the history yet.
    is_view_unrecorded: bool,
}

impl Pool {
    pub fn start(node: &Name, settings: Settings, leases: Leases) -> anyhow::Result<Self> {
        let Settings { key_file, port, without_pool } = settings;
        let link = Link::start(node.clone(), key_file.as_deref(), port, leases)?;
        let view = link.view.borrow().clone();
        Ok(Self {
            link,
            node: node.clone(),
            key_file,
            without_pool,
            announce_ranges: Vec::new(),
            view,
            expiries: BTreeMap::new(),
            left_out: Vec::new(),
            is_too_large: false,
            has_peers_since: None,
            has_news: true,
            has_new_holders: false,
            is_view_unrecorded: true,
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
            self.expiries.entry(name.clone()).and_modify(|(expiry, _)| expiry.note_new_state());
        }
        for (&ip, mac) in &view.conflicts {
            if !self.view.conflicts.contains_key(&ip) {
                error!("{}", conflict_warning(&view, ip, mac));
            }
        }
        for ip in self.view.conflicts.keys().filter(|ip| !view.conflicts.contains_key(ip)) {
            info!("this node no longer sees another device answer for {ip}");
        }
        self.has_new_holders |= view.holders != self.view.holders;
        self.is_view_unrecorded |= view != self.view;
        self.view = view;
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    /// Returns the view if it has changed since the last call.
    pub fn take_unrecorded_view(&mut self) -> Option<&View> {
        std::mem::take(&mut self.is_view_unrecorded).then_some(&self.view)
    }

    /// Returns whether [`Self::elements`] may have changed since the last call.
    pub fn take_new_holders(&mut self) -> bool {
        std::mem::take(&mut self.has_new_holders)
    }

    /// The nftables elements that make the held addresses answer pings and refuse unserved ports.
    pub fn elements(&self, network: &Network) -> impl Iterator<Item = Element> {
        let held = self.view.holders.iter().filter(|(_, node)| node.as_ref() == Some(&self.node));
        let held = held.filter_map(|(&ip, _)| Some((ip, Interface::facing(ip, network)?.own_ip)));
        held.flat_map(|(ip, own_ip)| [Element::HeldAddress(ip), Element::PingTarget(ip, own_ip)])
    }

    pub fn note_contact(&mut self, contact: Contact) {
        for (name, (expiry, _)) in &mut self.expiries {
            let state = self.view.peers.get(name).map(|peer| peer.state);
            expiry.note_contact(state.unwrap_or(PeerState::Unheard), contact);
        }
    }

    pub fn known_peers(&self) -> BTreeSet<Name> {
        let known =
            self.expiries.iter().filter(|(_, (expiry, _))| expiry.is_known && !expiry.has_expired);
        known.map(|(name, _)| name.clone()).collect()
    }

    /// Gives the state each peer's current report. Returns whether any has changed.
    pub fn apply_reports(
        &mut self,
        planner: &Planner,
        state: &mut State,
        dirty: &mut BTreeSet<Address>,
    ) -> bool {
        let names: BTreeSet<_> =
            self.nodes(planner, state).iter().map(|n| n.name.clone()).collect();
        let gone = self.expiries.extract_if(.., |name, _| !names.contains(name));
        let mut changes: Vec<_> = gone.map(|(name, _)| (name, None)).collect();
        for name in names {
            let (expiry, report) = self.expiries.entry(name.clone()).or_default();
            expiry.is_known |= state.known_peers().contains(&name);
            if state.objects_predate_reboot() {
                expiry.note_reboot();
            }
            if std::mem::replace(report, expiry.current_report(self.view.peers.get(&name)))
                != *report
            {
                changes.push((name, report.clone()));
            }
        }
        let alive = self.view.peers.iter().filter(|(_, peer)| peer.state == PeerState::Alive);
        let assignments = alive.map(|(name, peer)| (name.clone(), peer.assignments.clone()));
        self.has_news |= state.set_peers_assignments(assignments.collect(), dirty);
        let has_changed = !changes.is_empty();
        if has_changed {
            state.note(Observation::Peers(changes), dirty);
        }
        has_changed
    }

    pub fn note_news(&mut self) {
        self.has_news = true;
    }

    /// Returns the addresses that this node could hold, each with its device, if they may have
    /// changed.
    pub fn new_places(
        &mut self,
        planner: &Planner,
        state: &State,
        network: &Network,
        inherited: impl Iterator<Item = IpAddr>,
    ) -> Option<BTreeMap<IpAddr, Place>> {
        if !self.has_news {
            return None;
        }
        // A node that does not know its peers cannot tell whether one of them holds an address.
        let knows_its_pool = !self.is_too_large && state.node(state.own_node().as_str()).is_some();
        let place = |ip| {
            let Interface { device, mac, own_ip, .. } = Interface::facing(ip, network)?;
            knows_its_pool.then_some(Place { device, mac, node_ip: own_ip })
        };
        self.announce_ranges = planner.announced_ranges(state);
        let (ips, left_out) =
            planner.announceable(state, &self.announce_ranges, |ip| place(ip).is_some());
        for problem in left_out.iter().filter(|problem| !self.left_out.contains(problem)) {
            error!("{problem}");
        }
        self.left_out = left_out;
        Some(ips.into_iter().chain(inherited).filter_map(|ip| Some((ip, place(ip)?))).collect())
    }

    /// The peers that can be handed connections, each with its offers if it has been heard.
    pub fn offers_of_peers(&self) -> impl Iterator<Item = PeerOffers<'_>> {
        self.expiries.keys().filter_map(|name| {
            let state = self.state_of(name.as_str()).unwrap_or(PeerState::Unheard);
            let heard = self.view.peers.get(name).filter(|_| state != PeerState::Unheard);
            let (offers, has_agent) = (heard.map(|peer| &peer.offers), state == PeerState::Alive);
            (state != PeerState::Dead).then_some(PeerOffers { name, offers, has_agent })
        })
    }

    /// Tells the peers of this node's pods and of the addresses that it could hold. Call it only
    /// once the maps serve those addresses. `spreader` is `None` if this node can serve no outside
    /// client.
    pub fn publish_news(
        &mut self,
        planner: &Planner,
        state: &State,
        network: &Network,
        spreader: Option<&Spreader>,
    ) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let mut nodes = self.nodes(planner, state);
        if self.takes_only_nearby_peers(planner, state) {
            // Nodes outside this node's subnets may be behind a slow or metered link. A known peer
            // stays, so that it is not forgotten while this node's own device has no address.
            nodes.retain(|node| {
                state.known_peers().contains(&node.name)
                    || node
                        .addresses
                        .iter()
                        .any(|&ip| network.device_on_the_subnet_of(ip).is_some())
            });
        }
        let since = self.has_peers_since.unwrap_or_else(Instant::now);
        self.has_peers_since = (!nodes.is_empty()).then_some(since);
        let report = if nodes.is_empty() { PodReport::default() } else { state.report() };
        let peers = nodes.into_iter().map(|node| {
            let mut addresses = node.addresses.to_vec();
            addresses.sort_by_key(|&ip| network.device_on_the_subnet_of(ip).is_none());
            (node.name.clone(), addresses)
        });
        let peers = peers.collect();
        let mut shortfalls = spreader.map(Spreader::shortfalls).unwrap_or_default();
        let place = |ip| Interface::facing(ip, network).filter(|_| spreader.is_some());
        let own = state.node(state.own_node().as_str());
        if own.is_some_and(|own| own.is_cordoned || own.is_leaving) {
            shortfalls.values_mut().for_each(|sum| *sum = sum.saturating_add(CORDON_SHORTFALL));
        }
        let subnets = network.devices.iter().flat_map(|device| &device.addresses);
        let subnets =
            subnets.filter_map(|&net| Some((net, Interface::facing(net.addr(), network)?)));
        let places = shortfalls.keys().filter_map(|&ip| Some((ip, place(ip)?))).collect();
        self.link.set_own(LocalState {
            peers,
            report: report.into(),
            shortfalls,
            places,
            subnets: subnets.collect(),
            offers: spreader.map(Spreader::own_offers).unwrap_or_default(),
            awaited: spreader.map(Spreader::awaited_peers).unwrap_or_default(),
            assignments: state.assignments().for_peers(),
        });
    }

    fn takes_only_nearby_peers(&self, planner: &Planner, state: &State) -> bool {
        let own = state.node(state.own_node().as_str());
        self.without_pool == PeersWithoutPool::Nearby
            && own.is_none_or(|own| planner.topology.pool_of(own).is_none())
    }

    /// The other nodes of this pool. All nodes that have no pool count as one pool.
    fn nodes<'a>(&mut self, planner: &Planner, state: &'a State) -> Vec<&'a Node> {
        let Some(own) = state.node(state.own_node().as_str()) else { return Vec::new() };
        let pool_of = |node| planner.topology.pool_of(node);
        let peers =
            state.nodes().filter(|node| node.name != own.name && pool_of(node) == pool_of(own));
        let is_nearby = self.takes_only_nearby_peers(planner, state);
        let limit = match (self.has_peers_on(), is_nearby) {
            (false, _) => 0,
            (true, true) => MAX_NEARBY_PEERS,
            (true, false) => MAX_PEERS,
        };
        let peers: Vec<_> = peers.take(limit + 1).collect();
        let was_too_large = std::mem::replace(&mut self.is_too_large, peers.len() > limit);
        if self.is_too_large && !was_too_large && limit == MAX_PEERS {
            warn!("this node has over {MAX_PEERS} peers, so it talks to none; split its pool");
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

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let conflicts = self.view.conflicts.iter();
        let conflicts = conflicts.map(|(&ip, mac)| conflict_warning(&self.view, ip, mac));
        self.missing_key_warning().into_iter().chain(conflicts)
    }

    /// Says why this agent talks to none of its pool's other nodes, if there are any.
    pub fn why_alone(&self) -> Option<String> {
        let is_deaf = self.view.peers.is_empty()
            && self.has_peers_since.is_some_and(|since| since.elapsed() > PEERS_START_TIME);
        self.missing_key_warning().or_else(|| {
            let cause = match self.is_too_large && self.has_peers_on() {
                true => "there are too many; put the nodes into pools, or into smaller ones",
                false if is_deaf => "it cannot listen on --peer-port, or cannot use its key",
                false => return None,
            };
            Some(format!("the agent talks to no other node, because {cause}"))
        })
    }

    /// The Job that creates the key can be stuck, for example for lack of the image on its node.
    fn missing_key_warning(&self) -> Option<String> {
        let Some(key_file) = &self.key_file else {
            let text = "the pool has several nodes, so its addresses are not announced without --peer-key-file";
            return (self.is_too_large && !self.announce_ranges.is_empty()).then(|| text.into());
        };
        let path = key_file.display();
        let advice = "in a cluster, look at the Job nearside-peer-key";
        (!key_file.exists()).then(|| format!("the peers' key {path} is missing; {advice}"))
    }

    pub fn has_peers_on(&self) -> bool {
        self.key_file.is_some()
    }

    /// Whether there is anything to show of peers or addresses.
    pub fn is_in_use(&self) -> bool {
        self.has_peers_on() || !self.view.holders.is_empty()
    }

    pub fn status(&self) -> PoolStatus {
        let peers = self.view.peers.iter().map(|(name, peer)| PeerStatus {
            node: name.to_string(),
            address: peer.address,
            state: peer.state,
            is_trusted: self.expiries.get(name).is_some_and(|(expiry, _)| !expiry.has_expired),
            pods: peer.report.pods.values().filter(|ips| !ips.is_empty()).count(),
        });
        PoolStatus {
            peers: peers.collect(),
            addresses: self.view.holders.keys().filter_map(|&ip| self.holder_of(ip)).collect(),
            rejected: self.link.rejections().map(|(cause, count)| (cause.into(), count)).into(),
        }
    }
}

fn conflict_warning(view: &View, ip: IpAddr, mac: &Mac) -> String {
    let mac = show_mac(mac);
    let outcome = match view.holders.get(&ip) {
        Some(Some(_)) => {
            "the pool had the address first and keeps it, but clients may reach either"
        }
        _ => "the pool does not announce the address until that device stops",
    };
    format!("another device, {mac}, answers for {ip}; {outcome}")
}
