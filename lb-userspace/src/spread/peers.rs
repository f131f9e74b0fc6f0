//! Keeps the peers' offers, and decides how far each is trusted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use lb_common::{Address, OfferKey, Spread, StoredOffer};

use super::{Endpoints, Grade, Keeps, Offer, OwnPort, seed_of};
use crate::{cluster::Name, datapath::PinnedStore};

/// A peer that has just appeared is a newcomer for this long, in which it hears from all the
/// others.
const NEWCOMER_PERIOD: Duration = Duration::from_secs(2);
/// How long a peer without an agent gets new connections. This is long enough for a restart. It is
/// limited because nothing updates the peer's maps meanwhile.
const ABSENCE_GRACE: Duration = Duration::from_secs(30);

/// What the pool knows of a peer whose node is up.
pub struct PeerOffers<'a> {
    pub name: &'a Name,
    /// `None` until the peer is heard.
    pub offers: Option<&'a Arc<[Offer]>>,
    pub has_agent: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Presence {
    Alive,
    /// Its agent is away, and its offers count until this time.
    Away(Instant),
    LongAway,
}

struct Peer {
    name: Name,
    /// `None` until the peer is heard.
    offers: Option<Arc<[Offer]>>,
    presence: Presence,
    is_newcomer_until: Option<Instant>,
}

/// The pool's other nodes and their offers. The methods identify a peer by the hash of its name.
pub struct Peers {
    peers: BTreeMap<u32, Peer>,
    /// The offers are pinned, because a new agent may have to wait for a peer whose agent is
    /// restarting too, and must keep that peer's connections meanwhile.
    offers: PinnedStore<OfferKey, StoredOffer>,
}

impl Peers {
    pub fn new(offers: PinnedStore<OfferKey, StoredOffer>) -> Self {
        Self { peers: BTreeMap::new(), offers }
    }

    /// Returns whether anything has changed, which includes a timer that has run out.
    pub fn update<'a>(
        &mut self,
        peers: impl Iterator<Item = PeerOffers<'a>>,
        now: Instant,
    ) -> bool {
        let mut old = std::mem::take(&mut self.peers);
        let mut has_changed = old.is_empty() && !self.offers.entries().is_empty();
        for PeerOffers { name, offers, has_agent } in peers {
            let seed = seed_of(name.as_str());
            let earlier = old.remove(&seed);
            let peer = Peer {
                name: name.clone(),
                offers: offers.cloned(),
                presence: match earlier.as_ref().map(|earlier| earlier.presence) {
                    _ if has_agent => Presence::Alive,
                    None | Some(Presence::Alive) => Presence::Away(now + ABSENCE_GRACE),
                    Some(Presence::Away(until)) if now < until => Presence::Away(until),
                    Some(_) => Presence::LongAway,
                },
                is_newcomer_until: earlier
                    .as_ref()
                    .and_then(|earlier| earlier.is_newcomer_until)
                    .filter(|&until| now < until),
            };
            has_changed |= earlier.is_none_or(|earlier| {
                (earlier.presence, earlier.is_newcomer_until, &earlier.offers)
                    != (peer.presence, peer.is_newcomer_until, &peer.offers)
            });
            self.peers.insert(seed, peer);
        }
        has_changed |= !old.is_empty();
        if has_changed {
            self.store_offers(now);
        }
        has_changed
    }

    fn store_offers(&mut self, now: Instant) {
        let (stored, mut offers) = (self.offers.entries(), BTreeMap::new());
        let known = self.nodes_with_offers();
        for (&node, peer) in &mut self.peers {
            if let Some(heard) = &peer.offers {
                if !known.contains(&node) && !heard.is_empty() {
                    peer.is_newcomer_until = Some(now + NEWCOMER_PERIOD);
                }
                let ports = heard.iter().flat_map(Offer::stored).take(Spread::MAX_FRONTENDS);
                offers.extend(ports.map(|(frontend, offer)| (OfferKey { frontend, node }, offer)));
            }
        }
        let is_unheard = |node| self.peers.get(&node).is_some_and(|peer| peer.offers.is_none());
        offers.extend(stored.iter().filter(|(key, _)| is_unheard(key.node)));
        self.offers.set_all(&offers);
    }

    fn nodes_with_offers(&self) -> BTreeSet<u32> {
        self.offers.entries().keys().map(|key| key.node).collect()
    }

    /// When [`Self::update`] must next be called.
    pub fn next_timer(&self) -> Option<Instant> {
        let timers = self.peers.values().flat_map(|peer| match peer.presence {
            Presence::Away(until) => [Some(until), peer.is_newcomer_until],
            _ => [None, peer.is_newcomer_until],
        });
        timers.flatten().min()
    }

    /// Splits the peers that have not been heard into those whose offers a previous agent has left,
    /// and those of which nothing is known.
    pub fn unheard(&self) -> (BTreeSet<Name>, Vec<u32>) {
        let known = self.nodes_with_offers();
        let unheard = self.peers.iter().filter(|(_, peer)| peer.offers.is_none());
        let (awaited, unknown): (Vec<_>, Vec<_>) =
            unheard.partition(|(seed, _)| known.contains(seed));
        (
            awaited.iter().map(|(_, peer)| peer.name.clone()).collect(),
            unknown.iter().map(|(seed, _)| **seed).collect(),
        )
    }

    pub fn name_of(&self, seed: u32) -> Option<&Name> {
        self.peers.get(&seed).map(|peer| &peer.name)
    }

    pub fn offers_for(&self, &frontend: &Address) -> impl Iterator<Item = (u32, &StoredOffer)> {
        let all = OfferKey { frontend, node: 0 }..=OfferKey { frontend, node: u32::MAX };
        self.offers.entries().range(all).map(|(key, offer)| (key.node, offer))
    }

    /// A peer is a newcomer for [`NEWCOMER_PERIOD`]. It also stays one while it knows nothing of a
    /// node that offers the frontend and has no agent to send it that offer.
    pub fn is_newcomer(&self, seed: u32, frontend: &Address) -> bool {
        let Some(peer) = self.peers.get(&seed) else { return true };
        let is_missed = |&node: &u32| {
            self.offers.entries().contains_key(&OfferKey { frontend: *frontend, node })
                && self.peers.get(&node).is_some_and(|other| other.presence != Presence::Alive)
        };
        let first_offer = peer.offers.as_ref().and_then(|offers| offers.first());
        peer.is_newcomer_until.is_some()
            || first_offer.is_some_and(|offer| offer.unheard.iter().any(is_missed))
    }

    /// The offer of a peer without an agent may be out of date. Once that is likely, the peer keeps
    /// its flows, and gets new ones only as a last resort under a Local policy, where no other node
    /// may use its endpoints.
    pub fn endpoints_of(&self, seed: u32, offer: &StoredOffer, port: &OwnPort) -> Endpoints {
        let offered = Endpoints::from_stored(offer.grade, offer.weight, offer.keeps);
        let keeps = match self.peers.get(&seed).map(|peer| peer.presence) {
            Some(Presence::Alive) => return offered,
            _ if port.service.is_some() && !port.absent_peers_with_endpoints.contains(&seed) => {
                Keeps::Nothing
            }
            Some(Presence::Away(_)) => return offered,
            _ => offered.keeps.min(Keeps::Flows),
        };
        let is_last_resort = port.is_local && keeps != Keeps::Nothing;
        let at_best = if is_last_resort { Grade::Ejected } else { Grade::None };
        Endpoints { grade: offered.grade.max(at_best), keeps, ..offered }
    }
}
