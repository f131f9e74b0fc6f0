//! The address leaves a node that is cordoned, disabled or cleaned up.

use std::{fs, time::Duration};

use nearside_lab::{eventually_eq, output, repeat_during};
use serde_json::json;

use super::{SHOP, Shop, frontends};

const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

#[test]
fn a_cordoned_or_excluded_holder_hands_over_and_the_last_one_still_serves() {
    let shop = Shop::start(3);
    let (everyone, Shop { pool, .. }) = (shop.everyone(), &shop);
    let cordon = |member: usize| {
        pool.members[member].change_node(&pool.site, &SHOP, json!({ "unschedulable": true }))
    };
    let label = |member: usize, value| {
        pool.members[member].change_node(&pool.site, &[SHOP[0], (EXCLUDED, value)], json!({}))
    };
    let [first, _] = shop.holders(&everyone);
    // This client repeats an ARP or NDP request only after a minute, so a single unanswered request
    // fails the scenario.
    let newcomer = &pool.site.bare_node("newcomer");
    for family in ["ipv4", "ipv6"] {
        newcomer.sysctl(&format!("{family}/neigh/eth0/retrans_time_ms"), "60000");
    }
    let resolve = || {
        for frontend in frontends() {
            output(newcomer.command("ip").args(["neighbour", "flush", "all"]));
            newcomer
                .transient_udp(frontend, Duration::from_secs(1))
                .send_to(b"?", frontend)
                .unwrap();
            let mut show = newcomer.command("ip");
            show.args(["neighbour", "show", &frontend.ip().to_string()]);
            let is_resolved = |_| output(&mut show).contains("lladdr");
            assert!((0..500).any(is_resolved), "nobody answered for {frontend}");
        }
    };
    repeat_during(Duration::from_millis(5), [resolve], |_| {
        cordon(first);
        eventually_eq(|| shop.holders(&everyone).contains(&first), false);
        let [second, _] = shop.holders(&everyone);
        let third = 3 - first - second;
        label(second, "");
        eventually_eq(|| shop.holders(&everyone), [third; 2]);
        cordon(third);
        label(first, "false");
        eventually_eq(|| shop.holders(&everyone), [first; 2]);
        label(first, "true");
    });
    // Every node is cordoned or excluded now, and a failover still works.
    pool.site.api_server().stop();
    assert_eq!(shop.holders(&everyone), [first; 2]);
    pool.set_cut_off(first, true);
    shop.holders(&shop.all_but(first));
}

#[test]
fn a_node_that_is_disabled_retired_or_cleaned_up_gives_its_addresses_up() {
    let mut shop = Shop::start(5);
    shop.pool.site.api_server().stop();
    let mut left = shop.everyone();
    for way in ["file", "retire", "cleanup", "no peers"] {
        let [holder, _] = shop.holders(&left);
        let node = &mut shop.pool.members[holder].node;
        if way == "file" {
            fs::write(node.state_dir().join("disabled"), "").unwrap();
        } else {
            assert!(node.take_agent().terminate().success());
        }
        match way {
            "retire" => node.launch_agent(node.agent_command().arg("--disabled")),
            "cleanup" => node.wipe_datapath(),
            "no peers" => node.start_agent(&[]),
            _ => {}
        }
        left.retain(|&member| member != holder);
        // If the node went on answering, its peers would have to wait and then evict it.
        let leases = shop.pool.members[holder].node.pinned_map("leases");
        if way == "no peers" {
            eventually_eq(|| shop.pool.members[holder].node.dump("leases").len(), 0);
        } else {
            eventually_eq(|| leases.exists(), false);
        }
        for (frontend, next) in frontends().into_iter().zip(shop.holders(&left)) {
            assert_eq!(shop.resolve(&shop.client, frontend), Some(next), "{way}");
        }
    }
}
