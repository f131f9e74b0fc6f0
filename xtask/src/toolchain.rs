//! The parts of the Rust toolchain that a default installation lacks.

use std::{fs, path::PathBuf, process::Stdio};

use anyhow::Context;

use crate::{
    shell::{Run, cache, command, find, step},
    tools,
};

/// The last release that uses rustc's own LLVM, and so needs none installed.
const BPF_LINKER: &str = "bpf-linker@0.10.3";

pub fn ensure_bpf_target() -> anyhow::Result<()> {
    tools::ensure(&[tools::CC])?;
    ensure_rust_source().context(
        "the BPF target needs Rust's library source: run `rustup component add rust-src`, or \
         install your distribution's rust-src package",
    )?;
    if find("bpf-linker").is_none() {
        step(&format!("Installing {BPF_LINKER} with cargo, which takes about a minute"));
        // A debug build is enough, because the linker spends its time in LLVM.
        command("cargo").args(["install", "--locked", "--debug", BPF_LINKER]).run()?;
    }
    Ok(())
}

pub fn ensure_linters() -> anyhow::Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if command("cargo").args([subcommand, "--version"]).stderr(Stdio::null()).read().is_err() {
            add_component(component)
                .with_context(|| format!("install {component} for your Rust"))?;
        }
    }
    tools::ensure(&[tools::SHELLCHECK])
}

fn add_component(name: &str) -> anyhow::Result<()> {
    step(&format!("Installing {name} with rustup"));
    command("rustup").args(["component", "add", name]).run()
}

fn ensure_rust_source() -> anyhow::Result<()> {
    const SOURCE: &str = "lib/rustlib/src/rust";
    let sysroot = PathBuf::from(command("rustc").args(["--print", "sysroot"]).read()?.trim());
    let source = sysroot.join(SOURCE);
    if source.join("library").exists() || add_component("rust-src").is_ok() {
        return Ok(());
    }
    let version = command("rustc").arg("--version").read()?;
    let version = version.split(' ').nth(1).context("rustc gives no version")?;
    let prefix = cache().join(format!("rust-src-{version}"));
    tools::install_with_micromamba(&prefix, &[&format!("rust-src={version}")])?;

    eprintln!("linking it as {}", source.display());
    if source.is_symlink() {
        fs::remove_file(&source)?;
    }
    fs::create_dir_all(source.parent().unwrap_or(&sysroot))?;
    Ok(std::os::unix::fs::symlink(prefix.join(SOURCE), source)?)
}
