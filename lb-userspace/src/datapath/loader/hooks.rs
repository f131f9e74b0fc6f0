//! Attaches the socket hooks, or replaces the programs behind the links that a previous agent has
//! pinned. It attaches and pins them again if something undoes that.

use std::{
    fs::{self, File},
    os::{fd::AsFd, unix::fs::MetadataExt},
    path::Path,
};

use anyhow::Context;
use aya::Ebpf;

use super::{
    cgroup,
    exclusive::{self, Holder},
    pins::{Pin, Pins, detach, device_of_link},
    programs::{SocketHook, load_program, socket_hooks},
};
use crate::{
    datapath::{
        options::Options,
        sys::{Link, LinkInfo},
    },
    util::disk,
};

/// An attached socket hook. Its link stays open, so that traffic is served even if its pin is
/// deleted.
pub struct Hook {
    hook: SocketHook,
    link: Link,
    attached_as: LinkInfo,
    pin: Pin,
}

pub fn attach_all(
    ebpf: &mut Ebpf,
    pins: &Pins,
    cgroup: &File,
    options: Options,
) -> anyhow::Result<Vec<Hook>> {
    exclusive::remove_leftovers(cgroup)?;
    let hooks = socket_hooks(options).map(|hook| {
        Hook::attach(ebpf, hook, &pins.link(hook.name), cgroup)
            .with_context(|| format!("cannot attach {}", hook.name))
    });
    let hooks = hooks.collect::<anyhow::Result<_>>()?;
    // Links that this agent does not use are detached. A later release's programs, for example,
    // would otherwise keep running on maps that nobody updates.
    let is_wanted = |pin: &Path| {
        device_of_link(pin).is_some() || socket_hooks(options).any(|hook| pin.ends_with(hook.name))
    };
    for pin in pins.links().filter(|pin| !is_wanted(pin)) {
        detach(&pin)?;
        disk::remove(&pin)?;
    }
    Ok(hooks)
}

impl Hook {
    fn attach(
        ebpf: &mut Ebpf,
        hook: SocketHook,
        pin: &Path,
        cgroup: &File,
    ) -> anyhow::Result<Self> {
        // On a 32-bit kernel, a cgroup's inode number is only the lower half of its id. That half
        // is unique among the cgroups that exist.
        let link = match pin.exists().then(|| Link::open(pin)).transpose()? {
            Some(link) if link.info()?.cgroup_id as u32 == cgroup.metadata()?.ino() as u32 => {
                // The new program goes live here atomically, so there is no moment at which neither
                // or both programs run.
                link.update(load_program(ebpf, hook.name)?.fd()?.as_fd())?;
                link
            }
            elsewhere => {
                elsewhere.iter().try_for_each(Link::detach)?;
                let link = create_link(ebpf, hook, cgroup)?;
                Pins::replace(pin, |draft| Ok(link.pin(draft)?))?;
                link
            }
        };
        Ok(Self { hook, attached_as: link.info()?, link, pin: Pin::found_at(pin.into()) })
    }

    pub fn name(&self) -> &'static str {
        self.hook.name
    }

    /// Whether the link still runs this agent's program on the cgroup.
    pub fn is_attached(&self) -> bool {
        self.link.info().is_ok_and(|info| info == self.attached_as)
    }

    /// Replaces the link, which then needs [`Self::pin_again`]. The cgroup is opened anew, because
    /// removing it and making another of its name detaches the hooks too.
    pub fn attach_again(&mut self, ebpf: &mut Ebpf, cgroup: &Path) -> anyhow::Result<()> {
        self.link.detach()?;
        self.link = create_link(ebpf, self.hook, &cgroup::open(cgroup)?)?;
        self.pin.disown();
        self.attached_as = self.link.info()?;
        Ok(())
    }

    pub fn is_pinned(&self) -> bool {
        self.pin.is_intact()
    }

    pub fn pin_again(&mut self) -> anyhow::Result<()> {
        self.pin.restore(|draft| Ok(self.link.pin(draft)?))
    }
}

fn create_link(ebpf: &mut Ebpf, hook: SocketHook, cgroup: &File) -> anyhow::Result<Link> {
    Link::create(load_program(ebpf, hook.name)?.fd()?.as_fd(), hook.on(cgroup)).or_else(|error| {
        exclusive::holder(hook, cgroup)?.iter().try_for_each(Holder::ensure_is_leftover)?;
        Err(error.into())
    })
}

/// Tests that [`attach_all`] would work on the cgroup at `path`, with programs whose maps are
/// empty.
///
/// They are attached to an empty cgroup that is made for the purpose. Where none can be made, as
/// on a read-only mount, they are attached to the cgroup itself, and pass every call unchanged for
/// the moment until they are detached.
pub fn probe_hooks(ebpf: &mut Ebpf, path: &Path, options: Options) -> anyhow::Result<()> {
    let (cgroup, trial) = (cgroup::open(path)?, format!("nearside-check-{}", fastrand::u32(..)));
    let trial = Some(path.join(trial)).filter(|trial| fs::create_dir(trial).is_ok());
    let mut try_hook = |hook| match exclusive::holder(hook, &cgroup)? {
        // A program left by release 0.1.0 also blocks links on the cgroups below, so this hook
        // cannot be tested. `nearside run` removes that program.
        Some(holder) => holder.ensure_is_leftover(),
        None => {
            let target = cgroup::open(trial.as_deref().unwrap_or(path))?;
            Ok(create_link(ebpf, hook, &target)?.detach()?)
        }
    };
    let outcome = socket_hooks(options).try_for_each(|hook| {
        try_hook(hook).with_context(|| format!("cannot attach {}", hook.name))
    });
    outcome.and(trial.iter().try_for_each(fs::remove_dir).context("cannot remove the test cgroup"))
}
