//! EndpointSlices and their endpoints.

use std::{hash::Hasher, net::IpAddr, num::NonZeroU64};

use serde::{Deserialize, Serialize};

use super::{Name, Port, Weight};

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Slice {
    pub name: Name,
    pub service: Name,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    #[serde(default, skip_serializing_if = "Weight::is_default")]
    pub weight: Weight,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<Box<Imported>>,
    /// Whether the slice has the headless label. Such a slice is used only by a headless Service.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_headless: bool,
    /// Whether the slice lists host names. It then has no ports or endpoints here, and is kept so
    /// that the commands can say why it is not used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_fqdn: bool,
}

/// The labels that tie a slice to a ServiceImport and to the cluster that it comes from.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Imported {
    pub import: Name,
    pub cluster: Option<Box<str>>,
}

impl Slice {
    pub const SERVICE_FIELD: &str = "metadata.labels.kubernetes.io/service-name";

    /// The slice's Service, and also the ServiceImport if that Service is derived from one.
    pub fn services(&self) -> impl Iterator<Item = &Name> {
        let import = self.imported.as_ref().map(|imported| &imported.import);
        [&self.service].into_iter().chain(import.filter(|&import| *import != self.service))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    /// Whether it is terminating and still serves. It is then used only if no endpoint is ready.
    pub draining: bool,
    /// Whether its pod is being deleted, whether or not it still serves.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub terminating: bool,
    pub pod: Option<PodId>,
    pub node: Option<Box<str>>,
    pub zone: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
    /// Whether the endpoint is in another cluster. The state sets this when it takes the slice.
    #[serde(skip)]
    pub is_foreign: bool,
}

impl Endpoint {
    pub fn ready_at(ip: IpAddr) -> Self {
        let (draining, terminating, pod, node, zone, hints) = Default::default();
        Self { ip, ready: true, draining, terminating, pod, node, zone, hints, is_foreign: false }
    }

    /// The endpoint's Node, unless it is in another cluster, whose node names may clash with ours.
    pub fn node_name(&self) -> Option<&str> {
        self.node.as_deref().filter(|_| !self.is_foreign)
    }
}

/// A hash of a pod's UID. It identifies the pod even after the pod's address has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct PodId(NonZeroU64);

impl PodId {
    /// For a pod that the container runtime knows under another UID, or at another address.
    pub const UNKNOWN: Self = Self(NonZeroU64::MIN);

    pub fn number(self) -> u64 {
        self.0.get()
    }

    pub fn of(uid: &str) -> Self {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(uid.as_bytes());
        Self(NonZeroU64::MIN | hasher.finish())
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Hints {
    pub nodes: Box<[Box<str>]>,
    pub zones: Box<[Box<str>]>,
}
