//! Restarts and upgrades, including failed ones, under load on both paths.

pub mod from_0_1_0;

use std::{net::SocketAddr, time::Duration};

use nearside_lab::{Host, Lane, Node, Service, at, eventually_eq, nearside, under_load};

use crate::{TARGET_PORT, VIP, VIP6, packet::Edge};

/// Works like [`Edge::set_backend`], but waits by sending traffic, since the maps of another
/// release have another layout.
#[track_caller]
fn set_backend(edge: &Edge, backend: &Host) {
    edge.site.apply(edge.service.slice(&[backend]));
    edge.site.apply(edge.service.slice6(&[backend]));
    for (vip, node_port) in [VIP, VIP6].into_iter().zip(edge.node_ports()) {
        wait_for_answers(&edge.n1, at(vip), &backend.name);
        wait_for_answers(&edge.outside, node_port, &backend.name);
    }
}

#[track_caller]
fn wait_for_answers(client: &Host, frontend: SocketAddr, backend: &str) {
    let ask = || client.transient_udp(frontend, Duration::from_millis(300)).ask_at(frontend);
    eventually_eq(|| ask().ok().map(|(name, _)| name), Some(backend.into()));
    client.reaches(frontend, &[backend]);
}

/// Runs `work` under load to a local and a remote backend, from a pod on each path and from
/// outside.
fn with_traffic(edge: &mut Edge, work: impl FnOnce(&mut Node)) {
    set_backend(edge, &edge.remote);
    let near = Service::new("near", "10.96.0.81")
        .tcp(80, TARGET_PORT)
        .udp(80, TARGET_PORT)
        .node_port(30_081);
    edge.site.apply(&near);
    edge.site.apply(near.slice(&[&edge.local]));
    let near_port = (edge.n1.ipv4, 30_081).into();
    wait_for_answers(&edge.outside, near_port, "local");
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    unhooked.reaches(at(VIP6), &["remote"]);
    let lanes = [
        Lane::steady(&pod, at(VIP), "remote"),
        Lane::steady(&unhooked, at(VIP6), "remote"),
        Lane::steady(&edge.outside, edge.node_ports()[0], "remote"),
        Lane::steady(&edge.outside, near_port, "local"),
        Lane::steady(&edge.outside, edge.node_ports()[1], "remote"),
    ];
    under_load(&lanes, || work(&mut edge.n1));
}

#[test]
fn open_flows_outlive_restarts_that_change_the_maps_and_the_cache() {
    with_traffic(&mut Edge::new(), |node| {
        for flag in ["--max-backends=999", "--flow-cache=false", "--max-frontends=99"] {
            node.start_agent(&[flag]);
        }
    });
}

#[test]
fn clients_keep_their_affinity_through_a_change_of_its_capacity() {
    let mut edge = Edge::new();
    let service = edge.service.clone().with("sessionAffinity", "ClientIP");
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 2);
    let pods: Vec<_> = (0..10).map(|number| edge.n1.pod(&format!("pod-{number}"))).collect();
    let choices = || pods.iter().map(|pod| pod.ask(at(VIP)).unwrap()).collect::<Vec<_>>();
    let before = choices();
    edge.n1.start_agent(&["--max-affinity", "4096"]);
    assert_eq!(choices(), before);
}

/// These scenarios start an agent many times, which is too slow under emulation.
mod on_the_host {
    use super::*;

    /// Starts agents with a rising limit on file descriptors, so that each fails one step later,
    /// until one serves.
    pub fn fail_at_each_step(node: &mut Node) {
        let attempt = |limit: &u32| {
            let mut command = node.with_agent_settings("prlimit");
            command.arg(format!("--nofile={limit}")).arg(nearside()).arg("run");
            command.arg(node.source.0).arg(&node.source.1);
            node.launch_agent(command.arg("--max-backends=99"));
            node.wait_until_serving()
        };
        let enough = (40..200).find(attempt).expect("no agent has served");
        assert!(enough > 45, "too few attempts have failed");
    }

    #[test]
    #[ignore = "long"]
    fn a_restart_that_fails_at_any_step_loses_no_connection() {
        with_traffic(&mut Edge::new(), fail_at_each_step);
    }
}
