//! An application sees the Service address that it connected to, never the backend's.

use std::{
    collections::BTreeSet,
    io::ErrorKind,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
};

use nearside_lab::{Service, at, eventually_eq};
use rustix::net::sockopt::socket_cookie;
use socket2::{Domain, Type};

use crate::{Stage, TARGET_PORT, VIP, VIP_MAPPED, VIP6};

#[test]
fn pods_and_the_host_see_the_service_address_in_every_family() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    for host in [&stage.client, &*stage.node] {
        for v in [VIP, VIP6, VIP_MAPPED].map(at) {
            let stream = host.connect(v).unwrap();
            assert_eq!((stream.ask().unwrap(), stream.0.peer_addr().unwrap()), ("a".into(), v));
            assert_eq!(host.udp(v).ask_at(v).unwrap(), ("a".into(), v));
            let connected = host.connect_udp(v);
            assert_eq!(connected.ask().unwrap(), ("a".into(), v));
            assert_eq!(connected.peer_addr().unwrap(), v);
        }
    }
}

#[test]
fn a_socket_that_dials_a_backend_sees_the_backend() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    for (v, ip) in [at(VIP), at(VIP6)].into_iter().zip(stage.a.addresses()) {
        let a = SocketAddr::new(ip, TARGET_PORT);
        assert_eq!(stage.client.connect(a).unwrap().0.peer_addr().unwrap(), a);

        let (unconnected, reconnected) = (stage.client.udp(v), stage.client.udp(v));
        for dialled in [a, v, a, v, a] {
            assert_eq!(unconnected.ask_at(dialled).unwrap().1, dialled);
            reconnected.connect(dialled).unwrap();
            assert_eq!(reconnected.peer_addr().unwrap(), dialled);
            assert_eq!(reconnected.ask().unwrap().1, dialled);
        }
    }

    // Only IPv4 is tested, because a disconnected IPv6 socket still receives only from its old
    // peer.
    let (disconnected, a) = (stage.client.connect_udp(at(VIP)), (stage.a.ipv4, TARGET_PORT).into());
    rustix::net::connect_unspec(&*disconnected).unwrap();
    assert_eq!(disconnected.ask_at(a).unwrap().1, a);
}

#[test]
fn a_tcp_socket_that_connects_again_sees_its_new_peer() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let socket = stage.client.socket(Domain::IPV4, Type::STREAM);
    for dialled in [at(VIP), (stage.a.ipv4, TARGET_PORT).into(), at(VIP)] {
        socket.connect(&dialled.into()).unwrap();
        assert_eq!(socket.peer_addr().unwrap().as_socket(), Some(dialled));
        rustix::net::connect_unspec(&socket).unwrap();
    }
}

#[test]
fn one_socket_can_await_replies_from_many_services() {
    let stage = Stage::new();
    let ports = 1..=20;
    let _servers: Vec<_> =
        ports.clone().map(|p| stage.a.serve_as(9000 + p, &p.to_string())).collect();
    let many = ports.clone().fold(Service::new("many", "10.96.0.81"), |s, p| s.udp(p, 9000 + p));
    stage.site.apply(&many);
    stage.site.apply(many.slice(&[&stage.a]));
    stage.node.wait_for_backends("10.96.0.81:20/17", 1);

    let socket = stage.client.udp(at(VIP));
    let expected: BTreeSet<_> =
        ports.map(|p| (p.to_string(), at(&format!("10.96.0.81:{p}")))).collect();
    for (_, frontend) in &expected {
        socket.send_to(b"?", frontend).unwrap();
    }
    assert_eq!(
        expected.iter().map(|_| socket.answer().unwrap()).collect::<BTreeSet<_>>(),
        expected
    );
}

#[test]
fn a_backend_reaches_itself_through_its_service() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    for v in [VIP, VIP6].map(at) {
        assert_eq!(stage.a.ask(v).unwrap(), "a");
        assert_eq!(stage.a.udp(v).ask_at(v).unwrap(), ("a".into(), v));
    }
}

#[test]
fn a_backend_sees_the_clients_own_address() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let socket = stage.client.connect_udp(at(VIP));
    socket.ask().unwrap();
    assert_eq!(stage.servers[0].take_senders(), [socket.local_addr().unwrap()]);
    assert_eq!(socket.local_addr().unwrap().ip(), stage.client.ipv4);
}

/// These scenarios test the socket hooks, so they are skipped when pods use the packet path.
mod hooks_only {
    use super::*;

    #[test]
    fn getpeername_gives_the_service_when_socket_slots_collide_and_slots_are_freed() {
        const SLOTS: u64 = 8192;
        let stage = Stage::new();
        stage.set_backends(&[&stage.a]);
        let first = stage.client.connect(at(VIP)).unwrap();
        let slot_of = |socket: BorrowedFd| socket_cookie(socket).unwrap() % SLOTS;
        let slot = slot_of(first.0.as_fd());
        let sockets = std::iter::repeat_with(|| stage.client.socket(Domain::IPV6, Type::STREAM));
        let rival = sockets.take(1_000_000).find(|socket| slot_of(socket.as_fd()) == slot).unwrap();
        rival.connect(&at(VIP6).into()).unwrap();
        assert_eq!(first.0.peer_addr().unwrap(), at(VIP));
        assert_eq!(rival.peer_addr().unwrap().as_socket(), Some(at(VIP6)));

        let claimed =
            || stage.node.dump("streams").iter().filter(|s| s["value"]["claims"] != 0).count();
        // A child that another scenario has forked may still hold the fixture's closed sockets.
        eventually_eq(claimed, 1);
        drop(first);
        eventually_eq(claimed, 0);
        assert_eq!(rival.peer_addr().unwrap().as_socket(), Some(at(VIP6)));
    }

    #[test]
    fn a_service_without_endpoints_refuses() {
        let stage = Stage::new();
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let refused = Err(ErrorKind::ConnectionRefused);
        for host in [&stage.client, &*stage.node] {
            for v in [VIP, VIP6, VIP_MAPPED].map(at) {
                assert_eq!(host.connect(v).map(drop).map_err(|e| e.kind()), refused);
                let blocking = host.socket(Domain::for_address(v), Type::STREAM);
                assert_eq!(blocking.connect(&v.into()).map_err(|e| e.kind()), refused);

                let outcome = host.udp(v).send_to(b"?", v).map(drop).map_err(|e| e.kind());
                // Before Linux 6.1 a socket hook may be unable to choose its error. It must then
                // let the call succeed instead of returning EPERM.
                assert!(
                    outcome == refused || outcome.is_ok() && release.starts_with("5."),
                    "{outcome:?}"
                );
            }
        }
    }
}
