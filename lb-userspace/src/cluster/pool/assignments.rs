//! A node's memory of which Service has which address, and how the nodes of a pool come to agree.
//!
//! Clocks cannot say whose memory is the latest, since a board may boot in 1970. So each table of
//! assignments has a generation, which works like a Lamport clock. A node that has just joined, or
//! has been away, has seen fewer changes than the others, and so takes their assignments over its
//! own.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Assignments {
    pub generation: u64,
    /// The assignments, sorted.
    pub list: Arc<[Assignment]>,
}

/// Names and ports are hashed, so that an assignment has a small, fixed size in the record that
/// peers get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Assignment {
    pub service: [u8; 8],
    pub ip: IpAddr,
    /// The ports that the Service had when it got the address.
    pub ports: [u8; 8],
    /// Whether the Service's status covered this pool at the time, so that the address is final.
    pub is_recorded: bool,
}

impl Assignments {
    /// The table that replaces this one, once the allocator has turned it and the peers' tables
    /// into `assignments`.
    ///
    /// Only a change of the objects starts a generation. Nodes that have different objects, as when
    /// one is offline, would otherwise raise each other's generation for ever.
    pub fn succeeded_by<'a>(
        &self,
        assignments: Vec<Assignment>,
        peers: impl Iterator<Item = &'a Self> + Clone,
        have_objects_changed: bool,
    ) -> Self {
        let latest = peers.clone().map(|peer| peer.generation).fold(self.generation, u64::max);
        let same =
            peers.filter(|peer| *peer.list == *assignments).map(|peer| peer.generation).max();
        let is_new = have_objects_changed && *self.list != *assignments && same != Some(latest);
        let generation =
            if is_new { latest.saturating_add(1) } else { self.generation.max(same.unwrap_or(0)) };
        Self { generation, list: assignments.into() }
    }

    /// The part of the table that is sent to peers. It is limited so that most of the record's
    /// space is left for the pods.
    pub fn for_peers(&self) -> Self {
        const MAX_ASSIGNMENTS: usize = 1000;
        Self {
            generation: self.generation,
            list: self.list.iter().take(MAX_ASSIGNMENTS).copied().collect(),
        }
    }
}
