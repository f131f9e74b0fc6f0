//! Copies of the manifests as they last read cleanly, so that a bad edit survives a restart too.

use std::{
    collections::HashSet,
    fs::{self, DirBuilder, File},
    hash::Hasher,
    io::{self, Write},
    os::unix::{ffi::OsStrExt, fs::DirBuilderExt},
    path::{Path, PathBuf},
};

use super::file;
use crate::cluster::Object;

pub struct LastGood {
    /// Hidden, so that it is not read as manifests if the state folder lies among them.
    directory: PathBuf,
}

impl LastGood {
    pub fn new(state_dir: &Path) -> Self {
        Self { directory: state_dir.join(".last-good") }
    }

    pub fn load(&self, manifest: &Path) -> Vec<Object> {
        let copy = file::read(&self.copy_of(manifest));
        copy.map(|bytes| file::parse(manifest, &bytes).objects).unwrap_or_default()
    }

    /// A full or read-only disk costs the copy and nothing else.
    pub fn save(&self, manifest: &Path, bytes: &[u8]) {
        let copy = self.copy_of(manifest);
        if fs::read(&copy).is_ok_and(|saved| saved == bytes) {
            return;
        }
        if let Err(error) = self.replace(&copy, bytes) {
            tracing::warn!("cannot keep a copy of {manifest:?} in {:?}: {error}", self.directory);
        }
    }

    pub fn keep_only<'a>(&self, manifests: impl Iterator<Item = &'a PathBuf>) {
        let wanted: HashSet<_> = manifests.map(|manifest| self.copy_of(manifest)).collect();
        let copies = fs::read_dir(&self.directory).into_iter().flatten().flatten();
        for copy in copies.map(|entry| entry.path()).filter(|copy| !wanted.contains(copy)) {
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

    fn copy_of(&self, manifest: &Path) -> PathBuf {
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(manifest.as_os_str().as_bytes());
        self.directory.join(format!("{:016x}", hasher.finish()))
    }

    fn replace(&self, copy: &Path, bytes: &[u8]) -> io::Result<()> {
        // Private, as a manifest may hold Secrets beside its Services.
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let draft = self.directory.join("draft");
        let mut file = File::create(&draft)?;
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(draft, copy)
    }
}
