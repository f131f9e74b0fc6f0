//! The state that the kernel should have for one frontend, in a form that can be compared with what
//! the kernel has.

use std::{cmp::Reverse, collections::HashMap, hash::Hash, rc::Rc};

use ipnet::IpNet;
use lb_common::{Address, Frontend, Protocol, TierPercentages};

use super::share_tables::Recipe;
use crate::{
    cluster::FrontendKind,
    datapath::{OldFrontend, SourceRange},
    plan::{Entry, Reach, Selection, reduced},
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
    pub tier_percentages: TierPercentages,
    pub outside_pool: u16,
}

/// The contents of a set. Frontends for which these are equal share one set in the kernel.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Backends {
    pub service_port: u64,
    /// Whether the picker remembers clients' backends, as it does for UDP and for affinity.
    pub needs_members: bool,
    /// The backends that take new connections, in sorted order.
    pub active: Vec<Address>,
    /// Each active backend's share, relative to the others. It is empty if all are equal.
    pub shares: Vec<u32>,
    /// Whether picks go by the client's address. It is false with fewer than two active backends.
    pub is_hashed: bool,
    /// The backends that keep their UDP flows and get no new ones, in sorted order.
    pub draining: Vec<Address>,
    /// Those of `draining` that also keep the clients that have affinity to them, in sorted order.
    pub paused: Vec<Address>,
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

    /// The relative share of the active backend at `index`.
    pub(super) fn share(&self, index: usize) -> u32 {
        self.shares.get(index).copied().unwrap_or(1)
    }

    pub(super) fn needs_a_table(&self) -> bool {
        self.is_hashed || !self.shares.is_empty()
    }

    /// How much of the map `shares` the set's table takes.
    pub(super) fn chunks(&self) -> usize {
        if self.needs_a_table() { Recipe::chunks(self.active.len(), self.is_hashed) } else { 0 }
    }

    /// The same backends with even, random picks, which need no table.
    pub(super) fn without_table(&self) -> Self {
        Self { shares: Vec::new(), is_hashed: false, ..self.clone() }
    }

    /// Keeps only the backends that `retain` leaves in each list, with their shares.
    pub(super) fn filtered(&self, retain: impl Fn(&mut Vec<Address>)) -> Self {
        let mut kept = self.clone();
        [&mut kept.active, &mut kept.draining, &mut kept.paused].into_iter().for_each(retain);
        let share = |backend| self.shares.get(self.active.binary_search(backend).ok()?).copied();
        kept.shares = reduced(kept.active.iter().filter_map(share).collect());
        kept.is_hashed &= kept.active.len() > 1;
        kept
    }

    /// Keeps the `count` active backends that have the largest shares, and none that drain.
    pub(super) fn truncated(&self, count: usize) -> Self {
        let mut indexes = Vec::from_iter(0..self.active.len());
        indexes.sort_by_key(|&index| Reverse(self.share(index)));
        let kept = sorted(indexes.into_iter().take(count).map(|index| self.active[index]));
        self.filtered(|list| list.retain(|backend| kept.binary_search(backend).is_ok()))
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
            ..Backends::default()
        };
        Self {
            backends: backends.into(),
            ranges: sorted(old.ranges),
            affinity_seconds,
            flags,
            tier,
            ..Self::default()
        }
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items = Vec::from_iter(items);
    items.sort_unstable();
    items.dedup();
    items
}

/// Turns entries of the plan into [`Desired`] states. It converts a selection that several
/// frontends share only once.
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
            tier_percentages: entry.selection.percentages(),
            outside_pool: entry.selection.outside_pool,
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
                shares: selection.relative_shares(),
                is_hashed: !selection.balance.is_random() && selection.backends.len() > 1,
                draining: selection.draining.clone(),
                paused: match service.affinity_seconds {
                    0 => Vec::new(),
                    _ => selection.paused.clone(),
                },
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
