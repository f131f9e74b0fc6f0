//! `cargo xtask test`.

use std::{panic::resume_unwind, thread};

use crate::{
    arch::Arch,
    build, deploy, reboot, released,
    shell::{Run, as_root, cargo, command, step},
    shipped, toolchain, tools,
    vm::{Kernel, Vm},
};

const SHELL_SCRIPTS: [&str; 2] = [".ci/run", "xtask/src/vm/init.sh"];
/// Scenarios that would take too long under emulation.
const NOT_IN_THE_VM: [&str; 6] =
    ["cluster::", "peers::", "files::", "host_names::", "networks::", "on_the_host::"];
/// Enough to run every program, hook and way of attaching.
const CORE: [&str; 18] = [
    "visible_rewrite::",
    "semantics::tcp_and_udp",
    "semantics::hooks_only",
    "shortcuts::they_follow",
    "stale_choice::connected_udp",
    "stale_choice::affinity_leaves",
    "external::every_client",
    "cache::guards::",
    "table::nft_",
    "from_0_1_0::no_connection",
    "in_vm::",
    "kernel_tunnel::",
    "devices::other_tools",
    "upgrade::open_flows",
    "health::a_backend_that_refuses",
    "tools::check::a_fit",
    "tools::lists::flows",
    "tools::trace::what_comes",
];
/// As much of the core as CI has time for under emulation: the verifier, and each path.
const ON_THE_OLDEST_KERNEL: [&str; 4] = [
    "semantics::tcp_and_udp",
    "stale_choice::connected_udp",
    "external::every_client",
    "health::a_backend_that_refuses",
];
/// Scenarios that need modules which this machine's kernel may lack.
const ONLY_IN_THE_VM: &str = "in_vm::";
const FIREWALLD: &str = "firewalld_in_vm::";
/// Scenarios that concern the whole kernel, and the word that their own VM is booted with.
const BOOTED_APART: [(&str, &str); 2] =
    [("ipv4_only::", "ipv6.disable=1"), ("conntrack_limits_in_vm::", "nearside.conntrack")];
/// The arm64 VM lacks release 0.1.0, firewalld and the CNI plugins.
const NOT_ON_ARM64: [&str; 4] =
    [released::SCENARIOS, FIREWALLD, "policy_in_vm::", "bandwidth_in_vm::"];

/// Which scenarios to run, and where. With none of these, all checks run.
#[derive(clap::Args, Default, PartialEq)]
pub struct Selection {
    /// Run only the scenarios whose names contain one of these
    filters: Vec<String>,
    /// Run only the core scenarios
    #[arg(long, requires = "kernel", conflicts_with = "filters")]
    core: bool,
    /// Run only the scenarios, in the VM on this kernel
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Hide the VM kernel's BTF from the agents
    #[arg(long, requires = "kernel")]
    hide_btf: bool,
    /// How many cases the comparison with kube-proxy has [default: 100]
    #[arg(long)]
    cases: Option<u32>,
    /// Run the long scenarios, and only those
    #[arg(long, conflicts_with = "kernel")]
    long: bool,
    /// Run only the core scenarios, behind stand-ins for YurtHub and for MetaServer
    #[arg(long, exclusive = true)]
    platforms: bool,
    /// Run only the offline reboot, in the VM with containerd
    #[arg(long, exclusive = true)]
    reboot: bool,
    /// Run only the checks of the chart, the manifest and the workflow
    #[arg(long, exclusive = true)]
    deploy: bool,
    /// Run only the manual's commands for a cluster, in the VM with a control plane and a kubelet
    #[arg(long, conflicts_with_all = ["filters", "kernel", "cases", "long", "arm64"])]
    kubelet: bool,
    /// If that fails, stay in the VM with the cluster running
    #[arg(long, requires = "kubelet")]
    shell: bool,
    /// Run only the manual's commands for the systemd unit, in the VM
    #[arg(long, exclusive = true)]
    systemd: bool,
    /// Serve Services with the archive's binary, and with one from `cargo install`
    #[arg(long, exclusive = true)]
    installed: bool,
    /// Run the core scenarios, or those that the filters name, on the arm64 binary in an arm64 VM
    #[arg(long, conflicts_with_all = ["core", "hide_btf", "cases", "long"])]
    arm64: bool,
}

pub fn all() -> anyhow::Result<()> {
    toolchain::ensure_bpf_target()?;
    toolchain::ensure_linters()?;
    // Found out now, not after everything else has run.
    Vm::prepare(Some(Kernel::Linux5_10))?;
    thread::scope(|scope| {
        // Alone, it would leave all cores but one idle while it links.
        let release = scope.spawn(build::nearside_under_test);
        lint()?;
        deploy::check()?;
        step("Unit, property and golden tests");
        cargo().args(["test", "--locked"]).run()?;
        release.join().unwrap_or_else(|panic| resume_unwind(panic))
    })?;
    scenarios(&Selection::default())?;
    pods_on_the_packet_path()?;
    let filters = ON_THE_OLDEST_KERNEL.map(String::from).into();
    scenarios(&Selection { kernel: Some(Kernel::Linux5_10), filters, ..Selection::default() })?;
    step("All checks passed");
    Ok(())
}

fn lint() -> anyhow::Result<()> {
    step("rustfmt and shellcheck");
    cargo().args(["fmt", "--all", "--check"]).run()?;
    command("shellcheck").args(SHELL_SCRIPTS).run()?;

    step("clippy");
    let clippy = |arguments: &[&str]| {
        let mut cargo = cargo();
        cargo.args(["clippy", "--locked"]).args(arguments).args(["--", "-Dwarnings"]);
        cargo
    };
    clippy(&["--workspace", "--exclude=lb-ebpf", "--all-targets"]).run()?;
    clippy(&["--package=lb-ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .run()
}

fn pods_on_the_packet_path() -> anyhow::Result<()> {
    let mut scenarios = build::scenarios(&build::nearside_under_test()?)?;
    step("The behaviour scenarios again, with pods on the packet path");
    scenarios.args([
        "stale_choice::",
        "visible_rewrite::",
        "semantics::",
        "--skip",
        "::hooks_only_",
    ]);
    as_root(scenarios.env("NEARSIDE_SOCKET_SCOPE", "host"))?.run()
}

fn behind_platforms() -> anyhow::Result<()> {
    tools::ensure(&[
        tools::IP,
        tools::BPFTOOL,
        tools::ETHTOOL,
        tools::NFT,
        tools::ETCD,
        tools::KUBE_APISERVER,
    ])?;
    for platform in ["YurtHub", "MetaServer"] {
        let mut scenarios = build::scenarios(&build::nearside_under_test()?)?;
        released::provide_to(scenarios.args(CORE).args(["--skip", ONLY_IN_THE_VM]))?;
        step(&format!("The core scenarios, behind a stand-in for {platform}"));
        as_root(scenarios.env("LAB_PLATFORM", platform))?.run()?;
    }
    Ok(())
}

pub fn selected(selection: &Selection) -> anyhow::Result<()> {
    match selection {
        Selection { platforms: true, .. } => behind_platforms(),
        Selection { reboot: true, .. } => reboot::run(),
        Selection { deploy: true, .. } => deploy::check(),
        Selection { kubelet: true, shell, .. } => shipped::under_a_kubelet(*shell),
        Selection { systemd: true, .. } => shipped::under_systemd(),
        Selection { installed: true, .. } => shipped::installed(),
        Selection { arm64: true, filters, kernel, .. } => on_arm64(filters, *kernel),
        _ => scenarios(selection),
    }
}

fn on_arm64(filters: &[String], kernel: Option<Kernel>) -> anyhow::Result<()> {
    let vm = Vm::prepare_for(Arch::Arm64, kernel)?;
    let mut scenarios = build::foreign_scenarios(Arch::Arm64)?;
    scenarios.args(filters).args(filters.is_empty().then_some(CORE).into_iter().flatten());
    // Two at once starve an agent that starts under load.
    scenarios.arg("--test-threads=1");
    let left_out =
        NOT_IN_THE_VM.into_iter().chain(NOT_ON_ARM64).chain(BOOTED_APART.map(|(name, _)| name));
    vm.run(scenarios.args(left_out.flat_map(|prefix| ["--skip", prefix])), false)
}

/// In the VM if a kernel is given, else in namespaces on this one.
fn scenarios(selection: &Selection) -> anyhow::Result<()> {
    let Selection { ref filters, core, kernel, hide_btf, cases, long, .. } = *selection;
    tools::ensure(&[tools::IP, tools::BPFTOOL, tools::NSENTER, tools::ETHTOOL, tools::SOCAT])?;
    let nearside = build::nearside_under_test()?;
    let mut scenarios = build::scenarios(&nearside)?;
    let is_selected = |name: &str| {
        !long && (filters.is_empty() || filters.iter().any(|filter| name.contains(filter)))
    };
    let left_out = BOOTED_APART
        .map(|(name, _)| name)
        .into_iter()
        .chain([reboot::SCENARIOS, shipped::SCENARIOS]);
    scenarios.args(left_out.flat_map(|name| ["--skip", name]));
    scenarios.args(long.then_some(["--ignored", "--nocapture"]).into_iter().flatten());
    scenarios.args(core.then_some(CORE).into_iter().flatten());
    scenarios.args(filters).envs(cases.map(|cases| ("LAB_CASES", cases.to_string())));
    scenarios.envs(hide_btf.then_some(("LAB_HIDE_BTF", "1")));
    if kernel.is_some() {
        scenarios.args(NOT_IN_THE_VM.iter().flat_map(|prefix| ["--skip", prefix]));
        tools::ensure(&[tools::WG, tools::NFT, tools::CNI_PLUGINS])?;
        released::provide_to(&mut scenarios)?;
        if build::selects(&scenarios, FIREWALLD)? {
            scenarios.env("LAB_FIREWALLD", tools::firewalld()?);
        }
        Vm::prepare(kernel)?.run(&scenarios, false)?;
        for (name, word) in BOOTED_APART.into_iter().filter(|(name, _)| is_selected(name)) {
            let vm = Vm::prepare(kernel)?.with_kernel_parameters(&[word]);
            vm.run(build::scenarios(&nearside)?.args([name, "--test-threads=1"]), false)?;
        }
        return Ok(());
    }
    tools::ensure(&[
        tools::DIG,
        tools::ETCD,
        tools::KUBE_APISERVER,
        tools::COREDNS,
        tools::KUBE_PROXY,
    ])?;
    tools::ensure(&[tools::NFT, tools::IPTABLES, tools::CNI_PLUGINS, tools::CURL, tools::HELM])?;
    tools::ensure_promtool()?;
    scenarios.args(["--skip", ONLY_IN_THE_VM]);
    released::provide_to(&mut scenarios)?;
    // They mostly wait.
    scenarios.arg(format!("--test-threads={}", 2 * thread::available_parallelism()?.get()));
    step("Scenarios, in namespaces on this kernel");
    as_root(&scenarios)?.run()
}
