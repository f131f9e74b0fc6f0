//! Copies of the manifests as they last read whole, so that a bad edit survives a restart too.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

use super::file;
use crate::util::disk;

/// Each copy lies at its manifest's absolute path, below one folder.
pub struct LastGood {
    /// Hidden, so that it is not read as manifests if the state folder lies among them.
    directory: PathBuf,
}

impl LastGood {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join(".last-good") }
    }

    /// The manifests below `root` that have a copy, with its content.
    pub fn load(&self, root: &Path) -> impl Iterator<Item = (PathBuf, Vec<u8>)> {
        let below_root = self.copies().filter(move |(manifest, _)| manifest.starts_with(root));
        below_root.filter_map(|(manifest, copy)| Some((manifest, file::read(&copy).ok()?)))
    }

    /// A full or read-only disk costs the copy and nothing else.
    pub fn save(&self, manifest: &Path, bytes: &[u8]) {
        let copy = self.directory.join(manifest.strip_prefix("/").unwrap_or(manifest));
        if fs::read(&copy).is_ok_and(|saved| saved == bytes) {
            return;
        }
        let draft = self.directory.join(".draft");
        if let Err(error) = disk::replace(&copy, &draft, |mut file| file.write_all(bytes)) {
            tracing::warn!("cannot keep a copy of {manifest:?} in {:?}: {error}", self.directory);
        }
    }

    pub fn keep_only(&self, is_wanted: impl Fn(&Path) -> bool) {
        for (_, copy) in self.copies().filter(|(manifest, _)| !is_wanted(manifest)) {
            if let Err(error) = fs::remove_file(&copy) {
                tracing::warn!("cannot remove {copy:?}: {error}");
            }
        }
    }

    pub fn remove_all(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Each manifest's path, and its copy's.
    fn copies(&self) -> impl Iterator<Item = (PathBuf, PathBuf)> {
        let files = WalkDir::new(&self.directory).into_iter().flatten();
        files.filter(|entry| entry.file_type().is_file()).filter_map(|copy| {
            let manifest = Path::new("/").join(copy.path().strip_prefix(&self.directory).ok()?);
            Some((manifest, copy.into_path()))
        })
    }
}
