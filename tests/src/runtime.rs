//! Runs the fake container runtime on a thread, to tell an agent where the lab's pods are.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    thread,
};

use fake_cri::Fake;
use tokio::sync::oneshot;

pub struct Runtime {
    fake: Fake,
    /// Dropping this ends the thread.
    _stop: oneshot::Sender<()>,
}

impl Runtime {
    pub fn start(socket: PathBuf) -> Self {
        let tokio = tokio::runtime::Builder::new_current_thread().enable_io().build().unwrap();
        let fake = tokio.block_on(async { Fake::at(&socket, Vec::new()) });
        let (_stop, stopped) = oneshot::channel();
        thread::spawn(move || tokio.block_on(stopped));
        Self { fake, _stop }
    }

    pub fn socket(&self) -> &Path {
        &self.fake.socket
    }

    /// Replaces all pods. Each is given as its UID, which is also its name, and its address.
    pub fn set_pods(&self, pods: impl IntoIterator<Item = (String, IpAddr)>) {
        let sandboxes = pods.into_iter().map(|(uid, ip)| {
            let (mut sandbox, status) = fake_cri::ready(&uid, 0, &[&ip.to_string()]);
            // A real sandbox keeps its address for life, so a new address needs a new ID.
            sandbox.id = format!("{uid} {ip}");
            (sandbox.metadata.namespace, sandbox.metadata.name) = ("default".into(), uid);
            (sandbox, status)
        });
        self.fake.script().sandboxes = sandboxes.collect();
    }
}
