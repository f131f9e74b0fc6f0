//! The objects. With their field names, they are the snapshot's format.

use std::{
    collections::BTreeMap, fmt, hash::Hasher, net::IpAddr, num::NonZeroU64, path::Path, sync::Arc,
};

use ipnet::IpNet;
use lb_common::Protocol;
use serde::{Deserialize, Serialize};

use super::{Annotation, Locality, Presence, ServiceCidr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Service,
    Import,
    ServiceCidr,
    Slice,
    Node,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Service, Self::Import, Self::ServiceCidr, Self::Slice, Self::Node];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::Import => "ServiceImport",
            Self::ServiceCidr => "ServiceCIDR",
            Self::Slice => "EndpointSlice",
            Self::Node => "Node",
        }
    }

    /// The newest first.
    pub const fn api_versions(self) -> &'static [&'static str] {
        match self {
            Self::Service | Self::Node => &["v1"],
            Self::Import => &["multicluster.x-k8s.io/v1beta1", "multicluster.x-k8s.io/v1alpha1"],
            Self::ServiceCidr => &["networking.k8s.io/v1"],
            Self::Slice => &["discovery.k8s.io/v1"],
        }
    }

    /// A cluster may lack it, or keep it from the agent.
    pub const fn is_optional(self) -> bool {
        matches!(self, Self::Import | Self::ServiceCidr)
    }

    pub const fn is_namespaced(self) -> bool {
        !matches!(self, Self::ServiceCidr | Self::Node)
    }

    pub fn group(self) -> &'static str {
        self.api_versions()[0].split_once('/').map_or("", |(group, _)| group)
    }
}

/// `namespace/name`, or the name of a Node or a ServiceCIDR.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Name(Arc<str>);

impl Name {
    /// Sets a ServiceImport apart from the Service of its name, as DNS does.
    pub const IMPORT_SUFFIX: &str = ".clusterset";

    pub fn namespaced(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    pub fn of_import(namespace: &str, name: &str) -> Self {
        Self::namespaced(namespace, &format!("{name}{}", Self::IMPORT_SUFFIX))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The namespace, empty for a Node, and the name within it.
    pub fn parts(&self) -> (&str, &str) {
        self.0.split_once('/').unwrap_or(("", &self.0))
    }
}

impl From<&str> for Name {
    fn from(name: &str) -> Self {
        Self(name.into())
    }
}

impl std::borrow::Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Object {
    Service(Arc<Service>),
    Slice(Arc<Slice>),
    Node(Arc<Node>),
    ServiceCidr(Arc<ServiceCidr>),
}

impl Object {
    pub fn id(&self) -> (Kind, &Name) {
        match self {
            Self::Service(service) => (service.kind(), &service.name),
            Self::Slice(slice) => (Kind::Slice, &slice.name),
            Self::Node(node) => (Kind::Node, &node.name),
            Self::ServiceCidr(cidr) => (Kind::ServiceCidr, &cidr.name),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Service {
    pub name: Name,
    /// The manifest that it came from, for messages.
    #[serde(skip)]
    pub file: Option<Arc<Path>>,
    /// Seconds since 1970.
    pub created: Option<i64>,
    /// Empty if it is headless.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[Port]>,
    /// Zero without ClientIP affinity.
    pub affinity_seconds: u32,
    /// `internalTrafficPolicy: Local`.
    pub internal_local: bool,
    /// The annotation that decides locality, and what it asks for.
    pub locality: Option<(Annotation, Locality)>,
    pub health: BackendHealth,
    /// The value of `service.kubernetes.io/service-proxy-name`.
    pub proxy_name: Option<Box<str>>,
    pub external: Option<Box<External>>,
    /// `None` if it exists on every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub presence: Option<Box<Presence>>,
}

impl Service {
    pub fn kind(&self) -> Kind {
        if self.name.as_str().ends_with(Name::IMPORT_SUFFIX) { Kind::Import } else { Kind::Service }
    }

    pub fn is_headless(&self) -> bool {
        self.cluster_ips.is_empty()
    }

    /// The older, and then the first by name, comes first.
    pub fn seniority(&self) -> (i64, &Name) {
        (self.created.unwrap_or(i64::MAX), &self.name)
    }

    /// As problems name it.
    pub fn title(&self) -> String {
        format!("{} {}", self.kind().name(), self.name)
    }
}

/// What this node's own view of a Service's backends counts for.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum BackendHealth {
    Ignored,
    /// It can take a backend out.
    Watched,
    /// It can also keep one in whose node the control plane has lost.
    Trusted,
}

/// How a Service is reached from outside the cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct External {
    /// One for each of the Service's ports.
    pub node_ports: Box<[Option<u16>]>,
    pub load_balancer_ips: Box<[IpAddr]>,
    pub external_ips: Box<[IpAddr]>,
    /// More of those, from [`External::ADDRESSES`].
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub annotated_ips: Box<[IpAddr]>,
    pub source_ranges: Box<[IpNet]>,
    /// `externalTrafficPolicy: Local`.
    pub local: bool,
    pub health_check_port: Option<u16>,
}

impl External {
    pub const ADDRESSES: &str = "nearside/addresses";
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Port {
    pub name: Box<str>,
    pub number: u16,
    pub protocol: Protocol,
}

impl Port {
    /// Whether a Service's port and a slice's port are the same one.
    pub fn joins(&self, other: &Self) -> bool {
        self.name == other.name && self.protocol == other.protocol
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Slice {
    pub name: Name,
    pub service: Name,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub imported: Option<Box<Imported>>,
    /// Labelled so, which keeps it from a Service that is not.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_headless: bool,
}

/// What a slice of a ServiceImport says of itself.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Imported {
    pub import: Name,
    pub cluster: Option<Box<str>>,
}

impl Slice {
    pub const SERVICE_FIELD: &str = "metadata.labels.kubernetes.io/service-name";

    /// Its Service, and its ServiceImport if that Service is derived from one.
    pub fn services(&self) -> impl Iterator<Item = &Name> {
        let import = self.imported.as_ref().map(|imported| &imported.import);
        [&self.service].into_iter().chain(import.filter(|&import| *import != self.service))
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    /// Serving and terminating: used only when nothing is ready.
    pub draining: bool,
    pub pod: Option<PodId>,
    pub node: Option<Box<str>>,
    pub zone: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
    /// It is another cluster's. The state works that out.
    #[serde(skip)]
    pub is_foreign: bool,
}

impl Endpoint {
    pub fn ready_at(ip: IpAddr) -> Self {
        let (pod, node, zone, hints) = Default::default();
        Self { ip, ready: true, draining: false, pod, node, zone, hints, is_foreign: false }
    }

    /// Its Node in this cluster. Another cluster's node may have the same name as one here.
    pub fn node_name(&self) -> Option<&str> {
        self.node.as_deref().filter(|_| !self.is_foreign)
    }
}

/// A hash of a pod's UID, which outlasts its address.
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

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Node {
    pub name: Name,
    /// Only those with a value: an empty one places a node nowhere.
    pub labels: BTreeMap<Box<str>, Box<str>>,
    /// It is being deleted, so outside balancers should stop using it.
    pub is_leaving: bool,
    /// Its readiness is `Unknown`: the control plane has lost touch with it.
    pub is_unreachable: bool,
    pub addresses: Box<[IpAddr]>,
    /// The boot in which its kubelet last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<Box<str>>,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(|value| &**value)
    }
}
