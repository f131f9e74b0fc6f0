//! Checks the versions of Rust and bpf-linker, and installs what a default Rust toolchain lacks.
//!
//! There is no `rust-toolchain.toml`, because it would make rustup download a toolchain even where
//! the right version is installed under another name, such as `stable`. That fails offline.

use std::{fs, path::PathBuf, process::Stdio, sync::Once};

use anyhow::{Context, ensure};

use crate::{
    shell::{Run, cache, command, find, step},
    tools,
};

/// This is the workspace's `rust-version`. Any patch release of it is accepted.
const RUST_VERSION: &str = env!("CARGO_PKG_RUST_VERSION");
/// This is the last release that uses rustc's own LLVM, and so needs no other LLVM installed.
const BPF_LINKER_VERSION: &str = "0.10.3";

/// Installs what building the kernel programs needs. Untested versions cause only a warning, so
/// that someone who just wants a binary can try with the toolchain that they have.
pub fn ensure_bpf_target() -> anyhow::Result<()> {
    static WARNING: Once = Once::new();
    install_bpf_target()?;
    WARNING.call_once(|| check_versions().unwrap_or_else(|error| eprintln!("warning: {error:#}")));
    Ok(())
}

/// Like [`ensure_bpf_target`], but fails on untested versions. The lints need this, because what
/// clippy reports and what the BPF verifier accepts both depend on the versions.
pub fn ensure_exact_versions() -> anyhow::Result<()> {
    install_bpf_target()?;
    check_versions()
}

fn check_versions() -> anyhow::Result<()> {
    let rust = version_of("rustc")?;
    ensure!(
        rust.starts_with(&format!("{RUST_VERSION}.")),
        "nearside is tested with Rust {RUST_VERSION}, but rustc is {rust}. With rustup, run \
         `rustup override set {RUST_VERSION}` in this checkout"
    );
    let linker = version_of("bpf-linker")?;
    ensure!(
        linker == BPF_LINKER_VERSION,
        "nearside is tested with bpf-linker {BPF_LINKER_VERSION}, but the one on PATH is {linker}. \
         Run `cargo install --locked --force bpf-linker@{BPF_LINKER_VERSION}`"
    );
    Ok(())
}

/// Returns the second word that `PROGRAM --version` prints.
fn version_of(program: &str) -> anyhow::Result<String> {
    let printed = command(program).arg("--version").read()?;
    let version = printed.split_whitespace().nth(1);
    version.map(String::from).with_context(|| format!("{program} prints no version"))
}

fn install_bpf_target() -> anyhow::Result<()> {
    tools::ensure(&[tools::CC])?;
    ensure_rust_source().context(
        "the BPF target needs Rust's library source: run `rustup component add rust-src`, or \
         install your distribution's rust-src package",
    )?;
    if find("bpf-linker").is_none() {
        let package = format!("bpf-linker@{BPF_LINKER_VERSION}");
        step(&format!("Installing {package} with cargo, which takes about a minute"));
        // A debug build is enough, because the linker spends its time in LLVM.
        command("cargo").args(["install", "--locked", "--debug", &package]).run()?;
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
    Ok(())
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
    let version = version_of("rustc")?;
    let prefix = cache().join(format!("rust-src-{version}"));
    tools::install_with_micromamba(&prefix, &[&format!("rust-src={version}")])?;

    eprintln!("linking it as {}", source.display());
    if source.is_symlink() {
        fs::remove_file(&source)?;
    }
    fs::create_dir_all(source.parent().unwrap_or(&sysroot))?;
    Ok(std::os::unix::fs::symlink(prefix.join(SOURCE), source)?)
}
