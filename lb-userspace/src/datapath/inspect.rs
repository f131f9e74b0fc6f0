//! Reads what the kernel really holds, with or without an agent.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    path::Path,
};

use anyhow::Context;
use aya::maps::{Map, MapData, PerCpuArray};
use lb_common::{Address, Affinity, AffinityKey, Counters, Event, Flow, Frontend, SetId, SlotKey};
use rustix::time::{ClockId, clock_gettime};
use serde::Serialize;

use super::{options::backends_in, pins, shortcuts, sys::each};

pub struct Inspector {
    frontends: MapData,
    shortcuts: MapData,
    shortcut_mask: MapData,
    backends: MapData,
    affinity: MapData,
    flows: MapData,
    counters: PerCpuArray<MapData, Counters>,
}

#[derive(Serialize)]
pub struct Usage {
    pub map: &'static str,
    pub used: u32,
    pub capacity: u32,
}

impl Inspector {
    pub(super) fn new(open: impl Fn(&str) -> anyhow::Result<MapData>) -> anyhow::Result<Self> {
        Ok(Self {
            frontends: open("frontends")?,
            shortcuts: open("shortcuts")?,
            shortcut_mask: open("shortcut_mask")?,
            backends: open("backends")?,
            affinity: open("affinity")?,
            flows: open("flows")?,
            counters: Map::PerCpuArray(open("counters")?).try_into()?,
        })
    }

    pub fn of_pins(pin_dir: &Path) -> anyhow::Result<Self> {
        Self::new(|name| {
            let pin = pins::map_in(pin_dir, name);
            let is_there = pin.try_exists().context("cannot look at --pin-dir; this needs root")?;
            anyhow::ensure!(
                is_there,
                "nearside does not serve this node: there is no {}",
                pin.display()
            );
            MapData::from_pin(&pin).with_context(|| format!("cannot open {}", pin.display()))
        })
    }

    pub fn each_frontend(&self, mut visit: impl FnMut(Address, Frontend)) -> io::Result<()> {
        let by_shortcut = shortcuts::connections(&self.shortcuts, &self.shortcut_mask)?;
        each(&self.frontends, |frontend: Address, mut entry: Frontend| {
            entry.connections += by_shortcut.get(&frontend).unwrap_or(&0);
            visit(frontend, entry);
        })
    }

    /// Each frontend with the backends of its current set.
    pub fn frontends(&self) -> io::Result<BTreeMap<Address, (Frontend, Vec<Address>)>> {
        // Frontends first, as a replaced set stays for a while and a new one is written before.
        let mut frontends = HashMap::new();
        self.each_frontend(|frontend, entry| {
            frontends.insert(SetId { frontend, generation: entry.generation }, (entry, Vec::new()));
        })?;
        each(&self.backends, |SlotKey { set, slot }, backend: Address| {
            if let Some((_, backends)) =
                frontends.get_mut(&set).filter(|(entry, _)| slot < entry.count)
            {
                backends.push(backend);
            }
        })?;
        frontends.values_mut().for_each(|(_, backends)| backends.sort());
        Ok(frontends.into_iter().map(|(set, entry)| (set.frontend, entry)).collect())
    }

    /// Visits each flow that has not expired, with the seconds since its last packet.
    pub fn each_flow(&self, mut visit: impl FnMut(&Flow, u32)) -> io::Result<()> {
        let now = clock_gettime(ClockId::Boottime).tv_sec as u32;
        each(&self.flows, |_: u32, flow: Flow| {
            if flow.roles != 0 && !flow.is_expired(now) {
                visit(&flow, now.saturating_sub(flow.last_seen));
            }
        })
    }

    /// For each map that a flag `--max-…` sizes.
    pub fn usage(&self) -> anyhow::Result<[Usage; 4]> {
        let [mut frontends, mut backends, mut affinity, mut flows] = [0; 4];
        self.each_frontend(|_, entry| {
            (frontends, backends) = (frontends + 1, backends + entry.slots())
        })?;
        each(&self.affinity, |_: AffinityKey, _: Affinity| affinity += 1)?;
        self.each_flow(|flow, _| flows += u32::from(flow.state & lb_common::state::CLOSED == 0))?;
        let capacity = |map: &MapData| map.info().map(|info| info.max_entries());
        Ok([
            Usage { map: "frontends", used: frontends, capacity: capacity(&self.frontends)? },
            Usage {
                map: "backends",
                used: backends,
                capacity: backends_in(capacity(&self.backends)?),
            },
            Usage { map: "affinity", used: affinity, capacity: capacity(&self.affinity)? },
            Usage { map: "flows", used: flows, capacity: capacity(&self.flows)? },
        ])
    }

    /// Summed over the CPUs.
    pub fn counters(&self) -> anyhow::Result<Vec<(Event, u64)>> {
        let cpus = self.counters.get(&0, 0)?;
        let sum = |event| cpus.iter().copied().map(|mut cpu| *cpu.of(event)).sum();
        Ok(Event::ALL.iter().map(|&event| (event, sum(event))).collect())
    }
}
