//! Privileges, mounts and settings.

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use rustix::{
    fs::{Access, access},
    io::Errno,
    process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open},
    thread::{CapabilitySet, capabilities},
};

use super::{Grade, Outcome, Places, either};
use crate::{
    datapath::{Inspector, Pins, cgroup_root, open_cgroup},
    network::{Network, forward_policy_warning, forwarding_warning, sysctl},
    source::cri::Runtime,
    util::disk::disable_file,
};

/// The kernel gives its first PID namespace this number.
const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;

pub fn privileges() -> Outcome {
    let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
    let needed = CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_PTRACE
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_BROADCAST
        | CapabilitySet::NET_RAW;
    let lacking = needed - held;
    let lacking: Vec<_> = lacking.iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    let fix = format!("lacks {}; run as root, or in a privileged container", lacking.join(", "));
    Outcome::new("privileges", Grade::Fail, either(lacking.is_empty(), "sufficient", &fix))
}

pub async fn setup(Places { cgroup, runtime_socket, pin_dir, state_dir }: Places) -> Vec<Outcome> {
    let shown = |path: &Path| path.display().to_string();
    let cgroup = cgroup
        .map_or_else(cgroup_root, Ok)
        .and_then(|path| open_cgroup(&path).map(|_| shown(&path)));
    let pins = Pins::check_mount(&pin_dir).map(|()| shown(&pin_dir));
    let runtime = either(
        Runtime::is_there(runtime_socket).await,
        "answers",
        "none answers, so this node's pods are unused after an offline reboot; give --runtime-socket",
    );
    let mut serves_ipv6 = false;
    // Before the first agent has run, there is nothing to go by.
    if let Ok(kernel) = Inspector::of_pins(&pin_dir) {
        let _ = kernel.each_frontend(|frontend, _| serves_ipv6 |= !frontend.is_ipv4());
    }
    let forwarding = forwarding_warning(serves_ipv6).map_or(Ok("on".into()), Err);
    let policy = forward_policy_warning().map_or(Ok("does not drop Services' packets".into()), Err);
    vec![
        Outcome::new("cgroup", Grade::Fail, cgroup.map_err(|error| format!("{error:#}"))),
        Outcome::new("pin-dir", Grade::Fail, pins.map_err(|error| format!("{error:#}"))),
        Outcome::new("state-dir", Grade::Warn, state_folder(&state_dir)),
        Outcome::new("udp-sockets", Grade::Warn, socket_borrowing()),
        Outcome::new("runtime", Grade::Warn, runtime),
        Outcome::new("forwarding", Grade::Warn, forwarding),
        Outcome::new("forward-policy", Grade::Warn, policy),
        Outcome::new("bridge", Grade::Warn, bridge_netfilter()),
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

fn socket_borrowing() -> Result<String, String> {
    let borrow = |own| pidfd_getfd(own, 2, PidfdGetfdFlags::empty());
    if let Err(error @ (Errno::NOSYS | Errno::PERM)) =
        pidfd_open(getpid(), PidfdFlags::empty()).and_then(borrow)
    {
        return Err(format!(
            "connected ones cannot follow their Service; allow pidfd_getfd: {error}"
        ));
    }
    let namespace = fs::metadata("/proc/self/ns/pid").map_or(HOST_PID_NAMESPACE, |link| link.ino());
    either(
        namespace == HOST_PID_NAMESPACE,
        "connected ones follow their Service",
        "connected ones outside this PID namespace cannot follow their Service; set hostPID",
    )
}

fn bridge_netfilter() -> Result<String, String> {
    let network = Network::read().map_err(|error| format!("cannot list the devices: {error}"))?;
    let is_pod = |device| network.is_bridge_port(device) && network.faces_pods(device);
    if !network.devices.iter().any(is_pod) {
        return Ok("no pod is on one".into());
    }
    either(
        sysctl("bridge/bridge-nf-call-iptables").is_some_and(|value| value != "0"),
        "netfilter sees its packets",
        "between its pods, the packet path must hide the client's address; load br_netfilter (CONFIG_BRIDGE_NETFILTER) and set the sysctl net.bridge.bridge-nf-call-iptables=1",
    )
}
