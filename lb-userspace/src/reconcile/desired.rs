//! The state that the kernel should have for one frontend, in a form that can be compared with what
//! the kernel has.

use std::{collections::HashMap, hash::Hash, rc::Rc};

use ipnet::IpNet;
use lb_common::{Address, Frontend, Protocol};

use crate::{
    cluster::FrontendKind,
    datapath::{OldFrontend, SourceRange},
    plan::{Entry, Reach, Selection},
};

/// What the kernel should hold for one frontend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub backends: Rc<Backends>,
    /// These are sorted, and each is listed once.
    pub ranges: Vec<SourceRange>,
    pub affinity_seconds: u32,
    pub flags: u8,
    pub tier: u8,
}

/// The contents of a set. Frontends for which these are equal share one set in the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Backends {
    pub service_port: u64,
    /// Whether the picker remembers clients' backends, as it does for UDP and for affinity.
    pub needs_members: bool,
    /// The backends that take new connections, in sorted order.
    pub active: Vec<Address>,
    /// The terminating backends that keep their UDP flows and get no new ones, in sorted order.
    pub draining: Vec<Address>,
}

impl Backends {
    pub(super) fn are_remembered(frontend: &Address, affinity_seconds: u32) -> bool {
        affinity_seconds != 0 || frontend.has_protocol(Protocol::Udp)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Address> {
        self.active.iter().chain(&self.draining)
    }

    /// How much of `--max-backends` the set takes.
    pub(super) fn size(&self) -> usize {
        self.active.len() + self.draining.len()
    }

    pub(super) fn contains(&self, backend: &Address) -> bool {
        [&self.active, &self.draining].iter().any(|list| list.binary_search(backend).is_ok())
    }

    /// Keeps at most `count` active backends, and none that drain.
    pub(super) fn truncated(&self, count: usize) -> Self {
        let active = self.active.iter().take(count).copied().collect();
        Self { active, draining: Vec::new(), ..*self }
    }
}

impl Desired {
    /// Returns the source ranges of the frontend's address family for nftables, sorted and merged
    /// so that none overlap.
    pub(super) fn source_ranges(&self, frontend: &Address) -> Vec<IpNet> {
        let ranges = self.ranges.iter().filter_map(|range| range.to_net());
        let ranges = ranges.filter(|range| range.addr().is_ipv4() == frontend.is_ipv4());
        IpNet::aggregate(&ranges.collect())
    }
}

impl From<OldFrontend> for Desired {
    fn from(old: OldFrontend) -> Self {
        let OldFrontend { address, service_port, affinity_seconds, flags, tier, .. } = old;
        let backends = Backends {
            service_port,
            needs_members: Backends::are_remembered(&address, affinity_seconds),
            active: sorted(old.backends),
            draining: Vec::new(),
        };
        Self {
            backends: backends.into(),
            ranges: sorted(old.ranges),
            affinity_seconds,
            flags,
            tier,
        }
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.dedup();
    items
}

/// Turns entries of the plan into [`Desired`] states. It converts a selection that several frontends
/// share only once.
#[derive(Default)]
pub struct Converter<'a> {
    /// The selection is kept alive, so that no other one can get its address.
    shared: HashMap<*const Selection<'a>, (Rc<Selection<'a>>, Rc<Backends>)>,
}

impl<'a> Converter<'a> {
    pub fn convert(&mut self, entry: &Entry<'a>) -> Desired {
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        Desired {
            ranges: sorted(entry.source_ranges.iter().copied().map(SourceRange::from)),
            flags: flag(entry.has_outside, Frontend::HAS_OUTSIDE)
                | flag(entry.selection.only_elsewhere, Frontend::ONLY_ELSEWHERE)
                | flag(entry.kind == FrontendKind::Headless, Frontend::ONLY_INSIDE)
                | flag(entry.reach == Reach::OnlyOutside, Frontend::ONLY_OUTSIDE)
                | flag(entry.reach == Reach::UnlessHostListens, Frontend::YIELDS_TO_HOST)
                | flag(entry.outside_may_be_remote, Frontend::OUTSIDE_MAY_BE_REMOTE)
                | flag(entry.admits_host, Frontend::ADMITS_HOST)
                | flag(entry.is_held_by_node, Frontend::HELD_BY_NODE),
            tier: entry.selection.tier_code(),
            affinity_seconds: entry.service.affinity_seconds,
            backends: self.backends(entry),
        }
    }

    fn backends(&mut self, entry: &Entry<'a>) -> Rc<Backends> {
        let Entry { selection, frontend, service, .. } = entry;
        let convert = || {
            Rc::new(Backends {
                service_port: entry.service_port_id(),
                needs_members: Backends::are_remembered(frontend, service.affinity_seconds),
                active: selection.backends.iter().map(|backend| backend.address).collect(),
                draining: selection.draining.clone(),
            })
        };
        if Rc::strong_count(selection) == 1 {
            return convert();
        }
        let known = self.shared.entry(Rc::as_ptr(selection));
        known.or_insert_with(|| (selection.clone(), convert())).1.clone()
    }
}

/// Gives equal values the same number, counting from zero. A value that is shared is hashed once,
/// however often it is seen.
pub(super) struct Numbering<T> {
    /// The value is kept alive, so that no other one can get its address.
    by_address: HashMap<*const T, (Rc<T>, usize)>,
    by_value: HashMap<Rc<T>, usize>,
}

impl<T: Eq + Hash> Numbering<T> {
    pub fn new() -> Self {
        Self { by_address: HashMap::new(), by_value: HashMap::new() }
    }

    pub fn number(&mut self, value: &Rc<T>) -> usize {
        let next = self.by_value.len();
        let look_up = || (value.clone(), *self.by_value.entry(value.clone()).or_insert(next));
        self.by_address.entry(Rc::as_ptr(value)).or_insert_with(look_up).1
    }
}
