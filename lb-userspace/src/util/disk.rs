//! Files that only root can read, and that a power cut leaves whole.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// While it exists, the node is left to itself.
pub fn disable_file(state_dir: &Path) -> PathBuf {
    state_dir.join("disabled")
}

pub fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Whenever the power fails, `path` has its old content or the new.
pub fn replace(
    path: &Path,
    draft: &Path,
    write: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    let steps = || {
        create_private(folder)?;
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        write(&file)?;
        file.sync_all()?;
        fs::rename(draft, path)?;
        File::open(folder)?.sync_all()
    };
    // A full disk gets its space back.
    steps().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// An absent file is no error.
pub fn remove(path: &Path) -> io::Result<()> {
    if path.try_exists()? { fs::remove_file(path) } else { Ok(()) }
}
