//! Lists cgroups and their processes. Those that disappear meanwhile are skipped.

use std::{
    fs,
    path::{Path, PathBuf},
};

use walkdir::WalkDir;

/// Lists `root` and every cgroup below it.
pub fn below(root: &Path) -> impl Iterator<Item = PathBuf> {
    let folders = WalkDir::new(root).into_iter().filter_entry(|entry| entry.file_type().is_dir());
    folders.flatten().map(walkdir::DirEntry::into_path)
}

/// Returns the ids of one cgroup's processes. A process outside the agent's PID namespace has the
/// id 0.
pub fn processes(cgroup: &Path) -> Vec<i32> {
    let list = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    list.lines().filter_map(|line| line.parse().ok()).collect()
}
