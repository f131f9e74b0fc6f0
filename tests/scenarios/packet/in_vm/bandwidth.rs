//! The CNI `bandwidth` plugin, which puts qdiscs of its own on a pod's device.
//!
//! Before Linux 6.6, the plugin's ingress qdisc and the `clsact` that TC programs need exclude each
//! other.

use nearside_lab::{Host, Node, Runtime, at, eventually, lacks_tcx, output};
use serde_json::{Value, json};

use crate::packet::{Edge, busy};
use crate::{TARGET_PORT, VIP, VIP6};

/// Returns the packet counts of the tbf qdisc toward the pod, the tbf qdisc from the pod, and the
/// ifb device that holds the second.
fn shaped_packets(node: &Node) -> [u64; 3] {
    let list = |program, words: &str| -> Vec<Value> {
        serde_json::from_str(&output(node.command(program).args(words.split(' ')))).unwrap()
    };
    let (links, qdiscs) = (list("ip", "-j -s -d link show"), list("tc", "-j -s qdisc show"));
    let ifb = links.iter().find(|link| link["linkinfo"]["info_kind"] == "ifb").expect("an ifb");
    let tbf = |is_on_ifb: bool| {
        let is_it =
            |qdisc: &&Value| qdisc["kind"] == "tbf" && (qdisc["dev"] == ifb["ifname"]) == is_on_ifb;
        &qdiscs.iter().find(is_it).expect("a tbf qdisc")["packets"]
    };
    [tbf(false), tbf(true), &ifb["stats64"]["tx"]["packets"]].map(|count| count.as_u64().unwrap())
}

#[test]
fn a_pod_with_bandwidth_limits_starts_and_is_served_and_no_packet_escapes_its_limits() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let (rate, burst) = (100_000_000, 10_000_000);
    let limits = json!({
        "type": "bandwidth",
        "ingressRate": rate, "ingressBurst": burst, "egressRate": rate, "egressBurst": burst,
    });
    let (limited, result) = edge.n1.half_plugged_pod("limited", &json!({ "type": "ptp" }));
    let unhooked = edge.site.unhooked(&limited);
    // Let the agent attach to the new device before the plugin runs, which is the harder order.
    unhooked.reaches(at(VIP), &["remote"]);
    crate::tools::json(&edge.n1, "status");
    edge.n1.run_cni_plugin(&limited, limits, result);
    let _server = limited.serve(TARGET_PORT);

    for (client, frontends, backend) in [
        (&unhooked, [VIP, VIP6].map(at), &edge.remote),
        (&*edge.outside, edge.node_ports(), &limited),
    ] {
        edge.set_backend(backend);
        for frontend in frontends {
            for flow in busy::open(client, frontend, backend) {
                let before = shaped_packets(&edge.n1);
                let exchanges = busy::keep_busy(&[flow]);
                let after = shaped_packets(&edge.n1);
                let shaped = [0, 1, 2].map(|index| after[index] - before[index]);
                assert!(
                    shaped.iter().all(|&packets| packets >= exchanges),
                    "{shaped:?} packets were shaped in {exchanges} exchanges of {} at {frontend}",
                    client.name
                );
            }
        }
    }
}

/// Without the runtime's report, devices would get their programs in the order of their creation.
#[test]
fn a_pod_that_the_runtime_reports_gets_its_programs_before_an_older_pod_that_it_does_not() {
    let mut edge = Edge::new();
    let runtime = Runtime::start(edge.site.file("runtime.sock"));
    edge.n1.start_agent(&["--runtime-socket", runtime.socket().to_str().unwrap()]);
    let device_of = |pod: &Host| {
        let route =
            output(edge.n1.command("ip").args(["-j", "route", "get", &pod.ipv4.to_string()]));
        serde_json::from_str::<Value>(&route).unwrap()[0]["dev"].clone()
    };
    let mut attempts = 0..;
    // On a slow machine the older pod's wait can run out first, and then the scenario tries again.
    eventually("programs on the reported pod's device first", || {
        let attempt = attempts.next().unwrap();
        let pods = ["older", "newer"]
            .map(|name| edge.n1.cni_pod(&format!("{name}-{attempt}"), &[json!({ "type": "ptp" })]));
        runtime.set_pods([(pods[1].name.clone(), pods[1].ipv4.into())]);
        let [older, newer] = pods.each_ref().map(device_of);
        let attached = eventually("programs on the reported pod's device", || {
            let status = crate::tools::json(&edge.n1, "status");
            let attached = status["agent"]["devices"].as_array().unwrap().clone();
            if attached.contains(&newer) { Ok(attached) } else { Err(attached) }
        });
        // With TCX, no device waits.
        if attached.contains(&older) != lacks_tcx() { Ok(()) } else { Err(attached) }
    });
}
