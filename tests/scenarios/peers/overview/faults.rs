//! For each real fault, the first screen of the table and of the page names the cause.

use std::{thread, time::Duration};

use nearside_lab::{
    Browser, Node, Pool, Screen, Service, Site, Uplink, at, eventually, eventually_eq,
};
use rustix::process::Signal;
use serde_json::json;

use super::{ADDRESS, SHOP, add_web, inspect, open_page, overview_where, settled_holder, shop};
use crate::{
    TARGET_PORT,
    tools::{has_row, metrics::scrape},
};

/// Waits until the first finding of `status --pool` has all of `parts`. Returns the exit code, and
/// the output's rows with one space between the cells.
#[track_caller]
fn table_says(node: &Node, parts: &[&str]) -> (i32, Vec<String>) {
    eventually(&format!("{parts:?} in the first finding"), || {
        let output = node.nearside("status").arg("--pool").output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let rows = text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        let rows = Vec::from_iter(rows);
        let first = rows.get(2..4).unwrap_or_default().join(" ");
        if !parts.iter().all(|part| first.contains(part)) {
            thread::sleep(Duration::from_millis(250));
            return Err(text);
        }
        println!("{text}");
        let lines: usize = text.lines().map(|line| line.len().div_ceil(80).max(1)).sum();
        assert!(lines < 24, "the output does not fit in a terminal:\n{text}");
        Ok((output.status.code().unwrap(), rows))
    })
}

#[track_caller]
fn page_says(browser: &mut Browser, picture: &str, parts: &[&str]) {
    browser.wait_on_screen(".finding:first-child", parts);
    inspect(browser, picture);
}

#[test]
fn a_misspelt_tier_a_hung_pod_an_unheld_address_and_a_dead_node_are_named_first() {
    let pool = shop(3);
    let (site, [n1, n2]) = (&pool.site, [0, 1].map(|member| &pool.members[member].node));
    let (_ui, mut browser) = open_page(n1, Screen::PHONE);
    let mut both_say = |picture, parts: &[&str]| {
        page_says(&mut browser, picture, parts);
        table_says(n1, parts)
    };
    let (code, rows) = both_say("well", &["All is well"]);
    assert_eq!(code, 0);
    has_row(&rows, &format!("n3 10.0.0.13 {} healthy manifests - 0", env!("CARGO_PKG_VERSION")));

    let till = Service::new("till", "10.96.0.81").tcp(80, TARGET_PORT);
    site.apply(till.slice(&[&pool.members[1].places[0].0]));
    site.apply(&till.clone().annotated("nearside/locality", "node,pol"));
    let cause = ["Service default/till", "nearside/locality: unknown tier \"pol\""];
    assert_eq!(both_say("tier", &cause).0, 1);
    site.apply(&till.annotated("nearside/locality", "node,pool"));
    both_say("well", &["All is well"]);

    // Only the pod's own node probes it, so the cause has to come from that peer.
    let pod = n2.pod("stock");
    let nginx = pod.nginx(7000, r#"return 200 "stock\n";"#);
    let stock = Service::new("stock", "10.96.0.82").tcp(80, 7000);
    let stock = stock.annotated("nearside/health-check", "http:/ready");
    site.apply(stock.slice(&[&pod]));
    site.apply(&stock);
    n2.reaches(at("10.96.0.82:80"), &["stock"]);
    nginx.pause();
    let backend = format!("{}:7000/TCP of default/stock on n2 is ejected", pod.ipv4);
    let (_, rows) = both_say("hung", &[&backend, "(HTTP GET /ready) connected, but got no answer"]);
    has_row(&rows, "healthy manifests - 1");
    nginx.signal(Signal::CONT);
    both_say("well", &["All is well"]);

    let printer = site.bare_node("printer");
    printer
        .ip(&format!("link set eth0 address 02:00:00:00:be:ef\naddress add {ADDRESS}/24 dev eth0"));
    add_web(&pool);
    let cause = ["No node holds 10.0.0.240", "default/web", "Another device, 02:00:00:00:be:ef,"];
    assert_eq!(both_say("unheld", &cause).0, 1);
    printer.ip(&format!("address delete {ADDRESS}/24 dev eth0"));
    settled_holder(&pool);

    pool.set_cut_off(2, true);
    let (code, rows) = both_say("dead", &["Node n3 has been down since ", "Check its power"]);
    assert_eq!(code, 1);
    has_row(&rows, "n3 10.0.0.13 - down - - -");
    table_says(&pool.members[2].node, &["Node n3 has been cut off from all 2 of its peers"]);
}

#[test]
fn a_pool_address_outside_the_nodes_subnet_and_a_stopped_agent_are_named_first() {
    let mut pool = shop(2);
    assert!(pool.members[1].node.take_agent().terminate().success());
    let n1 = &pool.members[0].node;
    assert_eq!(table_says(n1, &["The agent on n2 has been silent since "]).0, 0);

    let mut object = nearside_lab::node("n1", &SHOP);
    object["metadata"]["annotations"] = json!({ "nearside/pool-addresses": "10.0.9.240" });
    pool.site.apply(object);
    let web = Service::new("web", "10.96.0.80").tcp(80, TARGET_PORT).balanced(json!([]));
    pool.site.apply(&web.with("loadBalancerClass", "nearside/pool"));
    table_says(n1, &["No node holds 10.0.9.240, the address of default/web", "on no subnet of n1"]);
    assert_eq!(scrape(n1)["nearside_unheld_addresses"], 1.0);
}

#[test]
fn a_dead_node_is_still_down_after_a_restart_and_an_agent_that_cannot_ask_says_so() {
    let mut pool = Pool::on(Site::with_manifests(), &[1, 0], &SHOP);
    pool.set_cut_off(1, true);
    eventually_eq(|| pool.members[0].peer_states().join(" ").contains("dead"), true);
    let n1 = &mut pool.members[0];
    assert!(n1.node.take_agent().terminate().success());
    n1.start_agent();
    eventually_eq(|| n1.peer_states().join(" ").contains("unheard"), true);
    assert_eq!(table_says(&n1.node, &["Node n2 has been down since "]).0, 1);

    assert!(n1.node.take_agent().terminate().success());
    let _intruder = n1.node.serve(Pool::PORT);
    n1.start_agent();
    table_says(&n1.node, &["talks to no other node", "--peer-port"]);
}

/// The link drops packets silently, as a real one does, which takes up to a minute to notice.
#[test]
fn a_lost_uplink_is_named_first() {
    let pool = Pool::start(&[1, 1], &SHOP);
    let (uplink, n1) = (Uplink::meter(&pool.site, &[]), &pool.members[0].node);
    table_says(n1, &["All is well"]);
    pool.members.iter().for_each(|member| uplink.cut(&member.node));
    let cause = ["The whole pool has been offline since ", "check the uplink"];
    let (code, rows) = table_says(n1, &cause);
    assert_eq!(code, 0, "an offline pool still serves");
    has_row(&rows, "healthy offline for ");
    let (_ui, mut browser) = open_page(n1, Screen::PHONE);
    page_says(&mut browser, "uplink", &cause);
    browser.set_screen(Screen::LAPTOP);
    browser.wait_for(".node.cut", &["n2", "Offline since"]);
    inspect(&mut browser, "uplink-laptop");
    overview_where(n1, |overview| overview["nodes"][1]["summary"]["offline"]["since"].is_string());
}
