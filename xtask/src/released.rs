//! Builds release 0.1.0 from the repository's history, for the scenarios that upgrade from it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, ensure};

use crate::{
    build,
    shell::{Run, cargo, command, empty_folder, step, workspace},
    toolchain,
};

/// The name of every module of scenarios that run it.
pub const SCENARIOS: &str = "from_0_1_0::";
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

/// Tells `scenarios` where the release's binary is, if its arguments select one that needs it.
pub fn provide_to(scenarios: &mut Command) -> anyhow::Result<()> {
    if build::selects(scenarios, SCENARIOS)? {
        scenarios.env(VARIABLE, build::given_in(VARIABLE).unwrap_or_else(nearside)?);
    }
    Ok(())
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
