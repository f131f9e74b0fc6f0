//! Elects the node that answers for each outside address. There is no vote: every agent computes
//! the same result from the same records.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use super::wire::{self, Bid, NodeId, Record};

/// How long a node waits before it bids for a new address while some peer is not alive. A node
/// whose link has just come up may not have the current holder's record yet.
const HOLD_OFF: Duration = Duration::from_secs(2);
/// How long a holder waits before it reports a larger partition. When a partition heals, the
/// holders of both sides must compare the sizes that their sides had while they were apart.
const PARTITION_SIZE_DELAY: Duration = Duration::from_secs(3);
/// How long a node must outbid an alive holder before it takes the address. A node learns of a
/// change to its own endpoints first, and the holder's bid follows as soon as it has that node's
/// offer.
const TAKEOVER_DELAY: Duration = Duration::from_secs(1);

/// Returns the winning node and its bid for each address.
///
/// The lowest shortfall wins. Among equal bids the current holder wins, and among two holders the
/// one from the larger side of a partition. A hash breaks any remaining tie.
pub fn winners<'a>(
    records: impl Iterator<Item = (NodeId, &'a Record)>,
) -> BTreeMap<IpAddr, (NodeId, Bid)> {
    best_of(records, |_| true)
}

/// Returns the node that holds each address, or the one with the best bid if there are several.
pub fn holders<'a>(
    records: impl Iterator<Item = (NodeId, &'a Record)>,
) -> BTreeMap<IpAddr, NodeId> {
    best_of(records, |bid| bid.is_held).into_iter().map(|(ip, (node, _))| (ip, node)).collect()
}

fn best_of<'a>(
    records: impl Iterator<Item = (NodeId, &'a Record)>,
    counts: fn(&&Bid) -> bool,
) -> BTreeMap<IpAddr, (NodeId, Bid)> {
    let mut best = BTreeMap::new();
    for (node, record) in records {
        for &bid in record.bids.iter().filter(counts) {
            let partition_size = bid.is_held.then_some(record.partition_size);
            let rank =
                (Reverse(bid.shortfall), partition_size, rendezvous_hash(node, bid.ip), node);
            let entry = best.entry(bid.ip).or_insert((rank, bid));
            if rank > entry.0 {
                *entry = (rank, bid);
            }
        }
    }
    best.into_iter().map(|(ip, ((.., node), bid))| (ip, (node, bid))).collect()
}

/// Ranks the nodes differently for each address, so that the addresses are spread over the pool.
fn rendezvous_hash(node: NodeId, ip: IpAddr) -> [u8; 8] {
    let digest = ring::digest::digest(&ring::digest::SHA256, &wire::encode(&(node, ip)));
    digest.as_ref().first_chunk().copied().unwrap_or_default()
}

/// This node's own state in the election.
#[derive(Default)]
pub struct Candidacy {
    /// The addresses that this node could hold, each with its shortfall and the time since which
    /// the node could hold it.
    addresses: BTreeMap<IpAddr, (u16, Instant)>,
    /// The number of alive peers that this node reports. For a holder, an increase is delayed by
    /// [`PARTITION_SIZE_DELAY`].
    partition_size: u16,
    /// When the number of alive peers rose above `partition_size`.
    grown_at: Option<Instant>,
    /// Since when this node has outbid the alive holder of each address.
    outbids: BTreeMap<IpAddr, Instant>,
    /// When a delay ends, so that the election must be run again even if nothing else has changed.
    pub due: Option<Instant>,
}

impl Candidacy {
    pub fn set_addresses(&mut self, shortfalls: &BTreeMap<IpAddr, u16>, now: Instant) {
        let since = |ip| self.addresses.get(ip).map_or(now, |&(_, since)| since);
        self.addresses =
            shortfalls.iter().map(|(ip, &shortfall)| (*ip, (shortfall, since(ip)))).collect();
    }

    /// Runs the election and returns this node's next record, given its last record and those of
    /// the peers that are alive.
    pub fn next_record(
        &mut self,
        (node, last): (NodeId, &Record),
        alive: &[(NodeId, &Record)],
        are_all_peers_alive: bool,
        may_take: impl Fn(IpAddr) -> bool,
        now: Instant,
    ) -> Record {
        let holds = |ip| last.bids.iter().any(|bid| bid.ip == ip && bid.is_held);
        let has_bid = |ip| last.bids.iter().any(|bid| bid.ip == ip);
        self.update_partition_size(
            alive.len() as u16,
            last.bids.iter().any(|bid| bid.is_held),
            now,
        );
        self.due = self.grown_at.map(|at| at + PARTITION_SIZE_DELAY);
        let mut bids = Vec::new();
        for (&ip, &(shortfall, since)) in &self.addresses {
            match are_all_peers_alive || has_bid(ip) || since + HOLD_OFF <= now {
                true => bids.push(Bid { ip, shortfall, is_held: holds(ip) }),
                false => self.due = self.due.into_iter().chain([since + HOLD_OFF]).min(),
            }
        }
        let mut next = Record { bids, partition_size: self.partition_size, ..last.clone() };
        let records = || alive.iter().copied().chain([(node, &next)]);
        let (winners, holders) = (winners(records()), holders(records()));
        let outbids = std::mem::take(&mut self.outbids);
        for bid in &mut next.bids {
            let mut wins = winners.get(&bid.ip).is_some_and(|&(winner, _)| winner == node);
            if wins && holders.get(&bid.ip).is_some_and(|&holder| holder != node) {
                let since = outbids.get(&bid.ip).copied().unwrap_or(now);
                self.outbids.insert(bid.ip, since);
                wins = since + TAKEOVER_DELAY <= now;
                self.due =
                    self.due.into_iter().chain((!wins).then_some(since + TAKEOVER_DELAY)).min();
            }
            // A holder that loses keeps answering until the winner has taken over, so there is no
            // gap.
            bid.is_held = holders.get(&bid.ip) == Some(&node) || wins && may_take(bid.ip);
        }
        // A node that holds nothing reports zero. Otherwise every node would have to resend its
        // record whenever a peer came or went.
        if next.bids.iter().all(|bid| !bid.is_held) {
            next.partition_size = 0;
        }
        next
    }

    fn update_partition_size(&mut self, alive_peers: u16, is_holder: bool, now: Instant) {
        let is_delayed = is_holder && alive_peers > self.partition_size;
        if !is_delayed || *self.grown_at.get_or_insert(now) + PARTITION_SIZE_DELAY <= now {
            (self.partition_size, self.grown_at) = (alive_peers, None);
        }
    }
}
