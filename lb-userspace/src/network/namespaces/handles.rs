//! Finds and opens the network namespaces of a cgroup's processes.
//!
//! Netlink names a namespace by an id, from which the kernel gives no descriptor. So descriptors
//! come from `/proc`, and are matched with the ids afterwards.

use std::{
    collections::{BTreeMap, HashSet},
    fs::{self, File},
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
};

use procfs_core::{FromRead, process::MountInfos};
use rustix::fs::{Mode, OFlags, ResolveFlags, fstatfs, openat2};

use crate::util::cgroups;

const NSFS_MAGIC: u32 = 0x6e73_6673;

/// The ways to open each namespace, by its inode. No descriptors are held, since a pod can make
/// more namespaces than the agent may have open files.
#[derive(Default)]
pub struct Handles(BTreeMap<u64, Handle>);

#[derive(Default)]
struct Handle {
    processes: Vec<i32>,
    /// A process, and a path at which the namespace is mounted for that process.
    mount: Option<(i32, PathBuf)>,
}

fn inode_of(process: i32, kind: &str) -> Option<u64> {
    Some(fs::metadata(format!("/proc/{process}/ns/{kind}")).ok()?.ino())
}

impl Handles {
    pub fn of_processes_in(cgroup: &Path) -> Self {
        let mut handles = Self::default();
        for process in cgroups::below(cgroup).flat_map(|cgroup| cgroups::processes(&cgroup)) {
            if let Some(inode) = inode_of(process, "net") {
                handles.0.entry(inode).or_default().processes.push(process);
            }
        }
        handles
    }

    /// Lists the namespaces that have a process.
    pub fn in_use(&self) -> Vec<u64> {
        let in_use = self.0.iter().filter(|(_, handle)| !handle.processes.is_empty());
        in_use.map(|(&inode, _)| inode).collect()
    }

    /// Adds and returns the namespaces without a process that are mounted for the processes of
    /// `parent`. A container runtime keeps a pod's namespace that way while it sets the pod up.
    pub fn add_mounted_in(&mut self, parent: u64) -> Vec<u64> {
        let mut processes = self.0.get(&parent).map_or(Vec::new(), |h| h.processes.clone());
        let (mut seen, mut added) = (HashSet::new(), Vec::new());
        processes.retain(|&process| inode_of(process, "mnt").is_some_and(|id| seen.insert(id)));
        for process in processes {
            let mounts = MountInfos::from_file(format!("/proc/{process}/mountinfo"));
            for mount in mounts.into_iter().flatten().filter(|mount| mount.fs_type == "nsfs") {
                let inode = mount.root.strip_prefix("net:[").and_then(|r| r.strip_suffix(']'));
                let Some(inode) = inode.and_then(|inode| inode.parse().ok()) else { continue };
                let handle = self.0.entry(inode).or_default();
                if handle.processes.is_empty() && !added.contains(&inode) {
                    handle.mount = Some((process, mount.mount_point));
                    added.push(inode);
                }
            }
        }
        added
    }

    /// Returns `None` if the namespace has gone.
    pub fn open(&self, inode: u64) -> Option<File> {
        let handle = self.0.get(&inode)?;
        let of_processes =
            handle.processes.iter().map(|id| File::open(format!("/proc/{id}/ns/net")).ok());
        let mounted = handle.mount.iter().map(|(process, path)| open_mounted(*process, path));
        let is_the_one = |file: &File| file.metadata().is_ok_and(|found| found.ino() == inode);
        of_processes.chain(mounted).flatten().find(is_the_one)
    }
}

/// A pod controls the path, and could have put a link or a device there. So the file is opened for
/// reading only once it is known to be a namespace.
fn open_mounted(process: i32, path: &Path) -> Option<File> {
    let root = File::open(format!("/proc/{process}/root")).ok()?;
    let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS;
    let found = openat2(root, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), resolve).ok()?;
    (fstatfs(&found).ok()?.f_type as u32 == NSFS_MAGIC).then_some(())?;
    File::open(format!("/proc/self/fd/{}", found.as_raw_fd())).ok()
}
