//! Measures how fast a pool heals with the API server unreachable, and how much its agents send.

use std::{
    fs,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Member, Pool, Service, at, eventually, pod_reference};
use serde_json::json;

use super::{
    Effort, in_a_lab_of_its_own,
    report::{Report, slowest, yes_or_no},
};

const LARGE: usize = 50;
const MAX_IDLE_BYTES: f64 = 2000.0;
const SHOP: [(&str, &str); 1] = [("nearside/pool", "shop")];
const CONNECT_TIMEOUT: Duration = Duration::from_millis(30);
/// The pause that lets the membership gossip die down after a change.
const SETTLE_TIME: Duration = Duration::from_secs(5);

pub fn measure(effort: &Effort, report: &mut Report) {
    let bytes = |size: usize, bytes: f64| {
        let [shown, limit] =
            [bytes, MAX_IDLE_BYTES].map(|bytes| format!("{:.2} kB/s", bytes / 1e3));
        vec![
            format!("An idle node sends, in a pool of {size}"),
            shown,
            limit,
            yes_or_no(bytes < MAX_IDLE_BYTES),
        ]
    };
    in_a_lab_of_its_own(|| {
        let Small { reboots, endpoints_left, takeovers, idle_bytes } = small(effort.trials);
        report.peers.extend([
            slowest(
                "Every Service answers from each of 3 nodes that have rebooted",
                &reboots,
                10.0,
            ),
            slowest("The endpoints of a node that is cut off are out", &endpoints_left, 3.0),
            slowest("Its address answers again", &takeovers, 3.0),
            bytes(3, idle_bytes),
        ]);
    });
    super::pool_address::measure(effort, report);
    in_a_lab_of_its_own(|| {
        let (spreads, idle_bytes) = large(LARGE, effort.trials);
        let what = format!("A pod's new address is in use on all of {LARGE} nodes");
        report.peers.extend([slowest(&what, &spreads, 5.0), bytes(LARGE, idle_bytes)]);
    });
}

struct Small {
    reboots: Vec<Duration>,
    endpoints_left: Vec<Duration>,
    takeovers: Vec<Duration>,
    idle_bytes: f64,
}

fn small(trials: usize) -> Small {
    let mut pool = Pool::start(&[3, 3, 3], &SHOP);
    let (inside, outside) = (at("10.96.0.80:80"), at("10.0.0.240:80"));
    let service = Service::new("site", "10.96.0.80").tcp(80, 8080);
    let firsts = pool.members.iter().map(|member| &member.places[0]);
    pool.site.apply(
        firsts
            .fold(service.slice(&[]), |slice, (host, _, uid)| slice.and(host, pod_reference(uid))),
    );
    pool.site.apply(&service.annotated("nearside/addresses", "10.0.0.240"));
    pool.members
        .iter()
        .for_each(|member| member.node.wait_for_backends(&format!("{outside}/6"), 3));
    pool.site.api_server().stop();

    let reboots = Vec::from_iter((0..trials).map(|_| {
        pool.members.iter_mut().for_each(Member::power_off);
        pool.members.iter_mut().for_each(Member::shuffle_pods);
        let started = Instant::now();
        pool.members.iter_mut().for_each(Member::launch_agent);
        until_all_answer(&pool);
        started.elapsed()
    }));
    let client = pool.site.bare_node("outside");
    let (mut endpoints_left, mut takeovers) = (Vec::new(), Vec::new());
    for _ in 0..trials {
        thread::sleep(SETTLE_TIME);
        let held = pool.members[0].status()["addresses"][0]["node"].take();
        let holder =
            pool.members.iter().position(|member| held == json!(member.node.name)).unwrap();
        eventually("the site's address", || ask(&client, outside).ok_or(()));
        let (started, observer) = (Instant::now(), &pool.members[(holder + 1) % 3].node);
        pool.set_cut_off(holder, true);
        thread::scope(|scope| {
            // No client connects to this Service meanwhile, so the peers' protocol removes the
            // backend, not passive health checking.
            scope.spawn(|| {
                observer.wait_for_backends(&format!("{inside}/6"), 2);
                endpoints_left.push(started.elapsed());
            });
            eventually("the site's address", || ask(&client, outside).ok_or(()));
            takeovers.push(started.elapsed());
        });
        pool.set_cut_off(holder, false);
        pool.wait_for_peers();
    }
    Small { reboots, endpoints_left, takeovers, idle_bytes: idle_bytes(&pool) }
}

/// Returns the times from a change in one node's runtime until all nodes have it, and the idle
/// traffic.
fn large(size: usize, trials: usize) -> (Vec<Duration>, f64) {
    let mut pods = vec![0; size];
    pods[0] = 2;
    let mut pool = Pool::start(&pods, &SHOP);
    pool.site.api_server().stop();
    let spreads = Vec::from_iter((0..trials).map(|_| {
        let started = Instant::now();
        pool.members[0].shuffle_pods();
        until_all_answer(&pool);
        started.elapsed()
    }));
    (spreads, idle_bytes(&pool))
}

fn ask(client: &Host, frontend: SocketAddr) -> Option<String> {
    client.connect_within(frontend, CONNECT_TIMEOUT).ok()?.ask().ok()
}

fn until_all_answer(pool: &Pool) {
    for (member, (frontend, uid)) in
        pool.members.iter().flat_map(|m| pool.services().into_iter().map(move |s| (m, s)))
    {
        eventually(&uid, || ask(&member.node, frontend).filter(|answer| *answer == uid).ok_or(()));
    }
}

/// Returns the highest rate at which any node sends, in bytes of Ethernet frames per second.
fn idle_bytes(pool: &Pool) -> f64 {
    let sent = || {
        let counters =
            pool.site.switch.within(|| fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
        let ports = counters.lines().filter(|line| line.trim_start().starts_with("node"));
        Vec::from_iter(
            ports.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()),
        )
    };
    thread::sleep(SETTLE_TIME);
    let (before, started) = (sent(), Instant::now());
    thread::sleep(2 * SETTLE_TIME);
    let most = sent().into_iter().zip(before).map(|(now, before)| now - before).fold(0.0, f64::max);
    most / started.elapsed().as_secs_f64()
}
