//! A model of the maps and the nftables table, with failures injected into its writes.
//!
//! After every write, the model checks each place that the kernel reads a backend from. So every
//! instant of an update is checked, including the state that a failed write or a crash leaves
//! behind.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use lb_common::{
    Address, CheckedBackend, Chunk, ChunkKey, Column, FRONTEND_FILTER_WORDS, Frontend, MemberKey,
    Membership, SetId, SlotKey, Tag,
};

use crate::{
    datapath::{
        ArrayMap, Element, Elements, Map, Scan, ServiceMaps, SourceRange, Stores, WriteMap,
    },
    plan::sort_with_shares,
    reconcile::{
        Reconciler, Translations,
        desired::{Backends, Desired},
        share_tables::Recipe,
    },
};

/// A test's backends have their frontend's port plus this, which shows whose backends they are.
pub const BACKEND_PORT_OFFSET: u16 = 1000;

#[derive(Default)]
pub struct Kernel {
    frontends: BTreeMap<Address, Frontend>,
    filter: BTreeMap<u32, u64>,
    pub backends: BTreeMap<SlotKey, CheckedBackend>,
    members: BTreeMap<MemberKey, u32>,
    pub shares: BTreeMap<ChunkKey, Chunk>,
    pub chunk_capacity: Option<usize>,
    ranges: BTreeMap<(SetId, SourceRange), u32>,
    backend_ids: BTreeMap<Address, u32>,
    table: BTreeSet<Element>,
    /// The table's `backends` map, as an index into `table`.
    table_backends: BTreeMap<u32, Address>,
    /// Every id that the table has ever had. A packet may carry an id for longer than the table has
    /// it.
    id_history: BTreeMap<u32, Address>,
    /// Whether every backend in use must have an id, as it must while no write of an id or of the
    /// table has failed since the last complete commit.
    pub expects_all_ids: bool,
    pub backend_capacity: Option<usize>,
    /// While this is set, one write in twelve fails.
    pub failures: Option<fastrand::Rng>,
    /// Whether a write has failed. A frontend may then have been left with an old count.
    pub has_failed: bool,
    pub writes: usize,
    /// The table's count of each frontend that has had a connection on the packet path.
    pub connections: BTreeMap<Address, u64>,
}

fn assert_belongs_to(backend: &Address, frontend: &Address, place: &str) {
    let is_own = backend.port == frontend.port + BACKEND_PORT_OFFSET
        && backend.protocol == frontend.protocol;
    assert!(is_own, "a wrong backend: {frontend} leads to {backend} through {place}");
}

impl Kernel {
    fn write(&mut self, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        if self.failures.as_mut().is_some_and(|random| random.u8(..12) == 0) {
            self.has_failed = true;
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        change(self);
        self.writes += 1;
        for (address, frontend) in &self.frontends {
            self.check_picks(address, frontend);
        }
        Ok(())
    }

    /// Returns what the hooks would find for each frontend. Call it between two passes, when the
    /// members must agree with the slots.
    pub fn view(&self) -> BTreeMap<Address, Desired> {
        let view = |(address, entry): (&Address, &Frontend)| {
            let Frontend {
                service_port,
                affinity_seconds,
                flags,
                tier,
                tier_percentages,
                outside_pool,
                ..
            } = *entry;
            let needs_members = Backends::are_remembered(address, affinity_seconds);
            let mut active = Vec::from_iter(self.slots(entry).map(|slot| slot.unwrap().backend));
            let (slots, is_hashed) = (active.clone(), entry.is_hashed != 0);
            let recipe = Recipe::from_cells(&self.cells_of(entry), entry.count, is_hashed);
            let shares = sort_with_shares(&mut active, recipe.as_ref().map_or(&[], |r| &r.shares));
            let with = |wanted| {
                let members =
                    self.members_of(entry.set).filter(|&(_, value)| value == wanted as u32);
                Vec::from_iter(BTreeSet::from_iter(members.map(|(backend, _)| backend)))
            };
            assert_eq!(with(Membership::Active), if needs_members { &active[..] } else { &[] });
            let paused = with(Membership::Paused);
            let mut draining = [with(Membership::Draining), paused.clone()].concat();
            draining.sort();
            let backends = Backends {
                service_port,
                needs_members,
                active,
                shares,
                is_hashed,
                draining,
                paused,
            };
            let expected = Recipe::new(&backends, &slots);
            assert_eq!(expected, recipe.filter(|_| entry.share_table != 0), "a stale table");
            let backends = backends.into();
            let ranges = self.ranges_of(entry.range_set).collect();
            (
                *address,
                Desired {
                    backends,
                    ranges,
                    affinity_seconds,
                    flags,
                    tier,
                    tier_percentages,
                    outside_pool,
                },
            )
        };
        self.frontends.iter().map(view).collect()
    }

    fn slots(&self, entry: &Frontend) -> impl Iterator<Item = Option<&CheckedBackend>> {
        (0..entry.count).map(|slot| self.backends.get(&SlotKey { set: entry.set, slot }))
    }

    fn chunks_of(&self, entry: &Frontend) -> impl Iterator<Item = &Chunk> {
        let first = |table| ChunkKey { table, chunk: 0 };
        let table = entry.share_table;
        self.shares.range(first(table)..first(table + 1)).map(|(_, chunk)| chunk)
    }

    fn cells_of(&self, entry: &Frontend) -> Vec<u32> {
        Vec::from_iter(self.chunks_of(entry).map(|chunk| chunk.cells.as_flattened())).concat()
    }

    fn members_of(&self, set: SetId) -> impl Iterator<Item = (Address, u32)> {
        let keys = |set| MemberKey { set, backend: Address::default() };
        self.members.range(keys(set)..keys(set + 1)).map(|(key, &value)| (key.backend, value))
    }

    fn ranges_of(&self, set: SetId) -> impl Iterator<Item = SourceRange> {
        self.ranges.keys().filter(move |key| key.0 == set).map(|key| key.1)
    }

    /// Panics if a pick for the frontend could fail, or could find another frontend's backend.
    fn check_picks(&self, address: &Address, entry: &Frontend) {
        for bit in [address.filter_bit(), address.block_bit()] {
            assert!(
                self.filter[&(bit / 64)] >> (bit % 64) & 1 != 0,
                "the prefilter hides {address}"
            );
        }
        assert_eq!(entry.seal, Frontend::checksum(address, entry.set, entry.range_set));
        assert_eq!(self.ranges_of(entry.range_set).count(), usize::from(entry.ranges));
        if entry.share_table != 0 {
            let chunks = Recipe::chunks(entry.count as usize, entry.is_hashed != 0);
            assert_eq!(
                self.chunks_of(entry).count(),
                chunks,
                "the table of {address} is incomplete"
            );
            let first = Column(self.chunks_of(entry).next().unwrap().cells[0][0]);
            assert!(first.slot(0, Column::PARTS - 1) < entry.count);
        }
        let is_small = entry.count as usize <= Frontend::COPIES;
        for (index, slot) in self.slots(entry).enumerate() {
            let Some(slot @ CheckedBackend { backend, .. }) = slot else {
                assert!(self.has_failed && !is_small, "the set of {address} is incomplete");
                continue;
            };
            assert_eq!(*slot, CheckedBackend::new(entry.set, backend));
            assert!(!is_small || entry.copies[index] == *slot, "a copy differs from its slot");
            assert_belongs_to(backend, address, "a slot");
            assert!(
                !self.expects_all_ids || self.backend_ids.contains_key(backend),
                "a program can pick {backend} before it has an id"
            );
            let is_member = self.members_of(entry.set).any(|(member, _)| member == *backend);
            assert_eq!(is_member, Backends::are_remembered(address, entry.affinity_seconds));
        }
        self.members_of(entry.set)
            .for_each(|(backend, _)| assert_belongs_to(&backend, address, "`members`"));
    }

    /// A program may still hold the id of a replaced set, so a set must never pass to another
    /// Service.
    fn check_sets(&self) {
        let slots = self.backends.iter().map(|(key, slot)| (key.set, slot.backend));
        let members = self.members.keys().map(|key| (key.set, key.backend));
        let mut owners = BTreeMap::new();
        for (set, Address { port, protocol, .. }) in slots.chain(members) {
            assert_eq!(*owners.entry(set).or_insert((port, protocol)), (port, protocol));
        }
    }

    /// Follows each way from a tag to a backend: from `backend_ids`, and from the `untagged` maps.
    fn check_tags(&self) {
        for (backend, id) in &self.backend_ids {
            assert_eq!(self.table_backends.get(id), Some(backend), "nftables misreads the id {id}");
        }
        for (frontend, backend) in self.untagged_backends() {
            assert_belongs_to(&backend, &frontend, "an `untagged` map");
        }
    }

    /// Returns the backend that nftables gives each frontend's untagged packets.
    pub fn untagged_backends(&self) -> Vec<(Address, Address)> {
        let backends = self.table.iter().filter_map(|element| match *element {
            Element::Untagged(frontend, tag) if tag.target() >= Tag::FIRST_BACKEND_ID => {
                Some((frontend, self.table_backends[&tag.target()]))
            }
            _ => None,
        });
        backends.collect()
    }

    fn write_table(&mut self, table: BTreeSet<Element>) -> io::Result<()> {
        let outcome = self.write(|kernel| {
            kernel.table_backends.clear();
            for element in &table {
                let &Element::Backend(id, backend) = element else { continue };
                kernel.table_backends.insert(id, backend);
                let first_owner = *kernel.id_history.entry(id).or_insert(backend);
                assert_eq!(first_owner, backend, "the id {id} has passed to another backend");
            }
            kernel.table = table;
            kernel.check_tags();
        });
        self.expects_all_ids &= outcome.is_ok();
        outcome
    }

    /// Returns the number of entries in each store in which garbage could pile up.
    pub fn sizes(&self) -> [usize; 6] {
        // Whether two sets share a table depends on the order of their slots, and so on history.
        let tables = BTreeSet::from_iter(self.frontends.values().map(|entry| entry.share_table));
        let stray_chunks = self.shares.keys().filter(|key| !tables.contains(&key.table)).count();
        [
            self.backends.len(),
            self.members.len(),
            self.ranges.len(),
            self.backend_ids.len(),
            self.table.len(),
            stray_chunks,
        ]
    }
}

/// A handle on the model, which outlives the agents that a test starts. It also serves as their
/// table.
#[derive(Clone, Default)]
pub struct Shared(Arc<Mutex<Kernel>>);

impl Shared {
    pub fn kernel(&self) -> MutexGuard<'_, Kernel> {
        self.0.lock().unwrap()
    }

    /// Starts a reconciler as with `--packet-path off`.
    pub fn start_agent(&self) -> Reconciler<Self> {
        Reconciler::new(self.service_maps(), None).unwrap()
    }

    pub fn start_agent_with_table(&self) -> Reconciler<Self> {
        let inherited = self.kernel().backend_ids.clone().into_iter().collect();
        let ids = Box::new(Ids(self.clone()));
        let translations = Translations::new(self.clone(), ids, inherited, "n1");
        Reconciler::new(self.service_maps(), Some(translations)).unwrap()
    }

    /// Opening the maps can write to them, so an agent may fail to start and have to be started
    /// again.
    fn service_maps(&self) -> ServiceMaps {
        let backend_capacity = self.kernel().backend_capacity.unwrap_or(usize::MAX);
        let chunk_capacity = self.kernel().chunk_capacity.unwrap_or(usize::MAX);
        let stores = || Stores {
            frontends: self.store(|k| &mut k.frontends, usize::MAX, |_| {}),
            frontend_filter: self.store(|k| &mut k.filter, FRONTEND_FILTER_WORDS as usize, |_| {}),
            backends: self.store(|k| &mut k.backends, backend_capacity, Kernel::check_sets),
            members: self.store(|k| &mut k.members, backend_capacity, Kernel::check_sets),
            source_ranges: self.store(|k| &mut k.ranges, usize::MAX, |_| {}),
            shares: self.store(|k| &mut k.shares, chunk_capacity, |_| {}),
            backend_capacity,
            chunk_capacity,
        };
        (0..1000)
            .find_map(|_| ServiceMaps::from_stores(stores()).ok())
            .expect("no agent has started")
    }

    fn store<K, V>(
        &self,
        entries: fn(&mut Kernel) -> &mut BTreeMap<K, V>,
        capacity: usize,
        check: fn(&Kernel),
    ) -> Box<Store<K, V>> {
        Box::new(Store { shared: self.clone(), entries, capacity, check })
    }
}

impl Elements for Shared {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()> {
        let mut table = self.kernel().table.clone();
        assert!(
            removed.iter().all(|element| table.remove(element)),
            "an absent element is removed"
        );
        table.extend(added);
        self.kernel().write_table(table)
    }

    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()> {
        self.kernel().write_table(elements.collect())
    }

    fn has_connections(&self, frontend: &Address) -> io::Result<bool> {
        Ok(self.kernel().connections.contains_key(frontend))
    }

    fn take_connections(&mut self, frontend: &Address) -> io::Result<u64> {
        Ok(self.kernel().connections.remove(frontend).unwrap_or(0))
    }
}

/// The model's `backend_ids` map.
struct Ids(Shared);

impl WriteMap<Address, u32> for Ids {
    fn put(&mut self, backend: &Address, id: &u32) -> io::Result<()> {
        let kernel = &mut self.0.kernel();
        let outcome = kernel.write(|kernel| _ = kernel.backend_ids.insert(*backend, *id));
        kernel.expects_all_ids &= outcome.is_ok();
        kernel.check_tags();
        outcome
    }

    fn delete(&mut self, backend: &Address) -> io::Result<()> {
        self.0.kernel().write(|kernel| _ = kernel.backend_ids.remove(backend))
    }
}

/// One of the model's Service maps. As an array, it stores only the values that are not zero.
struct Store<K, V> {
    shared: Shared,
    entries: fn(&mut Kernel) -> &mut BTreeMap<K, V>,
    capacity: usize,
    /// A further check, which only writes to this map can break.
    check: fn(&Kernel),
}

impl<K, V> Store<K, V> {
    fn change(&self, change: impl FnOnce(&mut BTreeMap<K, V>)) -> io::Result<()> {
        self.shared.kernel().write(|kernel| {
            change((self.entries)(kernel));
            (self.check)(kernel);
        })
    }
}

impl<K: Copy + Ord, V: Copy> WriteMap<K, V> for Store<K, V> {
    fn put(&mut self, key: &K, value: &V) -> io::Result<()> {
        let is_new = self.get(key)?.is_none();
        if is_new && (self.entries)(&mut self.shared.kernel()).len() == self.capacity {
            return Err(io::ErrorKind::ArgumentListTooLong.into());
        }
        self.change(|entries| _ = entries.insert(*key, *value))
    }

    fn delete(&mut self, key: &K) -> io::Result<()> {
        self.change(|entries| _ = entries.remove(key))
    }
}

impl<K: Copy + Ord, V: Copy> Map<K, V> for Store<K, V> {
    fn get(&self, key: &K) -> io::Result<Option<V>> {
        Ok((self.entries)(&mut self.shared.kernel()).get(key).copied())
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<K>> + '_> {
        Box::new((self.entries)(&mut self.shared.kernel()).clone().into_keys().map(Ok))
    }
}

macro_rules! impl_scan {
    ($($key:ty => $value:ty),+) => {$(
        impl Scan<$key, $value> for Store<$key, $value> {
            fn scan(&self, visit: &mut dyn FnMut($key, $value)) -> io::Result<()> {
                let entries = (self.entries)(&mut self.shared.kernel()).clone();
                entries.into_iter().for_each(|(key, value)| visit(key, value));
                Ok(())
            }
        }
    )+};
}
impl_scan!(Address => Frontend, SlotKey => CheckedBackend, ChunkKey => Chunk, MemberKey => u32);

impl<V: Copy + Default + PartialEq> ArrayMap<V> for Store<u32, V> {
    /// A write that changes nothing is skipped, since each start writes the whole prefilter.
    fn write(&mut self, index: u32, value: &V) -> io::Result<()> {
        assert!((index as usize) < self.capacity);
        match *value {
            value if value == self.get(&index)?.unwrap_or_default() => Ok(()),
            value if value == V::default() => self.delete(&index),
            value => self.change(|entries| _ = entries.insert(index, value)),
        }
    }
}
