//! Lists the kernel programs by name, and loads each one into the kernel when it is first needed.

use std::{fs::File, os::fd::AsFd};

use anyhow::Context;
use aya::{
    Ebpf,
    programs::{CgroupSockAddr, Program, TcAttachType},
};
use aya_obj::generated::bpf_attach_type::{self, *};

use crate::datapath::{
    options::{Options, PacketPath},
    sys::Target,
};

#[derive(Clone, Copy)]
pub struct SocketHook {
    /// The name of the program, and of its link's pin.
    pub name: &'static str,
    attach_type: bpf_attach_type,
}

impl SocketHook {
    const fn new(name: &'static str, attach_type: bpf_attach_type) -> Self {
        Self { name, attach_type }
    }

    pub fn on(self, cgroup: &File) -> Target<'_> {
        Target::Cgroup(cgroup.as_fd(), self.attach_type)
    }
}

/// The socket hooks, in the order in which they are attached. The hooks that do reverse NAT come
/// first, so that no translation is ever made without them.
pub const SOCKET_HOOKS: [SocketHook; 9] = [
    SocketHook::new("sock_release", BPF_CGROUP_INET_SOCK_RELEASE),
    SocketHook::new("getpeername4", BPF_CGROUP_INET4_GETPEERNAME),
    SocketHook::new("getpeername6", BPF_CGROUP_INET6_GETPEERNAME),
    SocketHook::new("recvmsg4", BPF_CGROUP_UDP4_RECVMSG),
    SocketHook::new("recvmsg6", BPF_CGROUP_UDP6_RECVMSG),
    SocketHook::new("sendmsg4", BPF_CGROUP_UDP4_SENDMSG),
    SocketHook::new("sendmsg6", BPF_CGROUP_UDP6_SENDMSG),
    SocketHook::new("connect4", BPF_CGROUP_INET4_CONNECT),
    SocketHook::new("connect6", BPF_CGROUP_INET6_CONNECT),
];

/// The `sock_ops` program, which watches TCP handshakes for passive health where the packet path
/// cannot.
const CONNECTS: SocketHook = SocketHook::new("connects", BPF_CGROUP_SOCK_OPS);

pub fn socket_hooks(options: Options) -> impl Iterator<Item = SocketHook> {
    let needs_connects = options.watches_backends && options.packet_path != PacketPath::All;
    SOCKET_HOOKS.into_iter().chain(needs_connects.then_some(CONNECTS))
}

/// Each TC hook with its two programs, for devices with and without an Ethernet header. Egress is
/// attached first, because it clears the tags and markers that ingress puts on packets.
pub const TC_HOOKS: [(TcAttachType, [&str; 2]); 2] = [
    (TcAttachType::Egress, ["nearside_out", "nearside_out_ip"]),
    (TcAttachType::Ingress, ["nearside_in", "nearside_in_ip"]),
];
/// Returns the TC programs to load at the start. The variants for devices without an Ethernet
/// header are the same code, and are loaded only when such a device appears.
pub fn tc_programs(path: PacketPath) -> impl Iterator<Item = &'static str> {
    TC_HOOKS.into_iter().map(|(_, names)| names[0]).filter(move |_| path != PacketPath::Off)
}

/// Loads a program unless it is loaded already.
pub fn load_program<'a>(ebpf: &'a mut Ebpf, name: &str) -> anyhow::Result<&'a mut Program> {
    let program = ebpf.program_mut(name).with_context(|| format!("no program {name}"))?;
    if program.fd().is_err() {
        match &mut *program {
            Program::CgroupSock(program) => program.load(),
            Program::SockOps(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            other => <&mut CgroupSockAddr>::try_from(other)?.load(),
        }
        .with_context(|| format!("the kernel rejects the program {name}"))?;
        let verified = program.info().ok().and_then(|info| info.verified_instruction_count());
        tracing::debug!(verified, "loaded {name}");
    }
    Ok(program)
}
