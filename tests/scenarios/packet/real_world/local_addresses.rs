//! Service addresses that are also the node's own: loopback, and a ClusterIP on a local device.

use std::{
    io::{self, ErrorKind},
    net::{SocketAddr, TcpListener, UdpSocket},
};

use nearside_lab::{Host, Service, at, eventually};

use super::{Cache, Edge, Flow, POLL_TIMEOUT, Target, is_served, same_family};
use crate::TARGET_PORT;

cold_and_warm!(a_running_flow_turns_to_a_node_local_dns_cache_that_starts);

const DNS: [&str; 2] = ["10.96.0.10:53", "[fd00:96::10]:53"];

fn on_loopback(node_port: SocketAddr) -> SocketAddr {
    let mut address = same_family(["127.0.0.1:0", "[::1]:0"].map(at), node_port);
    address.set_port(node_port.port());
    address
}

/// A container runtime does this to pull images from a registry in the cluster.
#[test]
fn the_host_reaches_a_node_port_on_loopback() {
    let edge = Edge::new();
    let _on_the_nodes = [edge.n1.serve(TARGET_PORT), edge.n2.serve(TARGET_PORT)];
    let backends: [&Host; 4] = [&edge.local, &edge.remote, &edge.n1, &edge.n2];
    for Target { frontend, backend } in edge.publish_each(&backends) {
        let frontend = on_loopback(frontend);
        is_served(&edge.n1, frontend, &[backend]);
        Flow::check_all(&Flow::to_each(&edge.n1, &[Target { frontend, backend }]));
        assert_eq!(edge.n1.udp(frontend).ask_at(frontend).unwrap().1, frontend);
        assert_eq!(edge.n1.connect(frontend).unwrap().0.peer_addr().unwrap(), frontend);
    }
}

#[test]
fn a_pods_loopback_stays_its_own_at_a_node_port() {
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    for frontend in edge.publish(1, &[&edge.local]).map(on_loopback) {
        // The host connects first, in case it leaves state behind that would misdirect the pod.
        is_served(&edge.n1, frontend, &[&edge.local]);
        assert_eq!(pod.ask(frontend).map_err(|e| e.kind()), Err(ErrorKind::ConnectionRefused));
        let _server = pod.serve(frontend.port());
        Flow::check_all(&Flow::to_each(&pod, &[Target { frontend, backend: &pod }]));
        assert_eq!(pod.udp(frontend).ask_at(frontend).unwrap(), ("pod".into(), frontend));
        assert_eq!(edge.n1.ask(frontend).unwrap(), "local");
    }
}

/// Serving loopback with `route_localnet`, as kube-proxy's iptables mode does, can expose it to
/// neighbours.
#[test]
fn a_node_port_on_loopback_is_closed_to_packets_from_other_hosts() {
    let edge = Edge::new();
    let frontend = on_loopback(edge.publish(1, &[&edge.local])[0]);
    is_served(&edge.n1, frontend, &[&edge.local]);
    edge.n1.nft(
        "add table ip arrivals
        add counter ip arrivals loopback
        add chain ip arrivals count { type filter hook prerouting priority raw; }
        add rule ip arrivals count iifname != lo ip daddr 127.0.0.1 counter name loopback",
    );
    let (pod, backend) = (edge.n1.pod("pod"), edge.servers[0].as_ref().unwrap());
    backend.take_senders();
    for client in [&*edge.outside, &pod] {
        client.sysctl("ipv4/conf/all/route_localnet", "1");
        client.ip(&format!(
            "address delete 127.0.0.1/8 dev lo\nroute add 127.0.0.1 via {} dev eth0 onlink",
            edge.n1.ipv4
        ));
        let before = edge.n1.nft_counter("ip arrivals loopback");
        assert!(client.connect_within(frontend, POLL_TIMEOUT).is_err(), "{}", client.name);
        assert!(client.transient_udp(frontend, POLL_TIMEOUT).ask_at(frontend).is_err());
        assert!(edge.n1.nft_counter("ip arrivals loopback") >= before + 2, "nothing reached N1");
    }
    assert_eq!(backend.take_senders(), []);
}

fn dns_service() -> Service {
    Service::new("dns", "10.96.0.10,fd00:96::10").tcp(53, TARGET_PORT).udp(53, TARGET_PORT)
}

/// Adds the DNS Service's ClusterIPs to a dummy device on the node.
fn hold_the_cluster_ips(node: &Host, device: &str) {
    // An empty bridge stands in where the kernel has no dummy devices.
    let dummy = node.command("ip").args(["link", "add", device, "type", "dummy"]).output();
    if !dummy.unwrap().status.success() {
        node.ip(&format!("link add {device} type bridge"));
    }
    for ip in DNS.map(|frontend| at(frontend).ip()) {
        node.ip(&format!("address add {ip} dev {device}"));
    }
}

/// What NodeLocal DNSCache sets up on a node: a device, `notrack` rules and sockets.
struct DnsCache([(TcpListener, UdpSocket); 2]);

impl DnsCache {
    fn start(node: &Host) -> Self {
        hold_the_cluster_ips(node, "nodelocaldns");
        let mut rules = String::from("add table inet dns_cache");
        for hook in ["prerouting", "output"] {
            rules += &format!(
                "\nadd chain inet dns_cache {hook} {{ type filter hook {hook} priority raw; }}"
            );
            for (family, ip) in ["ip", "ip6"].into_iter().zip(DNS.map(|dns| at(dns).ip())) {
                rules += &format!(
                    "\nadd rule inet dns_cache {hook} {family} daddr {ip} th dport 53 notrack
                    add rule inet dns_cache {hook} {family} saddr {ip} th sport 53 notrack"
                );
            }
        }
        node.nft(&rules);
        let listen = |address| -> io::Result<_> {
            let (listener, socket) = (TcpListener::bind(address)?, UdpSocket::bind(address)?);
            socket2::SockRef::from(&listener).set_read_timeout(Some(POLL_TIMEOUT))?;
            socket.set_read_timeout(Some(POLL_TIMEOUT))?;
            Ok((listener, socket))
        };
        Self(DNS.map(|dns| eventually("the cache listen", || node.within(|| listen(dns)))))
    }

    fn sockets(&self, frontend: SocketAddr) -> &(TcpListener, UdpSocket) {
        same_family(self.0.each_ref(), frontend)
    }

    /// Answers one datagram, if one comes.
    fn answer(&self, frontend: SocketAddr) -> io::Result<()> {
        let socket = &self.sockets(frontend).1;
        socket.send_to(b"cache", socket.recv_from(&mut [0; 16])?.1).map(drop)
    }

    /// Waits until the client's new connections and datagrams reach this DNS cache.
    #[track_caller]
    fn serves(&self, client: &Host, frontend: SocketAddr) {
        let answer = eventually(&format!("the cache serve {} at {frontend}", client.name), || {
            let _connection = client.connect_within(frontend, POLL_TIMEOUT)?;
            self.sockets(frontend).0.accept()?;
            let socket = client.transient_udp(frontend, POLL_TIMEOUT);
            socket.send_to(b"?", frontend)?;
            self.answer(frontend)?;
            socket.answer()
        });
        assert_eq!(answer, ("cache".into(), frontend));
    }
}

/// Runs `check` for a pod on each path and for the host, at each of the DNS Service's addresses.
fn for_each_client(edge: &Edge, pods: &[Host; 2], check: impl Fn(&Host, SocketAddr)) {
    for client in pods.iter().chain([&*edge.n1]) {
        DNS.into_iter().for_each(|frontend| check(client, at(frontend)));
    }
}

fn pod_on_each_path(edge: &Edge) -> [Host; 2] {
    let pod = edge.n1.pod("pod");
    [edge.site.unhooked(&pod), pod]
}

#[test]
fn a_node_local_dns_cache_gets_the_queries_for_the_cluster_ip_that_it_holds() {
    let edge = Edge::new();
    let pods = pod_on_each_path(&edge);
    let the_service_serves = |client: &Host, dns| is_served(client, dns, &[&edge.remote]);
    edge.apply_with_backends(&dns_service(), &[&edge.remote]);
    for_each_client(&edge, &pods, the_service_serves);

    let cache = DnsCache::start(&edge.n1);
    for_each_client(&edge, &pods, |client, dns| cache.serves(client, dns));
    edge.apply_with_backends(&dns_service(), &[]);
    // Once a later Service is served, the agent has also seen that the DNS Service is empty.
    edge.publish(1, &[&edge.local]);
    for_each_client(&edge, &pods, |client, dns| cache.serves(client, dns));

    drop(cache);
    edge.n1.ip("link delete nodelocaldns");
    edge.n1.nft("delete table inet dns_cache");
    edge.apply_with_backends(&dns_service(), &[&edge.remote]);
    for_each_client(&edge, &pods, the_service_serves);
}

fn a_running_flow_turns_to_a_node_local_dns_cache_that_starts(cache: Cache) {
    let edge = Edge::new();
    let ([pod, _hooked], backend) = (pod_on_each_path(&edge), &edge.remote);
    edge.apply_with_backends(&dns_service(), &[backend]);
    let flows = DNS.map(at).map(|frontend| {
        is_served(&pod, frontend, &[backend]);
        Flow::udp(&pod, Target { frontend, backend })
    });
    cache.prepare(&edge.n1, || Flow::check_all(&flows));

    let dns_cache = DnsCache::start(&edge.n1);
    for flow in &flows {
        eventually(&format!("the cache answer {flow}"), || {
            flow.send();
            let outcome = dns_cache.answer(flow.target.frontend);
            flow.take_answers().contains("cache").then_some(()).ok_or(outcome)
        });
    }
}

/// kube-proxy's IPVS mode adds every ClusterIP to that device, and may have left the device behind.
#[test]
fn a_cluster_ip_on_kube_ipvs0_stays_the_services() {
    let edge = Edge::new();
    let pods = pod_on_each_path(&edge);
    let _on_the_node = edge.n1.serve(53);
    hold_the_cluster_ips(&edge.n1, "kube-ipvs0");
    // Once a later address has NodePorts, the agent has also seen the addresses on kube-ipvs0.
    edge.n1.ip("address add 10.0.0.99/24 dev eth0");
    let port = edge.publish(1, &[&edge.local])[0].port();
    edge.outside.reaches(([10, 0, 0, 99], port).into(), &["local"]);

    edge.apply_with_backends(&dns_service(), &[&edge.remote]);
    for_each_client(&edge, &pods, |client, dns| is_served(client, dns, &[&edge.remote]));
    edge.apply_with_backends(&dns_service(), &[]);
    for_each_client(&edge, &pods, |client, dns| client.is_refused(dns));
}
