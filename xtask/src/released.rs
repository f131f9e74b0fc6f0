//! Builds release 0.1.0 from the repository's history, for the scenarios that upgrade from it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, ensure};

use crate::{
    build,
    scenarios::Scenarios,
    shell::{Run, cargo, command, empty_folder, step, workspace},
    suites, toolchain,
};

const COMMIT: &str = "cf1825f0b381de567471e9ac89b3b7365d331a54";
const VARIABLE: &str = "LAB_RELEASED_NEARSIDE";
const BINARY: &str = "nearside-released";
/// Each edit is a file, a text and its replacement. Cargo tells artifacts apart by version and
/// binaries by name, so the edited release can be built in this tree's target folder without
/// overwriting anything.
const EDITS: [[&str; 3]; 2] = [
    ["Cargo.toml", "\nversion = \"0.1.0\"", "\nversion = \"0.1.0+released\""],
    ["lb-userspace/Cargo.toml", "name = \"nearside\"", "name = \"nearside-released\""],
];

/// Returns the variable that tells the lab where the release's binary is, building the binary if
/// necessary. Returns `None` if none of `scenarios` needs it.
pub fn variable_for(scenarios: &Scenarios) -> anyhow::Result<Option<(&'static str, PathBuf)>> {
    if scenarios.only(suites::FROM_0_1_0).is_empty() {
        return Ok(None);
    }
    Ok(Some((VARIABLE, build::given_in(VARIABLE).unwrap_or_else(nearside)?)))
}

fn nearside() -> anyhow::Result<PathBuf> {
    toolchain::ensure_bpf_target()?;
    step("Building release 0.1.0 from history");
    let target = workspace().join("target");
    let sources = target.join(format!("released-{COMMIT:.7}"));
    // The sources are kept, so that cargo finds nothing to do the next time.
    if !sources.exists() {
        check_out(&sources)?;
    }
    // The release has no examples. `--examples` gives the dependencies the features that they have
    // under `cargo test`, so cargo reuses those that the unit tests have built.
    let mut cargo = cargo();
    cargo.args(["build", "--bin", BINARY, "--examples", "--target-dir"]).arg(target);
    build::built_by(cargo.current_dir(sources), BINARY)
}

fn check_out(sources: &Path) -> anyhow::Result<()> {
    let mut lookup = command("git");
    lookup.args(["cat-file", "-e", COMMIT]).stderr(Stdio::null()).run().with_context(|| {
        format!(
            "the upgrade scenarios need commit {COMMIT:.7}, which this checkout lacks. In a \
             shallow clone, run `git fetch --unshallow`. Or set {VARIABLE} to a binary of 0.1.0"
        )
    })?;
    let draft = empty_folder(sources.with_extension("draft"))?;
    let archive = draft.join("sources.tar");
    command("git").args(["archive", COMMIT, "--output"]).arg(&archive).run()?;
    command("tar").arg("-xf").arg(&archive).current_dir(&draft).run()?;
    fs::remove_file(archive)?;
    for [file, old, new] in EDITS {
        let text = fs::read_to_string(draft.join(file))?;
        ensure!(text.contains(old), "{file} of {COMMIT:.7} lacks {old:?}");
        fs::write(draft.join(file), text.replace(old, new))?;
    }
    Ok(fs::rename(draft, sources)?)
}
