//! Attaches the socket hooks, or swaps the programs behind the links of an earlier agent.

use std::{
    fs::File,
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use anyhow::Context;
use aya::{
    Ebpf,
    programs::{CgroupAttachMode, CgroupSockAddr, Program, links::FdLink},
};

use super::{Options, PacketPath, Pins, load_program, sys::Link, tc};
use crate::util::disk;

/// The hooks that undo a translation come first, so that none is ever made without them.
const HOOKS: [&str; 9] = [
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

/// Watches handshakes where the packet path cannot.
const CONNECTS: &str = "connects";

pub fn hooks(options: Options) -> impl Iterator<Item = &'static str> {
    let needs_connects = options.watches_backends && options.packet_path != PacketPath::All;
    HOOKS.into_iter().chain(needs_connects.then_some(CONNECTS))
}

pub fn attach_all(
    ebpf: &mut Ebpf,
    pins: &Pins,
    cgroup: &File,
    options: Options,
) -> anyhow::Result<()> {
    for hook in hooks(options) {
        let program = load_program(ebpf, hook)?;
        attach(program, &pins.link(hook), cgroup)
            .with_context(|| format!("cannot attach {hook}"))?;
    }
    // Such as those of a later release, which would go on with maps that nobody fills.
    let is_wanted = |pin: &Path| tc::is_pin(pin) || hooks(options).any(|hook| pin.ends_with(hook));
    for pin in pins.links().filter(|pin| !is_wanted(pin)) {
        detach(&pin)?;
        disk::remove(&pin)?;
    }
    Ok(())
}

fn attach(program: &mut Program, pin: &Path, cgroup: &File) -> anyhow::Result<()> {
    if pin.exists() {
        let link = Link::open(pin)?;
        if link.cgroup_id()? == cgroup.metadata()?.ino() {
            // The new program goes live here, with no moment at which neither or both run.
            return Ok(link.update(program.fd()?.as_fd())?);
        }
        link.detach()?;
    }
    // Links always share the hook with other tools' programs, whatever the mode says.
    let link: FdLink = match program {
        Program::CgroupSock(program) => {
            let id = program.attach(cgroup, CgroupAttachMode::Single)?;
            program.take_link(id)?.try_into()?
        }
        Program::SockOps(program) => {
            let id = program.attach(cgroup, CgroupAttachMode::Single)?;
            program.take_link(id)?.try_into()?
        }
        other => {
            let program: &mut CgroupSockAddr = other.try_into()?;
            let id = program.attach(cgroup, CgroupAttachMode::Single)?;
            program.take_link(id)?.try_into()?
        }
    };
    Pins::replace(pin, |draft| Ok(link.pin(draft).map(drop)?))
}

/// Unpinning alone would detach it too, but only some time later.
pub fn detach(pin: &Path) -> anyhow::Result<()> {
    let detached = Link::open(pin).and_then(|link| link.detach());
    detached.with_context(|| format!("cannot detach {}", pin.display()))
}
