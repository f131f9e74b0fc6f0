//! Differential test of nearside against the real kube-proxy.
//!
//! Two mirrored nodes get the same generated Services, changes, firewall rules and link faults, and
//! their clients must see the same results.

mod busy;
mod case;
mod compare;
mod firewall;
mod flow;
mod observe;
mod side;

use std::net::SocketAddr;

use case::{Case, Probe, Target};
use compare::Comparison;
use firewall::ForwardPolicy;
use nearside_lab::{Host, Service, Site};
use side::{Client, Side};

use crate::TARGET_PORT;

const SERVICES: usize = 50;

#[test]
fn nearside_answers_as_kube_proxy_does() {
    let wanted = std::env::var("LAB_CASES").map_or(100, |cases| cases.parse::<usize>().unwrap());
    let site = Site::with_api_server();
    let (theirs, mut ours) = (site.bare_node("theirs"), site.node("ours", "site"));
    ours.start_agent(&["--external-ip-ranges", "192.0.2.0/24,2001:db8::/64"]);
    let sides = [theirs, ours].map(|node| Side::new(&site, node));
    let _kube_proxy = sides[0].node.start_kube_proxy(&site);
    let far_node = site.bare_node("far");
    let far = far_node.pod("far-backend");
    let backends: [&[&Host]; 4] = [
        &[&sides[0].backend, &sides[1].backend],
        &[&sides[0].node, &sides[1].node],
        &[&far],
        &[&far_node],
    ];
    let _servers: Vec<_> = backends.concat().iter().map(|host| host.serve(TARGET_PORT)).collect();

    let mut random = fastrand::Rng::with_seed(5);
    let mut cases: Vec<Case> = Vec::new();
    let comparison = Comparison::of(&sides);
    for round in 0..wanted.div_ceil(SERVICES) {
        for index in 0..SERVICES {
            if round == 0 {
                cases.push(Case::create(&site, index, &sides, &mut random));
            } else if random.bool() {
                cases[index].delete(&site);
                cases[index] = Case::create(&site, index, &sides, &mut random);
            }
            cases[index].change_endpoints(&site, &backends, &mut random);
            cases[index].change_traffic(&mut random);
        }
        let policy = [ForwardPolicy::Accept, ForwardPolicy::DropUnlessDnat][round % 2];
        sides.iter().for_each(|side| side.reset_firewall(policy, &sides));
        let link = side::change_links(&sides, &mut random);
        await_round(&site, round, &sides, &far);

        let context = format!("round {round}, forward policy {policy:?}, {link}");
        // The cases' firewall rules deliberately do not apply to the socket path, so its clients
        // are probed before the rules are added.
        comparison.probe(&cases, &context, |client| !client.uses_the_packet_path());
        sides.iter().for_each(|side| side.add_rules(&cases, &far));
        comparison.probe(&cases, &context, Client::uses_the_packet_path);
    }
    comparison.conclude();
}

/// Waits until both balancers have applied the round, by adding a marker Service last and waiting
/// until it answers. The marker is dual-stack, because kube-proxy syncs each family separately.
fn await_round(site: &Site, round: usize, sides: &[Side; 2], backend: &Host) {
    let ips = [format!("10.96.9.{}", round + 1), format!("fd00:96::9{round:03}")];
    let marker = Service::new(&format!("round-{round}"), &ips.join(",")).tcp(80, TARGET_PORT);
    site.apply(&marker);
    site.apply(marker.slice(&[backend]));
    site.apply(marker.slice6(&[backend]));
    for ip in ips {
        let frontend = SocketAddr::new(ip.parse().unwrap(), 80);
        sides.iter().for_each(|side| side.pod.reaches(frontend, &[&backend.name]));
    }
}
