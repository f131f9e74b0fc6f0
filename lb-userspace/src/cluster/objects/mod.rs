//! The parts of Kubernetes objects that nearside keeps.
//!
//! The snapshot stores these types under their field names, so renaming a field changes its format.

mod balance;
mod health_check;
mod indexed;
mod limits;
mod locality;
mod name;
mod node;
mod pool_request;
mod presence;
mod service;
mod service_cidr;
mod slice;

use std::sync::Arc;

pub use balance::{Balance, Weight};
pub use health_check::{AppProtocol, HealthCheck};
pub use indexed::Indexed;
pub use locality::{Annotation, Locality, MAX_TIERS, Step, Tier};
pub use name::{Kind, Name};
pub use node::{Node, Readiness};
pub use pool_request::{Place, PoolRequest, Recorded};
pub use presence::Presence;
use serde::{Deserialize, Serialize};
pub use service::{BackendHealth, External, Port, Service, ServiceKind, Unserved};
pub use service_cidr::ServiceCidr;
pub use slice::{Endpoint, Hints, Imported, PodId, Slice};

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
