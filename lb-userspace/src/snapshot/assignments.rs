//! Keeps the assignments of the pool's addresses on disk. They are not part of the snapshot, which
//! lags by up to a minute and which a site with manifests lacks.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
};

use serde::{Deserialize, Serialize};
use tracing::error;

use crate::{
    cluster::{Assignments, Name},
    util::disk,
};

const FILE_NAME: &str = "assignments";

#[derive(Deserialize, Serialize)]
struct Contents {
    /// A disk image may be copied to other nodes, whose pools have other assignments.
    node: Name,
    table: Assignments,
}

pub struct AssignmentFile {
    path: PathBuf,
    node: Name,
    saved: Assignments,
    /// A thread writes the file, since a slow disk must not delay updates of the maps. It starts
    /// with the first change.
    writer: Option<(mpsc::Sender<Contents>, thread::JoinHandle<()>)>,
}

impl AssignmentFile {
    /// A file that is missing or damaged holds no assignments. The agent then recovers them from
    /// the Services' status and from its peers.
    pub fn open(state_dir: &Path, node: &Name) -> Self {
        let path = state_dir.join(FILE_NAME);
        let contents = fs::read(&path).ok().and_then(|bytes| {
            let contents = serde_json::from_slice::<Contents>(&bytes);
            contents.inspect_err(|_| error!("{} is damaged, and is ignored", path.display())).ok()
        });
        let saved = contents.filter(|contents| contents.node == *node).map(|found| found.table);
        Self { path, node: node.clone(), saved: saved.unwrap_or_default(), writer: None }
    }

    pub fn saved(&self) -> Assignments {
        self.saved.clone()
    }

    /// Starts to write the assignments, unless the file has them. Returns whether they have
    /// changed.
    pub fn save(&mut self, assignments: &Assignments) -> bool {
        if self.saved == *assignments {
            return false;
        }
        self.saved = assignments.clone();
        if self.writer.is_none() {
            let (path, (sender, receiver)) = (self.path.clone(), mpsc::channel());
            let thread = thread::Builder::new().name("assignments".into());
            let thread = thread.spawn(move || write_each(&path, &receiver));
            let thread = thread.inspect_err(|error| error!("cannot save the assignments: {error}"));
            self.writer = thread.ok().map(|thread| (sender, thread));
        }
        if let Some((sender, _)) = &self.writer {
            let _ = sender.send(Contents { node: self.node.clone(), table: assignments.clone() });
        }
        true
    }

    pub fn remove(state_dir: &Path) -> io::Result<()> {
        let path = state_dir.join(FILE_NAME);
        disk::remove(&path.with_extension("draft")).and(disk::remove(&path))
    }
}

/// Waits for the last write.
impl Drop for AssignmentFile {
    fn drop(&mut self) {
        if let Some((sender, thread)) = self.writer.take() {
            drop(sender);
            let _ = thread.join();
        }
    }
}

fn write_each(path: &Path, versions: &mpsc::Receiver<Contents>) {
    while let Ok(next) = versions.recv() {
        let latest = versions.try_iter().last().unwrap_or(next);
        let write = |mut file: &fs::File| file.write_all(&serde_json::to_vec(&latest)?);
        if let Err(error) = disk::replace(path, &path.with_extension("draft"), write) {
            error!("cannot save the assignments in {}: {error}", path.display());
        }
    }
}
