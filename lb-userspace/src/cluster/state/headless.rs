//! The frontends of headless Services, which lie at their endpoints' own addresses.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use lb_common::Address;

use super::{State, index::Index};
use crate::cluster::{Claim, FrontendKind, Service, Slice};

/// Finds slices by an endpoint's address. It is built only once a headless Service needs it.
#[derive(Default)]
pub(super) struct SlicesByIp(Option<Index<IpAddr, Slice>>);

impl SlicesByIp {
    pub fn start<'a>(&mut self, slices: impl Iterator<Item = &'a Arc<Slice>>) {
        if self.0.is_none() {
            self.0 = Some(Index::new());
            slices.for_each(|slice| self.add(slice));
        }
    }

    pub fn add(&mut self, slice: &Arc<Slice>) {
        if let Some(index) = &mut self.0 {
            let ips = BTreeSet::from_iter(slice.endpoints.iter().map(|endpoint| endpoint.ip));
            ips.into_iter().for_each(|ip| index.add(ip, slice));
        }
    }

    pub fn remove(&mut self, slice: &Arc<Slice>) {
        if let Some(index) = &mut self.0 {
            slice.endpoints.iter().for_each(|endpoint| index.remove(&endpoint.ip, slice));
        }
    }
}

impl State {
    /// The slices that list an endpoint at `ip`. It finds none until a headless Service has been
    /// seen.
    pub fn slices_at(&self, ip: IpAddr) -> impl Iterator<Item = &Slice> {
        self.slices_by_ip.0.iter().flat_map(move |index| index.get(&ip))
    }

    pub(super) fn headless_claims_of<'a>(
        &'a self,
        service: &'a Service,
    ) -> impl Iterator<Item = Claim<'a>> {
        let slices = service.is_headless().then(|| self.slices_of(&service.name));
        slices.into_iter().flatten().flat_map(move |slice| {
            slice.endpoints.iter().flat_map(move |endpoint| claims(service, slice, endpoint.ip))
        })
    }

    pub(super) fn headless_claims_at(&self, ip: IpAddr) -> impl Iterator<Item = Claim<'_>> {
        self.slices_at(ip).flat_map(move |slice| {
            let service = self.service(&slice.service).filter(|service| service.is_headless());
            service.into_iter().flat_map(move |service| claims(service, slice, ip))
        })
    }

    /// Marks every headless frontend at the slice's addresses, those of other Services too, since
    /// such a frontend is refused while it is also some Service's backend.
    pub(super) fn mark_headless(&self, slice: &Slice, dirty: &mut BTreeSet<Address>) {
        let claims = slice.endpoints.iter().flat_map(|e| self.headless_claims_at(e.ip));
        dirty.extend(claims.map(|claim| claim.frontend));
    }
}

/// The claims at one endpoint. A port that equals its target port needs no frontend.
fn claims<'a>(
    service: &'a Service,
    slice: &'a Slice,
    ip: IpAddr,
) -> impl Iterator<Item = Claim<'a>> {
    let mapped = service.ports.iter().filter(|port| {
        slice.ports.iter().any(|target| target.joins(port) && target.number != port.number)
    });
    mapped.map(move |port| Claim::new(FrontendKind::Headless, ip, service, port))
}
