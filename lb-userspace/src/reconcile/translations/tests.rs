//! Tests of the nftables elements and the backend ids, against a table in memory.

use std::sync::{Arc, Mutex};

use lb_common::Protocol;

use super::*;
use crate::datapath::SourceRange;
use crate::reconcile::GRACE_PERIOD;

/// A model of the table and of `backend_ids`. Like nftables, it refuses a transaction that removes
/// an absent element.
#[derive(Clone, Default)]
struct Kernel(Arc<Mutex<(BTreeSet<Element>, Ids)>>);

type Ids = HashMap<Address, u32>;

impl Kernel {
    fn elements(&self) -> BTreeSet<Element> {
        self.0.lock().unwrap().0.clone()
    }

    fn set_elements(&self, elements: BTreeSet<Element>) {
        let (table, ids) = &mut *self.0.lock().unwrap();
        let in_tags = elements.iter().filter_map(|element| match element {
            Element::Untagged(_, tag) => {
                Some(tag.target()).filter(|&id| id >= Tag::FIRST_BACKEND_ID)
            }
            _ => None,
        });
        for id in in_tags.chain(ids.values().copied()) {
            let has_id =
                |element: &Element| matches!(element, Element::Backend(own, _) if *own == id);
            assert!(elements.iter().any(has_id), "a tag can name {id}, which the table lacks");
        }
        *table = elements;
    }
}

impl Elements for Kernel {
    fn update(&mut self, removed: &[Element], added: &[Element]) -> io::Result<()> {
        let mut elements = self.elements();
        if !removed.iter().all(|element| elements.remove(element)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        elements.extend(added);
        self.set_elements(elements);
        Ok(())
    }

    fn rewrite(&mut self, elements: &mut dyn Iterator<Item = Element>) -> io::Result<()> {
        self.set_elements(elements.collect());
        Ok(())
    }

    fn has_connections(&self, _: &Address) -> io::Result<bool> {
        Ok(false)
    }

    fn take_connections(&mut self, _: &Address) -> io::Result<u64> {
        Ok(0)
    }
}

impl WriteMap<Address, u32> for Kernel {
    fn put(&mut self, backend: &Address, id: &u32) -> io::Result<()> {
        assert!(self.elements().contains(&Element::Backend(*id, *backend)), "{id} comes too soon");
        self.0.lock().unwrap().1.insert(*backend, *id);
        Ok(())
    }

    fn delete(&mut self, backend: &Address) -> io::Result<()> {
        self.0.lock().unwrap().1.remove(backend);
        Ok(())
    }
}

fn start() -> (Kernel, Translations<Kernel>) {
    let kernel = Kernel::default();
    let mut translations =
        Translations::new(kernel.clone(), Box::new(kernel.clone()), HashMap::new(), "n1");
    translations.commit().unwrap();
    (kernel, translations)
}

fn stage(translations: &mut Translations<Kernel>, frontend: Address, desired: Option<&Desired>) {
    translations.stage(&match desired {
        Some(desired) => Group::Sharing(&desired.backends, vec![(frontend, desired)]),
        None => Group::Removal(frontend),
    });
}

fn address(network: u8, host: u8) -> Address {
    Address::new([10, network, 0, host].into(), 80, Protocol::Tcp)
}

/// Returns ranges of one address each, with gaps between them so that they cannot be merged.
fn ranges(numbers: std::ops::Range<u32>) -> Vec<SourceRange> {
    numbers.map(|number| IpNet::from(IpAddr::V4((number * 2).into())).into()).collect()
}

#[test]
fn updates_give_the_same_table_as_a_rewrite_and_every_id_in_use_has_its_backend() {
    for seed in 0..50 {
        let (mut random, (kernel, mut translations)) = (fastrand::Rng::with_seed(seed), start());
        for _ in 0..30 {
            let active = (1..5).filter(|_| random.bool()).map(|host| address(244, host)).collect();
            let desired = Desired {
                backends: Backends { active, ..Backends::default() }.into(),
                ranges: ranges(random.u32(..3)..3),
                ..Desired::default()
            };
            stage(
                &mut translations,
                address(96, random.u8(..3)),
                Some(&desired).filter(|_| random.u8(..4) > 0),
            );
            assert!(!translations.commit().unwrap(), "seed {seed}: the kernel refused a change");
            if random.bool() {
                translations.collect(Instant::now() + GRACE_PERIOD).unwrap();
                assert!(
                    !translations.commit().unwrap(),
                    "seed {seed}: the kernel refused a removal"
                );
            }
        }
        let changed = kernel.elements();
        translations.request_table_rewrite();
        assert!(translations.commit().unwrap());
        assert_eq!(changed, kernel.elements(), "seed {seed}");

        (0..3).for_each(|host| stage(&mut translations, address(96, host), None));
        translations.commit().unwrap();
        translations.collect(Instant::now() + GRACE_PERIOD).unwrap();
        translations.commit().unwrap();
        assert_eq!(kernel.elements(), BTreeSet::new(), "seed {seed}");
    }
}

#[test]
fn one_namespace_gets_only_its_share_of_source_ranges() {
    let (kernel, mut translations) = start();
    for (host, namespace) in [(0, 1), (1, 1), (2, 2)] {
        let desired = Desired {
            backends: Backends { service_port: namespace << 32, ..Backends::default() }.into(),
            ranges: ranges(0..1500),
            ..Desired::default()
        };
        stage(&mut translations, address(96, host), Some(&desired));
    }
    translations.commit().unwrap();
    let count = |host| {
        let is_its =
            |e: &&Element| matches!(e, Element::SourceRange(f, _) if *f == address(96, host));
        kernel.elements().iter().filter(is_its).count()
    };
    assert_eq!([0, 1, 2].map(count), [1500, MAX_RANGES - 1500, 1500]);
}

#[test]
fn an_id_that_is_released_twice_gets_its_whole_grace_period_from_the_second_time() {
    let (_, mut translations) = start();
    let backend = Address::new([10, 0, 0, 1].into(), 80, Protocol::Tcp);
    let id = translations.ids.hold(backend, &mut translations.pending);
    translations.ids.release(backend);
    let between = Instant::now();
    while Instant::now() == between {}
    translations.ids.hold(backend, &mut translations.pending);
    translations.ids.release(backend);

    translations.collect(between + GRACE_PERIOD).unwrap();
    assert_eq!(translations.backend_with(id), Some(backend));
    translations.collect(Instant::now() + GRACE_PERIOD).unwrap();
    assert_eq!(translations.backend_with(id), None);
}
