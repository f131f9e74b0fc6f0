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
    /// 32-bit ARM with hardware floating point
    Armv7,
}

impl Arch {
    /// Returns the name in the release's files. It is an OCI image's architecture, followed by its
    /// variant where that matters.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
            Self::Armv7 => "armv7",
        }
    }

    pub fn debian_name(self) -> &'static str {
        if self == Self::Armv7 { "armhf" } else { self.name() }
    }

    /// Returns the name that Rust, GCC and QEMU use.
    pub fn processor(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
            Self::Armv7 => "arm",
        }
    }

    pub fn target(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64-unknown-linux-gnu",
            Self::Arm64 => "aarch64-unknown-linux-gnu",
            Self::Armv7 => "armv7-unknown-linux-gnueabihf",
        }
    }

    pub fn is_native(self) -> bool {
        self.processor() == std::env::consts::ARCH
    }

    /// Returns a cargo command that builds statically linked programs for this architecture.
    pub fn static_cargo(self, arguments: &[&str]) -> anyhow::Result<Command> {
        toolchain::ensure_bpf_target()?;
        let mut cargo = command("cargo");
        cargo.args(arguments).args(["--locked", "--target", self.target()]);
        let mut flags = vec!["-Ctarget-feature=+crt-static".to_string()];
        // Without this, panic messages would contain paths of the build machine.
        let sysroot = PathBuf::from(command("rustc").args(["--print", "sysroot"]).read()?.trim());
        for (folder, name) in [(cargo_home(), "cargo"), (sysroot, "rust")] {
            flags.push(format!("--remap-path-prefix={}={name}", folder.display()));
        }
        if !self.is_native() {
            let [compiler, c_library] = match self {
                Self::Amd64 => tools::CROSS_AMD64,
                Self::Arm64 => tools::CROSS_ARM64,
                Self::Armv7 => tools::CROSS_ARMV7,
            };
            tools::ensure(&[compiler, c_library])?;
            flags.push(format!("-Clinker={}", compiler.program));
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
