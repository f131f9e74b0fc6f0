//! The time that one blocking `connect` takes.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use nearside_lab::Host;
use socket2::{Domain, Socket, Type};

pub const BACKEND_PORT: u16 = 8080;
const ROUNDS: usize = 20;
const BATCHES_PER_ROUND: usize = 40;
/// Sockets are fetched from the pod this many at a time, so that talking to it is not measured.
const BATCH: usize = 50;

/// The backends' listeners. They are served by the measuring thread, so no wake-up blurs a sample.
pub struct Listeners(Vec<Socket>);

/// A client, and where it connects next.
pub type Contender<'a> = (&'a Host, &'a dyn Fn(&mut fastrand::Rng) -> SocketAddr);

/// Microseconds, round by round.
#[derive(Default)]
pub struct Samples(Vec<Vec<f64>>);

impl Listeners {
    pub fn on(backends: &[&Host]) -> Self {
        let listen = |backend: &&Host| {
            let listener = backend.socket(Domain::IPV4, Type::STREAM);
            listener.bind(&SocketAddr::from((backend.ipv4, BACKEND_PORT)).into()).unwrap();
            listener.listen(128).unwrap();
            listener.set_nonblocking(true).unwrap();
            listener
        };
        Self(backends.iter().map(listen).collect())
    }

    pub fn try_connect(&self, client: &Host, address: SocketAddr) -> io::Result<f64> {
        self.time(new_socket(client), address)
    }

    /// Lets the contenders connect in turn, in a shuffled order each time.
    pub fn race<const N: usize>(&self, contenders: [Contender; N]) -> [Samples; N] {
        let mut random = fastrand::Rng::with_seed(1);
        let mut samples: [Samples; N] = std::array::from_fn(|_| Samples::default());
        for round in 0..ROUNDS {
            samples.iter_mut().for_each(|samples| samples.0.push(Vec::new()));
            for _ in 0..BATCHES_PER_ROUND {
                let mut turns: Vec<_> = (0..N * BATCH).map(|turn| turn % N).collect();
                random.shuffle(&mut turns);
                let sockets: Vec<_> = turns.iter().map(|&i| new_socket(contenders[i].0)).collect();
                for (index, socket) in turns.into_iter().zip(sockets) {
                    let address = contenders[index].1(&mut random);
                    samples[index].0[round].push(self.time(socket, address).unwrap());
                }
            }
        }
        samples
    }

    fn time(&self, socket: Socket, address: SocketAddr) -> io::Result<f64> {
        let address = address.into();
        let started = Instant::now();
        socket.connect(&address)?;
        let elapsed = started.elapsed();
        let accepted: Vec<_> = self.0.iter().flat_map(Socket::accept).collect();
        drop((socket, accepted));
        Ok(elapsed.as_secs_f64() * 1e6)
    }
}

fn new_socket(client: &Host) -> Socket {
    let socket = client.socket(Domain::IPV4, Type::STREAM);
    socket.set_linger(Some(Duration::ZERO)).unwrap();
    socket.set_write_timeout(Some(Duration::from_secs(3))).unwrap();
    socket
}

impl Samples {
    /// Prints one line, and returns the ratio to `base`.
    pub fn report(&self, name: &str, base: &Self) -> f64 {
        let (median, p99, [ratio, low, high]) =
            (self.quantile(0.5), self.quantile(0.99), self.ratio_to(base));
        println!(
            "  {name:<30}{median:.2} µs, p99 {p99:.1} µs, {ratio:.3}× ({low:.3} to {high:.3} by round)"
        );
        ratio
    }

    fn quantile(&self, share: f64) -> f64 {
        quantile(self.0.concat(), share)
    }

    /// The ratio of the medians, and its lowest and highest value in any one round.
    fn ratio_to(&self, base: &Self) -> [f64; 3] {
        let median = |samples: &Vec<f64>| quantile(samples.clone(), 0.5);
        let rounds: Vec<_> =
            self.0.iter().zip(&base.0).map(|(a, b)| median(a) / median(b)).collect();
        [
            self.quantile(0.5) / base.quantile(0.5),
            quantile(rounds.clone(), 0.0),
            quantile(rounds, 1.0),
        ]
    }
}

fn quantile(mut samples: Vec<f64>, share: f64) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * share).round() as usize]
}
