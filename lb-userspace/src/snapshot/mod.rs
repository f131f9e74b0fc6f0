//! The snapshot: a copy of the cluster state on disk, from which the agent can start while the API
//! server is unreachable.
//!
//! [`Store`] loads and replaces the file, `format` defines its bytes, and [`Saver`] decides when to
//! write it. [`AssignmentFile`] keeps the assignments of the pool's addresses in a file of their
//! own.

mod assignments;
mod format;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod saver;
#[cfg(test)]
mod tests;

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

pub use assignments::AssignmentFile;
use format::Unreadable;
pub use format::{Header, boot_id};
pub use saver::Saver;
use tracing::error;

use crate::{
    cluster::{Name, Object},
    util::disk,
};

const FILE_NAME: &str = "snapshot";

pub struct Snapshot {
    pub header: Header,
    pub objects: Vec<Object>,
}

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
}

impl Store {
    pub fn new(state_dir: &Path) -> Self {
        Self { folder: state_dir.into() }
    }

    /// Loads this node's snapshot. A snapshot that is damaged, too new or another node's is logged
    /// and renamed, so that the next save does not overwrite it.
    pub fn load(&self, node: &Name) -> Option<Snapshot> {
        let path = self.folder.join(FILE_NAME);
        let file = match File::open(&path) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            Err(error) => {
                error!("cannot open {}: {error}", path.display());
                return None;
            }
        };
        let (suffix, why) = match format::read(file) {
            Ok(snapshot) if snapshot.header.node == *node => return Some(snapshot),
            Ok(other) => {
                ("foreign", format!("is that of the node {:?}", other.header.node.as_str()))
            }
            Err(Unreadable::Newer(version)) => ("newer", format!("has the newer format {version}")),
            Err(Unreadable::Damaged(error)) => {
                ("damaged", format!("is damaged: {:?}", error.to_string()))
            }
        };
        let aside = path.with_extension(suffix);
        match fs::rename(&path, &aside) {
            Ok(()) => error!("the snapshot {why}; it is set aside as {}", aside.display()),
            Err(error) => error!("the snapshot {why}, and cannot be set aside: {error}"),
        }
        None
    }

    fn save(&self, snapshot: &Snapshot) -> io::Result<()> {
        let path = self.folder.join(FILE_NAME);
        disk::replace(&path, &path.with_extension("draft"), |file| format::write(snapshot, file))
    }

    pub fn remove_all(&self) -> io::Result<()> {
        let files = ["", "draft", "damaged", "newer", "foreign"]
            .map(|s| self.folder.join(FILE_NAME).with_extension(s));
        files
            .iter()
            .try_for_each(|file| disk::remove(file))
            .and(AssignmentFile::remove(&self.folder))
    }
}
