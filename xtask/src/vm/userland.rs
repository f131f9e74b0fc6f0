//! Unpacks Debian's programs for a VM whose architecture cannot run this machine's.

use std::{fs, os::unix::fs::symlink, path::PathBuf};

use super::apt::Apt;
use crate::{
    arch::Arch,
    shell::{Run, cache, command, empty_folder, step},
};

const PACKAGES: [&str; 12] = [
    "bpftool",
    "busybox-static",
    "coreutils",
    "dash",
    "ethtool",
    "gzip",
    "iproute2",
    "mount",
    "nftables",
    "socat",
    "util-linux",
    "wireguard-tools",
];

/// Returns a folder to mount over the VM's `/usr`.
pub fn obtain(arch: Arch) -> anyhow::Result<PathBuf> {
    let usr = cache().join(format!("usr-{}", arch.name()));
    let (contents, wanted) = (usr.join("packages"), PACKAGES.join("\n"));
    if fs::read_to_string(&contents).is_ok_and(|unpacked| unpacked == wanted) {
        return Ok(usr);
    }
    step(&format!("Downloading Debian's programs into {}", usr.display()));
    let apt = Apt::new("bookworm", arch)?;
    let only_download = ["install", "--download-only", "--yes", "--no-install-recommends"];
    apt.command("apt-get").args(only_download).args(PACKAGES).run()?;
    let root = apt.folder().join("root");
    for name in ["bin", "lib", "sbin"] {
        fs::create_dir_all(root.join("usr").join(name))?;
        symlink(format!("usr/{name}"), root.join(name))?;
    }
    // tar is used because `dpkg-deb -x` would replace the symlinks made above with folders.
    let unpack = r#"dpkg-deb --fsys-tarfile "$0" | tar -x --keep-directory-symlink"#;
    for package in apt.packages()? {
        command("sh").args(["-c", unpack]).arg(package).current_dir(&root).run()?;
    }
    fs::rename(root.join("usr"), empty_folder(usr.clone())?)?;
    fs::write(contents, wanted)?;
    Ok(usr)
}
