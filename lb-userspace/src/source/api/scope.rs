//! The settings that decide which objects the agent reads, and the override of
//! `default/kubernetes`.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    cluster::{API_SERVICE, Endpoint, Locality, Object, Topology, Unserved},
    peers::PeersWithoutPool,
    source::decode::Decoded,
};

pub struct Scope {
    pub topology: Topology,
    pub default_locality: Locality,
    /// Which Nodes to watch as peers if this one has no pool. It is `None` with peers off.
    pub peers: Option<PeersWithoutPool>,
    /// The namespaces whose headless Services are kept. Any other headless Service is dropped, or
    /// becomes a placeholder if it maps a port.
    pub headless_namespaces: Vec<String>,
    /// The address that replaces the endpoints of `default/kubernetes`.
    pub kubernetes_backend: Option<SocketAddr>,
}

impl Scope {
    /// Returns the label selector that leaves out the slices of headless Services, unless some
    /// namespace needs them. One watch covers all namespaces, because an API proxy caches only one
    /// list of each kind.
    pub(super) fn slice_selector(&self) -> Option<String> {
        self.headless_namespaces.is_empty().then(|| "!service.kubernetes.io/headless".into())
    }

    /// Drops a headless object outside the chosen namespaces, and applies `kubernetes_backend`.
    pub(super) fn apply(&self, decoded: &mut Decoded) {
        let namespace = decoded.name.as_ref().map_or("", |name| name.parts().0);
        if decoded.is_headless && !self.headless_namespaces.iter().any(|kept| kept == namespace) {
            decoded.problems.clear();
            decoded.object = match decoded.object.take() {
                Some(Object::Service(service)) if decoded.maps_a_port => {
                    Some(Object::Service(service.placeholder(Unserved::Headless).into()))
                }
                _ => None,
            };
        }
        if let Some(Object::Slice(slice)) = &mut decoded.object
            && let Some(backend) = self.kubernetes_backend
            && slice.service.as_str() == API_SERVICE
        {
            let slice = Arc::make_mut(slice);
            slice.ports.iter_mut().for_each(|port| port.number = backend.port());
            slice.endpoints = [Endpoint::ready_at(backend.ip())].into();
            decoded.problems.clear();
        }
    }
}
