//! Services and ServiceImports.

use std::{net::IpAddr, path::Path, sync::Arc};

use ipnet::IpNet;
use lb_common::Protocol;
use serde::{Deserialize, Serialize};

use super::{Annotation, Kind, Locality, Name, Presence};

/// A ServiceImport is served like a Service, so one type holds both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ServiceKind {
    #[default]
    Service,
    Import,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Service {
    /// The snapshot does not store it, and works it out when it is read.
    #[serde(skip)]
    pub kind: ServiceKind,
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
        match self.kind {
            ServiceKind::Service => Kind::Service,
            ServiceKind::Import => Kind::Import,
        }
    }

    pub fn is_headless(&self) -> bool {
        self.cluster_ips.is_empty()
    }

    /// The older, and then the first by name, comes first.
    pub fn age_order(&self) -> (i64, &Name) {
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
