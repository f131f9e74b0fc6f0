//! A site loses its uplink and then its power, and its pods come back with each other's addresses.
//!
//! Node n1 runs the agent and containerd, and n2 is the other node of its pool. The two tests are
//! two boots of one VM, and share its `/var/lib`.

mod clients;
mod services;

use std::{fs, net::IpAddr, path::Path};

use clients::Clients;
use nearside_lab::{Containerd, Host, Node, Site, eventually, eventually_eq, node};
use serde_json::{Value, json};
use services::Traps;

const STATE_DIR: &str = "/var/lib/nearside";
/// The folder in which the first boot leaves files for the second.
const HANDOVER_DIR: &str = "/var/lib/lab";
const CREDENTIALS: [&str; 2] = ["agent.kubeconfig", "server.crt"];
const NOTHING: [&str; 0] = [];

#[test]
#[ignore = "run by `cargo xtask test --reboot`"]
fn first_boot_follows_pods_that_move_while_offline() {
    let site = Site::with_api_server();
    let [mut n1, n2] = ["n1", "n2"].map(|name| site.bare_node(name));
    let containerd = Containerd::start(&n1);
    containerd.import_image();
    let [a, b] = ["a", "b"].map(|name| containerd.run(&n1, name, 0));
    let host = containerd.run_on_host_network(&n1, "host", 0);
    let [far_a, far_b] = ["far-a", "far-b"].map(|name| n2.pod(name));
    let far_host = n2.host_network_pod("far-host");
    let pods: [&Host; 6] = [&a, &b, &host, &far_a, &far_b, &far_host];
    let traps = Traps::default();
    let _servers = pods.map(|pod| traps.serve(pod));
    [&n1, &n2].into_iter().for_each(|node| site.apply(registration(node)));
    services::publish(&site, &pods);
    save_for_second_boot(&site, &pods);
    // This is the lab's last sync before the power cut, so the agent must sync its own files.
    rustix::fs::sync();

    let clients = Clients::on(&site, &n1);
    clients.under_load(|load| {
        println!("Online");
        start_agent(&mut n1);
        services::SERVICES.iter().for_each(|(service, pods)| clients.reach(service, pods));
        eventually("the snapshot", || fs::metadata(Path::new(STATE_DIR).join("snapshot")));

        println!("Offline, A's sandbox is made anew and another pod gets its address");
        site.api_server().stop();
        let old = a.addresses();
        containerd.stop(a);
        clients.are_refused("a");
        let a = containerd.run(&n1, "a", 1);
        let stranger = containerd.run(&n1, "stranger", 0);
        assert_eq!(stranger.addresses(), old);
        let _servers = [&a, &stranger].map(|pod| traps.serve(pod));
        clients.reach("a", &["a"]);
        // Without a reboot, the pod addresses on the other node are still valid.
        clients.reach("spread", &["a", "far-a"]);

        println!("containerd restarts");
        drop(containerd);
        n1.wait_for_log(&["cannot ask the container runtime"]);
        load.wait_for_a_round();
        let containerd = Containerd::start(&n1);
        n1.wait_for_log(&["the container runtime answers"]);
        clients.reach("a", &["a"]);
        load.wait_for_a_round();
        assert_eq!(traps.take(), NOTHING);

        println!("The agent restarts while containerd is down");
        drop(containerd);
        assert!(n1.take_agent().terminate().success());
        start_agent(&mut n1);
        load.wait_for_a_round();
    });
    assert_eq!(traps.take(), NOTHING);
}

#[test]
#[ignore = "run by `cargo xtask test --reboot`"]
fn second_boot_sends_nothing_to_stale_pod_addresses() {
    let site = Site::with_manifests();
    let [mut n1, n2] = ["n1", "n2"].map(|name| site.bare_node(name));
    let before = load_from_first_boot(&site);
    assert_ne!(before["boot"], boot_id());
    n1.source = ("--kubeconfig", site.file("agent.kubeconfig"));
    cut_off(&site, [&n1, &n2]);
    let traps = Traps::default();
    let [far_b, far_a] = ["far-b", "far-a"].map(|name| n2.pod(name));
    let far_host = n2.host_network_pod("far-host");
    let _servers = [&far_a, &far_b, &far_host].map(|pod| traps.serve(pod));
    let took_the_place = |pod: &Host, of: &str| {
        assert_eq!(json!(pod.addresses()), before[of]);
        assert_eq!(traps.take(), NOTHING);
    };
    took_the_place(&far_a, "far-b");
    took_the_place(&far_b, "far-a");

    let clients = Clients::on(&site, &n1);
    clients.under_load(|load| {
        let withheld = |services: &[&str]| {
            services.iter().for_each(|service| clients.are_refused(service));
            load.wait_for_a_round();
        };
        println!("The agent is up before containerd");
        start_agent(&mut n1);
        clients.reach("far-host", &["far-host"]);
        withheld(&["a", "b", "spread", "far-a", "far-b"]);

        println!("B comes back at A's address, while containerd lists the old sandboxes too");
        let containerd = Containerd::start(&n1);
        assert_eq!(containerd.count_sandboxes(), 5);
        let b = containerd.run(&n1, "b", 1);
        let _b = traps.serve(&b);
        took_the_place(&b, "a");
        clients.reach("b", &["b"]);
        withheld(&["a", "spread"]);

        println!("A comes back at B's address");
        let a = containerd.run(&n1, "a", 2);
        let _a = traps.serve(&a);
        took_the_place(&a, "b");
        let host = containerd.run_on_host_network(&n1, "host", 1);
        let _host = traps.serve(&host);
        let all_is_well = || {
            ["a", "b", "host", "far-host"].iter().for_each(|name| clients.reach(name, &[name]));
            clients.reach("spread", &["a"]);
            withheld(&["far-a", "far-b"]);
        };
        all_is_well();

        println!("The agent restarts, and what it saved in this boot is trusted no more");
        assert!(n1.take_agent().terminate().success());
        start_agent(&mut n1);
        all_is_well();
        assert_eq!(traps.take(), NOTHING);

        // Show that the traps work, by sending to the old addresses as a wrong agent would have
        // done.
        for (service, holder) in [("a", "b"), ("far-a", "far-b")] {
            let old: [IpAddr; 2] = serde_json::from_value(before[service].clone()).unwrap();
            for address in old.map(|ip| (ip, services::target(service)).into()) {
                n1.connect(address).unwrap();
                n1.udp(address).send_to(b"?", address).unwrap();
                let mut caught = Vec::new();
                let wanted =
                    ["TCP", "UDP"].map(|kind| format!("1 {kind} for {service} at pod {holder}"));
                let all_caught = || {
                    caught.extend(traps.take());
                    caught.sort();
                    caught.clone()
                };
                eventually_eq(all_caught, wanted);
            }
        }
    });
    assert_eq!(traps.take(), NOTHING);
}

fn start_agent(node: &mut Node) {
    let socket = Containerd::socket();
    node.start_agent(&["--state-dir", STATE_DIR, "--runtime-socket", socket.to_str().unwrap()]);
}

fn registration(host: &Host) -> Value {
    let mut node = node(&host.name, &[("nearside/pool", "shop")]);
    // Server-side apply takes one address of each type.
    node["status"]["addresses"] = json!([
        { "type": "InternalIP", "address": host.ipv4 },
        { "type": "ExternalIP", "address": host.ipv6 },
    ]);
    node
}

/// Removes the gateway and the default routes, but lets the nodes still reach each other's pods.
fn cut_off(site: &Site, [n1, n2]: [&Node; 2]) {
    site.switch.ip("address flush dev site");
    for (node, peer, number) in [(n1, n2, 2), (n2, n1, 1)] {
        node.ip(&format!(
            "route delete default via 10.0.0.1
            route delete default via fd00::1
            route add 10.244.{number}.0/24 via {}
            route add fd00:f4:{number}::/64 via {}",
            peer.ipv4, peer.ipv6
        ));
    }
}

fn boot_id() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap()
}

fn save_for_second_boot(site: &Site, pods: &[&Host]) {
    let kept = Path::new(HANDOVER_DIR);
    fs::create_dir(kept).unwrap();
    for name in CREDENTIALS {
        fs::copy(site.file(name), kept.join(name)).unwrap();
    }
    let mut notes = json!({ "boot": boot_id() });
    pods.iter().for_each(|pod| notes[&pod.name] = json!(pod.addresses()));
    fs::write(kept.join("notes"), notes.to_string()).unwrap();
}

/// Restores the first boot's credentials, and returns its boot ID and its pods' addresses by name.
fn load_from_first_boot(site: &Site) -> Value {
    let kept = Path::new(HANDOVER_DIR);
    for name in CREDENTIALS {
        fs::copy(kept.join(name), site.file(name)).expect("the first boot has left nothing");
    }
    serde_json::from_slice(&fs::read(kept.join("notes")).unwrap()).unwrap()
}
