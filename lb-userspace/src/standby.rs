//! Taking nearside off a node: once, or for as long as it is disabled.

use std::{
    env, io, net::SocketAddr, os::unix::process::CommandExt, path::Path, process::Command,
    time::Duration,
};

use anyhow::Context;
use inotify::{Inotify, WatchMask};
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};
use tracing::warn;

use crate::{
    control,
    datapath::{Pins, Table, remove_filters},
    disk::{self, disable_file},
    healthz::{Healthz, KUBE_PROXY_PORT},
    history,
    network::Network,
    snapshot::Store,
    source::manifests::LastGood,
};

const LOOK_EVERY: Duration = Duration::from_secs(1);
/// A watch misses a folder that is mounted over, or removed while a file in it is open.
const LOOK_IF_WATCHING: Duration = Duration::from_secs(30);

/// Returns once the disable file exists, or once it does not.
pub async fn until_disabled_is(state_dir: &Path, wanted: bool) {
    let mut watcher = new_watcher().ok();
    loop {
        // Each time, since the folder may be new.
        let changes =
            WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::MOVE_SELF;
        let watching =
            watcher.as_mut().filter(|w| w.get_ref().watches().add(state_dir, changes).is_ok());
        if disable_file(state_dir).exists() == wanted {
            return;
        }
        match watching {
            Some(watcher) => drop(timeout(LOOK_IF_WATCHING, next_events(watcher)).await),
            None => sleep(LOOK_EVERY).await,
        }
    }
}

#[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
fn new_watcher() -> io::Result<AsyncFd<Inotify>> {
    let inotify = Inotify::init()?;
    // SAFETY: it owns its descriptor, and is never swapped for another.
    Ok(unsafe { AsyncFd::register_with_interest(inotify, Interest::READABLE) }?)
}

async fn next_events(watcher: &mut AsyncFd<Inotify>) -> io::Result<()> {
    let read = |inotify: &mut Inotify| inotify.read_events(&mut [0; 1024]).map(drop);
    watcher.async_io_mut(Interest::READABLE, read).await
}

/// Listens from the call on, so that a signal during the start is not lost.
pub fn stop_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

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
