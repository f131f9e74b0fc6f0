//! `nearside cleanup`, which removes everything that an agent has left on a node.
//!
//! A disabled agent takes the same two steps when it starts. `deploy/nearside-cleanup.sh` removes
//! the same things on a node that has no binary, and must change together with this file.

use std::path::{Path, PathBuf};

use anyhow::Context;

use super::flags::{Cleanup, Folders};
use crate::{
    admin::{control, history},
    datapath::{Pins, Table, cgroup_root, open_cgroup, remove_filters, remove_leftovers},
    network::{Device, Network, filters, keep_solicited_groups},
    snapshot::Store,
    source::manifests::LastGood,
    util::disk,
};

pub fn run(
    Cleanup { folders: Folders { pin_dir, state_dir }, cgroup }: Cleanup,
) -> anyhow::Result<()> {
    remove_datapath(&pin_dir, cgroup)?;
    remove_saved_state(&state_dir)
}

/// Detaches the programs, and removes the pinned maps and the nftables table.
pub fn remove_datapath(pin_dir: &Path, cgroup: Option<PathBuf>) -> anyhow::Result<()> {
    let has_pins = pin_dir.try_exists().context("cannot look at --pin-dir; nearside needs root")?;
    let pins = has_pins.then(|| Pins::open(pin_dir)).transpose()?;
    // Filters and the table can exist without any pins, for example if the BPF file system was
    // unmounted.
    let devices = Network::read()?.devices;
    let mut with_filters = devices.iter().filter(|device| can_have_filters(device));
    with_filters.try_for_each(|device| remove_filters(&device.name))?;
    pins.map(Pins::remove_all).transpose()?;
    Table::remove().context("cannot remove the nftables table")?;
    keep_solicited_groups([].into()).context("cannot remove the proxy neighbour entries")?;
    // Nothing can be attached to a cgroup that does not exist.
    match cgroup.or_else(|| cgroup_root().ok()).filter(|cgroup| cgroup.exists()) {
        Some(cgroup) => remove_leftovers(&open_cgroup(&cgroup)?),
        None => Ok(()),
    }
}

/// A kernel without `CONFIG_NET_CLS` refuses even to list filters. Its node must still count as
/// clean, or it would hold up an uninstall.
fn can_have_filters(device: &Device) -> bool {
    !filters(device.index, true).is_err_and(|error| error.raw_os_error() == Some(libc::EOPNOTSUPP))
}

/// Removes every file that an agent has saved. The disable file stays, since the operator made it.
pub fn remove_saved_state(state_dir: &Path) -> anyhow::Result<()> {
    let removed = LastGood::new(state_dir)
        .remove_all()
        .and(Store::new(state_dir).remove_all())
        .and(history::remove(state_dir))
        .and(disk::remove(&control::socket_path(state_dir)));
    removed.with_context(|| format!("cannot clean {}", state_dir.display()))
}
