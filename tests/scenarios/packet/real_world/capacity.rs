//! Tens of thousands of flows with default flags, all masqueraded to a remote backend.
//!
//! One thread plays both ends of each connection, so no server runs.

use std::{
    io::{self, Read, Write},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Server, Udp, eventually};
use socket2::{Domain, Socket, Type};

use super::{Edge, same_family};
use crate::TARGET_PORT;

const TIMEOUT: Duration = Duration::from_secs(20);

/// Replaces the pod's server with a listener whose queue has room for every connection of a
/// scenario.
fn listen_instead(pod: &Host, server: Option<Server>) -> TcpListener {
    drop(server);
    pod.sysctl("core/somaxconn", "32768");
    let listener = pod.socket(Domain::IPV6, Type::STREAM);
    listener.set_reuse_address(true).unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();
    listener.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, TARGET_PORT)).into()).unwrap();
    listener.listen(32_768).unwrap();
    listener.into()
}

/// Connects, and sends the connection's number.
#[track_caller]
fn dial(socket: Socket, frontend: SocketAddr, number: u16) -> TcpStream {
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let outcome = socket.connect_timeout(&frontend.into(), TIMEOUT);
    outcome.unwrap_or_else(|error| panic!("connection {number} to {frontend}: {error}"));
    let mut stream = TcpStream::from(socket);
    stream.write_all(&u32::from(number).to_be_bytes()).unwrap();
    stream
}

/// Returns the server's end of the next connection, and the number that its client sent.
fn accept(listener: &TcpListener) -> (TcpStream, u16) {
    let mut numbered = listener.incoming().filter_map(|stream| {
        let (mut stream, mut number) = (stream.expect("a connection"), [0; 4]);
        // The agent's health probes are skipped. They send nothing, or HTTP, whose first bytes do
        // not decode to a 16-bit number.
        stream.read_exact(&mut number).ok()?;
        Some((stream, u16::try_from(u32::from_be_bytes(number)).ok()?))
    });
    numbered.next().unwrap()
}

/// Makes a socket in this thread's network namespace, which is cheaper than asking a pod's process.
fn bound_socket(address: SocketAddr) -> Socket {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None).unwrap();
    socket.bind(&address.into()).unwrap();
    socket
}

/// These scenarios would take minutes under emulation.
mod on_the_host {
    use super::*;

    #[test]
    fn a_node_port_with_18_000_connections_leaves_room_for_1_000_to_another() {
        for family in 0..2 {
            let mut edge = Edge::new();
            let [crowded, other] = [1, 2].map(|n| edge.publish(n, &[&edge.remote])[family]);
            let listener = listen_instead(&edge.remote, edge.servers[1].take());
            edge.outside.sysctl("ipv4/ip_local_port_range", "1024 65535");
            let before = edge.outside_retransmissions();
            // The client's process holds one end and the listener's queue the other, since this
            // process may not have descriptors for them all.
            for number in 0..19_000 {
                let frontend = if number < 18_000 { crowded } else { other };
                let socket = edge.outside.held_socket(Domain::for_address(frontend), Type::STREAM);
                socket.set_linger(Some(Duration::ZERO)).unwrap();
                dial(socket, frontend, number);
                if number % 100 == 99 {
                    assert_eq!(
                        edge.outside_retransmissions(),
                        before,
                        "SYNs were lost by connection {number}"
                    );
                }
            }
            assert_eq!(edge.outside.statistic("Tcp", "CurrEstab"), 19_000);
            let mut numbers = Vec::from_iter((0..19_000).map(|_| accept(&listener).1));
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..19_000), "some did not reach the backend");
        }
    }

    #[test]
    fn a_fleet_of_3_000_devices_changes_address_and_reconnects_seven_times() {
        for family in 0..2 {
            let mut edge = Edge::new();
            let frontend = edge.publish(1, &[&edge.remote])[family];
            let listener = listen_instead(&edge.remote, edge.servers[1].take());
            // Retransmitting the unanswered FINs less often saves CPU, and does not change what
            // conntrack sees.
            edge.remote.sysctl("ipv4/tcp_orphan_retries", "1");
            give_the_fleet_its_addresses(&edge);
            let before = edge.outside_retransmissions();
            for round in 0..=7 {
                let connect = |device| {
                    let address = same_family(device_addresses(round, device), frontend);
                    let client = dial(bound_socket((address, 0).into()), frontend, device);
                    let (server, number) = accept(&listener);
                    assert_eq!(number, device, "in round {round}");
                    // Fail early: a node whose table is full loses ever more SYNs, and the round
                    // would take hours.
                    if device % 100 == 99 {
                        let lost = edge.outside_retransmissions() - before;
                        assert_eq!(lost, 0, "SYNs to {frontend} were lost in round {round}");
                    }
                    socket2::SockRef::from(&client).set_linger(Some(Duration::ZERO)).unwrap();
                    (client, server)
                };
                let connections = edge.outside.within(|| Vec::from_iter((0..3000).map(connect)));
                // The devices vanish without closing, and the server then closes its ends of the
                // connections.
                let [ipv4, ipv6] = device_addresses(round, 0);
                edge.outside.nft(&format!(
                    "add rule inet fleet output ip saddr {ipv4}/16 drop
                    add rule inet fleet output ip6 saddr {ipv6}/64 drop"
                ));
                drop(connections);
            }
        }
    }

    fn device_addresses(round: u8, device: u16) -> [IpAddr; 2] {
        let [high, low] = device.to_be_bytes();
        let ipv6 = Ipv6Addr::new(0xfd00, 0x64, round.into(), 0, 0, 0, 0, device);
        [Ipv4Addr::new(100, 64 + round, high, low).into(), ipv6.into()]
    }

    fn give_the_fleet_its_addresses(edge: &Edge) {
        edge.outside
            .ip("route add local 100.64.0.0/10 dev lo\nroute add local fd00:64::/32 dev lo");
        edge.outside.sysctl("ipv6/ip_nonlocal_bind", "1");
        edge.outside.nft(
            "add table inet fleet
            add chain inet fleet output { type filter hook output priority 0; }",
        );
        edge.n1.ip(&format!(
            "route add 100.64.0.0/10 via {}\nroute add fd00:64::/32 via {}",
            edge.outside.ipv4, edge.outside.ipv6
        ));
    }

    #[test]
    fn no_connection_stalls_on_the_time_wait_of_a_server_that_closes_first() {
        const RATE: u16 = 300;
        let mut edge = Edge::new();
        let frontends = edge.publish(1, &[&edge.remote]);
        let listener = listen_instead(&edge.remote, edge.servers[1].take());
        // A SYN that meets a socket in TIME_WAIT is answered by an ACK, and must be sent again.
        let (before, start) = (edge.outside_retransmissions(), Instant::now());
        for number in 0..25 * RATE {
            let due = start + Duration::from_secs(number.into()) / u32::from(RATE);
            thread::sleep(due.saturating_duration_since(Instant::now()));
            for frontend in frontends {
                let socket = edge.outside.socket(Domain::for_address(frontend), Type::STREAM);
                // Each connection has its own source port. Reusing one would end its conntrack
                // entry early and free a masquerade port that the server still has in TIME_WAIT,
                // under kube-proxy too.
                let source = same_family(edge.outside.addresses(), frontend);
                socket.bind(&SocketAddr::new(source, 2000 + number).into()).unwrap();
                let mut client = dial(socket, frontend, number);
                assert_eq!(accept(&listener).1, number);
                assert_eq!(client.read(&mut [0]).unwrap(), 0, "the server has closed");
            }
            if number % RATE == RATE - 1 {
                assert_eq!(
                    edge.outside_retransmissions(),
                    before,
                    "some of the first {number} connections stalled"
                );
            }
        }
    }

    #[test]
    fn quiet_udp_sessions_keep_their_backend_and_port_through_30_000_queries() {
        for family in 0..2 {
            let edge = Edge::new();
            let frontend = edge.publish(1, &[&edge.local, &edge.remote])[family];
            let other = edge.publish(2, &[&edge.remote])[family];
            // On a busy machine the queries may outlast the default timeout of 30 s, which would
            // expire the sessions.
            edge.n1.sysctl("netfilter/nf_conntrack_udp_timeout", "120");
            let sessions = Vec::from_iter((0..200).map(|_| edge.outside.connect_udp(frontend)));
            let senders = || edge.servers.iter().flatten().flat_map(Server::take_senders);
            let observe = |session: &Udp| {
                eventually("a datagram with no health probe beside it", || {
                    senders().for_each(drop);
                    let backend = session.ask().unwrap().0;
                    <[_; 1]>::try_from(Vec::from_iter(senders())).map(|[from]| (backend, from))
                })
            };
            let before = Vec::from_iter(sessions.iter().map(observe));

            let source = same_family(edge.outside.addresses(), other);
            let query = |port| -> io::Result<()> {
                let socket = UdpSocket::bind((source, port))?;
                socket.set_read_timeout(Some(TIMEOUT))?;
                socket.send_to(b"?", other)?;
                socket.recv(&mut [0; 16]).map(drop)
            };
            // These source ports are below the ephemeral ports that the sessions have.
            let queries = edge.outside.within(|| (2000..32_000).try_for_each(query));

            let after = sessions.iter().map(observe);
            let moved = after.zip(before).filter(|(after, before)| after != before).count();
            assert_eq!(moved, 0, "sessions at {frontend} changed their backend or port");
            queries.expect("an answer to every query");
        }
    }
}
