//! A device outside the pool has the pool's address.

use nearside_lab::{Node, Wiretap, eventually_eq};

use super::{Shop, frontends, pass, warnings};

const MAC: &str = "02:00:00:00:be:ef";

fn printer(shop: &Shop) -> Node {
    let printer = shop.pool.site.bare_node("printer");
    printer.ip(&format!("link set eth0 address {MAC}"));
    printer
}

fn set_addresses(printer: &Node, verb: &str) {
    printer.ip(&format!(
        "address {verb} 10.0.0.240/24 dev eth0
        address {verb} fd00::f0/64 dev eth0 nodad"
    ));
}

#[test]
fn an_address_that_another_device_has_is_reported_and_announced_only_once_it_is_free() {
    let shop = Shop::without_a_service(2);
    let printer = printer(&shop);
    let _server = printer.serve_as(9100, "printer");
    set_addresses(&printer, "add");
    let nodes = Vec::from_iter(shop.pool.members.iter().map(|member| &member.node));
    let claims = ["arp saddr ip 10.0.0.240", "ip6 saddr fd00::f0"];
    let wiretap = Wiretap::on(&shop.pool.site, &nodes, "claims", &claims);
    shop.add_service();
    shop.pool.site.api_server().stop();
    for member in &shop.pool.members {
        eventually_eq(|| warnings(&member.node).len(), 2);
        for frontend in frontends() {
            let ip = frontend.ip();
            member.node.wait_for_log(&["ERROR", MAC, &format!("for {ip};"), "does not announce"]);
            for host in [&*shop.client, &member.node, &member.places[0].0] {
                assert_eq!(host.ask((ip, 9100).into()).unwrap(), "printer");
            }
        }
    }
    pass(3.0);
    assert_eq!(wiretap.packets(), 0);

    set_addresses(&printer, "delete");
    shop.holders(&[0, 1]);
    for member in &shop.pool.members {
        eventually_eq(|| warnings(&member.node).len(), 0);
    }
}

#[test]
fn a_device_that_appears_later_is_reported_and_does_not_get_the_address() {
    let shop = Shop::start(2);
    let holders = shop.holders(&[0, 1]);
    shop.pool.site.api_server().stop();
    let before = frontends().map(|frontend| shop.takings(frontend));
    // The device announces its IPv4 address, and stays quiet about the other.
    let printer = printer(&shop);
    set_addresses(&printer, "add");
    printer.sysctl("ipv4/conf/eth0/arp_notify", "1");
    printer.ip(&format!("link set eth0 address {MAC}"));
    let is_reported = |holder: usize, ip: String| {
        let warnings = warnings(&shop.pool.members[holder].node);
        warnings.iter().any(|text| [MAC, &ip, "keeps it"].iter().all(|part| text.contains(part)))
    };
    for (frontend, holder) in frontends().into_iter().zip(holders) {
        eventually_eq(|| is_reported(holder, frontend.ip().to_string()), true);
    }
    assert_eq!(shop.holders(&[0, 1]), holders);
    let lease_ends = shop.pool.members.iter().flat_map(|member| member.node.dump("leases"));
    assert_eq!(lease_ends.filter(|lease| lease["value"]["expires"] != 0).count(), 2);

    set_addresses(&printer, "delete");
    shop.pool.members.iter().for_each(|member| eventually_eq(|| warnings(&member.node).len(), 0));
    assert_eq!(frontends().map(|frontend| shop.takings(frontend)), before);
}
