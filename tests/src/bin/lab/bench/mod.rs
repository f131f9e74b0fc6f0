//! The benchmark, on nodes that read a real API server.

mod autonomy;
mod connect;
mod packet;

use std::{
    io::{self, Write},
    net::{Ipv4Addr, SocketAddr},
    process::ExitCode,
    thread,
    time::{Duration, Instant},
};

use connect::{BACKEND_PORT, Listeners};
use fastrand::Rng;
use nearside_lab::{Host, Node, Service, Site, at, eventually};

const RATIO_TARGET: f64 = 1.05;
/// The number of Services, and the most that the agent may have resident with them, in MiB.
const SIZES: [(u32, f64); 2] = [(10, 15.0), (10_000, 32.0)];

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Part {
    Packets,
    Sockets,
    Autonomy,
}

pub fn run(only: Option<Part>) -> ExitCode {
    let mut all_hold = true;
    let mut verdict = |holds: bool| {
        all_hold &= holds;
        if holds { "holds" } else { "MISSED" }
    };
    for part in [Part::Packets, Part::Sockets, Part::Autonomy] {
        // Each lab moves its thread into namespaces of its own.
        let measure = || match part {
            Part::Packets => packet::compare(&mut verdict),
            Part::Sockets => sockets(&mut verdict),
            Part::Autonomy => autonomy::measure(&mut verdict),
        };
        if only.is_none_or(|only| only == part) {
            thread::scope(|scope| _ = scope.spawn(measure));
        }
    }
    if all_hold { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Connect time and memory, at 10 and at 10,000 Services.
fn sockets(verdict: &mut impl FnMut(bool) -> &'static str) {
    let site = Site::with_api_server();
    let mut node = site.node("node", "site");
    let backends = ["a", "b", "c"].map(|name| node.pod(name));
    let listeners = Listeners::on(&backends.each_ref());
    let client = node.pod("client");
    let unhooked = site.unhooked(&client);

    let mut created = 0;
    for (count, memory_target) in SIZES {
        println!("\n{count} Services, 3 endpoints each");
        create_services(&site, created..count, &backends.each_ref());
        created = count;
        // One agent has seen the Services arrive one by one; the next one lists them.
        eventually("the last Service", || listeners.try_connect(&client, frontend(count - 1)));
        let after_watching = node.agent_memory("VmRSS");
        node.take_agent().terminate();
        let offline = autonomy::offline_start(&mut node, &client, frontend(count - 1));
        println!("  start from a snapshot {:.2} s", offline.as_secs_f64());
        node.logs(&["from a full list"]);
        let after_snapshot = node.agent_memory("VmRSS");
        node.wipe_datapath();
        std::fs::remove_dir_all(node.state_dir()).unwrap();
        let started = Instant::now();
        node.start_agent(&[]);
        println!("  start from a list     {:.2} s", started.elapsed().as_secs_f64());

        let to_backend = |random: &mut Rng| (backends[random.usize(..3)].ipv4, BACKEND_PORT).into();
        let to_service = |random: &mut Rng| frontend(random.u32(..count));
        let [direct, service, other] = listeners.race([
            (&unhooked, &to_backend),
            (&client, &to_service),
            (&client, &to_backend),
        ]);
        direct.report("connect, direct", &direct);
        other.report("connect, no Service", &direct);
        let ratio = service.report("connect, ClusterIP", &direct);
        println!("    target {RATIO_TARGET}× {}", verdict(ratio <= RATIO_TARGET));
        let (resident, peak) = (node.agent_memory("VmRSS"), node.agent_memory("VmHWM"));
        println!(
            "  resident              {resident:.1} MiB after listing, {after_watching:.1} after \
             watching, {after_snapshot:.1} after a snapshot, {peak:.1} at the peak; target {memory_target} MiB {}",
            verdict(resident.max(after_watching).max(after_snapshot) <= memory_target)
        );
    }
    let slowest = slowest_udp_move(&site, &node, &client);
    println!(
        "\nA connected UDP socket follows its Service\n  slowest of 20         {:.0} ms; target 1 s {}",
        slowest.as_secs_f64() * 1e3,
        verdict(slowest <= Duration::from_secs(1))
    );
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
        if index.is_multiple_of(500) {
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
