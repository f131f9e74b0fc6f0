//! `cargo xtask dist`, which builds the files of a release.

pub mod chart;
mod image;
mod notices;
mod tar;

use std::{
    fs,
    path::{Path, PathBuf},
};

use crate::{
    arch::Arch,
    build, deploy,
    shell::{Run, command, empty_folder, step, workspace},
};

const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
const NOTICES: &str = "LICENSE-THIRD-PARTY";

/// Builds the release's files for these architectures, and returns the folder that holds them.
pub fn build(architectures: &[Arch]) -> anyhow::Result<PathBuf> {
    let binaries = architectures.iter().map(|&arch| build::static_nearside(arch));
    let binaries = binaries.collect::<anyhow::Result<Vec<_>>>()?;

    step("Packing the archives, the image and the chart");
    let dist = empty_folder(workspace().join("target/dist"))?;
    let mut roots = Vec::new();
    for (&arch, binary) in architectures.iter().zip(binaries) {
        let notices = notices::collect(arch)?;
        let stage = tempfile::tempdir()?;
        let folder = stage.path().join("nearside");
        add_licences(&folder, &notices)?;
        copy(&binary, &folder)?;
        copy(&workspace().join(deploy::UNIT), &folder)?;
        tar::pack_compressed(stage.path(), &dist.join(archive_name(arch)))?;

        // The Dockerfile copies this folder.
        let root = empty_folder(workspace().join("target/image").join(arch.name()))?;
        add_licences(&root.join("usr/share/doc/nearside"), &notices)?;
        copy(&binary, &root.join(image::PATH.trim_start_matches('/')))?;
        roots.push((arch, root));
    }
    image::write(&roots, &dist.join("nearside-image.tar"))?;
    chart::write(&dist)?;
    for file in [deploy::MANIFEST, deploy::CLEANUP_SCRIPT] {
        copy(&workspace().join(file), &dist)?;
    }

    let mut names: Vec<_> = fs::read_dir(&dist)?.flatten().map(|file| file.file_name()).collect();
    names.sort();
    let sums = command("sha256sum").args(names).current_dir(&dist).read()?;
    fs::write(dist.join("SHA256SUMS"), sums)?;
    Ok(dist)
}

pub fn archive_name(arch: Arch) -> String {
    format!("nearside-linux-{}.tar.gz", arch.name())
}

fn add_licences(folder: &Path, notices: &str) -> anyhow::Result<()> {
    LICENCES.iter().try_for_each(|name| copy(&workspace().join(name), folder))?;
    Ok(fs::write(folder.join(NOTICES), notices)?)
}

fn copy(file: &Path, folder: &Path) -> anyhow::Result<()> {
    fs::create_dir_all(folder)?;
    fs::copy(file, folder.join(file.file_name().unwrap_or_default()))?;
    Ok(())
}
