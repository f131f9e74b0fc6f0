//! The processors that nearside is shipped for, and static builds for each.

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
    /// As Debian and OCI images call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    /// As Rust, GCC and QEMU call it.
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

    /// A cargo command whose programs need no library at run time.
    pub fn static_cargo(self, arguments: &[&str]) -> anyhow::Result<Command> {
        toolchain::ensure_bpf_target()?;
        let mut cargo = command("cargo");
        cargo.args(arguments).args(["--locked", "--target", &self.target()]);
        let mut flags = vec!["-Ctarget-feature=+crt-static".to_string()];
        // Panic messages would name the builder's folders.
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
            // From rust-src, which the BPF target needs anyway. The variable makes cargo rebuild
            // the procedural macros, so this has a folder of its own.
            cargo.arg("-Zbuild-std=std,panic_abort").env("RUSTC_BOOTSTRAP", "1");
            cargo.arg("--target-dir").arg(workspace().join("target/cross"));
        }
        cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        Ok(cargo)
    }
}
