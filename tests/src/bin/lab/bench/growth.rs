//! Measures how the agent's work grows when one thing about a site becomes ten times as large.

use std::fs;

use nearside_lab::{Node, Service, Site, eventually, nth_ip};
use serde_json::{Value, json};

use super::{
    Effort,
    contender::{cpu_of, settle},
    figure::{Figure, Unit, count},
    report::Report,
};

/// The EndpointSlice controller puts this many endpoints in a slice by default.
const SLICE_SIZE: usize = 100;

struct Case {
    name: &'static str,
    smaller_size: u32,
    objects_in_a_file: usize,
    objects: fn(u32) -> Vec<Value>,
}

const CASES: [Case; 6] = [
    Case { name: "Services", smaller_size: 1_000, objects_in_a_file: 200, objects: services },
    Case { name: "Ports of one Service", smaller_size: 100, objects_in_a_file: 1, objects: ports },
    Case {
        name: "Addresses of one Service",
        smaller_size: 200,
        objects_in_a_file: 1,
        objects: addresses,
    },
    Case {
        name: "Endpoints of one Service",
        smaller_size: 5_000,
        objects_in_a_file: 10,
        objects: endpoints,
    },
    Case { name: "Nodes", smaller_size: 500, objects_in_a_file: 200, objects: nodes },
    Case { name: "Files", smaller_size: 400, objects_in_a_file: 1, objects: |n| services(n / 2) },
];

pub fn measure(effort: &Effort, report: &mut Report) {
    let site = Site::with_manifests();
    let mut node = site.node("n1", "site");
    for case in &CASES {
        let sizes = [case.smaller_size, 10 * case.smaller_size];
        let [smaller, larger] = sizes.map(|size| {
            let trials =
                Vec::from_iter((0..effort.changes).map(|_| cost(&site, &mut node, case, size)));
            [0, 1].map(|measure| Figure::median(trials.iter().map(|trial| trial[measure])).value)
        });
        let mut row = vec![case.name.into(), sizes.map(count).join(", ")];
        for (measure, unit) in [Unit::Seconds, Unit::Mebibytes].into_iter().enumerate() {
            let figures = [smaller[measure], larger[measure]];
            row.push(figures.map(|figure| unit.show(figure)).join(", "));
            row.push(format!("{:.1}×", figures[1] / figures[0]));
        }
        eprintln!("  {}", row.join("; "));
        report.growth.push(row);
    }
}

/// Moves a case's manifests into the folder that an idle agent watches. Returns the CPU seconds
/// until the agent is idle again, and by how many MiB its peak memory exceeds its memory before.
fn cost(site: &Site, node: &mut Node, case: &Case, size: u32) -> [f64; 2] {
    let (draft, folder) = (site.file("draft"), site.manifests().join("case"));
    fs::create_dir(&draft).unwrap();
    for (number, items) in (case.objects)(size).chunks(case.objects_in_a_file).enumerate() {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        fs::write(draft.join(format!("{number}.json")), list.to_string()).unwrap();
    }
    node.wipe_datapath();
    fs::remove_dir_all(node.state_dir()).unwrap();
    node.start_agent(&[]);
    settle(node);
    // Writing 5 resets the peak to the current value.
    fs::write(format!("/proc/{}/clear_refs", node.agent().pid()), "5").unwrap();
    let before = [cpu_of(node), node.agent_memory("VmRSS")];
    fs::rename(draft, &folder).unwrap();
    settle(node);
    let cost = [cpu_of(node) - before[0], node.agent_memory("VmHWM") - before[1]];
    eventually("the case be served", || node.dump("frontends").pop().ok_or(()));
    let log = node.agent().log();
    assert!(!log.contains("ERROR"), "the agent has not taken all of {}: {log}", case.name);
    drop(node.take_agent());
    fs::remove_dir_all(folder).unwrap();
    cost
}

fn service(number: u32) -> Service {
    Service::new(&format!("s{number}"), &nth_ip([10, 97, 0, 1], number).to_string())
}

/// Returns the Service and its slices. Endpoint N is on the Node `node-N`.
fn with_endpoints(service: &Service, numbers: std::ops::Range<u32>) -> Vec<Value> {
    let endpoint =
        |n| json!({ "addresses": [nth_ip([10, 64, 0, 1], n)], "nodeName": format!("node-{n}") });
    let endpoints = Vec::from_iter(numbers.clone().map(endpoint));
    let slices = endpoints.chunks(SLICE_SIZE).enumerate().map(|(number, endpoints)| {
        let mut slice =
            Value::from(service.slice(&[]).named(&format!("from-{}-{number}", numbers.start)));
        slice["endpoints"] = endpoints.into();
        slice
    });
    [service.into()].into_iter().chain(slices).collect()
}

fn services(count: u32) -> Vec<Value> {
    (0..count).flat_map(|n| with_endpoints(&service(n).tcp(80, 8080), 3 * n..3 * n + 3)).collect()
}

fn ports(count: u32) -> Vec<Value> {
    let service = (1..=count as u16).fold(service(0), |service, port| service.tcp(port, port));
    with_endpoints(&service, 0..10)
}

/// Each address is a node that runs one of the endpoints, as with k3s's ServiceLB.
fn addresses(count: u32) -> Vec<Value> {
    let ingress =
        (0..count).map(|number| json!({ "ip": nth_ip([172, 16, 0, 1], number) })).collect();
    with_endpoints(&service(0).tcp(80, 8080).tcp(443, 8443).balanced(ingress), 0..count)
}

fn endpoints(count: u32) -> Vec<Value> {
    with_endpoints(&service(0).tcp(80, 8080), 0..count)
}

/// Returns a Service that prefers the pool tier and has one endpoint on each of `count` Nodes.
/// The Node objects come after the Service's slices.
fn nodes(count: u32) -> Vec<Value> {
    let service = service(0).tcp(80, 8080).annotated("nearside/locality", "pool,any");
    let node = |number| nearside_lab::node(&format!("node-{number}"), &[("nearside/pool", "site")]);
    with_endpoints(&service, 0..count).into_iter().chain((0..count).map(node)).collect()
}
