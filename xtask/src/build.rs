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

pub fn nearside() -> anyhow::Result<PathBuf> {
    toolchain::ensure_bpf_target()?;
    step("Building nearside");
    executable("nearside", &["build", "--release", "--package", "lb-userspace"])
}

/// The binary that `LAB_NEARSIDE` names, or else a release build of this tree.
pub fn nearside_under_test() -> anyhow::Result<PathBuf> {
    given_in("LAB_NEARSIDE").unwrap_or_else(nearside)
}

/// The binary that a variable names in place of a build. The lab needs its absolute path.
pub fn given_in(variable: &str) -> Option<anyhow::Result<PathBuf>> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    step(&format!("Using {}, as {variable} says", path.display()));
    Some(fs::canonicalize(&path).with_context(|| format!("{variable} is {}", path.display())))
}

/// As it is shipped.
pub fn static_nearside(arch: Arch) -> anyhow::Result<PathBuf> {
    let mut cargo = arch.static_cargo(&["build", "--release", "--package", "lb-userspace"])?;
    step(&format!("Building a static nearside for {}", arch.name()));
    built_by(&mut cargo, "nearside")
}

/// The scenarios' test binary and the nearside that it uses, for another processor.
pub fn foreign_scenarios(arch: Arch) -> anyhow::Result<Command> {
    let nearside = static_nearside(arch)?;
    step(&format!("Building the scenarios for {}", arch.name()));
    let mut cargo = arch.static_cargo(&["test", "--no-run", "--package", "nearside-lab"])?;
    Ok(with_nearside(&built_by(&mut cargo, "scenarios")?, &nearside))
}

/// The lab's own program, set to use `nearside`.
pub fn lab(nearside: &Path, profile: &str) -> anyhow::Result<Command> {
    step("Building the lab");
    let lab = executable("lab", &["build", "--package", "nearside-lab", "--profile", profile])?;
    Ok(with_nearside(&lab, nearside))
}

/// The scenarios' test binary, set to use `nearside`.
pub fn scenarios(nearside: &Path) -> anyhow::Result<Command> {
    step("Building the scenarios");
    let tests = executable("scenarios", &["test", "--no-run", "--package", "nearside-lab"])?;
    Ok(with_nearside(&tests, nearside))
}

/// Whether the arguments of `scenarios` select one whose name contains `part`.
pub fn selects(scenarios: &Command, part: &str) -> anyhow::Result<bool> {
    let names = command(scenarios.get_program()).args(scenarios.get_args()).arg("--list").read()?;
    Ok(names.contains(part))
}

fn with_nearside(program: &Path, nearside: &Path) -> Command {
    let mut command = command(program);
    command.env("LAB_NEARSIDE", nearside);
    command
}

/// Runs cargo, and returns where it put the target `name`.
fn executable(name: &str, arguments: &[&str]) -> anyhow::Result<PathBuf> {
    built_by(cargo().args(arguments), name)
}

pub fn built_by(cargo: &mut Command, name: &str) -> anyhow::Result<PathBuf> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut ours = messages.filter(|message| message["target"]["name"] == name);
    let path = ours.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.with_context(|| format!("cargo built no {name}"))
}
