//! Background load: the loop that repeats requests during a scenario, and the usual traffic for it.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread::{self, ScopedJoinHandle},
    time::Duration,
};

use crate::{Host, Http, Udp, client::TIMEOUT, eventually};

const ROUND_INTERVAL: Duration = Duration::from_millis(3);
/// This bounds the traffic of a scenario that hangs.
const MAX_ROUNDS: usize = 1_000_000;
/// A waiting connection is used after this many rounds, which is long enough to span an upgrade.
const MAX_WAITING_CONNECTIONS: usize = 150;

/// Runs `work` while each of `rounds` is called again and again on a thread of its own.
///
/// Each is called at least once, with a pause of `interval` after each call. The threads stop when
/// `work` returns or panics, and a panic in one of them fails the caller after that.
pub fn repeat_during<T>(
    interval: Duration,
    rounds: impl IntoIterator<Item = impl FnMut() + Send>,
    work: impl FnOnce(&Progress) -> T,
) -> T {
    struct StopOnDrop<'a>(&'a AtomicBool);

    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }

    let rounds = Vec::from_iter(rounds);
    let counts = Vec::from_iter(rounds.iter().map(|_| AtomicUsize::new(0)));
    let stop = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = StopOnDrop(stop);
        let threads = rounds.into_iter().zip(&counts).map(|(mut round, count)| {
            let thread = scope.spawn(move || {
                while count.load(Relaxed) == 0 || !stop.load(Relaxed) {
                    assert!(count.load(Relaxed) < MAX_ROUNDS, "the work under load does not end");
                    round();
                    count.fetch_add(1, Relaxed);
                    thread::sleep(interval);
                }
            });
            (thread, count)
        });
        work(&Progress(threads.collect()))
    })
}

/// The threads of [`repeat_during`], each with the number of rounds that it has finished.
pub struct Progress<'a>(Vec<(ScopedJoinHandle<'a, ()>, &'a AtomicUsize)>);

impl Progress<'_> {
    /// Waits until each thread has made a whole round that began after this call, or has panicked.
    #[track_caller]
    pub fn wait_for_a_round(&self) {
        for (thread, count) in &self.0 {
            let wanted = count.load(Relaxed) + 2;
            eventually("a round of load", || {
                (thread.is_finished() || count.load(Relaxed) >= wanted).then_some(()).ok_or(())
            });
        }
    }
}

/// Runs `work` while each lane opens connections, holds others open and sends datagrams. Any
/// request that fails or gets the wrong answer fails the scenario.
pub fn under_load(lanes: &[Lane], work: impl FnOnce()) {
    let mut flows = Vec::from_iter(lanes.iter().map(|&lane| Flows::open(lane)));
    let rounds = flows.iter_mut().map(|flows| || flows.round());
    repeat_during(ROUND_INTERVAL, rounds, |progress| {
        progress.wait_for_a_round();
        work();
        progress.wait_for_a_round();
    });
    flows.iter().for_each(Flows::check_idle_connections);
}

/// One client's traffic to one frontend, and the answer that it must always get.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    client: &'a Host,
    frontend: SocketAddr,
    answer: &'a str,
    backends_change: bool,
}

impl<'a> Lane<'a> {
    pub fn steady(client: &'a Host, frontend: SocketAddr, answer: &'a str) -> Self {
        Self { client, frontend, answer, backends_change: false }
    }

    /// Returns a lane for backends that change. It has no connected UDP socket, because moving such
    /// a socket to another backend loses the reply that is on its way. Deleting a flow's conntrack
    /// entry loses that reply too, or lets it arrive without reverse NAT, so the lane's other UDP
    /// sockets may ask a second time.
    pub fn churning(client: &'a Host, frontend: SocketAddr, answer: &'a str) -> Self {
        Self { backends_change: true, ..Self::steady(client, frontend, answer) }
    }

    fn ask_by_udp(&self, socket: &Udp) -> io::Result<(String, SocketAddr)> {
        let outcome = socket.ask_at(self.frontend);
        let may_have_moved = match &outcome {
            Ok((name, sender)) => name == self.answer && *sender != self.frontend,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        };
        if self.backends_change && may_have_moved { socket.ask_at(self.frontend) } else { outcome }
    }

    fn connect(&self) -> Http {
        let Self { client, frontend, .. } = *self;
        client.connect(frontend).unwrap_or_else(|e| panic!("{} to {frontend}: {e}", client.name))
    }

    fn check_tcp(&self, connection: &Http, what: &str) {
        self.check(connection.ask().and_then(|name| Ok((name, connection.0.peer_addr()?))), what);
    }

    fn check(&self, seen: io::Result<(String, SocketAddr)>, what: &str) {
        let Self { client, frontend, answer, .. } = *self;
        let (seen, right) = (seen.map_err(|error| error.kind()), Ok((answer.into(), frontend)));
        assert_eq!(seen, right, "{what} from {} to {frontend}", client.name);
    }
}

/// The sockets that a lane keeps open from one round to the next.
struct Flows<'a> {
    lane: Lane<'a>,
    idle: Http,
    busy: Http,
    waiting: VecDeque<Http>,
    unconnected: Udp,
    connected: Udp,
}

impl<'a> Flows<'a> {
    fn open(lane: Lane<'a>) -> Self {
        Self {
            lane,
            idle: lane.connect(),
            busy: lane.connect(),
            waiting: VecDeque::new(),
            unconnected: lane.client.udp(lane.frontend),
            connected: lane.client.connect_udp(lane.frontend),
        }
    }

    fn round(&mut self) {
        let lane @ Lane { client, frontend, .. } = self.lane;
        lane.check_tcp(&self.busy, "a busy connection");
        lane.check_tcp(&lane.connect(), "a new connection");
        self.waiting.push_back(lane.connect());
        if self.waiting.len() > MAX_WAITING_CONNECTIONS {
            lane.check_tcp(&self.waiting.pop_front().unwrap(), "a connection that has waited");
        }
        lane.check(lane.ask_by_udp(&self.unconnected), "a lasting UDP socket");
        lane.check(lane.ask_by_udp(&client.transient_udp(frontend, TIMEOUT)), "a new UDP socket");
        if !lane.backends_change {
            lane.check(self.connected.ask(), "a connected UDP socket");
        }
    }

    fn check_idle_connections(&self) {
        for connection in self.waiting.iter().chain([&self.idle]) {
            self.lane.check_tcp(connection, "an idle connection");
        }
    }
}
