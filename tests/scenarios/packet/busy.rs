//! Helpers that keep flows busy for long enough that every cacheable one enters the flow cache.

use std::{
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::Host;

/// A flow needs a second to count as busy, and then spends another second in the cache.
const BUSY_TIME: Duration = Duration::from_secs(2);
/// An emulated machine may make fewer exchanges than this in `BUSY_TIME`, so both limits apply.
const MIN_EXCHANGES: u64 = 128;

/// Sends one request on a flow, and checks the answer.
pub type Exchange<'a> = Box<dyn Fn() + 'a>;

/// Opens a TCP and a UDP flow, which `backend` must answer from their first packets on.
pub fn open<'a>(client: &Host, frontend: SocketAddr, backend: &'a Host) -> [Exchange<'a>; 2] {
    let what = format!("{} to {} at {frontend}", client.name, backend.name);
    let connection = client.connect(frontend).unwrap_or_else(|error| panic!("{what}: {error}"));
    let socket = client.connect_udp(frontend);
    let check = move |protocol, answer: std::io::Result<String>| {
        let answer = answer.map_err(|error| error.kind());
        assert_eq!(answer.as_ref(), Ok(&backend.name), "{protocol} from {what}");
    };
    let check_udp = check.clone();
    [
        Box::new(move || check("TCP", connection.ask())),
        Box::new(move || check_udp("UDP", socket.ask().map(|(name, _)| name))),
    ]
}

/// Keeps the flows busy, and returns the total number of exchanges made.
pub fn keep_busy(flows: &[Exchange]) -> u64 {
    let (start, mut rounds) = (Instant::now(), 0);
    while rounds < MIN_EXCHANGES || start.elapsed() < BUSY_TIME {
        flows.iter().for_each(|exchange| exchange());
        rounds += 1;
        thread::sleep(Duration::from_micros(500));
    }
    rounds * flows.len() as u64
}

/// Opens flows to a frontend of each family, and keeps them busy.
pub fn use_heavily(client: &Host, frontends: [SocketAddr; 2], backend: &Host) -> u64 {
    // Both families at once would leave each flow too slow under emulation to count as busy.
    frontends.into_iter().map(|frontend| keep_busy(&open(client, frontend, backend))).sum()
}
