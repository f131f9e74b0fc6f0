//! The pin folder: `links/HOOK` and `vN/MAP`, where N is the layout version.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use lb_common::LAYOUT_VERSION;

const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
const LINKS: &str = "links";

pub struct Pins {
    root: PathBuf,
    _lock: File,
}

impl Pins {
    /// Creates the folder if need be, and locks it against a second agent.
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let (shown, root) = (root.display(), std::path::absolute(root)?);
        let existing = root.ancestors().find(|folder| folder.exists()).unwrap_or(&root);
        let file_system =
            rustix::fs::statfs(existing).with_context(|| format!("cannot use {shown}"))?;
        ensure!(
            file_system.f_type as u32 == BPF_FS_MAGIC,
            "--pin-dir {shown} is not on a BPF file system; mount one with \
             `mount -t bpf bpf /sys/fs/bpf`"
        );
        create_private(&root)?;
        let lock = File::open(&root).with_context(|| format!("cannot open {shown}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!("an agent is running on {shown}; stop it first"),
            outcome => outcome.with_context(|| format!("cannot lock {shown}"))?,
        }
        Ok(Self { root, _lock: lock })
    }

    pub(super) fn map(&self, name: &str) -> PathBuf {
        self.root.join(format!("v{LAYOUT_VERSION}")).join(name)
    }

    pub(super) fn link(&self, name: &str) -> PathBuf {
        self.root.join(LINKS).join(name)
    }

    pub(super) fn links(&self) -> impl Iterator<Item = PathBuf> + use<> {
        fs::read_dir(self.root.join(LINKS))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
    }

    /// Pins under a draft name and renames, so that `path` is never without an object.
    pub(super) fn replace(
        path: &Path,
        pin: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let draft = path.with_file_name("draft");
        let steps = || {
            create_private(path.parent().unwrap_or(path))?;
            Self::unpin(&draft)?;
            pin(&draft)?;
            anyhow::Ok(fs::rename(&draft, path)?)
        };
        steps().with_context(|| format!("cannot pin {}", path.display()))
    }

    pub(super) fn unpin(path: &Path) -> io::Result<()> {
        if path.exists() { fs::remove_file(path) } else { Ok(()) }
    }

    /// Detaches the programs and frees the maps. Other tools' pins in the folder are left.
    pub fn remove_all(self) -> anyhow::Result<()> {
        let links = self.root.join(LINKS);
        self.links().try_for_each(|link| super::links::detach(&link))?;
        for entry in fs::read_dir(&self.root)? {
            let path = entry?.path();
            let version = path.file_name().and_then(|name| name.to_str()?.strip_prefix('v'));
            if path == links || version.is_some_and(|number| number.parse::<u32>().is_ok()) {
                fs::remove_dir_all(&path).with_context(|| format!("cannot remove {path:?}"))?;
            }
        }
        // Fails, as it should, if the folder is shared or is the mount point itself.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

fn create_private(folder: &Path) -> anyhow::Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}; nearside needs root", folder.display()))
}
