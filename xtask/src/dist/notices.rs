//! Collects the licences of the code linked into the binary, most of which must be shipped with it.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
    fs,
    path::Path,
};

use anyhow::Context;
use serde_json::Value;

use crate::{
    arch::Arch,
    shell::{Run, command},
};

const PREAMBLE: &str = "\
nearside is statically linked with the GNU C Library (LGPL-2.1-or-later), Rust's standard library
(MIT OR Apache-2.0) and the crates below. To link it with another C library, build it from source.

";
const NAMES: [&str; 4] = ["LICENSE", "LICENCE", "COPYING", "NOTICE"];

pub fn collect(arch: Arch) -> anyhow::Result<String> {
    // `cargo tree` selects the crates, because `cargo metadata` also lists those that only tests
    // use.
    let mut tree = command("cargo");
    tree.args(["tree", "--locked", "--package=lb-userspace", "--package=lb-ebpf", "--prefix=none"]);
    let tree = tree.args(["--edges=normal,no-proc-macro", "--target", arch.target()]).read()?;
    let linked: BTreeSet<_> = tree.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let mut metadata = command("cargo");
    metadata.args(["metadata", "--locked", "--format-version=1", "--filter-platform"]);
    let metadata: Value = serde_json::from_str(&metadata.arg(arch.target()).read()?)?;

    let mut notices = PREAMBLE.to_string();
    let mut users = BTreeMap::<String, BTreeSet<&str>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let [name, version, licence, manifest] = ["name", "version", "license", "manifest_path"]
            .map(|field| package[field].as_str().unwrap_or("unknown"));
        if linked.contains(format!("{name} v{version}").as_str()) {
            writeln!(notices, "{name} {version}: {licence}")?;
            for text in texts(Path::new(manifest).parent().context("a crate has no folder")?)? {
                users.entry(text).or_default().insert(name);
            }
        }
    }
    for (text, names) in users {
        write!(notices, "\n======== {}\n\n{text}", Vec::from_iter(names).join(", "))?;
    }
    Ok(notices)
}

fn texts(folder: &Path) -> anyhow::Result<impl Iterator<Item = String>> {
    let files = fs::read_dir(folder)?.flatten().filter(|file| {
        let name = file.file_name().to_string_lossy().to_uppercase();
        NAMES.iter().any(|start| name.starts_with(start))
    });
    Ok(files.filter_map(|file| fs::read_to_string(file.path()).ok()))
}
