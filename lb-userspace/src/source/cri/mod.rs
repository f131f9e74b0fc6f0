//! Reads the current addresses of this node's pods from the container runtime, over the Container
//! Runtime Interface (CRI).
//!
//! `poll` runs the loop that asks the runtime, and `sockets` finds the runtime's socket. `messages`
//! and `grpc` make the calls, and `inventory` turns the responses into pods.

#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod grpc;
mod inventory;
mod messages;
mod poll;
mod sockets;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf, sync::Arc};

use tokio::sync::{Notify, watch};

use crate::cluster::{Name, Pods};

/// The name of the pod at each address.
pub type Names = BTreeMap<IpAddr, Name>;

pub struct Runtime {
    /// Each pod's addresses, or `None` while the runtime is unreachable. The channel is marked as
    /// changed once soon after the start, even if there is no runtime, and after that only when the
    /// value changes.
    pub pods: watch::Receiver<Option<Pods>>,
    /// The pods' names, as of the runtime's last answer.
    pub names: watch::Receiver<Names>,
    wake: Arc<Notify>,
}

impl Runtime {
    /// Starts polling the runtime at `socket`, or at the default paths if none is given.
    pub fn start(socket: Option<PathBuf>) -> Self {
        Self::with_candidates(
            socket.map_or_else(|| sockets::DEFAULT_PATHS.map(PathBuf::from).into(), |s| vec![s]),
        )
    }

    /// Returns whether a runtime answers at `socket`, or at a default path if none is given.
    pub async fn is_reachable(socket: Option<PathBuf>) -> bool {
        let mut pods = Self::start(socket).pods;
        pods.changed().await.is_ok() && pods.borrow().is_some()
    }

    fn with_candidates(candidates: Vec<PathBuf>) -> Self {
        let (sender, pods) = watch::channel(None);
        let (name_sender, names) = watch::channel(Names::new());
        let wake = Arc::new(Notify::new());
        tokio::spawn(poll::run(
            sockets::Sockets::new(candidates),
            sender,
            name_sender,
            wake.clone(),
        ));
        Self { pods, names, wake }
    }

    /// Polls the runtime now, and a few more times soon after, because a pod's network device
    /// appears before its sandbox is ready.
    pub fn refresh(&self) {
        self.wake.notify_one();
    }
}
