//! Builds the agent, the lab and the scenarios with cargo, and returns where the binaries are.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use serde_json::Value;

use crate::{
    arch::Arch,
    shell::{Run, cargo, command, step},
    toolchain,
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const JSON_MESSAGES: &str = "--message-format=json-render-diagnostics";

pub fn nearside() -> anyhow::Result<PathBuf> {
    toolchain::ensure_bpf_target()?;
    step("Building nearside");
    executable("nearside", &["build", "--release", "--package", "lb-userspace"])
}

/// Returns the binary that `LAB_NEARSIDE` names, or else a release build of this tree.
pub fn nearside_under_test() -> anyhow::Result<PathBuf> {
    given_in("LAB_NEARSIDE").unwrap_or_else(nearside)
}

/// Returns the binary that `LAB_NEARSIDE` names, or else an unoptimised build of this tree.
pub fn dev_nearside_under_test() -> anyhow::Result<PathBuf> {
    given_in("LAB_NEARSIDE").unwrap_or_else(|| {
        toolchain::ensure_bpf_target()?;
        step("Building nearside without optimisation");
        // `--examples` gives the dependencies the features that they have under `cargo test`, so
        // this build and the unit tests share them.
        executable("nearside", &["build", "--bin", "nearside", "--examples"])
    })
}

/// Returns the absolute path of the binary that a variable names in place of a build.
pub fn given_in(variable: &str) -> Option<anyhow::Result<PathBuf>> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    step(&format!("Using {}, as {variable} says", path.display()));
    Some(fs::canonicalize(&path).with_context(|| format!("{variable} is {}", path.display())))
}

/// Builds nearside as it is shipped, linked statically.
pub fn static_nearside(arch: Arch) -> anyhow::Result<PathBuf> {
    let mut cargo = arch.static_cargo(&["build", "--release", "--package", "lb-userspace"])?;
    step(&format!("Building a static nearside for {}", arch.name()));
    built_by(&mut cargo, "nearside")
}

/// Builds the scenarios' test binary.
pub fn scenarios() -> anyhow::Result<PathBuf> {
    step("Building the scenarios");
    // Selecting lb-userspace builds none of its code. It gives the dependencies the features that
    // they have in the agent, so that k8s-openapi is not compiled a second time.
    let packages = ["--package=nearside-lab", "--package=lb-userspace"];
    built_by(cargo().args(["test", "--no-run", "--test=scenarios"]).args(packages), "scenarios")
}

/// Builds the scenarios' test binary for a VM that cannot run this machine's programs.
pub fn static_scenarios(arch: Arch) -> anyhow::Result<PathBuf> {
    step(&format!("Building the scenarios for {}", arch.name()));
    let arguments = ["rustc", "--profile=test", "--package=nearside-lab", "--test=scenarios"];
    let mut cargo = arch.static_cargo(&arguments)?;
    // In a 32-bit ARM program of over 16 MiB, GNU ld forgets that the function which selects
    // glibc's `memcpy` is Thumb code, and the program crashes as it starts. Rust's own lld gets
    // that right.
    let lld = ["-Zunstable-options", "-Clinker-features=+lld", "-Clink-self-contained=+linker"];
    find_executable(&cargo.args([JSON_MESSAGES, "--"]).args(lld).read()?, "scenarios")
}

/// Builds the `lab` program, and returns a command that runs it against the binary `nearside`.
pub fn lab(nearside: &Path, profile: &str) -> anyhow::Result<Command> {
    step("Building the lab");
    let lab = executable("lab", &["build", "--package", "nearside-lab", "--profile", profile])?;
    let mut command = command(lab);
    command.env("LAB_NEARSIDE", nearside);
    Ok(command)
}

/// Runs cargo, and returns where it put the target `name`.
fn executable(name: &str, arguments: &[&str]) -> anyhow::Result<PathBuf> {
    built_by(cargo().args(arguments), name)
}

pub fn built_by(cargo: &mut Command, name: &str) -> anyhow::Result<PathBuf> {
    find_executable(&cargo.arg(JSON_MESSAGES).read()?, name)
}

fn find_executable(messages: &str, name: &str) -> anyhow::Result<PathBuf> {
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut ours = messages.filter(|message| message["target"]["name"] == name);
    let path = ours.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.with_context(|| format!("cargo built no {name}"))
}
