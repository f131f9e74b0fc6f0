//! Packets that must go through the kernel's network stack even though their flow is busy.

use std::{net::SocketAddr, time::Duration};

use nearside_lab::{
    ForeignPrograms, Host, StackCounter, Udp, at, eventually, eventually_eq, output,
};
use socket2::SockRef;

use super::{Edge, busy, cached_keys, served_by, warm_udp};
use crate::{TARGET_PORT, packet::echo_datagram};

/// Installs the nftables `rules` on the node, and checks that the stack then sees every packet of
/// busy flows.
#[track_caller]
fn stay_in_the_stack_with(rules: &str) {
    let edge = served_by(|edge| &edge.remote);
    edge.n1.nft(&format!("table inet own {{ {rules} }}"));
    let stack = StackCounter::on(&edge.n1);
    let flows = edge.node_ports().map(|frontend| busy::open(&edge.outside, frontend, &edge.remote));
    assert!(stack.keeps_up_with(|| flows.iter().flatten().for_each(|exchange| exchange())));
    for exchange in flows.iter().flatten() {
        assert!(stack.packets_during(|| (0..20).for_each(|_| exchange())) >= 20);
    }
}

#[test]
fn a_flow_whose_packets_get_a_mark_is_not_cached() {
    stay_in_the_stack_with(
        "chain marks { type filter hook forward priority 0; meta mark set meta mark | 1; };",
    );
}

#[test]
fn a_flow_whose_dscp_is_changed_is_not_cached() {
    stay_in_the_stack_with(
        "chain classes { type filter hook forward priority 0; ip dscp set af11; ip6 dscp set af11; };",
    );
}

#[test]
fn a_flow_whose_hop_count_is_changed_is_not_cached() {
    stay_in_the_stack_with(
        "chain hops { type filter hook forward priority 0; ip ttl set 9; ip6 hoplimit set 9; };",
    );
}

/// The VM has no conntrack helper modules, and these results do not depend on the kernel version.
mod on_the_host {
    use super::*;

    #[test]
    fn a_flow_in_a_zone_is_not_cached() {
        stay_in_the_stack_with(
            "chain zones { type filter hook prerouting priority -300; ct zone set 7; };",
        );
    }

    #[test]
    fn a_flow_with_a_helper_is_not_cached() {
        stay_in_the_stack_with(
            "ct helper ftp { type \"ftp\" protocol tcp; }; ct helper tftp { type \"tftp\" protocol udp; };
            chain helpers {
                type filter hook prerouting priority 0;
                meta l4proto tcp ct helper set \"ftp\"; meta l4proto udp ct helper set \"tftp\";
            };",
        );
    }

    #[test]
    fn a_flow_that_its_bridge_floods_leaves_the_cache() {
        // With no ageing time, the bridge forgets at once which port each pod is on.
        a_flow_leaves_the_cache_when_its_bridge_gets("ip link set cni0 type bridge ageing_time 0");
    }

    #[test]
    fn a_bridge_with_a_qdisc_of_its_own_sees_every_packet() {
        a_flow_leaves_the_cache_when_its_bridge_gets("tc qdisc add dev cni0 root pfifo");
    }

    fn a_flow_leaves_the_cache_when_its_bridge_gets(command: &str) {
        let bridge = serde_json::json!({ "type": "bridge", "bridge": "cni0", "isGateway": true });
        let edge = Edge::on(nearside_lab::Site::with_manifests(), |node, name| {
            node.cni_pod(name, std::slice::from_ref(&bridge))
        });
        let _neighbours =
            ["one", "two"].map(|name| edge.n1.cni_pod(name, std::slice::from_ref(&bridge)));
        edge.set_backend(&edge.local);
        edge.outside.reaches(edge.node_ports()[0], &["local"]);
        let socket = warm_udp(&edge, edge.node_ports()[0]);
        output(edge.n1.command("sh").args(["-c", command]));
        let stack = StackCounter::on(&edge.n1);
        eventually_eq(
            || stack.keeps_up_with(|| assert_eq!(socket.ask().unwrap().0, "local")),
            true,
        );
    }
}

#[test]
fn a_device_with_another_tools_ingress_filter_sees_every_packet() {
    let edge = served_by(|edge| &edge.remote);
    let socket = warm_udp(&edge, edge.node_ports()[0]);
    let tool = ForeignPrograms::attach(&edge.n1, "other");
    eventually("the other tool see each request and each reply", || {
        let before = tool.runs()[2];
        (0..100).for_each(|_| drop(socket.ask().unwrap()));
        Some(tool.runs()[2] - before).filter(|&runs| runs < 200).map_or(Ok(()), Err)
    });
}

#[test]
fn a_cached_flow_passes_the_stack_again_and_follows_a_new_route() {
    let edge = served_by(|edge| &edge.remote);
    for (family, frontend) in edge.node_ports().into_iter().enumerate() {
        let socket = warm_udp(&edge, frontend);
        // Replace the route through the switch, which the cache has learnt, and make that route
        // drop packets.
        let [backend, its_node] = [&edge.remote, &*edge.n2].map(|host| host.addresses()[family]);
        edge.n1.ip(&format!("route add {backend} via {its_node}"));
        edge.site.switch.ip(&format!("route add blackhole {backend}"));
        socket.wait_for_answer(Some("remote"), Udp::ask);
        StackCounter::on(&edge.n1).warm(|| drop(socket.ask().unwrap()));
    }
}

/// Calls `send` while the flow of `socket` is cached, and counts how many of its datagrams reach
/// the backend.
#[track_caller]
fn delivered_beside(edge: &Edge, socket: &Udp, send: impl FnOnce()) -> usize {
    let server = edge.servers[0].as_ref().unwrap();
    StackCounter::on(&edge.n1).warm(|| drop(socket.ask().unwrap()));
    server.take_senders();
    send();
    assert_eq!(socket.ask().unwrap().0, "local");
    server.take_senders().len() - 1
}

#[test]
fn a_packet_with_a_cached_tuple_from_another_device_meets_the_firewall() {
    let edge = served_by(|edge| &edge.local);
    edge.n1.nft(
        "table inet own { chain spoofing { type filter hook prerouting priority -300;
            iifname \"pod*\" ip saddr 10.0.0.13 drop; iifname \"pod*\" ip6 saddr fd00::d drop; }; }",
    );
    let pod = edge.site.unhooked(&edge.n1.pod("pod"));
    for frontend in edge.node_ports() {
        let socket = edge.outside.connect_udp(frontend);
        let client = socket.local_addr().unwrap();
        pod.ip(&format!("address add {} dev lo", client.ip()));
        let forged = pod.udp(frontend);
        nearside_lab::bind(&*forged, client);
        let send = || (0..5).for_each(|_| _ = forged.send_to(b"?", frontend).unwrap());
        assert_eq!(delivered_beside(&edge, &socket, send), 0, "{frontend}");
    }
}

#[test]
fn a_frame_for_another_host_is_not_forwarded() {
    let edge = served_by(|edge| &edge.local);
    for frontend in edge.node_ports() {
        let socket = edge.outside.connect_udp(frontend);
        let neighbour = format!("{} dev eth0", frontend.ip());
        let send = || {
            // The switch floods frames for an unknown MAC address to every node.
            edge.outside.ip(&format!("neighbour replace {neighbour} lladdr 02:00:00:00:00:99"));
            (0..5).for_each(|_| _ = socket.send(b"?").unwrap());
            edge.outside.ip(&format!("neighbour delete {neighbour}"));
        };
        assert_eq!(delivered_beside(&edge, &socket, send), 0, "{frontend}");
    }
}

mod in_vm {
    use super::*;

    #[test]
    fn a_frame_of_another_vlan_is_not_forwarded() {
        let edge = served_by(|edge| &edge.local);
        let frontend = edge.node_ports()[0];
        edge.n1.ip("link set eth0 address 02:00:00:00:00:11");
        edge.outside.ip(&format!(
            "link add link eth0 name other up type vlan id 7
            neighbour add {} lladdr 02:00:00:00:00:11 dev other",
            frontend.ip()
        ));
        let socket = edge.outside.connect_udp(frontend);
        let send = || {
            edge.outside.ip(&format!("route add {} dev other", frontend.ip()));
            (0..5).for_each(|_| _ = socket.send(b"?").unwrap());
            edge.outside.ip(&format!("route delete {} dev other", frontend.ip()));
        };
        assert_eq!(delivered_beside(&edge, &socket, send), 0);
    }

    /// Calico's IPIP device is such a tunnel.
    #[test]
    fn a_flow_into_a_tunnel_that_takes_its_far_end_from_the_route_stays_served() {
        let edge = served_by(|edge| &edge.remote);
        for (node, number, peer) in [(&edge.n1, 1, &edge.n2), (&edge.n2, 2, &edge.n1)] {
            node.ip(&format!(
                "link set tunl0 up\naddress add 10.244.{number}.0/32 dev tunl0
                route add 10.244.{}.0/24 via {} dev tunl0 onlink",
                3 - number,
                peer.ipv4
            ));
        }
        for exchange in busy::open(&edge.outside, edge.node_ports()[0], &edge.remote) {
            assert!(StackCounter::on(&edge.n1).keeps_up_with(exchange));
        }
    }
}

fn set_hops(socket: &Udp, hops: u32) {
    let socket = SockRef::from(&**socket);
    match socket.local_addr().unwrap().is_ipv4() {
        true => socket.set_ttl_v4(hops).unwrap(),
        false => socket.set_unicast_hops_v6(hops).unwrap(),
    }
}

#[test]
fn a_cached_flow_decrements_the_ttl_and_leaves_expiry_to_the_stack() {
    let edge = served_by(|edge| &edge.local);
    edge.local.nft(
        "table inet own { counter spent { }; chain hops { type filter hook prerouting priority 0;
            meta l4proto != udp accept; ip ttl 1 counter name spent; ip6 hoplimit 1 counter name spent; }; }",
    );
    for frontend in edge.node_ports() {
        let socket = edge.outside.connect_udp(frontend);
        let send = || {
            set_hops(&socket, 1);
            socket.send(b"?").unwrap();
            set_hops(&socket, 2);
        };
        let before = edge.local.nft_counter("inet own spent");
        assert_eq!(delivered_beside(&edge, &socket, send), 0, "{frontend}");
        assert_eq!(edge.local.nft_counter("inet own spent"), before + 1);
    }
    assert_eq!(edge.outside.statistic("Icmp", "InTimeExcds"), 1);
}

#[track_caller]
fn echo_on(socket: &Udp, size: usize) {
    let (sent, mut received) = (vec![7; size], vec![0; size + 1]);
    socket.set_read_timeout(Some(Duration::from_millis(500))).unwrap();
    // A hop with a smaller MTU drops one datagram, and the client learns the path MTU from the ICMP
    // error. A slow server gets a datagram twice, so an echo of an earlier size may come first.
    eventually(&format!("{size} bytes"), || {
        match socket.send(&sent).and_then(|_| socket.recv(&mut received)) {
            Ok(length) if length == size => Ok(()),
            other => Err(other),
        }
    });
    assert_eq!(&received[..size], sent);
}

#[test]
fn a_cached_flows_fragments_and_oversize_packets_take_the_stack() {
    let edge = served_by(|edge| &edge.local);
    edge.n1.ip("link set pod2 mtu 1280");
    edge.local.ip("link set eth0 mtu 1280");
    for frontend in edge.node_ports() {
        let socket = warm_udp(&edge, frontend);
        [1200, 1400, 8000].into_iter().for_each(|size| echo_on(&socket, size));
        echo_datagram(&edge.outside, frontend, 1400);
    }
    assert!(edge.outside.statistic("Icmp", "InDestUnreachs") > 0);
}

#[test]
fn cached_packets_have_right_checksums_where_no_device_fills_them_in() {
    let edge = served_by(|edge| &edge.remote);
    let hosts: [&Host; 3] = [&edge.outside, &edge.n1, &edge.remote];
    for host in hosts {
        output(host.command("ethtool").args(["-K", "eth0", "tx", "off", "rx", "off"]));
    }
    for frontend in edge.node_ports() {
        for exchange in busy::open(&edge.outside, frontend, &edge.remote) {
            StackCounter::on(&edge.n1).warm(exchange);
        }
    }
    let errors =
        |host: &Host| ["Tcp", "Udp"].map(|protocol| host.statistic(protocol, "InCsumErrors"));
    assert_eq!(hosts.map(errors), [[0; 2]; 3]);
}

#[test]
fn a_udp_flow_whose_backend_leaves_is_evicted_and_cached_again() {
    let edge = served_by(|edge| &edge.remote);
    let socket = warm_udp(&edge, edge.node_ports()[0]);
    edge.set_backend(&edge.local);
    eventually_eq(|| cached_keys(&edge.n1).len(), 0);
    StackCounter::on(&edge.n1).warm(|| assert_eq!(socket.ask().unwrap().0, "local"));
}

#[test]
fn a_flow_that_another_tool_translates_is_not_cached() {
    let edge = served_by(|edge| &edge.remote);
    let theirs: SocketAddr = at("192.0.2.9:80");
    edge.n1.nft(&format!(
        "table ip own {{ chain dnat_ {{ type nat hook prerouting priority -100;
            ip daddr {} udp dport 80 dnat to {}:{TARGET_PORT}; }}; }}",
        theirs.ip(),
        edge.local.ipv4
    ));
    let socket = edge.outside.connect_udp(theirs);
    assert!(
        StackCounter::on(&edge.n1).keeps_up_with(|| assert_eq!(socket.ask().unwrap().0, "local"))
    );
}
