//! Lists the kernel programs by name, and loads each one into the kernel when it is first needed.

use anyhow::Context;
use aya::{
    Ebpf,
    programs::{CgroupSockAddr, Program, TcAttachType},
};

use crate::datapath::options::{Options, PacketPath};

/// The socket hooks, in the order in which they are attached. The hooks that do reverse NAT come
/// first, so that no translation is ever made without them.
const SOCKET_HOOKS: [&str; 9] = [
    "sock_release",
    "getpeername4",
    "getpeername6",
    "recvmsg4",
    "recvmsg6",
    "sendmsg4",
    "sendmsg6",
    "connect4",
    "connect6",
];

/// The `sock_ops` program, which watches TCP handshakes for passive health where the packet path
/// cannot.
const CONNECTS: &str = "connects";

pub fn socket_hooks(options: Options) -> impl Iterator<Item = &'static str> {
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
