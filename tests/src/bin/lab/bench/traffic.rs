//! The timed exchanges. One thread plays both ends, so no sample includes a thread wake-up.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket},
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::{Duration, Instant},
};

use nearside_lab::Host;
use socket2::{Domain, Socket, Type};

pub const PORT: u16 = 8080;
/// How many exchanges a contender makes in one turn.
pub const TURN: usize = 50;
pub const PAYLOAD: [u8; 32] = [0; 32];
/// The source ports for polling, which are below the ephemeral range.
const POLLING_PORTS: Range<u16> = 10_000..32_000;
pub const TIMEOUT: Duration = Duration::from_secs(3);

/// A pod that listens for TCP on all of its addresses, and for UDP on some.
pub struct Backend {
    listeners: [Socket; 2],
    datagrams: Vec<UdpSocket>,
    tries: AtomicUsize,
    pub pod: Host,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Udp {
    Connected,
    Unconnected,
}

impl Backend {
    pub fn on(pod: Host, addresses: impl IntoIterator<Item = SocketAddr>) -> Self {
        let bound = |kind, address: SocketAddr| {
            let socket = pod.socket(Domain::for_address(address), kind);
            if address.is_ipv6() {
                socket.set_only_v6(true).unwrap();
            }
            socket.bind(&address.into()).unwrap();
            socket.set_read_timeout(Some(TIMEOUT)).unwrap();
            socket
        };
        let listeners = [true, false].map(|is_ipv4| {
            let listener = bound(Type::STREAM, (unspecified(is_ipv4), PORT).into());
            // The agent probes each new backend, and those connections wait in this queue between
            // turns.
            listener.listen(4096).unwrap();
            listener.set_nonblocking(true).unwrap();
            listener
        });
        let datagrams = addresses.into_iter().map(|at| bound(Type::DGRAM, at).into()).collect();
        Self { listeners, datagrams, tries: AtomicUsize::new(0), pod }
    }

    /// Tries one untimed connection. An attempt before kube-proxy is ready leaves an untranslated
    /// conntrack entry for minutes, so each attempt uses a source port that no timed connect can
    /// get.
    pub fn connect(&self, client: &Host, to: SocketAddr, timeout: Duration) -> io::Result<()> {
        let socket = stream(client, to);
        let turn = self.tries.fetch_add(1, Relaxed) % POLLING_PORTS.len();
        let from = SocketAddr::from((unspecified(to.is_ipv4()), POLLING_PORTS.start + turn as u16));
        socket.bind(&from.into()).unwrap();
        let outcome = socket.connect_timeout(&to.into(), timeout);
        self.hang_up(socket);
        outcome
    }

    /// Times each blocking `connect` of a turn, in microseconds.
    pub fn connects(&self, client: &Host, to: impl FnMut() -> SocketAddr) -> Vec<f64> {
        let time = |(socket, to)| {
            let elapsed = microseconds(|| dial(client, &socket, to));
            self.hang_up(socket);
            elapsed
        };
        streams(client, to).into_iter().map(time).collect()
    }

    /// Times each whole connection of a turn (connect, accept and close), in microseconds.
    pub fn connections(&self, client: &Host, to: SocketAddr) -> Vec<f64> {
        let time = |(socket, to)| {
            microseconds(|| {
                dial(client, &socket, to);
                self.hang_up(socket);
            })
        };
        streams(client, || to).into_iter().map(time).collect()
    }

    fn hang_up(&self, socket: Socket) {
        let accepted = self.accept_all();
        drop((socket, accepted));
    }

    /// Accepts all waiting connections, which may include an agent's probes.
    pub fn accept_all(&self) -> Vec<Socket> {
        let accept = |listener: &Socket| Some(listener.accept().ok()?.0);
        self.listeners.iter().flat_map(|one| std::iter::from_fn(move || accept(one))).collect()
    }

    /// Returns the sender of the next datagram that is not an agent's probe.
    pub fn next_sender(&self) -> SocketAddr {
        let receive = || self.asked_socket().recv_from(&mut PAYLOAD.clone()).unwrap();
        std::iter::repeat_with(receive).find(|&(length, _)| length == PAYLOAD.len()).unwrap().1
    }

    /// Times each request and reply of a turn, in microseconds, on one socket and after one untimed
    /// exchange.
    pub fn round_trips(&self, client: &Host, to: SocketAddr, kind: Udp) -> Vec<f64> {
        let socket = client.transient_udp(to, TIMEOUT);
        if kind == Udp::Connected {
            socket.connect(to).unwrap();
        }
        let ask = || match kind {
            Udp::Connected => socket.send(&PAYLOAD).unwrap(),
            Udp::Unconnected => socket.send_to(&PAYLOAD, to).unwrap(),
        };
        let hear = || assert_eq!(socket.recv_from(&mut [0; PAYLOAD.len()]).unwrap().1, to);
        ask();
        let server =
            std::iter::repeat_with(|| self.asked_socket()).find(|server| echo(server)).unwrap();
        hear();
        let exchange = || {
            ask();
            while !echo(server) {}
            hear();
        };
        (0..TURN).map(|_| microseconds(exchange)).collect()
    }

    fn asked_socket(&self) -> &UdpSocket {
        use rustix::event::{PollFd, PollFlags, poll};
        let mut polled =
            Vec::from_iter(self.datagrams.iter().map(|s| PollFd::new(s, PollFlags::IN)));
        poll(&mut polled, Some(&TIMEOUT.try_into().unwrap())).unwrap();
        let asked = polled.iter().position(|socket| !socket.revents().is_empty());
        &self.datagrams[asked.expect("no backend got the datagram")]
    }
}

/// Echoes one datagram, and returns false if the datagram was an agent's probe.
fn echo(server: &UdpSocket) -> bool {
    let mut buffer = PAYLOAD;
    let (length, sender) = server.recv_from(&mut buffer).unwrap();
    // The send may fail, because the agent may have closed its probe's socket.
    let _ = server.send_to(&buffer[..length], sender);
    buffer[..length] == PAYLOAD
}

/// Fetches a turn's sockets from the pod in advance, so that fetching is not timed.
pub fn streams(client: &Host, to: impl FnMut() -> SocketAddr) -> Vec<(Socket, SocketAddr)> {
    std::iter::repeat_with(to).take(TURN).map(|to| (stream(client, to), to)).collect()
}

fn unspecified(is_ipv4: bool) -> IpAddr {
    if is_ipv4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

pub fn stream(client: &Host, to: SocketAddr) -> Socket {
    let socket = client.socket(Domain::for_address(to), Type::STREAM);
    // Closing by reset leaves no TIME_WAIT, which would use up the ports.
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket.set_write_timeout(Some(TIMEOUT)).unwrap();
    socket
}

pub fn dial(client: &Host, socket: &Socket, to: SocketAddr) {
    if let Err(error) = socket.connect(&to.into()) {
        panic!("{} on {} cannot reach {to}: {error}", client.name, client.node);
    }
}

pub fn microseconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64() * 1e6
}
