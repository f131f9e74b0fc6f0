//! Checks the process's privileges, and the node's mounts, container runtime and network settings.

use std::path::{Path, PathBuf};

use rustix::{
    fs::{Access, access},
    io::Errno,
    process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open},
    thread::{CapabilitySet, capabilities},
};

use super::check::{Check, Verdict, ok_if};
use crate::{
    cli::flags::Folders,
    datapath::{Inspector, Pins, cgroup_root, is_in_the_machines_pid_namespace, open_cgroup},
    network::{Network, forward_policy_warning, forwarding_warning, sysctl},
    source::cri::Runtime,
    util::disk::disable_file,
};

pub fn privileges() -> Check {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let needed = CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_BROADCAST
        | CapabilitySet::NET_RAW;
    let missing = needed - held;
    let missing: Vec<_> = missing.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let fix = format!("lacks {}; run as root, or in a privileged container", missing.join(", "));
    Check::new("privileges", Verdict::Fail, ok_if(missing.is_empty(), "sufficient", &fix))
}

/// Also returns the cgroup that `run` would use, if it can be opened.
pub fn cgroup(given: Option<PathBuf>) -> (Check, Option<PathBuf>) {
    let path = given.map_or_else(cgroup_root, Ok).and_then(|path| open_cgroup(&path).map(|_| path));
    let found = path.as_ref().map(|path| path.display().to_string());
    (Check::new("cgroup", Verdict::Fail, found.map_err(|error| format!("{error:#}"))), path.ok())
}

pub async fn setup(
    runtime_socket: Option<PathBuf>,
    Folders { pin_dir, state_dir }: Folders,
) -> Vec<Check> {
    let pins = Pins::check_mount(&pin_dir).map(|()| pin_dir.display().to_string());
    let runtime = ok_if(
        Runtime::is_reachable(runtime_socket).await,
        "answers",
        "no container runtime answers, so this node's pods are unused after an offline reboot; give --runtime-socket",
    );
    let mut serves_ipv6 = false;
    // Only the pinned maps show whether IPv6 is served, so IPv4 alone is assumed until an agent has
    // run.
    if let Ok(kernel) = Inspector::of_pins(&pin_dir) {
        let _ = kernel.each_frontend(|frontend, _| serves_ipv6 |= !frontend.is_ipv4());
    }
    let forwarding = forwarding_warning(serves_ipv6).map_or(Ok("on".into()), Err);
    let policy = forward_policy_warning().map_or(Ok("does not drop Services' packets".into()), Err);
    vec![
        Check::new("pin-dir", Verdict::Fail, pins.map_err(|error| format!("{error:#}"))),
        Check::new("state-dir", Verdict::Warn, state_folder(&state_dir)),
        Check::new("udp-sockets", Verdict::Warn, udp_reconnect()),
        Check::new("runtime", Verdict::Warn, runtime),
        Check::new("forwarding", Verdict::Warn, forwarding),
        Check::new("forward-policy", Verdict::Warn, policy),
        Check::new("bridge", Verdict::Warn, bridge_netfilter()),
    ]
}

fn state_folder(folder: &Path) -> Result<String, String> {
    let (shown, disabled) = (folder.display(), disable_file(folder));
    if disabled.exists() {
        return Err(format!("nearside is disabled until {} is removed", disabled.display()));
    }
    let existing = folder.ancestors().find(|folder| folder.exists()).unwrap_or(".".as_ref());
    match access(existing, Access::WRITE_OK) {
        Ok(()) => Ok(shown.to_string()),
        Err(error) => {
            Err(format!("{shown}: {error}; without it there is no snapshot and no control socket"))
        }
    }
}

/// Checks what the agent needs to reconnect other processes' UDP sockets: `pidfd_getfd` and the
/// host's PID namespace.
fn udp_reconnect() -> Result<String, String> {
    let borrow = |own| pidfd_getfd(own, 2, PidfdGetfdFlags::empty());
    if let Err(error @ (Errno::NOSYS | Errno::PERM)) =
        pidfd_open(getpid(), PidfdFlags::empty()).and_then(borrow)
    {
        return Err(format!(
            "connected UDP sockets cannot be moved to a new backend; allow pidfd_getfd: {error}"
        ));
    }
    // If the node is itself a container, its PID namespace is not the machine's. Its process 1 can
    // then be recognised by being in another cgroup than the agent's pod.
    let [init, own] = ["1", "self"].map(|pid| std::fs::read(format!("/proc/{pid}/cgroup")).ok());
    ok_if(
        is_in_the_machines_pid_namespace() || init != own,
        "connected UDP sockets can be moved to a new backend",
        "connected UDP sockets outside this PID namespace cannot be moved to a new backend; set hostPID",
    )
}

fn bridge_netfilter() -> Result<String, String> {
    let network = Network::read().map_err(|error| format!("cannot list the devices: {error}"))?;
    let is_pod = |device| network.is_bridge_port(device) && network.faces_pods(device);
    if !network.devices.iter().any(is_pod) {
        return Ok("no pod is on a bridge".into());
    }
    ok_if(
        sysctl("bridge/bridge-nf-call-iptables").is_some_and(|value| value != "0"),
        "netfilter sees its packets",
        "between its pods, the packet path must hide the client's address; load br_netfilter (CONFIG_BRIDGE_NETFILTER) and set the sysctl net.bridge.bridge-nf-call-iptables=1",
    )
}
