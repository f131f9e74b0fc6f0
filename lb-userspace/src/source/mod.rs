//! Where the cluster state comes from: an API server, or a folder of manifests.

pub mod api;
mod decode;
pub mod manifests;

use crate::cluster::{Change, Problem};

pub enum Source {
    Api(Box<kube::Config>),
    Manifests(std::path::PathBuf),
}

/// What a source tells its reader.
#[derive(Debug)]
pub enum Update {
    /// To be applied together.
    Changes(Vec<Change>),
    Problem(Problem),
    /// Everything has been listed in full once. Until then, absence proves nothing.
    Synced,
    /// What has been sent so far was the whole truth at this moment.
    Heard(std::time::Instant),
    /// The changes before this one were set off at this time.
    Triggered(jiff::Timestamp),
    /// The source cannot be read at the moment, and keeps trying.
    Failure(anyhow::Error),
}

pub type Updates = tokio::sync::mpsc::Sender<Update>;
