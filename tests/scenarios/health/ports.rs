//! Each port is judged by evidence about that port, so a working one keeps its clients.

use std::{
    net::{TcpListener, UdpSocket},
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::Duration,
};

use lb_common::{Address, Protocol, WatchSlot};
use nearside_lab::{Host, Service, at, eventually, eventually_eq, repeat_during};
use serde_json::json;

use super::{assert_explains, assert_never_ejected, explained, probes_sent, tiered};
use crate::{TARGET_PORT, VIP, packet::Edge};

/// The servers of `Edge` do not listen on this port.
const OWN_PORT: u16 = 7000;
const REQUEST_INTERVAL: Duration = Duration::from_millis(20);

fn service() -> Service {
    Service::new("s", "10.96.0.80,fd00:96::80")
}

/// Runs `work` while `pod` has a UDP server that gives each datagram to `answers`, and replies with
/// the pod's name if that returns true. A probe that comes before or after `work` is refused, so
/// `work` itself must list the pod in a DNS Service, and check that it was never ejected.
fn with_udp_server(pod: &Host, answers: impl Fn(&[u8]) -> bool + Sync, work: impl FnOnce()) {
    let socket = pod.within(|| UdpSocket::bind(("::", OWN_PORT))).unwrap();
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let serve = || {
        let mut buffer = [0; 512];
        if let Ok((length, sender)) = socket.recv_from(&mut buffer)
            && answers(&buffer[..length])
        {
            let _ = socket.send_to(pod.name.as_bytes(), sender);
        }
    };
    repeat_during(Duration::ZERO, [serve], |_| work());
}

/// Sends a request from a new socket, and returns the answer if one comes soon.
fn ask(client: &Host, frontend: &str) -> Option<String> {
    let answer = client.transient_udp(at(frontend), 10 * REQUEST_INTERVAL).ask_at(at(frontend));
    answer.ok().map(|(name, _)| name)
}

#[test]
fn a_dns_server_that_ignores_the_probe_stays_after_it_was_slow_once() {
    let edge = Edge::new();
    let (pod, frontend) = (edge.n1.pod("pod"), "10.96.0.10:53");
    let (is_slow, ignored) = (AtomicBool::new(false), AtomicU32::new(0));
    let answers = |request: &[u8]| {
        if request == b"?" && is_slow.swap(false, Relaxed) {
            thread::sleep(Duration::from_millis(1200));
        }
        ignored.fetch_add((request != b"?").into(), Relaxed);
        request == b"?"
    };
    with_udp_server(&edge.local, answers, || {
        let dns = Service::new("dns", "10.96.0.10")
            .udp(53, OWN_PORT)
            .annotated("nearside/locality", "node,pool");
        edge.site.apply(&dns);
        edge.site.apply(dns.slice(&[&edge.local, &edge.remote]));
        // An agent that reads manifests probes a DNS backend without waiting for a failure. No
        // client has sent anything yet that could overrule the probe's result.
        eventually("a whole probe", || (ignored.load(Relaxed) >= 8).then_some(()).ok_or(()));
        let socket = pod.connect_udp(at(frontend));
        let before = probes_sent(&edge.n1);
        // Enough requests follow the slow one to outlast the probe that it causes.
        for request in 0..200 {
            is_slow.store(request == 50, Relaxed);
            assert_eq!(socket.ask().unwrap().0, "local");
            thread::sleep(REQUEST_INTERVAL);
        }
        assert!(probes_sent(&edge.n1) > before, "the slow answer went unnoticed");
        assert_never_ejected(&edge.n1);
    });
}

#[test]
fn a_slow_server_stays_although_a_busy_backend_shares_its_slot_in_the_kernel() {
    let edge = Edge::new();
    let (pod, is_slow) = (edge.n1.pod("pod"), AtomicBool::new(false));
    let slot = |port, protocol| {
        let backend = Address::new(edge.local.ipv4.into(), port, protocol);
        WatchSlot::index(WatchSlot::short_tag(WatchSlot::tag_of(&backend)))
    };
    let is_alike = |&port: &u16| slot(port, Protocol::Tcp) == slot(OWN_PORT, Protocol::Udp);
    let busy_port = (10_000..).find(is_alike).unwrap();
    let _busy_server = edge.local.serve(busy_port);
    let service = Service::new("dns", "10.96.0.10").udp(53, OWN_PORT).tcp(81, busy_port);
    // The server ignores probes, so only its answers to clients can show that it is healthy.
    let answers = |request: &[u8]| {
        if request == b"?" && is_slow.swap(false, Relaxed) {
            thread::sleep(Duration::from_millis(1200));
        }
        request == b"?"
    };
    with_udp_server(&edge.local, answers, || {
        edge.site.apply(&service);
        edge.site.apply(service.slice(&[&edge.local]));
        edge.n1.wait_for_backends("10.96.0.10:53/17", 1);
        pod.reaches(at("10.96.0.10:81"), &["local"]);
        let socket = pod.connect_udp(at("10.96.0.10:53"));
        let send = |requests| {
            for _ in 0..requests {
                socket.send(b"?").unwrap();
                thread::sleep(REQUEST_INTERVAL);
            }
        };
        assert_eq!(socket.ask().unwrap().0, "local");
        is_slow.store(true, Relaxed);
        send(5);
        let keep_busy = || drop(pod.ask(at("10.96.0.10:81")));
        repeat_during(REQUEST_INTERVAL, [keep_busy], |_| send(200));
        assert_never_ejected(&edge.n1);
    });
}

#[test]
fn a_working_udp_port_keeps_its_sessions_while_the_tcp_port_beside_it_is_closed() {
    let edge = tiered(|_| service().udp(80, OWN_PORT).tcp(81, OWN_PORT));
    let (pod, is_deaf) = (edge.n1.pod("pod"), AtomicBool::new(false));
    let _remote = edge.remote.serve(OWN_PORT);
    with_udp_server(
        &edge.local,
        |request| request == b"?" && !is_deaf.load(Relaxed),
        || {
            let session = pod.connect_udp(at(VIP));
            assert_eq!(session.ask().unwrap().0, "local");
            pod.reaches(at("10.96.0.80:81"), &["remote"]);
            assert_eq!(session.ask().unwrap().0, "local");

            // A pause in the answers causes a probe, which the closed TCP port must not fail.
            is_deaf.store(true, Relaxed);
            let knocks = || edge.local.statistic("Udp", "InDatagrams");
            let (before, mut sent) = (knocks(), 0);
            eventually("a whole probe, and the start of the next", || {
                sent += session.send(b"?").unwrap() as u64;
                (knocks() > before + sent + 2).then_some(()).ok_or(())
            });
            is_deaf.store(false, Relaxed);
            assert_eq!(session.ask().unwrap().0, "local");
            assert!(!edge.n1.agent().log().contains("/UDP is out"));
        },
    );
}

#[test]
fn a_session_stays_on_its_stand_in_when_a_nearer_backends_readiness_flaps() {
    let edge = tiered(|_| service().udp(80, TARGET_PORT));
    let pod = edge.n1.pod("pod");
    let session = pod.udp(at(VIP));
    assert_eq!(session.ask_at(at(VIP)).unwrap().0, "local");
    let flapping = || {
        let not_ready = json!({ "conditions": { "ready": false, "serving": false } });
        edge.site.apply(edge.service.slice(&[&edge.remote]).and(&edge.local, not_ready));
        session.wait_for_answer(Some("remote"), |socket| socket.ask_at(at(VIP)));
        edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
        wait_for_answers_from(&pod, VIP, "local", 5);
    };
    // The agent learns a moment after the first answer that the backend is in use.
    eventually("a session that stays", || {
        flapping();
        let (name, _) = session.ask_at(at(VIP)).unwrap();
        if name == "remote" { Ok(()) } else { Err(name) }
    });
    flapping();
    assert_eq!(session.ask_at(at(VIP)).unwrap().0, "remote");
}

#[test]
fn a_one_way_udp_server_is_never_probed() {
    let edge = tiered(|_| service().udp(514, OWN_PORT).tcp(514, TARGET_PORT));
    let (pod, heard) = (edge.n1.pod("pod"), AtomicU32::new(0));
    let never_answers = |_: &[u8]| heard.fetch_add(1, Relaxed) == u32::MAX;
    with_udp_server(&edge.local, never_answers, || {
        let frontend = at("10.96.0.80:514");
        let (connected, unconnected) = (pod.connect_udp(frontend), pod.udp(frontend));
        for _ in 0..200 {
            connected.send(b"log").and(unconnected.send_to(b"log", frontend)).unwrap();
            thread::sleep(REQUEST_INTERVAL);
        }
        eventually_eq(|| heard.load(Relaxed), 400);
    });
    assert_eq!(probes_sent(&edge.n1), 0);
}

#[test]
fn clients_overrule_the_probes_of_a_local_backend_that_a_firewall_hides_from_the_node() {
    let edge = tiered(|_| service().tcp(80, TARGET_PORT));
    let pod = edge.n1.pod("pod");
    pod.reaches(at(VIP), &["local"]);
    edge.local.nft(&format!(
        "add table ip guard
        add chain ip guard input {{ type filter hook input priority 0; }}
        add rule ip guard input ip saddr {} drop",
        edge.n1.ipv4
    ));
    let ask = || assert_eq!(pod.ask(at(VIP)).unwrap(), "local");
    repeat_during(REQUEST_INTERVAL, [ask], |_| {
        edge.site.apply(&edge.service.clone().annotated("nearside/health-check", "tcp"));
        eventually("a second probe", || (probes_sent(&edge.n1) > 1).then_some(()).ok_or(()));
    });
    assert_never_ejected(&edge.n1);
}

#[test]
fn a_tcp_probe_never_reaches_the_application() {
    let edge = tiered(|_| service().tcp(3306, OWN_PORT));
    let listener = edge.local.within(|| TcpListener::bind(("0.0.0.0", OWN_PORT))).unwrap();
    let probed = || super::json(&edge.n1, "explain 10.96.0.80:3306 --probe");
    listener.set_nonblocking(true).unwrap();
    // The kernel sends the handshake's last ACK by itself if the agent is kept waiting for 40 ms.
    eventually("two probes in a row that leave no connection", || {
        for _ in 0..2 {
            assert_eq!(probed()["services"][0]["routes"][0]["endpoints"][0]["probe"], "answers");
        }
        let accepted = listener.incoming().take_while(Result::is_ok).count();
        if accepted == 0 { Ok(()) } else { Err(accepted) }
    });
}

#[test]
fn a_service_in_another_namespace_cannot_get_a_backend_ejected_with_a_check_that_fails() {
    let edge = tiered(|_| service().tcp(80, TARGET_PORT));
    let check = |name, ip| {
        Service::new(name, ip)
            .tcp(80, TARGET_PORT)
            .annotated("nearside/health-check", "http:9/closed")
    };
    let (other, witness) = (check("tenant/other", "10.96.0.81"), check("witness", "10.96.0.82"));
    let own = edge.n1.pod("own");
    let _server = own.serve(TARGET_PORT);
    for (service, pod) in [(&other, &edge.local), (&witness, &own)] {
        edge.site.apply(service);
        edge.site.apply(service.slice(&[pod]));
    }
    edge.n1.wait_for_log(&[
        &format!("{}:8080/TCP is out", own.ipv4),
        "(HTTP GET :9/closed) was refused",
    ]);
    assert_eq!(
        super::json(&edge.n1, "status")["agent"]["ejected"],
        json!([format!("{}:8080/TCP", own.ipv4)])
    );
}

/// Sends UDP requests from new sockets until `count` in a row are answered by `name`.
fn wait_for_answers_from(client: &Host, frontend: &str, name: &str, count: usize) {
    eventually(&format!("answers from {name}"), || {
        (0..count)
            .map(|_| ask(client, frontend))
            .find(|answer| answer.as_deref() != Some(name))
            .map_or(Ok(()), Err)
    });
}

fn lose_a_third(pod: &Host) {
    pod.nft(
        "add table ip lossy
        add chain ip lossy input { type filter hook input priority 0; }
        add rule ip lossy input meta l4proto { tcp, udp } numgen random mod 3 == 0 drop",
    );
}

#[test]
fn a_lossy_backend_gets_no_new_clients_but_keeps_its_sessions() {
    let mut edge = tiered(|_| service().udp(80, TARGET_PORT));
    let pod = edge.n1.pod("pod");
    let session = pod.connect_udp(at(VIP));
    assert_eq!(session.ask().unwrap().0, "local");
    lose_a_third(&edge.local);
    repeat_during(REQUEST_INTERVAL, [|| drop(ask(&pod, VIP)); 4], |_| {
        wait_for_answers_from(&pod, VIP, "remote", 50)
    });
    session.wait_for_answer(Some("local"), |socket| socket.ask());
    assert_eq!(explained(&edge.n1, VIP, &edge.local)["reason"], "degraded");
    assert_explains(&edge.n1, VIP, "it loses requests, and some probes");
    assert_never_ejected(&edge.n1);

    // A lossy backend is still preferred to one that is down.
    edge.servers[1] = None;
    eventually_eq(|| ask(&pod, VIP), Some("local".to_string()));
}

#[test]
fn a_hung_server_of_an_unknown_protocol_gets_no_new_clients_until_it_answers_again() {
    let edge = tiered(|_| service().udp(80, OWN_PORT));
    let (pod, is_hung) = (edge.n1.pod("pod"), AtomicBool::new(false));
    let _remote = edge.remote.serve(OWN_PORT);
    with_udp_server(
        &edge.local,
        |request| request == b"?" && !is_hung.load(Relaxed),
        || {
            let session = pod.connect_udp(at(VIP));
            assert_eq!(session.ask().unwrap().0, "local");
            is_hung.store(true, Relaxed);
            wait_for_answers_from(&pod, VIP, "remote", 20);
            assert_explains(&edge.n1, VIP, "it has stopped answering its clients");
            let later_session = pod.connect_udp(at(VIP));
            assert_eq!(later_session.ask().unwrap().0, "remote");
            is_hung.store(false, Relaxed);
            assert_eq!(session.ask().unwrap().0, "local");
            wait_for_answers_from(&pod, VIP, "local", 20);
            // The other backend keeps the sessions that it took meanwhile.
            for _ in 0..50 {
                assert_eq!(later_session.ask().unwrap().0, "remote");
                thread::sleep(REQUEST_INTERVAL);
            }
            assert_never_ejected(&edge.n1);
        },
    );
}
