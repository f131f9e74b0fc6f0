//! The agent's build script. It compiles the kernel programs, which `datapath` embeds, and fails
//! the build if one of them needs too much stack.

mod stack;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// The kernel allows 512 bytes of stack. The rest is a margin, because another version of the
/// compiler may need more.
const MAX_STACK: u32 = 448;

fn main() {
    for input in ["../lb-ebpf", "../lb-common", "../Cargo.toml", "../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }

    if can_pack_relocations() {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }

    let target = match env_var("CARGO_CFG_TARGET_ENDIAN").as_str() {
        "big" => "bpfeb-unknown-none",
        _ => "bpfel-unknown-none",
    };
    let architecture = format!("--cfg=bpf_target_arch=\"{}\"", env_var("CARGO_CFG_TARGET_ARCH"));
    // Without the last flag, every small copy or zeroing becomes a call to a loop over bytes.
    let flags = [&architecture, "-Clink-arg=--btf", "-Clink-arg=--disable-expand-memcpy-in-order"];
    let out_dir = PathBuf::from(env_var("OUT_DIR"));
    // The programs need a target folder of their own, because the outer cargo holds the lock on the
    // usual one.
    let target_dir = env::var_os("EBPF_TARGET_DIR").map_or(out_dir.join("ebpf"), PathBuf::from);

    let status = Command::new(env_var("CARGO"))
        .args(["build", "--locked", "--package", "lb-ebpf", "--profile", "ebpf"])
        .args(["--target", target, "-Zbuild-std=core", "--target-dir"])
        .arg(&target_dir)
        // The BPF target has no prebuilt `core`, and this variable lets a stable compiler build
        // one.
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
    // The object is copied because the target folder may be shared, and a later build could replace
    // it there.
    let object = out_dir.join("lb-ebpf");
    fs::copy(target_dir.join(target).join("ebpf/lb-ebpf"), &object).expect("cargo has built it");
    let object = without_dwarf(&object).unwrap_or_else(|| {
        println!("cargo::warning=the toolchain lacks rust-objcopy, so the binary will be larger");
        object
    });
    check_stack(&object);
    println!("cargo::rustc-env=NEARSIDE_EBPF_OBJECT={}", object.display());
}

fn check_stack(object: &Path) {
    let object = fs::read(object).expect("it has just been written");
    for (program, frames) in stack::deepest_chains(&object).expect("the agent must read it too") {
        let bytes: u32 = frames.iter().sum();
        let need = format!("{program} needs {bytes} bytes of stack, in frames of {frames:?}");
        match bytes {
            ..=MAX_STACK => println!("{need}"),
            _ => println!("cargo::error={need}; the limit is {MAX_STACK}"),
        }
    }
}

fn env_var(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"))
}

/// Strips the DWARF, which makes up five sixths of the object and is not needed once the linker has
/// made BTF from it.
fn without_dwarf(object: &Path) -> Option<PathBuf> {
    let sysroot = PathBuf::from(output_of(&env_var("RUSTC"), "--print=sysroot")?);
    let tools = sysroot.join("lib/rustlib").join(env_var("HOST")).join("bin");
    let stripped = object.with_extension("stripped");
    let status = Command::new(tools.join("rust-objcopy"))
        .arg("--strip-debug")
        .args([object, &stripped])
        .env("LD_LIBRARY_PATH", sysroot.join("lib"))
        .status();
    status.ok()?.success().then_some(stripped)
}

/// Whether the agent can be linked with packed relocations (`DT_RELR`), which take a fiftieth of
/// the space. Only glibc 2.36 and later can load them.
fn can_pack_relocations() -> bool {
    let minor_version = || {
        let version = output_of("getconf", "GNU_LIBC_VERSION")?;
        version.strip_prefix("glibc 2.")?.split('.').next()?.parse::<u32>().ok()
    };
    env_var("HOST") == env_var("TARGET") && minor_version().is_some_and(|minor| minor >= 36)
}

fn output_of(program: &str, argument: &str) -> Option<String> {
    let output = Command::new(program).arg(argument).output().ok()?;
    Some(String::from_utf8(output.stdout).ok()?.trim().into())
}
