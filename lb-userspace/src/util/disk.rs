//! Writes files that only root can read, and that a power cut cannot leave half written.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

/// Returns the path of the file that disables nearside on this node for as long as it exists.
pub fn disable_file(state_dir: &Path) -> PathBuf {
    state_dir.join("disabled")
}

pub fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Replaces `path` atomically, by writing `draft` and renaming it. After a power cut at any moment,
/// `path` has either its old content or the new.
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
    // A failed draft is removed, so that a full disk gets that space back.
    steps().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// Removes a file, and succeeds if the file does not exist.
pub fn remove(path: &Path) -> io::Result<()> {
    if path.try_exists()? { fs::remove_file(path) } else { Ok(()) }
}
