//! The backends of an unreachable node or site are ejected together, and a network policy is not
//! mistaken for such an outage.

use std::{net::SocketAddr, thread, time::Duration};

use nearside_lab::{Host, Node, Service, at, eventually, eventually_eq};
use serde_json::{Value, json};

use super::{assert_explains, json, probes_sent};
use crate::{TARGET_PORT, VIP, packet::Edge};

const CLIENT_TIMEOUT: Duration = Duration::from_millis(300);
const FAR_ENDPOINTS: usize = 30;

fn anywhere(name: &str, ip: &str) -> Service {
    Service::new(name, ip).tcp(80, TARGET_PORT).annotated("nearside/locality", "any")
}

fn ask(client: &Host, frontend: SocketAddr) -> Option<String> {
    client.connect_within(frontend, CLIENT_TIMEOUT).ok()?.ask().ok()
}

fn ejected(node: &Node) -> usize {
    json(node, "status")["agent"]["ejected"].as_array().unwrap().len()
}

/// Lists `local` and [`FAR_ENDPOINTS`] addresses of the pod `remote`, each as if on a node of its
/// own.
fn list_far_endpoints(edge: &Edge, service: &Service) {
    let mut slice = Value::from(service.slice(&[&edge.local]));
    let endpoints = (1..=FAR_ENDPOINTS).map(|n| json!({ "addresses": [format!("10.244.2.{}", 100 + n)], "nodeName": format!("far-{n}") }));
    slice["endpoints"].as_array_mut().unwrap().extend(endpoints);
    edge.remote.ip("route add local 10.244.2.0/24 dev lo\nroute add throw 10.244.2.1 table local");
    edge.n2.ip(&format!("route add 10.244.2.0/24 via {} dev pod2 onlink", edge.remote.ipv4));
    edge.site.apply(service);
    edge.site.apply(slice);
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 1 + FAR_ENDPOINTS);
}

#[test]
fn thirty_unreachable_endpoints_are_left_together_and_only_probes_try_them_again() {
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    list_far_endpoints(&edge, &anywhere("s", "10.96.0.80"));
    edge.n2.set_silent(true);

    // One client's failure is enough to find the whole outage.
    eventually("a failure", || ask(&pod, at(VIP)).map_or(Ok(()), Err));
    eventually_eq(|| ejected(&edge.n1), FAR_ENDPOINTS);
    assert_explains(
        &edge.n1,
        VIP,
        "(TCP connect) got no answer, like another backend of its Service",
    );
    let before = probes_sent(&edge.n1);
    while probes_sent(&edge.n1) < before + 4 * FAR_ENDPOINTS as u64 {
        assert_eq!(pod.ask(at(VIP)).unwrap(), "local");
        thread::sleep(CLIENT_TIMEOUT / 10);
    }

    edge.n2.set_silent(false);
    edge.n1.wait_for_backends(&format!("{VIP}/6"), 1 + FAR_ENDPOINTS);
    (0..100).for_each(|_| drop(pod.ask(at(VIP)).unwrap()));
}

#[test]
fn an_unreachable_node_is_left_by_every_service_and_a_dead_pod_by_its_own_only() {
    let mut edge = Edge::new();
    let (pod, neighbour) = (edge.n1.pod("pod"), edge.n2.pod("neighbour"));
    let _server = neighbour.serve(TARGET_PORT);
    for (service, far) in
        [(anywhere("s", "10.96.0.80"), &edge.remote), (anywhere("other", "10.96.0.81"), &neighbour)]
    {
        edge.site.apply(&service);
        edge.site.apply(service.slice(&[&edge.local, far]));
    }
    ["80", "81"]
        .iter()
        .for_each(|host| edge.n1.wait_for_backends(&format!("10.96.0.{host}:80/6"), 2));

    edge.remote.set_silent(true);
    pod.reaches(at(VIP), &["local"]);
    eventually("a probe of the neighbour", || {
        (neighbour.statistic("Tcp", "InSegs") > 0).then_some(()).ok_or(())
    });
    edge.remote.set_silent(false);
    pod.reaches(at(VIP), &["local", "remote"]);
    assert!(!edge.n1.agent().log().contains(&neighbour.ipv4.to_string()));

    // Restart the agent, so that it has no recent probe of the neighbour to rely on.
    edge.n1.start_agent(&[]);
    edge.n2.set_silent(true);
    pod.reaches(at(VIP), &["local"]);
    edge.n1.wait_for_backends("10.96.0.81:80/6", 1);
    assert_explains(&edge.n1, "other", "like another backend on its node");
    edge.n2.set_silent(false);
    pod.reaches(at("10.96.0.81:80"), &["local", "neighbour"]);
}

#[test]
fn a_policy_that_blocks_probes_does_not_make_one_dead_backend_look_like_an_outage() {
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    list_far_endpoints(&edge, &anywhere("s", "10.96.0.80"));
    edge.n2.nft(&format!(
        "add table ip guard
        add chain ip guard forward {{ type filter hook forward priority 0; }}
        add rule ip guard forward ip saddr {} drop",
        edge.n1.ipv4
    ));
    let succeed = |count| {
        for _ in 0..count {
            pod.ask(at(VIP)).unwrap();
            thread::sleep(CLIENT_TIMEOUT / 30);
        }
    };
    succeed(300);

    edge.n2.nft("add rule ip guard forward ip daddr 10.244.2.101 drop");
    eventually("the dead backend out", || {
        ask(&pod, at(VIP));
        edge.n1.agent().log().contains("10.244.2.101:8080/TCP is out").then_some(()).ok_or(())
    });
    // No probe can see the backend recover, so the agent lets clients try it again.
    edge.n1.wait_for_log(&["10.244.2.101:8080/TCP is back"]);
    assert_eq!(edge.n1.agent().log().matches(" is out").count(), 1);
}

#[test]
fn a_silent_remote_udp_server_is_ejected_with_the_help_of_a_tcp_port_that_no_client_uses() {
    let edge = Edge::new();
    let (pod, spare) = (edge.n1.pod("pod"), edge.n2.pod("spare"));
    let _server = spare.serve(TARGET_PORT);
    edge.set_backend(&edge.remote);
    let session = pod.connect_udp(at(VIP));
    session.wait_for_answer(Some("remote"), |socket| socket.ask());
    eventually_eq(|| probes_sent(&edge.n1), 1);
    edge.site.apply(edge.service.slice(&[&edge.remote, &spare]));
    edge.n1.wait_for_backends(&format!("{VIP}/17"), 2);
    edge.remote.set_silent(true);
    session.wait_for_answer(Some("spare"), |socket| socket.ask());
}
