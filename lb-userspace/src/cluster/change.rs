//! Changes of the cluster state, and the frontends that each one touches.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
    sync::Arc,
};

use lb_common::Address;

use super::{
    API_SERVICE, BackendHealth, Endpoint, Kind, Name, Node, Object, Service, Slice, State,
};

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Remove(Kind, Name),
    /// Ends a full list: every other object of this kind is gone.
    KeepOnly(Kind, HashSet<Name>),
    /// This node's own addresses, at which its NodePorts are.
    Addresses(BTreeSet<IpAddr>),
}

impl State {
    /// Applies `change`, and adds to `touched` every frontend whose plan it can alter. False if the
    /// state had it already.
    pub fn apply(&mut self, mut change: Change, touched: &mut BTreeSet<Address>) -> bool {
        if let Change::Put(Object::Slice(slice)) = &mut change {
            self.mark_foreign(slice);
        }
        match change {
            Change::Put(new) if self.object(new.id().0, new.id().1).as_ref() == Some(&new) => {
                return false;
            }
            Change::Remove(kind, name) if self.object(kind, &name).is_none() => return false,
            Change::Put(Object::Service(new)) => {
                self.set_service(&new.name.clone(), Some(new), touched);
            }
            Change::Put(Object::Slice(new)) => {
                self.set_slice(&new.name.clone(), Some(new), touched)
            }
            Change::Put(Object::Node(new)) => self.set_node(&new.name.clone(), Some(new), touched),
            Change::Put(Object::ServiceCidr(new)) => {
                self.service_cidrs.insert(new.name.clone(), new);
            }
            Change::Remove(Kind::ServiceCidr, name) => _ = self.service_cidrs.remove(&name),
            Change::Remove(Kind::Service | Kind::Import, name) => {
                self.set_service(&name, None, touched)
            }
            Change::Remove(Kind::Slice, name) => self.set_slice(&name, None, touched),
            Change::Remove(Kind::Node, name) => self.set_node(&name, None, touched),
            Change::Addresses(new) if new == self.addresses => return false,
            Change::Addresses(new) => {
                self.touch_external(touched);
                let old = std::mem::replace(&mut self.addresses, new);
                self.touch_external(touched);
                // The node may have taken a ClusterIP, or given one up.
                for &ip in old.symmetric_difference(&self.addresses) {
                    touched.extend(self.claimed_within(ip.into()));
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
                return gone
                    .into_iter()
                    .fold(false, |any, change| any | self.apply(change, touched));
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
        touched: &mut BTreeSet<Address>,
    ) {
        if let Some(old) = self.services.get(name).cloned() {
            self.touch_addresses_of(&old, touched);
            old.claims().for_each(|claim| self.claims.remove(&claim.frontend, &old));
            self.health_checked.remove(name);
            self.trusting.remove(name);
            self.services.remove(name);
        }
        if let Some(new) = new {
            if new.is_headless() {
                self.slices_by_ip.start(self.slices.values());
            }
            let claimed: BTreeSet<_> = new.claims().map(|claim| claim.frontend).collect();
            claimed.into_iter().for_each(|frontend| self.claims.add(frontend, &new));
            if new.external.as_ref().is_some_and(|external| external.health_check_port.is_some()) {
                self.health_checked.insert(name.clone());
            }
            if new.health == BackendHealth::Trusted {
                self.trusting.insert(name.clone());
            }
            self.services.insert(name.clone(), new.clone());
            self.touch_addresses_of(&new, touched);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, touched: &mut BTreeSet<Address>) {
        if let Some(old) = self.slices.remove(name) {
            self.touch_slice(&old, touched);
            old.services().for_each(|service| self.slices_by_service.remove(service, &old));
            self.slices_by_ip.remove(&old);
        }
        if let Some(new) = new {
            new.services().for_each(|service| self.slices_by_service.add(service.clone(), &new));
            self.slices_by_ip.add(&new);
            self.touch_slice(&new, touched);
            self.slices.insert(name.clone(), new);
        }
    }

    fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>, touched: &mut BTreeSet<Address>) {
        match new {
            Some(new) => self.nodes.insert(name.clone(), new),
            None => self.nodes.remove(name),
        };
        if *name == self.own_node {
            touched.extend(self.frontends());
            return;
        }
        self.touch_endpoints(|endpoint| endpoint.node_name() == Some(name.as_str()), touched);
    }

    /// For what happens rarely, so that a scan is cheaper than an index would be.
    pub(super) fn touch_endpoints(
        &self,
        is_hit: impl Fn(&Endpoint) -> bool,
        touched: &mut BTreeSet<Address>,
    ) {
        for slice in self.slices.values() {
            if slice.endpoints.iter().any(&is_hit) {
                self.touch_users_of(slice, touched);
            }
        }
    }

    fn touch_users_of(&self, slice: &Slice, touched: &mut BTreeSet<Address>) {
        let claims =
            slice.services().filter_map(|name| self.service(name)).flat_map(Service::claims);
        touched.extend(claims.flat_map(|claim| self.frontends_of(claim)));
        self.touch_headless(slice, touched);
    }

    /// Its own frontends, and others' claims on its ClusterIPs, which it bars.
    fn touch_addresses_of(&self, service: &Service, touched: &mut BTreeSet<Address>) {
        let neighbours = service.cluster_ips.iter().flat_map(|&ip| self.services_at(ip));
        let mut services: Vec<_> = neighbours.chain([service]).collect();
        services.sort_by_key(|service| std::ptr::from_ref(*service));
        services.dedup_by_key(|service| std::ptr::from_ref(*service));
        let headless = service.cluster_ips.iter().flat_map(|&ip| self.headless_claims_at(ip));
        let claims = services.into_iter().flat_map(|s| self.claims_of(s)).chain(headless);
        touched.extend(claims.flat_map(|claim| self.frontends_of(claim)));
    }

    fn touch_slice(&self, slice: &Slice, touched: &mut BTreeSet<Address>) {
        self.touch_users_of(slice, touched);
        // No outside address may be the API server's.
        if slice.service.as_str() == API_SERVICE {
            self.touch_external(touched);
        }
    }

    fn touch_external(&self, touched: &mut BTreeSet<Address>) {
        for service in
            self.services.values().filter(|s| s.external.is_some() || s.kind() == Kind::Import)
        {
            touched.extend(self.frontends_claimed_by(&service.name));
        }
    }
}
