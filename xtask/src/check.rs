//! `cargo xtask check`: the lints and the unit tests, which need no release build and no VM.

use crate::{
    deploy, page,
    shell::{Run, cargo, command, step},
    toolchain, tools,
};

const SHELL_SCRIPTS: [&str; 4] =
    [".ci/run", deploy::CLEANUP_SCRIPT, "fuzz/instrument.sh", "xtask/src/vm/init.sh"];

pub fn run() -> anyhow::Result<()> {
    prepare()?;
    lints()?;
    unit_tests()?;
    step("The lints and unit tests passed");
    Ok(())
}

/// Installs what the lints need, and fails unless the toolchain has the versions that CI has.
pub fn prepare() -> anyhow::Result<()> {
    toolchain::ensure_linters()?;
    tools::ensure(&[tools::SHELLCHECK, tools::CARGO_DENY, tools::BIOME, tools::TSC])?;
    toolchain::ensure_exact_versions()
}

pub fn lints() -> anyhow::Result<()> {
    step("rustfmt, shellcheck and the licences of dependencies");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    command("shellcheck").args(SHELL_SCRIPTS).run()?;
    // cargo-deny's other checks download a database of advisories, which would need the internet.
    command("cargo-deny").args(["--workspace", "--locked", "check", "licenses"]).run()?;
    page::lint()?;
    step("clippy");
    let clippy = |arguments: &[&str]| {
        let mut cargo = cargo();
        cargo.args(["clippy", "--locked"]).args(arguments).args(["--", "-Dwarnings"]);
        cargo
    };
    clippy(&["--workspace", "--exclude=lb-ebpf", "--all-targets"]).run()?;
    clippy(&["--package=lb-ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .run()
}

pub fn unit_tests() -> anyhow::Result<()> {
    step("Unit, property and golden tests");
    cargo().args(["test", "--locked"]).run()?;
    cargo().args(["test", "--locked", "--package=xtask"]).run()
}
