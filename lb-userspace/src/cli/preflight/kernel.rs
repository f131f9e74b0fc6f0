//! Checks the kernel's features by trying each one, since a version number or a config file can
//! mislead.

use std::{fs, path::Path, thread};

use aya::{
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

/// Runs the kernel's checks in order. Each depends on those before it, so the checks after a
/// failure are skipped. `cgroup` is `None` if the node's cgroup cannot be used.
pub fn features(is_privileged: bool, cgroup: Option<&Path>) -> Vec<Check> {
    datapath::lift_memory_limit();
    let (mut checks, mut can_continue) = (Vec::new(), is_privileged);
    let mut require = |name, probe: &mut dyn FnMut() -> Result<String, String>| {
        let outcome = match can_continue {
            true => Check::new(name, Verdict::Fail, probe()),
            false => Check::skipped(name),
        };
        can_continue = outcome.result == Verdict::Ok;
        checks.push(outcome);
    };
    let has_program = |kind| is_program_supported(kind).unwrap_or(false);
    require("bpf", &mut || match is_map_supported(MapType::Hash) {
        Ok(true) => Ok("the system call works".into()),
        outcome => Err(format!(
            "the system call fails ({}); the kernel needs CONFIG_BPF_SYSCALL, and seccomp or a security module must allow it",
            outcome.map_or_else(|error| error.io_error.to_string(), |_| "no hash maps".into())
        )),
    });
    require("cgroup-hooks", &mut || {
        let kinds = [ProgramType::CgroupSockAddr, ProgramType::CgroupSock, ProgramType::SockOps];
        ok_if(kinds.into_iter().all(has_program), "supported", "the kernel needs CONFIG_CGROUP_BPF")
    });
    require("maps-and-helpers", &mut || {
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
    require("programs", &mut || {
        let failure =
            |error: anyhow::Error| format!("{error}; `nearside run` prints the kernel's reason");
        loaded = Some(datapath::load(OPTIONS, None).map_err(failure)?.ebpf);
        Ok("the kernel accepts them".into())
    });
    require("traffic-control", &mut || {
        let way = loaded.as_mut().map(|ebpf| in_a_new_namespace(|| datapath::probe_tc_attach(ebpf))).transpose().map_err(|error| {
            format!("{error:#}; the kernel needs CONFIG_NET_XGRESS, or CONFIG_NET_SCH_INGRESS and CONFIG_NET_CLS_BPF. {WITHOUT_PACKET_PATH}")
        })?;
        Ok(format!("attaches through {}", way.unwrap_or_default()))
    });
    require("conntrack", &mut || {
        in_a_new_namespace(|| Ok(Conntrack::open()?.counters()?)).map_err(|error| {
            format!("{error:#}; the kernel needs {CONNTRACK_OPTIONS}. {WITHOUT_PACKET_PATH}")
        })?;
        Ok("answers over netlink".into())
    });
    require("nftables", &mut || {
        let write = || Ok(Table::open()?.rewrite(&mut [Element::Uplink(1)].into_iter())?);
        in_a_new_namespace(write).map_err(|error| {
            format!("{error:#}; the kernel needs {NFTABLES_OPTIONS}. {WITHOUT_PACKET_PATH}")
        })?;
        Ok("the kernel accepts the table".into())
    });
    if can_continue {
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
    // This sysctl exists only in the host's network namespace, so the check is left out elsewhere.
    if let Ok(setting) = fs::read_to_string("/proc/sys/net/core/bpf_jit_enable") {
        let fix =
            "programs are interpreted, which is slow; set the sysctl net.core.bpf_jit_enable=1";
        checks.push(Check::new("jit", Verdict::Warn, ok_if(setting.trim() != "0", "on", fix)));
    }
    checks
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
