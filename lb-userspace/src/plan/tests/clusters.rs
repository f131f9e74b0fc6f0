//! Seeded, generated clusters and their histories.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
};

use fastrand::Rng;
use lb_common::{Address, Protocol};

use crate::{cluster::*, plan::Planner};

const NODES: [&str; 4] = ["here", "n1", "n2", "n3"];
const WEIGHTS: [&str; 8] = ["0", "5", "1000", "100", "100", "100", "100", "100"];
pub const STRICT_POOL: &str = "pool";

pub fn planner() -> Planner {
    let topology = Topology {
        node: "here".into(),
        cluster: Some("home".into()),
        pool_labels: vec!["x/pool".into()],
    };
    Planner {
        topology,
        default_locality: "node,any".parse().unwrap(),
        proxy_name: None,
        node_port_ranges: Vec::new(),
        external_ip_ranges: Vec::new(),
        announce_ranges: vec!["10.96.0.6/31".parse().unwrap()],
        is_default_load_balancer: false,
        pool_address_hosts: Vec::new(),
        headless_namespaces: vec!["ns".into()],
        watches_backends: true,
    }
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn ports(random: &mut Rng, number: u16) -> Box<[Port]> {
    let protocols = [Protocol::Tcp, Protocol::Udp].into_iter().filter(|_| random.u8(..4) > 0);
    protocols
        .map(|protocol| Port { name: "".into(), number, protocol, app_protocol: None })
        .collect()
}

/// Names and addresses come from small ranges, so that objects replace and collide with each other.
pub fn object(random: &mut Rng) -> Object {
    let number = random.u8(..4);
    let service = Name::namespaced("ns", &number.to_string());
    let import = Name::of_import("ns", &number.to_string());
    match random.u8(..4) {
        0 => {
            let (is_import, is_headless) = (random.u8(..5) == 0, random.u8(..5) == 0);
            let cluster_ip = IpAddr::from([10, 96, 0, random.u8(..4)]);
            let tiers = pick(
                random,
                &["", "", STRICT_POOL, "node,pool,any", "zone", "x/rack,node", "cluster,any"],
            );
            let tiers = pick(random, &[tiers, tiers, tiers, "node=70,pool=0,any"]);
            Object::Service(Arc::new(Service {
                kind: if is_import { ServiceKind::Import } else { ServiceKind::Service },
                name: if is_import { import } else { service },
                file: None,
                created: random.bool().then(|| random.i64(0..2)),
                cluster_ips: (is_import || !is_headless)
                    .then_some(cluster_ip)
                    .into_iter()
                    .collect(),
                ports: ports(random, 80).into_iter().collect(),
                unserved: None,
                pool_request: None,
                affinity_seconds: 0,
                balance: pick(random, &Balance::ALL),
                internal_local: random.u8(..8) == 0,
                locality: match random.u8(..8) {
                    0 => Some((Annotation::KubeEdge, Locality::only(Tier::NodeGroup))),
                    1 => Some((
                        Annotation::SuperEdge,
                        Locality::only(Tier::AnyLabel(["x/rack".into(), ZONE_LABEL.into()].into())),
                    )),
                    _ => Locality::read(tiers).map(|locality| (Annotation::Nearside, locality)),
                },
                health_check: None,
                health: pick(
                    random,
                    &[BackendHealth::Ignored, BackendHealth::Watched, BackendHealth::Trusted],
                ),
                proxy_name: (random.u8(..10) == 0).then(|| "other".into()),
                presence: (random.u8(..6) == 0).then(|| {
                    Presence { pools: Some(["a".into()].into()), is_cloud_only: false }.into()
                }),
                external: (!is_import && !is_headless && random.bool())
                    .then(|| external(random).into()),
            }))
        }
        1 => {
            let name = pick(random, &NODES).into();
            let weight = (Weight::KEY.into(), pick(random, &WEIGHTS).into());
            let labels = ["x/pool", "x/rack", ZONE_LABEL].into_iter().filter_map(|key| {
                Some((key.into(), pick(random, &[Some("a"), Some("a"), Some("b"), None])?.into()))
            });
            Object::Node(Arc::new(Node {
                name,
                labels: labels.chain([weight]).collect(),
                is_leaving: false,
                is_cordoned: false,
                is_unreachable: random.bool(),
                readiness: Default::default(),
                addresses: [[10, 244, number, 0].into(), [10, 96, 0, 4 + number].into()].into(),
                pool_addresses: None,
                boot_id: None,
            }))
        }
        _ => Object::Slice(Arc::new(Slice {
            name: Name::namespaced("ns", &random.u8(..8).to_string()),
            service,
            is_headless: random.u8(..10) == 0,
            is_fqdn: false,
            weight: pick(random, &WEIGHTS).parse().unwrap(),
            imported: (random.u8(..4) == 0).then(|| {
                Imported { import, cluster: Some(pick(random, &["home", "away"]).into()) }.into()
            }),
            ports: {
                let number = pick(random, &[8080, 8080, 8080, 80]);
                ports(random, number)
            },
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
        node_ports: (0..2).map(|_| random.bool().then(|| pick(random, &[80, 30_080]))).collect(),
        load_balancer_ips: ips(random),
        external_ips: ips(random),
        annotated_ips: ips(random),
        source_ranges: random.bool().then(|| "10.96.0.7/32".parse().unwrap()).into_iter().collect(),
        local: random.bool(),
        health_check_port: None,
    }
}

/// The address encodes the Service's number, so a test can tell whose backend it is.
fn endpoint(random: &mut Rng, service: u8) -> Endpoint {
    let hints = Hints { nodes: [].into(), zones: [pick(random, &["a", "b"]).into()].into() };
    Endpoint {
        ip: IpAddr::from([10, 244, service, random.u8(..6)]),
        pod: random.bool().then(|| PodId::of(&format!("{service}{}", random.u8(..2)))),
        ready: random.u8(..4) > 0,
        draining: random.bool(),
        terminating: false,
        node: (random.u8(..6) > 0).then(|| pick(random, &NODES).into()),
        zone: random.bool().then(|| pick(random, &["a", "b"]).into()),
        hints: (random.u8(..4) > 0).then(|| hints.into()),
        is_foreign: false,
    }
}

fn observation(random: &mut Rng) -> Observation {
    let ip = |random: &mut Rng, service| IpAddr::from([10, 244, service, random.u8(..6)]);
    let service = random.u8(..4);
    let probed = Address::new(ip(random, service), 8080, Protocol::Tcp);
    let pods = |random: &mut Rng| {
        let ips =
            |random: &mut Rng, service| (0..random.u8(..2)).map(|_| ip(random, service)).collect();
        (0..4).map(|service| (PodId::of(&format!("{service}0")), ips(random, service))).collect()
    };
    match random.u8(..11) {
        0 => Observation::ObjectsPredateReboot(random.u8(..4) == 0),
        1 => Observation::Pods(Some(pods(random))),
        8.. => {
            let ejected = [(probed.socket_addr(), Protocol::Tcp)].into();
            let report =
                PodReport { pods: pods(random), excludes_unlisted_pods: random.bool(), ejected };
            let words = [
                PeerReport::Dead,
                PeerReport::Awaited { may_have_rebooted: random.bool() },
                PeerReport::Received(report.into()),
            ];
            Observation::Peers(vec![(
                pick(random, &NODES[1..]).into(),
                words.get(random.usize(..4)).cloned(),
            )])
        }
        2..5 => Observation::Ejected(probed, random.u8(..4) > 0),
        5 => Observation::Degraded(probed, random.u8(..4) > 0),
        _ => Observation::PassedProbe(probed, random.u8(..4) > 0),
    }
}

/// What a state has been given, apart from the node's addresses.
#[derive(Default)]
pub struct Given {
    pub objects: Vec<Object>,
    pub observations: Vec<Observation>,
}

pub fn for_each_history(mut check: impl FnMut(&State, &BTreeSet<Address>, Given, &mut Rng)) {
    for seed in 0..100 {
        let mut random = Rng::with_seed(seed);
        let mut state = State::new("here".into(), Some("home".into()));
        let mut objects = BTreeMap::<(Kind, Name), Object>::new();
        let mut dirty = BTreeSet::new();
        let mut observations = Vec::new();
        check(&state, &dirty, Given::default(), &mut random);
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
            dirty.clear();
            state.apply(change, &mut dirty);
            let observation = observation(&mut random);
            observations.push(observation.clone());
            state.note(observation, &mut dirty);
            let given = Given {
                objects: objects.values().cloned().collect(),
                observations: observations.clone(),
            };
            check(&state, &dirty, given, &mut random);
        }
    }
}
