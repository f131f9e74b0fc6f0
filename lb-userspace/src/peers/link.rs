//! Runs the peers' protocol on a UDP socket. It has a thread of its own, so that a long update of
//! the maps cannot make this node look dead to its peers.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    LocalState, PeerState, Summaries, View,
    alarm::Alarm,
    keys::{KeyFile, Keys},
    l2_announce::{Announcer, Claim, Leases, Mac},
    occupancy::Claimant,
    protocol::{Action, PeerProtocol},
    socket::PeerSocket,
    tcp_probe::{MAX_PROBED_PODS, is_node_up},
    wire::{MAX_DATAGRAM_BYTES, NodeId, Rejection},
};
use crate::{
    cluster::{Name, PodReport},
    network::neighbours,
};

const KEY_RELOAD_INTERVAL: Duration = Duration::from_secs(2);
/// An agent with peers wakes several times a second. After a longer pause than this it has stalled,
/// and its peers may have taken its addresses.
const STALL: Duration = Duration::from_secs(1);
/// How long a copy of the kernel's neighbour table is used, so that a flood of claims costs little.
const NEIGHBOURS_LIFETIME: Duration = Duration::from_millis(500);

/// What happens to the node when its agent leaves the pool.
#[derive(Clone, Copy, PartialEq)]
pub enum Departure {
    /// The datapath stays, so the node keeps its addresses and its offers for the next agent.
    Restart,
    /// The datapath is about to be removed, so the peers must take over at once.
    Withdrawal,
}

/// What the peers' thread has to tell the agent.
pub enum News {
    /// [`Link::view`] has changed.
    View,
    /// A peer waits for [`Link::set_summary`].
    Question,
}

/// What the agent wants of the peers' thread, apart from publishing its state.
enum Errand {
    Survey(oneshot::Sender<Summaries>),
    Answer(Vec<u8>),
}

type Rejections = Arc<Mutex<BTreeMap<Rejection, u64>>>;

/// The agent's handle to the peers' thread.
pub struct Link {
    /// This is `None` until the agent serves.
    own: watch::Sender<Option<LocalState>>,
    departure: oneshot::Sender<Departure>,
    pub view: watch::Receiver<View>,
    errands: mpsc::UnboundedSender<Errand>,
    questions: mpsc::Receiver<()>,
    rejections: Rejections,
    thread: thread::JoinHandle<()>,
}

impl Link {
    pub fn start(
        node: Name,
        key_file: Option<&Path>,
        port: u16,
        leases: Leases,
    ) -> anyhow::Result<Self> {
        let (mut key_file, keys) = key_file.map(KeyFile::open).transpose()?.unzip();
        let has_leases = !leases.valid().is_empty();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let alarm = {
            let _context = runtime.enter();
            Alarm::new()?
        };
        let holders = leases.valid().into_iter().map(|ip| (ip, Some(node.clone()))).collect();
        let ((own, own_updates), (sender, view)) =
            (watch::channel(None), watch::channel(View { holders, ..View::default() }));
        let (departure, departed) = oneshot::channel();
        let ((errands, errands_to_run), (question_sender, questions)) =
            (mpsc::unbounded_channel(), mpsc::channel(1));
        let rejections = Rejections::default();
        let counts = rejections.clone();
        let thread = thread::Builder::new().name("peers".into()).spawn(move || {
            runtime.block_on(async {
                let ready = until_ready(
                    key_file.as_mut(),
                    keys.flatten(),
                    port,
                    has_leases,
                    own_updates.clone(),
                );
                let Some((keys, socket)) = ready.await else { return };
                let worker = Worker {
                    protocol: PeerProtocol::new(node, keys, fastrand::u64(..), Instant::now()),
                    own: LocalState::default(),
                    socket,
                    port,
                    alarm,
                    announcer: Announcer::new(leases),
                    neighbours: None,
                    view: sender,
                    errands: errands_to_run,
                    questions: question_sender,
                    surveyors: Vec::new(),
                    rejections: counts,
                };
                worker.run(own_updates, key_file, departed).await;
            });
        })?;
        Ok(Self { own, departure, view, errands, questions, rejections, thread })
    }

    /// Waits for news. Returns `None` if the thread has stopped.
    pub async fn news(&mut self) -> Option<News> {
        tokio::select! {
            changed = self.view.changed() => changed.ok().map(|()| News::View),
            question = self.questions.recv() => question.map(|()| News::Question),
        }
    }

    /// Asks the alive peers for their summaries. The result comes within a second, without those
    /// that have not answered by then.
    pub fn survey(&self) -> impl Future<Output = Summaries> + use<> {
        let (sender, summaries) = oneshot::channel();
        // A thread that still waits for its key or its port has no peers, and runs no errands.
        if !self.view.borrow().peers.is_empty() {
            let _ = self.errands.send(Errand::Survey(sender));
        }
        async { summaries.await.unwrap_or_default() }
    }

    pub fn set_summary(&self, bytes: Vec<u8>) {
        let _ = self.errands.send(Errand::Answer(bytes));
    }

    pub fn has_seen_a_wrong_key(&self) -> bool {
        let counts = self.rejections.lock().unwrap_or_else(PoisonError::into_inner);
        counts.contains_key(&Rejection::WrongKey)
    }

    pub fn set_own(&self, own: LocalState) {
        self.own.send_if_modified(|old| old.replace(own) != *old);
    }

    pub fn rejections(&self) -> [(&'static str, u64); 5] {
        let counts = self.rejections.lock().unwrap_or_else(PoisonError::into_inner);
        Rejection::ALL.map(|cause| (cause.name(), counts.get(&cause).copied().unwrap_or(0)))
    }

    /// Sends the peers a last record, and stops the thread.
    pub fn leave(self, departure: Departure) {
        let _ = self.departure.send(departure);
        drop(self.own);
        let _ = self.thread.join();
    }
}

/// Waits until there are keys and the port is free, since the agent serves without either. Returns
/// `None` if the agent stops first.
///
/// A node that has no peers needs no key to hold an address. Without a key file it has no socket.
async fn until_ready(
    key_file: Option<&mut KeyFile>,
    mut keys: Option<Keys>,
    port: u16,
    has_leases: bool,
    mut own_updates: watch::Receiver<Option<LocalState>>,
) -> Option<(Keys, Option<PeerSocket>)> {
    let has_work_alone = |own: &Option<LocalState>| {
        own.as_ref()
            .is_some_and(|own| own.peers.is_empty() && (has_leases || !own.shortfalls.is_empty()))
    };
    let Some(key_file) = key_file else {
        return own_updates.wait_for(has_work_alone).await.ok().map(|_| (Keys::default(), None));
    };
    let mut has_warned = false;
    loop {
        match keys.is_some().then(|| PeerSocket::listen(port)) {
            Some(Ok(socket)) => return keys.map(|keys| (keys, Some(socket))),
            Some(Err(error)) if !std::mem::replace(&mut has_warned, true) => {
                tracing::warn!("serving without peers until --peer-port {port} is free: {error}");
            }
            Some(Err(_)) | None => {}
        }
        let alone = own_updates.wait_for(|own| keys.is_none() && has_work_alone(own));
        if let Ok(outcome) = timeout(KEY_RELOAD_INTERVAL, alone).await {
            outcome.ok()?;
            keys = Some(Keys::default());
        }
        keys = key_file.reload().or(keys);
    }
}

struct Worker {
    protocol: PeerProtocol,
    own: LocalState,
    socket: Option<PeerSocket>,
    port: u16,
    alarm: Alarm,
    announcer: Announcer,
    /// The kernel's neighbour table, and when it was read.
    neighbours: Option<(Instant, Vec<(IpAddr, Mac)>)>,
    view: watch::Sender<View>,
    errands: mpsc::UnboundedReceiver<Errand>,
    questions: mpsc::Sender<()>,
    /// The callers of [`Link::survey`] that wait for the survey that is under way.
    surveyors: Vec<oneshot::Sender<Summaries>>,
    rejections: Rejections,
}

impl Worker {
    async fn run(
        mut self,
        mut own_updates: watch::Receiver<Option<LocalState>>,
        mut key_file: Option<KeyFile>,
        departed: oneshot::Receiver<Departure>,
    ) {
        // Until the agent serves, the earlier agent's leases stay and the peers hear nothing. So the
        // first record is complete, and already holds what the last one held.
        if own_updates.wait_for(Option::is_some).await.is_err() {
            return;
        }
        self.protocol.resume(&self.announcer.leases.valid());
        self.take_own(&mut own_updates);
        let (mut buffer, mut tcp_probes) = ([0; MAX_DATAGRAM_BYTES + 1], FuturesUnordered::new());
        let (mut woke_at, port) = (Instant::now(), self.port);
        let mut keys_due = woke_at + KEY_RELOAD_INTERVAL;
        loop {
            for (node, ip) in self.step() {
                let report = self.protocol.report_of(node).into_iter();
                let pods = report.flat_map(PodReport::pod_ips).take(MAX_PROBED_PODS).collect();
                tcp_probes.push(async move { is_node_up(ip, port, pods).await.then_some(node) });
            }
            let timers = [self.protocol.next_timer(Instant::now()), self.announcer.next_timer()];
            let (timer, mut frame) = (timers.into_iter().flatten().fold(keys_due, Ord::min), None);
            tokio::select! {
                changed = own_updates.changed() => match changed {
                    Ok(()) => self.take_own(&mut own_updates),
                    Err(_) => break,
                },
                Some((length, from)) = async {
                    self.socket.as_ref()?.receive(&mut buffer).await.ok()
                } => {
                    self.protocol.receive(from, &buffer[..length]);
                }
                Some(answered) = tcp_probes.next() => {
                    Option::into_iter(answered).for_each(|node| self.protocol.kernel_answered(node));
                }
                Some(errand) = self.errands.recv() => match errand {
                    Errand::Survey(surveyor) => {
                        self.surveyors.push(surveyor);
                        self.protocol.start_survey(Instant::now());
                    }
                    Errand::Answer(summary) => self.protocol.set_summary(&summary, Instant::now()),
                },
                received = self.announcer.receive() => frame = Some(received),
                // The agent exits if this thread ends, and is then restarted.
                rung = self.alarm.sleep_until(timer) => if let Err(error) = rung {
                    return tracing::error!("cannot set the peers' timer: {error}");
                },
            }
            // Check for a stall first, because handling the frame could renew an ended lease.
            let now = Instant::now();
            if std::mem::replace(&mut woke_at, now) + STALL < now && !self.own.peers.is_empty() {
                self.protocol.resume(&self.announcer.leases.valid());
                self.hold();
            }
            if let Some(claim) = frame.and_then(|(device, f)| self.announcer.handle(device, &f)) {
                self.note_claim(claim, now);
            }
            if keys_due <= now {
                keys_due = now + KEY_RELOAD_INTERVAL;
                key_file
                    .iter_mut()
                    .filter_map(KeyFile::reload)
                    .for_each(|keys| self.protocol.keys = keys);
            }
        }
        if departed.await == Ok(Departure::Withdrawal) {
            let LocalState { peers, report, .. } = std::mem::take(&mut self.own);
            let own = LocalState { peers, report, ..LocalState::default() };
            self.protocol.set_own(&own, Instant::now());
        } else {
            self.protocol.stop();
        }
        self.step();
    }

    fn take_own(&mut self, updates: &mut watch::Receiver<Option<LocalState>>) {
        self.own = updates.borrow_and_update().clone().unwrap_or_default();
        self.protocol.set_own(&self.own, Instant::now());
        self.announcer.set_places(&self.own.places);
    }

    fn hold(&mut self) {
        self.announcer.hold(|ip| self.protocol.holds(ip), self.protocol.lease_term());
    }

    /// The kernel knows the MAC address of every peer on the link, since the agent keeps sending to
    /// them all. That includes the peers that have sent no record.
    fn note_claim(&mut self, Claim { ip, mac, .. }: Claim, now: Instant) {
        self.neighbours.take_if(|(read_at, _)| *read_at + NEIGHBOURS_LIFETIME <= now);
        let (_, table) =
            self.neighbours.get_or_insert_with(|| (now, neighbours().unwrap_or_default()));
        let mut its_ips = table.iter().filter(|&&(_, other)| other == mac);
        let peer = its_ips.find_map(|&(ip, _)| self.protocol.peer_at(ip));
        self.protocol.note_claim(ip, Claimant { mac, peer }, now);
    }

    /// Advances the protocol and sends its datagrams and frames. Returns the peers that need a TCP
    /// probe.
    fn step(&mut self) -> Vec<(NodeId, IpAddr)> {
        if let Some(view) = self.protocol.advance(Instant::now()) {
            self.hold();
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
                    _ = self.socket.as_ref().map(|socket| socket.send(&datagram, ip, self.port));
                }
                Action::TcpProbe(node, ip) => tcp_probes.push((node, ip)),
                Action::Solicit(ip) => {
                    let subnet = self.own.subnets.iter().find(|(net, _)| net.contains(&ip));
                    subnet.into_iter().for_each(|(_, place)| self.announcer.solicit(ip, place));
                }
                Action::Emit(ip, frame) => self.announcer.send(ip, frame),
                Action::Summarise => _ = self.questions.try_send(()),
                Action::EndSurvey(summaries) => {
                    self.surveyors.drain(..).for_each(|to| _ = to.send(summaries.clone()));
                }
            }
        }
        self.announcer.advance(Instant::now());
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
