//! Kernels for the VM. Debian's are unpacked into the cache, never installed.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::Context;

use crate::{
    shell::{Run, cache, command, find, step},
    tools,
};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// The one that this machine runs
    Host,
}

/// A tree with `boot/vmlinuz-RELEASE` and `lib/modules/RELEASE`.
pub struct Image {
    pub root: PathBuf,
    pub release: String,
}

impl Image {
    pub fn obtain(kernel: Option<Kernel>) -> anyhow::Result<Self> {
        let default = if Path::new(KEYRING).exists() { Kernel::Linux6_1 } else { Kernel::Host };
        let (version, suite) = match kernel.unwrap_or(default) {
            Kernel::Linux5_10 => ("5.10", "bullseye"),
            Kernel::Linux6_1 => ("6.1", "bookworm"),
            Kernel::Linux6_12 => ("6.12", "bookworm-security"),
            Kernel::Host => return Self::of_host(),
        };
        let root = cache().join(format!("linux-{version}"));
        if !root.exists() {
            download(version, suite, &root).with_context(|| {
                format!(
                    "cannot get Linux {version}. It needs apt, Debian's package \
                     debian-archive-keyring, and a Debian mirror with {suite}, from apt's sources \
                     or from the variable DEBIAN_MIRROR"
                )
            })?;
        }
        Self::unpacked_in(&root)
    }

    pub fn path(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    fn of_host() -> anyhow::Result<Self> {
        let release = rustix::system::uname().release().to_string_lossy().into();
        let image = Self { root: "/".into(), release };
        File::open(image.path()).with_context(|| {
            let path = image.path();
            format!("cannot read {}; make it readable, or give --kernel 6.1", path.display())
        })?;
        Ok(image)
    }

    fn unpacked_in(root: &Path) -> anyhow::Result<Self> {
        let modules = fs::read_dir(root.join("lib/modules"))?.next();
        let release = modules.context("the kernel has no modules")??.file_name();
        Ok(Self { root: root.into(), release: release.to_string_lossy().into() })
    }
}

fn download(version: &str, suite: &str, root: &Path) -> anyhow::Result<()> {
    step(&format!("Downloading Debian's Linux {version} into {}", root.display()));
    fs::create_dir_all(cache())?;
    let work = tempfile::tempdir_in(cache())?;
    let work = work.path();
    // Mirrors keep the security archive beside the main one.
    let archive = if suite.ends_with("-security") { "-security" } else { "" };
    let url = format!("{}{archive}", mirror()?.trim_end_matches('/'));
    let source = format!("deb [arch=amd64 signed-by={KEYRING}] {url} {suite} main\n");
    fs::write(work.join("sources.list"), source)?;
    fs::create_dir_all(work.join("lists/partial"))?;
    // A private state, so that the machine's own apt learns nothing of this suite.
    let apt = |program| {
        let (mut apt, shown) = (command(program), work.display());
        let options = [
            format!("Dir::State={shown}"),
            format!("Dir::Cache={shown}"),
            format!("Dir::Etc::SourceList={shown}/sources.list"),
            "Dir::Etc::SourceParts=/dev/null".into(),
            "Dir::State::status=/dev/null".into(),
            "APT::Sandbox::User=root".into(),
        ];
        apt.current_dir(work).args(options.iter().flat_map(|option| ["-o", option]));
        apt
    };
    apt("apt-get").arg("update").run()?;
    let names = apt("apt-cache").args(["pkgnames", &format!("linux-image-{version}.")]).read()?;
    let is_generic = |name: &&str| {
        name.strip_suffix("-amd64-unsigned").is_some_and(|rest| rest.ends_with(char::is_numeric))
    };
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let newest = names.lines().filter(is_generic).max_by_key(numbers).context("no such package")?;
    apt("apt-get").args(["download", newest]).run()?;

    let mut files = fs::read_dir(work)?.flatten().map(|entry| entry.path());
    let package = files.find(|file| file.extension().is_some_and(|ending| ending == "deb"));
    let unpacked = work.join("unpacked");
    command("dpkg-deb").arg("-x").arg(package.context("apt got nothing")?).arg(&unpacked).run()?;
    let release = Image::unpacked_in(&unpacked)?.release;
    command("depmod").arg("-b").arg(&unpacked).arg(release).run()?;
    Ok(fs::rename(unpacked, root)?)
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
