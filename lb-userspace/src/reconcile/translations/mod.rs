//! Keeps the nftables table in step with the maps, and gives each backend the id that both know it by.
//!
//! An id is in the table before a program can put it into a tag, and stays until none can.

use std::{
    collections::{BTreeSet, HashMap, VecDeque, hash_map::Entry},
    hash::BuildHasher,
    io,
    net::IpAddr,
    time::Instant,
};

use fnv::FnvBuildHasher;
use ipnet::IpNet;
use lb_common::{Address, Frontend, Scope, Tag, Verdict};

use super::{GRACE_PERIOD, desired::Desired};
use crate::{
    datapath::{Element, Elements, WriteMap},
    plan::ServedBy,
};

/// For one namespace. The kernel's time to add a range grows with those that it has, and would hold up
/// every other change. The clients of further ranges are admitted only by TC.
const MAX_RANGES: usize = 2048;

struct Backend {
    id: u32,
    /// The slots and the untagged packets that lead to it.
    users: u32,
}

pub struct Translations<T> {
    pub table: T,
    /// The map `backend_ids`.
    ids: Box<dyn WriteMap<Address, u32>>,
    backends: HashMap<Address, Backend>,
    by_id: HashMap<u32, Address>,
    last_id: u32,
    /// Spreads the nodes' choices for untagged packets over a Service's backends.
    seed: u32,
    untagged: HashMap<Address, Tag>,
    /// Each with the digest of its Service's namespace.
    ranges: HashMap<Address, (u32, Vec<IpNet>)>,
    cluster_ips: HashMap<IpAddr, ServedBy>,
    /// What does not depend on any one Service.
    node_elements: BTreeSet<Element>,
    pending: Pending,
    /// Backends whose ids the programs do not have yet.
    unpublished: Vec<Address>,
    /// Backends that may have lost their last user, with the time at which to look.
    unused: VecDeque<(Address, Instant)>,
}

/// What the next commit has to write to the table.
enum Pending {
    /// The table's contents are unknown, so all of it is written.
    Rewrite,
    /// The table lacks only the changes since the last commit.
    Update { removed: Vec<Element>, added: Vec<Element> },
}

impl<T: Elements> Translations<T> {
    /// `inherited` are the ids that the programs in charge put into tags.
    pub fn new(
        table: T,
        ids: Box<dyn WriteMap<Address, u32>>,
        inherited: HashMap<Address, u32>,
        node: &str,
    ) -> Self {
        Self {
            table,
            ids,
            backends: inherited.iter().map(|(&b, &id)| (b, Backend { id, users: 0 })).collect(),
            by_id: inherited.iter().map(|(&backend, &id)| (id, backend)).collect(),
            // Far from the ids that an earlier agent has just given up, but for a rare chance.
            last_id: fastrand::u32(..=Tag::TARGET_MASK),
            seed: FnvBuildHasher::default().hash_one(node) as u32,
            untagged: HashMap::new(),
            ranges: HashMap::new(),
            cluster_ips: HashMap::new(),
            node_elements: BTreeSet::new(),
            pending: Pending::Rewrite,
            unpublished: BTreeSet::from_iter(inherited.into_keys()).into_iter().collect(),
            unused: VecDeque::new(),
        }
    }

    /// Makes the next commit write the whole table anew.
    pub fn distrust_table(&mut self) {
        self.pending = Pending::Rewrite;
    }

    /// Whether the table refuses the address for as long as it is no frontend.
    pub fn refuses(&self, address: &Address) -> bool {
        let first = Element::ServiceRange(IpNet::default());
        self.node_elements.range(first..Element::Uplink(0)).any(|element| {
            matches!(element, Element::ServiceRange(range) if range.contains(&address.ip_addr()))
        })
    }

    pub fn backend_with(&self, id: u32) -> Option<Address> {
        self.by_id.get(&id).copied()
    }

    fn change(
        &mut self,
        old: impl IntoIterator<Item = Element>,
        new: impl IntoIterator<Item = Element>,
    ) {
        if let Pending::Update { removed, added } = &mut self.pending {
            removed.extend(old);
            added.extend(new);
        }
    }

    /// Ids are given out in turn, so millions of others come before one is used again.
    fn assign_id(&mut self, backend: Address) -> &mut Backend {
        if !self.backends.contains_key(&backend) {
            let ids = (self.last_id + 1..=Tag::TARGET_MASK).chain(0..=self.last_id);
            let mut free =
                ids.filter(|id| *id >= Tag::FIRST_BACKEND_ID && !self.by_id.contains_key(id));
            // With none left, its packets are refused.
            self.last_id = free.next().unwrap_or(Verdict::NoBackend as u32);
            self.by_id.insert(self.last_id, backend);
            self.change([], elements_of(self.last_id, backend));
            self.unpublished.push(backend);
        }
        self.backends.entry(backend).or_insert(Backend { id: self.last_id, users: 0 })
    }

    pub fn hold(&mut self, backend: Address) -> u32 {
        let backend = self.assign_id(backend);
        backend.users += 1;
        backend.id
    }

    pub fn release(&mut self, backend: Address) {
        if let Some(Backend { users, .. }) = self.backends.get_mut(&backend) {
            *users = users.saturating_sub(1);
            self.unused.extend((*users == 0).then(|| (backend, Instant::now() + GRACE_PERIOD)));
        }
    }

    /// Call it at most once for a frontend between two commits.
    pub fn stage(&mut self, frontend: Address, desired: Option<&Desired>) {
        // Only the hooks serve these.
        if frontend.has_scope(Scope::Host) {
            return;
        }
        for &backend in desired.into_iter().flat_map(|w| w.backends.iter().chain(&w.draining)) {
            self.assign_id(backend);
        }
        self.set_untagged(frontend, desired);
        if !frontend.has_scope(Scope::Inside) {
            return;
        }
        self.set_ranges(frontend, desired);
        // Such a frontend has no set for outside clients, so their place in the table is free.
        let outside = frontend.with_scope(Scope::Outside);
        let inside_only = Tag::verdict(Verdict::NotForOutside);
        if desired.is_some_and(|desired| desired.flags & Frontend::ONLY_INSIDE != 0) {
            self.set_tag(outside, Some(inside_only));
        } else if self.untagged.get(&outside) == Some(&inside_only) {
            self.set_tag(outside, None);
        }
    }

    /// By rendezvous hashing, so that it changes as seldom as it can.
    fn default_backend(&self, frontend: &Address, desired: &Desired) -> Option<Address> {
        // By the Service port, whose frontends share their affinity.
        let seed = self.seed ^ desired.service_port as u32 ^ u32::from(frontend.protocol);
        desired.backends.iter().copied().max_by_key(|backend| backend.mixed_into(seed))
    }

    fn set_untagged(&mut self, frontend: Address, desired: Option<&Desired>) {
        let tag = desired.map(|desired| {
            let tag = match self.default_backend(&frontend, desired) {
                Some(backend) => Tag::backend(self.hold(backend)),
                None if desired.flags & Frontend::ONLY_ELSEWHERE != 0 => {
                    Tag::verdict(Verdict::NoLocalBackend)
                }
                None => Tag::verdict(Verdict::NoBackend),
            };
            tag.with(Tag::CHECK_SOURCE_RANGES, !desired.ranges.is_empty())
                .with(Tag::OUTSIDE_SET, frontend.has_scope(Scope::Outside))
        });
        let is_inside_only =
            self.untagged.get(&frontend) == Some(&Tag::verdict(Verdict::NotForOutside));
        if tag.is_some() || !is_inside_only {
            self.set_tag(frontend, tag);
        }
    }

    fn set_tag(&mut self, frontend: Address, new: Option<Tag>) {
        let old = match new {
            Some(new) => self.untagged.insert(frontend, new),
            None => self.untagged.remove(&frontend),
        };
        if let Some(backend) = old.and_then(|old| self.backend_with(old.target())) {
            self.release(backend);
        }
        if old != new {
            let element = |tag| Element::Untagged(frontend, tag);
            let frontend_element =
                (frontend.has_scope(Scope::Inside)).then_some(Element::Frontend(frontend));
            self.change(old.map(element), new.map(element));
            self.change(
                frontend_element.filter(|_| new.is_none()),
                frontend_element.filter(|_| old.is_none()),
            );
        }
    }

    fn set_ranges(&mut self, frontend: Address, desired: Option<&Desired>) {
        let (old_namespace, old) = self.ranges.remove(&frontend).unwrap_or_default();
        let namespace =
            desired.map_or(old_namespace, |desired| (desired.service_port >> 32) as u32);
        let mut new = desired.map_or(Vec::new(), |desired| desired.source_ranges(&frontend));
        if !new.is_empty() {
            let siblings = self.ranges.values().filter(|(theirs, _)| *theirs == namespace);
            let taken: usize = siblings.map(|(_, ranges)| ranges.len()).sum();
            new.truncate(MAX_RANGES.saturating_sub(taken));
        }
        let only_in = |one: &[IpNet], other: &[IpNet]| {
            let ranges = one.iter().filter(|range| other.binary_search(range).is_err());
            Vec::from_iter(ranges.map(|&range| Element::SourceRange(frontend, range)))
        };
        self.change(only_in(&old, &new), only_in(&new, &old));
        if !new.is_empty() {
            self.ranges.insert(frontend, (namespace, new));
        }
    }

    pub fn set_cluster_ip(&mut self, ip: IpAddr, new: Option<ServedBy>) {
        let old = match new {
            Some(new) => self.cluster_ips.insert(ip, new),
            None => self.cluster_ips.remove(&ip),
        };
        if old != new {
            self.change(old.map(|old| cluster_ip(ip, old)), new.map(|new| cluster_ip(ip, new)));
        }
    }

    pub fn set_surroundings(&mut self, new: BTreeSet<Element>) {
        let old = std::mem::take(&mut self.node_elements);
        self.change(old.difference(&new).copied(), new.difference(&old).copied());
        self.node_elements = new;
    }

    pub fn next_collection(&self) -> Option<Instant> {
        self.unused.front().map(|&(_, due)| due)
    }

    /// Takes the ids away that nothing has used since before `now`.
    pub fn collect(&mut self, now: Instant) -> io::Result<()> {
        while let Some(&(backend, due)) = self.unused.front()
            && due <= now
        {
            if let Entry::Occupied(known) = self.backends.entry(backend)
                && known.get().users == 0
            {
                self.ids.delete(&backend)?;
                let id = known.remove().id;
                self.by_id.remove(&id);
                self.change(elements_of(id, backend), []);
            }
            self.unused.pop_front();
        }
        Ok(())
    }

    /// True if it has written the whole table anew. After an error the call can be repeated.
    pub fn commit(&mut self) -> io::Result<bool> {
        let is_updated = match std::mem::replace(&mut self.pending, Pending::Rewrite) {
            Pending::Rewrite => false,
            Pending::Update { removed, added } => {
                removed.is_empty() && added.is_empty()
                    || self.table.update(&removed, &added).is_ok()
            }
        };
        if !is_updated {
            self.rewrite().or_else(|_| self.rewrite())?;
        }
        self.pending = Pending::Update { removed: Vec::new(), added: Vec::new() };
        self.publish().map(|()| !is_updated)
    }

    fn publish(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for backend in std::mem::take(&mut self.unpublished) {
            let Some(&Backend { id, users }) = self.backends.get(&backend) else { continue };
            self.unused.extend((users == 0).then(|| (backend, Instant::now() + GRACE_PERIOD)));
            // Until there is room, its packets go untagged, and so to their frontend's one backend.
            if let Err(error) = self.ids.put(&backend, &id) {
                self.unpublished.push(backend);
                if error.kind() != io::ErrorKind::ArgumentListTooLong {
                    outcome = Err(error);
                }
            }
        }
        outcome
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let backends = self.by_id.iter().flat_map(|(&id, &backend)| elements_of(id, backend));
        let frontends = self.untagged.keys().filter(|frontend| frontend.has_scope(Scope::Inside));
        let ranges = self.ranges.iter().flat_map(|(&frontend, (_, ranges))| {
            ranges.iter().map(move |&range| Element::SourceRange(frontend, range))
        });
        self.table.rewrite(
            &mut backends
                .chain(frontends.copied().map(Element::Frontend))
                .chain(
                    self.untagged.iter().map(|(&frontend, &tag)| Element::Untagged(frontend, tag)),
                )
                .chain(ranges)
                .chain(self.cluster_ips.iter().map(|(&ip, &owner)| cluster_ip(ip, owner)))
                .chain(self.node_elements.iter().copied()),
        )
    }
}

fn elements_of(id: u32, backend: Address) -> [Element; 2] {
    [Element::Backend(id, backend), Element::Endpoint(backend)]
}

fn cluster_ip(ip: IpAddr, owner: ServedBy) -> Element {
    match owner {
        ServedBy::Nearside => Element::ClusterIp(ip),
        ServedBy::AnotherProxy => Element::ForeignIp(ip),
    }
}

#[cfg(test)]
mod tests;
