//! Runs the peers' protocol on a UDP socket. It has a thread of its own, so that a long update of
//! the maps cannot make this node look dead to its peers.

use std::{
    collections::BTreeMap,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Context;
use futures::{StreamExt, stream::FuturesUnordered};
use lb_common::{Address, BYPASS_PRIORITY, Protocol};
use socket2::{Domain, Socket, Type};
use tokio::{net::UdpSocket, sync::watch, time::sleep_until};

use super::{
    LocalState, PeerState, View,
    keys::KeyFile,
    protocol::{Action, PeerProtocol},
    wire::{MAX_DATAGRAM_BYTES, NodeId, Rejection},
};
use crate::{
    cluster::Name,
    health::{Reply, dial},
    peers::l2_announce::Announcer,
    plan::Target,
};

const KEY_RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// The buffer is large enough for every peer's record to arrive at once, as happens when a
/// partition heals.
const RECEIVE_BUFFER: usize = 1 << 20;

type Rejections = Arc<Mutex<BTreeMap<Rejection, u64>>>;

/// The agent's handle to the peers' thread.
pub struct Link {
    own: watch::Sender<LocalState>,
    pub view: watch::Receiver<View>,
    rejections: Rejections,
    thread: thread::JoinHandle<()>,
}

impl Link {
    pub fn start(node: Name, key_file: &Path, port: u16) -> anyhow::Result<Self> {
        let (key_file, keys) = KeyFile::open(key_file)?;
        let socket =
            bind(Ipv6Addr::UNSPECIFIED.into(), port).or_else(|error| match error.raw_os_error() {
                Some(libc::EAFNOSUPPORT) => bind(Ipv4Addr::UNSPECIFIED.into(), port),
                _ => Err(error),
            });
        let socket = socket.with_context(|| format!("cannot listen on --peer-port {port}"))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let socket = {
            let _context = runtime.enter();
            UdpSocket::from_std(socket.into())?
        };
        let ((own, own_updates), (sender, view)) =
            (watch::channel(LocalState::default()), watch::channel(View::default()));
        let rejections = Rejections::default();
        let counts = rejections.clone();
        let thread = thread::Builder::new().name("peers".into()).spawn(move || {
            let protocol = PeerProtocol::new(node.clone(), keys, fastrand::u64(..), Instant::now());
            let announcer = Announcer::default();
            let worker = Worker {
                node,
                protocol,
                socket,
                port,
                announcer,
                view: sender,
                rejections: counts,
            };
            runtime.block_on(worker.run(own_updates, key_file));
        })?;
        Ok(Self { own, view, rejections, thread })
    }

    pub fn set_own(&self, own: LocalState) {
        self.own.send_if_modified(|old| std::mem::replace(old, own) != *old);
    }

    pub fn rejections(&self) -> [(&'static str, u64); 5] {
        let counts = self.rejections.lock().unwrap_or_else(PoisonError::into_inner);
        Rejection::ALL.map(|cause| (cause.name(), counts.get(&cause).copied().unwrap_or(0)))
    }

    /// Withdraws this node's bids and stops the thread, so that the peers take over its addresses
    /// at once instead of after a timeout.
    pub fn leave(self) {
        drop(self.own);
        let _ = self.thread.join();
    }
}

fn bind(ip: IpAddr, port: u16) -> io::Result<Socket> {
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM.nonblocking(), None)?;
    if ip.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.set_priority(BYPASS_PRIORITY)?;
    socket.set_recv_buffer_size(RECEIVE_BUFFER)?;
    socket.bind(&address.into()).map(|()| socket)
}

struct Worker {
    node: Name,
    protocol: PeerProtocol,
    socket: UdpSocket,
    port: u16,
    announcer: Announcer,
    view: watch::Sender<View>,
    rejections: Rejections,
}

impl Worker {
    async fn run(mut self, mut own_updates: watch::Receiver<LocalState>, mut key_file: KeyFile) {
        let (mut buffer, mut tcp_probes) = ([0; MAX_DATAGRAM_BYTES + 1], FuturesUnordered::new());
        let (mut own, mut keys_due, port) =
            (LocalState::default(), Instant::now() + KEY_RELOAD_INTERVAL, self.port);
        loop {
            let timer =
                self.protocol.next_timer(Instant::now()).map_or(keys_due, |due| due.min(keys_due));
            tokio::select! {
                changed = own_updates.changed() => {
                    if changed.is_err() {
                        break;
                    }
                    own = own_updates.borrow_and_update().clone();
                    self.protocol.set_own(&own, Instant::now());
                }
                Ok((length, from)) = self.socket.recv_from(&mut buffer) => {
                    self.protocol.receive(from.ip().to_canonical(), &buffer[..length]);
                }
                Some(answered) = tcp_probes.next() => {
                    Option::into_iter(answered).for_each(|node| self.protocol.kernel_answered(node));
                }
                () = self.announcer.serve() => {}
                () = sleep_until(timer.into()) => {}
            }
            if keys_due <= Instant::now() {
                keys_due = Instant::now() + KEY_RELOAD_INTERVAL;
                key_file.reload().into_iter().for_each(|keys| self.protocol.keys = keys);
            }
            tcp_probes
                .extend(self.step(&own).into_iter().map(|(node, ip)| tcp_probe(node, ip, port)));
        }
        own.shortfalls.clear();
        self.protocol.set_own(&own, Instant::now());
        self.step(&own);
    }

    /// Advances the protocol and sends its datagrams. Returns the peers that need a TCP probe.
    fn step(&mut self, own: &LocalState) -> Vec<(NodeId, IpAddr)> {
        if let Some(view) = self.protocol.advance(Instant::now()) {
            let held = own.places.iter().filter(|(ip, _)| {
                view.holders.get(ip).is_some_and(|holder| holder.as_ref() == Some(&self.node))
            });
            self.announcer.hold(held.map(|(&ip, &place)| (ip, place)).collect());
            if may_have_had_a_second_holder(&self.view.borrow(), &view) {
                self.announcer.repeat();
            }
            self.view.send_if_modified(|old| std::mem::replace(old, view) != *old);
        }
        self.rejections
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .clone_from(&self.protocol.rejections);
        let mut tcp_probes = Vec::new();
        for action in self.protocol.actions.drain(..) {
            match action {
                // An error is ignored. The protocol resends what is lost, and reports a peer that
                // stays unreachable.
                Action::Send(ip, datagram) => {
                    let socket = socket2::SockRef::from(&self.socket);
                    _ = socket.send_to(&datagram, &SocketAddr::new(ip, self.port).into());
                }
                Action::TcpProbe(node, ip) => tcp_probes.push((node, ip)),
            }
        }
        tcp_probes
    }
}

/// Whether a peer has just become alive or has given up an address. Such a peer may have been
/// answering for an address that this node holds.
fn may_have_had_a_second_holder(before: &View, now: &View) -> bool {
    now.peers.iter().filter(|(_, peer)| peer.state == PeerState::Alive).any(|(name, peer)| {
        let earlier = before.peers.get(name).filter(|earlier| earlier.state == PeerState::Alive);
        earlier.is_none_or(|earlier| !earlier.held.is_subset(&peer.held))
    })
}

/// Returns `node` if its kernel answers a TCP connection attempt, even with a refusal.
async fn tcp_probe(node: NodeId, ip: IpAddr, port: u16) -> Option<NodeId> {
    let target = Target { address: Address::new(ip, port, Protocol::Tcp), ..Target::default() };
    matches!(dial(target).await, Reply::Refuses | Reply::Answers).then_some(node)
}
