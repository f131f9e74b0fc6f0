//! Which node answers for each outside address. Every agent works it out from the same records.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use super::wire::{self, Bid, NodeId, Record};

/// A node that has just got its link may not have heard yet from the one that holds an address.
const HOLD_OFF: Duration = Duration::from_secs(2);
/// Long enough, after a partition, for the holders on both sides to have met.
const STANDING_LAG: Duration = Duration::from_secs(3);

/// The node that serves most of what is at the address wins. Among equals a holder keeps it, and of
/// two holders the one from the larger side of a partition.
pub fn winners<'a>(
    records: impl Iterator<Item = (NodeId, &'a Record)>,
) -> BTreeMap<IpAddr, (NodeId, Bid)> {
    let mut best = BTreeMap::new();
    for (node, record) in records {
        for &bid in &record.bids {
            let standing = bid.is_held.then_some(record.standing);
            let rank = (Reverse(bid.shortfall), standing, rendezvous_hash(node, bid.ip), node);
            let entry = best.entry(bid.ip).or_insert((rank, bid));
            if rank > entry.0 {
                *entry = (rank, bid);
            }
        }
    }
    best.into_iter().map(|(ip, ((.., node), bid))| (ip, (node, bid))).collect()
}

/// Spreads the addresses over the nodes.
fn rendezvous_hash(node: NodeId, ip: IpAddr) -> [u8; 8] {
    let digest = ring::digest::digest(&ring::digest::SHA256, &wire::encode(&(node, ip)));
    digest.as_ref().first_chunk().copied().unwrap_or_default()
}

/// This node's part in the election.
#[derive(Default)]
pub struct Candidacy {
    /// Each address with its shortfall, and since when it has been wanted.
    wanted: BTreeMap<IpAddr, (u16, Instant)>,
    standing: u16,
    grown_at: Option<Instant>,
    /// When time alone will change the outcome.
    pub due: Option<Instant>,
}

impl Candidacy {
    pub fn want(&mut self, shortfalls: &BTreeMap<IpAddr, u16>, now: Instant) {
        let since = |ip| self.wanted.get(ip).map_or(now, |&(_, since)| since);
        self.wanted = shortfalls.iter().map(|(ip, &lack)| (*ip, (lack, since(ip)))).collect();
    }

    /// This node's next record, given its last one and those of the peers that are alive.
    pub fn stand(
        &mut self,
        (node, last): (NodeId, &Record),
        alive: &[(NodeId, &Record)],
        is_pool_whole: bool,
        now: Instant,
    ) -> Record {
        let holds = |ip| last.bids.iter().any(|bid| bid.ip == ip && bid.is_held);
        let has_bid = |ip| last.bids.iter().any(|bid| bid.ip == ip);
        self.follow_company(alive.len() as u16, last.bids.iter().any(|bid| bid.is_held), now);
        self.due = self.grown_at.map(|at| at + STANDING_LAG);
        let mut bids = Vec::new();
        for (&ip, &(shortfall, since)) in &self.wanted {
            match is_pool_whole || has_bid(ip) || since + HOLD_OFF <= now {
                true => bids.push(Bid { ip, shortfall, is_held: holds(ip) }),
                false => self.due = self.due.into_iter().chain([since + HOLD_OFF]).min(),
            }
        }
        let mut next = Record { report: last.report.clone(), bids, standing: self.standing };
        let winners = winners(alive.iter().copied().chain([(node, &next)]));
        for bid in &mut next.bids {
            bid.is_held = winners.get(&bid.ip).is_some_and(|&(winner, _)| winner == node);
        }
        // Or every change in the pool would have every node send its record.
        if next.bids.iter().all(|bid| !bid.is_held) {
            next.standing = 0;
        }
        next
    }

    fn follow_company(&mut self, company: u16, is_holder: bool, now: Instant) {
        let lags = is_holder && company > self.standing;
        if !lags || *self.grown_at.get_or_insert(now) + STANDING_LAG <= now {
            (self.standing, self.grown_at) = (company, None);
        }
    }
}
