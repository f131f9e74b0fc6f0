//! A stand-in for a later release, whose flows are laid out differently, for the upgrade scenario.

use std::{fs, path::PathBuf};

use anyhow::ensure;

use crate::{
    build,
    shell::{Run, command, empty_folder, step, workspace},
};

const SOURCES: [&str; 7] =
    ["Cargo.toml", "Cargo.lock", "lb-common", "lb-ebpf", "lb-userspace", "tests", "xtask"];
/// File, text and replacement. The new version and name let both builds share a target folder.
const EDITS: [[&str; 3]; 4] = [
    ["lb-common/src/packet.rs", "Flow, 120 bytes {", "Flow, 132 bytes { pub added: [u32; 3],"],
    ["lb-common/src/lib.rs", "&[(&str, u32)] = &[", "&[(&str, u32)] = &[(\"flows\", 2),"],
    ["Cargo.toml", "\nversion = \"0.", "\nversion = \"9."],
    ["lb-userspace/Cargo.toml", "name = \"nearside\"", "name = \"nearside-next\""],
];

pub fn nearside() -> anyhow::Result<PathBuf> {
    step("Building nearside with another flow layout");
    let target = workspace().join("target");
    let copy = empty_folder(target.join("next-layout"))?;
    command("cp").arg("-a").args(SOURCES).arg(&copy).run()?;
    for [file, old, new] in EDITS {
        let text = fs::read_to_string(copy.join(file))?;
        ensure!(text.contains(old), "{file} no longer has {old:?}");
        fs::write(copy.join(file), text.replace(old, new))?;
    }
    let [manifest, target] =
        [copy.join("Cargo.toml"), target].map(|path| path.display().to_string());
    let places = ["--manifest-path", &manifest, "--target-dir", &target];
    build::executable(
        "nearside-next",
        &[&["build", "--package", "lb-userspace"], &places[..]].concat(),
    )
}
