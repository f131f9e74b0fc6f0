//! Measures the node's own cost per packet and per connection, from a NodePort to a remote backend.
//!
//! Each contender has its own wire, with a sink at each end. The time of a node that drops
//! everything is subtracted, so the figures include neither the client nor the backend.

mod frame;
mod loads;
mod packet_socket;
mod peer;
mod stopwatch;
mod wire;

use std::time::{Duration, Instant};

use fastrand::Rng;
use loads::{BusyTcp, BusyUdp, Load, NewConnections, PACKETS_PER_FLOW, TURNS_UNTIL_PORT_REUSE};
use rustix::process::{getpriority_process, setpriority_process};
use wire::{Role, Wire};

use super::{
    Effort,
    cluster::Cluster,
    contender::Balancer,
    figure::{Figure, Unit},
    report::{Report, Target},
};

/// A cached flow passes through the stack once a second, and all flows do so in the same few turns.
/// A round is long enough to include those turns, and its figure is the mean.
const ROUND: Duration = Duration::from_secs(1);
/// These rounds give the agent enough time to cache all flows.
const WARMING_ROUNDS: usize = 3;
/// The agent counts a flow as busy from this many packets per second.
const BUSY_RATE: f64 = 32.0;
/// The sending thread's nice value. On Linux it applies to that thread alone.
const SENDER_PRIORITY: i32 = -10;
/// The targets, as ratios to the better kube-proxy's cost.
const MAX_PACKET_RATIO: f64 = 0.45;
const MAX_HOLDER_RATIO: f64 = 0.3;
/// The column headings of the table.
pub const HEAD: &str =
    "nearside|nftables|iptables|nearside, cache off|nearside, as a holder|Plain routing";
const COLUMNS: [Role; 6] = [
    Role::Balance(Balancer::Nearside),
    Role::Balance(Balancer::Nftables),
    Role::Balance(Balancer::Iptables),
    Role::Uncached,
    Role::Hold,
    Role::Route,
];

pub fn measure(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    cluster.grow_to(100);
    let balancers = effort.balancers.iter().copied().map(Role::Balance);
    let roles =
        [Role::Drop, Role::Route, Role::Uncached].into_iter().chain(balancers).chain([Role::Hold]);
    let wires = Vec::from_iter(roles.map(|role| Wire::new(cluster, role)));
    // Only UDP is sent through the holder of a pool's address. UDP costs the holder more than TCP,
    // because the holder records each UDP flow.
    let without_holder = &wires[..wires.len() - 1];
    without_holder.last().unwrap().contender.settle();
    let rounds = effort.rounds.div_ceil(5).max(3);
    // A sender that had to share its processor could not keep the flows busy.
    let usual_priority = getpriority_process(None).unwrap();
    setpriority_process(None, SENDER_PRIORITY).unwrap();
    for (measure, limit, wires, race) in [
        (
            "A packet of a busy UDP flow",
            MAX_PACKET_RATIO,
            &wires[..],
            race::<BusyUdp> as fn(&[Wire], usize) -> Race,
        ),
        ("A packet of a busy TCP connection", MAX_PACKET_RATIO, without_holder, race::<BusyTcp>),
        ("A new NodePort connection", 1.0, without_holder, race::<NewConnections>),
    ] {
        race(wires, rounds).report((measure, cluster.services()), limit, report);
    }
    setpriority_process(None, usual_priority).unwrap();
}

struct Race {
    costs: Vec<Cost>,
    /// The packets per second of each busy flow, as the median over the rounds.
    rate: Option<Figure>,
}

/// One role's cost for one packet or one connection, in seconds.
struct Cost {
    role: Role,
    /// The cost in each round, including `process`.
    total: Vec<f64>,
    /// The CPU time of the balancer's process, averaged over all rounds.
    process: f64,
    /// The share of the packets that the node's IP stack forwarded.
    in_the_stack: f64,
}

struct Round {
    turns: u32,
    elapsed: Duration,
    /// The total time of each wire.
    times: Vec<Duration>,
}

/// Runs the load on all wires in shuffled turns. The first wire must be the one that drops
/// everything.
fn race<L: Load>(wires: &[Wire], rounds: usize) -> Race {
    let mut loads = Vec::from_iter(wires.iter().map(L::open));
    let mut random = Rng::with_seed(1);
    let mut run_round = || {
        let (started, mut order) = (Instant::now(), Vec::from_iter(0..wires.len()));
        let (mut turns, mut times) = (0, vec![Duration::ZERO; wires.len()]);
        while started.elapsed() < ROUND || (!L::IS_BUSY && turns < TURNS_UNTIL_PORT_REUSE) {
            random.shuffle(&mut order);
            order.iter().for_each(|&index| times[index] += loads[index].turn(&wires[index]));
            turns += 1;
        }
        Round { turns, elapsed: started.elapsed(), times }
    };
    (0..if L::IS_BUSY { WARMING_ROUNDS } else { 1 }).for_each(|_| drop(run_round()));

    let counts = |wire: &Wire| {
        [wire.contender.cpu(), wire.contender.node.statistic("Ip", "ForwDatagrams") as f64]
    };
    let before = Vec::from_iter(wires.iter().map(counts));
    let rounds = Vec::from_iter((0..rounds).map(|_| run_round()));
    let turns = f64::from(rounds.iter().map(|round| round.turns).sum::<u32>());
    let costs = Vec::from_iter(wires.iter().enumerate().skip(1).map(|(index, wire)| {
        let after = counts(wire);
        let [cpu, forwarded] = [0, 1].map(|count| (after[count] - before[index][count]) / turns);
        let process = cpu / L::PER_TURN as f64;
        let total = rounds.iter().map(|round| {
            let excess = round.times[index].as_secs_f64() - round.times[0].as_secs_f64();
            excess / f64::from(round.turns) / L::PER_TURN as f64 + process
        });
        let in_the_stack = forwarded / L::PACKETS_PER_TURN as f64;
        Cost { role: wire.role, total: total.collect(), process, in_the_stack }
    }));
    loads.into_iter().zip(wires).for_each(|(load, wire)| load.verify(wire));

    let rates = Vec::from_iter(rounds.iter().map(|round| {
        f64::from(round.turns) * PACKETS_PER_FLOW as f64 / round.elapsed.as_secs_f64()
    }));
    if L::IS_BUSY && rates.iter().any(|&rate| rate < BUSY_RATE) {
        eprintln!(
            "  The machine was too slow to keep the flows busy: {rates:.0?} packets a second"
        );
    }
    Race { costs, rate: L::IS_BUSY.then(|| Figure::median(rates)) }
}

impl Race {
    fn report(&self, (measure, services): (&str, u32), limit: f64, report: &mut Report) {
        let mut add_row = |name: &str, cell: &dyn Fn(&Cost) -> String| {
            let cost_of = |role| self.costs.iter().find(|cost| cost.role == role);
            let cells = COLUMNS.map(|role| cost_of(role).map(cell).unwrap_or_default());
            report.packets.push([&[name.into()], &cells[..]].concat());
        };
        let total = |cost: &Cost| Figure::median(cost.total.clone());
        add_row(measure, &|cost| total(cost).show(Unit::Nanoseconds));
        add_row("… of which the balancer's process", &|cost| {
            Unit::Nanoseconds.show(cost.process)
        });
        add_row("… packets through the stack", &|cost| Unit::Percent.show(cost.in_the_stack));
        if let Some(rate) = self.rate {
            add_row("… packets a second in each flow", &|_| rate.show(Unit::Count));
        }

        let balanced = self.costs.iter().filter(|cost| matches!(cost.role, Role::Balance(_)));
        let kube_proxies = balanced.clone().skip(1);
        if let Some(better) = kube_proxies.min_by(|a, b| total(a).value.total_cmp(&total(b).value))
        {
            let ratio = |cost: &Cost| {
                Figure::median(cost.total.iter().zip(&better.total).map(|(own, base)| own / base))
            };
            let measure = format!("{measure}, to the better kube-proxy");
            report.add(
                (&measure, services),
                Unit::Ratio,
                balanced.clone().map(ratio),
                Some(Target::AtMost(limit)),
            );
            if let Some(holder) = self.costs.iter().find(|cost| cost.role == Role::Hold) {
                let ratios = [holder].into_iter().chain(balanced.skip(1)).map(ratio);
                let measure =
                    "A packet at the holder of a pool's address, to the better kube-proxy";
                report.add(
                    (measure, services),
                    Unit::Ratio,
                    ratios,
                    Some(Target::AtMost(MAX_HOLDER_RATIO)),
                );
            }
        }
    }
}
