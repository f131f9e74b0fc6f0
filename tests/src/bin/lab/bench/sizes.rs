//! The measurements at 100, 1,000 and 10,000 Services.

use std::{fs, path::PathBuf, thread};

use fastrand::Rng;

use super::{
    Effort,
    cluster::{Cluster, ENDPOINTS, NODE_PORT, UDP_FRONTEND},
    contender::{Contender, Place},
    figure::{Unit, count},
    kernel,
    lifecycle::{self, Contenders},
    race::race,
    report::{Report, Target},
    shape::{Shape, backend_of, dialled, endpoint},
    traffic::Udp,
};

/// This limit and the next apply with a CNI's masquerade on every node. nearside turns conntrack
/// on, as nearly every pod network does, so a node without conntrack is not a fair baseline.
const MAX_SERVICE_RATIO: Option<f64> = Some(1.05);
const MAX_NON_SERVICE_RATIO: Option<f64> = Some(1.04);
pub const WORKLOADS: [&str; 3] = ["ClusterIP, TCP", "ClusterIP, UDP", "NodePort, TCP"];

pub fn small(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    let contenders = lifecycle::measure(cluster, 100, effort, report);
    let (services, at_most_10) = (cluster.services(), Some(Target::AtMost(10.0)));
    let maps = kernel::map_memory(contenders.nearside().process());
    report.add(("Kernel memory of all maps", services), Unit::Mebibytes, [maps], at_most_10);
    let size = |contender: &Contender| {
        let binary = PathBuf::from(format!("/proc/{}/exe", contender.process().pid()));
        fs::metadata(binary).unwrap().len() as f64 / f64::from(1 << 20)
    };
    report.add(
        ("Binary", services),
        Unit::Mebibytes,
        contenders.balanced().iter().map(size),
        at_most_10,
    );
    connects(&contenders, effort, report);
    drop(contenders);
    lifecycle::measure_unbatched(cluster, effort, report);
}

pub fn medium(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    let contenders = lifecycle::measure(cluster, 1_000, effort, report);
    idleness(&contenders, effort, report);
    contenders.0.iter().for_each(Contender::masquerade);
    let case = ("TCP connect to no Service", MAX_NON_SERVICE_RATIO);
    race_in_both_places(&contenders, case, effort, report, |contender, place, random| {
        contender
            .backend_at(place)
            .connects(&contender.client, || endpoint(random.u32(..ENDPOINTS)))
    });
    for (kind, measure) in
        [(Udp::Connected, "UDP, connected"), (Udp::Unconnected, "UDP, unconnected")]
    {
        race_in_both_places(
            &contenders,
            (measure, MAX_SERVICE_RATIO),
            effort,
            report,
            |contender, place, _| round_trips(contender, place, kind),
        );
    }
    programs(contenders.nearside(), effort, report);
}

pub fn large(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    let contenders = lifecycle::measure(cluster, 10_000, effort, report);
    let maps = kernel::map_memory(contenders.nearside().process());
    report.add(("Kernel memory of all maps", cluster.services()), Unit::Mebibytes, [maps], None);
    connects(&contenders, effort, report);
}

fn connects(contenders: &Contenders, effort: &Effort, report: &mut Report) {
    let services = contenders.nearside().cluster.services();
    let mut add_local = |measure: &str, shape: Option<Shape>, limit| {
        let samples = race(&contenders.0, effort.rounds.div_ceil(2), |contender, random| {
            connect_to(shape, contender, Place::Local, random)
        });
        report.add_race((measure, services), &samples, limit);
    };
    add_local("TCP connect, on a node without conntrack", None, None);
    contenders.0.iter().for_each(Contender::masquerade);
    for shape in Shape::ALL {
        add_local(&format!("TCP connect, {}", shape.name()), Some(shape), MAX_SERVICE_RATIO);
    }
    race_in_both_places(contenders, ("TCP connect", None), effort, report, connect_to_any);
}

fn race_in_both_places(
    contenders: &Contenders,
    (measure, limit): (&str, Option<f64>),
    effort: &Effort,
    report: &mut Report,
    turn: impl Fn(&Contender, Place, &mut Rng) -> Vec<f64>,
) {
    for (place, name) in [(Place::Remote, "remote"), (Place::Local, "local")] {
        contenders.0.iter().for_each(|contender| contender.route_endpoints_to(place));
        let samples =
            race(&contenders.0, effort.rounds, |contender, random| turn(contender, place, random));
        let services = contenders.nearside().cluster.services();
        report.add_race((&format!("{measure}, {name} backend"), services), &samples, limit);
    }
}

pub fn connect_to_any(contender: &Contender, place: Place, random: &mut Rng) -> Vec<f64> {
    connect_to(None, contender, place, random)
}

/// Times one turn of connects, each to a Service picked at random.
fn connect_to(
    shape: Option<Shape>,
    contender: &Contender,
    place: Place,
    random: &mut Rng,
) -> Vec<f64> {
    let services = contender.cluster.services();
    contender.backend_at(place).connects(&contender.client, || {
        let number = match shape {
            Some(shape) => shape.draw(services, random),
            None => random.u32(..services),
        };
        contender.balancer.map_or_else(|| backend_of(number, random), |_| dialled(number))
    })
}

fn round_trips(contender: &Contender, place: Place, kind: Udp) -> Vec<f64> {
    let to = contender.balancer.map_or(endpoint(0), |_| UDP_FRONTEND);
    contender.backend_at(place).round_trips(&contender.client, to, kind)
}

pub fn connections_from_outside(contender: &Contender, _: &mut Rng) -> Vec<f64> {
    let node_port = (contender.node.ipv4, NODE_PORT).into();
    contender.cluster.far.connections(&contender.cluster.outside, node_port)
}

fn idleness(contenders: &Contenders, effort: &Effort, report: &mut Report) {
    let balanced = contenders.balanced();
    balanced.iter().for_each(|contender| contender.set_paused(false));
    balanced.iter().for_each(Contender::settle);
    let before = Vec::from_iter(balanced.iter().map(Contender::cpu));
    thread::sleep(effort.idle_time);
    let minutes = effort.idle_time.as_secs_f64() / 60.0;
    let used =
        balanced.iter().zip(before).map(|(contender, before)| (contender.cpu() - before) / minutes);
    let case = ("CPU in an idle minute", contenders.nearside().cluster.services());
    report.add(case, Unit::Seconds, used, None);
}

fn programs(nearside: &Contender, effort: &Effort, report: &mut Report) {
    let workloads: [fn(&Contender, &mut Rng) -> Vec<f64>; WORKLOADS.len()] = [
        |contender, random| connect_to_any(contender, Place::Local, random),
        |contender, _| round_trips(contender, Place::Local, Udp::Unconnected),
        connections_from_outside,
    ];
    let _timing = kernel::time_programs();
    let mut readings = vec![kernel::programs(nearside.process())];
    for workload in workloads {
        race(std::slice::from_ref(nearside), effort.rounds, workload);
        readings.push(kernel::programs(nearside.process()));
    }
    for (name, program) in &readings[0] {
        let times = readings.windows(2).map(|pair| {
            let (before, after) = (&pair[0][name], &pair[1][name]);
            let runs = after.runs - before.runs;
            // The lab's own traffic causes a few runs, which are too few to report.
            match runs >= 100.0 {
                true => format!("{:.0} ns", (after.nanoseconds - before.nanoseconds) / runs),
                false => String::new(),
            }
        });
        let cells = [format!("`{name}`"), count(program.verified_instructions as u32)];
        report.programs.push(cells.into_iter().chain(times).collect());
    }
}
