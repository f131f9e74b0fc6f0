//! Keeps a copy of the last good version of each manifest, so that its objects are still served if
//! the agent restarts after a bad edit.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::file;
use crate::util::disk;

/// The folder of copies. Each copy is stored under its manifest's absolute path, inside this
/// folder.
pub struct LastGood {
    /// The folder's name starts with a dot, so that the copies are not read as manifests if the
    /// state folder is inside the manifests' folder.
    directory: PathBuf,
}

impl LastGood {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join(".last-good") }
    }

    /// Returns the path and the saved content of each manifest below `root` that has a copy.
    pub fn load(&self, root: &Path) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
        let below_root = self.copies().filter(move |(manifest, _)| manifest.starts_with(root));
        below_root.filter_map(|(manifest, copy)| Some((manifest, file::read(&copy).ok()?)))
    }

    /// Saves a copy. A failure, as on a full or read-only disk, is only logged.
    pub fn save(&self, manifest: &Path, bytes: &[u8]) {
        let copy = self.copy_of(manifest);
        if fs::read(&copy).is_ok_and(|saved| saved == bytes) {
            return;
        }
        let draft = self.directory.join(".draft");
        if let Err(error) = disk::replace(&copy, &draft, |mut file| file.write_all(bytes)) {
            tracing::warn!("cannot keep a copy of {manifest:?} in {:?}: {error}", self.directory);
        }
    }

    pub fn remove(&self, manifest: &Path) {
        let copy = self.copy_of(manifest);
        if let Err(error) = disk::remove(&copy) {
            tracing::warn!("cannot remove {copy:?}: {error}");
        }
    }

    pub fn keep_only(&self, should_keep: impl Fn(&Path) -> bool) {
        let unwanted = self.copies().filter(|(manifest, _)| !should_keep(manifest));
        unwanted.for_each(|(manifest, _)| self.remove(&manifest));
    }

    pub fn remove_all(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    fn copy_of(&self, manifest: &Path) -> PathBuf {
        self.directory.join(manifest.strip_prefix("/").unwrap_or(manifest))
    }

    /// Returns the path of each manifest that has a copy, together with the path of that copy.
    fn copies(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let files = WalkDir::new(&self.directory).into_iter().flatten();
        files.filter(|entry| entry.file_type().is_file()).filter_map(|copy| {
            let manifest = Path::new("/").join(copy.path().strip_prefix(&self.directory).ok()?);
            Some((manifest, copy.into_path()))
        })
    }
}
