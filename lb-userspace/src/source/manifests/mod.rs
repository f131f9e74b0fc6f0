//! The cluster state from Kubernetes YAML or JSON files, for sites with no cluster.

mod file;
mod folder;
mod last_good;
mod merge;
mod notify;
mod revisions;
#[cfg(test)]
mod tests;

use std::{
    path::{Component, Path},
    thread,
    time::Duration,
};

use anyhow::Context;
pub use folder::Scan;
use folder::{Activity, Folder, MISSING_GRACE};
pub use last_good::LastGood;
use notify::Notifier;

use super::{Update, Updates};

/// Catches what inotify cannot see: a network share, or the folder itself replaced.
const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Reads a folder or a single file once.
pub fn read(path: &Path) -> Scan {
    Folder::new(path, None).scan(&mut Activity::None)
}

/// Follows a folder from a new thread, until the receiver goes away.
pub fn watch(path: &Path, last_good: LastGood, updates: Updates) -> anyhow::Result<()> {
    // A mistyped path must not pass for a site without Services.
    std::fs::metadata(path)
        .with_context(|| format!("cannot read --manifests {}", path.display()))?;
    let mut notifier = Notifier::new().context("cannot start inotify")?;
    // Without `..`, which would lead a copy out of the state folder.
    let mut root = std::path::absolute(path)?;
    if root.components().any(|part| part == Component::ParentDir) {
        root = root.canonicalize()?;
    }
    let mut folder = Folder::new(&root, Some(last_good));
    let follow = move || {
        let mut synced = Some(Update::FirstListEnded);
        loop {
            let Scan { changes, problems } = folder.scan(&mut notifier);
            let changes = (!changes.is_empty()).then_some(Update::Changes(changes));
            let all = problems.into_iter().map(Update::Problem).chain(changes).chain(synced.take());
            all.for_each(|update| drop(updates.blocking_send(update)));
            if updates.is_closed() {
                return;
            }
            let timeout = if folder.awaits_missing_files() { MISSING_GRACE } else { POLL_INTERVAL };
            notifier.wait(timeout);
        }
    };
    thread::Builder::new().name("manifests".into()).spawn(follow)?;
    Ok(())
}
