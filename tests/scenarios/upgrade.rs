//! Upgrades, failed ones too, with connections open and opening on both paths.

use std::{env, fs, net::Shutdown, path::PathBuf, process::Command, time::Duration};

use nearside_lab::{Lane, Node, Service, at, nearside, output, under_load};

use crate::{
    TARGET, V, V6,
    packet::{Edge, connect_from},
};

/// Traffic to a local and a remote backend, by the hooks, from a pod's device and from outside.
fn with_traffic(work: impl FnOnce(&mut Node)) {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let near = Service::new("near", "10.96.0.81").tcp(80, TARGET).udp(80, TARGET).node_port(30_081);
    edge.site.apply(&near);
    edge.site.apply(near.slice(&[&edge.local]));
    let near_port = (edge.n1.ipv4, 30_081).into();
    ["6", "17"].iter().for_each(|protocol| edge.n1.holds(&format!("{near_port}/{protocol}"), 1));
    let pod = edge.n1.pod("pod");
    let unhooked = edge.site.unhooked(&pod);
    unhooked.reaches(at(V6), &["remote"]);
    let lanes = [
        Lane::steady(&pod, at(V), "remote"),
        Lane::steady(&unhooked, at(V6), "remote"),
        Lane::steady(&edge.outside, edge.node_ports()[0], "remote"),
        Lane::steady(&edge.outside, near_port, "local"),
    ];
    under_load(&lanes, || work(&mut edge.n1));
    assert_eq!(fs::read_dir(edge.n1.pin_dir().join("exporters")).unwrap().count(), 1);
    assert_eq!(edge.n1.dump("handover").len(), 0);
}

/// As an agent leaves it that is killed during one.
fn open_handover(node: &Node) {
    let mut update = Command::new("bpftool");
    update.args(["map", "update", "pinned"]).arg(node.pinned_map("handover_switch"));
    output(update.args("key 0 0 0 0 value 1 0 0 0".split(' ')));
}

#[test]
fn open_flows_move_to_a_larger_and_to_a_smaller_table() {
    with_traffic(|node| {
        for flows in ["30000", "6000", "20000"] {
            node.start_agent(&["--max-flows", flows]);
            node.logs(&["took over"]);
        }
    });
}

#[test]
fn flows_that_share_a_clients_port_stay_apart_through_a_handover() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let pod = edge.site.unhooked(&edge.local);
    let [by_service, direct] =
        [at(V), (edge.remote.ipv4, TARGET).into()].map(|to| connect_from(&pod, 40_000, to));
    open_handover(&edge.n1);
    assert_eq!(by_service.ask().unwrap(), "remote");
    by_service.0.shutdown(Shutdown::Write).unwrap();
    edge.n1.start_agent(&["--max-flows", "9000"]);
    assert_eq!(direct.ask().unwrap(), "remote");
}

#[test]
fn clients_keep_their_affinity_through_a_change_of_its_capacity() {
    let mut edge = Edge::new();
    let service = edge.service.clone().with("sessionAffinity", "ClientIP");
    edge.site.apply(&service);
    edge.site.apply(service.slice(&[&edge.local, &edge.remote]));
    edge.n1.holds(&format!("{V}/6"), 2);
    let pods: Vec<_> = (0..10).map(|number| edge.n1.pod(&format!("pod-{number}"))).collect();
    let choices = || pods.iter().map(|pod| pod.ask(at(V)).unwrap()).collect::<Vec<_>>();
    let before = choices();
    edge.n1.start_agent(&["--max-affinity", "4096"]);
    assert_eq!(choices(), before);
}

/// These start an agent many times, or need a second build.
mod on_the_host {
    use super::*;

    /// Each attempt runs out of descriptors one step further on.
    #[test]
    fn an_upgrade_can_fail_at_any_step() {
        with_traffic(|node| {
            let attempt = |limit: &u32| {
                let mut command = node.with_agent_settings("prlimit");
                command.arg(format!("--nofile={limit}")).arg(nearside()).arg("run");
                command.arg(node.source.0).arg(&node.source.1);
                node.launch_agent(command.args(["--max-backends=99", "--max-flows=9000"]));
                node.comes_to_serve()
            };
            let enough = (40..200).find(attempt).expect("no agent has served");
            assert!(enough > 45, "too few attempts have failed");
            node.logs(&["took over"]);
        });
    }

    /// Each device has one old and one new program, for more flows than the handover remembers.
    #[test]
    fn an_upgrade_that_stays_half_done_serves_new_flows_and_is_completed_later() {
        let mut edge = Edge::new();
        edge.set_backend(&edge.local);
        let links = edge.n1.pin_dir().join("links");
        let pins: Vec<_> = fs::read_dir(&links).unwrap().map(|pin| pin.unwrap().path()).collect();
        let ingress = pins.iter().filter(|pin| pin.to_str().unwrap().contains("nearside_in@"));
        let (ingress, aside): (Vec<_>, _) = (ingress.collect(), edge.n1.pin_dir().join("aside"));
        // The next agent cannot replace these.
        fs::create_dir(&aside).unwrap();
        for pin in &ingress {
            fs::rename(pin, aside.join(pin.file_name().unwrap())).unwrap();
            fs::create_dir(pin).unwrap();
        }
        let frontend = edge.node_ports()[0];
        edge.n1.start_agent(&["--max-flows", "30000"]);
        edge.n1.logs(&["cannot set up the packet path"]);
        drop(edge.n1.take_agent());
        under_load(&[Lane::steady(&edge.outside, frontend, "local")], || {
            for _ in 0..12_000 {
                let socket = edge.outside.passing_udp(frontend, Duration::from_secs(20));
                assert_eq!(socket.ask_at(frontend).unwrap().0, "local");
            }
            for pin in &ingress {
                fs::remove_dir(pin).unwrap();
                fs::rename(aside.join(pin.file_name().unwrap()), pin).unwrap();
            }
            edge.n1.start_agent(&["--max-flows", "30000"]);
            edge.n1.logs(&["took over"]);
        });
    }

    #[test]
    fn flows_move_to_another_layout_and_back() {
        let next = env::var_os("LAB_NEXT_NEARSIDE").expect("`cargo xtask test` builds this one");
        with_traffic(|node| {
            for (binary, version) in
                [(PathBuf::from(&next), 2), (nearside(), 1)].iter().cycle().take(4)
            {
                let mut command = node.with_agent_settings(binary);
                node.launch_agent(command.arg("run").arg(node.source.0).arg(&node.source.1));
                assert!(node.comes_to_serve());
                node.logs(&["took over"]);
                let is_pinned = |version| node.pin_dir().join(format!("v{version}/flows")).exists();
                assert_eq!([1, 2].map(is_pinned), [*version == 1, *version == 2]);
                assert_eq!(
                    node.agent().log().contains("flows has the newer layout 2"),
                    *version == 1
                );
            }
        });
    }
}
