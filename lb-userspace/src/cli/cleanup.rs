//! `nearside cleanup`, which removes everything that an agent has left on a node.
//!
//! A disabled agent takes the same two steps when it starts.

use std::path::Path;

use anyhow::Context;

use super::flags::Folders;
use crate::{
    admin::{control, history},
    datapath::{Pins, Table, remove_filters},
    network::Network,
    snapshot::Store,
    source::manifests::LastGood,
    util::disk,
};

pub fn run(Folders { pin_dir, state_dir }: &Folders) -> anyhow::Result<()> {
    remove_datapath(pin_dir)?;
    remove_saved_state(state_dir)
}

/// Detaches the programs, and removes the pinned maps and the nftables table.
pub fn remove_datapath(pin_dir: &Path) -> anyhow::Result<()> {
    if pin_dir.try_exists().context("cannot look at --pin-dir; nearside needs root")? {
        let pins = Pins::open(pin_dir)?;
        Network::read()?.devices.iter().try_for_each(|device| remove_filters(&device.name))?;
        pins.remove_all()?;
    }
    // The table can exist without any pins, for example if the BPF file system was unmounted.
    Table::remove().context("cannot remove the nftables table")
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
