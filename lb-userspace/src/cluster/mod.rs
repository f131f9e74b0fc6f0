//! The cluster state: the objects from the source, and what this node has observed for itself.
//!
//! Every change to the [`State`] marks the frontends that it can affect as dirty. Only those are
//! planned again.

mod claim;
mod contact;
mod listing;
mod objects;
mod pool;
mod problem;
mod state;
mod topology;

pub use claim::{Claim, FrontendKind};
pub use contact::{Connected, Contact};
pub use listing::Listing;
pub use objects::{
    Annotation, BackendHealth, Endpoint, External, Hints, Imported, Indexed, Kind, Locality,
    MAX_TIERS, Name, Node, Object, PodId, Port, Presence, Readiness, Service, ServiceCidr,
    ServiceKind, Slice, Tier, Unserved,
};
pub use objects::{AppProtocol, HealthCheck};
pub use objects::{Balance, Step, Weight};
pub use objects::{Place, PoolRequest, Recorded};
#[cfg(test)]
pub use pool::tests as pool_tests;
pub use pool::{
    Allocator, Applicant, Assignments, MAX_POOL_ADDRESSES, Outcome, PoolAddresses, PoolPolicy,
    Refusal, assumed_subnets, is_announced_elsewhere,
};
pub use problem::{Problem, Severity};
pub use state::{
    API_SERVICE, Change, Kept, KeptBecause, Observation, Origin, OutageEvent, Outages, PeerReport,
    PodIpOverrides, PodReport, Pods, State,
};
pub use topology::{DEFAULT_POOL_LABELS, Topology, ZONE_LABEL};
