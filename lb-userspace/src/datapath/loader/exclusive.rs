//! Finds a program that has one of a cgroup's hooks to itself, which keeps every link off that
//! hook.
//!
//! Release 0.1.0 leaves such a program behind where it misreads the kernel's version, as on
//! Raspberry Pi OS. It attaches its first hook without a link, and then exits.

use std::{
    fs::File,
    io::ErrorKind,
    os::fd::{AsFd, OwnedFd},
};

use anyhow::{Context, ensure};
use aya::programs::{ProgramInfo, loaded_programs};

use super::programs::{SOCKET_HOOKS, SocketHook};
use crate::datapath::sys;

/// Names that are in the BTF of every program of release 0.1.0. Nothing else identifies such a
/// program: another tool could use the same program name, the maps have no names where that release
/// misread the kernel's version, and the pins may be gone.
const NAMES_IN_BTF: [&str; 2] = ["datagram_spill", "HOOKS_HOST_ONLY"];

pub struct Holder {
    program: OwnedFd,
    info: ProgramInfo,
}

pub fn holder(hook: SocketHook, cgroup: &File) -> anyhow::Result<Option<Holder>> {
    let attached = match hook.on(cgroup).query() {
        // A kernel that lacks the hook has nothing on it, and `cleanup` must work there too.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            return Ok(None);
        }
        outcome => outcome?,
    };
    let Some(&id) = attached.program_ids.first().filter(|_| attached.is_exclusive) else {
        return Ok(None);
    };
    let program = sys::open_program(id)?;
    let info = loaded_programs().flatten().find(|info| info.id() == id);
    Ok(Some(Holder { program, info: info.context("cannot read a program on the cgroup")? }))
}

impl Holder {
    fn is_leftover(&self) -> anyhow::Result<bool> {
        let btf = self.info.btf_id().map(sys::read_btf).transpose()?.unwrap_or_default();
        let has = |name: &str| btf.split(|&byte| byte == 0).any(|text| text == name.as_bytes());
        Ok(NAMES_IN_BTF.into_iter().all(has))
    }

    pub fn ensure_is_leftover(&self) -> anyhow::Result<()> {
        ensure!(
            self.is_leftover()?,
            "another tool's program {:?} (id {}) has this hook of the cgroup to itself; that tool \
             must attach it with a link or with BPF_F_ALLOW_MULTI",
            String::from_utf8_lossy(self.info.name()),
            self.info.id()
        );
        Ok(())
    }
}

/// Detaches what release 0.1.0 has attached without a link. Other tools' programs stay.
pub fn remove_leftovers(cgroup: &File) -> anyhow::Result<()> {
    let remove = |hook: SocketHook| {
        if let Some(holder) = holder(hook, cgroup)?
            && holder.is_leftover()?
        {
            hook.on(cgroup).detach(holder.program.as_fd())?;
            tracing::info!("removed the program {} that release 0.1.0 left attached", hook.name);
        }
        anyhow::Ok(())
    };
    SOCKET_HOOKS.into_iter().try_for_each(remove).context("cannot clear the cgroup's hooks")
}
