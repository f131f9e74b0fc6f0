//! The addresses that this node's pods have now, from the container runtime over CRI.

mod grpc;
mod inventory;
mod messages;
mod poll;
mod sockets;
#[cfg(test)]
mod tests;

use std::{path::PathBuf, sync::Arc};

use tokio::sync::{Notify, watch};

use crate::cluster::Pods;

pub struct Runtime {
    /// `None` while the runtime cannot be asked. It is marked as changed soon after the start,
    /// whatever the outcome, and from then on only by a change.
    pub pods: watch::Receiver<Option<Pods>>,
    wake: Arc<Notify>,
}

impl Runtime {
    /// With no socket given, it tries the usual ones.
    pub fn start(socket: Option<PathBuf>) -> Self {
        Self::among(socket.map_or_else(|| sockets::USUAL.map(PathBuf::from).into(), |s| vec![s]))
    }

    /// Whether one answers now.
    pub async fn is_there(socket: Option<PathBuf>) -> bool {
        let mut pods = Self::start(socket).pods;
        pods.changed().await.is_ok() && pods.borrow().is_some()
    }

    fn among(candidates: Vec<PathBuf>) -> Self {
        let (sender, pods) = watch::channel(None);
        let wake = Arc::new(Notify::new());
        tokio::spawn(poll::run(sockets::Sockets::new(candidates), sender, wake.clone()));
        Self { pods, wake }
    }

    /// Looks now, and a few more times soon: a pod's device appears before its sandbox is ready.
    pub fn refresh(&self) {
        self.wake.notify_one();
    }
}
