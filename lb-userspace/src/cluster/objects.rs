use std::{collections::BTreeMap, fmt, net::IpAddr, path::Path, sync::Arc};

use lb_common::{Address, Protocol};

use super::Locality;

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
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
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

#[derive(Clone, Debug, PartialEq)]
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

#[derive(Clone, Debug, PartialEq)]
pub struct Service {
    pub name: Name,
    /// The manifest that it came from, for messages.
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
    pub locality: Option<(&'static str, Locality)>,
}

impl Service {
    /// The frontends that this Service claims.
    pub fn frontends(&self) -> impl Iterator<Item = (Address, &Port)> {
        self.cluster_ips.iter().flat_map(|&ip| {
            self.ports.iter().map(move |port| (Address::new(ip, port.number, port.protocol), port))
        })
    }
}

#[derive(Clone, Debug, PartialEq)]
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

#[derive(Clone, Debug, PartialEq)]
pub struct Slice {
    pub name: Name,
    pub service: Name,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
}

impl Slice {
    pub const SERVICE_FIELD: &str = "metadata.labels.kubernetes.io/service-name";
}

#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub ready: bool,
    /// Serving and terminating: used only when nothing is ready.
    pub draining: bool,
    pub node: Option<Box<str>>,
    pub zone: Option<Box<str>>,
    pub hints: Option<Box<Hints>>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Hints {
    pub nodes: Box<[Box<str>]>,
    pub zones: Box<[Box<str>]>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    /// Only those with a value: an empty one places a node nowhere.
    pub labels: BTreeMap<Box<str>, Box<str>>,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(|value| &**value)
    }
}
