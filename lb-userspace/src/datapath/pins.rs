//! The pin folder: `vN/MAP` for layout version N, and what all versions share: `shared/MAP`,
//! `links/HOOK` and `exporters/TABLE`.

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
const EXPORTERS: &str = "exporters";
const SHARED: &str = "shared";
const DRAFT: &str = "draft";
/// Two releases' programs use these at once, so their layouts never change.
const SHARED_MAPS: [&str; 4] = ["flow_filter", "handover", "handover_switch", "unsaved"];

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
        // A link that a killed agent had just made would stay attached beside its replacement.
        let draft = root.join(LINKS).join(DRAFT);
        if draft.exists() {
            super::links::detach(&draft)?;
            Self::unpin(&draft)?;
        }
        Ok(Self { root, _lock: lock })
    }

    pub(super) fn is_shared(map: &str) -> bool {
        SHARED_MAPS.contains(&map)
    }

    pub(super) fn map(&self, name: &str, version: u32) -> PathBuf {
        if Self::is_shared(name) { self.root.join(SHARED) } else { self.maps(version) }.join(name)
    }

    fn maps(&self, version: u32) -> PathBuf {
        self.root.join(format!("v{version}"))
    }

    pub(super) fn versions(&self) -> impl Iterator<Item = u32> + use<> {
        list(&self.root)
            .filter_map(|path| path.file_name()?.to_str()?.strip_prefix('v')?.parse().ok())
    }

    /// They would be stale if the version that wrote them came back.
    pub(super) fn remove_other_versions(&self) -> anyhow::Result<()> {
        let mut others = self.versions().filter(|&version| version != LAYOUT_VERSION);
        others.try_for_each(|version| remove_folder(&self.maps(version)))
    }

    pub(super) fn link(&self, name: &str) -> PathBuf {
        self.root.join(LINKS).join(name)
    }

    pub(super) fn links(&self) -> impl Iterator<Item = PathBuf> + use<> {
        list(&self.root.join(LINKS))
    }

    /// `table` is the kernel's id for the map `flows`.
    pub(super) fn exporter(&self, table: u32) -> PathBuf {
        self.root.join(EXPORTERS).join(table.to_string())
    }

    pub(super) fn exporters(&self) -> impl Iterator<Item = PathBuf> + use<> {
        list(&self.root.join(EXPORTERS))
    }

    /// Pins under a draft name and renames, so that `path` is never without an object.
    pub(super) fn replace(
        path: &Path,
        pin: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let draft = path.with_file_name(DRAFT);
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
        self.links().try_for_each(|link| super::links::detach(&link))?;
        let common = [LINKS, EXPORTERS, SHARED].map(|name| self.root.join(name));
        let folders = self.versions().map(|version| self.maps(version)).chain(common);
        folders.filter(|folder| folder.exists()).try_for_each(|folder| remove_folder(&folder))?;
        // Fails, as it should, if the folder is shared or is the mount point itself.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn remove_folder(folder: &Path) -> anyhow::Result<()> {
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))
}

fn create_private(folder: &Path) -> anyhow::Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(folder);
    created.with_context(|| format!("cannot create {}; nearside needs root", folder.display()))
}
