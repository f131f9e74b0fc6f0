//! Finds and opens the cgroup that the socket hooks are attached to, which must hold all of the
//! node's processes and no other node's.
//!
//! A node that is a machine has the root cgroup. A node that is a container, as in kind, has the
//! cgroup in which its first process was started. The agent's own cgroup namespace says nothing
//! about either, since a runtime may give the agent's pod a private one.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, ensure};
use procfs_core::{FromRead, process::MountInfos};

use crate::util::cgroups;

const CGROUP2_MAGIC: u32 = 0x6367_7270;
/// The fixed inode number of the machine's own PID namespace (`PROC_PID_INIT_INO` in the kernel).
const MACHINES_PID_NAMESPACE: u64 = 0xefff_fffc;
/// The cgroups into which systemd and k3s move a container's first process.
const INIT_CGROUPS: [&str; 2] = ["init.scope", "init"];
const OUT_OF_SIGHT: &str = "the node's cgroup is not mounted here, as in a private cgroup \
    namespace; mount the node's /sys/fs/cgroup into this container, or give --cgroup";
const NOT_APART: &str = "this node is a container, and no cgroup holds just its processes; if it \
    is the only node on this machine, give the root of cgroup v2 as --cgroup";

/// Returns the folder of the node's cgroup. On a system that also has cgroup v1, the root is not
/// `/sys/fs/cgroup`.
pub fn cgroup_root() -> anyhow::Result<PathBuf> {
    let mounts = mounts()?;
    ensure!(!mounts.is_empty(), "cgroup v2 is not mounted; mount it, or give --cgroup");
    // The sysctl exists only in the machine's own network namespace.
    let has_machines_network = Path::new("/proc/sys/net/core/netdev_max_backlog").exists();
    let has_machines_processes = is_in_the_machines_pid_namespace();
    // Every cgroup except the root has a `cgroup.type` file.
    let root = mounts.iter().find(|mount| !mount.join("cgroup.type").exists());
    if let Some(root) = root.filter(|_| has_machines_network || has_machines_processes) {
        return Ok(root.clone());
    }
    ensure!(!has_machines_processes, OUT_OF_SIGHT);

    let in_mount = |mount: &PathBuf| {
        let (init, own) = (cgroup_of(1, mount)?, cgroup_of(std::process::id(), mount)?);
        let node = container_of(&init, &own).filter(|node| node.starts_with(mount))?;
        // A container that has the machine's network and the agent's cgroup is the agent's own
        // container. The node is then the machine around it.
        (!has_machines_network || node != own).then(|| node.to_owned())
    };
    mounts.iter().find_map(in_mount).context(if root.is_some() { NOT_APART } else { OUT_OF_SIGHT })
}

pub fn is_in_the_machines_pid_namespace() -> bool {
    fs::metadata("/proc/self/ns/pid").map_or(true, |link| link.ino() == MACHINES_PID_NAMESPACE)
}

/// Lists the mount points of cgroup v2 that no other file system hides.
fn mounts() -> anyhow::Result<Vec<PathBuf>> {
    let mounts = MountInfos::from_file("/proc/self/mountinfo")?.into_iter();
    let folders = mounts.filter(|mount| mount.fs_type == "cgroup2").map(|mount| mount.mount_point);
    Ok(folders.filter(|folder| open(folder).is_ok()).collect())
}

/// Searches for the cgroup that lists a process. `/proc` gives only a path within the reader's
/// cgroup namespace, which does not say where that namespace is in the mount.
fn cgroup_of(pid: u32, mount: &Path) -> Option<PathBuf> {
    cgroups::below(mount).find(|cgroup| cgroups::processes(cgroup).contains(&pid.cast_signed()))
}

/// Returns a container's cgroup, given those of its first process and of the agent. That process is
/// in the container's cgroup or directly below it. If the agent is outside both of those cgroups,
/// the node's pods are mixed with other nodes', and no cgroup is right.
fn container_of<'a>(init: &'a Path, own: &Path) -> Option<&'a Path> {
    let has_moved = INIT_CGROUPS.iter().any(|name| init.ends_with(name));
    init.ancestors().take(2).skip(has_moved.into()).find(|folder| own.starts_with(folder))
}

pub fn open(path: &Path) -> anyhow::Result<File> {
    let shown = path.display();
    let cgroup = File::open(path).with_context(|| format!("cannot open the cgroup {shown}"))?;
    let is_cgroup = rustix::fs::fstatfs(&cgroup)?.f_type as u32 == CGROUP2_MAGIC;
    ensure!(is_cgroup && path.is_dir(), "--cgroup {shown} is not a cgroup v2 folder");
    Ok(cgroup)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_holds_its_init_and_the_agent_and_no_other_container() {
        for (init, own, container) in [
            ("/docker/n1", "/docker/n1", Some("/docker/n1")),
            ("/docker/n1", "/docker/n1/agent", Some("/docker/n1")),
            ("/docker/n1/init", "/docker/n1/init", Some("/docker/n1")),
            ("/docker/n1/init.scope", "/docker/n1/kubelet/pod/agent", Some("/docker/n1")),
            ("/docker/n1/boot", "/docker/n1/kubelet/pod/agent", Some("/docker/n1")),
            ("/docker/n1", "/kubepods/pod/agent", None),
        ] {
            assert_eq!(container_of(init.as_ref(), own.as_ref()), container.map(Path::new));
        }
    }
}
