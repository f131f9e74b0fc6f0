//! What an agent costs on a slow or metered link between EdgeCore and CloudCore.

use std::{
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Node, Platform, Site, eventually_with_backoff, fleet};

use crate::{cluster::thin_uplink::pods, tools};

const SERVICES: usize = 200;

/// Returns a node in a pool of five, in a cluster with 200 Services.
fn node_of_a_fleet(site: &Site) -> Node {
    (0..fleet::POOL_SIZE).for_each(|number| site.apply(fleet::node(number, 0)));
    for number in 0..SERVICES {
        site.apply(&fleet::service(number));
        site.apply(fleet::slice(number, pods(number), 0));
    }
    site.bare_node(&fleet::node_name(0))
}

#[test]
#[ignore = "long"]
fn two_hundred_services_are_served_within_a_minute_at_512_kbit() {
    let site = Site::behind(Platform::MetaServer);
    let mut node = node_of_a_fleet(&site);
    node.edge_core().throttle(512_000);
    node.edge_core().take_bytes();
    let started = Instant::now();
    node.start_agent(&[]);
    let (time, bytes) = (started.elapsed(), node.edge_core().take_bytes());
    println!("at 512 kbit/s, serving after {time:.0?} and {} kB", bytes / 1000);
    let view = node.kernel_view();
    assert_eq!(view.values().filter(|backends| !backends.is_empty()).count(), SERVICES);
    assert!(time < Duration::from_secs(60) && bytes < 4_000_000);
}

#[test]
#[ignore = "long"]
fn an_idle_node_costs_under_15_mb_a_day() {
    // This is a multiple of both the agent's period of 27 s and EdgeCore's period of 15 s.
    const MEASURED_SECONDS: u64 = 270;
    /// The weighted Nodes and the ServiceCIDRs are listed too seldom to appear in the measurement.
    const RARE_LISTS: u64 = (144 + 48) * 3000;
    let site = Site::behind(Platform::MetaServer);
    let mut node = node_of_a_fleet(&site);
    node.start_agent(&[]);
    // The agent lists Nodes again when one has been silent for minutes. The lab's Nodes never
    // report their status, so the rest of the pool is deleted to keep that list out of the count.
    (1..fleet::POOL_SIZE).for_each(|number| site.delete(fleet::node(number, 0)));
    let bytes_in = |seconds| {
        thread::sleep(Duration::from_secs(seconds));
        node.edge_core().take_bytes()
    };
    // The first watches make CloudCore fill the store, and the agent then lists again.
    let first_lists = node.edge_core().take_bytes();
    eventually_with_backoff("a quiet link", || {
        let (bytes, status) = (bytes_in(10), tools::json(&node, "status"));
        let is_current = status["agent"]["dataAgeSeconds"].as_u64().is_some_and(|age| age < 27);
        if bytes < 6000 && is_current { Ok(()) } else { Err(bytes) }
    });
    let daily = bytes_in(MEASURED_SECONDS) * 86_400 / MEASURED_SECONDS;
    println!("all lists: {} kB, idle: {} kB a day", first_lists / 1000, daily / 1000);
    assert!(daily + first_lists + RARE_LISTS < 15_000_000, "all lists are repeated once a day");
}
