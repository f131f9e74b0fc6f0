//! Makes reproducible tar archives, which depend only on their files' names and contents.

use std::{fs, path::Path, process::Command};

use crate::shell::{Run, command};

pub fn pack(folder: &Path, archive: &Path) -> anyhow::Result<()> {
    tar(folder, archive)?.run()
}

pub fn pack_compressed(folder: &Path, archive: &Path) -> anyhow::Result<()> {
    tar(folder, archive)?.arg("--use-compress-program=gzip --no-name").run()
}

fn tar(folder: &Path, archive: &Path) -> anyhow::Result<Command> {
    // The files are listed by name, because an entry for "." would change the mode of the folder
    // that the archive is unpacked in.
    let mut names: Vec<_> = fs::read_dir(folder)?.flatten().map(|file| file.file_name()).collect();
    names.sort();
    let mut tar = command("tar");
    tar.args(["--create", "--format=ustar", "--sort=name", "--mtime=2020-01-01 00:00Z"])
        .args(["--owner=0", "--group=0", "--numeric-owner", "--mode=u=rwX,go=rX,a-s", "--file"])
        .arg(archive)
        .args(names)
        .current_dir(folder);
    Ok(tar)
}
