//! What `nearside run` does while nearside is disabled on the node.
//!
//! The process cleans the node and then stays up to answer health probes, so that its pod is not
//! restarted again and again.

use std::{env, net::SocketAddr, os::unix::process::CommandExt, path::PathBuf, process::Command};

use anyhow::Context;
use tracing::warn;

use super::{cleanup, flags::Folders};
use crate::{
    admin::healthz::{Healthz, KUBE_PROXY_PORT},
    util::{
        disk::disable_file,
        stop::{stop_signal, until_disabled_is},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum DisabledBy {
    /// `--disabled` is set, which lasts until the process ends.
    Flag,
    /// The disable file exists. The agent starts when that file is removed.
    File,
}

pub async fn run(
    Folders { pin_dir, state_dir }: &Folders,
    cgroup: Option<PathBuf>,
    disabled_by: DisabledBy,
    mut health_addresses: Vec<SocketAddr>,
) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    cleanup::remove_datapath(pin_dir, cgroup)?;
    // This is only a warning, because files left on a read-only disk do not affect traffic.
    cleanup::remove_saved_state(state_dir).unwrap_or_else(|error| warn!("{error:#}"));
    health_addresses.retain(|address| address.port() != KUBE_PROXY_PORT);
    let healthz = Healthz::start(&health_addresses, Vec::new())?;
    healthz.set_disabled();
    let cause = match disabled_by {
        DisabledBy::Flag => "--disabled".into(),
        DisabledBy::File => disable_file(state_dir).display().to_string(),
    };
    warn!("disabled by {cause}; nothing of nearside's is attached");
    tokio::select! {
        () = stop => Ok(()),
        () = until_disabled_is(state_dir, false), if disabled_by == DisabledBy::File => restart(),
    }
}

/// Executes this program again with the same arguments, to enter or leave the disabled state.
/// None of the agent's threads or open maps survive the `exec`.
pub fn restart() -> anyhow::Result<()> {
    let error = Command::new(env::current_exe()?).args(env::args_os().skip(1)).exec();
    Err(error).context("cannot restart this process")
}
