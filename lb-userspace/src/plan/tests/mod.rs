//! Property tests of the plan over generated clusters. The golden tests hold the worked examples.

pub mod clusters;

use std::collections::BTreeMap;

use clusters::{Given, STRICT_POOL, for_each_history, object, planner};
use fastrand::Rng;

use super::*;
use crate::cluster::{Annotation, Change, External, Kind, Object};

#[test]
fn the_plan_does_not_depend_on_history_or_order() {
    let planner = planner();
    for_each_history(|state, _, Given { mut objects, observations }, random| {
        random.shuffle(&mut objects);
        let mut fresh = State::new("here".into(), Some("home".into()));
        observations
            .into_iter()
            .for_each(|observation| fresh.note(observation, &mut BTreeSet::new()));
        fresh.apply(Change::Addresses(state.addresses().clone()), &mut BTreeSet::new());
        objects
            .into_iter()
            .for_each(|object| _ = fresh.apply(Change::Put(object), &mut BTreeSet::new()));
        assert_eq!(planner.entries(state), planner.entries(&fresh));
    });
}

#[test]
fn a_change_alters_only_the_frontends_that_it_marks_as_dirty() {
    let planner = planner();
    let mut kept = BTreeMap::new();
    for_each_history(|state, dirty, given, _| {
        if given.observations.is_empty() {
            kept.clear();
        }
        for frontend in dirty {
            match planner.entry(state, frontend) {
                Some(entry) => kept.insert(*frontend, format!("{entry:?}")),
                None => kept.remove(frontend),
            };
        }
        let whole = planner.entries(state).into_iter().map(|e| (e.frontend, format!("{e:?}")));
        assert_eq!(kept, whole.collect());
    });
}

#[test]
fn backends_are_the_services_own_and_never_leave_a_strict_pool() {
    let planner = planner();
    let strict = Locality::read(STRICT_POOL).map(|locality| (Annotation::Nearside, locality));
    let mut pooled = 0;
    for_each_history(|state, _, _, _| {
        let pool = |node| state.node(node).and_then(|node| node.label("x/pool"));
        for entry in planner.entries(state) {
            for backend in &entry.selection.backends {
                assert_eq!(entry.service.name.parts().1[..1], backend.address.ip[14].to_string());
                if entry.kind == FrontendKind::Headless {
                    assert_eq!(backend.address.ip, entry.frontend.ip);
                } else if entry.service.locality == strict && backend.node != Some("here") {
                    assert!(pool("here").is_some() && pool("here") == backend.node.and_then(pool));
                    pooled += 1;
                }
            }
        }
    });
    assert!(pooled > 20, "the generator hardly ever fills a pool");
}

#[test]
fn a_slice_marks_only_its_own_services_frontends_as_dirty() {
    let (mut random, mut state) =
        (Rng::with_seed(1), State::new("here".into(), Some("home".into())));
    for _ in 0..500 {
        let (object, mut dirty) = (object(&mut random), BTreeSet::new());
        state.apply(Change::Put(object.clone()), &mut dirty);
        dirty.clear();
        state.apply(Change::Put(object.clone()), &mut dirty);
        assert_eq!(dirty, BTreeSet::new(), "an unchanged object touches nothing");
        if let Object::Slice(slice) = object {
            state.apply(Change::Remove(Kind::Slice, slice.name.clone()), &mut dirty);
            let is_its_own = |frontend: &Address| {
                state
                    .claims_on(frontend)
                    .any(|c| slice.services().any(|name| c.service.name == *name))
                    || slice.endpoints.iter().any(|endpoint| endpoint.ip == frontend.ip_addr())
            };
            assert!(dirty.iter().all(is_its_own));
        }
    }
}

#[test]
fn a_service_with_many_addresses_crowds_out_no_other() {
    let (mut random, mut state) = (Rng::with_seed(1), planner().empty_state());
    let is_plain =
        |s: &Service| s.external.is_some() && s.ports.len() == 2 && s.proxy_name.is_none();
    let mut objects = std::iter::repeat_with(|| object(&mut random));
    let Some(Object::Service(model)) =
        objects.find(|o| matches!(o, Object::Service(s) if is_plain(s)))
    else {
        unreachable!()
    };
    for (name, hosts) in [("ns/greedy", 1..=200), ("ns/modest", 250..=250)] {
        let external_ips = hosts.map(|host| [192, 0, 2, host].into()).collect();
        let external = Some(External { external_ips, ..External::default() }.into());
        let service = Service { name: name.into(), external, ..Service::clone(&model) };
        state.apply(Change::Put(Object::Service(service.into())), &mut BTreeSet::new());
    }
    let (addresses, problems) =
        planner().announceable(&state, &["192.0.2.0/24".parse().unwrap()], |_| true);
    assert!(addresses.len() == 17 && addresses.contains(&[192, 0, 2, 250].into()));
    assert!(
        matches!(&problems[..], [one] if one.to_string().starts_with("Service ns/greedy: 192.0.2.17 "))
    );
}
