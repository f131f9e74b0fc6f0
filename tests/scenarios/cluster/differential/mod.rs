//! The same generated Services and changes go to real kube-proxy and to nearside, on two nodes
//! that mirror each other, and the same clients must see the same.

mod case;
mod observe;

use std::{sync::Mutex, thread};

use case::{Case, Target};
use nearside_lab::{Host, Node, Service, Site, at};
use observe::{Outcome, observe};

use crate::TARGET;

const SERVICES: usize = 50;
const PROBERS: usize = 16;
/// An observation is a sample, which now and then misses a backend.
const ATTEMPTS: usize = 6;

/// One balancer's node, with its clients and backends.
struct Side {
    backend: Host,
    pod: Host,
    unhooked: Host,
    outside: Node,
    node: Node,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Client {
    Pod,
    /// As a pod in a VM is. To kube-proxy it is a pod like any other.
    UnhookedPod,
    Host,
    Outside,
}

impl Side {
    fn new(site: &Site, node: Node) -> Self {
        let [backend, pod] =
            ["backend", "pod"].map(|role| node.pod(&format!("{}-{role}", node.name)));
        let outside = site.bare_node(&format!("{}-outside", node.name));
        outside.ip(&format!(
            "route add 192.0.2.0/24 via {}\nroute add 2001:db8::/64 via {}",
            node.ipv4, node.ipv6
        ));
        Self { backend, unhooked: site.unhooked(&pod), pod, outside, node }
    }

    fn client(&self, client: Client) -> &Host {
        match client {
            Client::Pod => &self.pod,
            Client::UnhookedPod => &self.unhooked,
            Client::Host => &self.node,
            Client::Outside => &self.outside,
        }
    }
}

/// Equal, or different in one of the ways that the manual lists as deliberate.
fn agree(theirs: &Outcome, ours: &Outcome, case: &Case, client: Client, target: Target) -> bool {
    match (theirs, ours) {
        (Outcome::Answered(theirs), Outcome::Answered(ours)) => {
            let keeps_the_address_too =
                |(name, &kept): (&String, &bool)| ours.get(name).is_some_and(|&ours| ours || !kept);
            match case.has_affinity {
                true => theirs.len() == 1 && ours.len() == 1,
                false => theirs.len() == ours.len() && theirs.iter().all(keeps_the_address_too),
            }
        }
        (Outcome::Silent, Outcome::Refused) => {
            case.internal_local
                && target == Target::ClusterIp
                && matches!(client, Client::Pod | Client::Host)
        }
        _ => theirs == ours,
    }
}

#[test]
fn nearside_answers_as_kube_proxy_does() {
    let wanted = std::env::var("LAB_CASES").map_or(100, |cases| cases.parse::<usize>().unwrap());
    let site = Site::with_api_server();
    let sides =
        [site.bare_node("theirs"), site.node("ours", "site")].map(|node| Side::new(&site, node));
    let _kube_proxy = sides[0].node.start_kube_proxy(&site);
    let far_node = site.bare_node("far");
    let far = far_node.pod("far-backend");
    let backends: [&[&Host]; 4] = [
        &[&sides[0].backend, &sides[1].backend],
        &[&sides[0].node, &sides[1].node],
        &[&far],
        &[&far_node],
    ];
    let _servers: Vec<_> = backends.concat().iter().map(|host| host.serve(TARGET)).collect();

    let mut random = fastrand::Rng::with_seed(5);
    let mut cases: Vec<Case> = Vec::new();
    let (differences, mut seen) = (Mutex::new(Vec::new()), Mutex::new([0; 3]));
    for round in 0..wanted.div_ceil(SERVICES) {
        for index in 0..SERVICES {
            if round == 0 {
                cases.push(Case::create(&site, index, &sides, &mut random));
            } else if random.bool() {
                cases[index].delete(&site);
                cases[index] = Case::create(&site, index, &sides, &mut random);
            }
            cases[index].change_endpoints(&site, &backends, &mut random);
        }
        // Written last, so a balancer that serves it has the whole round.
        let marker = Service::new(&format!("round-{round}"), &format!("10.96.9.{}", round + 1))
            .tcp(80, TARGET);
        site.apply(&marker);
        site.apply(marker.slice(&[&far]));
        sides.iter().for_each(|side| {
            side.pod.reaches(at(&format!("10.96.9.{}:80", round + 1)), &[&far.name])
        });

        let probes =
            Mutex::new(cases.iter().flat_map(|case| case.probes().map(move |probe| (case, probe))));
        let next_probe = || probes.lock().unwrap().next();
        let compare = |(case, (client, target)): (&Case, _)| {
            for attempt in 1..=ATTEMPTS {
                let [theirs, ours] =
                    sides.each_ref().map(|side| observe(side, client, case, target, attempt));
                if agree(&theirs, &ours, case, client, target) {
                    seen.lock().unwrap()[ours.class()] += 1;
                    return;
                }
                if attempt == ATTEMPTS {
                    differences.lock().unwrap().push(format!("{client:?} to {target:?}: kube-proxy {theirs:?}, nearside {ours:?}\n    {case}"));
                }
            }
        };
        thread::scope(|scope| {
            for _ in 0..PROBERS {
                scope.spawn(|| std::iter::from_fn(next_probe).for_each(compare));
            }
        });
    }
    let (differences, seen) = (differences.into_inner().unwrap(), seen.get_mut().unwrap());
    println!("answered, refused and silent alike: {seen:?}");
    assert!(
        differences.is_empty(),
        "{} differences:\n{}",
        differences.len(),
        differences.join("\n")
    );
    assert!(seen.iter().all(|&count| count > 0));
}
