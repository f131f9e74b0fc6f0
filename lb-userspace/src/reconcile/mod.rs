//! Brings the maps in line with the plan. The kernel holds the truth: read, compare, add, remove.

mod admission;
mod applier;
mod tally;
#[cfg(test)]
mod tests;
mod translations;

use std::{
    collections::{HashMap, VecDeque},
    io,
    time::{Duration, Instant},
};

use ipnet::IpNet;
use lb_common::{Address, CheckedBackend, Frontend, MemberKey, Protocol, Scope, SetId, SlotKey};

pub use admission::Capacity;
pub use applier::Applier;
pub use tally::{ByTier, Tally};
pub use translations::Translations;

use crate::{
    cluster::FrontendKind,
    datapath::{Elements, ServiceMaps, Stale, Table},
    plan::Entry,
};

/// The kind of error that only a larger capacity mends.
pub const FULL: io::ErrorKind = io::ErrorKind::StorageFull;
/// How long a replaced set stays, for hooks that read its frontend just before the switch.
const GRACE: Duration = Duration::from_millis(500);

/// What the kernel should hold for one frontend.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Desired {
    pub service_port: u64,
    pub affinity_seconds: u32,
    /// Sorted.
    pub backends: Vec<Address>,
    /// Source ranges, in the form that their slots have.
    pub ranges: Vec<Address>,
    /// Sorted. They keep their UDP flows, and get no new ones.
    pub draining: Vec<Address>,
    pub flags: u8,
    pub tier: u8,
}

impl Desired {
    fn slots(&self) -> usize {
        self.backends.len() + self.ranges.len() + self.draining.len()
    }

    fn keeps(&self, backend: &Address) -> bool {
        [&self.backends, &self.draining].iter().any(|set| set.binary_search(backend).is_ok())
    }

    /// Those of the frontend's family, sorted, and with none that overlap.
    fn source_ranges(&self, frontend: &Address) -> Vec<IpNet> {
        let ranges = self.ranges.iter().filter(|range| range.is_ipv4() == frontend.is_ipv4());
        let ranges = ranges.filter_map(|range| {
            let unused_bits = if range.is_ipv4() { 128 - 32 } else { 0 };
            IpNet::new(range.ip_addr(), range.port.checked_sub(unused_bits)? as u8).ok()
        });
        IpNet::aggregate(&ranges.collect())
    }
}

impl From<&Entry<'_>> for Desired {
    fn from(entry: &Entry) -> Self {
        let ranges = entry.source_ranges.iter().map(|range| {
            let port = u16::from(128 - range.max_prefix_len() + range.prefix_len());
            Address { port, ..Address::default().at(range.addr()) }
        });
        let flag = |is_set, flag| if is_set { flag } else { 0 };
        Self {
            ranges: ranges.collect(),
            flags: flag(entry.has_outside, Frontend::HAS_OUTSIDE)
                | flag(entry.selection.only_elsewhere, Frontend::ONLY_ELSEWHERE)
                | flag(entry.kind == FrontendKind::Headless, Frontend::ONLY_INSIDE)
                | flag(entry.admits_host, Frontend::ADMITS_HOST)
                | flag(entry.is_held_by_node, Frontend::HELD_BY_NODE),
            draining: entry.selection.draining.clone(),
            tier: entry.selection.tier_code(),
            service_port: entry.service_port_id(),
            affinity_seconds: entry.service.affinity_seconds,
            backends: entry.selection.backends.iter().map(|backend| backend.address).collect(),
        }
    }
}

/// Else the slot holds a source range.
fn is_backend(slot: &Address) -> bool {
    slot.protocol != 0
}

struct Retired {
    set: SetId,
    slots: u32,
    due: Instant,
}

pub struct Reconciler {
    maps: ServiceMaps,
    last_generation: u32,
    used_slots: usize,
    retired: VecDeque<Retired>,
    stale: Stale,
    /// `None` with the packet path off.
    pub translations: Option<Translations<Table>>,
    pub tally: Tally,
    /// Frontends that have lost their last backend, or that have one again or have gone.
    pub outages: Vec<(Address, bool)>,
}

impl Reconciler {
    /// Takes over whatever the maps hold, including sets that a killed agent left half done.
    pub fn new(
        maps: ServiceMaps,
        mut translations: Option<Translations<Table>>,
    ) -> io::Result<Self> {
        let mut sets = HashMap::<SetId, u32>::new();
        let mut used_slots = 0;
        for key in maps.backends.keys() {
            let key @ SlotKey { set, slot } = key?;
            if let Some(translations) = &mut translations
                && let Some(backend) = maps.backends.get(&key)?.filter(is_backend)
            {
                translations.hold(backend);
            }
            used_slots += 1;
            let slots = sets.entry(set).or_default();
            *slots = slot.saturating_add(1).max(*slots);
        }
        let last_generation = sets.keys().map(|set| set.generation).max().unwrap_or_default();
        let retired = VecDeque::new();
        let mut reconciler = Self {
            maps,
            last_generation,
            used_slots,
            retired,
            stale: Stale { is_anywhere: true, ..Stale::default() },
            translations,
            tally: Tally::default(),
            outages: Vec::new(),
        };
        for (set, slots) in sets {
            let frontend = reconciler.maps.frontends.get(&set.frontend)?;
            if frontend.is_none_or(|frontend| frontend.generation != set.generation) {
                reconciler.retire(set, slots);
            }
        }
        Ok(reconciler)
    }

    /// The frontends that the kernel holds.
    pub fn frontends(&self) -> io::Result<Vec<Address>> {
        self.maps.frontends.keys().collect()
    }

    pub fn current(&self, address: &Address) -> io::Result<Option<Desired>> {
        self.maps.frontends.get(address)?.map(|old| self.read(address, &old)).transpose()
    }

    /// After an error the call can be repeated. A set that does not fit is served in part, because
    /// the addresses of the backends that it replaces may go to other pods.
    pub fn apply(&mut self, address: &Address, desired: Option<&Desired>) -> io::Result<()> {
        let Some(desired) = desired.filter(|desired| desired.slots() > self.free_slots()) else {
            return self.switch(address, desired);
        };
        self.collect(Instant::now() + GRACE)?;
        let current = self.current(address)?;
        let room = self.free_slots() + current.as_ref().map_or(0, Desired::slots);
        let room = room.saturating_sub(desired.ranges.len());
        let part = |count| {
            let backends = desired.backends[..count].to_vec();
            Desired { backends, draining: Vec::new(), ..desired.clone() }
        };
        let fitted = part(room.min(desired.backends.len()));
        if fitted.slots() > self.free_slots() && current.as_ref() != Some(&fitted) {
            // With no room for both sets, the frontend refuses for a moment.
            self.switch(address, Some(&part(0)))?;
            self.collect(Instant::now() + GRACE)?;
        }
        self.switch(address, Some(&fitted))?;
        if fitted.backends == desired.backends {
            return Ok(());
        }
        let count = desired.backends.len();
        Err(io::Error::new(
            FULL,
            format!("only {room} of {count} backends fit; raise --max-backends"),
        ))
    }

    /// Those of the sets in use, or a few less after a failed write.
    pub fn live_slots(&self) -> usize {
        self.used_slots.saturating_sub(self.retired.iter().map(|set| set.slots as usize).sum())
    }

    fn free_slots(&self) -> usize {
        self.maps.backend_capacity.saturating_sub(self.used_slots)
    }

    /// Where a socket or a flow may have lost its backend, or could now have one.
    pub fn take_stale(&mut self) -> Stale {
        std::mem::take(&mut self.stale)
    }

    pub fn next_collection(&self) -> Option<Instant> {
        let of_ids = self.translations.as_ref().and_then(Translations::next_collection);
        self.retired.front().map(|retired| retired.due).into_iter().chain(of_ids).min()
    }

    /// Gives nftables what has been staged since the last call.
    pub fn commit_translations(&mut self) -> io::Result<()> {
        if let Some(translations) = &mut self.translations {
            // Flows may have begun while the table was missing.
            self.stale.is_anywhere |= translations.commit()?;
        }
        Ok(())
    }

    /// Deletes the replaced sets that are due by `now`.
    pub fn collect(&mut self, now: Instant) -> io::Result<()> {
        while let Some(&Retired { set, slots, due }) = self.retired.front()
            && due <= now
        {
            for key in (0..slots).map(|slot| SlotKey { set, slot }) {
                // A member is found through its slot, so it is written after it and goes first.
                if let Some(backend) = self.maps.backends.get(&key)? {
                    let index = if is_backend(&backend) {
                        &mut self.maps.members
                    } else {
                        &mut self.maps.ranges
                    };
                    index.delete(&MemberKey { set, backend })?;
                    self.maps.backends.delete(&key)?;
                    self.used_slots = self.used_slots.saturating_sub(1);
                    self.translations.iter_mut().for_each(|ids| ids.release(backend));
                }
            }
            self.retired.pop_front();
        }
        Ok(())
    }

    fn switch(&mut self, address: &Address, desired: Option<&Desired>) -> io::Result<()> {
        let old = self.maps.frontends.get(address)?;
        let current = old.map(|old| self.read(address, &old)).transpose()?;
        if current.as_ref() == desired {
            return Ok(());
        }
        match desired {
            Some(desired) => self.write(address, desired, old)?,
            None => self.maps.frontends.delete(address)?,
        }
        if let Some((mut old, current)) = old.zip(current.as_ref()) {
            // A failure loses a count, and must not make the change look as if it had failed.
            let table = self.translations.as_mut().map(|translations| &mut translations.table);
            let table = table.filter(|_| !address.has_scope(Scope::Host));
            old.connections +=
                table.and_then(|table| table.take_connections(address).ok()).unwrap_or(0);
            self.tally.close(
                address,
                &old,
                desired.is_some_and(|new| new.service_port == old.service_port),
            );
            let is_out = desired.is_some_and(|new| new.backends.is_empty());
            if is_out != (old.count == 0) {
                self.outages.push((*address, is_out));
            }
            let slots = old.slots() + current.draining.len() as u32;
            self.retire(SetId { frontend: *address, generation: old.generation }, slots);
        }
        let keeps_all = |before: &Desired| {
            let mut backends = before.backends.iter().chain(&before.draining);
            backends.all(|backend| desired.is_some_and(|after| after.keeps(backend)))
        };
        let is_served = |set: &Desired| !set.backends.is_empty();
        let is_udp = address.has_protocol(Protocol::Udp);
        // A sweep walks all of conntrack, and a refused SYN has left no entry there.
        let may_be_stale = match &current {
            Some(before) => {
                !keeps_all(before) || is_udp && Some(is_served(before)) != desired.map(is_served)
            }
            None => is_udp || !self.translations.as_ref().is_some_and(|t| t.refuses(address)),
        };
        if may_be_stale {
            self.stale.frontends.insert(address.with_scope(Scope::Inside));
        }
        Ok(())
    }

    fn read(&self, address: &Address, frontend: &Frontend) -> io::Result<Desired> {
        let set = SetId { frontend: *address, generation: frontend.generation };
        let read = |slots: std::ops::Range<u32>| -> io::Result<Vec<_>> {
            slots
                .filter_map(|slot| self.maps.backends.get(&SlotKey { set, slot }).transpose())
                .collect()
        };
        let later = (frontend.slots()..).map(|slot| self.maps.backends.get(&SlotKey { set, slot }));
        Ok(Desired {
            draining: later.map_while(Result::transpose).collect::<io::Result<_>>()?,
            service_port: frontend.service_port,
            affinity_seconds: frontend.affinity_seconds,
            backends: read(0..frontend.count)?,
            ranges: read(frontend.count..frontend.slots())?,
            flags: frontend.flags,
            tier: frontend.tier,
        })
    }

    fn write(
        &mut self,
        address: &Address,
        desired: &Desired,
        old: Option<Frontend>,
    ) -> io::Result<()> {
        self.last_generation = self.last_generation.wrapping_add(1);
        if old.is_some_and(|old| old.generation == self.last_generation) {
            self.last_generation = self.last_generation.wrapping_add(1);
        }
        let set = SetId { frontend: *address, generation: self.last_generation };
        let frontend = Frontend {
            service_port: desired.service_port,
            generation: set.generation,
            count: desired.backends.len() as u32,
            affinity_seconds: desired.affinity_seconds,
            ranges: desired.ranges.len() as u16,
            flags: desired.flags,
            tier: desired.tier,
            connections: 0,
            first: std::array::from_fn(|slot| {
                let backend = desired.backends.get(slot);
                backend.map(|backend| CheckedBackend::new(address, backend)).unwrap_or_default()
            }),
        };
        let remembers = desired.affinity_seconds != 0 || address.has_protocol(Protocol::Udp);
        let mut write_set = || {
            let slots = desired.backends.iter().chain(&desired.ranges).chain(&desired.draining);
            for (slot, &backend) in (0..).zip(slots) {
                self.maps.backends.put(&SlotKey { set, slot }, &backend)?;
                self.used_slots += 1;
                if !is_backend(&backend) {
                    self.maps.ranges.put(&MemberKey { set, backend }, &slot)?;
                    continue;
                }
                self.translations.iter_mut().for_each(|ids| _ = ids.hold(backend));
                if remembers {
                    self.maps.members.put(&MemberKey { set, backend }, &slot)?;
                }
            }
            // The change goes live with this one update.
            self.maps.frontends.put(address, &frontend).map_err(|error| match error.kind() {
                io::ErrorKind::ArgumentListTooLong => {
                    io::Error::new(FULL, "no room; raise --max-frontends")
                }
                _ => error,
            })
        };
        write_set().inspect_err(|_| self.retire(set, desired.slots() as u32))
    }

    fn retire(&mut self, set: SetId, slots: u32) {
        if slots > 0 {
            self.retired.push_back(Retired { set, slots, due: Instant::now() + GRACE });
        }
    }
}
