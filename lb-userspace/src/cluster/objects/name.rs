//! What identifies an object: its kind and its name.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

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

    /// The API versions that the kind may be served under, newest first.
    pub const fn api_versions(self) -> &'static [&'static str] {
        match self {
            Self::Service | Self::Node => &["v1"],
            Self::Import => &["multicluster.x-k8s.io/v1beta1", "multicluster.x-k8s.io/v1alpha1"],
            Self::ServiceCidr => &["networking.k8s.io/v1"],
            Self::Slice => &["discovery.k8s.io/v1"],
        }
    }

    /// Whether the agent must work in a cluster that lacks this kind or does not let it be read.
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
    /// Ends a ServiceImport's name in output and in the snapshot, since a Service may have the same
    /// name.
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

    /// The namespace, which is empty for a Node or a ServiceCIDR, and the name within the
    /// namespace.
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
