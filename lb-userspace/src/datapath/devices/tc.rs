//! Attaches the TC programs to one device, through TCX (Linux 6.6 and later) or else a `clsact`
//! qdisc.

use std::{collections::BTreeSet, io, os::fd::AsFd};

use aya::{
    Ebpf,
    programs::{
        ProgramInfo, SchedClassifier, TcAttachType,
        tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions, TcError, TcHandle},
    },
};
use aya_obj::generated::bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS};

use crate::{
    datapath::{
        loader::{
            pins::{self, Pins, device_of_link},
            programs::{TC_HOOKS, load_program},
        },
        sys::{Link, Target},
    },
    network::{Device, filters, ingress_qdisc},
    util::disk,
};

/// The filter takes one of the first priorities, because another tool's filter can end the chain.
/// nearside's filter never ends it for packets that are not a Service's.
const PRIORITIES: std::ops::RangeInclusive<u16> = 1..=8;
const HANDLE: TcHandle = TcHandle::new(0, 0x6e73);

/// How a device's programs are attached, in the order of [`TC_HOOKS`].
#[derive(Clone, Copy)]
pub struct Attachment([Mechanism; 2]);

#[derive(Clone, Copy)]
enum Mechanism {
    Tcx {
        program_id: u32,
    },
    Filter,
    /// The older `ingress` qdisc keeps `clsact` off the device, and would run an egress filter on
    /// incoming packets. So such a device gets only the ingress program.
    LeftOut,
}

impl Attachment {
    /// Whether a program is missing from a device that still exists. Filters are slow to read, so
    /// they are read only if `reads_filters` is true.
    pub fn is_lost(self, index: u32, reads_filters: bool) -> bool {
        let is_there = |(mechanism, (hook, _))| match mechanism {
            Mechanism::Tcx { program_id } => {
                tcx(index, hook).query().is_ok_and(|found| found.program_ids.contains(&program_id))
            }
            Mechanism::Filter if reads_filters => filters(index, hook == TcAttachType::Ingress)
                .is_ok_and(|handles| handles.contains(&HANDLE.into())),
            Mechanism::Filter | Mechanism::LeftOut => true,
        };
        !self.0.into_iter().zip(TC_HOOKS).all(is_there)
            && !ingress_qdisc(index).is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV))
    }
}

/// Returns `None` if attaching would need a `clsact` qdisc, and `may_add_qdisc` is false.
pub fn attach(
    ebpf: &mut Ebpf,
    pins: &Pins,
    device: &Device,
    may_add_qdisc: bool,
) -> anyhow::Result<Option<Attachment>> {
    let mut mechanisms = [Mechanism::LeftOut; 2];
    for (mechanism, (hook, names)) in mechanisms.iter_mut().zip(TC_HOOKS) {
        let program = load_program(ebpf, names[usize::from(!device.is_ethernet)])?;
        let program: &mut SchedClassifier = program.try_into()?;
        let pin = pins.device_link(names[0], device.index);
        // A previous agent's link is reused if possible. The update fails if the link is detached
        // or its device has gone, even when a new device has the same index.
        if let Ok(link) = Link::open(&pin)
            && link.update(program.fd()?.as_fd()).is_ok()
        {
            *mechanism = Mechanism::Tcx { program_id: link.info()?.program_id };
        } else if let Some(link) = attach_tcx(program, device.index, hook)? {
            Pins::replace(&pin, |draft| Ok(link.pin(draft)?))?;
            *mechanism = Mechanism::Tcx { program_id: link.info()?.program_id };
        } else {
            let qdisc = ingress_qdisc(device.index)?;
            if !may_add_qdisc && qdisc.as_deref() != Some("clsact") {
                return Ok(None);
            }
            if hook == TcAttachType::Ingress || qdisc.as_deref() != Some("ingress") {
                attach_filter(program, &device.name, hook)?;
                *mechanism = Mechanism::Filter;
            }
        }
    }
    Ok(Some(Attachment(mechanisms)))
}

fn tcx(index: u32, hook: TcAttachType) -> Target<'static> {
    Target::Tcx(index, if hook == TcAttachType::Ingress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS })
}

/// Returns `None` if the kernel does not have TCX.
fn attach_tcx(
    program: &SchedClassifier,
    index: u32,
    hook: TcAttachType,
) -> anyhow::Result<Option<Link>> {
    match Link::create(program.fd()?.as_fd(), tcx(index, hook)) {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(None),
        // The link has outlived its pin, as it does if the pin folder is moved or mounted over.
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            let (found, id) = (tcx(index, hook).query()?, program.info()?.id());
            let position = found.program_ids.iter().position(|&other| other == id).ok_or(error)?;
            Ok(Some(Link::with_id(found.link_ids[position])?))
        }
        outcome => Ok(Some(outcome?)),
    }
}

/// Whether another tool has an ingress filter on the device, such as the one with which the CNI
/// `bandwidth` plugin limits what a pod sends.
pub fn has_other_ingress_filters(device: &Device) -> io::Result<bool> {
    // The query fails on a kernel without TCX, which then has no TCX programs either.
    let programs = SchedClassifier::query_tcx(&device.name, TcAttachType::Ingress);
    let is_ours =
        |program: &ProgramInfo| TC_HOOKS[1].1.iter().any(|name| name.as_bytes() == program.name());
    Ok(programs.is_ok_and(|(_, programs)| !programs.iter().all(is_ours))
        || filters(device.index, true)?.into_iter().any(|handle| handle != u32::from(HANDLE)))
}

/// Tests attaching on the loopback device, and returns the name of the mechanism that worked. Call
/// it only in a network namespace that was made for the purpose.
pub fn probe_tc_attach(ebpf: &mut Ebpf) -> anyhow::Result<&'static str> {
    const LOOPBACK_INDEX: u32 = 1;
    let mut mechanism = "TCX";
    for (hook, [name, _]) in TC_HOOKS {
        let program: &mut SchedClassifier = load_program(ebpf, name)?.try_into()?;
        if attach_tcx(program, LOOPBACK_INDEX, hook)?.is_none() {
            attach_filter(program, "lo", hook)?;
            mechanism = "clsact";
        }
    }
    Ok(mechanism)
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
