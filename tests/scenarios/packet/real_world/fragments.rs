//! Only a datagram's first fragment has the ports, and that fragment need not arrive first.

use nearside_lab::RawPacket;

use super::{Cache, Edge, Target};

cold_and_warm!(a_datagram_whose_last_fragment_comes_first_is_delivered);

fn a_datagram_whose_last_fragment_comes_first_is_delivered(cache: Cache) {
    let edge = Edge::new();
    let mut random = fastrand::Rng::with_seed(1);
    let mut ids = 1..;
    let orders: [fn(&mut [RawPacket]); 2] = [|all| all.rotate_right(1), <[_]>::reverse];
    for Target { frontend, backend } in edge.publish_each(&[&edge.local, &edge.remote]) {
        for reorder in orders {
            let socket = edge.outside.connect_udp(frontend);
            let exchange = || assert_eq!(socket.ask().unwrap().0, backend.name);
            // In the cold case the fragments must be the first packets of the flow that the node
            // sees.
            if cache == Cache::Warm {
                cache.prepare(&edge.n1, exchange);
            }
            let (mut sent, mut echoed) = (vec![0; 8000], vec![0; 8001]);
            random.fill(&mut sent);
            let (client, id) = (socket.local_addr().unwrap(), ids.next().unwrap());
            let mut fragments = RawPacket::udp_fragments(client, frontend, id, &sent);
            reorder(&mut fragments);
            edge.outside.send_raw(&fragments);

            let length = socket.recv(&mut echoed).map_err(|error| error.kind());
            assert_eq!(length, Ok(8000), "the echo from {} at {frontend}", backend.name);
            assert!(echoed[..8000] == sent, "the echo from {frontend} differs");
            exchange();
        }
    }
}
