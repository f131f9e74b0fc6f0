//! Writes frontends to the kernel, in an order in which no packet can reach a wrong backend.
//!
//! The kernel's maps are the source of truth. For each frontend, the reconciler reads what they
//! hold, compares that with the [`Desired`] state, writes a new set of backends under a fresh
//! generation, and switches the frontend to that set with one update. The old set is deleted later.

use std::{
    collections::{BTreeMap, VecDeque},
    io,
    time::Instant,
};

use lb_common::{Address, CheckedBackend, Frontend, MemberKey, Protocol, Scope, SetId, SlotKey};

use super::{FULL, GRACE_PERIOD, desired::Desired, tally::Tally, translations::Translations};
use crate::datapath::{Elements, ServiceMaps, Slot, Stale, Table, slots_from};

/// What has come of each part of a [`Reconciler::sync`].
pub struct SyncOutcome {
    /// The result of the nftables transaction, or `None` if the caller has asked to skip it.
    pub table: Option<io::Result<()>>,
    pub frontends: Vec<(Address, io::Result<()>)>,
    /// The result of deleting the sets and backend ids that are no longer in use.
    pub collection: io::Result<()>,
}

/// A set of backends that no frontend points at any more, and the time at which to delete it.
struct Retired {
    set: SetId,
    slots: u32,
    due: Instant,
}

/// The table is a type parameter so that tests can put one in memory in place of nftables.
pub struct Reconciler<T = Table> {
    maps: ServiceMaps,
    last_generation: u32,
    used_slots: usize,
    retired: VecDeque<Retired>,
    stale: Stale,
    /// This is `None` if the packet path is off.
    pub translations: Option<Translations<T>>,
    pub tally: Tally,
    /// Each frontend that has lost its last backend is added here with true. It is added with false
    /// when it has a backend again or is removed.
    pub outages: Vec<(Address, bool)>,
}

impl<T: Elements> Reconciler<T> {
    /// Takes over whatever the maps hold. Sets that no frontend points at, such as those that a
    /// killed agent left half written, are scheduled for deletion.
    pub fn new(maps: ServiceMaps, mut translations: Option<Translations<T>>) -> io::Result<Self> {
        let mut sets = BTreeMap::<SetId, u32>::new();
        let mut used_slots = 0;
        for key in maps.backends.keys() {
            let key @ SlotKey { set, slot } = key?;
            if let Some(translations) = &mut translations
                && let Some(backend) = maps.backends.get(&key)?.and_then(Slot::backend)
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
            stale: Stale { covers_everything: true, ..Stale::default() },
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

    /// Lists the frontends that the kernel holds.
    pub fn frontends(&self) -> io::Result<Vec<Address>> {
        self.maps.frontends.keys().collect()
    }

    pub fn current(&self, address: &Address) -> io::Result<Option<Desired>> {
        self.maps.frontends.get(address)?.map(|old| self.read(address, &old)).transpose()
    }

    /// Writes a batch of changes to nftables and then to the maps, and deletes what has been unused
    /// for long enough by `now`. A frontend may appear only once, and `None` removes it.
    ///
    /// A failure of one part does not stop the others. If nftables refuses its part, new backends
    /// get no id, so their packets go untagged and reach the backend that the table has for the
    /// frontend.
    pub fn sync(
        &mut self,
        changes: &[(Address, Option<Desired>)],
        writes_table: bool,
        now: Instant,
    ) -> SyncOutcome {
        let mut id_collection = Ok(());
        if let Some(translations) = &mut self.translations {
            // This comes before staging, because a newly staged backend has no users yet.
            id_collection = translations.collect(now);
            for (frontend, desired) in changes {
                translations.stage(*frontend, desired.as_ref());
            }
        }
        // nftables must know each backend before a program can pick that backend from the maps.
        let table = writes_table.then(|| self.commit_translations());
        let apply = |(frontend, desired): &(Address, Option<Desired>)| {
            (*frontend, self.apply(frontend, desired.as_ref()))
        };
        let frontends = changes.iter().map(apply).collect();
        SyncOutcome { table, frontends, collection: self.collect(now).and(id_collection) }
    }

    fn commit_translations(&mut self) -> io::Result<()> {
        if let Some(translations) = &mut self.translations {
            // If the whole table had to be written, flows may have begun while it was missing.
            self.stale.covers_everything |= translations.commit()?;
        }
        Ok(())
    }

    /// Writes one frontend to the maps, and can be called again after an error. A set that does not
    /// fit is written in part. Keeping the old set instead would be unsafe, because its backends'
    /// addresses may be given to other pods.
    pub(super) fn apply(&mut self, address: &Address, desired: Option<&Desired>) -> io::Result<()> {
        let Some(desired) = desired.filter(|desired| desired.slot_count() > self.free_slots())
        else {
            return self.switch(address, desired);
        };
        self.collect(Instant::now() + GRACE_PERIOD)?;
        let current = self.current(address)?;
        let room = self.free_slots() + current.as_ref().map_or(0, Desired::slot_count);
        let room = room.saturating_sub(desired.ranges.len());
        let part = |count| {
            let backends = desired.backends[..count].to_vec();
            Desired { backends, draining: Vec::new(), ..desired.clone() }
        };
        let fitted = part(room.min(desired.backends.len()));
        if fitted.slot_count() > self.free_slots() && current.as_ref() != Some(&fitted) {
            // The old and the new set do not fit at the same time, so the frontend refuses clients
            // for a moment.
            self.switch(address, Some(&part(0)))?;
            self.collect(Instant::now() + GRACE_PERIOD)?;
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

    /// Returns the number of slots in the sets that are in use. It can be a little too low after a
    /// failed write.
    pub fn live_slots(&self) -> usize {
        self.used_slots.saturating_sub(self.retired.iter().map(|set| set.slots as usize).sum())
    }

    fn free_slots(&self) -> usize {
        self.maps.backend_capacity.saturating_sub(self.used_slots)
    }

    /// Returns and clears the frontends at which a socket or a flow may have lost its backend, or
    /// could now get one.
    pub fn take_stale(&mut self) -> Stale {
        std::mem::take(&mut self.stale)
    }

    pub fn next_collection(&self) -> Option<Instant> {
        let of_ids = self.translations.as_ref().and_then(Translations::next_collection);
        self.retired.front().map(|retired| retired.due).into_iter().chain(of_ids).min()
    }

    /// Deletes the replaced sets whose grace period is over by `now`.
    pub(super) fn collect(&mut self, now: Instant) -> io::Result<()> {
        while let Some(&Retired { set, slots, due }) = self.retired.front()
            && due <= now
        {
            for key in (0..slots).map(|slot| SlotKey { set, slot }) {
                let Some(slot) = self.maps.backends.get(&key)? else { continue };
                // An index entry can be found only through its slot, so it is deleted first.
                match slot {
                    Slot::Backend(backend) => {
                        self.maps.members.delete(&MemberKey { set, backend })?
                    }
                    Slot::SourceRange(range) => self.maps.ranges.delete(&(set, range))?,
                }
                self.maps.backends.delete(&key)?;
                self.used_slots = self.used_slots.saturating_sub(1);
                if let (Some(translations), Slot::Backend(backend)) = (&mut self.translations, slot)
                {
                    translations.release(backend);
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
            // An error here is ignored. It only loses a count, and must not make the change look as
            // if it had failed.
            let table = self.translations.as_mut().map(|translations| &mut translations.table);
            let table = table.filter(|_| !address.has_scope(Scope::Host));
            old.connections +=
                table.and_then(|table| table.take_connections(address).ok()).unwrap_or(0);
            self.tally.close(
                address,
                &old,
                desired.is_some_and(|new| new.service_port == old.service_port),
            );
            let has_no_backend = desired.is_some_and(|new| new.backends.is_empty());
            if has_no_backend != (old.count == 0) {
                self.outages.push((*address, has_no_backend));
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
        // A sweep walks all of conntrack, so it is requested only if a flow can be stale. A SYN
        // that nftables has refused leaves no entry, so a new TCP frontend in the Service range
        // needs none.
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
        let read = |slots: std::ops::Range<u32>| -> io::Result<Vec<Slot>> {
            slots
                .filter_map(|slot| self.maps.backends.get(&SlotKey { set, slot }).transpose())
                .collect()
        };
        let draining = slots_from(&*self.maps.backends, set, frontend.slots());
        let draining: Vec<_> = draining.collect::<io::Result<_>>()?;
        Ok(Desired {
            draining: draining.into_iter().filter_map(Slot::backend).collect(),
            service_port: frontend.service_port,
            affinity_seconds: frontend.affinity_seconds,
            backends: read(0..frontend.count)?.into_iter().filter_map(Slot::backend).collect(),
            ranges: read(frontend.count..frontend.slots())?
                .into_iter()
                .filter_map(Slot::source_range)
                .collect(),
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
        let needs_members = desired.affinity_seconds != 0 || address.has_protocol(Protocol::Udp);
        let mut write_set = || {
            for (index, slot) in (0..).zip(desired.slots()) {
                self.maps.backends.put(&SlotKey { set, slot: index }, &slot)?;
                self.used_slots += 1;
                match slot {
                    Slot::SourceRange(range) => self.maps.ranges.put(&(set, range), &index)?,
                    Slot::Backend(backend) => {
                        self.translations.iter_mut().for_each(|ids| _ = ids.hold(backend));
                        if needs_members {
                            self.maps.members.put(&MemberKey { set, backend }, &index)?;
                        }
                    }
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
        write_set().inspect_err(|_| self.retire(set, desired.slot_count() as u32))
    }

    fn retire(&mut self, set: SetId, slots: u32) {
        if slots > 0 {
            self.retired.push_back(Retired { set, slots, due: Instant::now() + GRACE_PERIOD });
        }
    }
}
