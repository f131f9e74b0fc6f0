//! The nftables table: what it serves with no agent, what it counts, and how it is repaired.

use std::{fs, io::ErrorKind, net::SocketAddr, time::Duration};

use lb_common::Tag;
use nearside_lab::{Host, Service, Udp, at, eventually, eventually_eq, nth_ip, output};
use serde_json::{Value, json};
use socket2::SockRef;

use super::{Edge, ask_both};
use crate::{TARGET_PORT, VIP, VIP6, tools};

fn listing(edge: &Edge) -> String {
    output(edge.n1.command("nft").args(["--stateless", "list", "table", "inet", "nearside"]))
}

/// A saved ruleset with one line that `nft` cannot parse fails to load as a whole, including the
/// node's firewall.
#[test]
fn nft_can_list_the_table_and_load_that_listing() {
    let mut edge = Edge::new();
    let ranges =
        json!(["10.0.0.0/8", "10.0.0.0/24", "172.16.0.9/32", "fd00::/64", "::ffff:10.1.0.0/112"]);
    edge.service = (edge.service.clone())
        .balanced(json!([{ "ip": "192.0.2.1" }, { "ip": "2001:db8::1" }]))
        .with("loadBalancerSourceRanges", ranges);
    edge.site.apply(&edge.service);
    edge.site.apply(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": { "name": "main" },
        "spec": { "cidrs": ["10.96.0.0/16", "fd00:96::/112"] },
    }));
    edge.set_backend(&edge.remote);
    let frontends = [edge.node_ports()[0], at("192.0.2.1:80"), at("[2001:db8::1]:80")];
    frontends.iter().for_each(|&frontend| edge.outside.reaches(frontend, &["remote"]));
    edge.n1.is_refused(at("10.96.9.9:80"));
    let _trace = edge.n1.spawn("trace", &mut edge.n1.nearside("trace"));
    eventually_eq(|| listing(&edge).contains("chain trace"), true);
    drop(edge.n1.take_agent());

    let saved = edge.site.file("saved.nft");
    fs::write(&saved, format!("flush ruleset\n{}", listing(&edge))).unwrap();
    output(edge.n1.command("nft").arg("-f").arg(saved));
    for has_agent in [false, true] {
        if has_agent {
            edge.n1.start_agent(&[]);
        }
        frontends.iter().for_each(|&frontend| drop(ask_both(&edge.outside, frontend)));
        edge.n1.is_refused(at("10.96.9.9:80"));
    }
}

#[test]
fn a_table_that_another_tool_damages_is_rewritten() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let stream = edge.outside.connect_udp(edge.node_ports()[0]);
    for damage in [
        "flush ruleset",
        "flush chain inet nearside prerouting",
        "flush map inet nearside backends4",
        "flush map inet nearside untagged4; \
         add element inet nearside untagged4 { 10.0.0.11 . udp . 30080 : 1:1 }",
        "add table inet nearside { flags dormant; }",
        "insert rule inet nearside prerouting drop",
        "delete table inet nearside; add table inet nearside; add chain inet nearside prerouting",
    ] {
        println!("{damage}");
        // The table `own` keeps conntrack on during the damage, so the stream gets an untranslated
        // entry.
        edge.n1.nft(&format!(
            "{damage}; table inet own {{ chain state {{ type filter hook input priority 0; ct state new; }}; }}"
        ));
        let newcomer = edge.outside.connect_udp(edge.node_ports()[0]);
        [&newcomer, &stream]
            .iter()
            .for_each(|socket| socket.wait_for_answer(Some("remote"), Udp::ask));
        edge.outside.reaches(edge.node_ports()[0], &["remote"]);
    }
    edge.n1.wait_for_log(&["something else has changed the nftables table"]);
}

/// The agent does not listen for others' changes while it makes a large one of its own.
#[test]
fn damage_is_still_noticed_after_a_large_change() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let large = Service::new("large", "10.96.0.81").tcp(80, TARGET_PORT);
    let mut slice = Value::from(large.slice(&[]));
    slice["endpoints"] =
        (0..400).map(|n| json!({ "addresses": [nth_ip([10, 64, 0, 1], n)] })).collect();
    edge.site.apply(&large);
    edge.site.apply(slice);
    edge.n1.wait_for_backends("10.96.0.81:80/6", 400);
    let log = edge.n1.agent().log();
    assert!(!log.contains("WARN"), "{log}");
    edge.n1.nft("flush map inet nearside backends4");
    edge.n1.wait_for_log(&["something else has changed the nftables table"]);
    edge.outside.reaches(edge.node_ports()[0], &["remote"]);
}

/// Replacing a map would drop packets, because the kernel empties the old map while the old rules
/// still use it.
#[test]
fn a_restart_keeps_the_tables_maps_and_corrects_their_elements() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let maps = |edge: &Edge| {
        ["backends4", "untagged4"].map(|name| {
            let listing = edge.n1.nft(&format!("list map inet nearside {name}"));
            let map = &serde_json::from_str::<Value>(&listing).unwrap()["nftables"][1]["map"];
            let elements = map["elem"].as_array().unwrap().iter().map(Value::to_string);
            (map["handle"].as_u64().unwrap(), std::collections::BTreeSet::from_iter(elements))
        })
    };
    let before = maps(&edge);
    drop(edge.n1.take_agent());
    edge.n1.nft(
        "add element inet nearside backends4 { 1:1 : 10.0.0.9 . 9 }
        delete element inet nearside untagged4 { 10.0.0.11 . udp . 30080 }
        add element inet nearside untagged4 { 10.0.0.11 . udp . 30080 : 1:1 }",
    );
    edge.n1.start_agent(&[]);
    assert_eq!(maps(&edge), before);
}

#[test]
fn a_pod_that_starts_while_no_agent_runs_is_served_by_the_rules_for_pods() {
    let mut edge = Edge::new();
    let guarded = (edge.service.clone())
        .balanced(json!([{ "ip": "192.0.2.1" }]))
        .with("loadBalancerSourceRanges", json!(["10.244.1.3/32"]))
        .with("externalTrafficPolicy", "Local");
    edge.site.apply(&guarded);
    edge.site.apply(guarded.slice(&[&edge.remote]));
    edge.site.apply(guarded.slice6(&[&edge.remote]));
    edge.n1.wait_for_backends("192.0.2.1:80/6", 1);
    [6, 17]
        .iter()
        .for_each(|protocol| edge.n1.wait_for_backends(&format!("[fd00::b]:30080/{protocol}"), 1));
    drop(edge.n1.take_agent());

    let [admitted, other] =
        ["admitted", "other"].map(|name| edge.site.unhooked(&edge.n1.pod(name)));
    for frontend in [VIP, VIP6, "192.0.2.1:80"].map(at).into_iter().chain(edge.node_ports()) {
        let own = admitted.addresses()[usize::from(frontend.is_ipv6())];
        assert_eq!(ask_both(&admitted, frontend), format!("remote {own}"));
    }
    let outcome = other.connect_within(at("192.0.2.1:80"), Duration::from_millis(200));
    assert_eq!(outcome.map(drop).map_err(|error| error.kind()), Err(ErrorKind::TimedOut));
    // If this thread is held up, the kernel repeats the SYN before the socket is closed.
    let syns = 1 + other.statistic("Tcp", "RetransSegs");
    assert_eq!(edge.n1.counter("dropped_source_range"), syns);
}

#[test]
fn an_uplink_that_appears_while_no_agent_runs_gets_the_rules_for_outside_clients() {
    let mut edge = Edge::new();
    edge.set_backend(&edge.remote);
    let local = Service::new("local", "10.96.0.81").tcp(80, TARGET_PORT).node_port(30_081);
    let local = local.with("externalTrafficPolicy", "Local");
    edge.site.apply(&local);
    edge.site.apply(local.slice(&[&edge.remote]));
    edge.n1.wait_for_backends("10.0.0.11:30081/6", 1);
    drop(edge.n1.take_agent());
    for (host, peer, number) in [(&edge.n1, &edge.outside, 1), (&edge.outside, &edge.n1, 2)] {
        host.ip(&format!(
            "link add extra up type vxlan id 9 remote {} dev eth0 dstport 4789
            address add 172.16.0.{number}/24 dev extra",
            peer.ipv4
        ));
    }
    // Only NodePort traffic is routed into the tunnel. Its outer packets use the main table.
    edge.outside
        .ip("route add 10.0.0.11 via 172.16.0.1 table 9\nrule add dport 30080-30081 table 9");
    assert_eq!(ask_both(&edge.outside, edge.node_ports()[0]), "remote 10.0.0.11");
    let repeated = edge.outside.statistic("Tcp", "RetransSegs");
    assert!(
        edge.outside.connect_within(at("10.0.0.11:30081"), Duration::from_millis(200)).is_err()
    );
    // If this thread is held up, the kernel repeats the SYN before the socket is closed.
    let syns = 1 + edge.outside.statistic("Tcp", "RetransSegs") - repeated;
    assert_eq!(edge.n1.counter("dropped_no_local_backend"), syns);
}

#[test]
fn a_tag_that_a_client_forges_does_not_choose_the_backend() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let secret = Service::new("secret", "10.96.0.81").udp(80, TARGET_PORT);
    edge.site.apply(&secret);
    edge.site.apply(secret.slice(&[&edge.local]));
    edge.n1.wait_for_backends("10.96.0.81:80/17", 1);
    let ids = edge.n1.dump("backend_ids");
    let is_secret =
        |entry: &&Value| entry["key"]["ip"].as_array().unwrap()[12..] == edge.local.ipv4.octets();
    let tag = Tag::backend(ids.iter().find(is_secret).unwrap()["value"].as_u64().unwrap() as u32);
    let pod = edge.site.unhooked(&edge.n1.pod("pod"));
    for client in [&edge.site.unhooked(&edge.n1), &pod, &edge.outside] {
        let frontend = edge.node_ports()[0];
        let socket = client.udp(frontend);
        SockRef::from(&*socket).set_priority(tag.0).unwrap();
        assert_eq!(socket.ask_at(frontend).unwrap().0, "remote", "{}", client.name);
    }
}

#[test]
fn counters_and_traces_leave_out_the_picks_that_conntrack_ignores() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let frontend = edge.node_ports()[0];
    let trace = edge.n1.spawn("trace", edge.n1.nearside("trace").args(["-o", "json"]));
    eventually_eq(|| trace.log().contains("tracing;"), true);
    let opened = edge.n1.counter("flows_opened");

    let socket = edge.outside.connect_udp(frontend);
    (0..20).for_each(|_| drop(socket.ask().unwrap()));
    // The replies to this socket have the NodePort as their destination.
    let (_server, own) = (edge.outside.serve(53), edge.n1.udp(frontend));
    SockRef::from(&*own).bind(&frontend.into()).unwrap();
    (0..20).for_each(|_| drop(own.ask_at((edge.outside.ipv4, 53).into()).unwrap()));
    let last = edge.outside.connect(frontend).unwrap();

    let seen = || {
        let lines =
            trace.log().lines().skip(1).flat_map(serde_json::from_str).collect::<Vec<Value>>();
        let mut seen = Vec::from_iter(
            lines.iter().map(|l| json!([l["protocol"], l["client"], l["backend"], l["count"]])),
        );
        seen.sort_by_key(Value::to_string);
        seen
    };
    let [by_tcp, by_udp] = [last.0.local_addr(), socket.local_addr()].map(Result::unwrap);
    let backend = "10.244.2.2:8080";
    eventually_eq(
        seen,
        vec![json!(["TCP", by_tcp, backend, 1]), json!(["UDP", by_udp, backend, 1])],
    );
    assert_eq!(edge.n1.counter("flows_opened"), opened + 2);
    let shown = tools::json(&edge.n1, &format!("services {frontend}/udp"));
    assert_eq!(shown["frontends"][0]["connections"], json!({ "any": 1 }));
}

#[test]
fn unreadable_packets_are_counted_and_left_to_the_stack() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    let frontend = edge.node_ports()[0];
    let raw = |protocol: i32| {
        let open = || {
            socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::RAW, Some(protocol.into()))
        };
        edge.outside.within(open).unwrap()
    };
    let ports = [[0x9c, 0x40], frontend.port().to_be_bytes()].concat();
    raw(libc::IPPROTO_TCP).send_to(&ports, &frontend.into()).unwrap();
    eventually_eq(|| edge.n1.counter("passed_truncated"), 1);
    assert_eq!(edge.n1.counter("flows_opened"), 0);
}

#[test]
fn a_syn_with_ip_options_gets_a_backend_like_any_other() {
    let edge = Edge::new();
    edge.site.apply(edge.service.slice(&[&edge.local, &edge.remote]));
    let frontend = edge.node_ports()[0];
    edge.outside.reaches(frontend, &["local", "remote"]);
    let script = format!(
        "printf 'GET / HTTP/1.1\\r\\n\\r\\n' | socat -t20 - TCP4:{frontend},ip-options=x01010100 | tail -n1"
    );
    let mut answers = std::collections::BTreeSet::new();
    eventually("both backends", || {
        answers.insert(output(edge.outside.command("sh").args(["-c", &script])));
        if answers.iter().eq(["local\n", "remote\n"]) { Ok(()) } else { Err(answers.clone()) }
    });
}

#[test]
fn a_backend_that_a_hook_has_chosen_is_not_taken_for_a_frontend() {
    let mut edge = Edge::new();
    edge.n1.start_agent(&["--external-ip-ranges", "10.244.0.0/16"]);
    edge.set_backend(&edge.local);
    let other = Service::new("other", "10.96.0.81").tcp(TARGET_PORT, TARGET_PORT);
    let other = other.with("externalIPs", json!([edge.local.ipv4]));
    edge.site.apply(&other);
    edge.site.apply(other.slice(&[&edge.remote]));
    edge.n1.reaches((edge.local.ipv4, TARGET_PORT).into(), &["remote"]);
    edge.n1.reaches(at(VIP), &["local"]);
}

/// Starts a non-blocking connect, and returns once conntrack has seen the SYN.
fn start_connecting(edge: &Edge, client: &Host, frontend: SocketAddr) -> socket2::Socket {
    let socket = client.socket(socket2::Domain::IPV4, socket2::Type::STREAM);
    socket.set_nonblocking(true).unwrap();
    let error = socket.connect(&frontend.into()).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EINPROGRESS));
    let client = socket.local_addr().unwrap().as_socket().unwrap();
    eventually_eq(|| edge.n1.tracked_connection(client, frontend).is_some(), true);
    socket
}

#[test]
fn a_connection_that_is_dialled_before_its_frontend_exists_is_served_by_its_next_syn() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    edge.site.switch.ip("route add blackhole 192.0.2.1");
    let (pod, frontend) = (edge.site.unhooked(&edge.local), at("192.0.2.1:80"));
    let socket = start_connecting(&edge, &pod, frontend);
    edge.site.apply(&edge.service.clone().balanced(json!([{ "ip": "192.0.2.1" }])));
    eventually("the handshake", || socket.peer_addr());
}

#[test]
fn an_unanswered_syn_is_not_repeated_to_a_backend_that_has_gone() {
    let edge = Edge::new();
    edge.set_backend(&edge.remote);
    edge.remote
        .nft("table inet own { chain in { type filter hook input priority 0; policy drop; }; }");
    let frontend = edge.node_ports()[0];
    let socket = start_connecting(&edge, &edge.outside, frontend);
    edge.set_backend(&edge.local);
    eventually("the handshake", || socket.peer_addr());
}

#[test]
fn cleanup_removes_the_table_even_if_the_pins_are_gone() {
    let mut edge = Edge::new();
    drop(edge.n1.take_agent());
    output(edge.n1.nearside("cleanup").arg("--pin-dir").arg(edge.site.file("gone")));
    assert!(!edge.n1.nft("list tables").contains("nearside"));
}

#[test]
fn cleanup_removes_the_table_and_connections_go_on_while_conntrack_does() {
    let mut edge = Edge::new();
    edge.n1.nft("table inet cni { chain post { type nat hook postrouting priority 100; ip saddr 192.0.2.7 masquerade; }; }");
    let mut open = Vec::new();
    for backend in [&edge.local, &edge.remote] {
        edge.set_backend(backend);
        for frontend in edge.node_ports() {
            let [quiet, busy] = [(); 2].map(|()| edge.outside.connect(frontend).unwrap());
            nearside_lab::StackCounter::on(&edge.n1).warm(|| drop(busy.ask().unwrap()));
            open.extend([quiet, busy].map(|connection| (connection, backend.name.clone())));
        }
    }
    drop(edge.n1.take_agent());
    output(&mut edge.n1.nearside("cleanup"));
    assert!(!edge.n1.nft("list tables").contains("nearside"));
    edge.outside.is_refused(edge.node_ports()[0]);
    open.iter().for_each(|(connection, name)| assert_eq!(&connection.ask().unwrap(), name));
}
