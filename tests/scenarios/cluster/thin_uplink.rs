//! Compares the bytes that the agent and kube-proxy download from the API server.
//!
//! `LAB_CHURN_PERIOD` and `LAB_OUTAGES` vary the run, to measure the other rows in docs/watches.md.

use std::{
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Node, Site, Uplink, eventually, fleet, output};

const NODES: usize = 500;
const SERVICES: usize = 200;
/// A kubelet whose status has not changed reports once in this many seconds.
const REPORT_INTERVAL: usize = 300;
/// The seconds between two changes of slices, anywhere in the fleet.
const CHURN_INTERVAL: usize = 5;
const OUTAGES: [std::ops::Range<usize>; 2] = [60..70, 150..210];

/// Returns how many pods a Service has. Most have few, some have 20, and a few fill a slice.
pub fn pods(service: usize) -> usize {
    match service % 20 {
        0 => 100,
        1..=3 => 20,
        _ => 3,
    }
}

#[test]
#[ignore = "long"]
fn the_agent_takes_about_kube_proxys_bytes_and_none_for_nodes_outside_its_pool() {
    let site = Site::with_api_server();
    let api_server = site.api_server();
    let [mut ours, theirs] = [0, 1].map(|number| site.bare_node(&fleet::node_name(number)));
    let uplink = Uplink::meter(&site, &[&ours, &theirs]);
    let report = |node, second| api_server.report("kubelet", &fleet::node(node, second));
    let register = |number| {
        let mut node = fleet::node(number, 0);
        node.as_object_mut().unwrap().remove("status");
        site.apply(node);
        report(number, 0);
    };
    (0..fleet::POOL_SIZE).for_each(register);
    for number in 0..SERVICES {
        site.apply(&fleet::service(number));
        site.apply(fleet::slice(number, pods(number), 0));
    }
    ours.start_agent(&[]);
    let [small_start, _] = uplink.take_bytes(&ours);

    // The rest of the fleet registers and reports, which would be megabytes for a watch on every
    // Node.
    (fleet::POOL_SIZE..NODES).for_each(register);
    drop(ours.take_agent());
    let [meanwhile, _] = uplink.take_bytes(&ours);
    ours.start_agent(&[]);
    let _kube_proxy = theirs.start_kube_proxy(&site);
    register(1);
    let their_rules = || output(theirs.command("nft").args(["list", "ruleset"]));
    eventually("kube-proxy serve", || their_rules().find("app-199").ok_or(()));
    let start = [&ours, &theirs].map(|node| uplink.take_bytes(node));
    println!("to start among 5 Nodes: {small_start}; while 495 more arrive: {meanwhile}");
    assert!(start[0][0] < small_start + small_start / 10 && meanwhile < 40_000);

    // A Service's slice changes at a rate proportional to its number of pods.
    let mut random = fastrand::Rng::with_seed(7);
    let by_pods = Vec::from_iter((0..SERVICES).flat_map(|number| vec![number; pods(number)]));
    let churn_interval =
        std::env::var("LAB_CHURN_PERIOD").map_or(CHURN_INTERVAL, |s| s.parse().unwrap());
    let outages = std::env::var("LAB_OUTAGES").map_or(OUTAGES.len(), |s| s.parse().unwrap());
    let began = Instant::now();
    for second in 1..=REPORT_INTERVAL {
        thread::sleep(Duration::from_secs(second as u64).saturating_sub(began.elapsed()));
        match OUTAGES.iter().take(outages).any(|outage| outage.contains(&second)) {
            true => [&ours, &theirs].into_iter().for_each(|node| uplink.cut(node)),
            false => uplink.restore(),
        }
        let due = (0..NODES).filter(|node| node * 61 % REPORT_INTERVAL == second - 1);
        due.for_each(|node| report(node, second));
        if second % churn_interval == 0 {
            let number = random.choice(&by_pods).copied().unwrap();
            site.apply(fleet::slice(number, pods(number), second as u64));
        }
    }
    // Wait until the agent and kube-proxy have caught up, so that neither saves bytes by lagging
    // behind.
    site.apply(&fleet::service(SERVICES));
    site.apply(fleet::slice(SERVICES, 1, 0));
    ours.wait_for_backends("10.96.1.201:80/6", 1);
    eventually("kube-proxy catch up", || their_rules().find("app-200/tcp/tcp-80__").ok_or(()));

    let run = [&ours, &theirs].map(|node| uplink.take_bytes(node));
    println!("bytes [down, up] of [nearside, kube-proxy]: start {start:?}, run {run:?}");
    for [[ours, _], [theirs, _]] in [start, run] {
        assert!(ours * 2 <= theirs * 3, "{ours} bytes against {theirs}");
    }
}

#[test]
#[ignore = "long"]
fn weighted_nodes_cost_only_their_metadata_and_many_of_them_only_a_compressed_list() {
    const FEW: usize = 20;
    const MANY: usize = 300;
    let site = Site::with_api_server();
    let mut ours = site.bare_node(&fleet::node_name(0));
    let uplink = Uplink::meter(&site, &[&ours]);
    let weighted = |number, second| {
        let mut node = fleet::node(number * fleet::POOL_SIZE, second);
        node["metadata"]["labels"]["nearside/weight"] = "50".into();
        node
    };
    let report = |number, second| site.api_server().report("kubelet", &weighted(number, second));
    let register = |number| {
        let mut node = weighted(number, 0);
        node.as_object_mut().unwrap().remove("status");
        site.apply(node);
        report(number, 0);
    };
    // A Service that arrives later shows that the agent has read what came before.
    let bytes_until_service = |ours: &Node, number: usize| {
        site.apply(&fleet::service(number));
        site.apply(fleet::slice(number, 1, 0));
        ours.wait_for_backends(&format!("10.96.1.{}:80/6", number + 1), 1);
        uplink.take_bytes(ours)[0]
    };
    (0..=FEW).for_each(register);
    ours.start_agent(&[]);
    let small_start = bytes_until_service(&ours, 0);
    (1..=FEW).for_each(|number| report(number, 1));
    let watched = bytes_until_service(&ours, 1);

    drop(ours.take_agent());
    (FEW + 1..=MANY).for_each(register);
    uplink.take_bytes(&ours);
    ours.start_agent(&[]);
    let large_start = bytes_until_service(&ours, 2);
    (1..=100).for_each(|number| report(number, 2));
    let unwatched = bytes_until_service(&ours, 3);
    println!(
        "among {FEW}: start {small_start}, {FEW} reports {watched}; \
         among {MANY}: start {large_start}, 100 reports {unwatched}"
    );
    assert!(watched < 80_000 && unwatched < 20_000 && large_start < small_start + 30_000);
}
