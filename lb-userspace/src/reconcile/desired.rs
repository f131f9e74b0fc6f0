//! The state that the kernel should have for one frontend, in a form that can be compared with what
//! the kernel has.

use ipnet::IpNet;
use lb_common::{Address, Frontend};

use crate::{
    cluster::FrontendKind,
    datapath::{Slot, SourceRange},
    plan::Entry,
};

/// What the kernel should hold for one frontend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub service_port: u64,
    pub affinity_seconds: u32,
    /// The backends that take new connections, in sorted order.
    pub backends: Vec<Address>,
    pub ranges: Vec<SourceRange>,
    /// The terminating backends that keep their UDP flows and get no new ones, in sorted order.
    pub draining: Vec<Address>,
    pub flags: u8,
    pub tier: u8,
}

impl Desired {
    /// Lists the slots of the frontend's set, in the order in which the kernel holds them.
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        let backends = self.backends.iter().copied().map(Slot::Backend);
        let ranges = self.ranges.iter().copied().map(Slot::SourceRange);
        backends.chain(ranges).chain(self.draining.iter().copied().map(Slot::Backend))
    }

    pub(super) fn slot_count(&self) -> usize {
        self.backends.len() + self.ranges.len() + self.draining.len()
    }

    pub(super) fn keeps(&self, backend: &Address) -> bool {
        [&self.backends, &self.draining].iter().any(|set| set.binary_search(backend).is_ok())
    }

    /// Returns the source ranges of the frontend's address family for nftables, sorted and merged
    /// so that none overlap.
    pub(super) fn source_ranges(&self, frontend: &Address) -> Vec<IpNet> {
        let ranges = self.ranges.iter().filter_map(|range| range.to_net());
        let ranges = ranges.filter(|range| range.addr().is_ipv4() == frontend.is_ipv4());
        IpNet::aggregate(&ranges.collect())
    }
}

impl From<&Entry<'_>> for Desired {
    fn from(entry: &Entry) -> Self {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        Self {
            ranges: entry.source_ranges.iter().copied().map(SourceRange::from).collect(),
            flags: flag(entry.has_outside, Frontend::HAS_OUTSIDE)
                | flag(entry.selection.only_elsewhere, Frontend::ONLY_ELSEWHERE)
                | flag(entry.kind == FrontendKind::Headless, Frontend::ONLY_INSIDE)
                | flag(entry.admits_host, Frontend::ADMITS_HOST)
                | flag(entry.is_held_by_node, Frontend::HELD_BY_NODE),
            draining: entry.selection.draining.clone(),
            tier: entry.selection.tier_code(),
            service_port: entry.service_port_id(),
            affinity_seconds: entry.service.affinity_seconds,
            backends: entry.selection.backends.iter().map(|backend| backend.address).collect(),
        }
    }
}
