//! Properties of the plan over seeded, generated clusters. The golden tests hold its examples.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use fastrand::Rng;
use lb_common::Protocol;

use super::*;
use crate::cluster::{
    Annotation, BackendHealth, Change, Endpoint, External, Finding, Hints, Kind, Name, Node,
    Object, PodId, Slice, ZONE_LABEL,
};

const NODES: [&str; 4] = ["here", "n1", "n2", "n3"];
const STRICT_POOL: &str = "pool";

fn planner() -> Planner {
    let topology = Topology { node: "here".into(), pool_labels: vec!["x/pool".into()] };
    Planner {
        topology,
        default_locality: "node,any".parse().unwrap(),
        proxy_name: None,
        node_port_ranges: Vec::new(),
        external_ip_ranges: Vec::new(),
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn ports(random: &mut Rng, number: u16) -> Box<[Port]> {
    let protocols = [Protocol::Tcp, Protocol::Udp].into_iter().filter(|_| random.u8(..4) > 0);
    protocols.map(|protocol| Port { name: "".into(), number, protocol }).collect()
}

/// Names and addresses come from small ranges, so that objects replace and collide with each other.
fn object(random: &mut Rng) -> Object {
    let number = random.u8(..4);
    let service = Name::namespaced("ns", &number.to_string());
    match random.u8(..4) {
        0 => {
            let tiers =
                pick(random, &["", "", STRICT_POOL, "node,pool,any", "zone", "x/rack,node"]);
            Object::Service(Arc::new(Service {
                name: service,
                file: None,
                created: random.bool().then(|| random.i64(0..2)),
                cluster_ips: [IpAddr::from([10, 96, 0, random.u8(..4)])].into(),
                ports: ports(random, 80),
                affinity_seconds: 0,
                internal_local: random.u8(..8) == 0,
                locality: Locality::read(tiers).map(|locality| (Annotation::Nearside, locality)),
                health: pick(
                    random,
                    &[BackendHealth::Ignored, BackendHealth::Watched, BackendHealth::Trusted],
                ),
                proxy_name: (random.u8(..10) == 0).then(|| "other".into()),
                external: random.bool().then(|| external(random).into()),
            }))
        }
        1 => {
            let name = pick(random, &NODES).into();
            let labels = ["x/pool", "x/rack", ZONE_LABEL].into_iter().filter_map(|key| {
                Some((key.into(), pick(random, &[Some("a"), Some("a"), Some("b"), None])?.into()))
            });
            Object::Node(Arc::new(Node {
                name,
                labels: labels.collect(),
                is_leaving: false,
                is_unreachable: random.bool(),
                addresses: [[10, 244, number, 0].into()].into(),
            }))
        }
        _ => Object::Slice(Arc::new(Slice {
            name: Name::namespaced("ns", &random.u8(..8).to_string()),
            service,
            ports: ports(random, 8080),
            endpoints: (0..random.u8(..4)).map(|_| endpoint(random, number)).collect(),
        })),
    }
}

/// Outside addresses overlap the ClusterIPs and the node's own.
fn external(random: &mut Rng) -> External {
    let ips = |random: &mut Rng| {
        (0..random.u8(..3)).map(|_| [10, 96, 0, random.u8(2..8)].into()).collect()
    };
    External {
        node_ports: [(); 2].map(|()| random.bool().then(|| pick(random, &[80, 30_080]))).into(),
        load_balancer_ips: ips(random),
        external_ips: ips(random),
        source_ranges: random.bool().then(|| "10.96.0.7/32".parse().unwrap()).into_iter().collect(),
        local: random.bool(),
        health_check_port: None,
    }
}

/// The address gives away the Service.
fn endpoint(random: &mut Rng, service: u8) -> Endpoint {
    let hints = Hints { nodes: [].into(), zones: [pick(random, &["a", "b"]).into()].into() };
    Endpoint {
        ip: IpAddr::from([10, 244, service, random.u8(..6)]),
        pod: random.bool().then(|| PodId::of(&format!("{service}{}", random.u8(..2)))),
        ready: random.u8(..4) > 0,
        draining: random.bool(),
        node: (random.u8(..6) > 0).then(|| pick(random, &NODES).into()),
        zone: random.bool().then(|| pick(random, &["a", "b"]).into()),
        hints: (random.u8(..4) > 0).then(|| hints.into()),
    }
}

fn finding(random: &mut Rng) -> Finding {
    let ip = |random: &mut Rng, service| IpAddr::from([10, 244, service, random.u8(..6)]);
    let service = random.u8(..4);
    let probed = Address::new(ip(random, service), 8080, Protocol::Tcp);
    match random.u8(..8) {
        0 => Finding::Rebooted(random.u8(..4) == 0),
        1 => Finding::Pods(Some(
            (0..4)
                .map(|s| {
                    (
                        PodId::of(&format!("{s}0")),
                        (0..random.u8(..2)).map(|_| ip(random, s)).collect(),
                    )
                })
                .collect(),
        )),
        2..5 => Finding::Ejected(probed, random.u8(..4) > 0),
        _ => Finding::Vouched(probed, random.u8(..4) > 0),
    }
}

/// What a state has been given, apart from the node's addresses.
#[derive(Default)]
struct Given {
    objects: Vec<Object>,
    findings: Vec<Finding>,
}

fn for_each_history(mut check: impl FnMut(&State, &BTreeSet<Address>, Given, &mut Rng)) {
    for seed in 0..60 {
        let mut random = Rng::with_seed(seed);
        let mut state = State::new("here".into());
        let mut objects = BTreeMap::<(Kind, Name), Object>::new();
        let mut touched = BTreeSet::new();
        let mut findings = Vec::new();
        check(&state, &touched, Given::default(), &mut random);
        for _ in 0..60 {
            let object = object(&mut random);
            let (kind, name) = (object.id().0, object.id().1.clone());
            let change = match random.u8(..20) {
                0 => {
                    objects.retain(|id, _| id.0 != kind || random.bool());
                    let kept = objects.keys().filter(|id| id.0 == kind).map(|id| id.1.clone());
                    Change::KeepOnly(kind, kept.collect())
                }
                4 => Change::Addresses(
                    (6..9).filter(|_| random.bool()).map(|n| [10, 96, 0, n].into()).collect(),
                ),
                1..4 => {
                    objects.remove(&(kind, name.clone()));
                    Change::Remove(kind, name)
                }
                _ => {
                    objects.insert((kind, name), object.clone());
                    Change::Put(object)
                }
            };
            touched.clear();
            state.apply(change, &mut touched);
            let finding = finding(&mut random);
            findings.push(finding.clone());
            state.note(finding, &mut touched);
            let given =
                Given { objects: objects.values().cloned().collect(), findings: findings.clone() };
            check(&state, &touched, given, &mut random);
        }
    }
}

#[test]
fn the_plan_does_not_depend_on_history_or_order() {
    let planner = planner();
    for_each_history(|state, _, Given { mut objects, findings }, random| {
        random.shuffle(&mut objects);
        let mut fresh = State::new("here".into());
        findings.into_iter().for_each(|finding| fresh.note(finding, &mut BTreeSet::new()));
        fresh.apply(Change::Addresses(state.addresses().clone()), &mut BTreeSet::new());
        objects
            .into_iter()
            .for_each(|object| _ = fresh.apply(Change::Put(object), &mut BTreeSet::new()));
        assert_eq!(planner.entries(state), planner.entries(&fresh));
    });
}

#[test]
fn a_change_alters_only_the_frontends_that_it_touches() {
    let planner = planner();
    let mut kept = BTreeMap::new();
    for_each_history(|state, touched, given, _| {
        if given.findings.is_empty() {
            kept.clear();
        }
        for frontend in touched {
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
                assert_eq!(entry.service.name.parts().1, backend.address.ip[14].to_string());
                if entry.service.locality == strict && backend.node != Some("here") {
                    assert!(pool("here").is_some() && pool("here") == backend.node.and_then(pool));
                    pooled += 1;
                }
            }
        }
    });
    assert!(pooled > 20, "the generator hardly ever fills a pool");
}

#[test]
fn admission_stays_within_the_limits_and_wastes_no_room() {
    let (planner, mut pressed) = (planner(), 0);
    for_each_history(|state, _, _, random| {
        let limits = Room { frontends: random.usize(1..16), backends: random.usize(1..8) };
        let (cuts, problems) = planner.admit(state, limits);
        assert_eq!(cuts.is_empty(), problems.is_empty());
        let mut left = limits;
        for entry in planner.entries(state) {
            let whole = Some(entry.selection.backends.len());
            if let Some(backends) = cuts.get(&entry.frontend).copied().unwrap_or(whole) {
                left.frontends = left.frontends.checked_sub(1).unwrap();
                left.backends =
                    left.backends.checked_sub(backends + entry.source_ranges.len()).unwrap();
            }
        }
        assert!(cuts.is_empty() || left.frontends == 0 || left.backends == 0);
        pressed += usize::from(!cuts.is_empty());
    });
    assert!(pressed > 100);
}

#[test]
fn a_pod_is_where_the_runtime_says_and_never_at_another_pods_address() {
    let ip = |host| IpAddr::from([10, 244, 0, host]);
    let mut state = State::new("here".into());
    let pods =
        [("moved", &[ip(2)][..]), ("stopped", &[])].map(|(uid, ips)| (PodId::of(uid), ips.into()));
    state.note(Finding::Pods(Some(pods.into())), &mut BTreeSet::new());
    for (pod, node, listed, found) in [
        (Some(PodId::of("moved")), "here", 1, [Some(2), Some(2)]),
        (Some(PodId::of("stopped")), "here", 1, [None, None]),
        (Some(PodId::of("new")), "here", 1, [Some(1), None]),
        (Some(PodId::of("ousted")), "here", 2, [None, None]),
        (Some(PodId::UNKNOWN), "here", 2, [Some(2), None]),
        (Some(PodId::of("moved")), "n1", 1, [Some(1), None]),
        (None, "here", 2, [Some(2), Some(2)]),
    ] {
        let endpoint = Endpoint {
            ip: ip(listed),
            pod,
            node: Some(node.into()),
            ..endpoint(&mut Rng::with_seed(1), 0)
        };
        let before_and_after_a_reboot = [false, true].map(|has_rebooted| {
            state.note(Finding::Rebooted(has_rebooted), &mut BTreeSet::new());
            state.address_of(&endpoint)
        });
        assert_eq!(before_and_after_a_reboot, found.map(|host| host.map(ip)), "{endpoint:?}");
    }
}

#[test]
fn corrections_stand_in_for_the_runtime_until_the_cluster_lists_another_address() {
    let ip = |host| IpAddr::from([10, 244, 0, host]);
    let (mut state, touched) = (State::new("here".into()), &mut BTreeSet::new());
    let at = |host| Endpoint {
        ip: ip(host),
        pod: Some(PodId::of("a")),
        node: Some("here".into()),
        ..endpoint(&mut Rng::with_seed(1), 0)
    };
    let slice = Slice {
        name: "ns/a".into(),
        service: "ns/a".into(),
        ports: [].into(),
        endpoints: [at(1)].into(),
    };
    state.apply(Change::Put(Object::Slice(slice.into())), touched);
    state.note(Finding::Pods(Some([(PodId::of("a"), [ip(2)].into())].into())), touched);
    state.note(Finding::Corrections(state.corrections()), touched);
    state.note(Finding::Pods(None), touched);
    assert_eq!([1, 3].map(|host| state.address_of(&at(host))), [Some(ip(2)), Some(ip(3))]);

    let backend = |host| Address::new(ip(host), 80, Protocol::Tcp);
    for (ejected, left) in [(4, &[5][..]), (5, &[4, 5])] {
        state.note(Finding::Ejected(backend(ejected), true), touched);
        let mut set = [1, 4, 5].map(backend).into();
        state.sift(&mut set);
        assert_eq!(set, Vec::from_iter(left.iter().copied().map(backend)));
    }
}

#[test]
fn a_slice_touches_its_own_service_only() {
    let (mut random, mut state) = (Rng::with_seed(1), State::new("here".into()));
    for _ in 0..500 {
        let (object, mut touched) = (object(&mut random), BTreeSet::new());
        state.apply(Change::Put(object.clone()), &mut touched);
        touched.clear();
        state.apply(Change::Put(object.clone()), &mut touched);
        assert_eq!(touched, BTreeSet::new(), "an unchanged object touches nothing");
        if let Object::Slice(slice) = object {
            state.apply(Change::Remove(Kind::Slice, slice.name.clone()), &mut touched);
            assert!(
                touched.iter().all(|f| state.claims_on(f).any(|c| c.service.name == slice.service))
            );
        }
    }
}
