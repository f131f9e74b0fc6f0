//! Gives each backend the id by which TC names it to nftables.
//!
//! An id is added to the table before any program can put it into a tag, and it stays there until
//! no program can.

use std::{
    collections::{BTreeSet, HashMap, VecDeque, hash_map::Entry},
    io,
    time::Instant,
};

use lb_common::{Address, Tag, Verdict};

use super::Pending;
use crate::{
    datapath::{Element, WriteMap},
    reconcile::GRACE_PERIOD,
};

struct Backend {
    id: u32,
    /// The number of sets, and of elements in the `untagged` maps, that lead to this backend.
    users: u32,
    /// The end of the grace period that began when the backend last lost a user.
    keep_until: Option<Instant>,
}

pub struct Ids {
    /// The `backend_ids` map, from which TC reads the ids.
    map: Box<dyn WriteMap<Address, u32>>,
    /// Every backend of a changed set is looked up here, so this map has a faster hasher.
    backends: HashMap<Address, Backend, foldhash::fast::RandomState>,
    by_id: HashMap<u32, Address>,
    last_id: u32,
    /// The backends whose ids have yet to be written to `backend_ids`.
    unpublished: Vec<Address>,
    /// The backends that may have lost their last user, each with the time at which to check.
    unused: VecDeque<(Address, Instant)>,
}

impl Ids {
    pub fn new(map: Box<dyn WriteMap<Address, u32>>, inherited: HashMap<Address, u32>) -> Self {
        Self {
            map,
            backends: inherited
                .iter()
                .map(|(&b, &id)| (b, Backend { id, users: 0, keep_until: None }))
                .collect(),
            by_id: inherited.iter().map(|(&backend, &id)| (id, backend)).collect(),
            // A random start makes it very unlikely that an id which the previous agent has just
            // released is reused soon.
            last_id: fastrand::u32(..=Tag::TARGET_MASK),
            unpublished: BTreeSet::from_iter(inherited.into_keys()).into_iter().collect(),
            unused: VecDeque::new(),
        }
    }

    pub fn backend_with(&self, id: u32) -> Option<Address> {
        self.by_id.get(&id).copied()
    }

    pub fn elements(&self) -> impl Iterator<Item = Element> {
        self.by_id.iter().flat_map(|(&id, &backend)| elements_of(id, backend))
    }

    /// Gives the backend an id if it has none. Ids are handed out in sequence, so millions of
    /// others are used before one is reused.
    pub fn assign(&mut self, backend: Address, pending: &mut Pending) {
        if self.backends.contains_key(&backend) {
            return;
        }
        let ids = (self.last_id + 1..=Tag::TARGET_MASK).chain(0..=self.last_id);
        let mut free =
            ids.filter(|id| *id >= Tag::FIRST_BACKEND_ID && !self.by_id.contains_key(id));
        // If all ids are taken, the backend gets a verdict's number, so its packets are refused.
        self.last_id = free.next().unwrap_or(Verdict::NoBackend as u32);
        self.by_id.insert(self.last_id, backend);
        self.backends.insert(backend, Backend { id: self.last_id, users: 0, keep_until: None });
        pending.change([], elements_of(self.last_id, backend));
        self.unpublished.push(backend);
    }

    /// Counts one more user of the backend, and returns its id. The id stays until every user has
    /// called [`Self::release`].
    pub fn hold(&mut self, backend: Address, pending: &mut Pending) -> u32 {
        self.assign(backend, pending);
        self.backends.get_mut(&backend).map_or(Verdict::NoBackend as u32, |backend| {
            backend.users += 1;
            backend.id
        })
    }

    pub fn release(&mut self, backend: Address) {
        if let Some(Backend { users, keep_until, .. }) = self.backends.get_mut(&backend) {
            let due = Instant::now() + GRACE_PERIOD;
            (*users, *keep_until) = (users.saturating_sub(1), Some(due));
            self.unused.extend((*users == 0).then_some((backend, due)));
        }
    }

    pub fn next_collection(&self) -> Option<Instant> {
        self.unused.front().map(|&(_, due)| due)
    }

    pub fn collect(&mut self, now: Instant, pending: &mut Pending) -> io::Result<()> {
        while let Some(&(backend, due)) = self.unused.front()
            && due <= now
        {
            if let Entry::Occupied(known) = self.backends.entry(backend)
                && known.get().users == 0
                && known.get().keep_until <= Some(now)
            {
                self.map.delete(&backend)?;
                let id = known.remove().id;
                self.by_id.remove(&id);
                pending.change(elements_of(id, backend), []);
            }
            self.unused.pop_front();
        }
        Ok(())
    }

    /// Gives the new ids to the programs. Call it once the table has them.
    pub fn publish(&mut self) -> io::Result<()> {
        let mut outcome = Ok(());
        for backend in std::mem::take(&mut self.unpublished) {
            let Some(&Backend { id, users, .. }) = self.backends.get(&backend) else { continue };
            self.unused.extend((users == 0).then(|| (backend, Instant::now() + GRACE_PERIOD)));
            // While the map is full, this backend's packets go untagged, and so reach their
            // frontend's default backend.
            if let Err(error) = self.map.put(&backend, &id) {
                self.unpublished.push(backend);
                if error.kind() != io::ErrorKind::ArgumentListTooLong {
                    outcome = Err(error);
                }
            }
        }
        outcome
    }
}

fn elements_of(id: u32, backend: Address) -> [Element; 2] {
    [Element::Backend(id, backend), Element::Endpoint(backend)]
}
