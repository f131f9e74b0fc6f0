//! NAT with large packets, small MTUs, clashing ports and many flows.

use nearside_lab::{Service, at, output};

use super::{Edge, connect_from, echo_datagram, echo_megabyte};
use crate::{TARGET_PORT, VIP};

#[test]
fn large_datagrams_arrive_whole_both_ways() {
    let edge = Edge::new();
    for backend in [&edge.remote, &edge.local] {
        edge.set_backend(backend);
        for frontend in edge.node_ports() {
            (1470..=1482)
                .chain([1452, 1453, 8000])
                .for_each(|size| echo_datagram(&edge.outside, frontend, size));
        }
    }
}

#[test]
fn path_mtu_discovery_works_toward_the_client_and_the_backend() {
    for toward_the_client in [true, false] {
        let edge = Edge::new();
        // For IPv4 the node's own route has the small MTU, and for IPv6 a router beyond the node
        // has it.
        let (far4, far6) = if toward_the_client {
            (edge.outside.ipv4, edge.outside.ipv6)
        } else {
            (edge.remote.ipv4, edge.remote.ipv6)
        };
        let via =
            if toward_the_client { "dev site".into() } else { format!("via {}", edge.n2.ipv6) };
        edge.n1
            .ip(&format!("route add {far4} via 10.0.0.1 mtu 1280\nroute add {far6} via fd00::1"));
        edge.site.switch.ip(&format!("route add {far6} {via} mtu lock 1280"));
        edge.n1.sysctl("ipv4/conf/all/accept_redirects", "0");
        for backend in [&edge.remote, &edge.local] {
            edge.set_backend(backend);
            edge.node_ports()
                .into_iter()
                .for_each(|frontend| echo_megabyte(&edge.outside, frontend));
        }
    }
}

#[test]
fn the_first_packet_works_with_empty_neighbour_tables_and_no_offload() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    // Without offload, every checksum is really filled in and checked.
    for host in [&edge.outside, &edge.n1, &edge.remote] {
        output(host.command("ethtool").args(["-K", "eth0", "tx", "off", "rx", "off"]));
    }
    for frontend in edge.node_ports() {
        edge.n1.ip("neighbour flush all");
        assert_eq!(edge.outside.udp(frontend).ask_at(frontend).unwrap().0, "remote");
        echo_megabyte(&edge.outside, frontend);
    }
}

#[test]
fn an_idle_connection_survives_a_flood_and_a_restart() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let frontend = edge.node_ports()[0];
    let idle = edge.outside.connect(frontend).unwrap();
    idle.ask().unwrap();
    for _ in 0..640 {
        assert_eq!(edge.outside.udp(frontend).ask_at(frontend).unwrap().0, "remote");
        assert_eq!(edge.outside.ask(frontend).unwrap(), "remote");
    }
    edge.n1.start_agent(&[]);
    assert_eq!(idle.ask().unwrap(), "remote");
}

#[test]
fn an_idle_direct_connection_survives_a_service_flow_from_its_port() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let pod = edge.site.unhooked(&edge.local);
    let open =
        [(edge.remote.ipv4, TARGET_PORT).into(), at(VIP)].map(|to| connect_from(&pod, 40_000, to));
    open.iter().for_each(|connection| assert_eq!(connection.ask().unwrap(), "remote"));
}

#[test]
fn flows_whose_tuples_would_clash_after_nat_stay_apart() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let twin = Service::new("twin", "10.96.0.81").tcp(80, TARGET_PORT);
    edge.site.apply(&twin);
    edge.site.apply(twin.slice(&[&edge.remote]));
    edge.n1.wait_for_backends("10.96.0.81:80/6", 1);
    let (pod, backend) = (edge.site.unhooked(&edge.local), (edge.remote.ipv4, TARGET_PORT).into());
    let mut open =
        Vec::from([at(VIP), at("10.96.0.81:80"), backend].map(|to| connect_from(&pod, 40_000, to)));

    // The host then binds the very port to which an outside client's flow was masqueraded.
    open.push(edge.outside.connect(edge.node_ports()[0]).unwrap());
    let flows = crate::tools::json(&edge.n1, &format!("flows {}", edge.outside.ipv4));
    let given = at(flows["flows"][0]["seenAs"].as_str().unwrap());
    open.push(connect_from(&edge.n1, given.port(), backend));

    for (index, connection) in open.iter().enumerate().cycle().take(2 * open.len()) {
        let line = format!("Echo: {index}");
        assert_eq!(connection.request(&line).unwrap(), line);
    }
}
