//! Applies changes to the cluster state, and marks the frontends that each one affects as dirty.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use lb_common::Address;

use super::{API_SERVICE, State};
use crate::cluster::{BackendHealth, Endpoint, Kind, Name, Node, Object, Service, Slice};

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
    pub fn apply(&mut self, mut change: Change, dirty: &mut BTreeSet<Address>) -> bool {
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
                self.mark_external(dirty);
                let old = std::mem::replace(&mut self.addresses, new);
                self.mark_external(dirty);
                // The node may have taken a ClusterIP, or given one up.
                for &ip in old.symmetric_difference(&self.addresses) {
                    dirty.extend(self.claimed_within(ip.into()));
                }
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
                return gone.into_iter().fold(false, |any, change| any | self.apply(change, dirty));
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

    fn set_service(
        &mut self,
        name: &Name,
        new: Option<Arc<Service>>,
        dirty: &mut BTreeSet<Address>,
    ) {
        if let Some(old) = self.services.get(name).cloned() {
            self.mark_addresses_of(&old, dirty);
            old.claims().for_each(|claim| self.claims.remove(&claim.frontend, &old));
            self.with_health_check_port.remove(name);
            self.with_trusted_health.remove(name);
            self.services.remove(name);
        }
        if let Some(new) = new {
            if new.is_headless() {
                self.slices_by_ip.start(self.slices.values());
            }
            let claimed: BTreeSet<_> = new.claims().map(|claim| claim.frontend).collect();
            claimed.into_iter().for_each(|frontend| self.claims.add(frontend, &new));
            if new.external.as_ref().is_some_and(|external| external.health_check_port.is_some()) {
                self.with_health_check_port.insert(name.clone());
            }
            if new.health == BackendHealth::Trusted {
                self.with_trusted_health.insert(name.clone());
            }
            self.services.insert(name.clone(), new.clone());
            self.mark_addresses_of(&new, dirty);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, dirty: &mut BTreeSet<Address>) {
        if let Some(old) = self.slices.remove(name) {
            self.mark_slice(&old, dirty);
            old.services().for_each(|service| self.slices_by_service.remove(service, &old));
            self.slices_by_ip.remove(&old);
        }
        if let Some(new) = new {
            new.services().for_each(|service| self.slices_by_service.add(service.clone(), &new));
            self.slices_by_ip.add(&new);
            self.mark_slice(&new, dirty);
            self.slices.insert(name.clone(), new);
        }
    }

    fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>, dirty: &mut BTreeSet<Address>) {
        match new {
            Some(new) => self.nodes.insert(name.clone(), new),
            None => self.nodes.remove(name),
        };
        if *name == self.own_node {
            dirty.extend(self.frontends());
            return;
        }
        self.mark_endpoints(|endpoint| endpoint.node_name() == Some(name.as_str()), dirty);
    }

    /// Marks the frontends of every endpoint that `is_hit` selects. It scans all slices, which is
    /// cheaper than keeping an index for events as rare as these.
    pub(super) fn mark_endpoints(
        &self,
        is_hit: impl Fn(&Endpoint) -> bool,
        dirty: &mut BTreeSet<Address>,
    ) {
        for slice in self.slices.values() {
            if slice.endpoints.iter().any(&is_hit) {
                self.mark_users_of(slice, dirty);
            }
        }
    }

    fn mark_users_of(&self, slice: &Slice, dirty: &mut BTreeSet<Address>) {
        let claims =
            slice.services().filter_map(|name| self.service(name)).flat_map(Service::claims);
        dirty.extend(claims.flat_map(|claim| self.frontends_of(claim)));
        self.mark_headless(slice, dirty);
    }

    /// Marks the Service's frontends, and those that other Services claim at its ClusterIPs, since
    /// such claims are refused only while this Service exists.
    fn mark_addresses_of(&self, service: &Service, dirty: &mut BTreeSet<Address>) {
        let neighbours = service.cluster_ips.iter().flat_map(|&ip| self.services_at(ip));
        let mut services: Vec<_> = neighbours.chain([service]).collect();
        services.sort_by_key(|service| std::ptr::from_ref(*service));
        services.dedup_by_key(|service| std::ptr::from_ref(*service));
        let headless = service.cluster_ips.iter().flat_map(|&ip| self.headless_claims_at(ip));
        let claims = services.into_iter().flat_map(|s| self.claims_of(s)).chain(headless);
        dirty.extend(claims.flat_map(|claim| self.frontends_of(claim)));
    }

    fn mark_slice(&self, slice: &Slice, dirty: &mut BTreeSet<Address>) {
        self.mark_users_of(slice, dirty);
        // A claim on the API server's own address is refused, so any outside address may be affected.
        if slice.service.as_str() == API_SERVICE {
            self.mark_external(dirty);
        }
    }

    fn mark_external(&self, dirty: &mut BTreeSet<Address>) {
        for service in
            self.services.values().filter(|s| s.external.is_some() || s.kind() == Kind::Import)
        {
            dirty.extend(self.frontends_claimed_by(&service.name));
        }
    }
}
