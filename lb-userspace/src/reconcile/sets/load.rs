//! Takes over the sets that the previous agent has left in the maps.

use std::{
    collections::{HashMap, VecDeque},
    hash::RandomState,
    io,
};

use lb_common::{Address, Frontend, MemberKey, Membership, SetId, SlotKey};

use super::{BackendIds, Set, Sets};
use crate::{
    datapath::SetMaps,
    reconcile::{
        desired::Backends,
        share_tables::{Recipe, ShareTables},
    },
};

/// Everything that the maps say about one set.
#[derive(Default)]
struct Found {
    slots: Vec<(u32, Address)>,
    active_members: Vec<Address>,
    draining_members: Vec<Address>,
    /// These are among the draining members too.
    paused_members: Vec<Address>,
    /// For each frontend that points at the set: its number of backends, its Service port, whether
    /// it needs members, and its share table.
    users: Vec<(u32, u64, bool, SetId)>,
}

impl Sets {
    /// Sets that no frontend points at, such as those that a killed agent has left half written,
    /// are scheduled for deletion. Sets that it was changing in place stay in use until their
    /// frontends are switched to new ones.
    pub fn load(
        maps: SetMaps,
        tables: ShareTables,
        frontends: &[(Address, Frontend)],
        ids: &mut impl BackendIds,
    ) -> io::Result<Self> {
        let mut found = HashMap::<SetId, Found>::new();
        maps.backends.scan(&mut |SlotKey { set, slot }, checked| {
            found.entry(set).or_default().slots.push((slot, checked.backend));
        })?;
        maps.members.scan(&mut |MemberKey { set, backend }, membership| {
            let found = found.entry(set).or_default();
            match membership == Membership::Active as u32 {
                true => found.active_members.push(backend),
                false => found.draining_members.push(backend),
            }
            found
                .paused_members
                .extend((membership == Membership::Paused as u32).then_some(backend));
        })?;
        for (address, entry) in frontends {
            let needs_members = Backends::are_remembered(address, entry.affinity_seconds);
            let user = (entry.count, entry.service_port, needs_members, entry.share_table);
            found.entry(entry.set).or_default().users.push(user);
        }
        let mut sets = Self {
            maps,
            tables,
            sets: HashMap::with_capacity(found.len()),
            by_hash: HashMap::with_capacity(found.len()),
            hasher: RandomState::new(),
            last_id: found.keys().max().copied().unwrap_or_default(),
            used: 0,
            retired: VecDeque::new(),
        };
        let mut found = Vec::from_iter(found);
        found.sort_unstable_by_key(|&(id, _)| id);
        for (id, found) in found {
            let (mut set, mut is_whole) = found.into_set();
            let recipe = sets.tables.recipe(set.share_table);
            let contents = set.contents(recipe);
            // The agent may have changed the slots, and not yet switched to their new table.
            is_whole &= set.share_table == 0
                || recipe.is_some() && Recipe::new(&contents, set.active()).as_ref() == recipe;
            set.share_table = if is_whole { set.share_table } else { 0 };
            sets.tables.add_user(set.share_table);
            set.backends.iter().chain(&set.leftovers).for_each(|&backend| ids.hold(backend));
            sets.used += set.size();
            let users = set.users;
            sets.sets.insert(id, set);
            if users == 0 {
                sets.retire(id);
            } else if is_whole {
                sets.note_hash(id, &contents);
            }
        }
        Ok(sets)
    }
}

impl Found {
    /// Also returns whether the slots, the members and the users all agree.
    fn into_set(mut self) -> (Set, bool) {
        self.slots.sort_unstable();
        self.active_members.sort_unstable();
        self.draining_members.sort_unstable();
        self.paused_members.sort_unstable();
        let user @ (count, service_port, needs_members, share_table) =
            self.users.iter().min().copied().unwrap_or_default();
        let (in_use, beyond) = self.slots.split_at(self.slots.partition_point(|s| s.0 < count));
        let mut backends = Vec::from_iter(in_use.iter().map(|&(_, backend)| backend));
        let mut distinct = backends.clone();
        distinct.sort_unstable();
        distinct.dedup();
        let has_a_slot = |backend: &Address| distinct.binary_search(backend).is_ok();
        let has_members = !self.active_members.is_empty() || !self.draining_members.is_empty();
        let members_agree = match needs_members {
            true => self.active_members == distinct,
            false => !has_members,
        };
        let is_whole = self.users.iter().all(|other| *other == user)
            && [distinct.len(), self.slots.len()] == [count as usize; 2]
            && members_agree;

        let mut leftovers = Vec::from_iter(beyond.iter().map(|&(_, backend)| backend));
        leftovers.extend(self.active_members.iter().filter(|backend| !has_a_slot(backend)));
        if !is_whole {
            // A backend that was being moved to another slot is listed twice.
            leftovers.extend(backends.iter().skip(distinct.len()));
            backends.clone_from(&distinct);
        }
        let active = backends.len() as u32;
        backends.extend(self.draining_members.iter().filter(|backend| !has_a_slot(backend)));
        let set = Set {
            service_port,
            has_members: has_members || needs_members,
            backends,
            active,
            paused: self.paused_members.into_iter().filter(|b| !has_a_slot(b)).collect(),
            share_table,
            end_of_slots: self.slots.last().map_or(0, |&(slot, _)| slot.saturating_add(1)),
            leftovers,
            users: self.users.len() as u32,
            hash: None,
        };
        (set, is_whole)
    }
}
