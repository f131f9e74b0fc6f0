//! Services and ServiceImports.

use std::{net::IpAddr, path::Path, sync::Arc};

use ipnet::IpNet;
use lb_common::Protocol;
use serde::{Deserialize, Serialize};

use super::{
    Annotation, AppProtocol, Balance, HealthCheck, Indexed, Kind, Locality, Name, PoolRequest,
    Presence, indexed::Keyed,
};

/// A ServiceImport is served like a Service, so one type holds both.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ServiceKind {
    #[default]
    Service,
    Import,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Service {
    /// The snapshot does not store this field. Its reader fills it in.
    #[serde(skip)]
    pub kind: ServiceKind,
    pub name: Name,
    /// The manifest file that the Service came from, which error messages name.
    #[serde(skip)]
    pub file: Option<Arc<Path>>,
    /// The creation time, in seconds since 1970.
    pub created: Option<i64>,
    /// Empty if the Service is headless.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Indexed<Port>,
    /// The timeout of ClientIP affinity, or zero if the Service has no affinity.
    pub affinity_seconds: u32,
    /// Whether the Service has `internalTrafficPolicy: Local`.
    pub internal_local: bool,
    /// The annotation that decides locality, and what it asks for.
    pub locality: Option<(Annotation, Locality)>,
    #[serde(default, skip_serializing_if = "Balance::is_random")]
    pub balance: Balance,
    pub health: BackendHealth,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub health_check: Option<Arc<HealthCheck>>,
    /// The value of `service.kubernetes.io/service-proxy-name`.
    pub proxy_name: Option<Box<str>>,
    pub external: Option<Box<External>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_request: Option<Box<PoolRequest>>,
    /// `None` if the Service is served on every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub presence: Option<Box<Presence>>,
    /// This is set in a [placeholder](Self::placeholder).
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unserved: Option<Box<Unserved>>,
}

/// Why only a placeholder is kept of a Service.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Unserved {
    /// Holds the message that names the limit.
    TooLarge(Box<str>),
    /// The Service is headless and maps a port, but `--headless-ports` does not list its namespace.
    Headless,
}

impl Service {
    /// A copy with no ports, and so no frontends, which is kept so that the commands can say why
    /// the Service is not served.
    pub fn placeholder(&self, why: Unserved) -> Self {
        let (ports, unserved) = (Indexed::default(), Some(why.into()));
        Self { ports, unserved, external: None, locality: None, ..self.clone() }
    }

    pub fn kind(&self) -> Kind {
        match self.kind {
            ServiceKind::Service => Kind::Service,
            ServiceKind::Import => Kind::Import,
        }
    }

    pub fn is_headless(&self) -> bool {
        self.cluster_ips.is_empty()
    }

    /// A sort key that puts older Services first, and those of the same age in order of name.
    pub fn age_order(&self) -> (i64, &Name) {
        (self.created.unwrap_or(i64::MAX), &self.name)
    }

    /// The kind and the name, as in `Service default/web`.
    pub fn title(&self) -> String {
        format!("{} {}", self.kind().name(), self.name)
    }
}

/// How far this node's own health checks may overrule the readiness that the cluster reports.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum BackendHealth {
    Ignored,
    /// A backend that fails is ejected, even if the cluster calls it ready.
    Watched,
    /// In addition, a backend that passes probes stays in use when the control plane loses its
    /// node.
    Trusted,
}

/// How a Service is reached from outside the cluster.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct External {
    /// There is one entry for each of the Service's ports, in the same order.
    pub node_ports: Indexed<Option<u16>>,
    pub load_balancer_ips: Indexed<IpAddr>,
    pub external_ips: Indexed<IpAddr>,
    /// Further external IPs, from the annotation [`External::ADDRESSES`].
    #[serde(default, skip_serializing_if = "<[_]>::is_empty")]
    pub annotated_ips: Indexed<IpAddr>,
    pub source_ranges: Box<[IpNet]>,
    /// Whether the Service has `externalTrafficPolicy: Local`.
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
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub app_protocol: Option<AppProtocol>,
}

impl Keyed for Port {
    type Key = u16;

    fn key(&self) -> u16 {
        self.number
    }
}

impl Port {
    /// Whether a Service's port and a slice's port are the same one.
    pub fn joins(&self, other: &Self) -> bool {
        self.name == other.name && self.protocol == other.protocol
    }
}
