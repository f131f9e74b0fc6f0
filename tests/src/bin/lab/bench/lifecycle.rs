//! Measures what each balancer costs to start, to keep running and to update.

use std::time::Instant;

use super::{
    Effort,
    cluster::Cluster,
    contender::{Balancer, Contender},
    figure::{Figure, Unit},
    report::{Report, Target},
    shape::frontend,
};

/// The node with no balancer comes first, followed by one node for each balancer.
pub struct Contenders<'a>(pub Vec<Contender<'a>>);

/// What a new Service costs, in seconds.
pub struct Change {
    pub until_answer: Figure,
    /// The part of `until_answer` that comes after the API server has accepted the writes.
    after_writes: Figure,
    cpu: Figure,
}

pub struct Costs {
    start: f64,
    change: Change,
    /// The current and the peak resident memory, in MiB.
    memory: [f64; 2],
}

impl<'a> Contenders<'a> {
    pub fn new(cluster: &'a Cluster, effort: &Effort) -> Self {
        let balancers = [None].into_iter().chain(effort.balancers.iter().copied().map(Some));
        Self(balancers.map(|balancer| Contender::new(cluster, balancer)).collect())
    }

    pub fn nearside(&self) -> &Contender<'a> {
        &self.0[1]
    }

    pub fn balanced(&self) -> &[Contender<'a>] {
        &self.0[1..]
    }

    /// Starts each balancer in turn, calls `measure` with its start time in seconds, and pauses it.
    /// nearside goes last and is resumed, because its agent takes part in serving traffic.
    pub fn start_in_turn<T>(&mut self, measure: impl Fn(&mut Contender, f64) -> T) -> Vec<T> {
        let take_turn = |contender: &mut Contender| {
            eprintln!("  Starting {}", contender.node.name);
            let seconds = contender.start(&mut contender.command());
            contender.settle();
            let result = measure(contender, seconds);
            contender.set_paused(true);
            result
        };
        let mut results = Vec::from_iter(self.0[1..].iter_mut().rev().map(take_turn));
        results.reverse();
        self.nearside().set_paused(false);
        results
    }
}

/// Grows the cluster, and reports each balancer's costs at that size.
pub fn measure<'a>(
    cluster: &'a Cluster,
    services: u32,
    effort: &Effort,
    report: &mut Report,
) -> Contenders<'a> {
    let after_watching = grow_under_an_agent(cluster, services);
    let mut contenders = Contenders::new(cluster, effort);
    let mut costs = contenders.start_in_turn(|contender, start| {
        let change = add_services(contender, effort.changes);
        Costs { start, change, memory: contender.memory() }
    });
    let (snapshot_cpu, snapshot_start) = restart_from_a_snapshot(&mut contenders.0[1]);
    for other in [after_watching, contenders.nearside().memory()] {
        costs[0].memory = [0, 1].map(|index| costs[0].memory[index].max(other[index]));
    }

    let at = |size, divisor| (services == size).then_some(Target::Fraction(divisor));
    let mut add = |measure, unit, figure: fn(&Costs) -> Figure, target| {
        report.add((measure, services), unit, costs.iter().map(figure), target);
    };
    add("Resident memory", Unit::Mebibytes, |c| c.memory[0].into(), at(100, 4).or(at(10_000, 10)));
    add("Peak memory", Unit::Mebibytes, |c| c.memory[1].into(), at(10_000, 6));
    add("Start until every Service answers", Unit::Seconds, |c| c.start.into(), at(10_000, 40));
    add("A new Service answers", Unit::Seconds, |c| c.change.until_answer, at(10_000, 200));
    add("A new Service answers, after the writes", Unit::Seconds, |c| c.change.after_writes, None);
    add("CPU for a new Service", Unit::Seconds, |c| c.change.cpu, at(10_000, 1000));
    report.add(("CPU for a snapshot and exit", services), Unit::Seconds, [snapshot_cpu], None);
    report.add(("Start from a snapshot", services), Unit::Seconds, [snapshot_start], None);
    contenders
}

/// Returns the memory of an agent that has seen the Services arrive one by one.
fn grow_under_an_agent(cluster: &Cluster, services: u32) -> [f64; 2] {
    let mut watcher = Contender::new(cluster, Some(Balancer::Nearside));
    watcher.launch(&mut watcher.command());
    cluster.grow_to(services);
    watcher.answers(frontend(services - 1), Instant::now());
    watcher.settle();
    watcher.memory()
}

pub fn add_services(contender: &Contender, count: usize) -> Change {
    let (mut totals, mut rests) = (Vec::new(), Vec::new());
    let cpu = Figure::median((0..count).map(|_| {
        contender.cpu_for(|| {
            let started = Instant::now();
            let frontend = contender.cluster.add_extra_service();
            rests.push(contender.answers(frontend, Instant::now()));
            totals.push(started.elapsed().as_secs_f64());
        })
    }));
    Change { until_answer: Figure::median(totals), after_writes: Figure::median(rests), cpu }
}

/// Returns the CPU seconds for saving a snapshot, and the seconds for starting from it with no BPF
/// pins.
fn restart_from_a_snapshot(nearside: &mut Contender) -> (f64, f64) {
    nearside.answers(nearside.cluster.add_extra_service(), Instant::now());
    let before = nearside.cpu();
    nearside.process.take().unwrap().terminate();
    let cpu = nearside.cpu() - before;
    nearside.node.wipe_datapath();
    let seconds = nearside.start(&mut nearside.command());
    nearside_lab::eventually("a full list", || {
        nearside.process().log().contains("from a full list").then_some(()).ok_or(())
    });
    nearside.settle();
    (cpu, seconds)
}

/// Times a new Service again, with kube-proxy's batching off. The starts are not timed, so they
/// overlap.
pub fn measure_unbatched(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    let mut contenders = Contenders::new(cluster, effort);
    for contender in &mut contenders.0[1..] {
        let mut command = contender.command();
        // Despite its name, this flag applies to nftables mode too.
        command.args((!contender.is_nearside()).then_some("--iptables-min-sync-period=0"));
        contender.launch(&mut command);
    }
    for contender in contenders.balanced() {
        contender.answers(frontend(cluster.services() - 1), Instant::now());
        contender.settle();
        contender.set_paused(true);
    }
    let changes = Vec::from_iter(contenders.balanced().iter().map(|contender| {
        contender.set_paused(false);
        contender.settle();
        let change = add_services(contender, 1);
        contender.set_paused(true);
        change
    }));
    let case = ("A new Service answers, batching off", cluster.services());
    report.add(case, Unit::Seconds, changes.iter().map(|change| change.until_answer), None);
}
