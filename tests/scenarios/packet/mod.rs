//! The packet path, which serves outside clients and pods that bypass the socket hooks.

mod busy;
mod cache;
mod devices;
mod external;
mod in_vm;
mod ipv4_only;
mod kernel_tunnel;
mod nat;
mod networks;
pub mod node_addresses;
mod real_world;
mod table;

use std::net::SocketAddr;

use nearside_lab::{Host, Http, Node, Server, Service, Site};
use socket2::{Domain, Type};

use crate::TARGET_PORT;

const NODE_PORT: u16 = 30_080;

/// The two-node fixture. N1 has the backend `local`, N2 has `remote`, and `outside` is a machine
/// that is not in the cluster.
pub struct Edge {
    pub service: Service,
    pub servers: [Option<Server>; 2],
    pub local: Host,
    pub remote: Host,
    pub outside: Node,
    pub n1: Node,
    pub n2: Node,
    pub site: Site,
}

impl Edge {
    pub fn new() -> Self {
        let edge = Self::on(Site::with_manifests(), Node::pod);
        edge.wait_until_single_homed(&edge.local);
        edge
    }

    /// Until the agent has found a pod of `n1` to be single-homed, outside clients are masqueraded
    /// toward that pod.
    fn wait_until_single_homed(&self, pod: &Host) {
        let families = if nearside_lab::has_ipv6() { &[4, 6][..] } else { &[4] };
        for (family, ip) in families.iter().zip(pod.addresses()) {
            let listing = || self.n1.nft(&format!("list set inet nearside single_homed{family}"));
            nearside_lab::eventually_eq(|| listing().contains(&format!("\"{ip}\"")), true);
        }
    }

    pub fn on(site: Site, pod: impl Fn(&Node, &str) -> Host) -> Self {
        let service = Service::new("s", "10.96.0.80,fd00:96::80")
            .tcp(80, TARGET_PORT)
            .udp(80, TARGET_PORT)
            .node_port(NODE_PORT);
        site.apply(&service);
        let [n1, n2] = ["n1", "n2"].map(|name| site.node(name, "shop"));
        let (local, remote, outside) =
            (pod(&n1, "local"), pod(&n2, "remote"), site.bare_node("outside"));
        outside.ip(&format!(
            "route add 192.0.2.0/24 via {}\nroute add 2001:db8::/64 via {}",
            n1.ipv4, n1.ipv6
        ));
        let servers = [&local, &remote].map(|pod| Some(pod.serve(TARGET_PORT)));
        Self { service, servers, local, remote, outside, n1, n2, site }
    }

    /// Returns the Service's NodePort on N1's IPv4 and IPv6 addresses.
    pub fn node_ports(&self) -> [SocketAddr; 2] {
        self.n1.addresses().map(|ip| (ip, NODE_PORT).into())
    }

    /// Gives the Service one backend, and waits until N1 has it in every frontend.
    #[track_caller]
    pub fn set_backend(&self, backend: &Host) {
        self.site.apply(self.service.slice(&[backend]));
        self.site.apply(self.service.slice6(&[backend]));
        nearside_lab::eventually("the backend in every frontend", || {
            let mut view = self.n1.kernel_view();
            view.remove("10.96.0.1:443/6");
            let is_it = |set: &Vec<String>| {
                backend.addresses().iter().any(|&ip| {
                    set.len() == 1
                        && set[0].starts_with(&SocketAddr::new(ip, TARGET_PORT).to_string())
                })
            };
            if !view.is_empty() && view.values().all(is_it) { Ok(()) } else { Err(view) }
        });
    }
}

/// Returns the backend's name and the client address that it sees, which must agree over TCP and
/// UDP.
#[track_caller]
fn ask_both(client: &Host, frontend: SocketAddr) -> String {
    let by_tcp = client.connect(frontend).unwrap().ask_for_client().unwrap();
    let socket = client.udp(frontend);
    socket.send_to(b"client", frontend).unwrap();
    assert_eq!(socket.answer().unwrap(), (by_tcp.clone(), frontend));
    by_tcp
}

#[track_caller]
fn echo_datagram(client: &Host, frontend: SocketAddr, size: usize) {
    let sent: Vec<u8> = (0..size).map(|index| (index % 251) as u8).collect();
    let (socket, mut received) = (client.udp(frontend), vec![0; size + 1]);
    // A hop with a smaller MTU drops one datagram each way, until both ends have learnt the path
    // MTU.
    socket.set_read_timeout(Some(std::time::Duration::from_millis(500))).unwrap();
    let answer = nearside_lab::eventually(&format!("{size} bytes from {frontend}"), || {
        socket.send_to(&sent, frontend)?;
        socket.recv_from(&mut received)
    });
    assert_eq!((answer, &received[..size]), ((size, frontend), &sent[..]));
}

#[track_caller]
fn echo_megabyte(client: &Host, frontend: SocketAddr) {
    let line = format!("Echo: {}", "0123456789".repeat(100_000));
    assert!(client.connect(frontend).unwrap().request(&line).unwrap() == line);
}

pub fn connect_from(client: &Host, port: u16, to: SocketAddr) -> Http {
    let socket = client.socket(Domain::IPV4, Type::STREAM);
    socket.set_reuse_address(true).unwrap();
    nearside_lab::bind(&socket, (client.ipv4, port).into());
    socket.set_read_timeout(Some(std::time::Duration::from_secs(20))).unwrap();
    socket.connect_timeout(&to.into(), std::time::Duration::from_secs(20)).unwrap();
    Http(socket.into())
}
