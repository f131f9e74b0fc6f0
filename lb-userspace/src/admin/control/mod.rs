//! The agent's socket for root's questions. A request is a line of JSON, and so is each answer.
//!
//! Both ends are one release: what is supported is the commands' output, not this protocol.

mod client;
mod explanation;
mod reports;
mod server;

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

pub use client::{Connection, NoAgent, ask};
pub use explanation::{EndpointView, Explanation, FrontendView, Route, ServiceView, Subject, Why};
pub use reports::{AgentStatus, Holder, Owner, PeerStatus, PoolStatus, ServiceName, Traced};
use serde::{Deserialize, Serialize};
pub use server::{Answers, Question, serve};

const SOCKET: &str = "control.sock";

#[derive(Deserialize, Serialize)]
pub enum Request {
    /// Answered with a list of [`Owner`].
    Owners,
    Status,
    Explain {
        subject: Subject,
        probes: bool,
    },
    /// Answered with a [`Traced`] for each decision, until the asker leaves.
    Trace(Option<Subject>),
}

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join(SOCKET)
}

/// Runs `work` on a path that fits a socket address, however long the folder's own is.
fn at_socket<T>(state_dir: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(state_dir)?;
    work(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).as_ref())
}
