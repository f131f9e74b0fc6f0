use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Context;
use serde_json::Value;

use crate::{
    shell::{Run, command, step},
    toolchain,
};

pub fn nearside() -> anyhow::Result<PathBuf> {
    toolchain::ensure_bpf_target()?;
    step("Building nearside");
    executable("nearside", &["build", "--release", "--package", "lb-userspace"])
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

fn with_nearside(program: &Path, nearside: &Path) -> Command {
    let mut command = command(program);
    command.env("LAB_NEARSIDE", nearside);
    command
}

/// Runs cargo, and returns where it put the target `name`.
pub fn executable(name: &str, arguments: &[&str]) -> anyhow::Result<PathBuf> {
    let mut cargo = command("cargo");
    let messages = cargo.args(arguments).arg("--message-format=json-render-diagnostics").read()?;
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let mut ours = messages.filter(|message| message["target"]["name"] == name);
    let path = ours.find_map(|message| message["executable"].as_str().map(PathBuf::from));
    path.with_context(|| format!("cargo built no {name}"))
}
