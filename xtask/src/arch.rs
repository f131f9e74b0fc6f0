//! The CPU architectures that nearside is shipped for, and static builds for each.

use std::{path::PathBuf, process::Command};

use crate::{
    shell::{Run, cargo_home, command, workspace},
    toolchain, tools,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    /// Returns the name that Debian and OCI images use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// Returns the name that Rust, GCC and QEMU use.
    pub fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn target(self) -> String {
        format!("{}-unknown-linux-gnu", self.processor())
    }

    pub fn is_native(self) -> bool {
        self.processor() == std::env::consts::ARCH
    }

    /// Returns a cargo command that builds statically linked programs for this architecture.
    pub fn static_cargo(self, arguments: &[&str]) -> anyhow::Result<Command> {
        toolchain::ensure_bpf_target()?;
        let mut cargo = command("cargo");
        cargo.args(arguments).args(["--locked", "--target", &self.target()]);
        let mut flags = vec!["-Ctarget-feature=+crt-static".to_string()];
        // Without this, panic messages would contain paths of the build machine.
        let sysroot = PathBuf::from(command("rustc").args(["--print", "sysroot"]).read()?.trim());
        for (folder, name) in [(cargo_home(), "cargo"), (sysroot, "rust")] {
            flags.push(format!("--remap-path-prefix={}={name}", folder.display()));
        }
        if !self.is_native() {
            tools::ensure(match self {
                Self::Amd64 => &tools::CROSS_AMD64,
                Self::Arm64 => &tools::CROSS_ARM64,
            })?;
            flags.push(format!("-Clinker={}-linux-gnu-gcc", self.processor()));
            // The standard library is built from rust-src, which the BPF target needs anyway.
            // `RUSTC_BOOTSTRAP` makes cargo rebuild the procedural macros, so this build has its
            // own target folder.
            cargo.arg("-Zbuild-std=std,panic_abort").env("RUSTC_BOOTSTRAP", "1");
            cargo.arg("--target-dir").arg(workspace().join("target/cross"));
        }
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        Ok(cargo)
    }
}
