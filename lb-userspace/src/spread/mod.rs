//! Spreads the connections to a pool's address over the pool's nodes.
//!
//! Each node plans its own `ports` there, and tells its `peers` in an `offer` what its endpoints
//! can do for each. From the offers alone, `members` decides which nodes take new connections,
//! `table` hashes flows to them, and `writer` puts the result into the kernel. So the nodes agree
//! even while their copies of the cluster state differ.

mod members;
mod offer;
mod peers;
mod ports;
mod table;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::Hasher,
    io,
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::{Address, OfferKey, Protocol, Spread, StoredOffer};
use members::Member;
pub use offer::{Endpoints, Grade, Keeps, Mac, Offer, PortOffer};
pub use peers::PeerOffers;
use peers::Peers;
pub use ports::OwnPort;
use tracing::error;
use writer::Writer;

use crate::{
    cluster::Name,
    datapath::{PinnedStore, SpreadMaps, Table},
};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// This node's device on the subnet of an announced address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Place {
    pub device: u32,
    pub mac: Mac,
    pub node_ip: IpAddr,
}

pub struct Spreader {
    own_seed: u32,
    places: BTreeMap<IpAddr, Place>,
    ports: BTreeMap<Address, OwnPort>,
    /// The frontends that are spread. Any others are served by the node that gets their packets.
    admitted: Vec<Address>,
    /// The Services that have frontends that are not spread.
    left_out: BTreeSet<Name>,
    peers: Peers,
    writer: Writer,
    /// When the kernel must next be brought up to date.
    due: Option<Instant>,
    has_failed: bool,
}

/// The hash by which tables and offers name a node.
pub fn seed_of(name: &str) -> u32 {
    let mut hasher = fnv::FnvHasher::default();
    hasher.write(name.as_bytes());
    (hasher.finish() ^ hasher.finish() >> 32) as u32
}

impl Spreader {
    /// Creates a spreader that starts with the ports that a previous agent has left in the kernel.
    pub fn new(
        node: &Name,
        maps: SpreadMaps,
        offers: PinnedStore<OfferKey, StoredOffer>,
    ) -> io::Result<Self> {
        let writer = Writer::new(maps)?;
        Ok(Self {
            own_seed: seed_of(node.as_str()),
            places: BTreeMap::new(),
            ports: writer.inherited_ports(),
            admitted: Vec::new(),
            left_out: BTreeSet::new(),
            peers: Peers::new(offers),
            writer,
            due: Some(Instant::now()),
            has_failed: false,
        })
    }

    pub fn ports(&self) -> &BTreeMap<Address, OwnPort> {
        &self.ports
    }

    pub fn set_places(&mut self, places: BTreeMap<IpAddr, Place>) {
        if std::mem::replace(&mut self.places, places) != self.places {
            self.due = Some(Instant::now());
        }
    }

    /// Returns whether the frontend's plan has changed.
    pub fn set_port(&mut self, frontend: Address, port: Option<OwnPort>) -> bool {
        let has_changed = self.ports.get(&frontend) != port.as_ref();
        match port {
            Some(port) => self.ports.insert(frontend, port),
            None => self.ports.remove(&frontend),
        };
        self.due = has_changed.then(Instant::now).or(self.due);
        has_changed
    }

    /// Returns whether anything about the peers has changed.
    pub fn set_peers<'a>(&mut self, peers: impl Iterator<Item = PeerOffers<'a>>) -> bool {
        let now = Instant::now();
        let has_changed = self.peers.update(peers, now);
        self.due = has_changed.then_some(now).or(self.due);
        has_changed
    }

    /// The peers that have not been heard, and whose offers are those that a previous agent had.
    pub fn awaited_peers(&self) -> BTreeSet<Name> {
        self.peers.unheard().0
    }

    /// Returns an error message if some of a Service's frontends are not spread.
    pub fn complaint(&self, service: &Name) -> Option<String> {
        let (one, all) = (ports::MAX_PER_SERVICE, Spread::MAX_FRONTENDS);
        self.left_out.contains(service).then(|| {
            format!("Service {service}: not all of its frontends are spread over the pool: a Service gets {one}, and a pool {all}")
        })
    }

    fn spread_ports(&self) -> impl Iterator<Item = (&Address, &OwnPort, &Place)> {
        self.admitted.iter().filter_map(|frontend| {
            Some((frontend, self.ports.get(frontend)?, self.places.get(&frontend.ip_addr())?))
        })
    }

    pub fn own_offers(&self) -> Arc<[Offer]> {
        let mut offers = BTreeMap::new();
        for (frontend, port, &Place { mac, node_ip, .. }) in self.spread_ports() {
            let ip = frontend.ip_addr();
            let empty = || Offer { ip, node_ip, mac, ports: Vec::new(), unheard: Vec::new() };
            let protocol = Protocol::ALL.into_iter().find(|&known| frontend.has_protocol(known));
            let port = protocol.map(|protocol| PortOffer {
                number: frontend.port,
                protocol,
                endpoints: port.endpoints,
            });
            offers.entry(ip).or_insert_with(empty).ports.extend(port);
        }
        if let Some(mut first) = offers.first_entry() {
            first.get_mut().unheard = self.peers.unheard().1;
        }
        offers.into_values().collect()
    }

    /// Measures the traffic to each address that would go unserved if this node held it. Only a
    /// Local policy can leave any. A port counts 1 if every endpoint that this node can spread it
    /// to is ejected, and 2 if there is no ready one.
    pub fn shortfalls(&self) -> BTreeMap<IpAddr, u16> {
        let mut shortfalls = BTreeMap::from_iter(self.places.keys().map(|&ip| (ip, 0_u16)));
        for (frontend, port) in self.ports.iter().filter(|(_, port)| port.is_local) {
            let others = self.peers.offers_for(frontend);
            let others = others.map(|(seed, offer)| self.peers.endpoints_of(seed, offer, port));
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
        let others = self.peers.offers_for(frontend).filter_map(|(seed, offer)| {
            Some(Member {
                seed,
                number: self.writer.number_of(offer.mac).filter(|_| offer.mac != place.mac)?,
                mac: offer.mac,
                endpoints: self.peers.endpoints_of(seed, offer, port),
                is_newcomer: self.peers.is_newcomer(seed, frontend),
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
            (self.peers.name_of(contender.seed), f64::from(contender.weight) / total)
        };
        let mut shares = Vec::from_iter(contenders.iter().map(share));
        shares.sort_by_key(|&(name, _)| name);
        shares
    }

    /// When [`Self::set_peers`] and [`Self::write_if_due`] next have something to do.
    pub fn next_timer(&self) -> Option<Instant> {
        self.peers.next_timer().into_iter().chain(self.due).min()
    }

    pub fn write_if_due(&mut self, table: &mut Table) {
        let now = Instant::now();
        if self.due.is_none_or(|due| now < due) {
            return;
        }
        let reported = std::mem::take(&mut self.left_out);
        (self.admitted, self.left_out) = ports::admit(&self.ports);
        for complaint in self.left_out.difference(&reported).filter_map(|name| self.complaint(name))
        {
            error!("{complaint}");
        }
        let outcome = self.write(table);
        self.due = outcome.is_err().then_some(now + RETRY_INTERVAL);
        if let (false, Err(error)) =
            (std::mem::replace(&mut self.has_failed, outcome.is_err()), outcome)
        {
            error!("cannot update how connections are spread over the pool: {error}");
        }
    }

    fn write(&mut self, table: &mut Table) -> io::Result<()> {
        let neighbours = self.spread_ports().flat_map(|(frontend, _, place)| {
            self.peers.offers_for(frontend).map(|(_, offer)| {
                let ip = Address { ip: offer.node_ip, ..Address::default() }.ip_addr();
                ((offer.mac, place.device, ip.is_ipv4()), ip)
            })
        });
        self.writer.add_nodes(neighbours.collect(), table)?;
        let frontends = self.spread_ports().map(|(&frontend, port, place)| {
            (frontend, port.clone(), *place, self.members(&frontend, port, place))
        });
        self.writer.set_frontends(frontends.collect())
    }
}
