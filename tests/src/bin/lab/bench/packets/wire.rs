//! One node between two veth pairs of its own, which lead to the client and to the backend.
//!
//! ```text
//! client 10.1.N.2 ── 10.1.N.1 node 10.2.N.1 ── 10.2.N.2 backend
//! ```

use std::{
    net::{Ipv4Addr, SocketAddrV4},
    time::Duration,
};

use nearside_lab::{Host, Sink};
use socket2::Socket;

use super::{
    super::{
        cluster::{Cluster, NODE_PORT},
        contender::{Balancer, Contender},
        traffic::{self, PORT},
    },
    frame::{END_MAC, NODE_MAC, Packet},
    packet_socket::PacketSocket,
    peer::Peer,
};

/// The TTL with which a packet passes the sink and reaches a socket.
const ORDINARY_TTL: u8 = 64;

/// What the node does with the packets on its wire.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Drops every packet on arrival, so its time is only that of the sender and the sink.
    Drop,
    /// Routes with no conntrack, so clients use the backend's own address.
    Route,
    Balance(Balancer),
    /// Runs nearside with its flow cache off.
    Uncached,
    /// Runs nearside, which hands each packet for a pool's address to a peer on the client's link.
    Hold,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Request,
    Reply,
}

pub struct Wire<'a> {
    pub role: Role,
    pub client: Ipv4Addr,
    /// The address that the client sends to.
    pub frontend: SocketAddrV4,
    /// The destination of the packets that leave the node.
    pub backend: SocketAddrV4,
    /// The client's address as the backend must see it.
    seen_as: Ipv4Addr,
    /// The name of the device at the client's end and at the backend's end.
    device: String,
    /// The sender and the sink for each [`Direction`].
    lanes: [(PacketSocket, Sink); 2],
    /// Only [`Role::Hold`] has one.
    pub peer: Option<Peer>,
    pub contender: Contender<'a>,
}

/// Packets that are ready to be sent to a sink, any number of times.
pub struct Batch {
    direction: Direction,
    packets: Vec<Packet>,
    frames: Vec<Vec<u8>>,
}

impl Batch {
    pub fn new(direction: Direction, packets: impl IntoIterator<Item = Packet>) -> Self {
        let packets = Vec::from_iter(packets);
        assert!(packets.len() <= Sink::SLOTS);
        let frames = packets.iter().zip(0..).map(|(packet, slot)| packet.frame(slot, Sink::TTL));
        Self { direction, frames: frames.collect(), packets }
    }
}

impl<'a> Wire<'a> {
    pub fn new(cluster: &'a Cluster, role: Role) -> Self {
        let balancer = match role {
            Role::Drop | Role::Route => None,
            Role::Balance(balancer) => Some(balancer),
            Role::Uncached | Role::Hold => Some(Balancer::Nearside),
        };
        let mut contender = Contender::new(cluster, balancer);
        let (node, ends): (&Host, [&Host; 2]) =
            (&contender.node, [&cluster.outside, &cluster.far.pod]);
        let number = node.ipv4.octets()[3];
        let device = format!("wire{number}");
        let address = |link: u8, host| Ipv4Addr::new(10, link, number, host);
        let [node_mac, end_mac] =
            [NODE_MAC, END_MAC].map(|mac| mac.map(|byte| format!("{byte:02x}")).join(":"));
        for (link, end) in (1..).zip(ends) {
            node.ip(&format!(
                "link add link{link} address {node_mac} type veth peer name {device} address {end_mac} netns {}
                link set link{link} up
                address add {}/24 dev link{link}",
                end.network_path(),
                address(link, 1),
            ));
            end.ip(&format!(
                "link set {device} up\naddress add {}/24 dev {device}",
                address(link, 2)
            ));
        }
        let (client, backend) = (address(1, 2), SocketAddrV4::new(ends[1].ipv4, PORT));
        let (frontend, seen_as) = match balancer {
            Some(_) if role == Role::Hold => (SocketAddrV4::new(address(1, 240), PORT), client),
            Some(_) => (SocketAddrV4::new(node.ipv4, NODE_PORT), address(2, 1)),
            None => (backend, client),
        };
        // Two wires can lead to the backend's own address, so the routes have different metrics and
        // a client's socket binds to its device.
        ends[0].ip(&format!("route add {} via {} metric {number}", frontend.ip(), address(1, 1)));
        node.ip(&format!("route add {} via {}", backend.ip(), address(2, 2)));
        ends[1].ip(&format!("route add {client} via {}", address(2, 1)));
        // A real network card would have verified the checksums. The setting applies to this
        // namespace only.
        let _ =
            node.within(|| std::fs::write("/proc/sys/net/netfilter/nf_conntrack_checksum", "0"));

        let lanes = [0, 1].map(|from| {
            let sink = match role {
                Role::Drop => Sink::attach(node, &format!("link{}", from + 1)),
                Role::Hold => Sink::attach(ends[from], &device),
                _ => Sink::attach(ends[1 - from], &device),
            };
            (PacketSocket::sender(ends[from], &device), sink)
        });
        let peer =
            (role == Role::Hold).then(|| Peer::start(&contender, &device, address(1, 3), frontend));
        if balancer.is_some() {
            let mut command = contender.command();
            command.args(peer.iter().flat_map(|peer| &peer.flags));
            command.envs((role == Role::Uncached).then_some(("NEARSIDE_FLOW_CACHE", "false")));
            contender.start(&mut command);
        }
        peer.iter().for_each(|peer| peer.wait_until_used_by(&contender.node));
        let backend = if peer.is_some() { frontend } else { backend };
        Self { role, client, frontend, backend, seen_as, device, lanes, peer, contender }
    }

    /// Sends a batch, and returns how long that took and each packet's source address on arrival.
    /// Panics unless every packet has arrived with the right NAT.
    pub fn send(&self, batch: &Batch) -> (Duration, Vec<SocketAddrV4>) {
        let (socket, sink) = &self.lanes[batch.direction as usize];
        let time = socket.send(&batch.frames);
        let ((count, arrivals), node) = (sink.take(), &self.contender.node.name);
        assert_eq!(count, batch.packets.len(), "not every packet got through {node}");
        for &[from, to] in &arrivals {
            let is_right = match batch.direction {
                Direction::Request => *from.ip() == self.seen_as && to == self.backend,
                Direction::Reply => from == self.frontend && *to.ip() == self.client,
            };
            assert!(is_right, "a packet came through {node} from {from} to {to}");
        }
        (time, arrivals.into_iter().map(|[from, _]| from).collect())
    }

    /// Sends a client's packet past the sink, to the backend's socket.
    pub fn deliver(&self, packet: &Packet) {
        self.lanes[Direction::Request as usize].0.send(&[packet.frame(0, ORDINARY_TTL)]);
    }

    /// Opens a real connection from the client to the frontend.
    pub fn connect(&self) -> Socket {
        let client = &self.contender.cluster.outside;
        let socket = traffic::stream(client, self.frontend.into());
        socket.bind_device(Some(self.device.as_bytes())).unwrap();
        traffic::dial(client, &socket, self.frontend.into());
        socket
    }

    /// Opens a socket that receives the packets that arrive at the client.
    pub fn listen(&self) -> PacketSocket {
        PacketSocket::listener(&self.contender.cluster.outside, &self.device)
    }
}
