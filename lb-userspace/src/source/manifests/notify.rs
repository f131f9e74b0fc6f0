//! Learns from inotify when to scan, and which files a writer has not finished.

use std::{
    collections::{HashMap, HashSet},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use inotify::{EventMask, Inotify, WatchDescriptor, WatchMask};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::folder::{Activity, Observer};

/// Setting a file's time looks like a write that is never closed, so no wait is for ever.
const ABANDONED_WRITE: Duration = Duration::from_secs(300);
/// Lets a command that changes several files finish, so that they take effect together.
const SETTLE: Duration = Duration::from_millis(10);

pub struct Notifier {
    inotify: Inotify,
    directories: HashMap<WatchDescriptor, PathBuf>,
    open_writes: HashMap<PathBuf, Instant>,
    /// Finished changes that the next scan has to see, and those that the current one does.
    changed: HashSet<PathBuf>,
    scanning: HashSet<PathBuf>,
}

impl Notifier {
    pub fn new() -> io::Result<Self> {
        let (directories, open_writes, changed, scanning) = Default::default();
        Ok(Self { inotify: Inotify::init()?, directories, open_writes, changed, scanning })
    }

    /// Waits at most `timeout` for a finished change.
    pub fn wait(&mut self, timeout: Duration) {
        let deadline = Instant::now() + timeout;
        while self.changed.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let left = Timespec::try_from(left).unwrap_or_default();
            if poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], Some(&left)) != Ok(0) {
                std::thread::sleep(SETTLE);
            }
            self.read_events();
        }
        self.scanning = std::mem::take(&mut self.changed);
    }

    fn read_events(&mut self) {
        let mut buffer = [0; 4096];
        while let Ok(events) = self.inotify.read_events(&mut buffer) {
            for event in events {
                if event.mask.contains(EventMask::Q_OVERFLOW) {
                    self.open_writes.clear();
                }
                if event.mask.contains(EventMask::IGNORED) {
                    self.directories.remove(&event.wd);
                }
                let Some(directory) = self.directories.get(&event.wd) else { continue };
                let path = directory.join(event.name.unwrap_or_default());
                if event.mask.contains(EventMask::MODIFY) {
                    self.open_writes.insert(path, Instant::now());
                } else {
                    self.open_writes.remove(&path);
                    self.changed.insert(path);
                }
            }
        }
    }
}

impl Observer for Notifier {
    fn entering(&mut self, directory: &Path) {
        let mask = WatchMask::MODIFY
            | WatchMask::CLOSE_WRITE
            | WatchMask::CREATE
            | WatchMask::DELETE
            | WatchMask::MOVE;
        let Ok(directory) = directory.canonicalize() else { return };
        match self.inotify.watches().add(&directory, mask) {
            Ok(watch) => drop(self.directories.insert(watch, directory)),
            Err(error) => tracing::debug!("{directory:?} is only polled: {error}"),
        }
    }

    /// Goes by the real file, as a link's target may be written in a folder that no walk enters.
    fn activity(&mut self, file: &Path) -> Activity {
        let Ok(file) = file.canonicalize() else { return Activity::None };
        if let Some(folder) = file.parent().filter(|&f| !self.directories.values().any(|d| d == f))
        {
            self.entering(folder);
        }
        self.read_events();
        if self.open_writes.get(&file).is_some_and(|since| since.elapsed() < ABANDONED_WRITE) {
            Activity::BeingWritten
        } else if self.scanning.contains(&file) {
            Activity::Written
        } else {
            Activity::None
        }
    }
}
