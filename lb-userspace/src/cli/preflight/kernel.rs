//! Checks the kernel's features by trying each one, since a version number or a config file can
//! mislead.

use std::{path::Path, thread};

use aya::{
    Ebpf,
    maps::MapType,
    programs::ProgramType,
    sys::{BpfHelper, is_helper_supported, is_map_supported, is_program_supported},
};
use rustix::thread::UnshareFlags;

use super::check::{Check, Verdict, ok_if};
use crate::datapath::{
    self, CONNTRACK_OPTIONS, Conntrack, Element, Elements, NFTABLES_OPTIONS, Options,
    PASSING_OPTIONS, PacketPath, SocketScope, Table,
};

/// The options for a test load of the programs: every feature is on, and the maps are tiny.
const OPTIONS: Options = Options {
    max_frontends: 16,
    max_backends: 16,
    max_affinity: 16,
    max_flows: 16,
    socket_scope: SocketScope::All,
    packet_path: PacketPath::All,
    caches_flows: true,
    watches_backends: true,
};

const WITHOUT_PACKET_PATH: &str =
    "--packet-path off does not need this, but serves no outside client";

/// The JIT compiler for 32-bit ARM has neither calls between BPF functions nor atomic instructions.
/// The programs use both, so there they need the kernel's interpreter.
const NEEDS_INTERPRETER: bool = cfg!(target_arch = "arm");

/// Runs the kernel's checks, and skips each one that depends on a failed one. `cgroup` is `None` if
/// the node's cgroup cannot be used.
pub fn features(is_privileged: bool, cgroup: Option<&Path>) -> Vec<Check> {
    datapath::lift_memory_limit();
    let mut checks = Vec::new();
    let mut require = |name, can_try, probe: &mut dyn FnMut() -> Result<String, String>| {
        let outcome = match can_try {
            true => Check::new(name, Verdict::Fail, probe()),
            false => Check::skipped(name),
        };
        checks.push_mut(outcome).result == Verdict::Ok
    };
    let has_program = |kind| is_program_supported(kind).unwrap_or(false);
    let has_bpf = require("bpf", is_privileged, &mut || match is_map_supported(MapType::Hash) {
        Ok(true) => Ok("the system call works".into()),
        outcome => Err(format!(
            "the system call fails ({}); the kernel needs CONFIG_BPF_SYSCALL, and seccomp or a security module must allow it",
            outcome.map_or_else(|error| error.io_error.to_string(), |_| "no hash maps".into())
        )),
    });
    let has_hooks = require("cgroup-hooks", has_bpf, &mut || {
        let kinds = [ProgramType::CgroupSockAddr, ProgramType::CgroupSock, ProgramType::SockOps];
        ok_if(kinds.into_iter().all(has_program), "supported", "the kernel needs CONFIG_CGROUP_BPF")
    });
    let has_helpers = require("maps-and-helpers", has_bpf, &mut || {
        let maps = [MapType::LruHash, MapType::LpmTrie, MapType::SkStorage, MapType::RingBuf];
        // `bpf_redirect_neigh` was added in Linux 5.10, and is the newest feature that the programs
        // need.
        let redirect =
            is_helper_supported(ProgramType::SchedClassifier, BpfHelper::BPF_FUNC_redirect_neigh);
        let has_all = redirect.unwrap_or(false)
            && maps.into_iter().all(|map| is_map_supported(map).unwrap_or(false));
        ok_if(has_all, "supported", "nearside needs Linux 5.10 or later")
    });
    let mut loaded = None;
    let has_programs = require("programs", has_hooks && has_helpers, &mut || {
        let hint = match NEEDS_INTERPRETER {
            true => ". A 32-bit ARM kernel must be built without CONFIG_BPF_JIT_ALWAYS_ON",
            false => "",
        };
        let failure = |error: anyhow::Error| {
            format!("{error}; `nearside run` prints the kernel's reason{hint}")
        };
        loaded = Some(datapath::load(OPTIONS, None).map_err(failure)?.ebpf);
        Ok("the kernel accepts them".into())
    });
    require("traffic-control", has_programs, &mut || {
        let way = loaded.as_mut().map(|ebpf| in_a_new_namespace(|| datapath::probe_tc_attach(ebpf))).transpose().map_err(|error| {
            format!("{error:#}; the kernel needs CONFIG_NET_XGRESS, or CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF. {WITHOUT_PACKET_PATH}")
        })?;
        Ok(format!("attaches through {}", way.unwrap_or_default()))
    });
    require("conntrack", is_privileged, &mut || {
        in_a_new_namespace(|| Ok(Conntrack::open()?.counters()?)).map_err(|error| {
            format!("{error:#}; the kernel needs {CONNTRACK_OPTIONS}. {WITHOUT_PACKET_PATH}")
        })?;
        Ok("answers over netlink".into())
    });
    let has_nftables = require("nftables", is_privileged, &mut || {
        let write = || Ok(Table::open()?.rewrite(&mut [Element::Uplink(1)].into_iter())?);
        in_a_new_namespace(write).map_err(|error| {
            format!("{error:#}; the kernel needs {NFTABLES_OPTIONS}. {WITHOUT_PACKET_PATH}")
        })?;
        Ok("the kernel accepts the table".into())
    });
    if has_nftables {
        let probe = || Ok(Table::open()?.can_pass_on());
        let fix = format!(
            "connections to a pool's address break when its nodes change; the kernel needs {PASSING_OPTIONS}"
        );
        let outcome = ok_if(in_a_new_namespace(probe).unwrap_or(false), "supported", &fix);
        checks.push(Check::new("passing-on", Verdict::Warn, outcome));
    }
    // The hooks do not depend on the packet path, so they are tried even if it has failed.
    checks.push(match loaded.as_mut().zip(cgroup) {
        Some((ebpf, cgroup)) => {
            let outcome = datapath::probe_hooks(ebpf, cgroup, OPTIONS);
            let outcome = outcome.map(|()| "attach through links".into());
            Check::new("socket-hooks", Verdict::Fail, outcome.map_err(|e| format!("{e:#}")))
        }
        None => Check::skipped("socket-hooks"),
    });
    checks.push(loaded.as_ref().map_or(Check::skipped("jit"), jit));
    checks
}

/// Looks at the loaded programs, because a JIT compiler that is on still leaves to the interpreter
/// any program that it cannot compile.
fn jit(ebpf: &Ebpf) -> Check {
    let mut programs = ebpf.programs().filter_map(|(_, program)| program.info().ok());
    let fix = match NEEDS_INTERPRETER {
        true => "a 32-bit ARM kernel cannot compile them, and a 64-bit one can",
        false => "the kernel needs CONFIG_BPF_JIT, and the sysctl net.core.bpf_jit_enable=1",
    };
    let fix = format!("programs are interpreted, which is slow; {fix}");
    let are_compiled = programs.all(|program| program.size_jitted() > 0);
    Check::new("jit", Verdict::Warn, ok_if(are_compiled, "on", &fix))
}

/// Runs `work` on a thread in a new, empty network namespace, where it cannot affect the node's
/// traffic.
#[expect(unsafe_code, reason = "unsharing descriptors would be unsafe")]
fn in_a_new_namespace<T: Send>(
    work: impl FnOnce() -> anyhow::Result<T> + Send,
) -> anyhow::Result<T> {
    let trial = || {
        // SAFETY: Only this thread's network namespace is unshared, and not its file descriptors.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?;
        work()
    };
    thread::scope(|scope| scope.spawn(trial).join())
        .unwrap_or_else(|_| anyhow::bail!("the test in a new network namespace panicked"))
}
