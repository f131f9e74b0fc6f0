//! Kernels for the VM. Debian's are unpacked into the cache, never installed.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, bail};

use super::apt::{Apt, KEYRING};
use crate::{
    arch::Arch,
    shell::{Run, cache, command, step},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    Linux5_10,
    #[value(name = "6.1")]
    Linux6_1,
    #[value(name = "6.12")]
    Linux6_12,
    /// The kernel that this machine runs
    Host,
}

/// A tree with `boot/vmlinuz-RELEASE` and `lib/modules/RELEASE`.
pub struct Image {
    pub root: PathBuf,
    pub release: String,
}

impl Image {
    pub fn obtain(kernel: Option<Kernel>, arch: Arch) -> anyhow::Result<Self> {
        let needs_debian = Path::new(KEYRING).exists() || !arch.is_native();
        let default = if needs_debian { Kernel::Linux6_1 } else { Kernel::Host };
        let (version, suite) = match kernel.unwrap_or(default) {
            Kernel::Linux5_10 => ("5.10", "bullseye"),
            Kernel::Linux6_1 => ("6.1", "bookworm"),
            Kernel::Linux6_12 => ("6.12", "bookworm-security"),
            Kernel::Host if arch.is_native() => return Self::of_host(),
            Kernel::Host => bail!("this machine's kernel is not for {}", arch.name()),
        };
        let ending = if arch.is_native() { String::new() } else { format!("-{}", arch.name()) };
        let root = cache().join(format!("linux-{version}{ending}"));
        if !root.exists() {
            download(version, suite, arch, &root).with_context(|| {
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

fn download(version: &str, suite: &str, arch: Arch, root: &Path) -> anyhow::Result<()> {
    step(&format!("Downloading Debian's Linux {version} into {}", root.display()));
    let apt = Apt::new(suite, arch)?;
    let prefix = format!("linux-image-{version}.");
    let names = apt.command("apt-cache").args(["pkgnames", &prefix]).read()?;
    let ending = match arch {
        // "armmp" is the kernel for multiple platforms, which Debian does not sign.
        Arch::Armv7 => "-armmp".into(),
        _ => format!("-{}-unsigned", arch.name()),
    };
    let is_generic = |name: &&str| {
        name.strip_suffix(&ending).is_some_and(|rest| rest.ends_with(char::is_numeric))
    };
    let numbers = |name: &&str| -> Vec<u32> {
        name.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let newest = names.lines().filter(is_generic).max_by_key(numbers).context("no such package")?;
    apt.command("apt-get").args(["download", newest]).run()?;

    let package = apt.packages()?.pop().context("apt got nothing")?;
    let unpacked = apt.folder().join("unpacked");
    command("dpkg-deb").arg("-x").arg(package).arg(&unpacked).run()?;
    let release = Image::unpacked_in(&unpacked)?.release;
    command("depmod").arg("-b").arg(&unpacked).arg(release).run()?;
    Ok(fs::rename(unpacked, root)?)
}
