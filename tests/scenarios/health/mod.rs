//! Backend health: backends that fail while the cluster still lists them as ready.

mod on_the_host;
mod outages;
mod ports;

use std::{
    io::{self, Write},
    net::SocketAddr,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use nearside_lab::{
    Host, Node, Service, Udp, at, eventually, eventually_eq, output, repeat_during,
};
use serde_json::Value;

use crate::{TARGET_PORT, VIP, VIP6, packet::Edge};

const CONNECT_TIMEOUT: Duration = Duration::from_millis(100);

/// Returns a site whose Service prefers the pod `local`, and has `remote` in the next tier.
fn tiered(change: impl FnOnce(Service) -> Service) -> Edge {
    let mut edge = Edge::new();
    edge.service = change(edge.service.clone()).annotated("nearside/locality", "node,pool");
    edge.site.apply(&edge.service);
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    edge.site.apply(edge.service.slice6(&[&edge.local, &edge.remote]));
    eventually("the local backend alone", || {
        let mut view = edge.n1.kernel_view();
        view.remove("10.96.0.1:443/6");
        let is_local = |set: &Vec<String>| {
            set.len() == 1 && ["10.244.1.", "f4:1:"].iter().any(|net| set[0].contains(net))
        };
        // If the ports have changed, the old frontends go before the new ones come.
        if !view.is_empty() && view.values().all(is_local) { Ok(()) } else { Err(view) }
    });
    edge
}

/// Counts the agent's probes, which are the only TCP connections that the node itself opens.
fn probes(edge: &Edge) -> u64 {
    edge.n1.statistic("Tcp", "ActiveOpens")
}

/// Runs a command of nearside, such as `explain s`, and returns its JSON.
fn json(node: &Node, command: &str) -> Value {
    let mut words = command.split(' ');
    let printed = node.nearside(words.next().unwrap()).args(words).args(["-o", "json"]).output();
    serde_json::from_slice(&printed.unwrap().stdout).unwrap()
}

/// Returns what `explain` says about the endpoint `backend` of `frontend`.
fn explained(node: &Node, frontend: &str, backend: &Host) -> Value {
    let explanation = json(node, &format!("explain {frontend}"));
    let mut endpoints =
        explanation["services"][0]["routes"][0]["endpoints"].as_array().unwrap().iter();
    endpoints.find(|endpoint| endpoint["address"] == backend.ipv4.to_string()).unwrap().clone()
}

#[track_caller]
fn assert_explains(node: &Node, frontend: &str, sentence: &str) {
    let text = output(node.nearside("explain").arg(frontend));
    assert!(text.contains(sentence), "{text}");
}

#[track_caller]
fn assert_never_ejected(node: &Node) {
    let log = node.agent().log();
    assert!(!log.contains(" is out"), "{log}");
}

fn probes_sent(node: &Node) -> u64 {
    let connection = node.connect(at("127.0.0.1:10249")).unwrap();
    write!(&connection.0, "GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let metrics = io::read_to_string(&connection.0).unwrap();
    let count = metrics.lines().find_map(|line| line.strip_prefix("nearside_probes_total "));
    count.unwrap().parse().unwrap()
}

#[test]
fn a_backend_that_refuses_is_ejected_and_restored_on_either_path() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    for (client, frontend) in [
        (&pod, at(VIP)),
        (&pod, at(VIP6)),
        (&unhooked, at(VIP)),
        (&*edge.outside, edge.node_ports()[1]),
    ] {
        edge.servers[0] = None;
        client.reaches(frontend, &["remote"]);
        client.udp(frontend).wait_for_answer(Some("remote"), |socket| socket.ask_at(frontend));
        edge.servers[0] = Some(edge.local.serve(TARGET_PORT));
        client.reaches(frontend, &["local"]);
    }
    edge.n1.wait_for_log(&["backend 10.244.1.2:8080/TCP is out"]);
}

#[test]
fn a_backend_that_goes_silent_is_ejected_and_restored_on_either_path() {
    let edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let paths = [(&pod, at(VIP)), (&*edge.outside, edge.node_ports()[0])];
    for (client, frontend) in paths {
        edge.local.set_silent(true);
        // Only one connection is made, so its retransmitted SYN is the only evidence of the
        // failure.
        let _ = client.connect_within(frontend, Duration::from_millis(1500));
        eventually_eq(|| edge.n1.kernel_view()[&format!("{VIP}/6")].clone(), ["10.244.2.2:8080/6"]);
        client.reaches(frontend, &["remote"]);
        edge.local.set_silent(false);
        // The next round's one connection must go to `local`. The frontends are updated one after
        // another, so wait for both.
        for (client, frontend) in paths {
            client.reaches(frontend, &["local"]);
        }
    }
}

#[test]
fn silent_and_refusing_backends_are_ejected_with_no_programs_on_pod_devices() {
    let mut edge = tiered(|service| service);
    edge.n1.start_agent(&["--packet-path", "uplinks"]);
    let pod = edge.n1.pod("pod");
    edge.local.set_silent(true);
    let _patient = pod.connect_within(at(VIP), Duration::from_millis(1500));
    pod.reaches(at(VIP), &["remote"]);
    edge.local.set_silent(false);
    pod.reaches(at(VIP), &["local"]);
    edge.servers[0] = None;
    pod.reaches(at(VIP), &["remote"]);
}

#[test]
fn a_backend_on_the_node_itself_is_ejected_when_it_refuses() {
    let edge = tiered(|service| service);
    let server = edge.n1.serve(TARGET_PORT);
    edge.site.apply(edge.service.slice(&[&edge.n1, &edge.remote]));
    edge.n1.reaches(at(VIP), &["n1"]);
    drop(server);
    edge.n1.reaches(at(VIP), &["remote"]);
}

#[test]
fn a_silent_backend_is_ejected_under_udp_load_alone() {
    let edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let node_port = edge.node_ports()[0];
    for (socket, to) in [
        (pod.udp(at(VIP)), Some(at(VIP))),
        (pod.connect_udp(at(VIP)), None),
        (edge.outside.udp(node_port), Some(node_port)),
    ] {
        let ask = |socket: &Udp| to.map_or_else(|| socket.ask(), |to| socket.ask_at(to));
        // Until the backend has answered once, the agent must assume that it is a one-way server.
        socket.wait_for_answer(Some("local"), ask);
        for (is_silent, answer) in [(true, "remote"), (false, "local")] {
            edge.local.set_silent(is_silent);
            socket.wait_for_answer(Some(answer), ask);
        }
    }
}

#[test]
fn a_udp_only_backend_is_ejected_when_it_refuses() {
    let mut edge = tiered(|_| {
        Service::new("s", "10.96.0.80,fd00:96::80")
            .udp(80, TARGET_PORT)
            .annotated("nearside/locality", "node,pool")
    });
    let pod = edge.n1.pod("pod");
    let socket = pod.udp(at(VIP));
    edge.servers[0] = None;
    socket.wait_for_answer(Some("remote"), |socket| socket.ask_at(at(VIP)));
    edge.servers[0] = Some(edge.local.serve(TARGET_PORT));
    socket.wait_for_answer(Some("local"), |socket| socket.ask_at(at(VIP)));
}

#[test]
fn a_udp_only_dns_backend_is_ejected_when_it_goes_silent() {
    let edge = tiered(|_| {
        Service::new("s", "10.96.0.80,fd00:96::80")
            .udp(53, TARGET_PORT)
            .annotated("nearside/locality", "node,pool")
    });
    let (pod, frontend) = (edge.n1.pod("pod"), at("10.96.0.80:53"));
    let socket = pod.udp(frontend);
    for (is_silent, answer) in [(true, "remote"), (false, "local")] {
        edge.local.set_silent(is_silent);
        socket.wait_for_answer(Some(answer), |socket| socket.ask_at(frontend));
    }
}

#[test]
fn a_dead_backend_stays_ejected_through_a_restart() {
    let mut edge = tiered(|service| service);
    edge.servers[0] = None;
    edge.n1.reaches(at(VIP), &["remote"]);
    edge.n1.start_agent(&[]);
    assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "remote");
    edge.servers[0] = Some(edge.local.serve(TARGET_PORT));
    edge.n1.reaches(at(VIP), &["local"]);
    eventually_eq(|| edge.n1.dump("verdicts").len(), 0);
}

#[test]
fn health_is_ignored_when_every_backend_is_ejected() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    edge.servers = [None, None];
    eventually("both out", || {
        assert!(pod.ask(at(VIP)).is_err());
        let is_out = |ip| edge.n1.agent().log().contains(&format!("{ip}:8080/TCP is out"));
        (is_out(edge.local.ipv4) && is_out(edge.remote.ipv4)).then_some(()).ok_or(())
    });
    eventually_eq(|| edge.n1.kernel_view()[&format!("{VIP}/6")].clone(), ["10.244.1.2:8080/6"]);
}

#[test]
fn only_failures_and_a_remote_backends_first_use_cause_probes() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let busy = |edge: &Edge| {
        for (client, frontend) in
            [(&pod, at(VIP)), (&*edge.outside, edge.node_ports()[0])].repeat(50)
        {
            client.ask(frontend).unwrap();
            client.transient_udp(frontend, Duration::from_secs(20)).ask_at(frontend).unwrap();
        }
    };
    busy(&edge);
    assert_eq!(probes(&edge), 0);
    edge.set_backend(&edge.remote);
    busy(&edge);
    eventually_eq(|| probes(&edge), 1);
    busy(&edge);
    assert_eq!(probes(&edge), 1);

    // The annotation and the flag each turn health checking off.
    edge.servers[1] = None;
    for (annotation, flag) in [("False", "true"), ("true", "false")] {
        edge.site.apply(&edge.service.clone().annotated("nearside/backend-health", annotation));
        edge.n1.start_agent(&["--backend-health", flag]);
        (0..100).for_each(|_| assert!(pod.ask(at(VIP)).is_err()));
        assert_eq!(probes(&edge), 1);
    }
}

#[test]
fn a_client_that_policy_denies_cannot_keep_a_remote_backend_ejected() {
    for verdict in ["prohibit", "blackhole"] {
        let edge = Edge::new();
        edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
        let [allowed, denied] = ["allowed", "denied"].map(|name| edge.n1.pod(name));
        allowed.reaches(at(VIP), &["local", "remote"]);
        eventually_eq(|| probes(&edge), 1);
        for host in [&denied, &edge.n1] {
            edge.n2.ip(&format!(
                "rule add priority 1 from {} to {} {verdict}",
                host.ipv4, edge.remote.ipv4
            ));
        }
        while_connecting(&denied, at(VIP), |failures| {
            // Whatever the first probes found, the remote backend must be in use after each later
            // probe.
            for count in 2..5 {
                eventually("another probe", || {
                    allowed.ask(at(VIP)).unwrap();
                    // One client's timeouts cause no probe while other clients get answers.
                    let is_unnoticed =
                        verdict == "blackhole" && failures.load(Relaxed) > 12 * count;
                    (is_unnoticed || probes(&edge) > count).then_some(()).ok_or(())
                });
                allowed.reaches(at(VIP), &["local", "remote"]);
            }
        });
    }
}

/// Runs `work` while `client` keeps connecting. `work` can read how many attempts have failed.
fn while_connecting(client: &Host, frontend: SocketAddr, work: impl FnOnce(&AtomicU64)) {
    let failures = AtomicU64::new(0);
    let connect = || {
        let has_failed = client.connect_within(frontend, CONNECT_TIMEOUT).is_err();
        failures.fetch_add(has_failed.into(), Relaxed);
    };
    repeat_during(CONNECT_TIMEOUT / 10, [connect], |_| work(&failures));
}
