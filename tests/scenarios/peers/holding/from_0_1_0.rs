//! A pool with agents of this release and of release 0.1.0.

use nearside_lab::{Wiretap, eventually_eq};
use serde_json::json;

use super::{SHOP, Shop, frontends, pass, warnings};
use crate::upgrade::from_0_1_0::released;

/// Waits until no node but an address's holder answers for it.
#[track_caller]
fn only_holders_answer(shop: &Shop, holders: [usize; 2], name: &str) {
    let claims = ["arp saddr ip 10.0.0.240", "ip6 saddr fd00::f0 icmpv6 type nd-neighbor-advert"];
    for ((frontend, holder), claim) in frontends().into_iter().zip(holders).zip(claims) {
        let other = &shop.pool.members[1 - holder].node;
        let name = format!("{name}{}", u8::from(frontend.is_ipv4()));
        let wiretap = Wiretap::on(&shop.pool.site, &[other], &name, &[claim]);
        assert_eq!(shop.resolve(&shop.client, frontend), Some(holder));
        assert_eq!(wiretap.packets(), 0);
    }
}

#[test]
fn a_pool_of_both_releases_has_one_holder_through_restarts_and_a_cordon() {
    let mut shop = Shop::start(2);
    shop.holders(&[0, 1]);
    shop.pool.members[1].node.wipe_datapath();
    eventually_eq(|| shop.holders(&[0]), [0; 2]);
    let start_old = |shop: &mut Shop| {
        shop.pool.members[1].launch_build(&released());
        assert!(shop.pool.members[1].node.wait_until_serving());
        eventually_eq(|| shop.pool.members[0].peer_states(), ["alive"]);
    };
    start_old(&mut shop);
    pass(1.0);
    only_holders_answer(&shop, [0; 2], "joined");
    let leases = shop.pool.members[0].node.dump("leases");
    assert!(leases.len() == 2 && leases.iter().all(|lease| lease["value"]["expires"] != u32::MAX));

    // The old release knows nothing of leases, so it takes the addresses, which ends the leases.
    drop(shop.pool.members[0].node.take_agent());
    let ended = |shop: &Shop| {
        let leases = shop.pool.members[0].node.dump("leases");
        leases.iter().filter(|lease| lease["value"]["expires"] == 0).count()
    };
    eventually_eq(|| ended(&shop), 2);
    only_holders_answer(&shop, [1; 2], "killed");
    shop.pool.members[0].start_agent();
    eventually_eq(|| shop.pool.members[0].peer_states(), ["alive"]);
    pass(2.5);
    only_holders_answer(&shop, [1; 2], "returned");

    assert!(shop.pool.members[1].node.take_agent().terminate().success());
    eventually_eq(|| shop.holders(&[0]), [0; 2]);
    start_old(&mut shop);
    shop.pool.members[0].change_node(&shop.pool.site, &SHOP, json!({ "unschedulable": true }));
    eventually_eq(|| shop.pool.members[0].node.dump("leases").len(), 0);
    only_holders_answer(&shop, [1; 2], "cordoned");
    assert_eq!(warnings(&shop.pool.members[0].node), [""; 0]);
}
