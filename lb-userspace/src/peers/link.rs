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

use futures::{StreamExt, stream::FuturesUnordered};
use lb_common::BYPASS_PRIORITY;
use socket2::{Domain, Socket, Type};
use tokio::{
    net::UdpSocket,
    sync::watch,
    time::{sleep_until, timeout},
};

use super::{
    LocalState, PeerState, View,
    keys::{KeyFile, Keys},
    protocol::{Action, PeerProtocol},
    tcp_probe::{MAX_PROBED_PODS, is_node_up},
    wire::{MAX_DATAGRAM_BYTES, NodeId, Rejection},
};
use crate::{
    cluster::{Name, PodReport},
    peers::l2_announce::Announcer,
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
        let (mut key_file, keys) = KeyFile::open(key_file)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let ((own, own_updates), (sender, view)) =
            (watch::channel(LocalState::default()), watch::channel(View::default()));
        let rejections = Rejections::default();
        let counts = rejections.clone();
        let thread = thread::Builder::new().name("peers".into()).spawn(move || {
            runtime.block_on(async {
                let ready = until_ready(&mut key_file, keys, port, own_updates.clone());
                let Some((keys, socket)) = ready.await else { return };
                let seed = fastrand::u64(..);
                let worker = Worker {
                    protocol: PeerProtocol::new(node.clone(), keys, seed, Instant::now()),
                    node,
                    socket,
                    port,
                    announcer: Announcer::default(),
                    view: sender,
                    rejections: counts,
                };
                worker.run(own_updates, key_file).await;
            });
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

/// Waits until there are keys and the port is free, since the agent serves without either. Returns
/// `None` if the agent stops first.
async fn until_ready(
    key_file: &mut KeyFile,
    mut keys: Option<Keys>,
    port: u16,
    mut own_updates: watch::Receiver<LocalState>,
) -> Option<(Keys, UdpSocket)> {
    let mut has_warned = false;
    loop {
        match keys.is_some().then(|| listen(port)) {
            Some(Ok(socket)) => return keys.zip(Some(socket)),
            Some(Err(error)) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("serving without peers until --peer-port {port} is free: {error}");
            }
            Some(Err(_)) | None => {}
        }
        if timeout(KEY_RELOAD_INTERVAL, own_updates.wait_for(|_| false)).await.is_ok() {
            return None;
        }
        keys = key_file.reload().or(keys);
    }
}

fn listen(port: u16) -> io::Result<UdpSocket> {
    let socket = match bind(Ipv6Addr::UNSPECIFIED.into(), port) {
        Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {
            bind(Ipv4Addr::UNSPECIFIED.into(), port)
        }
        outcome => outcome,
    };
    UdpSocket::from_std(socket?.into())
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
            for (node, ip) in self.step(&own) {
                let report = self.protocol.report_of(node).into_iter();
                let pods = report.flat_map(PodReport::pod_ips).take(MAX_PROBED_PODS).collect();
                tcp_probes.push(async move { is_node_up(ip, port, pods).await.then_some(node) });
            }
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
