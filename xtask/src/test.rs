//! `cargo xtask test`: its flags, and which scenarios each of them runs where.

use std::{panic::resume_unwind, path::Path, thread};

use anyhow::ensure;

use crate::{
    arch::Arch,
    build, check, deploy, reboot, released,
    scenarios::{Scenarios, Shard},
    shell::{Run, as_root, step},
    shipped, suites, tools,
    vm::{Kernel, Vm},
};

const PLATFORMS: [&str; 3] = ["yurthub-1.5", "yurthub-1.6", "metaserver"];
const NOT_WITH_ARM: [&str; 4] = ["core", "hide_btf", "cases", "long"];

/// Which scenarios to run, and where. With no filter and no flag, everything that CI checks runs.
#[derive(clap::Args, Default, PartialEq)]
pub struct Selection {
    /// Run only the scenarios whose names contain one of these. Each must match at least one.
    filters: Vec<String>,
    /// Run only the core scenarios
    #[arg(long, requires = "kernel", conflicts_with = "filters")]
    core: bool,
    /// Run only the scenarios, in the VM on this kernel
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Run only part I of N of the VM's scenarios
    #[arg(long, value_name = "I/N", value_parser = Shard::parse, requires = "kernel")]
    shard: Option<Shard>,
    /// Hide the VM kernel's BTF from the agents
    #[arg(long, requires = "kernel")]
    hide_btf: bool,
    /// How many cases the comparison with kube-proxy has [default: 100]
    #[arg(long, conflicts_with = "kernel")]
    cases: Option<u32>,
    /// Run the long scenarios, and only those
    #[arg(long, conflicts_with = "kernel")]
    long: bool,
    /// Run the core scenarios, or those that the filters name, behind each platform's API proxy
    #[arg(long, conflicts_with_all = ["kernel", "cases", "long", "kubelet", "arm"])]
    platforms: bool,
    /// With --platforms, use only this API proxy
    #[arg(long, requires = "platforms", value_parser = PLATFORMS)]
    behind: Option<String>,
    /// Run only the offline reboot, in the VM with containerd
    #[arg(long, exclusive = true)]
    reboot: bool,
    /// Run only the checks of the chart, the manifest and the workflow
    #[arg(long, exclusive = true)]
    deploy: bool,
    /// Run only the manual's commands for a cluster, in the VM with a control plane and a kubelet
    #[arg(long, conflicts_with_all = ["filters", "kernel", "cases", "long", "arm"])]
    kubelet: bool,
    /// If --kubelet fails, stay in the VM with the cluster running
    #[arg(long, requires = "kubelet")]
    shell: bool,
    /// Run only the manual's commands for the systemd unit, in the VM
    #[arg(long, exclusive = true)]
    systemd: bool,
    /// Serve Services with the archive's binary, and with one from `cargo install`
    #[arg(long, exclusive = true)]
    installed: bool,
    /// Run the core scenarios, or those that the filters name, on the arm64 binary in an arm64 VM
    #[arg(long, group = "arm", conflicts_with_all = NOT_WITH_ARM)]
    arm64: bool,
    /// Do the same for 32-bit ARM
    #[arg(long, group = "arm", conflicts_with_all = NOT_WITH_ARM)]
    armv7: bool,
}

pub fn run(selection: &Selection) -> anyhow::Result<()> {
    match selection {
        _ if *selection == Selection::default() => everything(),
        Selection { platforms: true, filters, behind, .. } => {
            behind_platforms(filters, behind.as_deref())
        }
        Selection { reboot: true, .. } => reboot::run(),
        Selection { deploy: true, .. } => deploy::check(),
        Selection { kubelet: true, shell, .. } => shipped::under_a_kubelet(*shell),
        Selection { systemd: true, .. } => shipped::under_systemd(),
        Selection { installed: true, .. } => shipped::installed(),
        Selection { arm64: true, .. } => on_arm(Arch::Arm64, selection),
        Selection { armv7: true, .. } => on_arm(Arch::Armv7, selection),
        Selection { kernel: Some(kernel), .. } => {
            let scenarios = select_for_the_vm(selection)?;
            in_the_vm(&scenarios, &build::nearside_under_test()?, *kernel, selection.hide_btf)
        }
        Selection { filters, long, cases, .. } => {
            let all = Scenarios::build()?.without(suites::ONLY_IN_THE_VM);
            let scenarios = if *long { all.long() } else { all.regular() }.filtered(filters)?;
            // The long scenarios measure the agent's memory and throughput, which need
            // optimisation.
            let nearside = match *long || filters.is_empty() {
                true => build::nearside_under_test()?,
                false => build::dev_nearside_under_test()?,
            };
            on_this_kernel(&scenarios, &nearside, *cases, *long)
        }
    }
}

fn everything() -> anyhow::Result<()> {
    check::prepare()?;
    // Fetch the VM's kernel first, so that a failure to get it shows before the long steps.
    Vm::prepare(Some(Kernel::Linux5_10))?;
    let nearside = thread::scope(|scope| {
        // The release build links on one core, so it overlaps with the other checks.
        let release = scope.spawn(build::nearside_under_test);
        check::lints()?;
        deploy::check()?;
        check::unit_tests()?;
        release.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    let scenarios = Scenarios::build()?.regular();
    on_this_kernel(&scenarios.without(suites::ONLY_IN_THE_VM), &nearside, None, false)?;

    step("The behaviour scenarios again, with pods on the packet path");
    let behaviour = scenarios.only(suites::SOCKET_BEHAVIOUR).without(suites::HOOKS_ONLY);
    as_root(behaviour.command(&nearside)?.env("NEARSIDE_SOCKET_SCOPE", "host"))?.run()?;

    in_the_vm(&scenarios.only(suites::SMOKE), &nearside, Kernel::Linux5_10, false)?;
    step("All checks passed");
    Ok(())
}

fn on_this_kernel(
    scenarios: &Scenarios,
    nearside: &Path,
    cases: Option<u32>,
    shows_output: bool,
) -> anyhow::Result<()> {
    tools::ensure(&tools::FOR_ANY_SCENARIO)?;
    tools::ensure(&tools::CHROMIUM)?;
    tools::ensure(&[tools::DIG, tools::ETCD, tools::KUBE_APISERVER, tools::COREDNS])?;
    tools::ensure(&[tools::KUBE_PROXY, tools::IPTABLES, tools::CURL, tools::HELM])?;
    tools::ensure(&[tools::NGINX, tools::MOSQUITTO, tools::PING, tools::KUBECTL, tools::MUSL])?;
    tools::ensure_prometheus()?;
    let mut command = scenarios.command(nearside)?;
    command.args(shows_output.then_some("--nocapture"));
    command.envs(cases.map(|cases| ("LAB_CASES", cases.to_string())));
    command.envs(released::variable_for(scenarios)?);
    // Scenarios mostly wait, so each core can run two.
    command.arg(format!("--test-threads={}", 2 * thread::available_parallelism()?.get()));
    step("Scenarios, in namespaces on this kernel");
    as_root(&command)?.run()
}

fn select_for_the_vm(selection: &Selection) -> anyhow::Result<Scenarios> {
    let mut scenarios = Scenarios::build()?.regular().without(suites::NOT_IN_THE_VM);
    if selection.core {
        scenarios = scenarios.only(suites::CORE);
    }
    scenarios = scenarios.filtered(&selection.filters)?;
    if let Some(shard) = selection.shard {
        scenarios = scenarios.shard(shard);
        ensure!(!scenarios.is_empty(), "this shard has no scenario");
    }
    Ok(scenarios)
}

fn in_the_vm(
    scenarios: &Scenarios,
    nearside: &Path,
    kernel: Kernel,
    hide_btf: bool,
) -> anyhow::Result<()> {
    tools::ensure(&tools::FOR_ANY_SCENARIO)?;
    tools::ensure(&[tools::WG])?;
    let btf_variable = hide_btf.then_some(("LAB_HIDE_BTF", "1"));
    let together = scenarios.without(suites::WITH_THEIR_OWN_VM);
    if !together.is_empty() {
        let mut command = together.command(nearside)?;
        command.envs(btf_variable);
        command.envs(released::variable_for(&together)?);
        if !together.only(suites::FIREWALLD).is_empty() {
            command.env("LAB_FIREWALLD", tools::firewalld()?);
        }
        Vm::prepare(Some(kernel))?.run(&command, false)?;
    }
    for (suite, parameter) in suites::KERNEL_PARAMETERS {
        let alone = scenarios.only(suite);
        if !alone.is_empty() {
            let vm = Vm::prepare(Some(kernel))?.with_kernel_parameters(&[parameter]);
            vm.run(alone.command(nearside)?.envs(btf_variable).arg("--test-threads=1"), false)?;
        }
    }
    Ok(())
}

fn behind_platforms(filters: &[String], only: Option<&str>) -> anyhow::Result<()> {
    tools::ensure(&tools::FOR_ANY_SCENARIO)?;
    tools::ensure(&[tools::ETCD, tools::KUBE_APISERVER, tools::HELM])?;
    let possible = Scenarios::build()?.regular().without(suites::ONLY_IN_THE_VM);
    let (scenarios, nearside) = match filters {
        [] => (possible.only(suites::CORE), build::nearside_under_test()?),
        _ => (possible.filtered(filters)?, build::dev_nearside_under_test()?),
    };
    let mut command = scenarios.command(&nearside)?;
    command.envs(released::variable_for(&scenarios)?);
    let mut failed = Vec::new();
    for platform in PLATFORMS.into_iter().filter(|&name| only.is_none_or(|only| only == name)) {
        step(&format!("Scenarios behind {platform}"));
        if as_root(command.env("LAB_PLATFORM", platform))?.run().is_err() {
            failed.push(platform);
        }
    }
    ensure!(failed.is_empty(), "scenarios have failed behind {}", failed.join(" and "));
    Ok(())
}

fn on_arm(arch: Arch, selection: &Selection) -> anyhow::Result<()> {
    let possible = Scenarios::build()?.regular().without(suites::NOT_ON_ARM);
    let mut scenarios = match &selection.filters[..] {
        [] => possible.only(suites::CORE),
        filters => possible.filtered(filters)?,
    };
    if let Some(shard) = selection.shard {
        scenarios = scenarios.shard(shard);
    }
    let vm = Vm::prepare_for(arch, selection.kernel)?;
    let nearside = build::given_in("LAB_NEARSIDE");
    let nearside = nearside.unwrap_or_else(|| build::static_nearside(arch))?;
    let scenarios = scenarios.with_binary(build::static_scenarios(arch)?);
    // Two scenarios at once would starve an agent that starts under load. The run is long, so a
    // failure is shown at once.
    vm.run(scenarios.command(&nearside)?.args(["--test-threads=1", "--nocapture"]), false)
}
