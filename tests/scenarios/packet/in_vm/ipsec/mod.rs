//! Policy-based IPsec, which a packet would bypass if it skipped the kernel's network stack.

mod esp;

use std::thread;

use esp::{End, Esp, Mode, NAT_T_PORT};
use nearside_lab::{Host, Node, StackCounter, Wiretap, at, eventually, output};

use crate::packet::{Edge, NODE_PORT, busy};
use crate::{TARGET_PORT, VIP, VIP6};

/// Counts the clear and the encrypted packets that two machines send each other.
struct Wire<'a> {
    clear: Wiretap<'a>,
    encrypted: Wiretap<'a>,
}

impl<'a> Wire<'a> {
    /// A packet counts as clear if `port` is visible as its source or destination port.
    fn between(edge: &'a Edge, ends: [&Node; 2], port: u16) -> Self {
        let with_port = |port: u16| {
            ["sport", "dport"].map(|side| format!("meta l4proto {{ tcp, udp }} th {side} {port}"))
        };
        let ([from_port, to_port], [from_nat_t, to_nat_t]) =
            (with_port(port), with_port(NAT_T_PORT));
        Self {
            clear: Wiretap::on(&edge.site, &ends, "clear", &[&from_port, &to_port]),
            encrypted: Wiretap::on(
                &edge.site,
                &ends,
                "encrypted",
                &["meta l4proto esp", &from_nat_t, &to_nat_t],
            ),
        }
    }

    /// Checks that all of `traffic` is encrypted. The closure returns how many exchanges it made.
    #[track_caller]
    fn encrypts_all_of(&self, what: &str, traffic: impl FnOnce() -> u64) {
        let (clear, encrypted) = (self.clear.packets(), self.encrypted.packets());
        let exchanges = traffic();
        assert_eq!(self.clear.packets() - clear, 0, "{what}: packets in the clear");
        let encrypted = self.encrypted.packets() - encrypted;
        assert!(
            encrypted >= 2 * exchanges,
            "{what}: {encrypted} ESP packets in {exchanges} exchanges"
        );
    }
}

/// The nodes' own addresses are protected too, since N1 masquerades an outside client as its own.
fn between_the_nodes(edge: &Edge, mode: Mode) -> Esp<'_> {
    let ends = [(&edge.n1, &edge.local), (&edge.n2, &edge.remote)];
    Esp::between(ends.map(|(node, pod)| End::of(node).and_network_of(pod)), mode)
}

fn service_traffic_between_the_nodes_is_encrypted(mode: Mode) {
    let edge = Edge::new();
    let esp = between_the_nodes(&edge, mode);
    esp.require();
    let wire = Wire::between(&edge, [&edge.n1, &edge.n2], TARGET_PORT);
    edge.set_backend(&edge.remote);
    let (unhooked, cluster_ips) = (edge.site.unhooked(&edge.local), [VIP, VIP6].map(at));
    for (client, frontends) in
        [(&*edge.outside, edge.node_ports()), (&unhooked, cluster_ips), (&edge.local, cluster_ips)]
    {
        wire.encrypts_all_of(&client.name, || busy::use_heavily(client, frontends, &edge.remote));
    }
    assert_eq!(wire.clear.packets(), 0, "the agent's own probes are encrypted as well");
}

#[test]
fn service_traffic_between_nodes_takes_their_ipsec_tunnel() {
    service_traffic_between_the_nodes_is_encrypted(Mode::Tunnel);
}

/// To the TC egress program, this encapsulation looks like one more NAT of a UDP packet.
#[test]
fn service_traffic_between_nodes_takes_their_tunnel_of_esp_in_udp() {
    service_traffic_between_the_nodes_is_encrypted(Mode::TunnelInUdp);
}

fn is_served_through_ipsec(edge: &Edge, client: &Host, far_end: End, mode: Mode) {
    let esp = Esp::between([far_end, End::of(&edge.n1)], mode);
    esp.require();
    let wire = Wire::between(edge, [&edge.outside, &edge.n1], NODE_PORT);
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        wire.encrypts_all_of(&backend.name, || {
            busy::use_heavily(client, edge.node_ports(), backend)
        });
    }
}

#[test]
fn a_client_behind_ipsec_in_transport_mode_is_served_and_never_in_the_clear() {
    let edge = Edge::new();
    is_served_through_ipsec(&edge, &edge.outside, End::of(&edge.outside), Mode::Transport);
}

#[test]
fn a_client_behind_ipsec_in_tunnel_mode_is_served_and_never_in_the_clear() {
    let edge = Edge::new();
    let client = edge.outside.pod("branch");
    let gateway = End::of(&edge.outside).and_network_of(&client);
    is_served_through_ipsec(&edge, &client, gateway, Mode::Tunnel);
}

#[test]
fn a_client_behind_ipsec_through_nat_is_served_and_never_in_the_clear() {
    const MAPPED_PORT: u16 = 14_500;
    let edge = Edge::new();
    let (router, client) = (&edge.outside, edge.outside.pod("roaming"));
    output(router.command("nft").arg(format!(
        "add table inet router
        add chain inet router out {{ type nat hook postrouting priority 100; }}
        add rule inet router out oifname eth0 udp sport {NAT_T_PORT} masquerade to :{MAPPED_PORT}"
    )));
    let far_end = End::of(&client).behind_nat(router, MAPPED_PORT);
    is_served_through_ipsec(&edge, &client, far_end, Mode::TunnelInUdp);
}

#[test]
fn a_warm_flow_comes_to_be_encrypted_when_an_ipsec_policy_is_added() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let (wire, stack) =
        (Wire::between(&edge, [&edge.n1, &edge.n2], TARGET_PORT), StackCounter::on(&edge.n1));
    let esp = between_the_nodes(&edge, Mode::Tunnel);
    for frontend in edge.node_ports() {
        let flows = busy::open(&edge.outside, frontend, &edge.remote);
        let exchange = || flows.iter().for_each(|flow| flow());
        stack.warm(exchange);
        // The flows stay busy meanwhile, or they would leave the cache just for being idle.
        thread::scope(|scope| {
            let adding = scope.spawn(|| esp.phase_in());
            eventually("the policies added", || {
                (0..16).for_each(|_| exchange());
                adding.is_finished().then_some(()).ok_or(())
            });
        });
        // A cache entry can carry the flow for up to a second more, and this call lasts longer than
        // that.
        busy::keep_busy(&flows);
        wire.encrypts_all_of(&frontend.to_string(), || busy::keep_busy(&flows));
        [&edge.n1, &edge.n2].into_iter().for_each(|node| node.ip("xfrm policy flush"));
    }
    assert!(wire.clear.packets() > 0, "the wiretap has seen the flows before the policy");
}
