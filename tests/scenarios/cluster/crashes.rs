//! Agents that are killed at random moments while backends change, and a long soak test.

use std::{
    collections::BTreeSet,
    fs, thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Lane, Node, Server, Service, Site, at, eventually_eq, under_load};

use crate::{TARGET_PORT, VIP, packet::Edge};

const PODS: usize = 12;

/// Rotates a Service's backends through pods on both nodes. A few turns after a pod has left the
/// Service it answers "stranger", so a request to a stale backend fails the scenario.
struct Churn<'a> {
    site: &'a Site,
    service: &'a Service,
    pods: Vec<(Host, Server)>,
    turn: usize,
    random: fastrand::Rng,
}

impl Churn<'_> {
    /// Slides the window of backends on by one pod, resizes it at random, and returns its
    /// addresses.
    fn change(&mut self) -> BTreeSet<String> {
        self.turn += 1;
        let pod = |offset| &self.pods[(self.turn + offset) % PODS];
        (0..6).for_each(|offset| pod(offset).1.answer_as("right"));
        pod(PODS - 3).1.answer_as("stranger");
        let backends: Vec<_> = (0..self.random.usize(1..=6)).map(|offset| &pod(offset).0).collect();
        self.site.apply(self.service.slice(&backends));
        backends.iter().map(|pod| format!("{}:{TARGET_PORT}", pod.ipv4)).collect()
    }
}

#[track_caller]
fn wait_for_addresses(node: &Node, backends: BTreeSet<String>) {
    let sets = || {
        let ours = node
            .kernel_view()
            .into_iter()
            .filter(|(key, _)| key.starts_with("10.") && key.contains("80/"));
        let without_protocol =
            |set: Vec<String>| set.iter().map(|b| b.split('/').next().unwrap().into()).collect();
        ours.map(|(_, set)| without_protocol(set)).collect::<BTreeSet<BTreeSet<String>>>()
    };
    eventually_eq(sets, BTreeSet::from([backends]));
}

/// Runs `work` under load on both paths, and then checks that the BPF maps equal those that a fresh
/// agent writes.
fn with_churn(work: impl FnOnce(&mut Churn, &mut Node)) {
    let mut edge = Edge::on(Site::with_api_server(), Node::pod);
    let pods = (0..PODS).map(|number| {
        let pod = [&edge.n1, &edge.n2][number % 2].pod(&format!("pod-{number}"));
        let server = pod.serve(TARGET_PORT);
        (pod, server)
    });
    let random = fastrand::Rng::with_seed(9);
    let mut churn =
        Churn { site: &edge.site, service: &edge.service, pods: pods.collect(), turn: 0, random };
    wait_for_addresses(&edge.n1, churn.change());
    let pod = edge.n1.pod("client");
    let unhooked = edge.site.unhooked(&pod);
    unhooked.reaches(at(VIP), &["right"]);
    let lanes = [(&pod, at(VIP)), (&unhooked, at(VIP)), (&*edge.outside, edge.node_ports()[0])];
    under_load(&lanes.map(|(client, to)| Lane::churning(client, to, "right")), || {
        work(&mut churn, &mut edge.n1)
    });

    let content =
        |node: &Node| (node.kernel_view(), ["backends", "members"].map(|map| node.dump(map).len()));
    eventually_eq(|| edge.n1.dump("backends").len(), edge.n1.slots_in_use());
    let survived = content(&edge.n1);
    edge.n1.wipe_datapath();
    fs::remove_dir_all(edge.n1.state_dir()).unwrap();
    edge.n1.start_agent(&[]);
    assert_eq!(content(&edge.n1), survived);
    edge.site.delete(&edge.service);
    // Only the `kubernetes` Service remains.
    eventually_eq(
        || ["frontends", "backends", "members"].map(|map| edge.n1.dump(map).len()),
        [1, 1, 0],
    );
}

fn kill_at_random(rounds: usize) {
    with_churn(|churn, node| {
        let mut random = churn.random.fork();
        let mut start_up = Duration::ZERO;
        for _ in 0..rounds {
            let backends = churn.change();
            thread::sleep(Duration::from_micros(random.u64(..4000)));
            // Agents start with different map sizes, so that a kill can interrupt a map migration.
            let flags = [["--max-flows=9000"], ["--max-backends=999"], ["--max-flows=20000"]];
            node.launch_agent(node.agent_command().args(flags[random.usize(..3)]));
            thread::sleep(start_up.mul_f64(0.5 + random.f64() * 0.6));
            let started = Instant::now();
            node.start_agent(&flags[random.usize(..3)]);
            start_up = started.elapsed();
            wait_for_addresses(node, backends);
        }
    });
}

#[test]
fn killing_the_agent_costs_no_connection_and_shows_no_wrong_backend() {
    kill_at_random(8);
}

#[test]
#[ignore = "long"]
fn a_hundred_kills_cost_no_connection_and_show_no_wrong_backend() {
    kill_at_random(100);
}

/// Besides the backends, whole Services, pod devices and dead backends come and go.
#[test]
#[ignore = "long"]
fn twenty_minutes_of_churn_leak_no_memory_descriptors_or_map_entries() {
    const MINUTES: usize = 20;
    let mut samples = Vec::new();
    with_churn(|churn, node| {
        for minute in 0..MINUTES {
            let started = Instant::now();
            while started.elapsed() < Duration::from_secs(60) {
                let (backends, turn) = (churn.change(), churn.turn);
                let passing = Service::new(
                    &format!("passing-{turn}"),
                    &format!("10.96.{}.{}", 1 + turn / 250, 1 + turn % 250),
                );
                let passing = passing.tcp(81, 1 + turn as u16 % 8000);
                churn.site.apply(&passing);
                churn.site.apply(passing.slice(&[&churn.pods[0].0]));
                node.ip("link add passing type veth peer name passing-peer");
                wait_for_addresses(node, backends);
                let frontend = at(&format!("10.96.{}.{}:81", 1 + turn / 250, 1 + turn % 250));
                churn.pods[2].0.is_refused(frontend);
                node.ip("link delete passing");
                churn.site.delete(passing.slice(&[]));
                churn.site.delete(&passing);
                thread::sleep(Duration::from_millis(200));
            }
            let descriptors =
                fs::read_dir(format!("/proc/{}/fd", node.agent().pid())).unwrap().count();
            let entries =
                ["frontends", "backends", "members", "devices"].map(|map| node.dump(map).len());
            let sample = [
                node.agent_memory("VmRSS"),
                descriptors as f64,
                entries.iter().sum::<usize>() as f64,
            ];
            println!(
                "minute {minute}, change {}: MiB, descriptors, entries {sample:.1?}",
                churn.turn
            );
            samples.push(sample);
        }
    });
    for (measure, slack) in [1.0, 8.0, 60.0].into_iter().enumerate() {
        let least =
            |samples: &[[f64; 3]]| samples.iter().map(|s| s[measure]).fold(f64::MAX, f64::min);
        assert!(
            least(&samples[MINUTES - 5..]) <= least(&samples[2..7]) + slack,
            "measure {measure}"
        );
    }
}
