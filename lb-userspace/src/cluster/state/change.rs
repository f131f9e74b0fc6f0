//! Applies changes to the cluster state, and keeps its indexes up to date.

use std::{
    collections::{BTreeSet, HashSet},
    hash::BuildHasher,
    net::IpAddr,
    sync::Arc,
};

use fnv::FnvBuildHasher;
use lb_common::Address;

use super::{State, dirty::Marks};
use crate::cluster::{BackendHealth, Endpoint, Kind, Name, Node, Object, Service, Slice, Weight};

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Remove(Kind, Name),
    /// Ends a full list: every other object of this kind is gone.
    KeepOnly(Kind, HashSet<Name>),
    /// This node's own addresses, on which it serves NodePorts.
    Addresses(BTreeSet<IpAddr>),
}

impl State {
    /// Applies `change`, and adds to `dirty` every frontend whose plan it can alter. Returns false
    /// if the change made no difference.
    pub fn apply(&mut self, change: Change, dirty: &mut BTreeSet<Address>) -> bool {
        self.apply_all([change], dirty)
    }

    /// Works like [`Self::apply`], but lists a Service's frontends only once, however many of the
    /// changes affect it.
    pub fn apply_all(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        dirty: &mut BTreeSet<Address>,
    ) -> bool {
        let mut marks = Marks::new(dirty);
        let has_changed =
            changes.into_iter().fold(false, |any, one| any | self.take(one, &mut marks));
        self.share_out_addresses(&mut marks, true);
        marks.finish(self);
        has_changed
    }

    fn take(&mut self, mut change: Change, dirty: &mut Marks) -> bool {
        if let Change::Put(Object::Slice(slice)) = &mut change {
            self.mark_foreign(slice);
        }
        match change {
            Change::Put(new) if self.object(new.id().0, new.id().1).as_ref() == Some(&new) => {
                return false;
            }
            Change::Remove(kind, name) if self.object(kind, &name).is_none() => return false,
            Change::Put(Object::Service(new)) => {
                self.set_service(&new.name.clone(), Some(new), dirty);
            }
            Change::Put(Object::Slice(new)) => self.set_slice(&new.name.clone(), Some(new), dirty),
            Change::Put(Object::Node(new)) => self.set_node(&new.name.clone(), Some(new), dirty),
            Change::Put(Object::ServiceCidr(new)) => {
                self.service_cidrs.insert(new.name.clone(), new);
            }
            Change::Remove(Kind::ServiceCidr, name) => _ = self.service_cidrs.remove(&name),
            Change::Remove(Kind::Service | Kind::Import, name) => {
                self.set_service(&name, None, dirty)
            }
            Change::Remove(Kind::Slice, name) => self.set_slice(&name, None, dirty),
            Change::Remove(Kind::Node, name) => self.set_node(&name, None, dirty),
            Change::Addresses(new) if new == self.addresses => return false,
            Change::Addresses(new) => {
                // The frontends at the old addresses must be listed while those addresses are
                // known.
                dirty.external_now(self);
                let old = std::mem::replace(&mut self.addresses, new);
                dirty.external();
                // The node may have taken a ClusterIP, or given one up.
                old.symmetric_difference(&self.addresses).for_each(|&ip| dirty.address(self, ip));
            }
            Change::KeepOnly(kind, listed) => {
                let known: Vec<&Name> = match kind {
                    Kind::Service | Kind::Import => {
                        let of_kind = self.services.values().filter(|s| s.kind() == kind);
                        of_kind.map(|service| &service.name).collect()
                    }
                    Kind::ServiceCidr => self.service_cidrs.keys().collect(),
                    Kind::Slice => self.slices.keys().collect(),
                    Kind::Node => self.nodes.keys().collect(),
                };
                let gone = known.into_iter().filter(|&name| !listed.contains(name));
                let gone: Vec<_> = gone.map(|name| Change::Remove(kind, name.clone())).collect();
                return gone.into_iter().fold(false, |any, change| any | self.take(change, dirty));
            }
        }
        true
    }

    fn mark_foreign(&self, slice: &mut Arc<Slice>) {
        let is_foreign = slice.imported.as_ref().is_some_and(|imported| {
            self.own_cluster.is_none() || imported.cluster != self.own_cluster
        });
        if slice.endpoints.first().is_some_and(|first| first.is_foreign != is_foreign) {
            Arc::make_mut(slice).endpoints.iter_mut().for_each(|e| e.is_foreign = is_foreign);
        }
    }

    pub(super) fn set_service(
        &mut self,
        name: &Name,
        new: Option<Arc<Service>>,
        dirty: &mut Marks,
    ) {
        if let Some(old) = self.services.get(name).cloned() {
            dirty.service_now(self, &old);
            let claimed = Vec::from_iter(self.indexed_claims_of(&old).map(|claim| claim.frontend));
            claimed.iter().for_each(|frontend| self.claims.remove(frontend, &old));
            self.pool.note_service(&old, false);
            old.cluster_ips.iter().for_each(|ip| self.by_cluster_ip.remove(ip, &old));
            self.with_health_check_port.remove(name);
            self.with_trusted_health.remove(name);
            self.services.remove(name);
        }
        if let Some(new) = new {
            if new.is_headless() && new.unserved.is_none() {
                self.slices_by_ip.start(self.slices.values());
            }
            let claimed: BTreeSet<_> =
                self.indexed_claims_of(&new).map(|claim| claim.frontend).collect();
            self.pool.note_service(&new, true);
            claimed.into_iter().for_each(|frontend| self.claims.add(frontend, &new));
            new.cluster_ips.iter().for_each(|&ip| self.by_cluster_ip.add(ip, &new));
            if new.external.as_ref().is_some_and(|external| external.health_check_port.is_some()) {
                self.with_health_check_port.insert(name.clone());
            }
            if new.health == BackendHealth::Trusted {
                self.with_trusted_health.insert(name.clone());
            }
            self.services.insert(name.clone(), new.clone());
            dirty.service_now(self, &new);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, dirty: &mut Marks) {
        if let Some(old) = self.slices.remove(name) {
            dirty.slice(self, &old);
            old.services().for_each(|service| self.slices_by_service.remove(service, &old));
            nodes_of(&old).iter().for_each(|node| self.slices_by_node.remove(node, &old));
            self.slices_by_ip.remove(&old);
        }
        if let Some(new) = new {
            new.services().for_each(|service| self.slices_by_service.add(service.clone(), &new));
            nodes_of(&new).into_iter().for_each(|node| self.slices_by_node.add(node, &new));
            self.slices_by_ip.add(&new);
            dirty.slice(self, &new);
            self.slices.insert(name.clone(), new);
        }
    }

    fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>, dirty: &mut Marks) {
        let old = self.nodes.get(name).cloned();
        if let Some(node) = &old {
            node.addresses.iter().for_each(|ip| self.nodes_by_ip.remove(ip, node));
        }
        if let Some(node) = &new {
            node.addresses.iter().for_each(|&ip| self.nodes_by_ip.add(ip, node));
        }
        match new.as_deref().map(Weight::of_node).filter(|weight| !weight.is_default()) {
            Some(weight) => self.node_weights.insert(name.clone(), weight),
            None => self.node_weights.remove(name),
        };
        for node in old.iter().chain(&new) {
            self.pool.note_node(node, *name == self.own_node);
        }
        // Local clients are not diverted at a Node's address.
        let [before, after] =
            [&old, &new].map(|node| node.as_ref().map_or(&[][..], |n| &n.addresses));
        for &ip in before.iter().chain(after).filter(|ip| before != after && !ip.is_unspecified()) {
            dirty.address(self, ip);
        }
        match new {
            Some(new) => self.nodes.insert(name.clone(), new),
            None => self.nodes.remove(name),
        };
        match *name == self.own_node {
            true => dirty.everything(),
            false => self.slices_on(name.as_str()).for_each(|slice| dirty.users_of(self, slice)),
        }
    }

    /// The slices that have an endpoint on the node, and very rarely others too.
    pub fn slices_on(&self, node: &str) -> impl Iterator<Item = &Slice> {
        self.slices_by_node.get(&node_key(node))
    }
}

fn node_key(name: &str) -> u64 {
    FnvBuildHasher::default().hash_one(name)
}

fn nodes_of(slice: &Slice) -> BTreeSet<u64> {
    slice.endpoints.iter().filter_map(Endpoint::node_name).map(node_key).collect()
}
