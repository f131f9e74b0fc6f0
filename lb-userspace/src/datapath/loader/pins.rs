//! Manages the pin folder, which holds `links/HOOK` for each link and `vN/MAP` for each map, where
//! N is the map's layout version.

use std::{
    fmt,
    fs::{self, File, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use lb_common::layout_version;

use crate::{datapath::sys::Link, util::disk};

const BPF_FS_MAGIC: u32 = 0xcafe_4a11;
const LINKS: &str = "links";
/// Release 0.1.0 pinned programs in this folder, which an upgrade has to remove.
const EXPORTERS: &str = "exporters";
const DRAFT: &str = "draft";

pub struct Pins {
    root: PathBuf,
    lock: File,
}

/// The error for a pin folder that another process has locked.
#[derive(Debug)]
pub struct InUse(PathBuf);

impl fmt::Display for InUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "an agent is running on {}; stop it first", self.0.display())
    }
}

/// A pin that the agent keeps in place. Its inode number distinguishes it from another pin of the
/// same name.
pub struct Pin {
    path: PathBuf,
    inode: Option<u64>,
}

impl Pin {
    pub fn found_at(path: PathBuf) -> Self {
        Self { inode: inode_at(&path), path }
    }

    pub fn is_intact(&self) -> bool {
        self.inode.is_some() && inode_at(&self.path) == self.inode
    }

    /// Notes that the pinned object is no longer the right one.
    pub fn disown(&mut self) {
        self.inode = None;
    }

    pub fn restore(&mut self, pin: impl FnOnce(&Path) -> anyhow::Result<()>) -> anyhow::Result<()> {
        Pins::replace(&self.path, pin)?;
        self.inode = inode_at(&self.path);
        Ok(())
    }
}

fn inode_at(path: &Path) -> Option<u64> {
    Some(fs::metadata(path).ok()?.ino())
}

impl Pins {
    /// Creates the folder if necessary, and locks it so that a second agent cannot use it.
    pub fn open(root: &Path) -> anyhow::Result<Self> {
        let (shown, root) = (root.display(), std::path::absolute(root)?);
        Self::check_mount(&root)?;
        create_private(&root)?;
        let lock = File::open(&root).with_context(|| format!("cannot open {shown}"))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(InUse(root)),
            outcome => outcome.with_context(|| format!("cannot lock {shown}"))?,
        }
        // An agent that was killed while pinning a link leaves a draft, which would stay attached
        // beside its replacement.
        let draft = root.join(LINKS).join(DRAFT);
        if draft.exists() {
            detach(&draft)?;
            disk::remove(&draft)?;
        }
        Ok(Self { root, lock })
    }

    /// Makes and locks the folder again if the locked one is no longer at its path, and returns
    /// whether it had to.
    pub(in crate::datapath) fn restore_folder(&mut self) -> anyhow::Result<bool> {
        let identity = |folder: fs::Metadata| (folder.dev(), folder.ino());
        let is_lost =
            fs::metadata(&self.root).ok().map(identity) != Some(identity(self.lock.metadata()?));
        if is_lost {
            *self = Self::open(&self.root)?;
        }
        Ok(is_lost)
    }

    pub fn check_mount(root: &Path) -> anyhow::Result<()> {
        let (shown, root) = (root.display(), std::path::absolute(root)?);
        let existing = root.ancestors().find(|folder| folder.exists()).unwrap_or(&root);
        let file_system =
            rustix::fs::statfs(existing).with_context(|| format!("cannot use {shown}"))?;
        ensure!(
            file_system.f_type as u32 == BPF_FS_MAGIC,
            "--pin-dir {shown} is not on a BPF file system; mount one with \
             `mount -t bpf bpf /sys/fs/bpf`"
        );
        Ok(())
    }

    pub(in crate::datapath) fn map(&self, name: &str) -> PathBuf {
        map_in(&self.root, name)
    }

    pub(in crate::datapath) fn map_of_version(&self, name: &str, version: u32) -> PathBuf {
        versioned_map_in(&self.root, name, version)
    }

    /// Lists the pinned maps of every release, each with its path, name and layout version.
    pub(in crate::datapath) fn maps(&self) -> impl Iterator<Item = (PathBuf, String, u32)> + use<> {
        self.versions().flat_map(|(folder, version)| {
            list(&folder).filter_map(move |pin| {
                Some((pin.clone(), pin.file_name()?.to_str()?.into(), version))
            })
        })
    }

    fn versions(&self) -> impl Iterator<Item = (PathBuf, u32)> + use<> {
        list(&self.root).filter_map(|folder| {
            let version = folder.file_name()?.to_str()?.strip_prefix('v')?.parse().ok()?;
            Some((folder, version))
        })
    }

    pub(in crate::datapath) fn link(&self, name: &str) -> PathBuf {
        self.root.join(LINKS).join(name)
    }

    pub(in crate::datapath) fn device_link(&self, program: &str, device: u32) -> PathBuf {
        self.link(&format!("{program}@{device}"))
    }

    pub(in crate::datapath) fn links(&self) -> impl Iterator<Item = PathBuf> + use<> {
        list(&self.root.join(LINKS))
    }

    pub(in crate::datapath) fn remove_exporters(&self) -> anyhow::Result<()> {
        let folder = self.root.join(EXPORTERS);
        if folder.exists() { remove_folder(&folder) } else { Ok(()) }
    }

    /// Pins an object under a draft name and then renames it, so that `path` always holds either
    /// the old object or the new one.
    pub(in crate::datapath) fn replace(
        path: &Path,
        pin: impl FnOnce(&Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let draft = path.with_file_name(DRAFT);
        let steps = || {
            create_private(path.parent().unwrap_or(path))?;
            disk::remove(&draft)?;
            pin(&draft)?;
            anyhow::Ok(fs::rename(&draft, path)?)
        };
        // The draft is removed after a failure, because a link that is pinned there would stay
        // attached.
        steps()
            .inspect_err(|_| _ = disk::remove(&draft))
            .with_context(|| format!("cannot pin {}", path.display()))
    }

    /// Detaches the programs and frees the maps. Other tools' pins in the folder are left.
    pub fn remove_all(self) -> anyhow::Result<()> {
        self.links().try_for_each(|link| detach(&link))?;
        let common = [LINKS, EXPORTERS].map(|name| self.root.join(name));
        let folders = self.versions().map(|(folder, _)| folder).chain(common);
        folders.filter(|folder| folder.exists()).try_for_each(|folder| remove_folder(&folder))?;
        // This fails, as it should, if the folder has other tools' pins in it or is the mount point
        // itself.
        let _ = fs::remove_dir(&self.root);
        Ok(())
    }
}

/// Detaches a pinned link at once. Removing the pin would detach it too, but only some time later.
pub fn detach(pin: &Path) -> anyhow::Result<()> {
    let detached = Link::open(pin).and_then(|link| link.detach());
    detached.with_context(|| format!("cannot detach {}", pin.display()))
}

/// Returns the interface index in the name of a TC link's pin, or `None` for a socket hook's pin.
pub fn device_of_link(pin: &Path) -> Option<u32> {
    pin.file_name()?.to_str()?.split_once('@')?.1.parse().ok()
}

pub fn map_in(root: &Path, name: &str) -> PathBuf {
    versioned_map_in(root, name, layout_version(name))
}

fn versioned_map_in(root: &Path, name: &str, version: u32) -> PathBuf {
    root.join(format!("v{version}")).join(name)
}

fn list(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn remove_folder(folder: &Path) -> anyhow::Result<()> {
    fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))
}

fn create_private(folder: &Path) -> anyhow::Result<()> {
    let created = disk::create_private(folder);
    created.with_context(|| format!("cannot create {}; nearside needs root", folder.display()))
}
