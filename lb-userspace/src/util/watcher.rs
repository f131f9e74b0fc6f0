//! Watches directories with inotify, from a thread ([`Watcher`]) or a task ([`AsyncWatcher`]).
//!
//! inotify misses some changes, such as those that another machine makes on a network file system
//! (see inotify(7)). Every caller therefore also polls at some interval.

use std::{
    collections::HashMap,
    io,
    os::fd::{AsRawFd, RawFd},
    path::{Path, PathBuf},
    time::Duration,
};

pub use inotify::WatchMask;
use inotify::{EventMask, Inotify, WatchDescriptor};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{Interest, unix::AsyncFd};

#[derive(Debug, PartialEq)]
pub enum Event {
    /// The file was written to, and its writer may not have finished.
    Modified(PathBuf),
    /// The path had any other event in the watcher's mask, such as a close, a rename or a removal.
    Changed(PathBuf),
    /// The kernel's queue was full, so some events were lost.
    Overflow,
}

pub struct Watcher {
    inotify: Inotify,
    mask: WatchMask,
    directories: HashMap<WatchDescriptor, PathBuf>,
}

impl Watcher {
    pub fn new(mask: WatchMask) -> io::Result<Self> {
        Ok(Self { inotify: Inotify::init()?, mask, directories: HashMap::new() })
    }

    /// Watches a directory, but not its subdirectories. Adding the same one again is harmless.
    pub fn add(&mut self, directory: &Path) -> io::Result<()> {
        let watch = self.inotify.watches().add(directory, self.mask)?;
        self.directories.insert(watch, directory.into());
        Ok(())
    }

    /// Blocks until there may be events to take. Returns false if `timeout` passes first.
    pub fn wait(&self, timeout: Duration) -> bool {
        let timeout = Timespec::try_from(timeout).unwrap_or_default();
        poll(&mut [PollFd::new(&self.inotify, PollFlags::IN)], Some(&timeout)) != Ok(0)
    }

    /// Returns the events that have happened so far, without blocking.
    pub fn take_events(&mut self) -> Vec<Event> {
        std::iter::from_fn(|| self.read().ok()).flatten().collect()
    }

    /// Reads one buffer of events, or fails with `WouldBlock` if there are none.
    fn read(&mut self) -> io::Result<Vec<Event>> {
        let (mut buffer, mut events) = ([0; 4096], Vec::new());
        for event in self.inotify.read_events(&mut buffer)? {
            if event.mask.contains(EventMask::Q_OVERFLOW) {
                events.push(Event::Overflow);
            }
            // The kernel sends this when it removes a watch, as when the directory is deleted.
            if event.mask.contains(EventMask::IGNORED) {
                self.directories.remove(&event.wd);
            }
            let Some(directory) = self.directories.get(&event.wd) else { continue };
            let path = directory.join(event.name.unwrap_or_default());
            let is_write = event.mask.contains(EventMask::MODIFY);
            events.push(if is_write { Event::Modified(path) } else { Event::Changed(path) });
        }
        Ok(events)
    }
}

impl AsRawFd for Watcher {
    fn as_raw_fd(&self) -> RawFd {
        self.inotify.as_raw_fd()
    }
}

pub struct AsyncWatcher(AsyncFd<Watcher>);

impl AsyncWatcher {
    #[expect(unsafe_code, reason = "tokio cannot check who owns a descriptor")]
    pub fn new(mask: WatchMask) -> io::Result<Self> {
        let watcher = Watcher::new(mask)?;
        // SAFETY: The watcher owns its descriptor, and is never replaced by another watcher.
        Ok(Self(unsafe { AsyncFd::register_with_interest(watcher, Interest::READABLE) }?))
    }

    pub fn add(&mut self, directory: &Path) -> io::Result<()> {
        self.0.get_mut().add(directory)
    }

    /// Waits for any event, including the removal of a watch. It is safe to cancel.
    pub async fn changed(&mut self) -> io::Result<()> {
        self.0.async_io_mut(Interest::READABLE, Watcher::read).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::{fs, io::Write};

    use super::*;

    #[test]
    fn a_write_and_its_close_are_separate_events_and_a_deleted_directory_is_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let (directory, path) = (folder.path().to_owned(), folder.path().join("file"));
        let mut watcher = Watcher::new(WatchMask::MODIFY | WatchMask::CLOSE_WRITE).unwrap();
        watcher.add(&directory).unwrap();
        assert!(watcher.directories.len() == 1 && !watcher.wait(Duration::ZERO));

        let mut file = fs::File::create_new(&path).unwrap();
        file.write_all(b"text").unwrap();
        assert!(watcher.wait(Duration::ZERO));
        assert_eq!(watcher.take_events(), [Event::Modified(path.clone())]);
        drop(file);
        assert_eq!(watcher.take_events(), [Event::Changed(path)]);

        drop(folder);
        assert!(watcher.wait(Duration::from_secs(5)));
        assert_eq!(watcher.take_events(), []);
        assert!(watcher.directories.is_empty());
    }

    #[tokio::test]
    async fn an_async_watcher_wakes_for_a_new_file_and_not_before() {
        let folder = tempfile::tempdir().unwrap();
        let mut watcher = AsyncWatcher::new(WatchMask::CREATE).unwrap();
        watcher.add(folder.path()).unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(10), watcher.changed()).await.is_err());
        fs::write(folder.path().join("file"), "").unwrap();
        tokio::time::timeout(Duration::from_secs(5), watcher.changed()).await.unwrap().unwrap();
    }
}
