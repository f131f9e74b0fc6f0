//! The protocol with which the agents of a pool tell each other who is alive, where their pods are,
//! and who holds each outside address. `docs/peer-protocol.md` is its specification.
//!
//! The agent gives [`Link`] this node's state ([`LocalState`]) and gets back a [`View`] of the
//! pool. With `socket` and `alarm`, `Link` does the I/O for `protocol`, a state machine that is
//! built from these parts:
//!
//! - `wire` and `keys` encode and authenticate datagrams, and `session` rejects replays.
//! - `transfer` splits a node's record into datagrams and reassembles it.
//! - `membership` (SWIM) suspects lost peers, and `peer` confirms each loss. `tcp_probe` tells a
//!   lost agent from a lost node.
//! - `election` picks the holder of each address, for which `l2_announce` then answers.
//!   `occupancy` holds the winner back while another machine answers for the address.
//! - `survey` fetches the peers' summaries when an operator asks for them.
//!
//! The agent uses `report_expiry` to decide how long to trust what it knows of a silent peer.

mod alarm;
mod election;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod keys;
mod l2_announce;
mod link;
mod membership;
mod occupancy;
mod peer;
mod protocol;
mod report_expiry;
mod session;
mod socket;
mod survey;
mod tcp_probe;
#[cfg(test)]
mod tests;
mod transfer;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

#[cfg(feature = "fuzzing")]
pub use l2_announce::fuzz as fuzz_frames;
pub use l2_announce::{Interface, Leases, Mac};
pub use link::{Departure, Link, News};
pub use peer::PeerState;
pub use report_expiry::ReportExpiry;
pub use survey::MAX_SUMMARY_BYTES;

use crate::{
    cluster::{Assignments, Name, PodReport},
    spread::Offer,
};

/// The limit of [`PeersWithoutPool::Nearby`]. It is about as many Nodes as a large pool has, so
/// watching them costs no more than being in such a pool.
pub const MAX_NEARBY_PEERS: usize = 32;

/// Which of the other nodes without a pool are the peers of a node that has none.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum PeersWithoutPool {
    /// All of them
    All,
    /// Those on this node's subnets, and none if over 32 other nodes have no pool
    Nearby,
}

/// The encoded summary of each peer that has answered a survey.
pub type Summaries = BTreeMap<Name, Vec<u8>>;

pub fn show_mac(mac: &Mac) -> String {
    mac.map(|byte| format!("{byte:02x}")).join(":")
}

/// This node's input to the protocol.
#[derive(Clone, Default, PartialEq)]
pub struct LocalState {
    /// The pool's other nodes, each with the addresses in its Node object.
    pub peers: BTreeMap<Name, Vec<IpAddr>>,
    pub report: Arc<PodReport>,
    /// The outside addresses that this node could hold, each with its shortfall: a measure of the
    /// traffic to that address that the node cannot serve.
    pub shortfalls: BTreeMap<IpAddr, u16>,
    /// The device on which this node would answer for each of those addresses.
    pub places: BTreeMap<IpAddr, Interface>,
    /// The subnets on which this node can reach a peer without a router.
    pub subnets: Vec<(ipnet::IpNet, Interface)>,
    pub offers: Arc<[Offer]>,
    /// The peers that get connections only because a previous agent had their offers.
    pub awaited: BTreeSet<Name>,
    pub assignments: Assignments,
}

/// The state of the pool as this agent sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub peers: BTreeMap<Name, PeerView>,
    /// The holder of each outside address, or `None` while the winner has not taken the address
    /// yet.
    pub holders: BTreeMap<IpAddr, Option<Name>>,
    /// The addresses for which a device outside the pool answers, each with that device.
    pub conflicts: BTreeMap<IpAddr, Mac>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerView {
    pub address: Option<IpAddr>,
    pub state: PeerState,
    /// The last report that the peer sent.
    pub report: Arc<PodReport>,
    /// The outside addresses that the peer held, according to its last record.
    pub held: BTreeSet<IpAddr>,
    /// The connections that the peer takes, according to its last record.
    pub offers: Arc<[Offer]>,
    /// Which Service has which of the pool's addresses, according to the peer's last record.
    pub assignments: Assignments,
    /// False if the peer has sent no record, or runs release 0.1.0.
    pub has_extension: bool,
}
