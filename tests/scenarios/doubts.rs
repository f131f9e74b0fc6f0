//! Sockets that the hooks could get wrong, and so leave to the packet path.

use std::{collections::BTreeSet, net::SocketAddr, time::Duration};

use lb_common::Path;
use nearside_lab::{Host, Http, Service, Udp, at, eventually_eq};
use socket2::{Domain, Socket, Type};

use crate::{
    Stage, TARGET_PORT, VIP, VIP_MAPPED, VIP6,
    namespaces::{takes_the_packet_path, wait_for_path},
    packet::connect_from,
};

/// The fixture's frontends in each form, each with the same frontend of a second Service.
const PAIRS: [[&str; 2]; 3] =
    [[VIP, "10.96.0.81:80"], [VIP6, "[fd00:96::81]:80"], [VIP_MAPPED, "[::ffff:10.96.0.81]:80"]];

/// Returns the fixture with a second Service. A is the only backend of both.
fn two_services() -> (Stage, Service) {
    let stage = Stage::new();
    let twin =
        Service::new("twin", "10.96.0.81,fd00:96::81").tcp(80, TARGET_PORT).udp(80, TARGET_PORT);
    stage.site.apply(&twin);
    stage.site.apply(twin.slice(&[&stage.a]));
    stage.site.apply(twin.slice6(&[&stage.a]));
    stage.set_backends(&[&stage.a]);
    for frontend in ["10.96.0.81:80/17", "[fd00:96::81]:80/17"] {
        stage.node.wait_for_backends(frontend, 1);
    }
    wait_for_path(&stage.node, &stage.client.addresses(), Path::Pod);
    (stage, twin)
}

fn bound(host: &Host, kind: Type, port: u16, like: SocketAddr) -> Socket {
    let socket = host.held_socket(Domain::for_address(like), kind);
    let any = at(&format!("{}:{port}", if like.is_ipv4() { "0.0.0.0" } else { "[::]" }));
    socket.set_reuse_address(true).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
    socket.bind(&any.into()).unwrap();
    socket
}

#[test]
fn one_udp_socket_gets_each_answer_from_its_own_service_when_they_share_a_backend() {
    let (stage, twin) = two_services();
    let mut sockets = Vec::new();
    for (host, pair) in [&stage.client, &*stage.node].iter().flat_map(|h| PAIRS.map(|p| (h, p))) {
        let socket = host.udp(at(pair[0]));
        for _ in 0..3 {
            // The server echoes each question, so an answer names the Service that was asked.
            pair.iter().for_each(|v| _ = socket.send_to(v.as_bytes(), at(v)).unwrap());
            let answers = BTreeSet::from(pair.map(|_| socket.answer().unwrap()));
            assert_eq!(answers, pair.map(|v| (v.to_string(), at(v))).into());
        }
        sockets.push((socket, pair.map(at)));
    }

    stage.site.apply(twin.slice(&[&stage.b]));
    stage.site.apply(twin.slice6(&[&stage.b]));
    for (socket, [first, second]) in sockets {
        socket.wait_for_answer(Some("b"), |socket| socket.ask_at(second));
        socket.wait_for_answer(Some("a"), |socket| socket.ask_at(first));
    }
}

#[test]
fn one_source_port_reaches_two_services_and_their_shared_backend() {
    let (stage, _) = two_services();
    for (port, pair) in (4000..).zip(PAIRS) {
        let [first, second] = pair.map(at);
        let mut destinations = vec![first, second];
        destinations
            .extend(first.is_ipv4().then_some(SocketAddr::from((stage.a.ipv4, TARGET_PORT))));
        let connect = |kind, to: SocketAddr| {
            let socket = bound(&stage.client, kind, port, to);
            socket.connect(&to.into()).unwrap();
            socket
        };
        let open = destinations
            .iter()
            .map(|&to| (to, connect(Type::STREAM, to), connect(Type::DGRAM, to)));
        for (to, stream, datagrams) in Vec::from_iter(open) {
            assert_eq!(Http(stream.into()).ask().unwrap(), "a");
            let datagrams = Udp::from(datagrams);
            assert_eq!(datagrams.ask().unwrap(), ("a".into(), to));
            assert_eq!(datagrams.ask_at(to).unwrap(), ("a".into(), to));
        }
    }

    let socket = Udp::from(bound(&stage.client, Type::DGRAM, 5000, at(VIP)));
    socket.connect(VIP).unwrap();
    socket.ask().unwrap();
    stage.set_backends(&[&stage.b]);
    socket.wait_for_answer(Some("b"), Udp::ask);
}

#[test]
fn affinity_holds_between_sockets_with_and_without_a_bound_port() {
    let stage = Stage::new();
    stage.set_backends(&[&stage.a, &stage.b]);
    stage.site.apply(&stage.service.clone().with("sessionAffinity", "ClientIP"));
    eventually_eq(
        || stage.client.ask(at(VIP)).is_ok() && !stage.node.dump("affinity").is_empty(),
        true,
    );
    for number in 0..6 {
        let pod = stage.node.pod(&format!("pod-{number}"));
        wait_for_path(&stage.node, &pod.addresses(), Path::Pod);
        // The packet path applies affinity only once the TC program is on the pod's device.
        let unhooked = stage.site.unhooked(&pod);
        let entries = stage.node.dump("affinity").len();
        eventually_eq(
            || unhooked.ask(at(VIP)).is_ok() && stage.node.dump("affinity").len() > entries,
            true,
        );
        let first = connect_from(&pod, 4000, at(VIP)).ask().unwrap();
        assert_eq!(pod.ask(at(VIP)).unwrap(), first);
        assert_eq!(connect_from(&pod, 4001, at(VIP)).ask().unwrap(), first);
    }
}

/// Without the kernel's fix to `kernel_connect`, a hook's rewrite replaces the server address that
/// an NFS or SMB mount reconnects to. So sockets that look like a mount's must not be rewritten.
#[test]
fn sockets_like_a_kernel_mounts_keep_the_service_address_and_reconnect_after_a_move() {
    let stage = Stage::new();
    let ports = [2049, 445, 30_049];
    let files =
        ports.iter().fold(Service::new("files", "10.96.0.81"), |s, &p| s.tcp(p, TARGET_PORT));
    let [nfs, smb, custom] = ports.map(|port| at(&format!("10.96.0.81:{port}")));
    stage.site.apply(&files);
    // nftables is written first, and would serve this port alone until the hooks know of it.
    stage.node.wait_for_backends(&format!("{custom}/6"), 0);
    wait_for_path(&stage.node, &stage.client.addresses(), Path::Pod);
    for (reserved_port, backend) in [(700, &stage.a), (701, &stage.b)] {
        stage.site.apply(files.slice(&[backend]));
        for host in [&*stage.node, &stage.client] {
            for frontend in [nfs, smb, custom] {
                host.reaches(frontend, &[&backend.name]);
                let is_left_alone = takes_the_packet_path(&stage.node, host, frontend);
                assert_eq!(is_left_alone, frontend != custom, "{} to {frontend}", host.name);
            }
            let stream = connect_from(host, reserved_port, custom);
            assert_eq!(stream.ask().unwrap(), backend.name);
            let tracked = stage.node.tracked_connection(stream.0.local_addr().unwrap(), custom);
            // NFS servers refuse other ports by default.
            assert!(tracked.unwrap().reply.1.port() < 1024);
        }
    }

    // With no route for the Service's address, only the hooks can serve the node.
    // The kernel removes that route with no notification when the uplink loses its address.
    stage.node.ip(&format!("address delete {}/24 dev eth0", stage.node.ipv4));
    let pod = stage.b.ipv4;
    stage.node.ip(&format!("route replace {pod} dev pod{}", pod.octets()[3]));
    stage.node.reaches(nfs, &["b"]);
}
