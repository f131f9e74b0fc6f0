//! UDP sockets and session affinity remember a backend, and must forget it when the backend leaves.

use std::{collections::BTreeSet, fs, io::ErrorKind, net::SocketAddr};

use nearside_lab::{Host, Service, Udp, at, eventually, eventually_eq};
use serde_json::json;
use socket2::{Domain, Type};

use crate::{Stage, TARGET_PORT, VIP, VIP_MAPPED, VIP6};

#[test]
fn connected_udp_sockets_follow_their_service_without_an_error() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let mut sockets = Vec::new();
    for host in [&stage.client, &*stage.node] {
        sockets.extend([VIP, VIP6, VIP_MAPPED].map(|v| (host.connect_udp(at(v)), at(v))));
    }
    let local_addresses =
        || sockets.iter().map(|(s, _)| s.local_addr().unwrap()).collect::<Vec<_>>();
    let before = local_addresses();

    stage.site.apply(stage.service.slice(&[&stage.b]));
    stage.site.apply(stage.service.slice6(&[&stage.b]));
    for (socket, frontend) in &sockets {
        socket.wait_for_answer(Some("b"), |socket| {
            let answer = socket.ask().inspect(|(_, sender)| assert_eq!(sender, frontend));
            answer.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::WouldBlock))
        });
        assert_eq!(socket.peer_addr().unwrap(), *frontend);
        assert!(socket.take_error().unwrap().is_none());
    }
    assert_eq!(local_addresses(), before);
}

#[test]
fn a_udp_socket_that_never_reads_follows_its_service() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let socket = stage.client.connect_udp(at(VIP));
    let reaches = |server: &nearside_lab::Server| {
        eventually("a datagram arrive", || {
            socket.send(b"?").unwrap();
            server.take_senders().contains(&socket.local_addr().unwrap()).then_some(()).ok_or(())
        });
    };
    reaches(&stage.servers[0]);
    stage.set_backends(&[&stage.b]);
    reaches(&stage.servers[1]);

    // The reply that A sent before the move still appears to come from the Service.
    assert_eq!(socket.answer().unwrap(), ("a".into(), at(VIP)));
}

#[test]
fn udp_sockets_follow_a_service_that_loses_and_regains_its_backends() {
    let stage = Stage::new();
    let unconnected = stage.client.udp(at(VIP));
    unconnected.wait_for_answer(None, |socket| socket.ask_at(at(VIP)));
    stage.set_backends(&[&stage.a]);
    let connected = stage.client.connect_udp(at(VIP));

    for backend in [Some(&stage.a), None, Some(&stage.a), None, Some(&stage.b)] {
        stage.set_backends(backend.as_slice());
        let name = backend.map(|backend| backend.name.as_str());
        connected.wait_for_answer(name, Udp::ask);
        unconnected.wait_for_answer(name, |socket| socket.ask_at(at(VIP)));
        assert_eq!(connected.peer_addr().unwrap(), at(VIP));
    }
}

#[test]
fn a_udp_socket_that_connects_before_there_is_an_endpoint_is_refused_and_later_heard() {
    let stage = Stage::new();
    stage.set_backends(&[]);
    let hosts = [&stage.client, &*stage.node].into_iter();
    let sockets = Vec::from_iter(hosts.flat_map(connect_in_every_form));
    are_refused_and_later_heard(&stage, &sockets);
}

fn connect_in_every_form(host: &Host) -> [(Udp, SocketAddr); 3] {
    [VIP, VIP6, VIP_MAPPED].map(|v| (host.connect_udp(at(v)), at(v)))
}

#[track_caller]
fn are_refused_and_later_heard(stage: &Stage, sockets: &[(Udp, SocketAddr)]) {
    let ports = || Vec::from_iter(sockets.iter().map(|(s, _)| s.local_addr().unwrap().port()));
    let before = ports();
    for (socket, frontend) in sockets {
        assert_eq!(socket.peer_addr().unwrap(), *frontend);
        assert_eq!(socket.ask().unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
    stage.set_backends(&[&stage.a]);
    for (socket, frontend) in sockets {
        socket.wait_for_answer(Some("a"), Udp::ask);
        assert_eq!(socket.ask().unwrap(), ("a".into(), *frontend));
    }
    assert_eq!(ports(), before);
}

#[test]
fn a_socket_follows_a_service_that_is_created_deleted_and_created_again() {
    let stage = Stage::new();
    let late = Service::new("late", "10.96.0.81").udp(80, TARGET_PORT);
    let socket = stage.client.connect_udp(at("10.96.0.81:80"));
    for backend in [&stage.a, &stage.b] {
        stage.site.apply(late.slice(&[backend]));
        stage.site.apply(&late);
        socket.wait_for_answer(Some(&backend.name), Udp::ask);
        stage.site.delete(&late);
        socket.wait_for_answer(None, Udp::ask);
    }
}

#[test]
fn a_socket_leaves_its_last_backend_and_is_refused_even_with_no_default_route() {
    let stage = Stage::new();
    stage.node.ip("route delete 0.0.0.0/0\nroute delete ::/0");
    stage.set_backends(&[&stage.a]);
    let sockets = [VIP, VIP6, VIP_MAPPED].map(|v| (stage.node.connect_udp(at(v)), at(v)));
    let all_are_refused = || {
        for (socket, frontend) in &sockets {
            eventually_eq(|| socket.ask().map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));
            assert_eq!(socket.peer_addr().unwrap(), *frontend);
        }
    };
    stage.set_backends(&[]);
    all_are_refused();
    stage.set_backends(&[&stage.b]);
    sockets.iter().for_each(|(socket, _)| socket.wait_for_answer(Some("b"), Udp::ask));
    stage.site.delete(&stage.service);
    all_are_refused();
}

#[test]
fn a_udp_socket_stays_with_a_backend_that_stays() {
    let stage = Stage::new();
    let c = stage.node.pod("c");
    let _server = c.serve(TARGET_PORT);
    stage.set_backends(&[&stage.a, &c]);
    let on = |name| {
        eventually("a socket on that backend", || {
            let socket = stage.client.connect_udp(at(VIP));
            if socket.ask().unwrap().0 == name { Ok(socket) } else { Err(()) }
        })
    };
    let (stays, moves) = (on("a"), on("c"));
    let direct = stage.client.connect_udp((c.ipv4, TARGET_PORT).into());
    let unconnected = stage.client.udp(at(VIP));
    let answers =
        || (0..20).map(|_| unconnected.ask_at(at(VIP)).unwrap().0).collect::<BTreeSet<_>>();
    let chosen = answers();
    assert_eq!(chosen.len(), 1);

    stage.set_backends(&[&stage.a, &stage.b, &c]);
    assert_eq!(answers(), chosen);
    stage.set_backends(&[&stage.a, &stage.b]);
    // Moving a socket loses the reply that is on its way, so a request may go unanswered.
    eventually("the socket leave C", || match moves.ask() {
        Ok((name, _)) if name != "c" => Ok(()),
        Err(error) if error.kind() != ErrorKind::WouldBlock => panic!("the socket failed: {error}"),
        other => Err(other),
    });
    for _ in 0..20 {
        assert_eq!(stays.ask().unwrap().0, "a");
        assert_eq!(stays.ask_at(at(VIP)).unwrap().0, "a");
        assert_eq!(direct.ask().unwrap().0, "c");
    }
}

#[test]
fn an_agent_without_host_pid_warns_and_serves() {
    let mut stage = Stage::new();
    let agent = stage.node.agent_command();
    let mut hidden = stage.node.command("unshare");
    hidden.args(["--pid", "--fork", "--kill-child", "--mount-proc"]).arg(agent.get_program());
    hidden.args(agent.get_args()).envs(agent.get_envs().map(|(key, value)| (key, value.unwrap())));
    stage.node.launch_agent(&mut hidden);
    stage.node.wait_for_log(&["WARN", "hostPID"]);
    stage.set_backends(&[&stage.a]);
}

fn sticky(stage: &Stage, seconds: u32) -> SocketAddr {
    let service = (stage.service.clone())
        .with("sessionAffinity", "ClientIP")
        .with("sessionAffinityConfig", json!({ "clientIP": { "timeoutSeconds": seconds } }));
    stage.site.apply(&service);
    eventually("affinity", || {
        let mut frontends = stage.node.dump("frontends");
        frontends.retain(|frontend| frontend["key"]["port"] == 80);
        let all_have_it = frontends.iter().all(|f| f["value"]["affinity_seconds"] == seconds);
        if all_have_it { Ok(()) } else { Err(frontends) }
    });
    at(VIP)
}

#[test]
fn affinity_leaves_a_terminating_backend_and_open_connections_stay() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let v = sticky(&stage, 600);
    let open = stage.client.connect(v).unwrap();
    stage.site.apply(stage.service.slice(&[&stage.a, &stage.b]));
    stage.node.wait_for_backends("10.96.0.80:80/6", 2);
    for _ in 0..30 {
        assert_eq!(stage.client.ask(v).unwrap(), "a");
        assert_eq!(stage.client.ask(at(VIP_MAPPED)).unwrap(), "a");
    }

    let terminating = json!({ "conditions": { "ready": false, "terminating": true } });
    stage.site.apply(stage.service.slice(&[&stage.b]).and(&stage.a, terminating));
    stage.client.reaches(v, &["b"]);
    assert_eq!(open.ask().unwrap(), "a");

    // Affinity is per client: the node, which now picks A, keeps A while the pod keeps B.
    stage.site.apply(stage.service.slice(&[&stage.a]));
    stage.node.reaches(v, &["a"]);
    stage.site.apply(stage.service.slice(&[&stage.a, &stage.b]));
    stage.node.wait_for_backends("10.96.0.80:80/6", 2);
    for _ in 0..30 {
        assert_eq!([&stage.client, &*stage.node].map(|host| host.ask(v).unwrap()), ["b", "a"]);
    }
}

#[test]
fn affinity_is_renewed_by_use_and_expires_when_idle() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a, &stage.b]);
    let v = sticky(&stage, 600);
    let last_used = || stage.node.dump("affinity")[0]["value"]["last_used"].as_u64().unwrap();
    let first = stage.client.ask(v).unwrap();
    let began = last_used();
    eventually("a renewal", || {
        assert_eq!(stage.client.ask(v).unwrap(), first);
        (last_used() > began).then_some(()).ok_or(())
    });

    sticky(&stage, 1);
    // Each time the affinity expires, the client gets a new random pick of the two backends.
    let uptime = || -> u64 {
        fs::read_to_string("/proc/uptime").unwrap().split('.').next().unwrap().parse().unwrap()
    };
    eventually("the other backend", || {
        let lapsed = last_used() + 2;
        eventually("the affinity lapse", || (uptime() >= lapsed).then_some(()).ok_or(()));
        (stage.client.ask(v).unwrap() != first).then_some(()).ok_or(())
    });
}

/// These scenarios test the socket hooks, so they are skipped when pods use the packet path.
mod hooks_only {
    use super::*;

    #[test]
    fn a_pod_that_floods_the_udp_maps_does_not_break_another_pods_sockets() {
        const SPILL_CAPACITY: usize = 2048;
        let stage = Stage::new();
        stage.set_backends(&[&stage.a]);
        let many =
            (1..=100).fold(Service::new("many", "10.96.0.81"), |s, port| s.udp(port, 9000 + port));
        stage.site.apply(&many);
        stage.site.apply(many.slice(&[&stage.a]));
        stage.node.wait_for_backends("10.96.0.81:100/17", 1);
        let (connected, unconnected) =
            (stage.client.connect_udp(at(VIP)), stage.client.udp(at(VIP)));
        connected.send(b"?").unwrap();
        unconnected.send_to(b"?", at(VIP)).unwrap();

        // Each of these sockets adds 192 entries to `datagram_spill`, the only map that sockets
        // share.
        let neighbour = stage.node.pod("neighbour");
        for _ in 0..(10 * SPILL_CAPACITY).div_ceil(192) {
            let socket = neighbour.udp(at(VIP));
            for port in 1..=100 {
                socket.send_to(b"?", ("10.96.0.81", port)).unwrap();
            }
        }
        for _ in 0..2_000 {
            neighbour.held_socket(Domain::IPV4, Type::DGRAM).connect(&at(VIP).into()).unwrap();
        }
        assert!(stage.node.dump("datagram_spill").len() > SPILL_CAPACITY / 2);

        assert_eq!(connected.answer().unwrap(), ("a".into(), at(VIP)));
        assert_eq!(unconnected.answer().unwrap(), ("a".into(), at(VIP)));
        let opened_later = stage.client.connect_udp(at(VIP));
        stage.set_backends(&[&stage.b]);
        connected.wait_for_answer(Some("b"), Udp::ask);
        opened_later.wait_for_answer(Some("b"), Udp::ask);
        assert_eq!(unconnected.ask_at(at(VIP)).unwrap(), ("b".into(), at(VIP)));
    }

    #[test]
    fn an_early_udp_socket_is_refused_and_later_heard_with_no_packet_path_or_default_route() {
        let mut stage = Stage::new();
        stage.node.start_agent(&["--packet-path", "off"]);
        stage.node.ip("route delete 0.0.0.0/0\nroute delete ::/0");
        stage.set_backends(&[]);
        let hosts = [&stage.client, &*stage.node].into_iter();
        let mut sockets = Vec::from_iter(hosts.flat_map(connect_in_every_form));
        for source in [at("0.0.0.0:4000"), (stage.client.ipv4, 0).into()] {
            let bound = stage.client.udp(source);
            nearside_lab::bind(&*bound, source);
            bound.connect(VIP).unwrap();
            sockets.push((bound, at(VIP)));
        }
        are_refused_and_later_heard(&stage, &sockets);
    }

    #[test]
    fn with_follow_udp_off_an_early_udp_socket_is_still_heard_later() {
        let mut stage = Stage::new();
        stage.node.start_agent(&["--follow-udp", "false"]);
        stage.set_backends(&[]);
        let sockets = [&stage.client, &*stage.node].map(|h| (h.connect_udp(at(VIP)), at(VIP)));
        are_refused_and_later_heard(&stage, &sockets);
    }

    #[test]
    fn with_follow_udp_off_only_new_sockets_get_the_new_backend() {
        let mut stage = Stage::new();
        stage.node.start_agent(&["--follow-udp", "false"]);
        stage.set_backends(&[&stage.a]);
        let socket = stage.client.connect_udp(at(VIP));
        stage.set_backends(&[&stage.b]);
        assert_eq!(stage.client.connect_udp(at(VIP)).ask().unwrap().0, "b");
        assert_eq!(socket.ask().unwrap().0, "a");

        stage.node.start_agent(&[]);
        socket.wait_for_answer(Some("b"), Udp::ask);
    }
}
