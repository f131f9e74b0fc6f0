//! Waits for the two things that stop the agent: a signal, or the disable file.

use std::{path::Path, time::Duration};

use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use super::{
    disk::disable_file,
    watcher::{AsyncWatcher, WatchMask},
};

/// How often the disable file is checked if inotify cannot watch the state folder.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How often the file is checked even with a watch. inotify does not report that a folder has been
/// mounted over, or that it was removed while a file in it is open.
const POLL_INTERVAL_WITH_WATCH: Duration = Duration::from_secs(30);

/// Waits until the disable file exists if `is_disabled` is true, and until it is gone otherwise.
pub async fn until_disabled_is(state_dir: &Path, is_disabled: bool) {
    let mask = WatchMask::CREATE | WatchMask::DELETE | WatchMask::MOVE | WatchMask::MOVE_SELF;
    let mut watcher = AsyncWatcher::new(mask).ok();
    loop {
        // The watch is added again each time, because the folder may have been created or replaced.
        let watching = watcher.as_mut().and_then(|w| w.add(state_dir).is_ok().then_some(w));
        if disable_file(state_dir).exists() == is_disabled {
            return;
        }
        match watching {
            Some(watcher) => drop(timeout(POLL_INTERVAL_WITH_WATCH, watcher.changed()).await),
            None => sleep(POLL_INTERVAL).await,
        }
    }
}

/// Returns a future that completes on SIGTERM or SIGINT. The handlers are installed by this call,
/// so a signal is not lost if it arrives before the future is first polled.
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
