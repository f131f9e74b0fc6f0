//! Works out which frontends a batch of changes makes dirty.

use std::{
    collections::{BTreeSet, HashSet},
    net::IpAddr,
};

use lb_common::Address;

use super::{API_SERVICE, State};
use crate::cluster::{Kind, Name, Service, Slice};

/// Collects the dirty frontends. A Service can have thousands of frontends, and as many slices and
/// Nodes that affect it. So Services are first marked by name, and their frontends are listed once,
/// at the end. Only frontends that a change is about to remove have to be listed at once.
pub(super) struct Marks<'a> {
    frontends: &'a mut BTreeSet<Address>,
    services: HashSet<Name>,
    extent: Extent,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    NamedServices,
    ExternalServices,
    Everything,
}

impl<'a> Marks<'a> {
    pub fn new(frontends: &'a mut BTreeSet<Address>) -> Self {
        Self { frontends, services: HashSet::new(), extent: Extent::NamedServices }
    }

    pub fn everything(&mut self) {
        self.extent = Extent::Everything;
    }

    /// Marks every Service that has an outside address or a NodePort, and every ServiceImport.
    pub fn external(&mut self) {
        self.extent = self.extent.max(Extent::ExternalServices);
    }

    pub fn external_now(&mut self, state: &State) {
        let is_external =
            |service: &Service| service.external.is_some() || service.kind() == Kind::Import;
        for service in state.services.values().filter(|service| is_external(service)) {
            self.frontends.extend(state.frontends_claimed_by(&service.name));
        }
    }

    /// Marks the frontends that any Service claims at an address.
    pub fn address(&mut self, state: &State, ip: IpAddr) {
        self.frontends.extend(state.claimed_within(ip.into()));
    }

    /// Marks the Service's frontends, and those that other Services claim at its ClusterIPs, since
    /// such claims are refused only while this Service exists.
    pub fn service_now(&mut self, state: &State, service: &Service) {
        let headless = service.cluster_ips.iter().flat_map(|&ip| state.headless_claims_at(ip));
        let claims = state.claims_of(service).chain(headless);
        self.frontends.extend(claims.flat_map(|claim| state.frontends_of(claim)));
        let neighbours = service.cluster_ips.iter().flat_map(|&ip| state.services_at(ip));
        neighbours
            .filter(|other| other.name != service.name)
            .for_each(|other| self.service(&other.name));
    }

    fn service(&mut self, name: &Name) {
        if !self.services.contains(name) {
            self.services.insert(name.clone());
        }
    }

    /// Marks what a slice affects when it comes, changes or goes.
    pub fn slice(&mut self, state: &State, slice: &Slice) {
        self.users_of(state, slice);
        // A claim on the API server's own address is refused, so any outside address may be
        // affected.
        if slice.service.as_str() == API_SERVICE {
            self.external();
        }
    }

    /// Marks the frontends that the slice's endpoints can be backends of.
    pub fn users_of(&mut self, state: &State, slice: &Slice) {
        slice.services().for_each(|name| self.service(name));
        state.mark_headless(slice, self.frontends);
    }

    pub fn finish(mut self, state: &State) {
        match self.extent {
            Extent::Everything => return self.frontends.extend(state.frontends()),
            Extent::ExternalServices => self.external_now(state),
            Extent::NamedServices => {}
        }
        let services = self.services.iter().filter_map(|name| state.service(name));
        let claims = services.flat_map(|service| state.indexed_claims_of(service));
        self.frontends.extend(claims.flat_map(|claim| state.frontends_of(claim)));
    }
}
