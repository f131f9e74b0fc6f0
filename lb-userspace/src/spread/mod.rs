//! Spreads the connections to a pool's address over the pool's nodes.
//!
//! Each node tells its peers what its own endpoints can do for each port there, in an `offer`. From
//! the offers alone, `members` decides which nodes take new connections, `table` hashes flows to
//! them, and `writer` puts the result into the kernel. So the nodes agree even while their copies of
//! the cluster state differ.

mod members;
mod offer;
mod table;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hasher,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::{Address, OfferKey, Protocol, Spread, StoredOffer};
use members::Member;
pub use offer::{Endpoints, Grade, Keeps, Mac, Offer, PortOffer};
use tracing::error;
use writer::Writer;

use crate::{
    cluster::Name,
    datapath::{PinnedStore, SpreadMaps, Table},
};

/// A peer that has just appeared is a newcomer for this long, in which it hears from all the others.
const NEWCOMER_PERIOD: Duration = Duration::from_secs(2);
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// This node's device on the subnet of an announced address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub device: u32,
    pub mac: Mac,
    pub node_ip: IpAddr,
}

/// The plan for one frontend at an announced address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OwnPort {
    pub endpoints: Endpoints,
    /// Whether the Service's external traffic policy is Local.
    pub is_local: bool,
    pub affinity_seconds: u32,
    pub hashes_clients: bool,
}

pub struct Spreader {
    own_seed: u32,
    places: BTreeMap<IpAddr, Place>,
    ports: BTreeMap<Address, OwnPort>,
    /// Each peer that is in use, by the hash of its name.
    peers: BTreeMap<u32, Peer>,
    /// The peers' offers. They are pinned, because a new agent may have to wait for a peer whose
    /// agent is restarting too, and must keep that peer's connections meanwhile.
    offers: PinnedStore<OfferKey, StoredOffer>,
    writer: Writer,
    /// When the kernel must next be brought up to date.
    due: Option<Instant>,
    has_failed: bool,
}

/// What the pool knows of a peer whose node is up.
pub struct PeerOffers<'a> {
    pub name: &'a Name,
    /// `None` until the peer is heard.
    pub offers: Option<&'a Arc<[Offer]>>,
    /// False once its agent has been away for so long that its endpoints may have changed.
    pub is_trusted: bool,
}

struct Peer {
    name: Name,
    /// `None` until the peer is heard.
    offers: Option<Arc<[Offer]>>,
    is_trusted: bool,
    is_newcomer_until: Option<Instant>,
}

fn seed_of(name: &Name) -> u32 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(name.as_str().as_bytes());
    (hasher.finish() ^ hasher.finish() >> 32) as u32
}

impl Spreader {
    pub fn new(
        node: &Name,
        maps: SpreadMaps,
        offers: PinnedStore<OfferKey, StoredOffer>,
    ) -> std::io::Result<Self> {
        Ok(Self {
            own_seed: seed_of(node),
            places: BTreeMap::new(),
            ports: BTreeMap::new(),
            peers: BTreeMap::new(),
            offers,
            writer: Writer::new(maps)?,
            due: Some(Instant::now()),
            has_failed: false,
        })
    }

    pub fn set_places(&mut self, places: BTreeMap<IpAddr, Place>) {
        if std::mem::replace(&mut self.places, places) != self.places {
            self.due = Some(Instant::now());
        }
    }

    /// Returns whether the frontend's plan has changed.
    pub fn set_port(&mut self, frontend: Address, port: Option<OwnPort>) -> bool {
        let old = match port {
            Some(port) => self.ports.insert(frontend, port),
            None => self.ports.remove(&frontend),
        };
        self.due = (old != port).then(Instant::now).or(self.due);
        old != port
    }

    /// Returns whether what any peer offers has changed.
    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = PeerOffers<'a>>) -> bool {
        let (mut old, now) = (std::mem::take(&mut self.peers), Instant::now());
        let (mut is_stale, mut has_changed) = (old.is_empty(), false);
        for PeerOffers { name, offers, is_trusted } in peers {
            let (seed, offers) = (seed_of(name), offers.cloned());
            let earlier = old.remove(&seed);
            let is_newcomer_until = earlier.as_ref().and_then(|peer| peer.is_newcomer_until);
            has_changed |= earlier.as_ref().is_some_and(|earlier| earlier.is_trusted != is_trusted);
            is_stale |= earlier.is_none_or(|earlier| earlier.offers != offers);
            self.peers
                .insert(seed, Peer { name: name.clone(), offers, is_trusted, is_newcomer_until });
        }
        has_changed |= (is_stale || !old.is_empty()) && self.store_offers(now);
        self.due = has_changed.then_some(now).or(self.due);
        has_changed
    }

    fn store_offers(&mut self, now: Instant) -> bool {
        let (stored, mut offers) = (self.offers.entries(), BTreeMap::new());
        for (&node, peer) in &mut self.peers {
            let mut earlier = stored.iter().filter(|(key, _)| key.node == node);
            let Some(heard) = &peer.offers else {
                offers.extend(earlier);
                continue;
            };
            if earlier.next().is_none() && !heard.is_empty() {
                peer.is_newcomer_until = Some(now + NEWCOMER_PERIOD);
            }
            let ports = heard.iter().flat_map(Offer::stored).take(Spread::MAX_FRONTENDS);
            offers.extend(ports.map(|(frontend, offer)| (OfferKey { frontend, node }, offer)));
        }
        let has_changed = offers != *stored;
        if has_changed {
            self.offers.set_all(&offers);
        }
        has_changed
    }

    /// The peers that have not been heard, and whose offers are those that a previous agent had.
    pub fn awaited_peers(&self) -> BTreeSet<Name> {
        let has_offers = |&seed: &u32| self.offers.entries().keys().any(|key| key.node == seed);
        let awaited =
            self.peers.iter().filter(|(seed, peer)| peer.offers.is_none() && has_offers(seed));
        awaited.map(|(_, peer)| peer.name.clone()).collect()
    }

    /// The frontends that are spread, in a fixed order. Any further ones are served by the node that
    /// gets their packets.
    fn spread_ports(&self) -> impl Iterator<Item = (&Address, &OwnPort, &Place)> {
        let placed = self.ports.iter().filter_map(|(frontend, port)| {
            Some((frontend, port, self.places.get(&frontend.ip_addr())?))
        });
        placed.take(Spread::MAX_FRONTENDS)
    }

    fn offers_for(&self, &frontend: &Address) -> impl Iterator<Item = (u32, &StoredOffer)> {
        let all = OfferKey { frontend, node: 0 }..=OfferKey { frontend, node: u32::MAX };
        self.offers.entries().range(all).map(|(key, offer)| (key.node, offer))
    }

    /// A peer that is no longer trusted keeps its connections. It gets new ones only as a last resort,
    /// under a policy that lets no other node reach its endpoints.
    fn endpoints_of(&self, seed: u32, offer: &StoredOffer, port: &OwnPort) -> Endpoints {
        let offered = Endpoints::from(offer);
        if self.peers.get(&seed).is_some_and(|peer| peer.is_trusted) {
            return offered;
        }
        let at_best = if port.is_local { Grade::Ejected } else { Grade::None };
        Endpoints {
            grade: offered.grade.max(at_best),
            keeps: offered.keeps.min(Keeps::Flows),
            ..offered
        }
    }

    pub fn own_offers(&self) -> Arc<[Offer]> {
        let mut offers = Vec::<Offer>::new();
        for (frontend, port, &Place { mac, node_ip, .. }) in self.spread_ports() {
            let ip = frontend.ip_addr();
            if offers.last().is_none_or(|last| last.ip != ip) {
                offers.push(Offer { ip, node_ip, mac, ports: Vec::new() });
            }
            let protocol = Protocol::ALL.into_iter().find(|&known| frontend.has_protocol(known));
            if let Some((offer, protocol)) = offers.last_mut().zip(protocol) {
                offer.ports.push(PortOffer {
                    number: frontend.port,
                    protocol,
                    endpoints: port.endpoints,
                });
            }
        }
        offers.into()
    }

    /// Measures the traffic to each address that would go unserved if this node held it. Only a
    /// Local policy can leave any. A port counts 1 if every endpoint that this node can spread it to
    /// is ejected, and 2 if there is no ready one.
    pub fn shortfalls(&self) -> BTreeMap<IpAddr, u16> {
        let mut shortfalls = BTreeMap::from_iter(self.places.keys().map(|&ip| (ip, 0_u16)));
        for (frontend, port) in self.ports.iter().filter(|(_, port)| port.is_local) {
            let others =
                self.offers_for(frontend).map(|(seed, offer)| self.endpoints_of(seed, offer, port));
            let shortfall = others.chain([port.endpoints]).map(|endpoints| match endpoints.grade {
                Grade::Ready => 0,
                Grade::Ejected => 1,
                Grade::Terminating | Grade::None => 2,
            });
            let shortfall = shortfall.min().unwrap_or_default();
            shortfalls
                .entry(frontend.ip_addr())
                .and_modify(|sum| *sum = sum.saturating_add(shortfall));
        }
        shortfalls
    }

    /// Lists the nodes that offer a frontend, with this one first.
    fn members(&self, frontend: &Address, port: &OwnPort, place: &Place) -> Vec<Member> {
        let own = Member {
            seed: self.own_seed,
            number: Spread::THIS_NODE,
            mac: place.mac,
            endpoints: port.endpoints,
            is_newcomer: false,
        };
        let others = self.offers_for(frontend).filter_map(|(seed, offer)| {
            Some(Member {
                seed,
                number: self.writer.number_of(offer.mac).filter(|_| offer.mac != place.mac)?,
                mac: offer.mac,
                endpoints: self.endpoints_of(seed, offer, port),
                is_newcomer: self.peers.get(&seed)?.is_newcomer_until.is_some(),
            })
        });
        [own].into_iter().chain(others).collect()
    }

    /// Each node's share of the new connections to a frontend. `None` stands for this node.
    pub fn shares(&self, frontend: &Address) -> Vec<(Option<&Name>, f64)> {
        let Some((_, port, place)) = self.spread_ports().find(|(spread, ..)| *spread == frontend)
        else {
            return Vec::new();
        };
        let mut contenders = members::contenders(&self.members(frontend, port, place));
        contenders.retain(|contender| contender.takes_new);
        let total: f64 = contenders.iter().map(|contender| f64::from(contender.weight)).sum();
        let share = |contender: &table::Contender| {
            let name = self.peers.get(&contender.seed).map(|peer| &peer.name);
            (name, f64::from(contender.weight) / total)
        };
        let mut shares = Vec::from_iter(contenders.iter().map(share));
        shares.sort_by_key(|&(name, _)| name);
        shares
    }

    /// When [`Self::write_if_due`] next has something to do.
    pub fn next_timer(&self) -> Option<Instant> {
        self.peers.values().filter_map(|peer| peer.is_newcomer_until).chain(self.due).min()
    }

    pub fn write_if_due(&mut self, table: &mut Table) {
        let now = Instant::now();
        if self.next_timer().is_none_or(|due| now < due) {
            return;
        }
        for peer in self.peers.values_mut() {
            peer.is_newcomer_until.take_if(|until| *until <= now);
        }
        let outcome = self.write(table);
        self.due = outcome.is_err().then_some(now + RETRY_INTERVAL);
        if let (false, Err(error)) =
            (std::mem::replace(&mut self.has_failed, outcome.is_err()), outcome)
        {
            error!("cannot update how connections are spread over the pool: {error}");
        }
    }

    fn write(&mut self, table: &mut Table) -> std::io::Result<()> {
        let neighbours = self.spread_ports().flat_map(|(frontend, _, place)| {
            self.offers_for(frontend).map(|(_, offer)| {
                let ip = Address { ip: offer.node_ip, ..Address::default() }.ip_addr();
                ((offer.mac, place.device, ip.is_ipv4()), ip)
            })
        });
        self.writer.add_nodes(neighbours.collect(), table)?;
        let frontends = self.spread_ports().map(|(&frontend, port, place)| {
            (frontend, *port, *place, self.members(&frontend, port, place))
        });
        self.writer.set_frontends(frontends.collect())
    }
}
