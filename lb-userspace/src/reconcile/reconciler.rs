//! Writes frontends to the kernel, in an order in which no packet can reach a wrong backend.
//!
//! Frontends that want the same backends are written together. First `sets` provides a set with
//! those backends, and then each frontend is switched to it with one update. A set that has lost
//! its last frontend is deleted later.

use std::{
    collections::{HashMap, HashSet},
    io,
    rc::Rc,
    time::Instant,
};

use lb_common::{Address, CheckedBackend, Counts, Frontend, Protocol, Scope, SetId};

use super::{
    FULL, GRACE_PERIOD,
    desired::{Backends, Desired},
    groups::{Group, group_by_backends},
    range_sets::RangeSets,
    sets::Sets,
    share_tables::ShareTables,
    tally::Tally,
    translations::Translations,
};
use crate::datapath::{Elements, PinnedStore, ScanMap, ServiceMaps, Stale, Table};

/// What has come of each part of a [`Reconciler::sync`].
pub struct SyncOutcome {
    /// The result of the nftables transaction, or `None` if the caller has asked to skip it.
    pub table: Option<io::Result<()>>,
    pub frontends: Vec<(Address, io::Result<()>)>,
    /// The result of deleting the sets and backend ids that are no longer in use.
    pub collection: io::Result<()>,
}

/// One frontend that is to be written, with its entry in the kernel.
struct Target<'a> {
    address: Address,
    desired: &'a Desired,
    old: Option<Frontend>,
}

/// What decides whether a UDP flow to a frontend is translated at all.
#[derive(PartialEq)]
struct Usage {
    has_backends: bool,
    is_only_for_outside: bool,
}

impl Usage {
    fn new(count: usize, flags: u8) -> Self {
        Self { has_backends: count > 0, is_only_for_outside: flags & Frontend::ONLY_OUTSIDE != 0 }
    }
}

/// The table is a type parameter so that tests can put one in memory in place of nftables.
pub struct Reconciler<T = Table> {
    frontends: Box<dyn ScanMap<Address, Frontend>>,
    sets: Sets,
    range_sets: RangeSets,
    stale: Stale,
    /// The frontends whose count has been taken from nftables since their last sweep, so that the
    /// table no longer shows that they have had a connection.
    taken_counts: HashSet<Address>,
    /// This is `None` if the packet path is off.
    pub translations: Option<Translations<T>>,
    pub tally: Tally,
    /// Each frontend that has lost its last backend is added here with true. It is added with false
    /// when it has a backend again or is removed.
    pub outages: Vec<(Address, bool)>,
}

impl<T: Elements> Reconciler<T> {
    /// Takes over whatever the maps hold.
    pub fn new(maps: ServiceMaps, mut translations: Option<Translations<T>>) -> io::Result<Self> {
        let mut entries = Vec::new();
        maps.frontends.scan(&mut |address, entry| entries.push((address, entry)))?;
        let tables = ShareTables::load(maps.shares, entries.iter().map(|(_, entry)| entry))?;
        Ok(Self {
            frontends: maps.frontends,
            sets: Sets::load(maps.sets, tables, &entries, &mut translations)?,
            range_sets: RangeSets::load(maps.ranges, &entries)?,
            stale: Stale { covers_everything: true, ..Stale::default() },
            taken_counts: HashSet::new(),
            translations,
            tally: Tally::default(),
            outages: Vec::new(),
        })
    }

    /// Goes on from the counts that the previous agent has left in `store`, and keeps them there.
    pub fn with_tally(self, store: PinnedStore<Address, Counts>) -> io::Result<Self> {
        Ok(Self { tally: Tally::load(store, &*self.frontends)?, ..self })
    }

    /// Lists the frontends that the kernel holds.
    pub fn frontends(&self) -> io::Result<Vec<Address>> {
        self.frontends.keys().collect()
    }

    pub fn current(&self, address: &Address) -> io::Result<Option<Desired>> {
        self.current_among(address, &mut HashMap::new())
    }

    /// Works like [`Self::current`], but shares the backends of a set that has been read before.
    pub(super) fn current_among(
        &self,
        address: &Address,
        read: &mut HashMap<SetId, Rc<Backends>>,
    ) -> io::Result<Option<Desired>> {
        let mut backends =
            |set| read.entry(set).or_insert_with(|| self.sets.contents(set).into()).clone();
        Ok(self.frontends.get(address)?.map(|entry| Desired {
            backends: backends(entry.set),
            ranges: self.range_sets.ranges(entry.range_set).into(),
            affinity_seconds: entry.affinity_seconds,
            flags: entry.flags,
            tier: entry.tier,
            tier_percentages: entry.tier_percentages,
            outside_pool: entry.outside_pool,
        }))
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
        let (groups, mut id_collection) = (group_by_backends(changes), Ok(()));
        if let Some(translations) = &mut self.translations {
            // This comes before staging, because a newly staged backend has no users yet.
            id_collection = translations.collect(now);
            for group in &groups {
                translations.stage(group);
            }
        }
        // nftables must know each backend before a program can pick that backend from the maps.
        let table = writes_table.then(|| self.commit_translations());
        let mut frontends = Vec::with_capacity(changes.len());
        groups.iter().for_each(|group| frontends.extend(self.apply(group)));
        SyncOutcome { table, frontends, collection: self.collect(now).and(id_collection) }
    }

    fn commit_translations(&mut self) -> io::Result<()> {
        if let Some(translations) = &mut self.translations {
            // If the whole table had to be written, flows may have begun while it was missing.
            self.stale.covers_everything |= translations.commit()?;
        }
        Ok(())
    }

    /// Writes one group to the maps, and can be called again after an error.
    fn apply(&mut self, group: &Group) -> Vec<(Address, io::Result<()>)> {
        let (backends, frontends) = match group {
            Group::Removal(address) => return vec![(*address, self.remove(address))],
            Group::Sharing(backends, frontends) => (*backends, frontends),
        };
        let (mut targets, mut outcomes) = (Vec::new(), Vec::new());
        for &(address, desired) in frontends {
            match self.frontends.get(&address) {
                Ok(old) => targets.push(Target { address, desired, old }),
                Err(error) => outcomes.push((address, Err(error))),
            }
        }
        let written = self.write_what_fits(backends, &mut targets);
        outcomes.extend(targets.iter().map(|target| target.address).zip(written));
        outcomes
    }

    /// A set that does not fit is written in part. Keeping the old set instead would be unsafe,
    /// because its backends' addresses may be given to other pods.
    fn write_what_fits(&mut self, new: &Backends, targets: &mut [Target]) -> Vec<io::Result<()>> {
        if !self.makes_room_for_table(new) {
            self.write_what_fits(&new.without_table(), targets);
            let error = io::Error::new(FULL, "no room for its shares; raise --max-backends");
            return for_each_target(targets, &error);
        }
        if let Some(outcomes) = self.write(new, targets) {
            return outcomes;
        }
        // If the deletion fails, there is less room, and the next pass deletes the rest.
        let _ = self.collect(Instant::now() + GRACE_PERIOD);
        let replaced = self.sets_used_only_by(targets).into_iter().map(|set| self.sets.size(set));
        let room = self.sets.room() + replaced.sum::<usize>();
        let fitted = &if new.size() <= room { new.clone() } else { new.truncated(room) };
        let mut outcomes = self.write(fitted, targets).or_else(|| {
            // The old and the new set do not fit at the same time, so the frontends refuse clients
            // for a moment.
            self.write(&new.truncated(0), targets);
            let _ = self.collect(Instant::now() + GRACE_PERIOD);
            self.write(fitted, targets)
        });
        let count = new.active.len();
        let message = format!("only {room} of {count} backends fit; raise --max-backends");
        outcomes
            .take_if(|_| fitted.active.len() == count)
            .unwrap_or_else(|| for_each_target(targets, &io::Error::new(FULL, message)))
    }

    fn makes_room_for_table(&mut self, new: &Backends) -> bool {
        let fits = |sets: &Sets| new.chunks() <= sets.tables.room();
        fits(&self.sets) || self.sets.find(new).is_some() || {
            // If the deletion fails, there is less room, and the next pass deletes the rest.
            let _ = self.sets.tables.collect(Instant::now() + GRACE_PERIOD);
            fits(&self.sets)
        }
    }

    /// Points the targets at a set with these backends. Returns `None`, and changes nothing, if
    /// there is no room for the set.
    fn write(&mut self, new: &Backends, targets: &mut [Target]) -> Option<Vec<io::Result<()>>> {
        // This is worked out first, because a change in place overwrites the old backends.
        let mut keeps_all = HashMap::new();
        for old in targets.iter().filter_map(|target| target.old) {
            keeps_all.entry(old.set).or_insert_with(|| self.sets.is_within(old.set, new));
        }
        let existing = self.sets.find(new);
        let set = match existing {
            Some(set) => Ok(set),
            None => self.change_or_create_set(new, targets)?,
        };
        for Target { address, old, desired } in &*targets {
            let loses_a_backend = old.is_some_and(|old| !keeps_all[&old.set]);
            let usage = Usage::new(new.active.len(), desired.flags);
            self.note_stale_flows(address, old.as_ref(), loses_a_backend, Some(usage));
        }
        let set = match set {
            Ok(set) => set,
            Err(error) => return Some(for_each_target(targets, &error)),
        };
        let outcomes = Vec::from_iter(targets.iter_mut().map(|one| self.switch(one, set, new)));
        if existing.is_none()
            && let Err(error) = self.sets.finish(set, new, &mut self.translations)
        {
            return Some(for_each_target(targets, &error));
        }
        Some(outcomes)
    }

    fn change_or_create_set(
        &mut self,
        new: &Backends,
        targets: &[Target],
    ) -> Option<io::Result<SetId>> {
        for set in self.sets_used_only_by(targets) {
            if let Some(outcome) = self.sets.change(set, new, &mut self.translations) {
                return Some(outcome.map(|()| set));
            }
        }
        (new.size() <= self.sets.room()).then(|| self.sets.create(new, &mut self.translations))
    }

    /// The sets that no other frontend points at, and that can therefore be changed or deleted.
    fn sets_used_only_by(&self, targets: &[Target]) -> Vec<SetId> {
        let mut sets = Vec::from_iter(targets.iter().filter_map(|target| Some(target.old?.set)));
        sets.sort_unstable();
        let runs = sets.chunk_by(|a, b| a == b);
        runs.filter(|run| run.len() == self.sets.users(run[0]) as usize).map(|run| run[0]).collect()
    }

    fn switch(&mut self, target: &mut Target, set: SetId, backends: &Backends) -> io::Result<()> {
        let Target { address, desired, old } = *target;
        let range_set = self.range_sets.acquire(&desired.ranges).or_else(|_| {
            self.range_sets.collect(Instant::now() + GRACE_PERIOD)?;
            self.range_sets.acquire(&desired.ranges)
        })?;
        let mut new = entry(&address, desired, (set, backends), range_set);
        new.share_table = self.sets.share_table(set);
        // The connection count carries over if the Service port is the same, and its connections
        // are still divided among tiers and destinations in the same way.
        let counted = old
            .filter(|old| old.service_port == new.service_port && Tally::counts_alike(old, &new));
        new.connections = counted.map_or(0, |old| old.connections);
        if old != Some(new) {
            // The change goes live with this one update.
            self.frontends.put(&address, &new).map_err(|error| {
                self.range_sets.release(range_set);
                match error.kind() {
                    io::ErrorKind::ArgumentListTooLong => {
                        io::Error::new(FULL, "no room; raise --max-frontends")
                    }
                    _ => error,
                }
            })?;
        }
        self.sets.add_user(&new);
        if let Some(old) = target.old.replace(new) {
            self.release(&address, &old, Some(&new));
        }
        Ok(())
    }

    fn remove(&mut self, address: &Address) -> io::Result<()> {
        let Some(old) = self.frontends.get(address)? else { return Ok(()) };
        self.frontends.delete(address)?;
        self.note_stale_flows(address, Some(&old), self.sets.size(old.set) > 0, None);
        self.release(address, &old, None);
        Ok(())
    }

    /// Does the bookkeeping for an entry that has been replaced or removed.
    fn release(&mut self, address: &Address, old: &Frontend, new: Option<&Frontend>) {
        self.sets.remove_user(old);
        self.range_sets.release(old.range_set);
        let has_no_backend = new.is_some_and(|new| new.count == 0);
        if has_no_backend != (old.count == 0) {
            self.outages.push((*address, has_no_backend));
        }
        let is_same_service = new.is_some_and(|new| new.service_port == old.service_port);
        if !is_same_service || new.is_some_and(|new| !Tally::counts_alike(old, new)) {
            // An error here is ignored. It only loses a count, and must not make the change look as
            // if it had failed.
            let table = self.translations.as_mut().map(|translations| &mut translations.table);
            let table = table.filter(|_| !address.has_scope(Scope::Host));
            let by_packets = table.and_then(|table| table.take_connections(address).ok());
            if new.is_none() {
                self.taken_counts.remove(address);
            } else if by_packets > Some(0) {
                self.taken_counts.insert(*address);
            }
            let connections = old.connections + by_packets.unwrap_or(0);
            self.tally.close(address, &Frontend { connections, ..*old }, is_same_service);
        }
    }

    /// A sweep walks all of conntrack, so it is requested only if a flow can be stale.
    fn note_stale_flows(
        &mut self,
        address: &Address,
        old: Option<&Frontend>,
        loses_a_backend: bool,
        new: Option<Usage>,
    ) {
        let is_udp = address.has_protocol(Protocol::Udp);
        let has_new_use = match old {
            Some(old) => is_udp && Some(Usage::new(old.count as usize, old.flags)) != new,
            // A SYN that nftables has refused leaves no entry, so a new TCP frontend in the Service
            // range needs no sweep.
            None => is_udp || !self.translations.as_ref().is_some_and(|t| t.refuses(address)),
        };
        // For TCP, only the conntrack entry of a recent SYN can be stale. Connections through the
        // socket hooks have no DNAT entry at all.
        if has_new_use || loses_a_backend && (is_udp || self.may_have_connections(address)) {
            let frontend = address.with_scope(Scope::Inside);
            self.taken_counts.remove(address);
            self.stale.frontends.insert(frontend);
            self.stale.with_new_use.extend(has_new_use.then_some(frontend));
        }
    }

    fn may_have_connections(&self, address: &Address) -> bool {
        let table = self.translations.as_ref().map(|translations| &translations.table);
        self.taken_counts.contains(address)
            || table.is_none_or(|table| table.has_connections(address).unwrap_or(true))
    }

    /// The number of backends and source ranges in the sets that are in use.
    pub fn live_slots(&self) -> usize {
        self.sets.live_size() + self.range_sets.live_size()
    }

    /// The number of chunks in the share tables that are in use.
    pub fn live_chunks(&self) -> usize {
        self.sets.tables.live_size()
    }

    /// Returns and clears the frontends at which a socket or a flow may have lost its backend, or
    /// could now get one.
    pub fn take_stale(&mut self) -> Stale {
        std::mem::take(&mut self.stale)
    }

    pub fn next_collection(&self) -> Option<Instant> {
        let of_ids = self.translations.as_ref().and_then(Translations::next_collection);
        let all = [self.sets.next_collection(), self.range_sets.next_collection(), of_ids];
        all.into_iter().flatten().min()
    }

    /// Deletes the replaced sets whose grace period is over by `now`.
    pub(super) fn collect(&mut self, now: Instant) -> io::Result<()> {
        self.sets.collect(now, &mut self.translations).and(self.range_sets.collect(now))
    }
}

fn entry(
    address: &Address,
    desired: &Desired,
    (set, backends): (SetId, &Backends),
    range_set: SetId,
) -> Frontend {
    let mut copies = [CheckedBackend::default(); Frontend::COPIES];
    if backends.active.len() <= Frontend::COPIES {
        let checked = backends.active.iter().map(|backend| CheckedBackend::new(set, backend));
        copies.iter_mut().zip(checked).for_each(|(copy, checked)| *copy = checked);
    }
    Frontend {
        service_port: backends.service_port,
        connections: 0,
        set,
        range_set,
        seal: Frontend::checksum(address, set, range_set),
        count: backends.active.len() as u32,
        affinity_seconds: desired.affinity_seconds,
        ranges: desired.ranges.len().try_into().unwrap_or(u16::MAX),
        flags: desired.flags,
        tier: desired.tier,
        share_table: 0,
        is_hashed: backends.is_hashed.into(),
        copies,
        tier_percentages: desired.tier_percentages,
        outside_pool: desired.outside_pool,
    }
}

fn for_each_target(targets: &[Target], error: &io::Error) -> Vec<io::Result<()>> {
    targets.iter().map(|_| Err(io::Error::new(error.kind(), error.to_string()))).collect()
}
