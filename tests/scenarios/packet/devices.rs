//! Network devices and addresses that come and go, and other tools' programs on those devices.

use std::{cell::RefCell, net::SocketAddr};

use nearside_lab::{ForeignPrograms, StackCounter, at, eventually_eq, output};

use super::{Edge, NODE_PORT, ask_both, busy, echo_megabyte};
use crate::{TARGET_PORT, VIP};

#[test]
fn node_ports_follow_the_nodes_address() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let old = edge.node_ports()[0];
    edge.n1.sysctl("ipv4/conf/all/promote_secondaries", "1");
    edge.n1
        .ip(&format!("address add 10.0.0.99/24 dev eth0\naddress delete {}/24 dev eth0", old.ip()));
    let new = SocketAddr::from(([10, 0, 0, 99], NODE_PORT));
    edge.outside.reaches(new, &["remote"]);
    eventually_eq(
        || edge.outside.connect(new).and_then(|c| c.ask_for_client()).ok(),
        Some("remote 10.0.0.99".into()),
    );
    // The agent may learn of the new address before it learns that the old one has gone.
    eventually_eq(|| edge.n1.kernel_view().contains_key(&format!("{old}/6")), false);
}

/// Connects the outside machine to N1 through a second device, and checks the NodePort on that
/// device.
fn serves_through(edge: &Edge, add_device: impl Fn(&nearside_lab::Node, &nearside_lab::Node)) {
    for (host, peer, number) in [(&edge.n1, &edge.outside, 1), (&edge.outside, &edge.n1, 2)] {
        add_device(host, peer);
        host.ip(&format!("link set extra up\naddress add 172.16.0.{number}/24 dev extra"));
    }
    let frontend = SocketAddr::from(([172, 16, 0, 1], NODE_PORT));
    for (backend, seen) in [(&edge.local, "local 172.16.0.2"), (&edge.remote, "remote 10.0.0.11")] {
        edge.set_backend(backend);
        edge.outside.reaches(frontend, &[&backend.name]);
        let opened = edge.n1.counter("flows_opened");
        assert_eq!(ask_both(&edge.outside, frontend), seen);
        assert_eq!(edge.n1.counter("flows_opened"), opened + 2, "each is translated once");
        echo_megabyte(&edge.outside, frontend);
        for exchange in busy::open(&edge.outside, frontend, backend) {
            StackCounter::on(&edge.n1).warm(exchange);
        }
    }
}

/// These scenarios need kernel modules that only the test VM is sure to have.
mod in_vm {
    use std::fs;

    use nearside_lab::Host;

    use super::*;

    #[test]
    fn a_vlan_device_translates_once() {
        serves_through(&Edge::new(), |host, _| {
            host.ip("link add link eth0 name extra type vlan id 7")
        });
    }

    #[test]
    fn a_wireguard_device_has_no_ethernet_header_and_works() {
        let edge = Edge::new();
        let key = |host: &Host| edge.site.file(&format!("{}.key", host.name));
        for host in [&edge.n1, &edge.outside] {
            fs::write(key(host), output(host.command("wg").arg("genkey"))).unwrap();
        }
        serves_through(&edge, |host, peer| {
            let public =
                output(host.command("wg").arg("pubkey").stdin(fs::File::open(key(peer)).unwrap()));
            host.ip("link add extra type wireguard");
            let words = format!(
                "set extra listen-port 51820 private-key {} peer {} endpoint {}:51820 allowed-ips 172.16.0.0/24",
                key(host).display(),
                public.trim(),
                peer.ipv4
            );
            output(host.command("wg").args(words.split(' ')));
        });
    }

    #[test]
    fn a_bond_translates_once() {
        let edge = Edge::new();
        edge.n1.ip(&format!(
            "link add member type veth peer name member netns {}",
            edge.outside.network_path()
        ));
        serves_through(&edge, |host, _| {
            host.ip("link add extra type bond mode active-backup\nlink set member master extra")
        });
    }
}

#[test]
fn a_tun_device_serves_node_ports() {
    let edge = Edge::new();
    let relays = RefCell::new(Vec::new());
    serves_through(&edge, |host, peer| {
        host.ip("tuntap add extra mode tun\nlink set extra mtu 1400");
        let wire = format!("UDP-DATAGRAM:{}:4000,bind=:4000", peer.ipv4);
        // socat reads the device's flags and writes them back. Without `iff-up`, it would take down
        // a device that was brought up between the two steps.
        let device = "TUN,tun-name=extra,iff-no-pi,iff-up";
        relays.borrow_mut().push(host.spawn("socat", host.command("socat").args([&wire, device])));
    });
}

/// On kernels without TCX, an ingress qdisc prevents adding the `clsact` qdisc that TC programs
/// need.
#[test]
fn an_uplink_with_an_ingress_qdisc_is_served_by_all_backends() {
    let mut edge = Edge::new();
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    edge.n1.wipe_datapath();
    let _ = edge.n1.command("tc").args("qdisc delete dev eth0 clsact".split(' ')).output();
    output(edge.n1.command("tc").args("qdisc add dev eth0 ingress".split(' ')));
    edge.n1.start_agent(&[]);
    edge.outside.reaches(edge.node_ports()[0], &["local", "remote"]);
    let status =
        || edge.outside.get((edge.n1.ipv4, 10_256).into(), "/healthz").ok().map(|got| got.0);
    eventually_eq(status, Some(200));
}

#[test]
fn an_uplink_that_cannot_be_served_fails_healthz_until_it_can() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    edge.n1.wipe_datapath();
    // Block both ways to attach: other filters take every priority that ours may use, and a folder
    // takes the path of the TCX link's pin.
    edge.n1.add_clsact("eth0");
    let tc = |words: String| output(edge.n1.command("tc").args(words.split(' ')));
    for priority in 1..=8 {
        tc(format!(
            "filter add dev eth0 ingress prio {priority} protocol 802.1ad u32 match u8 0 0"
        ));
    }
    let index = output(edge.n1.command("ip").args(["-o", "link", "show", "eth0"]));
    let pin =
        edge.n1.pin_dir().join(format!("links/nearside_in@{}", index.split(':').next().unwrap()));
    std::fs::create_dir_all(&pin).unwrap();
    edge.n1.start_agent(&[]);
    edge.n1.wait_for_log(&["cannot set up the packet path on \"eth0\""]);
    let status = |path| edge.outside.get((edge.n1.ipv4, 10_256).into(), path).ok().map(|got| got.0);
    eventually_eq(|| ["/healthz", "/livez"].map(status), [Some(503), Some(200)]);

    std::fs::remove_dir(pin).unwrap();
    output(edge.n1.command("tc").args("filter delete dev eth0 ingress".split(' ')));
    eventually_eq(|| status("/healthz"), Some(200));
    edge.outside.reaches(edge.node_ports()[0], &["remote"]);
}

#[test]
fn other_tools_programs_run_through_our_start_restart_and_cleanup() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.local);
    edge.n1.wipe_datapath();
    let _server = edge.n2.serve(TARGET_PORT);
    let all_run = |edge: &Edge, tools: &[&ForeignPrograms]| {
        let before: Vec<_> = tools.iter().map(|tool| tool.runs()).collect();
        assert_eq!(edge.local.ask((edge.n2.ipv4, TARGET_PORT).into()).unwrap(), "n2");
        for (tool, before) in tools.iter().zip(before) {
            assert!(
                tool.runs().iter().zip(before).all(|(&now, before)| now > before),
                "{before:?}"
            );
        }
    };
    let earlier = ForeignPrograms::attach(&edge.n1, "earlier");
    edge.n1.start_agent(&[]);
    // The agent may have started from a snapshot that is older than the slices.
    edge.set_backend(&edge.local);
    let later = ForeignPrograms::attach(&edge.n1, "later");
    for _ in 0..2 {
        all_run(&edge, &[&earlier, &later]);
        assert_eq!(edge.n1.ask(at(VIP)).unwrap(), "local");
        assert_eq!(edge.outside.ask(edge.node_ports()[0]).unwrap(), "local");
        edge.n1.start_agent(&[]);
    }
    edge.n1.wipe_datapath();
    all_run(&edge, &[&earlier, &later]);
}

#[test]
fn a_tunnel_device_serves_node_ports() {
    serves_through(&Edge::new(), |host, peer| {
        host.ip(&format!(
            "link add extra type vxlan id 9 remote {} dev eth0 dstport 4789",
            peer.ipv4
        ));
    });
}

#[test]
fn the_packet_path_can_be_narrowed_and_is_cleaned_up_around_other_tools_filters() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let unhooked = edge.site.unhooked(&edge.local);
    // This classic BPF filter lets every packet through.
    let theirs = "filter add dev eth0 ingress prio 1 bpf bytecode";
    edge.n1.add_clsact("eth0");
    output(edge.n1.command("tc").args(theirs.split(' ')).arg("1,6 0 0 0"));

    let works = |client: &nearside_lab::Host, frontend| {
        client.connect_within(frontend, std::time::Duration::from_secs(2)).is_ok()
    };
    // A pod whose device has no program is served by nftables alone.
    for (path, expected) in [
        ("uplinks", [true, true]),
        ("off", [false, false]),
        ("all", [true, true]),
        ("all", [true, true]),
    ] {
        edge.n1.start_agent(&["--packet-path", path]);
        assert_eq!(
            [works(&edge.outside, edge.node_ports()[0]), works(&unhooked, at(VIP))],
            expected,
            "{path}"
        );
    }
    drop(edge.n1.take_agent());
    output(&mut edge.n1.nearside("cleanup"));
    edge.outside.is_refused(edge.node_ports()[0]);
    let filters = output(edge.n1.command("tc").args("filter show dev eth0 ingress".split(' ')));
    assert!(filters.contains("bytecode") && !filters.contains("nearside"), "{filters}");
}

#[test]
fn an_agent_in_a_private_cgroup_namespace_says_why_it_cannot_serve() {
    let edge = Edge::new();
    let script = format!(
        "umount -l $(findmnt -nt cgroup2 -o target) && mkdir /run/cgroup && mount -t cgroup2 none /run/cgroup && exec {} \"$@\"",
        nearside_lab::nearside().display()
    );
    let mut command = edge.outside.command("unshare");
    command.args(["--cgroup", "--mount", "sh", "-c", &script, "sh", "run", "--node-name=outside"]);
    let outcome = command
        .args(["--manifests=/run/lab/manifests", "--pin-dir=/run/lab/nowhere"])
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&outcome.stderr);
    assert!(!outcome.status.success() && stderr.contains("private cgroup namespace"), "{stderr}");
}
