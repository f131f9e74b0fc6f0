//! The control socket, over which commands such as `status` and `explain` query the running agent.
//! Only root can use it. A request is one line of JSON, and so is each response.
//!
//! `client` is the commands' end and `server` is the agent's. `reports` and `explanation` define
//! the responses.
//!
//! Both ends are assumed to be the same release. The commands' output is a supported interface, but
//! this protocol is not.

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
pub use explanation::{
    EndpointView, Explanation, FrontendView, NodeShare, Route, ServiceView, SpreadView, Subject,
    Why,
};
pub use reports::{AgentStatus, Holder, Owner, PeerStatus, PoolStatus, ServiceName, TraceLine};
use serde::{Deserialize, Serialize};
pub use server::{PendingRequest, Responder, serve};

const SOCKET: &str = "control.sock";

#[derive(Deserialize, Serialize)]
pub enum Request {
    /// Asks which Service each frontend belongs to. The response is a list of [`Owner`].
    Owners,
    Status,
    /// Asks about the whole pool. The response is [`Facts`](super::overview::Facts).
    Pool,
    Explain {
        subject: Subject,
        probes: bool,
    },
    /// Starts a trace. The agent first confirms that tracing is on, and then sends a [`TraceLine`]
    /// for each trace event until the client disconnects.
    Trace(Option<Subject>),
}

pub fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join(SOCKET)
}

/// Runs `work` with a short path to the socket, through `/proc/self/fd`. A Unix socket's address
/// holds only 108 bytes (see unix(7)), and the state folder's path may be longer.
fn at_socket<T>(state_dir: &Path, work: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let folder = File::open(state_dir)?;
    work(format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd()).as_ref())
}
