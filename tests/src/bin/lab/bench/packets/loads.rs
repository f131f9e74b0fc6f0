//! The kinds of traffic that are sent over a wire, one turn at a time.

use std::{collections::HashMap, io::Read, net::SocketAddrV4, time::Duration};

use nearside_lab::Tcp;
use socket2::Socket;

use super::{
    super::traffic::PAYLOAD,
    frame::{Packet, parse_tcp},
    wire::{Batch, Direction, Wire},
};

/// The TCP window that the simulated ends advertise.
const WINDOW: u16 = 502;
/// With more flows, a slow machine cannot send enough in each to keep it busy.
const FLOWS: u16 = 500;
pub const PACKETS_PER_FLOW: usize = 8;
/// Simulated clients use ports from here on, which are below the ephemeral range.
const FIRST_PORT: u16 = 10_000;
/// At six packets per connection, this makes a turn about as long as those of the other loads.
const CONNECTIONS: u16 = 666;
/// After this many turns the client reuses its ports, as a busy client does. Conntrack's table then
/// stays at one size, and each connection also pays for the removal of an old entry.
pub const TURNS_UNTIL_PORT_REUSE: u32 = 12;

pub trait Load {
    /// How many packets or connections a turn has.
    const PER_TURN: usize;
    const PACKETS_PER_TURN: usize = Self::PER_TURN;
    /// Whether each turn has the same flows, which must stay busy.
    const IS_BUSY: bool = true;

    fn open(wire: &Wire) -> Self;

    fn turn(&mut self, wire: &Wire) -> Duration;

    /// Checks, after the last turn, that the backend's sockets accept packets like those that the
    /// sink dropped.
    fn verify(self, wire: &Wire);
}

/// A set of flows, with the packet that each flow sends in every turn.
struct Flows {
    packets: Vec<Packet>,
    batch: Batch,
    /// The source address that the backend saw for each packet when the batch was first sent.
    sources: Vec<SocketAddrV4>,
}

impl Flows {
    fn new(wire: &Wire, packets: Vec<Packet>) -> Self {
        let batch = Batch::new(Direction::Request, packets.repeat(PACKETS_PER_FLOW));
        Self { packets, sources: wire.send(&batch).1, batch }
    }

    fn turn(&self, wire: &Wire) -> Duration {
        let (time, sources) = wire.send(&self.batch);
        assert!(sources == self.sources, "{} gave a flow a new port", wire.contender.node.name);
        time
    }
}

/// UDP flows that have each had one reply.
pub struct BusyUdp(Flows);

impl Load for BusyUdp {
    const PER_TURN: usize = FLOWS as usize * PACKETS_PER_FLOW;

    fn open(wire: &Wire) -> Self {
        let datagram = |from, to| Packet { from, to, tcp: None, payload: &PAYLOAD };
        let clients = (0..FLOWS).map(|flow| SocketAddrV4::new(wire.client, FIRST_PORT + flow));
        let flows = Flows::new(wire, clients.map(|from| datagram(from, wire.frontend)).collect());
        let replies = flows.sources[..FLOWS.into()].iter().map(|&to| datagram(wire.backend, to));
        // The replies to a pool's address do not pass its holder.
        if wire.peer.is_none() {
            wire.send(&Batch::new(Direction::Reply, replies));
        }
        Self(flows)
    }

    fn turn(&mut self, wire: &Wire) -> Duration {
        self.0.turn(wire)
    }

    fn verify(self, wire: &Wire) {
        let backend = wire.peer.as_ref().map_or(&wire.contender.cluster.far, |peer| &peer.backend);
        for (packet, &source) in self.0.packets.iter().zip(&self.0.sources) {
            wire.deliver(packet);
            assert_eq!(backend.next_sender(), source.into());
        }
    }
}

/// Connections between real sockets. Each packet is the first data segment that the client would
/// send. The sink drops the segment, so the backend keeps expecting it and it can be sent again.
pub struct BusyTcp {
    flows: Flows,
    _clients: Vec<Socket>,
    accepted: Vec<Socket>,
}

impl Load for BusyTcp {
    const PER_TURN: usize = BusyUdp::PER_TURN;

    fn open(wire: &Wire) -> Self {
        let (listener, mut accepted) = (wire.listen(), Vec::new());
        let connect = |_| {
            let client = wire.connect();
            accepted.extend(wire.contender.cluster.far.accept_all());
            let from = client.local_addr().unwrap().as_socket_ipv4().unwrap();
            let heard = std::iter::repeat_with(|| parse_tcp(&listener.receive()));
            let is_answer =
                |(port, tcp): &(u16, Tcp)| *port == from.port() && tcp.flags & Tcp::SYN != 0;
            let (_, answer) = heard.flatten().find(is_answer).unwrap();
            let (sequence, acknowledged) = (answer.acknowledged, answer.sequence.wrapping_add(1));
            let tcp =
                Some(Tcp { flags: Tcp::PSH | Tcp::ACK, sequence, acknowledged, window: WINDOW });
            (client, Packet { from, to: wire.frontend, tcp, payload: &PAYLOAD })
        };
        let (_clients, packets) = (0..FLOWS).map(connect).unzip();
        drop(listener);
        Self { flows: Flows::new(wire, packets), _clients, accepted }
    }

    fn turn(&mut self, wire: &Wire) -> Duration {
        self.flows.turn(wire)
    }

    fn verify(self, wire: &Wire) {
        // An agent's probes may be among the accepted connections.
        let by_source: HashMap<_, _> = (self.accepted.iter())
            .filter_map(|socket| Some((socket.peer_addr().ok()?.as_socket_ipv4()?, socket)))
            .collect();
        for (packet, source) in self.flows.packets.iter().zip(&self.flows.sources) {
            let mut backend = *by_source.get(source).expect("a connection is gone");
            wire.deliver(packet);
            backend.read_exact(&mut PAYLOAD.clone()).expect("the backend did not take a segment");
        }
    }
}

/// Whole connections with no data, where the packets of both ends are simulated.
pub struct NewConnections {
    turns: u32,
}

impl Load for NewConnections {
    const PER_TURN: usize = CONNECTIONS as usize;
    const PACKETS_PER_TURN: usize = Self::PER_TURN * HANDSHAKE_AND_CLOSE.len();
    const IS_BUSY: bool = false;

    fn open(_: &Wire) -> Self {
        Self { turns: 0 }
    }

    fn turn(&mut self, wire: &Wire) -> Duration {
        self.turns += 1;
        let first_port = FIRST_PORT + (self.turns % TURNS_UNTIL_PORT_REUSE) as u16 * CONNECTIONS;
        // Both ends use this initial sequence number, which is beyond that of the port's previous
        // connection.
        let initial = self.turns << 16;
        let (mut total, mut sources) = (Duration::ZERO, Vec::new());
        for (direction, flags, sent, received) in HANDSHAKE_AND_CLOSE {
            let acknowledged = if flags & Tcp::ACK == 0 { 0 } else { initial + received };
            let tcp = Some(Tcp { flags, sequence: initial + sent, acknowledged, window: WINDOW });
            let packets = (0..CONNECTIONS).map(|number| {
                let (from, to) = match direction {
                    Direction::Request => {
                        (SocketAddrV4::new(wire.client, first_port + number), wire.frontend)
                    }
                    Direction::Reply => (wire.backend, sources[usize::from(number)]),
                };
                Packet { from, to, tcp, payload: &[] }
            });
            let (time, arrived_from) = wire.send(&Batch::new(direction, packets));
            total += time;
            if flags == Tcp::SYN {
                sources = arrived_from;
            } else if matches!(direction, Direction::Request) {
                assert!(arrived_from == sources, "a connection changed its port");
            }
        }
        total
    }

    /// There is nothing to check: no socket takes part, and each translated reply has shown that
    /// the node tracked its connection.
    fn verify(self, _: &Wire) {}
}

/// Each packet's flags, and how many sequence numbers its sender has used and has received.
const HANDSHAKE_AND_CLOSE: [(Direction, u8, u32, u32); 6] = [
    (Direction::Request, Tcp::SYN, 0, 0),
    (Direction::Reply, Tcp::SYN | Tcp::ACK, 0, 1),
    (Direction::Request, Tcp::ACK, 1, 1),
    (Direction::Request, Tcp::FIN | Tcp::ACK, 1, 1),
    (Direction::Reply, Tcp::FIN | Tcp::ACK, 1, 2),
    (Direction::Request, Tcp::ACK, 2, 2),
];
