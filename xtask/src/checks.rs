//! `cargo xtask test`.

use crate::{
    build,
    shell::{Run, as_root, command, step},
    toolchain, tools,
    vm::{Kernel, Vm},
};

const SHELL_SCRIPTS: [&str; 2] = [".ci/run", "xtask/src/vm/init.sh"];
/// Scenarios that would take too long under emulation, and that do not depend on the kernel.
const NOT_IN_THE_VM: [&str; 2] = ["cluster::", "files::"];

pub fn all() -> anyhow::Result<()> {
    toolchain::ensure_bpf_target()?;
    toolchain::ensure_linters()?;
    // Found out now, not after everything else has run.
    Vm::prepare(Some(Kernel::Linux5_10))?;
    lint()?;
    step("Unit, property and golden tests");
    command("cargo").args(["test", "--locked"]).run()?;
    scenarios(None, None)?;
    scenarios(None, Some(Kernel::Linux5_10))?;
    step("All checks passed");
    Ok(())
}

fn lint() -> anyhow::Result<()> {
    step("rustfmt and shellcheck");
    command("cargo").args(["fmt", "--all", "--check"]).run()?;
    command("shellcheck").args(SHELL_SCRIPTS).run()?;

    step("clippy");
    let clippy = |arguments: &[&str]| {
        let mut cargo = command("cargo");
        cargo.args(["clippy", "--locked"]).args(arguments).args(["--", "-Dwarnings"]);
        cargo
    };
    clippy(&["--workspace", "--exclude=lb-ebpf", "--all-targets"]).run()?;
    clippy(&["--package=lb-ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .run()
}

/// In the VM if a kernel is given, else in namespaces on this one.
pub fn scenarios(filter: Option<&str>, kernel: Option<Kernel>) -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::NSENTER])?;
    let mut scenarios = build::scenarios(&build::nearside()?)?;
    scenarios.args(filter);
    if kernel.is_some() {
        scenarios.args(NOT_IN_THE_VM.iter().flat_map(|prefix| ["--skip", prefix]));
        return Vm::prepare(kernel)?.run(&scenarios, false);
    }
    tools::ensure(&[tools::DIG, tools::ETCD, tools::KUBE_APISERVER, tools::COREDNS])?;
    step("Scenarios, in namespaces on this kernel");
    as_root(&scenarios)?.run()
}
