//! The objects. With their field names, they are the snapshot's format.

use std::{
    collections::BTreeMap,
    fmt,
    hash::Hasher,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    num::NonZeroU64,
    path::Path,
    sync::Arc,
};

use ipnet::IpNet;
use lb_common::{Address, Protocol};

use serde::{Deserialize, Serialize};

use super::{Annotation, Locality, Presence};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Service,
    Slice,
    Node,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Service, Self::Slice, Self::Node];

    pub const fn name(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::Slice => "EndpointSlice",
            Self::Node => "Node",
        }
    }

    pub const fn api_version(self) -> &'static str {
        match self {
            Self::Service | Self::Node => "v1",
            Self::Slice => "discovery.k8s.io/v1",
        }
    }

    pub fn group(self) -> &'static str {
        self.api_version().split_once('/').map_or("", |(group, _)| group)
    }
}

/// `namespace/name`, or a Node's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize)]
pub struct Name(Arc<str>);

impl Name {
    pub fn namespaced(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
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
}

impl Object {
    pub fn id(&self) -> (Kind, &Name) {
        match self {
            Self::Service(service) => (Kind::Service, &service.name),
            Self::Slice(slice) => (Kind::Slice, &slice.name),
            Self::Node(node) => (Kind::Node, &node.name),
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
    pub source_ranges: Box<[IpNet]>,
    /// `externalTrafficPolicy: Local`.
    pub local: bool,
    pub health_check_port: Option<u16>,
}

/// Why a Service has a frontend. Where two claim the same one, the earlier kind wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    LoadBalancer,
    ExternalIp,
}

impl FrontendKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim<'a> {
    /// A NodePort's has the unspecified address of its family.
    pub frontend: Address,
    pub kind: FrontendKind,
    pub service: &'a Service,
    pub port: &'a Port,
}

pub fn unspecified_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl Service {
    pub fn claims<'a>(&'a self) -> impl Iterator<Item = Claim<'a>> {
        let claim = move |kind, ip, number, port: &'a Port| {
            let protocol = port.protocol;
            Claim { frontend: Address::new(ip, number, protocol), kind, service: self, port }
        };
        let at =
            move |kind, ip| self.ports.iter().map(move |port| claim(kind, ip, port.number, port));
        self.cluster_ips.iter().flat_map(move |&cluster_ip| {
            let outside = self.external.iter().flat_map(move |external| {
                let node_ports = self.ports.iter().zip(&external.node_ports).filter_map(
                    move |(port, number)| {
                        Some(claim(
                            FrontendKind::NodePort,
                            unspecified_like(cluster_ip),
                            (*number)?,
                            port,
                        ))
                    },
                );
                let balancers =
                    external.load_balancer_ips.iter().map(|&ip| (FrontendKind::LoadBalancer, ip));
                let others = external.external_ips.iter().map(|&ip| (FrontendKind::ExternalIp, ip));
                let in_family = balancers
                    .chain(others)
                    .filter(move |(_, ip)| ip.is_ipv4() == cluster_ip.is_ipv4());
                node_ports.chain(in_family.flat_map(move |(kind, ip)| at(kind, ip)))
            });
            at(FrontendKind::ClusterIp, cluster_ip).chain(outside)
        })
    }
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
}

impl Slice {
    pub const SERVICE_FIELD: &str = "metadata.labels.kubernetes.io/service-name";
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
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(|value| &**value)
    }
}
