//! When the maps are full, Services are admitted by priority and no namespace takes all the room.

use std::{fs, net::Ipv4Addr};

use nearside_lab::{Service, at, eventually_eq};
use serde_json::{Value, json};

use crate::{Stage, TARGET_PORT, VIP, tools};

#[test]
#[ignore = "long"]
fn the_default_limits_hold_over_20_000_ports_and_100_000_endpoints() {
    const SERVICES: u32 = 20_100;
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    drop(stage.node.take_agent());
    let ip = |base: [u8; 4], offset| Ipv4Addr::from_bits(Ipv4Addr::from(base).to_bits() + offset);
    let objects = (0..SERVICES).flat_map(|number| {
        let service = Service::new(&format!("s{number}"), &ip([10, 97, 0, 1], number).to_string())
            .tcp(80, TARGET_PORT);
        let mut slice = Value::from(service.slice(&[]));
        slice["endpoints"] =
            (0..5).map(|i| json!({ "addresses": [ip([10, 64, 0, 1], 5 * number + i)] })).collect();
        [Value::from(&service), slice]
    });
    for (number, items) in objects.collect::<Vec<_>>().chunks(1000).enumerate() {
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": items });
        fs::write(stage.site.manifests().join(format!("{number}.json")), list.to_string()).unwrap();
    }
    stage.node.start_agent(&[]);
    let maps = tools::json(&stage.node, "status")["maps"].take();
    assert_eq!([&maps[0]["used"], &maps[1]["used"]], [SERVICES + 4, 5 * SERVICES + 4]);
    let last = tools::json(&stage.node, &format!("services s{}", SERVICES - 1));
    assert_eq!(
        last["frontends"][0]["backends"][4]["address"],
        ip([10, 64, 0, 0], 5 * SERVICES).to_string()
    );
    stage.site.apply(stage.service.slice(&[&stage.b]));
    stage.client.reaches(at(VIP), &["b"]);
    assert!(!stage.node.agent().log().contains("raise --max"));
}

#[test]
fn an_oversized_service_is_truncated_and_the_log_names_the_flag_to_raise() {
    let mut stage = Stage::new();
    stage.node.start_agent(&["--max-backends", "16"]);
    let pods: Vec<_> = (0..5).map(|index| stage.node.pod(&format!("pod-{index}"))).collect();
    let big = (80..84)
        .fold(Service::new("other/big", "10.96.0.81").created_in(2020), |big, port| {
            big.tcp(port, TARGET_PORT)
        });
    stage.site.apply(&big);
    stage.site.apply(big.slice(&pods.iter().collect::<Vec<_>>()));
    stage.node.wait_for_log(&["Service other/big", "raise --max-backends"]);
    eventually_eq(|| stage.node.dump("backends").len(), 16);

    stage.set_backends(&[&stage.a]);
    eventually_eq(|| stage.node.dump("backends").len(), 16);
    assert_eq!(stage.client.get((stage.node.ipv4, 10_256).into(), "/healthz").unwrap().0, 200);
    stage.site.delete(&stage.service);
    stage.node.wait_for_backends("10.96.0.81:82/6", 5);
}

#[test]
fn full_maps_admit_kube_system_first_and_then_the_oldest_services() {
    let mut stage = Stage::new();
    stage.site.delete(&stage.service);
    stage.node.start_agent(&["--max-frontends", "2"]);
    for (name, host, year, held) in [
        ("a/new", 1, 2024, &[1][..]),
        ("b/newer", 2, 2025, &[1, 2]),
        ("c/old", 3, 2020, &[1, 3]),
        ("kube-system/dns", 4, 2026, &[3, 4]),
    ] {
        stage.site.apply(
            &Service::new(name, &format!("10.96.0.{host}")).tcp(80, TARGET_PORT).created_in(year),
        );
        let held = Vec::from_iter(held.iter().map(|host| format!("10.96.0.{host}:80/6")));
        eventually_eq(|| Vec::from_iter(stage.node.kernel_view().into_keys()), held);
    }
    stage.node.wait_for_log(&["Service a/new", "raise --max-frontends"]);
}

#[test]
fn the_api_service_comes_first_and_an_older_namespace_gets_only_its_share() {
    let mut stage = Stage::new();
    stage.site.delete(&stage.service);
    stage.node.start_agent(&["--max-frontends", "1"]);
    let add = |stage: &Stage, name: &str, host: u8, year| {
        let service =
            Service::new(name, &format!("10.96.0.{host}")).tcp(80, TARGET_PORT).created_in(year);
        stage.site.apply(&service);
        stage.site.apply(service.slice(&[&stage.a, &stage.b]));
    };
    add(&stage, "kube-system/dns", 10, 2020);
    stage.node.wait_for_backends("10.96.0.10:80/6", 2);
    add(&stage, "default/kubernetes", 1, 2026);
    eventually_eq(|| Vec::from_iter(stage.node.kernel_view().into_keys()), ["10.96.0.1:80/6"]);

    (100..120).for_each(|host| add(&stage, &format!("hog/s{host}"), host, 2021));
    add(&stage, "modest/web", 2, 2025);
    for flag in ["--max-frontends=8", "--max-backends=16"] {
        stage.node.start_agent(&[flag]);
        stage.node.wait_for_log(&["Service hog/s119", flag.split('=').next().unwrap()]);
        stage.client.reaches(at("10.96.0.2:80"), &["a", "b"]);
    }
}

#[test]
fn udp_sockets_keep_and_change_backends_in_the_smallest_maps() {
    let mut stage = Stage::new();
    stage.node.start_agent(&["--max-backends", "16"]);
    stage.set_backends(&[&stage.a, &stage.b]);
    let members = || stage.node.dump("members").len();
    eventually_eq(members, 4);
    let frontends = [VIP, crate::VIP6].map(at).repeat(8);
    let sockets = Vec::from_iter(frontends.into_iter().map(|to| (stage.client.udp(to), to)));
    for (socket, to) in &sockets {
        let first = socket.ask_at(*to).unwrap();
        (0..10).for_each(|_| assert_eq!(socket.ask_at(*to).unwrap(), first));
    }
    stage.set_backends(&[&stage.b]);
    sockets.iter().for_each(|(socket, to)| assert_eq!(socket.ask_at(*to).unwrap().0, "b"));
    stage.site.delete(&stage.service);
    eventually_eq(members, 0);
}
