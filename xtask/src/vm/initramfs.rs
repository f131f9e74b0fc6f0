//! Builds the VM's initramfs, which holds busybox, the kernel modules and the job to run.

use std::{
    fs::{self, File},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use super::{kernel::Image, modules};
use crate::{
    shell::{Run, command, words},
    tools,
};

pub fn write(
    image: &Image,
    busybox: &Path,
    more_modules: &[&str],
    job: &Command,
    archive: &Path,
) -> anyhow::Result<()> {
    let root = tempfile::tempdir()?;
    let root = root.path();
    for folder in ["bin", "dev", "host", "modules", "proc"] {
        fs::create_dir(root.join(folder))?;
    }
    copy_busybox(busybox, root)?;
    copy_modules(image, more_modules, &root.join("modules"))?;
    fs::write(root.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;

    let words = words(job).into_iter().map(|word| word.to_string_lossy().into_owned());
    let words: Vec<_> = words.collect();
    let call = shlex::try_join(words.iter().map(String::as_str))?;
    fs::write(root.join("job"), format!("exec /usr/bin/env HOME=/run TMPDIR=/run {call}\n"))?;

    let pack = "busybox find . | busybox cpio -o -H newc";
    let mut shell = command("sh");
    shell.args(["-c", pack]).current_dir(root).stdout(File::create(archive)?).stderr(Stdio::null());
    anyhow::ensure!(shell.status()?.success(), "`{pack}` failed");
    Ok(())
}

/// Copies busybox, with its libraries if it is dynamically linked.
fn copy_busybox(busybox: &Path, root: &Path) -> anyhow::Result<()> {
    fs::copy(busybox, root.join("bin/busybox"))?;
    let libraries = command("ldd").arg(busybox).stderr(Stdio::null()).read().unwrap_or_default();
    for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        let copy = root.join(&library[1..]);
        fs::create_dir_all(copy.parent().unwrap_or(root))?;
        fs::copy(library, copy)?;
    }
    Ok(())
}

/// Copies the modules under numbered names, in the order in which they must be loaded.
fn copy_modules(image: &Image, more: &[&str], folder: &Path) -> anyhow::Result<()> {
    for (number, module) in modules::files(image, more)?.iter().enumerate() {
        let copy = folder.join(format!("{number:03}.ko"));
        // Only zstd needs decompressing here, because busybox reads xz and gzip by itself.
        if module.ends_with(".zst") {
            tools::ensure(&[tools::ZSTD])?;
            command("zstd").args(["--quiet", "--decompress", module, "-o"]).arg(copy).run()?;
        } else {
            fs::copy(module, copy)?;
        }
    }
    Ok(())
}
