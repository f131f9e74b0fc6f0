//! SCTP Services, which need a kernel module that only the test VM is sure to have.

use std::{
    io::{Read, Write},
    net::SocketAddr,
    time::Duration,
};

use nearside_lab::{Host, at, output};
use socket2::{Domain, Socket, Type};

use crate::packet::{Edge, NODE_PORT};
use crate::{TARGET_PORT, VIP, VIP6};

fn sctp_exchange(client: &Host, frontend: SocketAddr, listener: &Socket) {
    let timeout = Duration::from_secs(20);
    let socket = client.sctp_socket(Domain::for_address(frontend), Type::STREAM);
    let own = client.addresses()[usize::from(frontend.is_ipv6())];
    socket.bind(&SocketAddr::new(own, 0).into()).unwrap();
    socket.connect_timeout(&frontend.into(), timeout).unwrap();
    let (accepted, _) = listener.accept().unwrap();
    for (mut from, mut to) in [(&socket, &accepted), (&accepted, &socket)] {
        let (sent, mut received) = ([7; 5000], [0; 5000]);
        from.write_all(&sent).unwrap();
        to.set_read_timeout(Some(timeout)).unwrap();
        to.read_exact(&mut received).unwrap();
        assert_eq!(received, sent);
    }
}

#[test]
fn sctp_works_for_every_client_with_and_without_offload() {
    let mut edge = Edge::new();
    edge.service = edge.service.clone().port("SCTP", 80, TARGET_PORT).node_port(NODE_PORT);
    edge.site.apply(&edge.service);
    edge.n1.sysctl("ipv4/conf/all/rp_filter", "1");
    let pod = edge.n1.pod("pod");
    for (backend, offload) in [(&edge.local, "on"), (&*edge.n1, "on"), (&edge.remote, "off")] {
        edge.set_backend(backend);
        for host in [&*edge.outside, &*edge.n1, &pod, backend] {
            output(host.command("ethtool").args(["-K", "eth0", "tx", offload, "rx", offload]));
        }
        for (family, cluster_ip) in [VIP, VIP6].map(at).into_iter().enumerate() {
            let listener = backend.sctp_socket(Domain::for_address(cluster_ip), Type::STREAM);
            listener
                .bind(&SocketAddr::new(backend.addresses()[family], TARGET_PORT).into())
                .unwrap();
            listener.listen(8).unwrap();
            let node_port = edge.node_ports()[family];
            for (client, frontend) in
                [(&*edge.outside, node_port), (&pod, cluster_ip), (&*edge.n1, cluster_ip)]
            {
                println!("{} to {} at {frontend}", client.name, backend.name);
                sctp_exchange(client, frontend, &listener);
            }
        }
    }
}
