//! `cargo xtask test --reboot`: one scenario in two halves, with a power cut between them.

use crate::{build, scenarios::Scenarios, suites, tools, vm::Vm};

pub fn run() -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::ETCD, tools::KUBE_APISERVER])?;
    tools::ensure(&[tools::CNI_PLUGINS, tools::CURL, tools::RUNC])?;
    let containerd = tools::containerd()?;
    // This always uses the default kernel, because runc starts no sandbox in this VM on 5.10.
    let vm = Vm::prepare(None)?.with_disk()?.with_kernel_parameters(&["softlockup_panic=1"]);
    let nearside = build::nearside_under_test()?;
    let scenarios = Scenarios::build()?;
    for boot in [suites::FIRST_BOOT, suites::SECOND_BOOT] {
        let mut half = scenarios.only(boot).command(&nearside)?;
        half.arg("--nocapture");
        vm.run(half.env("LAB_CONTAINERD", &containerd), false)?;
    }
    Ok(())
}
