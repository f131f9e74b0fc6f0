//! The agents of a pool tell each other who is alive, where their pods are, and who holds each
//! outside address.

mod election;
mod keys;
mod l2_announce;
mod link;
mod membership;
mod peer;
mod protocol;
mod report_expiry;
mod session;
#[cfg(test)]
mod tests;
mod transfer;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

pub use l2_announce::Place;
pub use link::Link;
pub use peer::PeerState;
pub use report_expiry::{Contact, ReportExpiry};

use crate::cluster::{Name, PodReport};

/// What this agent brings to the pool.
#[derive(Clone, Default, PartialEq)]
pub struct Own {
    /// The pool's other nodes, each with the addresses at which to look for it.
    pub peers: BTreeMap<Name, Vec<IpAddr>>,
    pub report: Arc<PodReport>,
    /// The outside addresses that it could hold, each with how much there it cannot serve.
    pub shortfalls: BTreeMap<IpAddr, u16>,
    /// Where it would answer for them.
    pub places: BTreeMap<IpAddr, Place>,
}

/// The pool as this agent sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub peers: BTreeMap<Name, PeerView>,
    /// `None` while an address changes hands.
    pub holders: BTreeMap<IpAddr, Option<Name>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PeerView {
    pub address: Option<IpAddr>,
    pub state: PeerState,
    /// The last that it has sent.
    pub report: Arc<PodReport>,
    /// The outside addresses that it said it held.
    pub held: BTreeSet<IpAddr>,
}
