//! Waits for what stops the agent: a signal, or the disable file.

use std::{io, path::Path, time::Duration};

use inotify::{Inotify, WatchMask};
use tokio::{
    io::{Interest, unix::AsyncFd},
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use super::disk::disable_file;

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
