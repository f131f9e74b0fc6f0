//! Keeps the packet path on the devices that should have it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use aya::{
    Ebpf,
    maps::{HashMap, MapData},
};
use lb_common::Address;

use super::{
    Pins,
    maps::{Map, WriteMap, hash_map},
    tc,
};
use crate::network::{Device, Network};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum PacketPath {
    All,
    /// Not pods' devices: only outside clients use the packet path
    Uplinks,
    Off,
}

pub struct DeviceFailure {
    pub message: String,
    /// Outside clients are not served, so balancers should not use this node.
    pub is_of_uplink: bool,
}

pub struct Devices {
    path: PacketPath,
    map: HashMap<MapData, u32, lb_common::Device>,
    /// The devices that this agent has dealt with, and whether it attached to them.
    settled: BTreeMap<u32, bool>,
    /// No device can still have an earlier agent's programs.
    pub are_all_swapped: bool,
}

impl Devices {
    pub fn new(path: PacketPath, map: MapData) -> anyhow::Result<Self> {
        Ok(Self { path, map: hash_map(map)?, settled: BTreeMap::new(), are_all_swapped: false })
    }

    /// One device's failure does not keep the others waiting. The gravest is returned.
    pub fn follow(
        &mut self,
        ebpf: &mut Ebpf,
        pins: &Pins,
        network: &Network,
    ) -> Option<DeviceFailure> {
        let forgetting = self.forget_absent(pins, network).err().map(|error| DeviceFailure {
            message: format!("cannot forget a device that has gone: {error}"),
            is_of_uplink: false,
        });
        self.are_all_swapped = true;
        let failures = network.devices.iter().filter_map(|device| {
            let error = self.settle(ebpf, pins, network, device).err()?;
            self.are_all_swapped &= error.is::<tc::IngressQdisc>();
            Some(DeviceFailure {
                message: format!("cannot set up the packet path on {:?}: {error:#}", device.name),
                is_of_uplink: network.is_uplink(device),
            })
        });
        failures.chain(forgetting).max_by_key(|failure| failure.is_of_uplink)
    }

    pub fn is_attached_to(&self, device: &Device) -> bool {
        self.settled.get(&device.index) == Some(&true)
    }

    fn forget_absent(&mut self, pins: &Pins, network: &Network) -> io::Result<()> {
        let present: BTreeSet<_> = network.devices.iter().map(|device| device.index).collect();
        self.settled.retain(|index, _| present.contains(index));
        for index in Map::keys(&self.map).collect::<Result<Vec<_>, _>>()? {
            if !present.contains(&index) {
                self.map.delete(&index)?;
            }
        }
        tc::unpin_others(pins, &present)
    }

    fn settle(
        &mut self,
        ebpf: &mut Ebpf,
        pins: &Pins,
        network: &Network,
        device: &Device,
    ) -> anyhow::Result<()> {
        let faces_pods = network.faces_pods(device);
        let source = [true, false].map(|ipv4| network.source_for(device, ipv4));
        let entry = lb_common::Device {
            source: source.map(|ip| ip.map(|ip| Address::default().at(ip).ip).unwrap_or_default()),
            faces_pods: faces_pods.into(),
            is_bridge_port: network.is_bridge_port(device).into(),
        };
        if Map::get(&self.map, &device.index)? != Some(entry) {
            self.map.put(&device.index, &entry)?;
        }
        let wanted = network.sees_packets_once(device)
            && match self.path {
                PacketPath::All => true,
                PacketPath::Uplinks => !faces_pods,
                PacketPath::Off => false,
            };
        if self.settled.get(&device.index) != Some(&wanted) {
            if wanted { tc::attach(ebpf, pins, device) } else { tc::detach(pins, device) }?;
            self.settled.insert(device.index, wanted);
        }
        Ok(())
    }
}
