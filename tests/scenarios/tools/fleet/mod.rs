//! A real Prometheus scrapes three pools, with the shipped alerts and the dashboard's queries.

mod shipped;

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use nearside_lab::{
    Host, Http, Node, Pool, Prometheus, Service, Site, Uplink, at, bind, eventually_eq,
    eventually_with_backoff, node, repeat_during,
};
use serde_json::{Value, json};

use super::metrics::just_changed;
use crate::{TARGET_PORT, VIP};

const FLOATING_IP: &str = "10.0.0.240";
const EMPTY: &str = "10.96.0.81:80";
const FLAGS: [&str; 2] = ["--metrics-bind-address=[::]:10249", "--metrics-names=services"];

fn start_node(site: &Site, name: &str, pool: &str, flags: &[&str]) -> Node {
    let (mut machine, key_file) = (site.bare_node(name), site.file("keys"));
    let mut object = node(name, &[("nearside/pool", pool)]);
    object["status"]["addresses"] = json!([{ "type": "InternalIP", "address": machine.ipv4 }]);
    site.apply(object);
    let mut command = machine.agent_command();
    machine.launch_agent(command.args(FLAGS).args(flags).arg("--peer-key-file").arg(key_file));
    machine
}

/// Returns each alert that has fired so far, as its name, its pool and its node.
fn fired(prometheus: &Prometheus) -> BTreeSet<String> {
    let all = prometheus.query(r#"last_over_time(ALERTS{alertstate="firing"}[1h])"#);
    let describe = |series: &Value| {
        let labels = ["alertname", "pool", "node"].map(|label| series["metric"][label].as_str());
        Vec::from_iter(labels.into_iter().flatten()).join(" ")
    };
    all.iter().map(describe).collect()
}

/// Fills the node's own conntrack table to 92% with datagrams to its loopback addresses. The limit
/// is the machine's, but each network namespace has its own count.
fn fill_conntrack(node: &Node) {
    node.sysctl("netfilter/nf_conntrack_udp_timeout", "300");
    let limit = fs::read_to_string("/proc/sys/net/netfilter/nf_conntrack_max").unwrap();
    let limit: u32 = limit.trim().parse().unwrap();
    assert!(limit <= 1 << 22, "a conntrack table of {limit} entries takes too much memory to fill");
    let sink = SocketAddr::from((Ipv4Addr::UNSPECIFIED, 9999));
    let socket = node.transient_udp(sink, Duration::from_secs(1));
    bind(&*socket, sink);
    for number in 1..limit / 100 * 92 {
        socket.send_to(b"?", (Ipv4Addr::from_bits(127 << 24 | number), sink.port())).unwrap();
    }
}

/// Leaves the node's SNAT one port toward the pod, and takes that port with a connection.
fn use_up_the_source_ports(node: &Node, pod: &Host) -> Http {
    node.nft(&format!(
        "table ip narrow {{ chain post {{ type nat hook postrouting priority 90;
            ip daddr {} tcp dport {TARGET_PORT} snat to {}:40000; }}; }}",
        pod.ipv4, node.ipv4
    ));
    node.connect((pod.ipv4, TARGET_PORT).into()).unwrap()
}

#[test]
fn each_alert_fires_from_its_fault_and_every_query_of_the_dashboard_has_data() {
    let site = Site::with_api_server();
    fs::write(site.file("keys"), Pool::KEY).unwrap();
    let announces = format!("--announce-ranges={FLOATING_IP}/32");
    let [mut shop1, mut shop2, mut plant1, mut plant2, mut depot1] = [
        start_node(&site, "shop-1", "shop", &[]),
        start_node(&site, "shop-2", "shop", &[]),
        start_node(&site, "plant-1", "plant", &[&announces]),
        start_node(&site, "plant-2", "plant", &[&announces]),
        start_node(&site, "depot-1", "depot", &[]),
    ];
    for node in [&mut shop1, &mut shop2, &mut plant1, &mut plant2, &mut depot1] {
        assert!(node.wait_until_serving(), "the agent has exited");
    }
    let pods = [shop2.pod("shop"), plant1.pod("plant"), depot1.pod("depot"), depot1.pod("spare")];
    let mut servers = pods.each_ref().map(|pod| Some(pod.serve(TARGET_PORT)));
    let web = Service::new("web", "10.96.0.80").tcp(80, TARGET_PORT);
    let web = web.annotated("nearside/locality", "pool,any");
    site.apply(&web);
    site.apply(web.slice(&pods.each_ref()));
    site.apply(&Service::new("empty", "10.96.0.81").tcp(80, TARGET_PORT));
    let clients =
        [shop1.pod("shop-client"), plant1.pod("plant-client"), depot1.pod("depot-client")];
    let near: [&[&str]; 3] = [&["shop"], &["plant"], &["depot", "spare"]];
    clients.iter().zip(near).for_each(|(client, names)| client.reaches(at(VIP), names));
    clients[1].is_refused(at(EMPTY));
    // The data age takes longest to reach its limit, so this fault comes first.
    let uplink = Uplink::meter(&site, &[]);
    uplink.cut(&depot1);

    let rules = shipped::rules();
    let prometheus = Prometheus::start(&site, &[&shop1, &shop2, &plant1, &plant2, &depot1], &rules);
    let attempt = |client: &Host, address| {
        drop(client.connect_within(address, Duration::from_millis(300)).and_then(|c| c.ask()));
    };
    let traffic = clients.each_ref().map(|client| move || attempt(client, at(VIP)));
    let faults = [
        "NearsideAddressUnheld plant",
        "NearsideAgentMissing shop shop-2",
        "NearsideBackendsOut depot depot-1",
        "NearsideConntrackFilling plant plant-1",
        "NearsideDataOld depot depot-1",
        "NearsideDroppingPackets shop shop-1",
        "NearsideMapNearlyFull plant plant-1",
        "NearsidePeerDead shop",
        "NearsideRefusingClients plant plant-1",
        "NearsideTrafficLeavingPool shop",
        "NearsideUnhealthy plant-2",
    ];
    let wait_for = |prefixes: &[&str]| {
        let wanted = faults.iter().filter(|fault| prefixes.iter().any(|p| fault.starts_with(p)));
        let wanted = BTreeSet::from_iter(wanted.map(|fault| fault.to_string()));
        eventually_with_backoff(&format!("{wanted:?}"), || {
            let fired = fired(&prometheus);
            if fired.is_superset(&wanted) { Ok(()) } else { Err(fired) }
        });
    };
    let count = |query: &str| prometheus.query(query).len();
    repeat_during(Duration::from_millis(100), traffic, |_| {
        eventually_eq(|| count(r#"nearside_peers{state="alive"} == 1"#), 4);
        let is_busy = r#"increase(nearside_pool_connections_total{destination="inside"}[1m]) > 20"#;
        eventually_eq(|| count(is_busy), 3);
        let so_far = fired(&prometheus);
        assert!(so_far.iter().all(|alert| alert == "NearsideDataOld depot depot-1"), "{so_far:?}");

        // A printer has the address that the plant is to announce.
        let printer = site.bare_node("printer");
        printer.ip(&format!("address add {FLOATING_IP}/24 dev eth0"));
        let till = Service::new("till", "10.96.0.82").tcp(80, TARGET_PORT);
        site.apply(just_changed(till.slice(&[&pods[1]])));
        site.apply(&till.annotated("nearside/addresses", FLOATING_IP));
        // A pod crashes on the node that has no uplink, and the shop loses the node with its only
        // pod.
        servers[3] = None;
        drop(shop2.take_agent());
        site.switch.ip("link set node2 nomaster");
        let plain = shop1.pod("plain");
        let _server = plain.serve(TARGET_PORT);
        let _holder = use_up_the_source_ports(&shop1, &plain);
        let failing = [(&clients[1], at(EMPTY)), (&*shop1, (plain.ipv4, TARGET_PORT).into())];
        let failing = failing.map(|(client, address)| move || attempt(client, address));
        repeat_during(Duration::from_millis(100), failing, |_| {
            let of_the_shop =
                ["NearsideAgent", "NearsidePeer", "NearsideTraffic", "NearsideDropping"];
            wait_for(&of_the_shop);
            wait_for(&["NearsideAddress", "NearsideBackends", "NearsideRefusing"]);
        });

        for choices in [&[][..], &[("pool", "shop"), ("node", "shop-1")]] {
            eventually_eq(|| shipped::queries_without_data(&prometheus, choices), [""; 0]);
        }
        eventually_eq(|| ranking(&prometheus), ["shop 1", "depot 0", "plant 0"]);
    });

    // A replaced board starts with no snapshot while its uplink is down.
    uplink.cut(&plant2);
    drop(plant2.take_agent());
    fs::remove_dir_all(plant2.state_dir()).unwrap();
    plant2.launch_agent(plant2.agent_command().args(FLAGS));
    fill_conntrack(&plant1);
    wait_for(&["Nearside"]);

    let names =
        rules["groups"][0]["rules"].as_array().unwrap().iter().map(|rule| rule["alert"].as_str());
    assert_eq!(BTreeSet::from_iter(names), faults.map(|fault| fault.split(' ').next()).into());
    // The shop's node may notice the silent pod before the dead node, and the new agent may take
    // long enough to start that it counts as missing.
    let possible = ["NearsideBackendsOut shop shop-1", "NearsideAgentMissing plant plant-2"];
    let mut fired = fired(&prometheus);
    fired.retain(|alert| !possible.contains(&alert.as_str()));
    assert_eq!(Vec::from_iter(fired), faults);
}

/// Returns the pools in the order in which the dashboard's first table opens, with the column that
/// ranks them.
fn ranking(prometheus: &Prometheus) -> Vec<String> {
    let dashboard = shipped::dashboard();
    let table =
        dashboard["panels"].as_array().unwrap().iter().find(|p| p["type"] == "table").unwrap();
    let names = &table["transformations"][1]["options"]["renameByName"];
    let ranks = |target: &&Value| {
        let column = format!("Value #{}", target["refId"].as_str().unwrap());
        names[column] == table["options"]["sortBy"][0]["displayName"]
    };
    let target = table["targets"].as_array().unwrap().iter().find(ranks).unwrap();
    let rows = prometheus.query(&shipped::expand(&dashboard, &target["expr"], &[]));
    let mut rows = Vec::from_iter(rows.iter().map(|row| {
        (shipped::number(&row["value"]).round() as u8, row["metric"]["pool"].as_str().unwrap())
    }));
    rows.sort_by_key(|&(share, pool)| (std::cmp::Reverse(share), pool));
    rows.into_iter().map(|(share, pool)| format!("{pool} {share}")).collect()
}
