//! Reads the Service maps of release 0.1.0, in which each frontend had a set of its own.

use std::collections::HashMap;

use aya::maps::MapData;
use bytemuck::{Pod, Zeroable};
use lb_common::Address;

use crate::datapath::{SourceRange, loader::pins::Pins, sys::each};

/// A frontend as release 0.1.0 has written it. Its flags and tiers mean the same as in this
/// release.
pub struct OldFrontend {
    pub address: Address,
    pub service_port: u64,
    pub affinity_seconds: u32,
    pub flags: u8,
    pub tier: u8,
    pub backends: Vec<Address>,
    pub ranges: Vec<SourceRange>,
}

/// A value of that release's `frontends`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    service_port: u64,
    _connections: u64,
    generation: u32,
    _count: u32,
    affinity_seconds: u32,
    _ranges: u16,
    flags: u8,
    tier: u8,
    _first_backends: [u32; 24],
}

/// A key of that release's `backends`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    frontend: Address,
    generation: u32,
    _number: u32,
}

pub fn old_frontends(pins: &Pins) -> anyhow::Result<Option<Vec<OldFrontend>>> {
    let [frontends, backends] = ["frontends", "backends"].map(|name| pins.map_of_version(name, 1));
    if !frontends.exists() || !backends.exists() {
        return Ok(None);
    }
    let mut found = HashMap::new();
    each(&MapData::from_pin(frontends)?, |address: Address, entry: Entry| {
        let Entry { service_port, affinity_seconds, flags, tier, .. } = entry;
        let (backends, ranges) = Default::default();
        let frontend =
            OldFrontend { address, service_port, affinity_seconds, flags, tier, backends, ranges };
        found.insert((address, entry.generation), frontend);
    })?;
    each(&MapData::from_pin(backends)?, |slot: Slot, value: Address| {
        let Some(frontend) = found.get_mut(&(slot.frontend, slot.generation)) else { return };
        // A source range has the protocol 0, and the length of its prefix in place of the port.
        match value.protocol {
            0 => frontend.ranges.push(SourceRange { ip: value.ip, prefix_len: value.port }),
            _ => frontend.backends.push(value),
        }
    })?;
    Ok(Some(found.into_values().collect()))
}
