//! Bulk transfers that run far past the TCP window that conntrack has last seen.

use std::{
    io::{Read, Write},
    net::{SocketAddr, TcpStream},
    sync::atomic::{AtomicU16, Ordering::Relaxed},
    thread,
    time::Duration,
};

use nearside_lab::{Service, StackCounter, repeat_during};
use socket2::{Domain, Type};

use super::{Edge, served_by};

const CHUNK: usize = 256 << 10;

/// Both ends of one connection through a NodePort of its own.
pub struct Transfer {
    client: TcpStream,
    server: TcpStream,
}

impl Transfer {
    /// Connects the outside client to the remote backend, at the IP address of `node_port`.
    pub fn between(edge: &Edge, node_port: SocketAddr) -> Self {
        static NUMBER: AtomicU16 = AtomicU16::new(1);
        let number = NUMBER.fetch_add(1, Relaxed);
        let (port, family) = (31_000 + number, usize::from(node_port.is_ipv6()));
        let listener = edge.remote.socket(Domain::for_address(node_port), Type::STREAM);
        listener.bind(&SocketAddr::new(edge.remote.addresses()[family], port).into()).unwrap();
        listener.listen(8).unwrap();
        let service = Service::new(
            &format!("bulk-{number}"),
            &format!("10.96.2.{number},fd00:96::2{number:03}"),
        )
        .tcp(80, port)
        .node_port(port);
        edge.site.apply(&service);
        edge.site.apply(service.slice(&[&edge.remote]));
        edge.site.apply(service.slice6(&[&edge.remote]));
        let frontend = SocketAddr::new(node_port.ip(), port);
        edge.n1.wait_for_backends(&format!("{frontend}/6"), 1);
        let mut client = edge.outside.connect(frontend).unwrap().0;
        client.write_all(b"!").unwrap();
        // The listener also gets the agent's health probes, which send HTTP or nothing.
        let accepted = std::iter::repeat_with(|| TcpStream::from(listener.accept().unwrap().0));
        let mut first = [0];
        let server = accepted
            .take(8)
            .find(|mut server| server.read_exact(&mut first).is_ok() && first == *b"!");
        let transfer = Self { client, server: server.unwrap() };
        transfer.set_timeout(Duration::from_secs(20));
        transfer
    }

    fn set_timeout(&self, timeout: Duration) {
        for end in [&self.client, &self.server] {
            end.set_nodelay(true).unwrap();
            end.set_read_timeout(Some(timeout)).unwrap();
            end.set_write_timeout(Some(timeout)).unwrap();
        }
    }

    /// Returns the client's address and the frontend.
    pub fn ends(&self) -> (SocketAddr, SocketAddr) {
        (self.client.local_addr().unwrap(), self.client.peer_addr().unwrap())
    }

    /// Sends this many bytes from the client to the backend.
    pub fn send(&self, bytes: u64) {
        carry(&self.client, &self.server, bytes);
    }

    /// Sends data in each direction in turn for as long as `work` runs.
    pub fn meanwhile(&self, work: impl FnOnce()) {
        let exchange = || {
            carry(&self.client, &self.server, 1 << 20);
            carry(&self.server, &self.client, 1 << 20);
        };
        repeat_during(Duration::from_millis(5), [exchange], |_| work());
    }
}

fn carry(mut from: &TcpStream, mut to: &TcpStream, bytes: u64) {
    let chunks = || (0..bytes).step_by(CHUNK).map(|done| CHUNK.min((bytes - done) as usize));
    let size = chunks().next().unwrap_or(0);
    thread::scope(|scope| {
        scope.spawn(|| {
            let buffer = vec![1; size];
            chunks().for_each(|length| from.write_all(&buffer[..length]).unwrap());
        });
        let mut buffer = vec![0; size];
        chunks().for_each(|length| to.read_exact(&mut buffer[..length]).unwrap());
    });
}

#[test]
fn conntrack_sees_a_segment_for_every_64_mib() {
    let edge = served_by(|edge| &edge.remote);
    let (transfer, stack) =
        (Transfer::between(&edge, edge.node_ports()[0]), StackCounter::on(&edge.n1));
    stack.warm(|| transfer.send(1));
    edge.n1.nft(
        "table inet own { counter data { }; chain passes { type filter hook forward priority 0;
            ct direction original meta length > 1000 counter name data; }; }",
    );
    let packets = stack.packets_during(|| transfer.send(2 << 30));
    let passes = edge.n1.nft_counter("inet own data");
    assert!(passes >= 31 && packets < 3000, "{passes} of {packets} in the stack carried data");
}

#[test]
#[ignore = "long"]
fn twenty_transfers_of_10_gb_in_both_directions_never_stall() {
    let edge = served_by(|edge| &edge.remote);
    for (number, node_port) in edge.node_ports().repeat(10).into_iter().enumerate() {
        let transfer = Transfer::between(&edge, node_port);
        // The transfer counts as stalled if either end makes no progress for a second.
        transfer.set_timeout(Duration::from_secs(1));
        let started = std::time::Instant::now();
        carry(&transfer.client, &transfer.server, 10_000_000_000);
        carry(&transfer.server, &transfer.client, 10_000_000_000);
        println!("transfer {number} took {:.1?}", started.elapsed());
    }
    assert_eq!(edge.n1.counter("dropped_invalid"), 0);
}
