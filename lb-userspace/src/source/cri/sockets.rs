//! Finds the socket of the container runtime that runs this node's pods.

use std::path::PathBuf;

use tracing::info;

use super::{
    grpc::{Channel, Error},
    messages::{self, PodSandbox},
};

/// The sockets that are tried when none is given, in order. The containerd that k3s or k0s brings
/// comes before the machine's own.
pub const DEFAULT_PATHS: [&str; 5] = [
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
    /// Whether a runtime with a ready pod has been found. Its socket is then the only candidate.
    is_chosen: bool,
}

impl Sockets {
    pub fn new(candidates: Vec<PathBuf>) -> Self {
        Self { candidates, is_chosen: false }
    }

    /// Lists the sandboxes of the first runtime that has a ready one. Failing that, it uses the
    /// first runtime that has any sandbox, and then any runtime that answers.
    ///
    /// A runtime with a ready sandbox is chosen permanently. Otherwise an unrelated runtime would
    /// answer while the real one restarts, and all pods would seem to have gone.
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
                    if !self.is_chosen {
                        info!("pod addresses come from the runtime at {}", socket.display());
                        (self.candidates, self.is_chosen) = (vec![socket], true);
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
