//! Finds and opens the cgroup that the socket hooks are attached to.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use procfs_core::{FromRead, process::MountInfos};

const CGROUP2_MAGIC: u32 = 0x6367_7270;

/// Returns the mount point of cgroup v2. On a system that also has cgroup v1, it is not
/// `/sys/fs/cgroup`.
pub fn cgroup_root() -> anyhow::Result<PathBuf> {
    let mounts = MountInfos::from_file("/proc/self/mountinfo")?;
    let root = mounts.into_iter().find(|mount| mount.fs_type == "cgroup2" && mount.root == "/");
    let root = root.context("cgroup v2 is not mounted; mount it, or give --cgroup")?;
    // Every cgroup except the real root has a `cgroup.type` file.
    ensure!(
        !root.mount_point.join("cgroup.type").exists(),
        "{} is the root of a private cgroup namespace, and other pods are outside it; mount the \
         host's cgroup v2 root and name it with --cgroup",
        root.mount_point.display()
    );
    Ok(root.mount_point)
}

pub fn open(path: &Path) -> anyhow::Result<File> {
    let shown = path.display();
    let cgroup = File::open(path).with_context(|| format!("cannot open the cgroup {shown}"))?;
    let is_cgroup = rustix::fs::fstatfs(&cgroup)?.f_type as u32 == CGROUP2_MAGIC;
    ensure!(is_cgroup && path.is_dir(), "--cgroup {shown} is not a cgroup v2 folder");
    Ok(cgroup)
}
