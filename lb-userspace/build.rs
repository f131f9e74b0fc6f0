//! Builds the kernel programs, which `datapath` embeds.

use std::{env, path::PathBuf, process::Command};

fn main() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));
    for input in ["../lb-ebpf", "../lb-common", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }

    let target = match variable("CARGO_CFG_TARGET_ENDIAN").as_str() {
        "big" => "bpfeb-unknown-none",
        _ => "bpfel-unknown-none",
    };
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", variable("CARGO_CFG_TARGET_ARCH"));
    // Without the last, every small copy and zeroing becomes a call to a loop over bytes.
    let flags = [&architecture, "-Clink-arg=--btf", "-Clink-arg=--disable-expand-memcpy-in-order"];
    // A folder of its own, because the outer cargo holds the lock on the usual one.
    let target_dir = PathBuf::from(variable("OUT_DIR")).join("ebpf");

    let status = Command::new(variable("CARGO"))
        .args(["build", "--locked", "--package", "lb-ebpf", "--profile", "ebpf"])
        .args(["--target", target, "-Zbuild-std=core", "--target-dir"])
        .arg(&target_dir)
        // The BPF target has no prebuilt `core`. This lets a stable compiler build one.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    if !status.is_ok_and(|status| status.success()) {
        println!(
            "cargo::error=cannot build the kernel programs. They need bpf-linker and the rust-src \
             component, which `cargo xtask build` installs."
        );
        return;
    }
    let object = target_dir.join(target).join("ebpf/lb-ebpf");
    println!("cargo::rustc-env=NEARSIDE_EBPF_OBJECT={}", object.display());
}
