//! Uses inotify to learn when to scan the manifests, and which files are still being written.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use super::folder::{Activity, Observer};
use crate::util::watcher::{Event, WatchMask, Watcher};

/// How long a file counts as being written if no close follows. A limit is needed because inotify
/// reports a change of a file's modification time like a write, and no close follows that.
const OPEN_WRITE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long to wait after an event, so that a command that changes several files can finish and
/// its changes take effect together.
const DEBOUNCE: Duration = Duration::from_millis(10);

pub struct Notifier {
    watcher: Watcher,
    /// When each file that has not been closed yet was last written to.
    open_writes: HashMap<PathBuf, Instant>,
    /// The paths with a finished change, which the next scan must read.
    changed: HashSet<PathBuf>,
    /// The paths with a finished change, which the current scan must read.
    scanning: HashSet<PathBuf>,
}

impl Notifier {
    pub fn new() -> io::Result<Self> {
        let mask = WatchMask::MODIFY
            | WatchMask::CLOSE_WRITE
            | WatchMask::CREATE
            | WatchMask::DELETE
            | WatchMask::MOVE;
        let (open_writes, changed, scanning) = Default::default();
        Ok(Self { watcher: Watcher::new(mask)?, open_writes, changed, scanning })
    }

    /// Blocks until a change has finished, or until `deadline` at most. Returns the real paths that
    /// have changed.
    pub fn wait(&mut self, deadline: Instant) -> Vec<PathBuf> {
        while self.changed.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            if self.watcher.wait(left) {
                std::thread::sleep(DEBOUNCE);
            }
            self.read_events();
        }
        self.scanning = std::mem::take(&mut self.changed);
        self.scanning.iter().cloned().collect()
    }

    fn read_events(&mut self) {
        for event in self.watcher.take_events() {
            match event {
                Event::Modified(path) => _ = self.open_writes.insert(path, Instant::now()),
                Event::Changed(path) => {
                    self.open_writes.remove(&path);
                    self.changed.insert(path);
                }
                // The lost events may include the close of any of these files.
                Event::Overflow => self.open_writes.clear(),
            }
        }
    }
}

impl Observer for Notifier {
    fn watch_directory(&mut self, directory: &Path) {
        if let Err(error) = self.watcher.add(directory) {
            tracing::debug!("cannot watch {directory:?}, so it is polled instead: {error}");
        }
    }

    fn activity(&mut self, file: &Path) -> Activity {
        self.read_events();
        if self.open_writes.get(file).is_some_and(|since| since.elapsed() < OPEN_WRITE_TIMEOUT) {
            Activity::BeingWritten
        } else if self.scanning.contains(file) {
            Activity::Written
        } else {
            Activity::None
        }
    }
}
