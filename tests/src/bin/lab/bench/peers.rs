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
    Effort,
    contender::cpu_of,
    in_a_lab_of_its_own,
    report::{Report, slowest, yes_or_no},
};

const LARGE: usize = 50;
const MAX_IDLE_BYTES: f64 = 2000.0;
/// The target for an idle agent, as a share of one core.
const MAX_IDLE_CPU: f64 = 0.001;
const SHOP: [(&str, &str); 1] = [("nearside/pool", "shop")];
const CONNECT_TIMEOUT: Duration = Duration::from_millis(30);
/// The pause that lets the membership gossip die down after a change.
const SETTLE_TIME: Duration = Duration::from_secs(5);

pub fn measure(effort: &Effort, report: &mut Report) {
    let row = |what: String, [figure, limit]: [f64; 2], show: fn(f64) -> String| {
        vec![what, show(figure), show(limit), yes_or_no(figure <= limit)]
    };
    let rows = |pool: &str, Idle { bytes, cpu }| {
        [
            row(format!("An idle node sends, in {pool}"), [bytes, MAX_IDLE_BYTES], |bytes| {
                format!("{:.2} kB/s", bytes / 1e3)
            }),
            row(format!("An idle agent uses, in {pool}"), [cpu, MAX_IDLE_CPU], |cpu| {
                format!("{:.2}% of a core", cpu * 100.0)
            }),
        ]
    };
    in_a_lab_of_its_own(|| {
        let Small { reboots, endpoints_left, takeovers, idle } = small(effort.trials);
        report.peers.extend([
            slowest(
                "Every Service answers from each of 3 nodes that have rebooted",
                &reboots,
                10.0,
            ),
            slowest("The endpoints of a node that is cut off are out", &endpoints_left, 3.0),
            slowest("Its address answers again", &takeovers, 3.0),
        ]);
        report.peers.extend(rows("a pool of 3 with an address", idle));
    });
    super::pool_address::measure(effort, report);
    in_a_lab_of_its_own(|| {
        let (spreads, idle) = large(LARGE, effort.trials);
        let what = format!("A pod's new address is in use on all of {LARGE} nodes");
        report.peers.push(slowest(&what, &spreads, 5.0));
        report.peers.extend(rows(&format!("a pool of {LARGE}"), idle));
    });
}

struct Small {
    reboots: Vec<Duration>,
    endpoints_left: Vec<Duration>,
    takeovers: Vec<Duration>,
    idle: Idle,
}

/// What the busiest node spends in a second.
struct Idle {
    /// Whole Ethernet frames are counted.
    bytes: f64,
    cpu: f64,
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
        let held = pool.members[0].status()["addresses"][0]["node"].clone();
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
    Small { reboots, endpoints_left, takeovers, idle: idle(&pool) }
}

/// Returns the times from a change in one node's runtime until all nodes have it, and the idle
/// costs.
fn large(size: usize, trials: usize) -> (Vec<Duration>, Idle) {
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
    (spreads, idle(&pool))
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

fn idle(pool: &Pool) -> Idle {
    let sent = || {
        let counters =
            pool.site.switch.within(|| fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
        let ports = counters.lines().filter(|line| line.trim_start().starts_with("node"));
        Vec::from_iter(
            ports.map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap()),
        )
    };
    thread::sleep(SETTLE_TIME);
    let counts = || [sent(), Vec::from_iter(pool.members.iter().map(|m| cpu_of(&m.node)))];
    let (before, started) = (counts(), Instant::now());
    thread::sleep(2 * SETTLE_TIME);
    let (after, seconds) = (counts(), started.elapsed().as_secs_f64());
    let [bytes, cpu] = [0, 1].map(|kind| {
        let rises = after[kind].iter().zip(&before[kind]).map(|(after, before)| after - before);
        rises.fold(0.0, f64::max) / seconds
    });
    Idle { bytes, cpu }
}
