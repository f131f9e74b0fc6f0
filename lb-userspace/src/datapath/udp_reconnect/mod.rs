//! Moves connected UDP sockets to a current backend when theirs has gone.
//!
//! Such a socket passes a hook only when it connects. So the agent borrows the socket from its
//! process and connects it to the frontend again, which makes the hook pick a new backend.
//! `sockets` finds the sockets by looking through processes' descriptors. There is no table that
//! another pod could fill up, and sockets that were inherited or passed between processes are found
//! too.

mod sockets;

use std::{
    collections::{HashSet, VecDeque},
    io,
    net::UdpSocket,
    os::fd::AsFd,
    path::PathBuf,
    sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender},
    thread,
    time::Duration,
};

use lb_common::{Address, Frontend, MemberKey, PARKING_PORT, Protocol};
use socket2::SockRef;
use sockets::Descriptors;

use crate::{
    datapath::{Connections, SocketScope},
    util::cgroups,
};

/// The number of one cgroup's descriptors that are examined before the next cgroup gets its turn.
const DESCRIPTORS_PER_TURN: usize = 256;
/// A second sweep catches the sockets that were connecting, or moving between processes, during the
/// first sweep.
const SECOND_SWEEP_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// This pause between sweeps keeps a flapping Service from using up a whole core.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(50);
/// The attempts to give a socket its port back are limited, because another socket may have taken
/// the port.
const PORT_ATTEMPTS: usize = 100;

/// A handle on the thread that reconnects sockets. Dropping the handle ends the thread.
pub struct UdpReconnector(SyncSender<()>);

impl UdpReconnector {
    pub fn start(
        cgroup: PathBuf,
        scope: SocketScope,
        connections: Connections,
    ) -> io::Result<Self> {
        let (wake, wakes) = mpsc::sync_channel(1);
        let mut worker = Worker {
            cgroup,
            scope,
            connections,
            wakes,
            reported: HashSet::new(),
            needs_retry: false,
        };
        thread::Builder::new().name("follow-udp".into()).spawn(move || worker.run())?;
        Ok(Self(wake))
    }

    pub fn wake(&self) {
        // If the channel is full, a wake-up is already pending.
        let _ = self.0.try_send(());
    }
}

struct Worker {
    cgroup: PathBuf,
    scope: SocketScope,
    connections: Connections,
    wakes: Receiver<()>,
    reported: HashSet<io::ErrorKind>,
    /// This is set if a socket could not be reconnected although its frontend exists.
    needs_retry: bool,
}

/// The progress of a sweep through one cgroup.
struct CgroupScan {
    cgroup: PathBuf,
    descriptors: Descriptors,
    /// This is set if the maps have changed again since this scan began.
    needs_repeat: bool,
}

impl Worker {
    fn run(&mut self) {
        let mut next_sweep = Duration::MAX;
        loop {
            let was_woken = match self.wakes.recv_timeout(next_sweep) {
                Ok(()) => true,
                Err(RecvTimeoutError::Timeout) => false,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            self.sweep();
            next_sweep = match (was_woken, std::mem::take(&mut self.needs_retry)) {
                (true, _) => SECOND_SWEEP_AFTER,
                (false, true) => RETRY_AFTER,
                (false, false) => Duration::MAX,
            };
        }
    }

    /// Scans the cgroups in turns, so that a cgroup with many sockets delays only itself.
    fn sweep(&mut self) {
        let mut scans = VecDeque::new();
        self.add_scans(&mut scans);
        while let Some(mut scan) = scans.pop_front() {
            let mut seen = 0;
            for descriptor in scan.descriptors.by_ref().take(DESCRIPTORS_PER_TURN) {
                seen += 1;
                let socket = descriptor.and_then(|descriptor| descriptor.borrow_if_udp());
                let outcome = socket
                    .and_then(|socket| socket.map_or(Ok(()), |s| self.reconnect_if_stale(&s)));
                if let Err(error) = outcome
                    && self.reported.insert(error.kind())
                {
                    tracing::warn!(
                        "cannot move a connected UDP socket to a current backend: {error}"
                    );
                }
            }
            if seen == DESCRIPTORS_PER_TURN {
                scans.push_back(scan);
                if self.wakes.try_recv().is_ok() {
                    self.add_scans(&mut scans);
                }
            } else if scan.needs_repeat {
                scans.push_back(self.scan(scan.cgroup));
            }
        }
        thread::sleep(MIN_SWEEP_INTERVAL);
    }

    fn add_scans(&self, scans: &mut VecDeque<CgroupScan>) {
        scans.iter_mut().for_each(|scan| scan.needs_repeat = true);
        let begun: HashSet<_> = scans.iter().map(|scan| scan.cgroup.clone()).collect();
        let cgroups = cgroups::below(&self.cgroup).filter(|cgroup| !begun.contains(cgroup));
        scans.extend(cgroups.map(|cgroup| self.scan(cgroup)));
    }

    fn scan(&self, cgroup: PathBuf) -> CgroupScan {
        let descriptors = sockets::descriptors(cgroup.clone(), self.scope == SocketScope::Host);
        CgroupScan { cgroup, descriptors, needs_repeat: false }
    }

    /// Reads all state from the borrowed socket itself, because the process may have reused the
    /// descriptor's number for another socket since it was listed.
    fn reconnect_if_stale(&mut self, socket: &UdpSocket) -> io::Result<()> {
        // The `getpeername` hook applies here too, so this is the address that the application
        // dialled.
        let Ok(peer) = socket.peer_addr() else { return Ok(()) };
        let dialled = Address::new(peer.ip(), peer.port(), Protocol::Udp);
        let stored = self.connections.get(socket.as_fd())?.filter(|c| c.frontend.same(&dialled));
        // The stored frontend is preferred because it has the scope, which differs for a NodePort
        // on loopback.
        let dialled = stored.map_or(dialled, |connection| connection.frontend);
        // A socket that connected before its Service existed, or that the hooks have left to the
        // packet path, was never translated. Its peer is the dialled address.
        let backend = stored.map_or(dialled, |connection| connection.backend);
        let mut parking = socket.local_addr()?;
        parking.set_port(PARKING_PORT);
        let is_parked = backend.port == PARKING_PORT
            && (backend.is_localhost() || backend.ip_addr() == parking.ip().to_canonical());

        let frontend = self.connections.frontend(&dialled)?;
        match frontend {
            Some(Frontend { flags, .. })
                if flags & Frontend::ONLY_OUTSIDE != 0 && stored.is_some() => {}
            // In these two cases the hooks have deliberately left the socket to the packet path.
            Some(Frontend { ranges: 1.., .. }) if stored.is_none() => return Ok(()),
            Some(Frontend { flags, .. })
                if flags & (Frontend::HELD_BY_NODE | Frontend::ONLY_OUTSIDE) != 0
                    && stored.is_none() =>
            {
                return Ok(());
            }
            Some(Frontend { count: 0, .. }) if is_parked || stored.is_none() => return Ok(()),
            Some(Frontend { set, .. })
                if self.connections.is_member(&MemberKey { set, backend })? =>
            {
                return Ok(());
            }
            Some(Frontend { count: 0, .. }) => return socket.connect(parking),
            None if stored.is_none() => return Ok(()),
            Some(_) | None => {}
        }
        tracing::debug!("moving a UDP socket of {dialled} off {backend}");
        if is_parked && parking.ip().to_canonical().is_loopback() {
            forget_source_address(socket)?;
        }
        let Err(error) = socket.connect(peer) else { return Ok(()) };
        // The hook has recorded a backend that the socket did not get, so the record is restored.
        // The socket is then parked, because its old backend's address may now belong to another
        // pod.
        self.connections.set(socket.as_fd(), stored.unwrap_or_default())?;
        if stored.is_some() {
            socket.connect(parking)?;
        }
        self.needs_retry |= frontend.is_some();
        Err(io::Error::new(error.kind(), format!("cannot reconnect to {dialled}: {error}")))
    }
}

/// Frees a socket that was parked on loopback from the source address that it got there, from which
/// no backend can be reached. Only disconnecting does that. It also takes away the socket's device
/// and a port that the kernel has chosen, so both are restored.
fn forget_source_address(socket: &UdpSocket) -> io::Result<()> {
    let (options, port) = (SockRef::from(socket), socket.local_addr()?.port());
    let device = options.device()?;
    // If the application sends before the port is restored, the kernel gives the socket another
    // port, which only a further disconnect takes away.
    for _ in 0..PORT_ATTEMPTS {
        rustix::net::connect_unspec(socket)?;
        let mut address = socket.local_addr()?;
        // Failures are ignored, because the socket must get connected again whatever happens.
        if device.is_some() {
            let _ = options.bind_device(device.as_deref());
        }
        let has_its_port = address.port() == port;
        address.set_port(port);
        if has_its_port || options.bind(&address.into()).is_ok() {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_socket_keeps_its_port_although_it_sends_while_it_is_disconnected() {
        for _ in 0..200 {
            let sink = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).unwrap();
            socket.connect(sink.local_addr().unwrap()).unwrap();
            let port = socket.local_addr().unwrap().port();
            let send = || socket.send(b"?").err().and_then(|error| Errno::from_io_error(&error));
            thread::scope(|scope| {
                scope.spawn(|| (0..100_000).any(|_| send() == Some(Errno::DESTADDRREQ)));
                // Once a datagram has arrived, the other thread is busy sending.
                sink.recv(&mut [0]).unwrap();
                forget_source_address(&socket).unwrap();
            });
            assert_eq!(socket.local_addr().unwrap(), (Ipv4Addr::UNSPECIFIED, port).into());
        }
    }
}
