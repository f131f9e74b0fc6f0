//! A backend that is shutting down keeps its UDP flows for as long as it serves.

use std::{net::SocketAddr, thread, time::Duration};

use nearside_lab::{Host, Udp, at};
use serde_json::{Value, json};

use super::{Cache, Edge, is_served};
use crate::{VIP, VIP6};

cold_and_warm!(udp_flows_on_the_packet_path_stay_with_a_terminating_backend_while_it_serves);

/// Lists the local pod as terminating, and the remote one as ready.
fn terminate_the_local_pod(edge: &Edge, is_serving: bool) {
    let pods = [&edge.local, &edge.remote];
    for slice in [edge.service.slice(&pods), edge.service.slice6(&pods)] {
        let mut slice = Value::from(slice);
        slice["endpoints"][0]["conditions"] =
            json!({ "ready": false, "serving": is_serving, "terminating": true });
        edge.site.apply(slice);
    }
}

/// Opens a flow from each client with `open`, and checks that it stays with a terminating backend
/// until that backend stops serving.
fn stay_and_then_move(
    edge: &Edge,
    cache: Cache,
    clients: &[(&Host, SocketAddr)],
    open: fn(&Host, SocketAddr) -> Udp,
) {
    let new_flows_reach = |backend| {
        clients.iter().for_each(|&(client, frontend)| is_served(client, frontend, &[backend]));
    };
    edge.apply_with_backends(&edge.service, &[&edge.local]);
    new_flows_reach(&edge.local);
    let flows = Vec::from_iter(clients.iter().map(|&(client, to)| (open(client, to), to)));
    let ask = |socket: &Udp, to| {
        if socket.peer_addr().is_ok() { socket.ask() } else { socket.ask_at(to) }
    };
    let all_hear = |name: &str| {
        for (socket, to) in &flows {
            assert_eq!(ask(socket, *to).unwrap(), (name.into(), *to), "{:?}", socket.local_addr());
        }
    };
    cache.prepare(&edge.n1, || all_hear("local"));

    terminate_the_local_pod(edge, true);
    new_flows_reach(&edge.remote);
    // The agent moves flows some time after it updates the frontend, so one check would not be
    // enough.
    for _ in 0..12 {
        all_hear("local");
        thread::sleep(Duration::from_millis(100));
    }
    cache.prepare(&edge.n1, || all_hear("local"));

    terminate_the_local_pod(edge, false);
    for (socket, to) in &flows {
        socket.wait_for_answer(Some("remote"), |socket| ask(socket, *to));
    }
    cache.prepare(&edge.n1, || all_hear("remote"));
}

fn udp_flows_on_the_packet_path_stay_with_a_terminating_backend_while_it_serves(cache: Cache) {
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    let from_outside = edge.node_ports().map(|frontend| (&*edge.outside, frontend));
    let from_a_pod = [VIP, VIP6].map(|frontend| (&unhooked, at(frontend)));
    stay_and_then_move(&edge, cache, &[from_outside, from_a_pod].concat(), Host::connect_udp);
}

fn on_the_socket_path(open: fn(&Host, SocketAddr) -> Udp) {
    let edge = Edge::new();
    let pod = edge.n1.pod("pod");
    let clients =
        [&pod, &*edge.n1].map(|client| [VIP, VIP6].map(|frontend| (client, at(frontend))));
    stay_and_then_move(&edge, Cache::Cold, &clients.concat(), open);
}

#[test]
fn connected_udp_sockets_stay_with_a_terminating_backend_while_it_serves() {
    on_the_socket_path(Host::connect_udp);
}

#[test]
fn unconnected_udp_sockets_stay_with_a_terminating_backend_while_it_serves() {
    on_the_socket_path(Host::udp);
}
