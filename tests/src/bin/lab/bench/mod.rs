//! The benchmark, which compares nearside, kube-proxy and direct connections.

mod autonomy;
mod board;
mod chart;
mod cluster;
mod contender;
mod extremes;
mod figure;
mod growth;
mod kernel;
mod lifecycle;
mod options;
mod packets;
mod page;
mod peers;
mod pool_address;
mod race;
mod report;
mod shape;
mod sizes;
mod traffic;
mod work;

use std::{
    thread,
    time::{Duration, Instant},
};

use cluster::Cluster;
use contender::Balancer;
pub use options::Options;
use options::Part;
use report::Report;

/// Which balancers are measured, and with how many samples.
pub struct Effort {
    balancers: &'static [Balancer],
    rounds: usize,
    changes: usize,
    trials: usize,
    idle_time: Duration,
    nodes: usize,
}

pub fn run(options: &Options) {
    let balancers = if options.alone { &Balancer::ALL[..1] } else { &Balancer::ALL };
    let seconds = Duration::from_secs;
    let effort = &match options.quick {
        true => Effort {
            balancers,
            rounds: 5,
            changes: 1,
            trials: 1,
            idle_time: seconds(5),
            nodes: 200,
        },
        false => Effort {
            balancers,
            rounds: 41,
            changes: 3,
            trials: 2,
            idle_time: seconds(30),
            nodes: 2_000,
        },
    };
    let started = Instant::now();
    let begins = |part| {
        let is_wanted = match options.parts.is_empty() {
            true => !(options.quick && matches!(part, Part::Large | Part::Autonomy | Part::Peers)),
            false => options.parts.contains(&part),
        };
        if is_wanted {
            eprintln!("{part:?}, after {} s", started.elapsed().as_secs());
        }
        is_wanted
    };
    let mut report = Report::default();
    in_a_lab_of_its_own(|| {
        let mut cluster = None;
        for (part, measure) in [
            (Part::Small, sizes::small as fn(&Cluster, &Effort, &mut Report)),
            (Part::Board, board::measure),
            (Part::Packets, packets::measure),
            (Part::Work, work::measure),
            (Part::Extremes, extremes::measure),
            (Part::Medium, sizes::medium),
            (Part::Large, sizes::large),
        ] {
            if begins(part) {
                measure(cluster.get_or_insert_with(Cluster::new), effort, &mut report);
            }
        }
    });
    if begins(Part::Growth) {
        in_a_lab_of_its_own(|| growth::measure(effort, &mut report));
    }
    if begins(Part::Autonomy) {
        in_a_lab_of_its_own(|| autonomy::measure(effort, &mut report));
    }
    if begins(Part::Peers) {
        peers::measure(effort, &mut report);
    }
    eprintln!("Done, after {} s", started.elapsed().as_secs());
    page::sections(&report).iter().for_each(|(_, text)| println!("\n{text}"));
    if let Some(folder) = &options.publish {
        page::publish(&report, folder);
    }
}

/// Runs `measure` on a new thread, because a lab moves its thread into new namespaces.
fn in_a_lab_of_its_own(measure: impl FnOnce() + Send) {
    thread::scope(|scope| _ = scope.spawn(measure));
}
