//! Shortcuts, the socket hooks' compact copies of TCP frontends, must change only speed.

use std::{net::SocketAddr, process::Command};

use lb_common::{Address, Protocol, Shortcut};
use nearside_lab::{Lane, Node, Service, at, eventually_eq, output, under_load};
use serde_json::Value;

use crate::{Stage, TARGET_PORT, VIP, tools};

/// Returns the occupied entries of the `shortcuts` map.
fn shortcuts(node: &Node) -> Vec<Value> {
    let mut places = node.dump("shortcuts");
    places.retain(|place| place["value"]["port"] != 0);
    places
}

/// Returns the frontend's connection count as users see it, and how many TCP connections used the
/// `frontends` map instead of a shortcut.
fn connections(node: &Node, frontend: &str) -> (u64, u64) {
    let shown = tools::json(node, &format!("services {frontend}/tcp"));
    let entries = node.dump("frontends");
    let slow = entries.iter().filter(|entry| entry["key"]["protocol"] == 6);
    let slow = slow.map(|entry| entry["value"]["connections"].as_u64().unwrap()).sum();
    let by_tier = shown["frontends"][0]["connections"].as_object().unwrap();
    (by_tier.values().map(|count| count.as_u64().unwrap()).sum(), slow)
}

#[test]
fn shortcuts_follow_each_change_of_a_service() {
    let stage = Stage::new();
    // A real API server adds its own `kubernetes` Service, which must not be counted.
    let is_ours = |place: &Value| place["value"]["port"] == at(VIP).port();
    let count = || shortcuts(&stage.node).into_iter().filter(is_ours).count();
    stage.set_backends(&[&stage.a, &stage.b]);
    assert_eq!(count(), 1, "for TCP over IPv4 alone");
    stage.set_backends(&[&stage.b]);
    stage.set_backends(&[]);
    assert_eq!(count(), 0);
    stage.set_backends(&[&stage.a]);
    assert_eq!(count(), 1);
    stage.site.apply(&stage.service.clone().with("sessionAffinity", "ClientIP"));
    eventually_eq(count, 0);
    stage.site.apply(&stage.service);
    eventually_eq(count, 1);
    stage.site.delete(&stage.service);
    eventually_eq(count, 0);
}

#[test]
fn the_shortcut_table_grows_under_load_and_keeps_its_counts() {
    const PORTS: u16 = 100;
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let add = |name: &str, ip: &str, ports: u16, backend| {
        let service = (1..=ports).fold(Service::new(name, ip), |s, port| s.tcp(port, TARGET_PORT));
        stage.site.apply(&service);
        stage.site.apply(service.slice(&[backend]));
    };
    add("counted", "10.96.0.81", 1, &stage.b);
    eventually_eq(|| shortcuts(&stage.node).len(), 2);
    (0..7).for_each(|_| assert_eq!(stage.client.ask(at("10.96.0.81:1")).unwrap(), "b"));

    let crowd = [("10.96.0.82", &stage.a), ("10.96.0.83", &stage.b)];
    under_load(&[Lane::steady(&stage.client, at(VIP), "a")], || {
        crowd.iter().for_each(|(ip, pod)| add(&format!("to-{}", pod.name), ip, PORTS, pod));
        eventually_eq(|| shortcuts(&stage.node).len(), 2 + 2 * usize::from(PORTS));
    });
    for ((ip, pod), port) in crowd.iter().flat_map(|to| (1..=PORTS).map(move |port| (to, port))) {
        let frontend = SocketAddr::new(ip.parse().unwrap(), port);
        assert_eq!(stage.client.ask(frontend).unwrap(), pod.name, "{frontend}");
    }
    assert_eq!(connections(&stage.node, "10.96.0.81:1").0, 7);

    // A restarted agent must find each shortcut's slot, or it would leave the old backend there.
    stage.node.start_agent(&[]);
    let (_, slow) = connections(&stage.node, "10.96.0.81:1");
    stage.client.ask(at("10.96.0.81:1")).unwrap();
    assert_eq!(connections(&stage.node, "10.96.0.81:1"), (8, slow));
    stage.set_backends(&[&stage.b]);
    assert_eq!(shortcuts(&stage.node).len(), 2 + 2 * usize::from(PORTS));
}

#[test]
fn frontends_that_hash_to_one_shortcut_row_reach_their_own_backends() {
    let stage = Stage::new();
    let is_in_the_first_row = |frontend: &SocketAddr| {
        let frontend = Address::new(frontend.ip(), frontend.port(), Protocol::Tcp);
        Shortcut::place(&frontend, Shortcut::MAX_ROWS - 1, 0) < Shortcut::ROW
    };
    let frontends = (1..=u16::MAX).map(|port| SocketAddr::from(([10, 96, 0, 81], port)));
    let frontends = frontends.filter(is_in_the_first_row).take(Shortcut::ROW as usize + 2);
    let alike = Vec::from_iter(frontends.zip([&stage.a, &stage.b].into_iter().cycle()));
    let services = Vec::from_iter(alike.iter().map(|&(frontend, pod)| {
        let name = format!("s{}", frontend.port());
        let service = Service::new(&name, "10.96.0.81").tcp(frontend.port(), TARGET_PORT);
        stage.site.apply(&service);
        stage.site.apply(service.slice(&[pod]));
        stage.client.reaches(frontend, &[&pod.name]);
        service
    }));
    assert_eq!((alike.len(), shortcuts(&stage.node).len()), (10, 8));
    stage.site.delete(&services[1]);
    eventually_eq(|| shortcuts(&stage.node).len(), 7);
    for (frontend, pod) in [&alike[..1], &alike[2..]].concat() {
        stage.client.reaches(frontend, &[&pod.name]);
    }
}

/// Returns the key and value of each occupied entry, as the hex bytes that `bpftool` takes.
fn save(node: &Node) -> Vec<[Vec<String>; 2]> {
    let mut dump = Command::new("bpftool");
    dump.args(["-j", "map", "dump", "pinned"]).arg(node.pinned_map("shortcuts"));
    let mut places: Vec<Value> = serde_json::from_str(&output(&mut dump)).unwrap();
    places.retain(|place| place["formatted"]["value"]["port"] != 0);
    let words = |bytes: &Value| serde_json::from_value(bytes.clone()).unwrap();
    places.iter().map(|place| [words(&place["key"]), words(&place["value"])]).collect()
}

fn overwrite(node: &Node, key: &[String], value: &[String]) {
    let mut update = Command::new("bpftool");
    update.args(["map", "update", "pinned"]).arg(node.pinned_map("shortcuts"));
    output(update.arg("key").args(key).arg("value").args(value));
}

#[test]
fn a_torn_shortcut_is_ignored_and_a_restart_repairs_a_wrong_one() {
    let mut stage = Stage::new();
    stage.set_backends(&[&stage.a]);
    let to_a = save(&stage.node);
    stage.set_backends(&[&stage.b]);
    drop(stage.node.take_agent());
    // Byte 11 is the last byte of the first backend's address. Changing it imitates a torn write.
    for [key, mut value] in save(&stage.node) {
        value[11] = "99".into();
        overwrite(&stage.node, &key, &value);
    }
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "b");

    to_a.iter().for_each(|[key, value]| overwrite(&stage.node, key, value));
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "a");
    stage.node.start_agent(&[]);
    assert_eq!(stage.client.ask(at(VIP)).unwrap(), "b");
    assert_eq!(shortcuts(&stage.node).len(), 1);
}
