//! Taking nearside off a node: once, or for as long as it is disabled.

use std::{env, net::SocketAddr, os::unix::process::CommandExt, path::Path, process::Command};

use anyhow::Context;
use tracing::warn;

use crate::{
    admin::{
        control,
        healthz::{Healthz, KUBE_PROXY_PORT},
        history,
    },
    datapath::{Pins, Table, remove_filters},
    network::Network,
    snapshot::Store,
    source::manifests::LastGood,
    util::{
        disk::{self, disable_file},
        stop::{stop_signal, until_disabled_is},
    },
};

/// Starts this process over, which leaves nothing of the agent's threads and maps behind.
pub fn start_over() -> anyhow::Result<()> {
    let error = Command::new(env::current_exe()?).args(env::args_os().skip(1)).exec();
    Err(error).context("cannot start over")
}

/// Cleans the node, and then only answers probes.
pub async fn run(
    (pin_dir, state_dir): (&Path, &Path),
    is_by_flag: bool,
    mut health_addresses: Vec<SocketAddr>,
) -> anyhow::Result<()> {
    let stop = stop_signal()?;
    detach(pin_dir)?;
    // A read-only disk must not make a clean node look as if it were not.
    forget(state_dir).unwrap_or_else(|error| warn!("{error:#}"));
    health_addresses.retain(|address| address.port() != KUBE_PROXY_PORT);
    let healthz = Healthz::start(&health_addresses, Vec::new());
    healthz.set_disabled();
    let cause = match is_by_flag {
        true => "--disabled".into(),
        false => disable_file(state_dir).display().to_string(),
    };
    warn!("disabled by {cause}; nothing of nearside's is attached");
    tokio::select! {
        () = stop => Ok(()),
        () = until_disabled_is(state_dir, false), if !is_by_flag => start_over(),
    }
}

pub fn detach(pin_dir: &Path) -> anyhow::Result<()> {
    if pin_dir.try_exists().context("cannot look at --pin-dir; nearside needs root")? {
        let pins = Pins::open(pin_dir)?;
        Network::read()?.devices.iter().try_for_each(|device| remove_filters(&device.name))?;
        pins.remove_all()?;
    }
    // Also with no pins, which go with a BPF file system that someone has unmounted.
    Table::remove().context("cannot remove the nftables table")
}

/// Removes all that an agent has saved. The disable file is the operator's, and stays.
pub fn forget(state_dir: &Path) -> anyhow::Result<()> {
    let removed = LastGood::new(state_dir)
        .remove_all()
        .and(Store::new(state_dir).remove_all())
        .and(history::remove(state_dir))
        .and(disk::remove(&control::socket_path(state_dir)));
    removed.with_context(|| format!("cannot clean {}", state_dir.display()))
}
