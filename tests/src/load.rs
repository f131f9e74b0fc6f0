//! Steady TCP and UDP traffic, of which none may fail.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use crate::{Host, Http, client::TIMEOUT, eventually};

const REQUEST_INTERVAL: Duration = Duration::from_millis(3);
const MOST_ROUNDS: usize = 1_000_000;
/// A connection is used again after this many rounds, which is long enough to span an upgrade.
const KEPT: usize = 150;

/// One client's traffic to one frontend.
#[derive(Clone, Copy)]
pub struct Lane<'a> {
    client: &'a Host,
    frontend: SocketAddr,
    answer: &'a str,
    has_connected_udp: bool,
}

impl<'a> Lane<'a> {
    pub fn steady(client: &'a Host, frontend: SocketAddr, answer: &'a str) -> Self {
        Self { client, frontend, answer, has_connected_udp: true }
    }

    /// For backends that change: a connected UDP socket that is moved loses the reply on its way.
    pub fn churning(client: &'a Host, frontend: SocketAddr, answer: &'a str) -> Self {
        Self { has_connected_udp: false, ..Self::steady(client, frontend, answer) }
    }

    fn drive(self, rounds: &AtomicUsize, stop: &AtomicBool) {
        let Self { client, frontend, answer, .. } = self;
        let expect = |seen: io::Result<(String, SocketAddr)>, what| {
            let (seen, right) = (seen.map_err(|error| error.kind()), Ok((answer.into(), frontend)));
            assert_eq!(seen, right, "{what} from {} to {frontend}", client.name);
        };
        let check = |connection: &Http, what| {
            expect(connection.ask().and_then(|name| Ok((name, connection.0.peer_addr()?))), what);
        };
        let open = || {
            client
                .connect(frontend)
                .unwrap_or_else(|e| panic!("{} to {frontend}: {e}", client.name))
        };
        let (idle, busy, mut kept) = (open(), open(), VecDeque::new());
        let (lasting, connected) = (client.udp(frontend), client.connect_udp(frontend));
        for _ in (0..MOST_ROUNDS).take_while(|_| !stop.load(Relaxed)) {
            check(&busy, "a busy connection");
            check(&open(), "a new connection");
            kept.push_back(open());
            if kept.len() > KEPT {
                check(&kept.pop_front().unwrap(), "a connection that has waited");
            }
            expect(lasting.ask_at(frontend), "a lasting UDP socket");
            expect(client.transient_udp(frontend, TIMEOUT).ask_at(frontend), "a new UDP socket");
            if self.has_connected_udp {
                expect(connected.ask(), "a connected UDP socket");
            }
            rounds.fetch_add(1, Relaxed);
            thread::sleep(REQUEST_INTERVAL);
        }
        kept.iter().chain([&idle]).for_each(|connection| check(connection, "an idle connection"));
    }
}

/// Runs `work` while each lane opens connections, holds others open and sends datagrams.
pub fn under_load(lanes: &[Lane], work: impl FnOnce()) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (stop, rounds) =
        (&AtomicBool::new(false), Vec::from_iter(lanes.iter().map(|_| AtomicUsize::new(0))));
    thread::scope(|scope| {
        let _stop = Stop(stop);
        let spawn =
            |(&lane, rounds)| (scope.spawn(move || Lane::drive(lane, rounds, stop)), rounds);
        let threads: Vec<_> = lanes.iter().zip(&rounds).map(spawn).collect();
        let all_go_on = || {
            for (thread, rounds) in &threads {
                let before = rounds.load(Relaxed);
                eventually("traffic", || {
                    (thread.is_finished() || rounds.load(Relaxed) > before + 1)
                        .then_some(())
                        .ok_or(())
                });
            }
        };
        all_go_on();
        work();
        all_go_on();
    });
}
