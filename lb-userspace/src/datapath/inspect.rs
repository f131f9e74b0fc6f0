//! Reads what the kernel really holds, for the commands and the metrics. It needs no running agent.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io,
    path::Path,
    rc::Rc,
};

use anyhow::Context;
use aya::maps::{Map, MapData, PerCpuArray};
use lb_common::{
    Address, Affinity, AffinityKey, CheckedBackend, Chunk, ChunkKey, Counter, Counters, Counts,
    Frontend, SetId, SlotKey,
};
use serde::Serialize;

use super::{
    conntrack::{self, Conntrack, Entry},
    loader::pins,
    maps::{AgentMaps, hash_map},
    nftables::Table,
    options::backends_in,
    sys::each,
};
use crate::{plan::sort_with_shares, reconcile::read_recipe};

/// The backends of a set that take new connections.
pub struct ActiveBackends {
    /// These are sorted.
    pub addresses: Vec<Address>,
    /// Each backend's share, relative to the others. It is empty if all are equal.
    pub shares: Vec<u32>,
}

type WithBackends = (Frontend, Rc<ActiveBackends>);

pub struct Inspector {
    frontends: MapData,
    backends: MapData,
    shares: aya::maps::HashMap<MapData, ChunkKey, Chunk>,
    affinity: MapData,
    tally: MapData,
    /// This is `None` on a kernel without netfilter, where the packet path is off.
    netfilter: Option<(Table, Conntrack)>,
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
            backends: open("backends")?,
            shares: hash_map(open("shares")?)?,
            affinity: open("affinity")?,
            tally: open(AgentMaps::TALLY)?,
            netfilter: Table::open().ok().zip(Conntrack::open().ok()),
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

    fn packet_path(&self) -> Option<&(Table, Conntrack)> {
        self.netfilter.as_ref().filter(|(table, _)| table.exists())
    }

    pub fn each_frontend(&self, mut visit: impl FnMut(Address, Frontend)) -> io::Result<()> {
        let by_packets = self.packet_path().map(|(table, _)| table.connections()).transpose()?;
        each(&self.frontends, |frontend: Address, mut entry: Frontend| {
            entry.connections += by_packets.as_ref().and_then(|n| n.get(&frontend)).unwrap_or(&0);
            visit(frontend, entry);
        })
    }

    /// Returns, for each frontend, the connections from before its entry's count was last reset.
    pub fn earlier_counts(&self) -> io::Result<HashMap<Address, Counts>> {
        let mut all = HashMap::new();
        each(&self.tally, |frontend, counts| _ = all.insert(frontend, counts)).map(|()| all)
    }

    /// Returns each frontend with the active backends of its set.
    pub fn frontends(&self) -> io::Result<BTreeMap<Address, WithBackends>> {
        // The frontends are read first. Each set was written before its frontend pointed at it, and
        // stays for a while after it is replaced, so it is still there when the backends are read.
        let (mut frontends, mut found) = (Vec::new(), HashMap::<SetId, (Frontend, Vec<_>)>::new());
        self.each_frontend(|frontend, entry| {
            frontends.push((frontend, entry));
            found.insert(entry.set, (entry, Vec::new()));
        })?;
        each(&self.backends, |SlotKey { set, slot }, checked: CheckedBackend| {
            if let Some((_, slots)) = found.get_mut(&set).filter(|(entry, _)| slot < entry.count) {
                slots.push((slot, checked.backend));
            }
        })?;
        let mut sets = HashMap::new();
        for (id, (entry, mut slots)) in found {
            slots.sort_unstable();
            let mut addresses = Vec::from_iter(slots.into_iter().map(|(_, backend)| backend));
            let recipe = (entry.share_table != 0).then(|| read_recipe(&self.shares, &entry));
            let shares = recipe.transpose()?.flatten().map_or(Vec::new(), |recipe| recipe.shares);
            let mut shares = sort_with_shares(&mut addresses, &shares);
            // A backend that is being moved to another slot is listed twice.
            drop_repeats(&mut addresses, &mut shares);
            sets.insert(id, Rc::new(ActiveBackends { addresses, shares }));
        }
        let with_backends =
            |(frontend, entry): (_, Frontend)| (frontend, (entry, sets[&entry.set].clone()));
        Ok(frontends.into_iter().map(with_backends).collect())
    }

    /// Visits each conntrack entry that translates a frontend.
    pub fn each_flow(&self, mut visit: impl FnMut(Entry)) -> io::Result<()> {
        let Some((_, conntrack)) = self.packet_path() else { return Ok(()) };
        let mut frontends = HashSet::new();
        each(&self.frontends, |frontend: Address, _: Frontend| _ = frontends.insert(frontend))?;
        conntrack.each(|entry| {
            // Entries with port 0 are left out, because that is how nftables refuses a datagram
            // from the host.
            if entry.is_dnat()
                && entry.reply.source.port != 0
                && frontends.contains(&entry.original.destination)
            {
                visit(entry);
            }
        })
    }

    /// Returns the usage of each table whose size a `--max-…` flag sets.
    pub fn usage(&self) -> anyhow::Result<[Usage; 4]> {
        let [mut frontends, mut affinity] = [0; 2];
        let (mut sets, mut range_sets) = (HashMap::new(), HashMap::new());
        each(&self.frontends, |_: Address, entry: Frontend| {
            frontends += 1;
            sets.insert(entry.set, entry.count);
            range_sets.insert(entry.range_set, u32::from(entry.ranges));
        })?;
        let backends = sets.values().chain(range_sets.values()).sum();
        each(&self.affinity, |_: AffinityKey, _: Affinity| affinity += 1)?;
        let [flows, max_flows] = conntrack::usage();
        let capacity = |map: &MapData| map.info().map(|info| info.max_entries());
        Ok([
            Usage { map: "frontends", used: frontends, capacity: capacity(&self.frontends)? },
            Usage {
                map: "backends",
                used: backends,
                capacity: backends_in(capacity(&self.backends)?),
            },
            Usage { map: "affinity", used: affinity, capacity: capacity(&self.affinity)? },
            Usage { map: "flows", used: flows, capacity: max_flows },
        ])
    }

    /// Returns each counter by name, summed over the programs on all CPUs, nftables and conntrack.
    pub fn counters(&self) -> anyhow::Result<BTreeMap<&'static str, u64>> {
        let cpus = self.counters.get(&0, 0)?;
        let sum = |event| cpus.iter().copied().map(|mut cpu| *cpu.of(event)).sum();
        let mut counters =
            BTreeMap::from_iter(Counter::ALL.iter().map(|&event| (event.name(), sum(event))));
        if let Some((table, conntrack)) = self.packet_path() {
            let of_conntrack = conntrack.counters()?.map(|(event, count)| (event.name(), count));
            for (name, count) in table.counters()?.chain(of_conntrack) {
                *counters.entry(name).or_default() += count;
            }
        }
        Ok(counters)
    }
}

/// Keeps one of each run of equal addresses, with its own share. `shares` is empty if all are equal.
fn drop_repeats(addresses: &mut Vec<Address>, shares: &mut Vec<u32>) {
    let mut is_first = (0..).map(|index| index == 0 || addresses[index] != addresses[index - 1]);
    shares.retain(|_| is_first.next() == Some(true));
    addresses.dedup();
}

#[cfg(test)]
mod tests {
    use lb_common::Protocol;

    use super::*;

    #[test]
    fn a_backend_that_is_listed_twice_does_not_shift_the_shares_of_the_others() {
        let backend = |last| Address::new([10, 0, 0, last].into(), 80, Protocol::Tcp);
        let (mut addresses, mut shares) = ([1, 1, 2, 3].map(backend).to_vec(), vec![5, 5, 7, 9]);
        drop_repeats(&mut addresses, &mut shares);
        assert_eq!((addresses, shares), ([1, 2, 3].map(backend).to_vec(), vec![5, 7, 9]));
    }
}
