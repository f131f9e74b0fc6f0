//! No request may fail or reach the wrong Service while backends change constantly.

use std::{
    collections::BTreeSet,
    thread,
    time::{Duration, Instant},
};

use nearside_lab::{Host, Service, Site, at};
use serde_json::json;

const CHANGE_INTERVAL: Duration = Duration::from_millis(50);

#[test]
fn no_request_fails_or_reaches_another_service_while_backends_churn() {
    ask_while_backends_churn(25_000);
}

#[test]
#[ignore = "long"]
fn none_of_100_000_requests_fails_or_reaches_another_service_while_backends_churn() {
    ask_while_backends_churn(100_000);
}

/// Scenarios that delete and create a Service in quick succession depend on this.
#[test]
fn the_lab_creates_a_service_at_an_address_that_the_api_server_has_leaked() {
    let site = Site::with_api_server();
    let (addresses, address) = ("/apis/networking.k8s.io/v1/ipaddresses", "10.96.0.83");
    // Without the allocator's labels, the API server never frees this address by itself.
    let leaked = json!({
        "metadata": { "name": address },
        "spec": { "parentRef": { "resource": "services", "namespace": "default", "name": "gone" } },
    });
    site.api_server().request("POST", addresses, leaked.to_string()).unwrap();

    site.apply(&Service::new("third", address).tcp(80, 80));
    let allocation = site.api_server().get(&format!("{addresses}/{address}")).unwrap();
    assert_eq!(allocation["spec"]["parentRef"]["name"], "third");
}

fn ask_while_backends_churn(requests: usize) {
    let site = Site::with_api_server();
    let nodes = ["n1", "n2"].map(|name| site.node(name, "site"));
    let names = ["first", "second"];
    let services = [0, 1].map(|index| {
        Service::new(names[index], &format!("10.96.0.{}", 81 + index))
            .tcp(12345 + index as u16, 80)
            .udp(12345 + index as u16, 80)
    });
    let frontends = [at("10.96.0.81:12345"), at("10.96.0.82:12346")];
    // The one permanent backend is the node itself, like a hostNetwork pod. The other backends are
    // too many to fit inline in a frontend's entry, so changes race with both ways of picking one.
    let extras =
        names.map(|name| Vec::from_iter((0..7).map(|i| nodes[i % 2].pod(&format!("{name}-{i}")))));
    let mut servers = Vec::new();
    for index in 0..2 {
        for backend in extras[index].iter().chain([&*nodes[index]]) {
            servers.push(backend.serve_as(80, &format!("{} at {}", names[index], backend.name)));
        }
        site.apply(&services[index]);
        site.apply(services[index].slice(&[&nodes[index]]));
    }
    let (third, third_pod) =
        (Service::new("third", "10.96.0.83").tcp(12347, 80), nodes[0].pod("third"));
    servers.push(third_pod.serve(80));
    let pods = [nodes[0].pod("client-1"), nodes[1].pod("client-2")];
    let clients: [&Host; 4] = [&pods[0], &pods[1], &nodes[0], &nodes[1]];
    for client in clients {
        client.reaches(frontends[0], &["first at n1"]);
        client.reaches(frontends[1], &["second at n2"]);
    }

    let ask = |client: &Host| {
        let mut answers = BTreeSet::new();
        let socket = client.udp(frontends[0]);
        for request in 0..requests / clients.len() {
            let index = request % 2;
            if request % 9 == 0 {
                let (answer, sender) =
                    socket.ask_at(frontends[index]).expect("no datagram is lost");
                assert!(answer.starts_with(names[index]) && sender == frontends[index], "{answer}");
            }
            let answer = client.ask(frontends[index]).expect("no request fails");
            assert!(answer.starts_with(names[index]), "{answer} answered for {}", names[index]);
            answers.insert(answer);
        }
        answers
    };
    let mut random = fastrand::Rng::with_seed(2);
    let mut change = |tick: u32| {
        for index in 0..2 {
            let some = extras[index].iter().filter(|_| random.bool());
            let backends: Vec<&Host> = some.chain([&*nodes[index]]).collect();
            site.apply(services[index].slice(&backends));
        }
        if tick.is_multiple_of(2) {
            site.apply(&third);
            site.apply(third.slice(&[&third_pod]));
        } else {
            site.delete(&third);
            site.delete(third.slice(&[]));
        }
    };
    thread::scope(|scope| {
        let askers = clients.map(|client| scope.spawn(|| ask(client)));
        let (started, mut ticks) = (Instant::now(), 0);
        while !askers.iter().all(|asker| asker.is_finished()) {
            change(ticks);
            ticks += 1;
            thread::sleep((CHANGE_INTERVAL * ticks).saturating_sub(started.elapsed()));
        }
        println!("{ticks} rounds of changes in {:.1?}", started.elapsed());
        for asker in askers {
            assert_eq!(asker.join().unwrap().len(), 16, "each client met every backend");
        }
    });
}
