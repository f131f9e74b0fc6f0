//! Downloads Debian packages of any suite and architecture for the VM.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use tempfile::TempDir;

use crate::{
    arch::Arch,
    shell::{Run, cache, command, find},
    tools,
};

pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// An apt with private state, so that the machine's own apt is not affected.
pub struct Apt {
    work: TempDir,
    arch: Arch,
}

impl Apt {
    pub fn new(suite: &str, arch: Arch) -> anyhow::Result<Self> {
        fs::create_dir_all(cache())?;
        let apt = Self { work: tempfile::tempdir_in(cache())?, arch };
        // Mirrors keep the security archive beside the main one.
        let archive = if suite.ends_with("-security") { "-security" } else { "" };
        let url = format!("{}{archive}", mirror()?.trim_end_matches('/'));
        let source = format!("deb [signed-by={KEYRING}] {url} {suite} main\n");
        fs::write(apt.folder().join("sources.list"), source)?;
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(apt.folder().join(folder))?;
        }
        apt.command("apt-get").arg("update").run()?;
        Ok(apt)
    }

    /// Returns the work folder, which is in the cache and is removed when `self` is dropped.
    pub fn folder(&self) -> &Path {
        self.work.path()
    }

    pub fn command(&self, program: &str) -> Command {
        let (mut apt, work, arch) =
            (command(program), self.folder().display(), self.arch.debian_name());
        let options = [
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            format!("Dir::State={work}"),
            format!("Dir::Cache={work}"),
            format!("Dir::Etc::SourceList={work}/sources.list"),
            "Dir::Etc::SourceParts=/dev/null".into(),
            "Dir::State::status=/dev/null".into(),
            "APT::Sandbox::User=root".into(),
            "Debug::NoLocking=true".into(),
        ];
        apt.current_dir(self.folder().join("archives"));
        apt.args(options.iter().flat_map(|option| ["-o", option]));
        apt
    }

    /// Returns the packages that were downloaded.
    pub fn packages(&self) -> anyhow::Result<Vec<PathBuf>> {
        let files = fs::read_dir(self.folder().join("archives"))?.flatten().map(|file| file.path());
        Ok(files.filter(|file| file.extension().is_some_and(|ending| ending == "deb")).collect())
    }
}

fn mirror() -> anyhow::Result<String> {
    if let Ok(mirror) = std::env::var("DEBIAN_MIRROR") {
        return Ok(mirror);
    }
    find("apt-get").context("there is no apt")?;
    let known = || {
        let mut targets = command("apt-get");
        targets.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"]);
        targets.read().ok()?.lines().next().map(String::from)
    };
    let after_update = || {
        tools::update_apt();
        known()
    };
    known().or_else(after_update).context("apt's sources name no Debian mirror")
}
