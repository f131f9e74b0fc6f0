//! Finds the socket of the runtime that holds this node's pods.

use std::path::PathBuf;

use tracing::info;

use super::{
    grpc::{Channel, Error},
    messages::{self, PodSandbox},
};

/// A distribution's own containerd comes before the machine's.
pub const USUAL: [&str; 5] = [
    "/run/k3s/containerd/containerd.sock",
    "/run/k0s/containerd.sock",
    "/run/containerd/containerd.sock",
    "/run/crio/crio.sock",
    "/run/cri-dockerd.sock",
];

pub struct SandboxList {
    pub channel: Channel,
    pub sandboxes: Vec<PodSandbox>,
}

pub struct Sockets {
    candidates: Vec<PathBuf>,
    is_settled: bool,
}

impl Sockets {
    pub fn new(candidates: Vec<PathBuf>) -> Self {
        Self { candidates, is_settled: false }
    }

    /// Asks the first runtime that runs a pod, else the first that knows one, else any.
    ///
    /// The first kind is kept for good. Otherwise, while it restarts, an unrelated runtime would
    /// say that all pods have gone.
    pub async fn list(&mut self) -> Result<SandboxList, Vec<(PathBuf, Error)>> {
        let mut idle: Option<SandboxList> = None;
        let mut failures = Vec::new();
        for socket in self.candidates.clone() {
            let ask = async {
                let channel = Channel::open(&socket).await?;
                Ok(SandboxList { sandboxes: messages::list(&channel).await?, channel })
            };
            match ask.await {
                Ok(listing) if listing.sandboxes.iter().any(PodSandbox::is_ready) => {
                    if !self.is_settled {
                        info!("pod addresses come from the runtime at {}", socket.display());
                        (self.candidates, self.is_settled) = (vec![socket], true);
                    }
                    return Ok(listing);
                }
                Ok(listing) => {
                    idle = idle.filter(|earlier| !earlier.sandboxes.is_empty()).or(Some(listing));
                }
                Err(error) => failures.push((socket, error)),
            }
        }
        idle.ok_or(failures)
    }
}
