//! Where the cluster state comes from: an API server, or a folder of manifests.

pub mod api;
pub mod cri;
mod decode;
pub mod manifests;

pub use decode::{api_server_ip, identifier};

use crate::cluster::{Change, Problem};

pub enum Source {
    Api(Box<kube::Config>, api::Scope),
    Manifests(std::path::PathBuf),
}

/// What a source tells its reader.
#[derive(Debug)]
pub enum Update {
    /// To be applied together.
    Changes(Vec<Change>),
    Problem(Problem),
    /// Everything has been listed in full once. Until then, absence proves nothing.
    FirstListEnded,
    /// What has been sent so far was the whole truth at this moment.
    Current {
        moment: std::time::Instant,
        /// If not, it is the truth of a proxy on this node, which may be cut off itself.
        from_api_server: bool,
    },
    /// The changes before this one were set off at this time.
    Triggered(jiff::Timestamp),
    /// The source cannot be read at the moment, and keeps trying.
    Failure(anyhow::Error),
}

pub type Updates = tokio::sync::mpsc::Sender<Update>;
