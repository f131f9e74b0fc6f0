//! Measures a site of 100 Services that has very many endpoints or very many Nodes.

use nearside_lab::fleet;
use serde_json::Value;

use super::{
    Effort,
    cluster::{Cluster, in_parallel},
    figure::{Figure, Unit, count},
    lifecycle::Contenders,
    race::race,
    report::{Report, Target},
    shape::{self, endpoint, frontend},
};

const SERVICES: u32 = 100;
const ENDPOINTS: u32 = 5_000;
/// The EndpointSlice controller puts this many endpoints in a slice by default.
const SLICE_SIZE: u32 = 100;
const WIDE_SERVICE: u32 = 40_000;
const POOL: &str = "fleet";

pub fn measure(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    cluster.grow_to(SERVICES);
    many_endpoints(cluster, effort, report);
    many_nodes(cluster, effort, report);
}

fn many_endpoints(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    let (site, service) = (&cluster.site, shape::plain_service(WIDE_SERVICE));
    let slice = |number: u32, size: u32| {
        let first = number * SLICE_SIZE;
        let mut slice = shape::slice(&service, first..first + size);
        slice["metadata"]["name"] = format!("wide-{number}").into();
        slice
    };
    let slices =
        Vec::from_iter((0..ENDPOINTS / SLICE_SIZE).map(|number| slice(number, SLICE_SIZE)));
    site.apply(&service);
    slices.iter().for_each(|slice| site.apply(slice.clone()));

    let mut contenders = Contenders::new(cluster, effort);
    let costs = contenders.start_in_turn(|contender, start| {
        // One endpoint leaves, and comes back.
        let sizes = [SLICE_SIZE - 1, SLICE_SIZE].into_iter();
        let cpu =
            Figure::median(sizes.map(|size| contender.cpu_for(|| site.apply(slice(0, size)))));
        [start.into(), contender.memory()[0].into(), cpu]
    });
    let case = format!("One Service has {} endpoints", count(ENDPOINTS));
    add_costs(report, &case, &costs, None);
    let samples = race(&contenders.0, effort.rounds, |contender, random| {
        contender.backend.connects(&contender.client, || match contender.balancer {
            Some(_) => frontend(WIDE_SERVICE),
            None => endpoint(random.u32(..ENDPOINTS)),
        })
    });
    report.add_race((&format!("{case}: TCP connect"), SERVICES), &samples, None);
    slices.into_iter().chain([Value::from(&service)]).for_each(|object| site.delete(object));
}

/// All Nodes are in nearside's pool and a Service asks for the pool tier, so nearside must watch
/// them all.
fn many_nodes(cluster: &Cluster, effort: &Effort, report: &mut Report) {
    in_parallel(0..effort.nodes as u32, |number| {
        let mut node = fleet::node(number as usize, 0);
        node["metadata"]["labels"]["nearside/pool"] = POOL.into();
        cluster.create("/api/v1/nodes", &node);
    });
    let service = shape::plain_service(WIDE_SERVICE).annotated("nearside/locality", "pool,any");
    cluster.site.apply(&service);
    let mut contenders = Contenders::new(cluster, effort);
    contenders.nearside().join(POOL);
    let costs = contenders
        .start_in_turn(|contender, start| [start, contender.memory()[0]].map(Figure::from));
    add_costs(
        report,
        &format!("{} Nodes", count(effort.nodes as u32)),
        &costs,
        Some(Target::Fraction(1)),
    );
    cluster.site.delete(&service);
}

fn add_costs<const N: usize>(
    report: &mut Report,
    case: &str,
    costs: &[[Figure; N]],
    start_target: Option<Target>,
) {
    let measures = [
        ("start", Unit::Seconds),
        ("resident memory", Unit::Mebibytes),
        ("CPU for a change of one", Unit::Seconds),
    ];
    for (index, (measure, unit)) in measures.into_iter().take(N).enumerate() {
        let figures = costs.iter().map(|costs| costs[index]);
        report.add(
            (&format!("{case}: {measure}"), SERVICES),
            unit,
            figures,
            start_target.filter(|_| index == 0),
        );
    }
}
