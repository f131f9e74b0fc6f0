//! Moves the open flows of release 0.1.0, which translated in TC, into conntrack.
//!
//! Its programs and ours both work while the devices are swapped one by one:
//!
//! 1. Each flow gets a conntrack entry, which replaces those that clash with it. Conntrack then
//!    translates a reply that the old programs have not, and they leave that reply alone.
//! 2. A request that they have already translated would clash with that entry and get another port, so
//!    a table of its own hides those requests from conntrack.
//! 3. They open no flow on a device that their map `devices` lacks. Emptying it sends new connections
//!    on to nftables, so a second copy finds all flows that there will ever be.

use std::{io, path::PathBuf};

use anyhow::Context;
use aya::maps::MapData;
use bytemuck::{Pod, Zeroable};
use lb_common::{Address, Protocol, Tuple};

use super::{
    conntrack::{Conntrack, ESTABLISHED_SECONDS},
    loader::pins::Pins,
    maps::{Map, WriteMap, hash_map},
    nftables::Untracked,
    sys::{self, seconds_since_boot},
};
use crate::util::disk;

/// The maps that this needs, in the folder of layout 1. They stay pinned until it is finished.
pub const MAPS: [&str; 2] = ["flows", "devices"];
/// A packet of the flow can make a clashing entry again before ours is in.
const ATTEMPTS: usize = 10;

/// A value of `flows`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Flow {
    client: Address,
    frontend: Address,
    /// The client as the node's stack sees it.
    inner: Address,
    backend: Address,
    /// The client as the backend sees it, if the source is rewritten as the packet leaves.
    source: Address,
    /// Seconds since boot.
    last_seen: u32,
    state: u32,
    /// Zero in an empty place.
    roles: u32,
    _serial_and_claims: [u32; 2],
}

impl Flow {
    const ESTABLISHED: u32 = 2;
    const CLOSED: u32 = 64;
    const SUSTAINED: u32 = 128;
    const CLASHED: u32 = 256;
    const REWRITES_SOURCE: u32 = 0b111_000;

    /// `None` if it is over, or only stands for a refusal.
    fn seconds_left(&self) -> Option<u32> {
        let timeout = match self.state {
            state if state & (Self::CLOSED | Self::CLASHED) != 0 => return None,
            state if state & Self::ESTABLISHED != 0 => ESTABLISHED_SECONDS,
            state if state & Self::SUSTAINED != 0 => 120,
            _ => 30,
        };
        let left = timeout.checked_sub(seconds_since_boot().saturating_sub(self.last_seen));
        left.filter(|_| self.roles != 0 && self.backend.port != 0)
    }

    fn original(&self) -> Tuple {
        Tuple { source: self.client, destination: self.frontend }
    }

    fn in_the_stack(&self) -> Tuple {
        Tuple { source: self.inner, destination: self.backend }
    }

    fn translated(&self) -> Tuple {
        let source = if self.roles & Self::REWRITES_SOURCE == 0 { self.inner } else { self.source };
        Tuple { source, destination: self.backend }
    }
}

pub struct Migration([PathBuf; 2]);

impl Migration {
    /// `None` unless that release's programs have served this node. Call it once the nftables table is
    /// there, and before any device is swapped. After a crash it can be called again.
    pub fn begin(pins: &Pins) -> anyhow::Result<Option<Self>> {
        let [flows, devices] = MAPS.map(|name| pins.map_of_version(name, 1));
        if !flows.exists() {
            return Ok(None);
        }
        let table = MapData::from_pin(&flows)?;
        copy(&table).context("cannot move the open flows into conntrack")?;
        if devices.exists() {
            let mut devices = hash_map::<u32, [u8; 40]>(MapData::from_pin(&devices)?)?;
            let indices = Map::keys(&devices).collect::<io::Result<Vec<_>>>()?;
            indices.iter().try_for_each(|index| devices.delete(index))?;
        }
        let (moved, lost) = copy(&table).context("cannot move the open flows into conntrack")?;
        tracing::info!("moved {moved} open flows of release 0.1.0 into conntrack");
        if lost > 0 {
            tracing::error!("{lost} open flows could not be added to conntrack; raise --max-flows");
        }
        Ok(Some(Self([flows, devices])))
    }

    /// Call it once that release's programs are off every device.
    pub fn finish(&self) -> io::Result<()> {
        Untracked::remove()?;
        self.0.iter().rev().try_for_each(|pin| disk::remove(pin))
    }
}

/// Returns how many flows conntrack has, and how many it lacks.
fn copy(table: &MapData) -> io::Result<(usize, usize)> {
    let mut flows = Vec::new();
    sys::each(table, |_: u32, flow: Flow| {
        flows.extend(flow.seconds_left().map(|left| (flow, left)))
    })?;
    // The host's own SCTP meets conntrack before it meets the old programs.
    let untracked = flows.iter().filter(|(flow, _)| flow.in_the_stack() != flow.original());
    Untracked::add(untracked.map(|(flow, _)| flow.in_the_stack()))?;
    let (conntrack, mut lost) = (Conntrack::open()?, 0);
    for (flow, seconds_left) in &flows {
        let mut attempts = (0..ATTEMPTS).map(|_| add_to_conntrack(&conntrack, flow, *seconds_left));
        lost += usize::from(!attempts.any(|outcome| outcome.is_ok()));
    }
    Ok((flows.len() - lost, lost))
}

fn add_to_conntrack(conntrack: &Conntrack, flow: &Flow, seconds_left: u32) -> io::Result<()> {
    let (original, reply) = (flow.original(), flow.translated().reversed());
    for tuple in [original, reply] {
        match conntrack.get(&tuple)? {
            Some(entry) if (entry.original, entry.reply) == (original, reply) => return Ok(()),
            // A datagram has come after the old programs gave its flow up, and has opened a new one.
            Some(entry)
                if entry.original == original
                    && entry.is_dnat()
                    && entry.has_protocol(Protocol::Udp) =>
            {
                return Ok(());
            }
            Some(entry) => conntrack.delete(&entry)?,
            None => {}
        }
    }
    conntrack.create(&original, &flow.translated(), seconds_left + 1)
}
