//! The packets that carry no ports of their own: fragments and ICMP errors.

use nearside_lab::{RawPacket, Shop};

use super::{Fixture, Socket};

#[test]
fn a_fragmented_datagram_reaches_its_sessions_pod_in_any_order() {
    let fixture = Fixture::new(&[0, 1, 2]);
    let (flows, mut random) = (fixture.open(), fastrand::Rng::with_seed(1));
    let orders: [fn(&mut [RawPacket]); 3] = [|_| {}, |all| all.rotate_right(1), <[_]>::reverse];
    let sessions = flows.iter().filter(|flow| !flow.is_tcp()).take(36);
    for ((flow, reorder), id) in sessions.zip(orders.iter().cycle()).zip(1..) {
        let Socket::Udp(socket) = &flow.socket else { unreachable!() };
        let (mut sent, mut echoed) = (vec![0; 8000], vec![0; 8001]);
        random.fill(&mut sent);
        let (client, frontend) = (socket.local_addr().unwrap(), socket.peer_addr().unwrap());
        let mut fragments = RawPacket::udp_fragments(client, frontend, id, &sent);
        reorder(&mut fragments);
        let server = &fixture.servers[flow.pod["pod-".len()..].parse::<usize>().unwrap()];
        server.take_senders();
        fixture.shop.client.send_raw(&fragments);
        assert_eq!(
            socket.recv(&mut echoed).map_err(|error| error.kind()),
            Ok(8000),
            "at {frontend}"
        );
        assert!(echoed[..8000] == sent, "the echo from {frontend} differs");
        assert!(server.take_senders().contains(&client), "another pod than {} got it", flow.pod);
    }
}

#[test]
fn a_path_mtu_error_reaches_the_node_that_has_the_connection() {
    let fixture = Fixture::new(&[0]);
    let (shop, line) = (&fixture.shop, format!("Echo: {}", "0123456789".repeat(10_000)));
    shop.enter_by(2);
    // A pod learns a path's MTU only once, so each connection comes from a client of its own. The
    // shop's usual client is their router.
    let connect = |number: usize| {
        let client = shop.client.pod(&format!("far-{}-{number}", shop.shares(0, "s")[0][0].0));
        let streams = Shop::frontends(80).map(|frontend| client.connect(frontend).unwrap());
        streams.iter().for_each(|stream| drop(stream.ask().unwrap()));
        for ip in client.addresses() {
            shop.client
                .ip(&format!("route change {ip} dev pod{} mtu lock 1280", client.ipv4.octets()[3]));
        }
        (streams, client)
    };
    let early = connect(0);
    fixture.set_endpoints(&[1], &[0]);
    // ICMP errors for the early connections must be passed on to the node that still has them.
    // Those for the new connections go straight to their node.
    for (streams, _client) in [early, connect(1)] {
        streams.iter().for_each(|stream| assert!(stream.request(&line).unwrap() == line));
    }
}
