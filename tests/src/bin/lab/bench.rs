//! Connect time and memory, at 10 and at 10,000 Services from a real API server.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Node, Service, Site, at};
use socket2::{Domain, Socket, Type};

const BACKEND_PORT: u16 = 8080;
const ROUNDS: usize = 20;
const CONNECTS_PER_ROUND: usize = 2_000;
const RATIO_TARGET: f64 = 1.05;
/// The number of Services, and the most that the agent may have resident with them, in MiB.
const SIZES: [(u32, f64); 2] = [(10, 15.0), (10_000, 32.0)];

pub fn run() -> ExitCode {
    let site = Site::with_api_server();
    let mut node = site.node("node", "site");
    let backends = ["a", "b", "c"].map(|name| node.pod(name));
    let listeners = backends.each_ref().map(listen);
    let client = node.pod("client");
    let unhooked = site.unhooked(&client);

    let (mut created, mut all_hold) = (0, true);
    let mut verdict = |holds: bool| {
        all_hold &= holds;
        if holds { "holds" } else { "MISSED" }
    };
    for (count, memory_target) in SIZES {
        println!("\n{count} Services, 3 endpoints each");
        create_services(&site, created..count, &backends.each_ref());
        created = count;
        // One agent has seen the Services arrive one by one; the next one lists them.
        await_service(&client, count - 1, &listeners);
        let after_watching = node.agent_memory("VmRSS");
        let started = Instant::now();
        node.start_agent(&[]);
        println!("  start until serving   {:.2} s", started.elapsed().as_secs_f64());

        let mut random = fastrand::Rng::with_seed(1);
        let mut rounds: [Vec<Vec<f64>>; 2] = Default::default();
        for _ in 0..ROUNDS {
            let mut round = [Vec::new(), Vec::new()];
            for _ in 0..CONNECTS_PER_ROUND {
                let backend = SocketAddr::from((backends[random.usize(..3)].ipv4, BACKEND_PORT));
                let turns = [(0, &unhooked, backend), (1, &client, frontend(random.u32(..count)))];
                let first = random.usize(..2);
                for (kind, host, address) in [turns[first], turns[1 - first]] {
                    round[kind].push(time_connect(host, address, &listeners).unwrap());
                }
            }
            rounds.iter_mut().zip(round).for_each(|(rounds, round)| rounds.push(round));
        }
        let [direct, service] = rounds.each_ref().map(|rounds| rounds.concat());
        for (name, samples) in [("direct", &direct), ("ClusterIP", &service)] {
            let (median, p99) = (quantile(samples, 0.5), quantile(samples, 0.99));
            println!("  connect, {name:<13}{median:.2} µs median, {p99:.2} µs p99");
        }
        let ratio_of =
            |direct: &[f64], service: &[f64]| quantile(service, 0.5) / quantile(direct, 0.5);
        let ratio = ratio_of(&direct, &service);
        let ratios: Vec<_> =
            rounds[0].iter().zip(&rounds[1]).map(|(d, s)| ratio_of(d, s)).collect();
        println!(
            "  connect, ratio        {ratio:.3}× (rounds {:.3} to {:.3}); target {RATIO_TARGET}× {}",
            quantile(&ratios, 0.0),
            quantile(&ratios, 1.0),
            verdict(ratio <= RATIO_TARGET)
        );
        let (resident, peak) = (node.agent_memory("VmRSS"), node.agent_memory("VmHWM"));
        println!(
            "  resident              {resident:.1} MiB after listing, {after_watching:.1} after \
             watching, {peak:.1} at the peak; target {memory_target} MiB {}",
            verdict(resident.max(after_watching) <= memory_target)
        );
    }
    let slowest = slowest_udp_move(&site, &node, &client);
    println!(
        "\nA connected UDP socket follows its Service\n  slowest of 20         {:.0} ms; target 1 s {}",
        slowest.as_secs_f64() * 1e3,
        verdict(slowest <= Duration::from_secs(1))
    );
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn frontend(index: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + index), 80).into()
}

fn create_services(site: &Site, range: std::ops::Range<u32>, backends: &[&Host]) {
    const WORKERS: usize = 4;
    let create = |index: u32| {
        let ip = frontend(index).ip().to_string();
        let service = Service::new(&format!("service-{index}"), &ip).tcp(80, BACKEND_PORT);
        site.apply(&service);
        site.apply(service.slice(backends));
        if index % 500 == 0 {
            print!(".");
            io::stdout().flush().unwrap();
        }
    };
    print!("  creating ");
    // The last goes in alone, so that an agent that has it has them all.
    let others = range.start..range.end - 1;
    thread::scope(|scope| {
        for worker in 0..WORKERS {
            let share = others.clone().skip(worker).step_by(WORKERS);
            scope.spawn(|| share.for_each(create));
        }
    });
    create(others.end);
    println!();
}

fn listen(backend: &Host) -> Socket {
    let listener = backend.socket(Domain::IPV4, Type::STREAM);
    listener.bind(&SocketAddr::from((backend.ipv4, BACKEND_PORT)).into()).unwrap();
    listener.listen(128).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

fn await_service(client: &Host, index: u32, listeners: &[Socket]) {
    nearside_lab::eventually("the last Service", || {
        time_connect(client, frontend(index), listeners)
    });
}

/// Microseconds in one blocking `connect`. No other thread takes part, so no wake-up blurs it.
fn time_connect(client: &Host, address: SocketAddr, listeners: &[Socket]) -> io::Result<f64> {
    let socket = client.socket(Domain::IPV4, Type::STREAM);
    socket.set_linger(Some(Duration::ZERO))?;
    socket.set_write_timeout(Some(Duration::from_secs(3)))?;
    let address = address.into();
    let started = Instant::now();
    socket.connect(&address)?;
    let elapsed = started.elapsed();
    let accepted: Vec<_> = listeners.iter().flat_map(Socket::accept).collect();
    drop((socket, accepted));
    Ok(elapsed.as_secs_f64() * 1e6)
}

/// From the write to the API server until the new backend answers.
fn slowest_udp_move(site: &Site, node: &Node, client: &Host) -> Duration {
    let pods = ["old", "new"].map(|name| node.pod(name));
    let _servers = pods.each_ref().map(|pod| pod.serve(53));
    let (service, address) =
        (Service::new("dns", "10.96.0.10").tcp(53, 53).udp(53, 53), at("10.96.0.10:53"));
    site.apply(&service);
    site.apply(service.slice(&[&pods[0]]));
    client.reaches(address, &["old"]);
    let socket = client.connect_udp(address);
    let time_move = |pod: &Host| {
        let started = Instant::now();
        site.apply(service.slice(&[pod]));
        socket.comes_to_hear(Some(&pod.name), |socket| socket.ask());
        started.elapsed()
    };
    pods.iter().cycle().skip(1).take(20).map(time_move).max().unwrap()
}

fn quantile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}
