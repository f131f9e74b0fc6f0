//! Keeps the TC programs attached to the right network devices as devices come and go.
//!
//! This file decides which devices need the programs, and what the `devices` map and nftables must
//! know about each one. `tc` does the attaching, and `watch` hears of deleted filters.

pub mod tc;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::IpAddr,
    time::{Duration, Instant},
};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use tc::Attachment;
use watch::FilterWatch;

use super::{
    loader::pins::Pins,
    maps::{Map, WriteMap, hash_map},
    nftables::Element,
    options::PacketPath,
};
use crate::{
    cluster::PodId,
    network::{Device, Network},
};

/// Without TCX, attaching a program needs a qdisc, and the CNI `bandwidth` plugin fails on a device
/// that already has one. So a new pod's device is left alone until its plugins have run, and
/// meanwhile nftables serves its packets as untagged ones.
///
/// The wait should be short, because the kernel drops the packets that are sent to a device while
/// it adds a qdisc (`dev_deactivate` in `qdisc_graft`). So it ends when the container runtime
/// reports the pod's address, which is usually before the pod has traffic, and otherwise after this
/// time.
const QDISC_DELAY: Duration = Duration::from_secs(10);

pub struct DeviceFailure {
    pub message: String,
    /// If the failed device is an uplink, outside clients are not served, so external load
    /// balancers should avoid this node.
    pub affects_uplink: bool,
}

pub struct Devices {
    path: PacketPath,
    map: HashMap<MapData, u32, lb_common::Device>,
    /// The devices that this agent has finished setting up, by interface index, each with how its
    /// programs are attached if it needs any.
    configured: BTreeMap<u32, Option<Attachment>>,
    filter_watch: FilterWatch,
    /// The devices whose attachment has been deferred, each with the time from which it may get a
    /// qdisc.
    deferred: BTreeMap<u32, Instant>,
    /// This is false until the first pass is over. The devices of that pass are not deferred,
    /// because they may have existed for a long time.
    has_seen_devices: bool,
    /// The address of each pod that the container runtime has set up, with the pod and the time at
    /// which the runtime first reported it there.
    started_pods: BTreeMap<IpAddr, (PodId, Instant)>,
}

impl Devices {
    pub fn new(path: PacketPath, map: MapData) -> anyhow::Result<Self> {
        Ok(Self {
            path,
            map: hash_map(map)?,
            configured: BTreeMap::new(),
            filter_watch: FilterWatch::new()?,
            deferred: BTreeMap::new(),
            has_seen_devices: false,
            started_pods: BTreeMap::new(),
        })
    }

    /// Brings every device up to date. A failure on one device does not stop the others, and an
    /// uplink's failure is returned in preference to any other.
    pub fn follow(
        &mut self,
        ebpf: &mut Ebpf,
        pins: &Pins,
        network: &Network,
    ) -> Option<DeviceFailure> {
        let cleanup_failure = self.forget_absent(pins, network).err().map(|error| DeviceFailure {
            message: format!("cannot forget a device that has gone: {error}"),
            affects_uplink: false,
        });
        let failures = network.devices.iter().filter_map(|device| {
            let error = self.configure(ebpf, pins, network, device).err()?;
            Some(DeviceFailure {
                message: format!("cannot set up the packet path on {:?}: {error:#}", device.name),
                affects_uplink: network.is_uplink(device),
            })
        });
        let worst = failures.chain(cleanup_failure).max_by_key(|failure| failure.affects_uplink);
        self.has_seen_devices = true;
        worst
    }

    /// Returns the time at which to call [`Self::follow`] again, even if no device has changed.
    pub fn next_due(&self) -> Option<Instant> {
        self.deferred.values().min().copied()
    }

    pub fn is_attached_to(&self, device: &Device) -> bool {
        matches!(self.configured.get(&device.index), Some(Some(_)))
    }

    pub fn set_started_pods(&mut self, addresses: impl Iterator<Item = (IpAddr, PodId)>) {
        let earlier = std::mem::take(&mut self.started_pods);
        self.started_pods.extend(addresses.map(|(ip, pod)| {
            let known = earlier.get(&ip).filter(|(known, _)| *known == pod);
            (ip, known.copied().unwrap_or_else(|| (pod, Instant::now())))
        }));
    }

    /// Finds the devices that have lost their programs, and returns whether there are any. The next
    /// call of [`Self::follow`] attaches to them again.
    pub fn audit(&mut self, network: &Network) -> bool {
        let suspects = self.filter_watch.take_suspects();
        let is_damaged = |device: &&Device| {
            let is_suspect = suspects.as_ref().is_none_or(|all| all.contains(&device.index));
            let attachment = self.configured.get(&device.index).copied().flatten();
            attachment.is_some_and(|attachment| attachment.is_lost(device.index, is_suspect))
        };
        let damaged = Vec::from_iter(network.devices.iter().filter(is_damaged));
        if let Some(first) = damaged.first() {
            let (name, others) = (&first.name, damaged.len() - 1);
            let others = if others > 0 { format!(" and {others} more") } else { String::new() };
            tracing::warn!(
                "something else has taken programs off {name:?}{others}; attaching again"
            );
        }
        damaged.iter().for_each(|device| self.forget_attachment(device.index));
        !damaged.is_empty()
    }

    /// Makes the next call of [`Self::follow`] attach and pin on every device again.
    pub fn forget_attachments(&mut self) {
        let attached = self.configured.iter().filter(|(_, attachment)| attachment.is_some());
        for index in Vec::from_iter(attached.map(|(&index, _)| index)) {
            self.forget_attachment(index);
        }
    }

    /// The device's CNI plugins have already run, so it may get a qdisc at once.
    fn forget_attachment(&mut self, index: u32) {
        self.configured.remove(&index);
        self.deferred.insert(index, Instant::now());
    }

    fn forget_absent(&mut self, pins: &Pins, network: &Network) -> io::Result<()> {
        let present: BTreeSet<_> = network.devices.iter().map(|device| device.index).collect();
        self.configured.retain(|index, _| present.contains(index));
        self.deferred.retain(|index, _| present.contains(index));
        for index in Map::keys(&self.map).collect::<Result<Vec<_>, _>>()? {
            if !present.contains(&index) {
                self.map.delete(&index)?;
            }
        }
        tc::unpin_others(pins, &present)
    }

    fn configure(
        &mut self,
        ebpf: &mut Ebpf,
        pins: &Pins,
        network: &Network,
        device: &Device,
    ) -> anyhow::Result<()> {
        let faces_pods = network.faces_pods(device);
        let entry = lb_common::Device {
            faces_pods: faces_pods.into(),
            is_bridge_port: network.is_bridge_port(device).into(),
        };
        if Map::get(&self.map, &device.index)? != Some(entry) {
            self.map.put(&device.index, &entry)?;
        }
        let needs_programs = network.sees_packets_once(device)
            && match self.path {
                PacketPath::All => true,
                PacketPath::Uplinks => !faces_pods,
                PacketPath::Off => false,
            };
        let due = self.deferred.remove(&device.index).unwrap_or(Instant::now() + QDISC_DELAY);
        if self.configured.get(&device.index).map(Option::is_some) == Some(needs_programs) {
            return Ok(());
        }
        let mut pod_ips = device.pod.iter().flat_map(|pod| &pod.addresses);
        // A report from before the device appeared is of an earlier pod with the same address.
        let is_after_the_device = |&(_, reported): &(PodId, Instant)| reported + QDISC_DELAY >= due;
        let has_started =
            pod_ips.any(|ip| self.started_pods.get(ip).is_some_and(is_after_the_device));
        let may_add_qdisc =
            !faces_pods || has_started || !self.has_seen_devices || due <= Instant::now();
        if !needs_programs {
            tc::detach(pins, device)?;
            self.configured.insert(device.index, None);
        } else if let Some(attachment) = tc::attach(ebpf, pins, device, may_add_qdisc)? {
            self.configured.insert(device.index, Some(attachment));
        } else {
            self.deferred.insert(device.index, due);
        }
        Ok(())
    }
}

/// Returns the nftables elements that describe the node's devices and pods.
pub fn elements(network: &Network) -> impl Iterator<Item = Element> {
    network.devices.iter().flat_map(|device| {
        let routed_device = network.routed_by(device);
        let is_behind_the_node = network.faces_pods(routed_device);
        let role = match network.faces_pods(device) {
            true => Element::PodDevice(device.index),
            false => Element::Uplink(device.index),
        };
        let of_pod = device.pod.iter().flat_map(move |pod| {
            pod.addresses.iter().flat_map(move |&ip| {
                let replies_return_here = pod.is_single_homed && is_behind_the_node;
                [
                    Some(Element::Hairpin(ip)),
                    replies_return_here.then_some(Element::SingleHomed(ip, routed_device.index)),
                ]
            })
        });
        of_pod.flatten().chain([role])
    })
}
