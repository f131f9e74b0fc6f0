use std::{
    collections::BTreeMap,
    net::IpAddr,
    sync::{Arc, Mutex},
};

use super::*;
use crate::datapath::{Map, WriteMap};

type Key = (Address, u32, Address, u32);

/// Three maps in memory, which check after every write what a hook could see at that instant.
#[derive(Default)]
struct Kernel {
    frontends: BTreeMap<Address, Frontend>,
    backends: BTreeMap<Key, (SlotKey, Address)>,
    members: BTreeMap<Key, (MemberKey, u32)>,
    backend_capacity: Option<usize>,
    failures: Option<fastrand::Rng>,
    writes: usize,
}

impl Kernel {
    fn write(&mut self, change: impl FnOnce(&mut Self)) -> io::Result<()> {
        if self.failures.as_mut().is_some_and(|random| random.u8(..12) == 0) {
            return Err(io::ErrorKind::OutOfMemory.into());
        }
        change(self);
        self.writes += 1;
        self.view();
        Ok(())
    }

    /// Panics if a frontend's set is incomplete or holds another frontend's backend.
    fn view(&self) -> BTreeMap<Address, Desired> {
        let desired = |address: &Address, frontend: &Frontend| {
            let set = SetId { frontend: *address, generation: frontend.generation };
            let backends = (0..frontend.count).map(|slot| {
                let (_, backend) = self.backends[&slot_key(&SlotKey { set, slot })];
                assert_eq!(backend.port, address.port + 1000, "a wrong backend");
                let is_member = self.members.contains_key(&member_key(&MemberKey { set, backend }));
                assert_eq!(is_member, frontend.affinity_seconds != 0 || address.protocol == 17);
                backend
            });
            let Frontend { service_port, affinity_seconds, .. } = *frontend;
            let ranges = (frontend.count..frontend.slots()).map(|slot| {
                let (_, backend) = self.backends[&slot_key(&SlotKey { set, slot })];
                assert!(self.members.contains_key(&member_key(&MemberKey { set, backend })));
                backend
            });
            let later = (frontend.slots()..).map(|slot| slot_key(&SlotKey { set, slot }));
            let draining = later.map_while(|key| self.backends.get(&key));
            Desired {
                service_port,
                affinity_seconds,
                backends: backends.collect(),
                ranges: ranges.collect(),
                draining: draining.map(|&(_, backend)| backend).collect(),
                flags: frontend.flags,
                tier: frontend.tier,
            }
        };
        self.frontends
            .iter()
            .map(|(address, frontend)| (*address, desired(address, frontend)))
            .collect()
    }
}

fn slot_key(key: &SlotKey) -> Key {
    (key.set.frontend, key.set.generation, Address::default(), key.slot)
}

fn member_key(key: &MemberKey) -> Key {
    (key.set.frontend, key.set.generation, key.backend, 0)
}

#[derive(Clone, Default)]
struct Shared(Arc<Mutex<Kernel>>);

impl Shared {
    fn kernel(&self) -> std::sync::MutexGuard<'_, Kernel> {
        self.0.lock().unwrap()
    }

    fn start_agent(&self) -> Reconciler {
        let backend_capacity = self.kernel().backend_capacity.unwrap_or(usize::MAX);
        let handle = || Box::new(self.clone());
        Reconciler::new(
            ServiceMaps {
                frontends: handle(),
                backends: handle(),
                members: handle(),
                ranges: handle(),
                backend_capacity,
            },
            None,
        )
        .unwrap()
    }
}

impl Map<Address, Frontend> for Shared {
    fn get(&self, key: &Address) -> io::Result<Option<Frontend>> {
        Ok(self.kernel().frontends.get(key).copied())
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<Address>>> {
        Box::new(self.kernel().frontends.clone().into_keys().map(Ok))
    }
}

impl WriteMap<Address, Frontend> for Shared {
    fn put(&mut self, key: &Address, value: &Frontend) -> io::Result<()> {
        self.kernel().write(|kernel| _ = kernel.frontends.insert(*key, *value))
    }

    fn delete(&mut self, key: &Address) -> io::Result<()> {
        self.kernel().write(|kernel| _ = kernel.frontends.remove(key))
    }
}

macro_rules! set_map {
    ($field:ident, $key:ty, $value:ty, $ordered:ident) => {
        impl Map<$key, $value> for Shared {
            fn get(&self, key: &$key) -> io::Result<Option<$value>> {
                Ok(self.kernel().$field.get(&$ordered(key)).map(|entry| entry.1))
            }

            fn keys(&self) -> Box<dyn Iterator<Item = io::Result<$key>>> {
                Box::new(self.kernel().$field.clone().into_values().map(|entry| Ok(entry.0)))
            }
        }

        impl WriteMap<$key, $value> for Shared {
            fn put(&mut self, key: &$key, value: &$value) -> io::Result<()> {
                let mut kernel = self.kernel();
                if Some(kernel.$field.len()) == kernel.backend_capacity {
                    return Err(io::ErrorKind::ArgumentListTooLong.into());
                }
                kernel.write(|kernel| _ = kernel.$field.insert($ordered(key), (*key, *value)))
            }

            fn delete(&mut self, key: &$key) -> io::Result<()> {
                self.kernel().write(|kernel| _ = kernel.$field.remove(&$ordered(key)))
            }
        }
    };
}
set_map!(backends, SlotKey, Address, slot_key);
set_map!(members, MemberKey, u32, member_key);

fn frontend(port: u16, protocol: Protocol) -> Address {
    Address::new(IpAddr::from([10, 96, 0, 1]), port, protocol)
}

/// A backend's port gives away which frontend it belongs to.
fn desired(frontend: &Address, hosts: impl IntoIterator<Item = u8>) -> Desired {
    let backend = |host| Address {
        protocol: frontend.protocol,
        ..Address::new(IpAddr::from([10, 244, 0, host]), frontend.port + 1000, Protocol::Tcp)
    };
    Desired {
        service_port: 1,
        affinity_seconds: 0,
        backends: hosts.into_iter().map(backend).collect(),
        ..Desired::default()
    }
}

fn collect_all(reconciler: &mut Reconciler) -> io::Result<()> {
    reconciler.collect(Instant::now() + GRACE)
}

#[test]
fn failed_writes_and_crashes_never_show_a_wrong_backend_and_leave_no_garbage() {
    for seed in 0..100 {
        let mut random = fastrand::Rng::with_seed(seed);
        let maps = Shared::default();
        maps.kernel().failures = Some(random.fork());
        let mut reconciler = maps.start_agent();
        let mut plan = BTreeMap::new();
        let frontends =
            [1, 2].map(|p| [frontend(p, Protocol::Tcp), frontend(p, Protocol::Udp)]).concat();
        for _ in 0..60 {
            let address = frontends[random.usize(..frontends.len())];
            let affinity_seconds = random.u32(..2);
            let ranges =
                (0..random.u16(..3)).map(|port| Address { port, ..Address::default() }).collect();
            let next = Desired {
                affinity_seconds,
                ranges,
                draining: desired(&address, (6..8).filter(|_| random.bool())).backends,
                ..desired(&address, (1..6).filter(|_| random.bool()))
            };
            match random.u8(..5) {
                0 => plan.remove(&address),
                _ => plan.insert(address, next),
            };
            let _ = reconciler.apply(&address, plan.get(&address));
            match random.u8(..8) {
                0 => reconciler = maps.start_agent(),
                1 => drop(collect_all(&mut reconciler)),
                _ => {}
            }
        }

        maps.kernel().failures = None;
        for plan in [plan, BTreeMap::new()] {
            frontends.iter().for_each(|f| reconciler.apply(f, plan.get(f)).unwrap());
            collect_all(&mut reconciler).unwrap();
            let fresh = Shared::default();
            let mut builder = fresh.start_agent();
            plan.iter().for_each(|(f, desired)| builder.apply(f, Some(desired)).unwrap());
            let sizes = |kernel: &Kernel| (kernel.backends.len(), kernel.members.len());
            assert_eq!(maps.kernel().view(), plan, "seed {seed}");
            assert_eq!(sizes(&maps.kernel()), sizes(&fresh.kernel()), "seed {seed}");
        }
    }
}

#[test]
fn an_unchanged_frontend_is_not_written_and_a_replaced_set_lingers() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    maps.start_agent().apply(&web, Some(&desired(&web, [1, 2]))).unwrap();
    let writes = maps.kernel().writes;
    let mut reconciler = maps.start_agent();
    reconciler.apply(&web, Some(&desired(&web, [1, 2]))).unwrap();
    assert_eq!(maps.kernel().writes, writes);

    let before = Instant::now();
    reconciler.apply(&web, Some(&desired(&web, [3]))).unwrap();
    reconciler.collect(before).unwrap();
    assert_eq!(maps.kernel().backends.len(), 3);
    reconciler.collect(reconciler.next_collection().unwrap()).unwrap();
    assert_eq!(maps.kernel().backends.len(), 1);
}

#[test]
fn a_full_map_serves_what_fits_and_keeps_no_stale_backend() {
    let (maps, web) = (Shared::default(), frontend(80, Protocol::Tcp));
    maps.kernel().backend_capacity = Some(4);
    let mut reconciler = maps.start_agent();
    for hosts in [[1, 2, 3], [4, 5, 6]] {
        reconciler.apply(&web, Some(&desired(&web, hosts))).unwrap();
        assert_eq!(maps.kernel().view()[&web], desired(&web, hosts));
    }
    let error = reconciler.apply(&web, Some(&desired(&web, 7..12))).unwrap_err();
    assert!(error.to_string().contains("--max-backends"));
    assert_eq!(maps.kernel().view()[&web].backends, desired(&web, 7..11).backends);
    let writes = maps.kernel().writes;
    assert!(reconciler.apply(&web, Some(&desired(&web, 7..12))).is_err());
    assert_eq!(maps.kernel().writes, writes, "a retry that gains nothing writes nothing");
}

#[test]
fn flows_are_looked_at_only_when_one_could_be_stale() {
    let mut reconciler = Shared::default().start_agent();
    assert!(reconciler.take_stale().is_anywhere, "anything may have happened before the start");
    let (tcp, udp) = (frontend(53, Protocol::Tcp), frontend(53, Protocol::Udp));
    let steps: [(_, &[u8], &[u8], _); 10] = [
        (tcp, &[1], &[], true),
        (tcp, &[1, 2], &[], false),
        (tcp, &[2], &[], true),
        (udp, &[], &[], true),
        (udp, &[1], &[], true),
        (udp, &[1, 2], &[], false),
        (udp, &[2, 3], &[], true),
        (udp, &[3], &[2], false),
        (udp, &[3], &[], true),
        (udp, &[], &[], true),
    ];
    for (address, hosts, draining, expected) in steps {
        let draining = desired(&address, draining.iter().copied()).backends;
        let next = Desired { draining, ..desired(&address, hosts.iter().copied()) };
        reconciler.apply(&address, Some(&next)).unwrap();
        assert_eq!(!reconciler.take_stale().is_empty(), expected, "{address} {next:?}");
    }
}
