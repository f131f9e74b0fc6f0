//! The cluster state: what nearside keeps of Services, EndpointSlices and Nodes.

mod change;
mod claim;
mod findings;
mod headless;
mod index;
mod listing;
mod locality;
mod objects;
mod presence;
mod problem;
mod service_cidr;
mod state;
mod topology;

pub use change::Change;
pub use claim::{Claim, FrontendKind};
pub use findings::{Corrections, Finding, Origin, Pods, Report, Word};
pub use listing::Listing;
pub use locality::{Annotation, Locality, MAX_TIERS, Tier};
pub use objects::{
    BackendHealth, Endpoint, External, Hints, Imported, Kind, Name, Node, Object, PodId, Port,
    Service, Slice,
};
pub use presence::Presence;
pub use problem::{Problem, Severity};
pub use service_cidr::ServiceCidr;
pub use state::{API_SERVICE, State};
pub use topology::{DEFAULT_POOL_LABELS, Topology, ZONE_LABEL, is_label_key};
