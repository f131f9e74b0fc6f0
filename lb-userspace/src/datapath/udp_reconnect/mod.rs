//! Makes connected UDP sockets follow their Service.
//!
//! Such a socket passes a hook only when it connects. When its backend goes, the agent borrows it
//! and connects it to the Service address again, and the hook picks afresh. Sockets are found by
//! looking through processes, not in a table, so no neighbour can crowd them out and a socket that
//! was inherited or passed on is found too.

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

use lb_common::{Address, Frontend, MemberKey, PARKING_PORT, Protocol, SetId};
use sockets::Descriptors;

use crate::datapath::{Connections, SocketScope};

/// Descriptors looked at before the next container gets its turn.
const DESCRIPTORS_PER_TURN: usize = 256;
/// A second sweep catches the sockets that were connecting or changing hands during the first.
const SECOND_SWEEP_AFTER: Duration = Duration::from_secs(1);
const RETRY_AFTER: Duration = Duration::from_secs(5);
/// Keeps a Service that flaps from costing a whole core.
const MIN_SWEEP_INTERVAL: Duration = Duration::from_millis(50);

/// A handle on the thread that does the work. Dropping it ends the thread.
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
        // A full channel already says the same.
        let _ = self.0.try_send(());
    }
}

struct Worker {
    cgroup: PathBuf,
    scope: SocketScope,
    connections: Connections,
    wakes: Receiver<()>,
    reported: HashSet<io::ErrorKind>,
    /// A socket has a backend to go to, and could not.
    needs_retry: bool,
}

/// One cgroup's share of a sweep.
struct CgroupScan {
    cgroup: PathBuf,
    descriptors: Descriptors,
    /// The maps changed again after this share began.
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

    /// Takes the cgroups in turns, so that one with many sockets delays only itself.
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
        let cgroups = sockets::cgroups(&self.cgroup).filter(|cgroup| !begun.contains(cgroup));
        scans.extend(cgroups.map(|cgroup| self.scan(cgroup)));
    }

    fn scan(&self, cgroup: PathBuf) -> CgroupScan {
        let descriptors = sockets::descriptors(cgroup.clone(), self.scope == SocketScope::Host);
        CgroupScan { cgroup, descriptors, needs_repeat: false }
    }

    /// Judges the borrowed socket itself, since its owner may have swapped the descriptor.
    fn reconnect_if_stale(&mut self, socket: &UdpSocket) -> io::Result<()> {
        // Through the hooks, this is the address that the application dialled.
        let Ok(peer) = socket.peer_addr() else { return Ok(()) };
        let dialled = Address::new(peer.ip(), peer.port(), Protocol::Udp);
        let stored = self.connections.get(socket.as_fd())?.filter(|c| c.frontend.same(&dialled));
        // A NodePort on loopback has a scope of its own.
        let dialled = stored.map_or(dialled, |connection| connection.frontend);
        // One that connected before its Service existed is on the address that it dialled.
        let backend = stored.map_or(dialled, |connection| connection.backend);
        let mut parking = socket.local_addr()?;
        parking.set_port(PARKING_PORT);
        let is_parked = backend == Address::new(parking.ip(), PARKING_PORT, Protocol::Udp);

        let frontend = self.connections.frontend(&dialled)?;
        match frontend {
            // The hooks left this one to the packet path.
            Some(Frontend { ranges: 1.., .. }) if stored.is_none() => return Ok(()),
            Some(Frontend { flags, .. })
                if flags & Frontend::HELD_BY_NODE != 0 && stored.is_none() =>
            {
                return Ok(());
            }
            Some(Frontend { count: 0, .. }) if is_parked || stored.is_none() => return Ok(()),
            Some(Frontend { count: 0, .. }) => return socket.connect(parking),
            Some(Frontend { generation, .. }) => {
                let set = SetId { frontend: dialled, generation };
                if self.connections.is_member(&MemberKey { set, backend })? {
                    return Ok(());
                }
            }
            None if stored.is_none() => return Ok(()),
            None => {}
        }
        tracing::debug!("moving a UDP socket of {dialled} off {backend}");
        let Err(error) = socket.connect(peer) else { return Ok(()) };
        // The hook has noted a peer that the socket did not get. The old one may be another pod's.
        self.connections.set(socket.as_fd(), stored.unwrap_or_default())?;
        if stored.is_some() && !is_parked {
            socket.connect(parking)?;
        }
        self.needs_retry |= frontend.is_some();
        Err(io::Error::new(error.kind(), format!("cannot reconnect to {dialled}: {error}")))
    }
}
