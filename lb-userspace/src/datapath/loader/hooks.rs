//! Attaches the socket hooks, or replaces the programs behind the links that a previous agent has
//! pinned.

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

use super::{
    pins::{Pins, detach, device_of_link},
    programs::{load_program, socket_hooks},
};
use crate::{
    datapath::{options::Options, sys::Link},
    util::disk,
};

pub fn attach_all(
    ebpf: &mut Ebpf,
    pins: &Pins,
    cgroup: &File,
    options: Options,
) -> anyhow::Result<()> {
    for hook in socket_hooks(options) {
        let program = load_program(ebpf, hook)?;
        attach(program, &pins.link(hook), cgroup)
            .with_context(|| format!("cannot attach {hook}"))?;
    }
    // Links that this agent does not use are detached. A later release's programs, for example,
    // would otherwise keep running on maps that nobody updates.
    let is_wanted = |pin: &Path| {
        device_of_link(pin).is_some() || socket_hooks(options).any(|hook| pin.ends_with(hook))
    };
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
            // The new program goes live here atomically, so there is no moment at which neither or
            // both programs run.
            return Ok(link.update(program.fd()?.as_fd())?);
        }
        link.detach()?;
    }
    // A link always shares the hook with other tools' programs, whichever attach mode is given.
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
