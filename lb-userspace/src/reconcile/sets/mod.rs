//! The sets of backends in the kernel, each of which is shared by all frontends that need it.
//!
//! A small set never changes, so a change writes a new one. A large set is changed in place, which
//! takes a few writes for each backend that has come or gone. `slots` works out which writes, and
//! `load` takes over the previous agent's sets.

mod load;
mod slots;

use std::{
    collections::{HashMap, VecDeque},
    hash::{BuildHasher, RandomState},
    io,
    time::Instant,
};

use lb_common::{Address, CheckedBackend, Frontend, MemberKey, Membership, SetId, SlotKey};

use slots::{Arrangement, Search, arrange};

use super::{
    GRACE_PERIOD,
    desired::Backends,
    share_tables::{Recipe, ShareTables},
};
use crate::{datapath::SetMaps, plan::sort_with_shares};

/// Keeps each backend's id for as long as some set may lead to that backend.
pub trait BackendIds {
    fn hold(&mut self, backend: Address);
    fn release(&mut self, backend: Address);
}

#[derive(Default)]
struct Set {
    service_port: u64,
    has_members: bool,
    /// The active backends in the order of their slots, and then the draining ones.
    backends: Vec<Address>,
    active: u32,
    /// The draining backends whose membership is [`Membership::Paused`], in sorted order.
    paused: Box<[Address]>,
    /// The table whose recipe gives the slots their shares, or zero.
    share_table: SetId,
    /// The kernel has no slot of this set with this number or a higher one.
    end_of_slots: u32,
    /// The backends that are not in the set, but that the kernel may still have in it.
    leftovers: Vec<Address>,
    /// The number of frontends that point at the set.
    users: u32,
    /// The hash of the set's [`Backends`]. It is `None` after a failed write, when the kernel may
    /// hold a mixture of two versions. Such a set gets no new users and no further change.
    hash: Option<u64>,
}

impl Set {
    fn active(&self) -> &[Address] {
        &self.backends[..self.active as usize]
    }

    fn draining(&self) -> &[Address] {
        &self.backends[self.active as usize..]
    }

    fn size(&self) -> usize {
        self.backends.len() + self.leftovers.len()
    }

    fn contents(&self, recipe: Option<&Recipe>) -> Backends {
        let (mut active, draining) = (self.active().to_vec(), self.draining().to_vec());
        let shares = sort_with_shares(&mut active, recipe.map_or(&[], |recipe| &recipe.shares));
        Backends {
            service_port: self.service_port,
            needs_members: self.has_members,
            active,
            shares,
            is_hashed: recipe.is_some_and(Recipe::is_hashed),
            draining,
            paused: self.paused.to_vec(),
        }
    }
}

pub struct Sets {
    maps: SetMaps,
    pub tables: ShareTables,
    sets: HashMap<SetId, Set>,
    by_hash: HashMap<u64, SetId>,
    hasher: RandomState,
    last_id: SetId,
    /// The sum of the sizes of all sets, including the retired ones.
    used: usize,
    /// The sets that no frontend points at any more, each with the time at which to delete it.
    retired: VecDeque<(SetId, Instant)>,
}

impl Sets {
    pub fn contents(&self, id: SetId) -> Backends {
        let contents = |set: &Set| set.contents(self.tables.recipe(set.share_table));
        self.sets.get(&id).map(contents).unwrap_or_default()
    }

    pub fn share_table(&self, id: SetId) -> SetId {
        self.sets.get(&id).map_or(0, |set| set.share_table)
    }

    pub fn users(&self, id: SetId) -> u32 {
        self.sets.get(&id).map_or(0, |set| set.users)
    }

    pub fn size(&self, id: SetId) -> usize {
        self.sets.get(&id).map_or(0, Set::size)
    }

    /// The number of further backends that fit in the maps.
    pub fn room(&self) -> usize {
        self.maps.capacity.saturating_sub(self.used)
    }

    /// The sum of the sizes of the sets that are in use.
    pub fn live_size(&self) -> usize {
        self.used - self.retired.iter().map(|&(id, _)| self.size(id)).sum::<usize>()
    }

    /// Whether every backend that the set can lead to is also in `new`.
    pub fn is_within(&self, id: SetId, new: &Backends) -> bool {
        self.sets.get(&id).is_none_or(|set| {
            let mut active = Search::new(&new.active);
            let mut all = set.backends.iter().chain(&set.leftovers);
            all.all(|backend| active.position(backend).is_some() || new.contains(backend))
        })
    }

    /// Returns a set in use that holds exactly these backends.
    pub fn find(&self, wanted: &Backends) -> Option<SetId> {
        let id = *self.by_hash.get(&self.hasher.hash_one(wanted))?;
        (self.contents(id) == *wanted).then_some(id)
    }

    /// Writes a new set. Call [`Self::finish`] once its frontends point at it.
    pub fn create(&mut self, new: &Backends, ids: &mut impl BackendIds) -> io::Result<SetId> {
        let id = next_free_id(&mut self.last_id, |id| self.sets.contains_key(id));
        let set = Set {
            service_port: new.service_port,
            has_members: new.needs_members,
            ..Set::default()
        };
        self.sets.insert(id, set);
        self.write(id, new, ids).inspect_err(|_| self.retire(id))?;
        Ok(id)
    }

    /// Turns a large set into `new` in place, or returns `None` if that is not possible. Every user
    /// of the set must want this change. Call [`Self::finish`] once they all have the new count.
    pub fn change(
        &mut self,
        id: SetId,
        new: &Backends,
        ids: &mut impl BackendIds,
    ) -> Option<io::Result<()>> {
        let set = self.sets.get(&id)?;
        let may_fit = new.size() <= self.room() || {
            let kept = set.backends.iter().filter(|backend| new.contains(backend)).count();
            new.size() - kept <= self.room()
        };
        let is_possible = set.hash.is_some()
            && (set.service_port, set.has_members) == (new.service_port, new.needs_members)
            && set.active().len().min(new.active.len()) > Frontend::COPIES
            && may_fit;
        is_possible.then(|| self.write(id, new, ids))
    }

    /// Writes the difference between a set and `new`. At every instant, each slot below the old
    /// count holds a backend of the old or the new version.
    fn write(&mut self, id: SetId, new: &Backends, ids: &mut impl BackendIds) -> io::Result<()> {
        self.forget_hash(id);
        let (maps, set) = (&mut self.maps, self.sets.entry(id).or_default());
        let Arrangement { slots, activated, mut removed } = arrange(set.active(), &new.active);
        // Each frontend keeps the old table alive until it is switched.
        let share_table = self.tables.acquire(Recipe::new(new, &slots))?;
        self.tables.release(std::mem::replace(&mut set.share_table, share_table));
        let was_draining = |backend: &Address| set.draining().binary_search(backend).is_ok();
        let drained = Vec::from_iter(new.draining.iter().copied().filter(|b| !was_draining(b)));
        removed.extend(set.draining().iter().filter(|b| new.draining.binary_search(b).is_err()));

        // Until the last write has succeeded, the additions count as leftovers.
        set.leftovers = [&activated[..], &drained].concat();
        set.leftovers.iter().for_each(|&backend| ids.hold(backend));
        set.end_of_slots = set.end_of_slots.max(slots.len() as u32);
        self.used += set.leftovers.len();
        let mut put_members = |backends: &[Address], membership| {
            let mut keys = backends.iter().map(|&backend| MemberKey { set: id, backend });
            keys.try_for_each(|key| maps.members.put(&key, &(membership as u32)))
        };
        if set.has_members {
            put_members(&activated, Membership::Active)?;
            for backend in &new.draining {
                let [was_paused, is_paused] =
                    [&set.paused, &new.paused[..]].map(|list| list.binary_search(backend).is_ok());
                if was_paused != is_paused || drained.binary_search(backend).is_ok() {
                    let membership =
                        if is_paused { Membership::Paused } else { Membership::Draining };
                    put_members(&[*backend], membership)?;
                }
            }
        }
        for (slot, backend) in (0..).zip(&slots) {
            if set.active().get(slot as usize) != Some(backend) {
                maps.backends.put(&SlotKey { set: id, slot }, &CheckedBackend::new(id, backend))?;
            }
        }
        (set.active, set.paused) = (slots.len() as u32, new.paused[..].into());
        (set.backends, set.leftovers) = ([&slots[..], &new.draining].concat(), removed);
        Ok(())
    }

    /// Ends a [`Self::create`] or a [`Self::change`]. It deletes what the change has left behind,
    /// and lets further frontends find the set. A frontend whose write has failed still has its old
    /// count, so until the retry some of its picks find no slot. That is better than a stale
    /// backend.
    pub fn finish(
        &mut self,
        id: SetId,
        new: &Backends,
        ids: &mut impl BackendIds,
    ) -> io::Result<()> {
        if self.users(id) == 0 {
            self.retire(id);
            return Ok(());
        }
        self.delete_leftovers(id, |backend| new.contains(backend), ids)?;
        self.note_hash(id, new);
        Ok(())
    }

    /// Deletes the slots beyond the active backends, and then the leftovers. A backend that has
    /// moved between active and draining is a leftover too, and `is_kept` saves its membership.
    fn delete_leftovers(
        &mut self,
        id: SetId,
        is_kept: impl Fn(&Address) -> bool,
        ids: &mut impl BackendIds,
    ) -> io::Result<()> {
        let Some(set) = self.sets.get_mut(&id) else { return Ok(()) };
        while set.end_of_slots > set.active {
            self.maps.backends.delete(&SlotKey { set: id, slot: set.end_of_slots - 1 })?;
            set.end_of_slots -= 1;
        }
        while let Some(&backend) = set.leftovers.last() {
            if set.has_members && !is_kept(&backend) {
                self.maps.members.delete(&MemberKey { set: id, backend })?;
            }
            ids.release(backend);
            set.leftovers.pop();
            self.used -= 1;
        }
        set.leftovers = Vec::new();
        Ok(())
    }

    fn note_hash(&mut self, id: SetId, contents: &Backends) {
        let hash = self.hasher.hash_one(contents);
        self.by_hash.insert(hash, id);
        self.sets.entry(id).and_modify(|set| set.hash = Some(hash));
    }

    fn forget_hash(&mut self, id: SetId) {
        if let Some(hash) = self.sets.get_mut(&id).and_then(|set| set.hash.take())
            && self.by_hash.get(&hash) == Some(&id)
        {
            self.by_hash.remove(&hash);
        }
    }

    pub fn add_user(&mut self, user: &Frontend) {
        self.sets.entry(user.set).and_modify(|set| set.users += 1);
        self.tables.add_user(user.share_table);
    }

    pub fn remove_user(&mut self, &Frontend { set: id, share_table, .. }: &Frontend) {
        self.tables.release(share_table);
        let Some(set) = self.sets.get_mut(&id) else { return };
        set.users = set.users.saturating_sub(1);
        if set.users == 0 {
            self.retire(id);
        }
    }

    fn retire(&mut self, id: SetId) {
        self.forget_hash(id);
        if let Some(set) = self.sets.get_mut(&id) {
            self.tables.release(std::mem::take(&mut set.share_table));
        }
        match self.size(id) {
            0 => _ = self.sets.remove(&id),
            _ => self.retired.push_back((id, Instant::now() + GRACE_PERIOD)),
        }
    }

    pub fn next_collection(&self) -> Option<Instant> {
        let of_sets = self.retired.front().map(|&(_, due)| due);
        of_sets.into_iter().chain(self.tables.next_collection()).min()
    }

    /// Deletes the retired sets and tables whose grace period is over by `now`.
    pub fn collect(&mut self, now: Instant, ids: &mut impl BackendIds) -> io::Result<()> {
        while let Some(&(id, due)) = self.retired.front()
            && due <= now
        {
            if let Some(set) = self.sets.get_mut(&id) {
                set.leftovers.append(&mut set.backends);
                set.active = 0;
            }
            self.delete_leftovers(id, |_| false, ids)?;
            self.sets.remove(&id);
            self.retired.pop_front();
        }
        self.tables.collect(now)
    }
}

/// Counts on from `last` to the next id that is not in use. Zero stands for no set.
pub(super) fn next_free_id(last: &mut SetId, is_used: impl Fn(&SetId) -> bool) -> SetId {
    loop {
        *last = last.wrapping_add(1);
        if *last != 0 && !is_used(last) {
            return *last;
        }
    }
}
