//! Keeps the nftables table in step with the maps.

mod ids;

use std::{
    collections::{BTreeSet, HashMap, hash_map::Entry},
    hash::BuildHasher,
    io,
    net::IpAddr,
    time::Instant,
};

use fnv::FnvBuildHasher;
use ids::Ids;
use ipnet::IpNet;
use lb_common::{Address, Frontend, Scope, Tag, Verdict};

use super::{
    desired::{Backends, Desired},
    groups::Group,
    sets::BackendIds,
};
use crate::{
    datapath::{Element, Elements, WriteMap},
    plan::ServedBy,
};

/// The most source ranges that one namespace may have in nftables. The kernel takes longer to add a
/// range the more it already has, which would delay every other change. Clients in any further
/// ranges are admitted only by TC.
const MAX_RANGES: usize = 2048;

pub struct Translations<T> {
    pub table: T,
    ids: Ids,
    /// A hash of the node's name, which makes different nodes choose different backends for their
    /// untagged packets.
    seed: u32,
    untagged: HashMap<Address, Tag>,
    /// Each frontend's source ranges in the table, with the hash of its Service's namespace.
    ranges: HashMap<Address, (u32, Vec<IpNet>)>,
    ranges_by_namespace: HashMap<u32, usize>,
    cluster_ips: HashMap<IpAddr, ServedBy>,
    /// The elements that belong to no single Service: devices, pods and Service ranges.
    node_elements: BTreeSet<Element>,
    pending: Pending,
}

/// What the next commit has to write to the table.
enum Pending {
    /// The table's contents are unknown, so all of it is written.
    Rewrite,
    /// The table lacks only the changes since the last commit.
    Update { removed: Vec<Element>, added: Vec<Element> },
}

impl Pending {
    fn change(
        &mut self,
        old: impl IntoIterator<Item = Element>,
        new: impl IntoIterator<Item = Element>,
    ) {
        if let Self::Update { removed, added } = self {
            removed.extend(old);
            added.extend(new);
        }
    }
}

impl<T: Elements> Translations<T> {
    /// `inherited` holds the ids that the currently attached programs put into tags, which must
    /// keep their meaning.
    pub fn new(
        table: T,
        ids: Box<dyn WriteMap<Address, u32>>,
        inherited: HashMap<Address, u32>,
        node: &str,
    ) -> Self {
        Self {
            table,
            ids: Ids::new(ids, inherited),
            seed: FnvBuildHasher::default().hash_one(node) as u32,
            untagged: HashMap::new(),
            ranges: HashMap::new(),
            ranges_by_namespace: HashMap::new(),
            cluster_ips: HashMap::new(),
            node_elements: BTreeSet::new(),
            pending: Pending::Rewrite,
        }
    }

    /// Makes the next commit write the whole table again.
    pub fn request_table_rewrite(&mut self) {
        self.pending = Pending::Rewrite;
    }

    /// Whether the address is in a Service range, where the table refuses everything that is not a
    /// frontend.
    pub fn refuses(&self, address: &Address) -> bool {
        let first = Element::ServiceRange(IpNet::default());
        self.node_elements.range(first..Element::Uplink(0)).any(|element| {
            matches!(element, Element::ServiceRange(range) if range.contains(&address.ip_addr()))
        })
    }

    pub fn backend_with(&self, id: u32) -> Option<Address> {
        self.ids.backend_with(id)
    }

    /// Queues the table changes for a group. Call it at most once for each frontend between two
    /// commits.
    pub fn stage(&mut self, group: &Group) {
        match group {
            Group::Removal(frontend) => self.stage_frontend(*frontend, None, None),
            Group::Sharing(backends, frontends) => {
                backends.all().for_each(|&backend| self.ids.assign(backend, &mut self.pending));
                let default = self.default_backend(backends);
                for &(frontend, desired) in frontends {
                    self.stage_frontend(frontend, Some(desired), default);
                }
            }
        }
    }

    fn stage_frontend(
        &mut self,
        frontend: Address,
        desired: Option<&Desired>,
        default: Option<Address>,
    ) {
        // A NodePort on loopback is served only by the socket hooks, so the table has nothing for
        // it.
        if frontend.has_scope(Scope::Host) {
            return;
        }
        self.set_untagged(frontend, desired, default);
        if !frontend.has_scope(Scope::Inside) {
            return;
        }
        self.set_ranges(frontend, desired);
        // A frontend that is only for inside clients has no set for outside ones, so its key in
        // `untagged_outside` is free to hold the verdict.
        let outside = frontend.with_scope(Scope::Outside);
        let inside_only = Tag::verdict(Verdict::NotForOutside);
        if desired.is_some_and(|desired| desired.flags & Frontend::ONLY_INSIDE != 0) {
            self.set_tag(outside, Some(inside_only));
        } else if self.untagged.get(&outside) == Some(&inside_only) {
            self.set_tag(outside, None);
        }
    }

    /// Chooses the backend for untagged packets. Rendezvous hashing makes the choice change as
    /// seldom as possible.
    fn default_backend(&self, backends: &Backends) -> Option<Address> {
        // The seed depends on the Service port and not on the frontend, because all frontends of a
        // port share their affinity. Under `client-hash`, all nodes must make the same choice.
        let of_node = if backends.is_hashed { 0 } else { self.seed };
        let hash = |backend: &Address| backend.hash_with(of_node ^ backends.service_port as u32);
        if backends.shares.is_empty() {
            return backends.active.iter().copied().max_by_key(hash);
        }
        // With this score, each backend is the choice of as many nodes as its share says.
        let scores = backends.active.iter().zip(&backends.shares).map(|(backend, &share)| {
            let uniform = (f64::from(hash(backend)) + 1.0) / (f64::from(u32::MAX) + 1.0);
            (uniform.ln() / f64::from(share), *backend)
        });
        scores.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, backend)| backend)
    }

    fn set_untagged(
        &mut self,
        frontend: Address,
        desired: Option<&Desired>,
        default: Option<Address>,
    ) {
        let is_outside = frontend.has_scope(Scope::Outside);
        let tag = desired.map(|desired| {
            let tag = match default {
                Some(backend) => Tag::backend(self.ids.hold(backend, &mut self.pending)),
                None if desired.flags & Frontend::ONLY_ELSEWHERE != 0 => {
                    Tag::verdict(Verdict::NoLocalBackend)
                }
                None => Tag::verdict(Verdict::NoBackend),
            };
            tag.with(Tag::CHECK_SOURCE_RANGES, !desired.ranges.is_empty())
                .with(Tag::ONLY_OUTSIDE, desired.flags & Frontend::ONLY_OUTSIDE != 0)
                .with(Tag::YIELDS_TO_HOST, desired.flags & Frontend::YIELDS_TO_HOST != 0)
                .with(Tag::OUTSIDE_SET, is_outside)
                .with(
                    Tag::MASQUERADE,
                    is_outside && desired.flags & Frontend::OUTSIDE_MAY_BE_REMOTE != 0,
                )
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
            self.ids.release(backend);
        }
        if old != new {
            let element = |tag| Element::Untagged(frontend, tag);
            let frontend_element =
                (frontend.has_scope(Scope::Inside)).then_some(Element::Frontend(frontend));
            self.pending.change(old.map(element), new.map(element));
            self.pending.change(
                frontend_element.filter(|_| new.is_none()),
                frontend_element.filter(|_| old.is_none()),
            );
        }
    }

    fn set_ranges(&mut self, frontend: Address, desired: Option<&Desired>) {
        let (old_namespace, old) = self.ranges.remove(&frontend).unwrap_or_default();
        let namespace =
            desired.map_or(old_namespace, |desired| (desired.backends.service_port >> 32) as u32);
        let mut new = desired.map_or(Vec::new(), |desired| desired.source_ranges(&frontend));
        if let Entry::Occupied(mut taken) = self.ranges_by_namespace.entry(old_namespace) {
            *taken.get_mut() -= old.len();
            if *taken.get() == 0 {
                taken.remove();
            }
        }
        if !new.is_empty() {
            let taken = self.ranges_by_namespace.entry(namespace).or_default();
            new.truncate(MAX_RANGES - *taken);
            *taken += new.len();
        }
        let only_in = |one: &[IpNet], other: &[IpNet]| {
            let ranges = one.iter().filter(|range| other.binary_search(range).is_err());
            Vec::from_iter(ranges.map(|&range| Element::SourceRange(frontend, range)))
        };
        self.pending.change(only_in(&old, &new), only_in(&new, &old));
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
            self.pending
                .change(old.map(|old| cluster_ip(ip, old)), new.map(|new| cluster_ip(ip, new)));
        }
    }

    pub fn set_node_elements(&mut self, new: BTreeSet<Element>) {
        let old = std::mem::take(&mut self.node_elements);
        self.pending.change(old.difference(&new).copied(), new.difference(&old).copied());
        self.node_elements = new;
    }

    pub fn next_collection(&self) -> Option<Instant> {
        self.ids.next_collection()
    }

    /// Removes the ids that have no user and whose grace period is over by `now`.
    pub fn collect(&mut self, now: Instant) -> io::Result<()> {
        self.ids.collect(now, &mut self.pending)
    }

    /// Writes the queued changes to the table, and then gives the new ids to the programs. Returns
    /// true if it had to write the whole table. It can be called again after an error.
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
        self.ids.publish().map(|()| !is_updated)
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let backends = self.ids.elements();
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

/// With the packet path off, there are no ids to keep.
impl<T: Elements> BackendIds for Option<Translations<T>> {
    fn hold(&mut self, backend: Address) {
        if let Some(Translations { ids, pending, .. }) = self {
            ids.hold(backend, pending);
        }
    }

    fn release(&mut self, backend: Address) {
        self.iter_mut().for_each(|translations| translations.ids.release(backend));
    }
}

fn cluster_ip(ip: IpAddr, owner: ServedBy) -> Element {
    match owner {
        ServedBy::Nearside => Element::ClusterIp(ip),
        ServedBy::AnotherProxy => Element::ForeignIp(ip),
    }
}

#[cfg(test)]
mod tests;
