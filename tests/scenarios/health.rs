//! Passive health checking: backends that die while the cluster still lists them as ready.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nearside_lab::{Host, Service, Udp, at, eventually, eventually_eq};

use crate::{TARGET, V, V6, packet::Edge};

const BRIEFLY: Duration = Duration::from_millis(100);

/// Returns a site whose Service prefers the pod `local`, and has `remote` in the next tier.
fn tiered(change: impl FnOnce(Service) -> Service) -> Edge {
    let mut edge = Edge::new();
    edge.service = change(edge.service.clone().annotated("nearside/locality", "node,pool"));
    edge.site.apply(&edge.service);
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    edge.site.apply(edge.service.slice6(&[&edge.local, &edge.remote]));
    eventually("the local backend alone", || {
        let mut view = edge.n1.kernel_view();
        view.remove("10.96.0.1:443/6");
        let is_local = |set: &Vec<String>| {
            set.len() == 1 && ["10.244.1.", "f4:1:"].iter().any(|net| set[0].contains(net))
        };
        if view.values().all(is_local) { Ok(()) } else { Err(view) }
    });
    edge
}

/// Counts the agent's probes, which are the only TCP connections that the node itself opens.
fn probes(edge: &Edge) -> u64 {
    edge.n1.statistic("Tcp", "ActiveOpens")
}

#[test]
fn a_backend_that_refuses_is_left_and_taken_back_whichever_path_notices() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    for (client, frontend) in
        [(&pod, at(V)), (&pod, at(V6)), (&unhooked, at(V)), (&*edge.outside, edge.node_ports()[1])]
    {
        edge.servers[0] = None;
        client.reaches(frontend, &["remote"]);
        client.udp(frontend).comes_to_hear(Some("remote"), |socket| socket.ask_at(frontend));
        edge.servers[0] = Some(edge.local.serve(TARGET));
        client.reaches(frontend, &["local"]);
    }
    edge.n1.logs(&["backend 10.244.1.2:8080/TCP is out"]);
}

#[test]
fn a_backend_that_goes_silent_is_left_and_taken_back_whichever_path_notices() {
    let edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    for (client, frontend) in [(&pod, at(V)), (&*edge.outside, edge.node_ports()[0])] {
        edge.local.set_silent(true);
        // Only one connection is made, so its retransmitted SYN is the only evidence of the
        // failure.
        let _ = client.connect_within(frontend, Duration::from_millis(1500));
        eventually_eq(|| edge.n1.kernel_view()[&format!("{V}/6")].clone(), ["10.244.2.2:8080/6"]);
        client.reaches(frontend, &["remote"]);
        edge.local.set_silent(false);
        client.reaches(frontend, &["local"]);
    }
}

#[test]
fn a_node_with_no_programs_on_its_pods_devices_notices_both_too() {
    let mut edge = tiered(|service| service);
    edge.n1.start_agent(&["--packet-path", "uplinks"]);
    let pod = edge.n1.pod("pod");
    edge.local.set_silent(true);
    let _patient = pod.connect_within(at(V), Duration::from_millis(1500));
    pod.reaches(at(V), &["remote"]);
    edge.local.set_silent(false);
    pod.reaches(at(V), &["local"]);
    edge.servers[0] = None;
    pod.reaches(at(V), &["remote"]);
}

#[test]
fn a_backend_that_is_reached_over_loopback_is_left_when_it_refuses() {
    let edge = tiered(|service| service);
    let server = edge.n1.serve(TARGET);
    edge.site.apply(edge.service.slice(&[&edge.n1, &edge.remote]));
    edge.n1.reaches(at(V), &["n1"]);
    drop(server);
    edge.n1.reaches(at(V), &["remote"]);
}

#[test]
fn a_dead_server_is_left_under_udp_load_alone() {
    let edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let node_port = edge.node_ports()[0];
    for (socket, to) in [
        (pod.udp(at(V)), Some(at(V))),
        (pod.connect_udp(at(V)), None),
        (edge.outside.udp(node_port), Some(node_port)),
    ] {
        let ask = |socket: &Udp| to.map_or_else(|| socket.ask(), |to| socket.ask_at(to));
        for (is_silent, answer) in [(true, "remote"), (false, "local")] {
            edge.local.set_silent(is_silent);
            socket.comes_to_hear(Some(answer), ask);
        }
    }
}

#[test]
fn a_port_with_no_tcp_beside_it_is_left_when_it_refuses() {
    let mut edge = tiered(|_| {
        Service::new("s", "10.96.0.80,fd00:96::80")
            .udp(80, TARGET)
            .annotated("nearside/locality", "node,pool")
    });
    let pod = edge.n1.pod("pod");
    let socket = pod.udp(at(V));
    edge.servers[0] = None;
    socket.comes_to_hear(Some("remote"), |socket| socket.ask_at(at(V)));
    edge.servers[0] = Some(edge.local.serve(TARGET));
    socket.comes_to_hear(Some("local"), |socket| socket.ask_at(at(V)));
}

#[test]
fn a_dns_server_with_no_tcp_port_is_left_when_it_goes_silent() {
    let edge = tiered(|_| {
        Service::new("s", "10.96.0.80,fd00:96::80")
            .udp(53, TARGET)
            .annotated("nearside/locality", "node,pool")
    });
    let (pod, frontend) = (edge.n1.pod("pod"), at("10.96.0.80:53"));
    let socket = pod.udp(frontend);
    for (is_silent, answer) in [(true, "remote"), (false, "local")] {
        edge.local.set_silent(is_silent);
        socket.comes_to_hear(Some(answer), |socket| socket.ask_at(frontend));
    }
}

#[test]
fn a_dead_backend_stays_out_through_a_restart() {
    let mut edge = tiered(|service| service);
    edge.servers[0] = None;
    edge.n1.reaches(at(V), &["remote"]);
    edge.n1.start_agent(&[]);
    assert_eq!(edge.n1.ask(at(V)).unwrap(), "remote");
    edge.servers[0] = Some(edge.local.serve(TARGET));
    edge.n1.reaches(at(V), &["local"]);
    eventually_eq(|| edge.n1.dump("verdicts").len(), 0);
}

#[test]
fn with_every_candidate_out_health_is_ignored() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    edge.servers = [None, None];
    eventually("both out", || {
        assert!(pod.ask(at(V)).is_err());
        let is_out = |ip| edge.n1.agent().log().contains(&format!("{ip}:8080/TCP is out"));
        (is_out(edge.local.ipv4) && is_out(edge.remote.ipv4)).then_some(()).ok_or(())
    });
    eventually_eq(|| edge.n1.kernel_view()[&format!("{V}/6")].clone(), ["10.244.1.2:8080/6"]);
}

#[test]
fn only_suspicion_and_a_remote_backends_first_use_cause_probes() {
    let mut edge = tiered(|service| service);
    let pod = edge.n1.pod("pod");
    let busy = |edge: &Edge| {
        for (client, frontend) in [(&pod, at(V)), (&*edge.outside, edge.node_ports()[0])].repeat(50)
        {
            client.ask(frontend).unwrap();
            client.passing_udp(frontend, Duration::from_secs(20)).ask_at(frontend).unwrap();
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
        (0..100).for_each(|_| assert!(pod.ask(at(V)).is_err()));
        assert_eq!(probes(&edge), 1);
    }
}

#[test]
fn a_client_that_policy_denies_cannot_keep_a_remote_backend_from_the_others() {
    for verdict in ["prohibit", "blackhole"] {
        let edge = Edge::new();
        edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
        let [allowed, denied] = ["allowed", "denied"].map(|name| edge.n1.pod(name));
        allowed.reaches(at(V), &["local", "remote"]);
        eventually_eq(|| probes(&edge), 1);
        for host in [&denied, &edge.n1] {
            edge.n2.ip(&format!(
                "rule add priority 1 from {} to {} {verdict}",
                host.ipv4, edge.remote.ipv4
            ));
        }
        while_dialling(&denied, at(V), |failures| {
            // Whatever the first probes found, the remote backend must be in use after each later
            // probe.
            for count in 2..5 {
                eventually("another probe", || {
                    allowed.ask(at(V)).unwrap();
                    // One client's timeouts cause no probe while other clients get answers.
                    let is_unnoticed =
                        verdict == "blackhole" && failures.load(Relaxed) > 12 * count;
                    (is_unnoticed || probes(&edge) > count).then_some(()).ok_or(())
                });
                allowed.reaches(at(V), &["local", "remote"]);
            }
        });
    }
}

fn while_dialling(client: &Host, frontend: SocketAddr, work: impl FnOnce(&AtomicU64)) {
    let (stop, failures) = (AtomicBool::new(false), AtomicU64::new(0));
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in (0..3000).take_while(|_| !stop.load(Relaxed)) {
                let has_failed = client.connect_within(frontend, BRIEFLY).is_err();
                failures.fetch_add(has_failed.into(), Relaxed);
                thread::sleep(BRIEFLY / 10);
            }
        });
        work(&failures);
        stop.store(true, Relaxed);
    });
}
