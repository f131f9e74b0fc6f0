//! An external address that one node of the pool announces, as in `examples/site-address`.

use std::{net::SocketAddr, time::Duration};

use nearside_lab::{Member, Node, Pool, Service, at, eventually, eventually_eq, example, output};
use serde_json::{Value, json};

use super::SHOP;
use crate::{TARGET_PORT, VIP, tools};

pub const SITE: [&str; 2] = ["10.0.0.240:80", "[fd00::f0]:80"];

/// Returns a client that resolves an address once, and then updates its neighbour table only on
/// announcements.
pub fn trusting_client(pool: &Pool) -> Node {
    let client = pool.site.bare_node("outside");
    for family in ["ipv4", "ipv6"] {
        client.sysctl(&format!("{family}/neigh/eth0/base_reachable_time_ms"), "3600000");
        client.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), "3600");
    }
    client
}

fn ip_json(node: &Node, words: &[&str]) -> Value {
    serde_json::from_str(&output(node.command("ip").arg("-j").args(words))).unwrap()
}

/// Returns the member whose MAC address the client's neighbour table has for `frontend`.
pub fn leads_to(pool: &Pool, client: &Node, frontend: SocketAddr) -> Option<usize> {
    let mac =
        ip_json(client, &["neighbour", "show", &frontend.ip().to_string()])[0]["lladdr"].clone();
    pool.members
        .iter()
        .position(|m| ip_json(&m.node, &["link", "show", "eth0"])[0]["address"] == mac)
}

/// Returns the member that holds the address, according to `member`.
pub fn holder(member: &Member, frontend: SocketAddr) -> Option<usize> {
    let addresses = member.status()["addresses"].take();
    let held =
        addresses.as_array()?.iter().find(|held| held["address"] == frontend.ip().to_string())?;
    Some(held["node"].as_str()?[1..].parse::<usize>().unwrap() - 1)
}

/// Waits until `members` agree on a holder, and the client resolves to that holder and is answered.
#[track_caller]
pub fn settles(pool: &Pool, members: &[usize], client: &Node, frontend: SocketAddr) -> usize {
    eventually("one holder", || {
        let holders = Vec::from_iter(members.iter().map(|&n| holder(&pool.members[n], frontend)));
        let answer =
            client.connect_within(frontend, Duration::from_millis(300)).and_then(|c| c.ask());
        let led_to = leads_to(pool, client, frontend).filter(|n| members.contains(n));
        let is_settled = answer.is_ok() && holders.iter().all(|holder| *holder == led_to);
        led_to.filter(|_| is_settled).ok_or((holders, led_to, answer))
    })
}

pub fn times_taken(member: &Member, frontend: SocketAddr) -> usize {
    member.node.agent().log().matches(&format!("INFO answering for {}\n", frontend.ip())).count()
}

#[test]
fn a_node_that_is_cut_off_loses_its_endpoints_and_its_address_and_rejoins_without_a_flap() {
    let pool = Pool::start(&[1, 1, 1], &SHOP);
    let service = Service::new("s", "10.96.0.80,fd00:96::80")
        .tcp(80, TARGET_PORT)
        .balanced(json!([{ "ip": "fd00::f0" }]));
    let service = service.with("externalIPs", json!(["10.0.0.240"]));
    let pods = Vec::from_iter(pool.members.iter().map(|member| &member.places[0].0));
    pool.site.apply(&service);
    pool.site.apply(service.slice(&pods));
    pool.site.apply(service.slice6(&pods));
    pool.members
        .iter()
        .for_each(|member| member.node.wait_for_backends(&format!("{}/6", SITE[1]), 3));
    let client = trusting_client(&pool);
    pool.site.api_server().stop();

    for (frontend, loses_its_link) in SITE.map(at).into_iter().zip([false, true]) {
        let first = settles(&pool, &[0, 1, 2], &client, frontend);
        let rest = Vec::from_iter((0..3).filter(|&member| member != first));
        let set_away = |is_away| match loses_its_link {
            true => pool.site.switch.ip(&format!(
                "link set node{} {}",
                first + 1,
                if is_away { "down" } else { "up" }
            )),
            false => pool.set_cut_off(first, is_away),
        };
        set_away(true);
        rest.iter().for_each(|&member| {
            pool.members[member].node.wait_for_backends(&format!("{VIP}/6"), 2)
        });
        let second = settles(&pool, &rest, &client, frontend);
        eventually_eq(|| pool.members[first].peer_states(), ["dead"; 2]);
        let takings =
            || Vec::from_iter(pool.members.iter().map(|member| times_taken(member, frontend)));
        let before = takings();

        set_away(false);
        pool.wait_for_peers();
        pool.members
            .iter()
            .for_each(|member| member.node.wait_for_backends(&format!("{VIP}/6"), 3));
        assert_eq!(settles(&pool, &[0, 1, 2], &client, frontend), second);
        assert_eq!(takings(), before);
        output(client.command("ip").args(["neighbour", "flush", "all"]));
        assert_eq!(settles(&pool, &[0, 1, 2], &client, frontend), second);
    }
}

#[test]
fn the_site_address_of_an_ingress_leads_to_its_ready_pods_which_see_the_client() {
    let mut pool = Pool::start(&[1, 1, 1], &SHOP);
    example("site-address/ingress.yaml").into_iter().for_each(|object| pool.site.apply(object));
    let ingress = Service::new("ingress", "10.96.0.80").tcp(80, TARGET_PORT);
    let place_on = |pool: &Pool, members: &[usize]| {
        let pods = Vec::from_iter(members.iter().map(|&member| &pool.members[member].places[0].0));
        for slice in [ingress.slice(&pods), ingress.slice6(&pods)] {
            let mut slice = Value::from(slice);
            slice["ports"][0]["name"] = "http".into();
            pool.site.apply(slice);
        }
    };
    let client = trusting_client(&pool);
    let is_served_by = |pool: &Pool, running: &[usize], pods: &[&str]| {
        for (frontend, own) in SITE.map(at).into_iter().zip(client.addresses()) {
            settles(pool, running, &client, frontend);
            client.reaches(frontend, pods);
            let answer = client.connect(frontend).unwrap().ask_for_client().unwrap();
            assert!(pods.iter().any(|pod| answer == format!("{pod} {own}")), "{answer}");
        }
    };
    for (member, pod) in [(0, "pod-1-1"), (1, "pod-2-1")] {
        place_on(&pool, &[member]);
        is_served_by(&pool, &[0, 1, 2], &[pod]);
    }
    place_on(&pool, &[1, 2]);
    pool.members[2].node.wait_for_backends(&format!("{}/6 outside", SITE[1]), 1);
    for member in &pool.members {
        SITE.iter().for_each(|site| member.node.wait_for_backends(&format!("{site}/6"), 2));
    }
    pool.site.api_server().stop();
    is_served_by(&pool, &[0, 1, 2], &["pod-2-1", "pod-3-1"]);
    let [ipv4, ipv6] =
        SITE.map(|frontend| format!("n{}", settles(&pool, &[0, 1, 2], &client, at(frontend)) + 1));
    let explained = tools::json(&pool.members[0].node, "explain ingress");
    assert_eq!(
        explained["services"][0]["addresses"][0],
        json!({ "address": "10.0.0.240", "node": ipv4 })
    );
    let status = tools::table(&pool.members[0].node, "status");
    [&format!("Announced: fd00::f0, by {ipv6}"), "n3 10.0.0.13 1 alive"]
        .iter()
        .for_each(|row| tools::has_row(&status, row));

    pool.members[1].power_off();
    pool.set_cut_off(1, true);
    is_served_by(&pool, &[0, 2], &["pod-3-1"]);
    pool.set_cut_off(1, false);
    pool.members[1].start_agent();
    pool.wait_for_peers();
    is_served_by(&pool, &[0, 1, 2], &["pod-2-1", "pod-3-1"]);
    // A pod dies. With the API server down, only the pod's own node can notice.
    let (_host, server, _) = pool.members[2].places.remove(0);
    drop(server);
    is_served_by(&pool, &[0, 1, 2], &["pod-2-1"]);
}

#[test]
fn only_an_address_in_the_ranges_and_on_the_subnet_is_announced() {
    let pool = Pool::start(&[1], &SHOP);
    let member = &pool.members[0];
    member.node.ip("address add 10.0.0.241/24 dev eth0");
    let ips = "10.0.0.200, 192.0.2.1, 10.0.0.241, 10.0.0.255, 10.0.0.240";
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    pool.site.apply(service.slice(&[&member.places[0].0]));
    pool.site.apply(&service.clone().annotated("nearside/addresses", ips));
    let client = trusting_client(&pool);
    settles(&pool, &[0], &client, at(SITE[0]));
    assert_eq!(member.status()["addresses"], json!([{ "address": "10.0.0.240", "node": "n1" }]));
    let mut curl = member.node.command("curl");
    let metrics = output(curl.args(["--disable", "--noproxy", "*", "127.0.0.1:10249/metrics"]));
    for line in [
        "announced_addresses 1",
        "peers{state=\"alive\"} 0",
        "peer_rejections_total{cause=\"wrong_key\"} 0",
    ] {
        assert!(metrics.contains(&format!("nearside_{line}\n")), "{metrics}");
    }
    assert!(client.connect_within(at("10.0.0.200:80"), Duration::from_millis(300)).is_err());

    pool.site.apply(&service);
    eventually_eq(|| member.status()["addresses"].take(), json!([]));
    output(client.command("ip").args(["neighbour", "flush", "all"]));
    assert!(client.connect_within(at(SITE[0]), Duration::from_millis(300)).is_err());
    assert_eq!(leads_to(&pool, &client, at(SITE[0])), None);
}

#[test]
fn a_node_that_cannot_mend_its_datapath_gives_up_the_address() {
    let pool = Pool::start(&[1, 1], &SHOP);
    let service = Service::new("s", "10.96.0.80").tcp(80, TARGET_PORT);
    let service = service.with("externalIPs", json!(["10.0.0.240"]));
    pool.site.apply(&service);
    pool.site.apply(service.slice(&Vec::from_iter(pool.members.iter().map(|m| &m.places[0].0))));
    let (client, frontend) = (trusting_client(&pool), at(SITE[0]));
    let mut holder = settles(&pool, &[0, 1], &client, frontend);
    // The second round shows that the first node can hold the address again once it is mended.
    for _ in 0..2 {
        let theirs = crate::nodes::displace_a_hook(&pool.members[holder].node);
        holder = 1 - holder;
        eventually_eq(|| settles(&pool, &[0, 1], &client, frontend), holder);
        theirs.detach();
    }
}
