//! `cargo xtask test --reboot`: one scenario in two halves, with a power cut between them.

use crate::{build, shipped::exactly, tools, vm::Vm};

/// Left out of every other run, even one of the ignored scenarios.
pub const SCENARIOS: &str = "reboot::";
const BOOTS: [&str; 2] = [
    "reboot::first_boot_follows_pods_that_move_while_offline",
    "reboot::second_boot_sends_nothing_to_stale_pod_addresses",
];

pub fn run() -> anyhow::Result<()> {
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::ETCD, tools::KUBE_APISERVER])?;
    tools::ensure(&[tools::CNI_PLUGINS, tools::CURL, tools::RUNC])?;
    let containerd = tools::containerd()?;
    // The default kernel only: runc starts no sandbox in this VM on 5.10.
    let vm = Vm::prepare(None)?.with_disk()?.with_kernel_parameters(&["softlockup_panic=1"]);
    let nearside = build::nearside_under_test()?;
    for boot in BOOTS {
        let mut half = exactly(&nearside, &[boot])?;
        half.args(["--ignored", "--nocapture"]);
        vm.run(half.env("LAB_CONTAINERD", &containerd), false)?;
    }
    Ok(())
}
