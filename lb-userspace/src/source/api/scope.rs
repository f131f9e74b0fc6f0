//! What the agent wants of the cluster, and what it makes of `default/kubernetes`.

use std::{net::SocketAddr, sync::Arc};

use crate::{
    cluster::{API_SERVICE, Endpoint, Locality, Object, Topology},
    source::decode::Decoded,
};

pub struct Scope {
    pub topology: Topology,
    pub default_locality: Locality,
    /// Peers are the pool's Nodes, or all those without a pool.
    pub has_peers: bool,
    /// Where headless Services are kept.
    pub headless_namespaces: Vec<String>,
    /// Takes the place of `default/kubernetes`'s endpoints.
    pub kubernetes_backend: Option<SocketAddr>,
}

impl Scope {
    /// A caching proxy keeps one list of a kind, so there is one watch however many namespaces.
    pub(super) fn slice_selector(&self) -> Option<String> {
        self.headless_namespaces.is_empty().then(|| "!service.kubernetes.io/headless".into())
    }

    pub(super) fn narrow(&self, decoded: &mut Decoded) {
        let namespace = decoded.name.as_ref().map_or("", |name| name.parts().0);
        if decoded.is_headless && !self.headless_namespaces.iter().any(|kept| kept == namespace) {
            (decoded.object, decoded.problems) = (None, Vec::new());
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
