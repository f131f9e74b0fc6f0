//! Attaches the TC programs to one device, through TCX (Linux 6.6 and later) or else a `clsact`
//! qdisc.

use std::{collections::BTreeSet, io, os::fd::AsFd};

use aya::{
    Ebpf,
    programs::{
        LinkOrder, ProgramError, ProgramInfo, SchedClassifier, TcAttachType,
        links::FdLink,
        tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcError, TcHandle},
    },
};

use crate::{
    datapath::{
        loader::{
            pins::{self, Pins, device_of_link},
            programs::{TC_HOOKS, load_program},
        },
        sys::Link,
    },
    network::{Device, has_qdisc, ingress_filters},
    util::disk,
};

/// The filter takes one of the first priorities, because another tool's filter can end the chain.
/// nearside's filter never ends it for packets that are not a Service's.
const PRIORITIES: std::ops::RangeInclusive<u16> = 1..=8;
const HANDLE: TcHandle = TcHandle::new(0, 0x6e73);

#[derive(Clone, Copy, PartialEq)]
pub enum Attachment {
    Done,
    /// Attaching would need a `clsact` qdisc, which the caller has not allowed yet.
    Deferred,
}

pub fn attach(
    ebpf: &mut Ebpf,
    pins: &Pins,
    device: &Device,
    may_add_qdisc: bool,
) -> anyhow::Result<Attachment> {
    for (hook, names) in TC_HOOKS {
        let program = load_program(ebpf, names[usize::from(!device.is_ethernet)])?;
        let program: &mut SchedClassifier = program.try_into()?;
        let pin = pins.device_link(names[0], device.index);
        // A previous agent's link is reused if possible. The update fails if the link's device has
        // gone, even when a new device has the same index.
        if Link::open(&pin)
            .is_ok_and(|link| program.fd().is_ok_and(|fd| link.update(fd.as_fd()).is_ok()))
        {
            continue;
        }
        match program.attach_with_options(
            &device.name,
            hook,
            TcAttachOptions::TcxOrder(LinkOrder::first()),
        ) {
            Ok(id) => {
                let link = FdLink::try_from(program.take_link(id)?)?;
                Pins::replace(&pin, |draft| Ok(link.pin(draft).map(drop)?))?;
            }
            // `EINVAL` means that the kernel does not have TCX.
            Err(ProgramError::SyscallError(error))
                if error.io_error.raw_os_error() == Some(libc::EINVAL) =>
            {
                if !may_add_qdisc && !has_qdisc(device.index, "clsact")? {
                    return Ok(Attachment::Deferred);
                }
                // The older `ingress` qdisc keeps `clsact` off the device, and would run an egress
                // filter on incoming packets. So such a device gets only the ingress program.
                if hook == TcAttachType::Ingress || !has_qdisc(device.index, "ingress")? {
                    attach_filter(program, &device.name, hook)?;
                }
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(Attachment::Done)
}

/// Whether another tool has an ingress filter on the device, such as the one with which the CNI
/// `bandwidth` plugin limits what a pod sends.
pub fn has_other_ingress_filters(device: &Device) -> io::Result<bool> {
    // The query fails on a kernel without TCX, which then has no TCX programs either.
    let programs = SchedClassifier::query_tcx(&device.name, TcAttachType::Ingress);
    let is_ours =
        |program: &ProgramInfo| TC_HOOKS[1].1.iter().any(|name| name.as_bytes() == program.name());
    Ok(programs.is_ok_and(|(_, programs)| !programs.iter().all(is_ours))
        || ingress_filters(device.index)?.into_iter().any(|handle| handle != u32::from(HANDLE)))
}

/// Tests attaching on a device that the caller has made for the purpose, and returns the name of
/// the mechanism that worked.
pub fn probe_tc_attach(ebpf: &mut Ebpf, device: &str) -> anyhow::Result<&'static str> {
    let (hook, [name, _]) = TC_HOOKS[0];
    let program: &mut SchedClassifier = load_program(ebpf, name)?.try_into()?;
    match program.attach_with_options(device, hook, TcAttachOptions::TcxOrder(LinkOrder::first())) {
        Ok(_) => Ok("TCX"),
        Err(_) => attach_filter(program, device, hook).map(|()| "clsact"),
    }
}

fn attach_filter(
    program: &mut SchedClassifier,
    device: &str,
    hook: TcAttachType,
) -> anyhow::Result<()> {
    // The qdisc may exist already. If adding it fails for any other reason, attaching the filter
    // fails too and reports the error.
    let _ = tc::qdisc_add_clsact(device);
    let mut outcome = Ok(());
    // A priority cannot be used if a filter of another kind has it, so the next one is tried.
    for priority in PRIORITIES {
        let earlier = SchedClassifierLink::attached(device, hook, priority, HANDLE, None)?;
        let options =
            TcAttachOptions::Netlink(NlOptions { priority, handle: HANDLE, classid: None });
        match program
            .attach_to_link(earlier)
            .or_else(|_| program.attach_with_options(device, hook, options))
        {
            Ok(id) => {
                // Dropping the link would remove the filter, which must outlive the agent.
                std::mem::forget(program.take_link(id)?);
                return Ok(());
            }
            Err(error) => outcome = Err(error.into()),
        }
    }
    outcome
}

pub fn detach(pins: &Pins, device: &Device) -> anyhow::Result<()> {
    for pin in TC_HOOKS
        .map(|(_, names)| pins.device_link(names[0], device.index))
        .iter()
        .rev()
        .filter(|pin| pin.exists())
    {
        pins::detach(pin)?;
        disk::remove(pin)?;
    }
    remove_filters(&device.name)
}

/// Removes nearside's `clsact` filters from a device. The qdisc stays, because other tools may use
/// it.
pub fn remove_filters(device: &str) -> anyhow::Result<()> {
    for (hook, names) in TC_HOOKS.into_iter().rev() {
        for name in names {
            match tc::qdisc_detach_program(device, hook, name) {
                Err(TcError::IoError(error))
                    if error.kind() == io::ErrorKind::NotFound
                        || error.raw_os_error() == Some(libc::ENODEV) => {}
                outcome => outcome?,
            }
        }
    }
    Ok(())
}

/// Removes the pinned links of the devices that no longer exist.
pub fn unpin_others(pins: &Pins, present: &BTreeSet<u32>) -> io::Result<()> {
    let mut gone = pins
        .links()
        .filter(|pin| device_of_link(pin).is_some_and(|index| !present.contains(&index)));
    gone.try_for_each(|pin| disk::remove(&pin))
}
