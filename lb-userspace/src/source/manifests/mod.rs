//! Reads the cluster state from Kubernetes YAML or JSON files, for sites that have no cluster.
//!
//! `folder` reads the files that `walk` finds, whenever `notify` reports a change. `revisions`
//! keeps a file's earlier objects through a bad edit, and `last_good` keeps them through a restart.
//! `merge` then combines all files, and says which objects have changed.
//!
//! `file` parses one file in bounded time and memory. `yaml` turns it into JSON text if `yaml_cost`
//! allows that, `objects` decodes that text piece by piece with `json`, and `problems` keeps the
//! report short.

mod file;
mod folder;
mod json;
mod last_good;
mod merge;
mod notify;
mod objects;
mod problems;
mod revisions;
#[cfg(test)]
mod tests;
mod walk;
mod yaml;
mod yaml_cost;

use std::{
    path::{Component, Path},
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
pub use folder::Scan;
use folder::{Activity, Folder, MISSING_GRACE};
pub use last_good::LastGood;
use notify::Notifier;

use super::{Update, Updates};

/// The folder is also scanned at this interval, to catch what inotify does not report: changes on a
/// network file system, or the folder itself being replaced.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Reads a folder or a single file once, without watching it.
pub fn read(path: &Path) -> Scan {
    Folder::new(path, None).scan(&mut Activity::None)
}

/// Watches a folder on a new thread, and sends updates until the receiver of `updates` is dropped.
pub fn watch(path: &Path, last_good: LastGood, updates: Updates) -> anyhow::Result<()> {
    // A mistyped path must be an error, or it would look like a site without Services.
    std::fs::metadata(path)
        .with_context(|| format!("cannot read --manifests {}", path.display()))?;
    let mut notifier = Notifier::new().context("cannot start inotify")?;
    // The root must not contain `..`, which would place the last good copies outside the state
    // folder.
    let mut root = std::path::absolute(path)?;
    if root.components().any(|part| part == Component::ParentDir) {
        root = root.canonicalize()?;
    }
    let mut folder = Folder::new(&root, Some(last_good));
    let follow = move || {
        let mut synced = Some(Update::FirstListEnded);
        let (mut changed, mut next_poll) = (Vec::new(), Instant::now());
        loop {
            let Scan { changes, problems } = if next_poll <= Instant::now() {
                let scan = folder.scan(&mut notifier);
                next_poll = Instant::now() + POLL_INTERVAL;
                scan
            } else {
                folder.scan_changed(&changed, &mut notifier)
            };
            let changes = (!changes.is_empty()).then_some(Update::Changes(changes));
            let all = problems.into_iter().map(Update::Problem).chain(changes).chain(synced.take());
            all.for_each(|update| drop(updates.blocking_send(update)));
            if updates.is_closed() {
                return;
            }
            if folder.awaits_missing_files() {
                next_poll = next_poll.min(Instant::now() + MISSING_GRACE);
            }
            changed = notifier.wait(next_poll);
        }
    };
    thread::Builder::new().name("manifests".into()).spawn(follow)?;
    Ok(())
}
