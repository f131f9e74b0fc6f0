//! Runs scenarios on the files that users get, instead of on a build in the checkout.

use std::{path::Path, process::Command};

use anyhow::ensure;

use crate::{
    arch::Arch,
    build, dist,
    scenarios::Scenarios,
    shell::{Run, as_root, command, step, workspace},
    suites::{self, Suite},
    tools,
    vm::Vm,
};

/// Runs `cargo xtask test --kubelet`.
pub fn under_a_kubelet(shell: bool) -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::NFT, tools::CNI_PLUGINS, tools::CURL])?;
    tools::ensure(&[tools::ETCD, tools::KUBE_APISERVER, tools::KUBE_PROXY, tools::KUBELET])?;
    tools::ensure(&[tools::RUNC, tools::KUBECTL, tools::HELM])?;
    let containerd = tools::containerd()?;
    let vm = Vm::prepare(None)?.with_disk()?.for_a_cluster();
    let mut scenario = on_the_release(suites::UNDER_A_KUBELET)?;
    scenario.env("LAB_CONTAINERD", containerd).envs(shell.then_some(("LAB_SHELL", "1")));
    // Go collects garbage less often with this, because the VM has spare memory but little CPU.
    vm.run(scenario.env("GOGC", "400"), shell)
}

/// Runs `cargo xtask test --systemd`.
pub fn under_systemd() -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::NSENTER])?;
    // systemd is never installed automatically, because that would start services on this machine.
    ensure!(Path::new("/lib/systemd/systemd").exists(), "this needs a machine that has systemd");
    Vm::prepare(None)?.with_disk()?.run(&on_the_release(suites::UNDER_SYSTEMD)?, false)
}

/// Runs `cargo xtask test --installed`.
pub fn installed() -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::ETCD, tools::KUBE_APISERVER])?;
    tools::ensure(&[tools::COREDNS])?;
    let (dist, elsewhere) = (dist::build(&[Arch::Amd64])?, tempfile::tempdir()?);
    let elsewhere = elsewhere.path();
    let scenarios = Scenarios::build()?.only(suites::INSTALLED);
    let serves = |binary: &str| {
        let mut run = scenarios.command(&elsewhere.join(binary))?;
        as_root(run.arg("--test-threads=1"))?.current_dir(elsewhere).run()
    };

    step("The archive's binary");
    command("sha256sum").args(["--check", "SHA256SUMS"]).current_dir(&dist).run()?;
    let archive = dist.join(dist::archive_name(Arch::Amd64));
    command("tar").arg("-xzf").arg(archive).current_dir(elsewhere).run()?;
    serves("nearside/nearside")?;

    step("`cargo install` of the last commit");
    let commit = command("git").args(["rev-parse", "HEAD"]).read()?;
    let mut install = command("cargo");
    install.args(["install", "--locked", "--git", &format!("file://{}", workspace().display())]);
    install.args(["--rev", commit.trim(), "lb-userspace", "--root"]).arg(elsewhere);
    install.current_dir(elsewhere).run()?;
    serves("bin/nearside")
}

/// Builds the release's files, and returns the command that runs `suite` on them.
fn on_the_release(suite: Suite) -> anyhow::Result<Command> {
    let dist = dist::build(&[Arch::Amd64])?;
    let nearside = build::static_nearside(Arch::Amd64)?;
    let mut scenario = Scenarios::build()?.only(suite).command(&nearside)?;
    scenario.arg("--nocapture").env("LAB_DIST", dist);
    Ok(scenario)
}
