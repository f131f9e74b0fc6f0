//! The first stage: it reads what the cluster and this node say about Services and pods.
//!
//! The objects come from either an API server (`api`) or a folder of files (`manifests`). Both use
//! `decode`, and both send [`Update`]s to the agent. `cri` separately asks the container runtime
//! for the addresses of this node's pods.

pub mod api;
pub mod cri;
mod decode;
pub mod manifests;

pub use decode::api_server_ip;
#[cfg(test)]
pub use decode::decode;

use crate::cluster::{Change, Problem};

pub enum Source {
    Api(Box<kube::Config>, api::Scope),
    Manifests(std::path::PathBuf),
}

/// A message from a source to the agent.
#[derive(Debug)]
pub enum Update {
    /// These changes must be applied together, before the next plan.
    Changes(Vec<Change>),
    Problem(Problem),
    /// Every required kind has been listed completely for the first time. Before this, an object
    /// that has not been sent may still exist.
    FirstListEnded,
    /// The changes sent so far made up the complete cluster state at `moment`.
    Current {
        moment: std::time::Instant,
        /// False if the state is confirmed only by an API proxy that does not show whether it can
        /// reach the API server. An API proxy that is known to be cut off confirms nothing.
        from_api_server: bool,
    },
    /// The pod or Service change that caused the preceding changes happened at this time. It is
    /// used to measure the programming latency.
    Triggered(jiff::Timestamp),
    /// The source cannot be read at the moment. It keeps retrying by itself.
    Failure(anyhow::Error),
}

pub type Updates = tokio::sync::mpsc::Sender<Update>;
