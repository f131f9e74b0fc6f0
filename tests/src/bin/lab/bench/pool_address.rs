//! Measures how evenly a pool spreads the connections to its address, and how long they pause when
//! the node that holds the address loses power.

use std::{
    collections::BTreeMap,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Http, Server, Shop, Site, repeat_during};

use super::{
    Effort,
    figure::Unit,
    in_a_lab_of_its_own,
    report::{Report, slowest, yes_or_no},
};

const NODES: [usize; 3] = [0, 1, 2];
const CONNECTIONS: u32 = 10_000;
const MAX_DEVIATION: f64 = 0.05;
const OPEN_CONNECTIONS: usize = 300;
/// Each open connection has a request this often, so that some are under way when the power fails.
const REQUEST_INTERVAL: Duration = Duration::from_millis(100);

pub fn measure(effort: &Effort, report: &mut Report) {
    let mut pauses = Vec::new();
    (0..effort.trials).for_each(|_| in_a_lab_of_its_own(|| pauses.push(longest_pause())));
    let what = "Open connections to other nodes' pods pause when the holder loses power";
    report.peers.push(slowest(what, &pauses, 3.0));
    in_a_lab_of_its_own(|| {
        let (shop, _servers) = shop();
        let mut counts = BTreeMap::<_, u32>::new();
        for _ in 0..CONNECTIONS {
            *counts.entry(shop.client.ask(Shop::frontends(80)[0]).unwrap()).or_default() += 1;
        }
        let even = f64::from(CONNECTIONS) / NODES.len() as f64;
        let deviation =
            counts.values().map(|&count| (f64::from(count) / even - 1.0).abs()).fold(0.0, f64::max);
        report.peers.push(vec![
            "A node's part of 10,000 connections to the address differs from a third".into(),
            Unit::Percent.show(deviation),
            Unit::Percent.show(MAX_DEVIATION),
            yes_or_no(deviation < MAX_DEVIATION),
        ]);
    });
}

fn shop() -> (Shop, Vec<Server>) {
    let shop = Shop::on(Site::with_manifests(), NODES.len(), Shop::LABELS);
    let servers = shop.pods.iter().map(|pod| pod.serve(8080)).collect();
    shop.publish(&Shop::service("s", 80).tcp(80, 8080), &NODES, &[]);
    shop.wait_for_spread(&NODES, "s", &NODES);
    (shop, servers)
}

/// Cuts the holder's power, and returns the time of the slowest request to another node's pod.
fn longest_pause() -> Duration {
    let (mut shop, _servers) = shop();
    let holder = shop.holder(0, Shop::IPS[0]);
    let connect = |_| shop.client.connect(Shop::frontends(80)[0]).unwrap();
    let survives = |open: &Http| open.ask().unwrap() != shop.pods[holder].name;
    let open = Vec::from_iter((0..OPEN_CONNECTIONS).map(connect).filter(survives));
    let mut pauses = vec![Duration::ZERO; open.len()];
    let clients = open.iter().zip(&mut pauses).map(|(connection, longest)| {
        move || {
            let asked = Instant::now();
            connection.ask().unwrap();
            *longest = asked.elapsed().max(*longest);
        }
    });
    repeat_during(REQUEST_INTERVAL, clients, |progress| {
        // The power fails at a random point between the agents' pings.
        thread::sleep(Duration::from_millis(fastrand::u64(1000..2000)));
        shop.cut_power(holder);
        progress.wait_for_a_round();
    });
    pauses.into_iter().max().unwrap()
}
