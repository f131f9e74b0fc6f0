//! What MetaServer's store misses while the cloud is away, and keeps for ever afterwards.

use std::time::{Duration, Instant};

use nearside_lab::{Service, at, eventually, eventually_eq};

use super::Shop;
use crate::{TARGET_PORT, VIP, tools};

const DOOMED: &str = "10.96.0.81:80";

/// Makes N1 miss the deletion of a Service and of a slice, and waits until both are gone.
fn delete_during_an_outage(shop: &mut Shop) {
    let _server = shop.n1.serve(TARGET_PORT);
    shop.n1.start_agent(&[]);
    let doomed = Service::new("doomed", "10.96.0.81").tcp(80, TARGET_PORT);
    let second = || shop.service.slice(&[&shop.n1]).named("second");
    shop.site.apply(&doomed);
    shop.site.apply(second());
    shop.n1.reaches(at(VIP), &["n1", "n2"]);
    eventually_eq(|| shop.has_frontend(DOOMED), true);

    shop.n1.platform().go_offline();
    shop.site.delete(&doomed);
    shop.site.delete(second());
    shop.n1.platform().go_online();
    let returned_at = Instant::now();
    eventually_eq(|| shop.has_frontend(DOOMED), false);
    shop.n1.wait_for_backends(&format!("{VIP}/6"), 1);
    assert!(returned_at.elapsed() < Duration::from_secs(60), "{:?}", returned_at.elapsed());
}

#[test]
#[ignore = "long"]
fn what_is_deleted_during_an_outage_goes_within_a_minute_and_no_offline_restart_revives_it() {
    let mut shop = Shop::new();
    delete_during_an_outage(&mut shop);
    shop.n1.platform().go_offline();
    let cut_at = Instant::now();
    for _ in 0..2 {
        assert!(shop.n1.take_agent().terminate().success());
        shop.n1.wipe_datapath();
        shop.n1.start_agent(&[]);
        shop.n1.wait_for_log(&["cannot watch Services", "the uplink is down"]);
        assert!(!shop.has_frontend(DOOMED));
        shop.n1.wait_for_backends(&format!("{VIP}/6"), 1);
        eventually("the data older than the outage", || {
            let offline = cut_at.elapsed().as_secs();
            let age = tools::json(&shop.n1, "status")["agent"]["dataAgeSeconds"].as_u64();
            assert!(age >= Some(offline.saturating_sub(1)), "{age:?} after {offline} s");
            (offline > 2).then_some(()).ok_or(offline)
        });
    }
}

#[test]
#[ignore = "long"]
fn a_slice_that_changes_while_cloudcore_is_down_arrives_after_its_return() {
    let mut shop = Shop::new();
    let _server = shop.n1.serve(TARGET_PORT);
    shop.n1.start_agent(&[]);
    shop.site.apply(shop.service.slice(&[&shop.n1, &shop.n2]));
    shop.n1.reaches(at(VIP), &["n1", "n2"]);
    let change = || shop.site.apply(shop.service.slice(&[&shop.n1]));
    shop.site.cloud_core().stop_during(&shop.site, change);
    shop.n1.reaches(at(VIP), &["n1"]);
}

#[test]
#[ignore = "long"]
fn the_agent_follows_the_cluster_again_after_edgecore_restarts() {
    let mut shop = Shop::new();
    let _server = shop.n1.serve(TARGET_PORT);
    shop.n1.start_agent(&[]);
    shop.n1.edge_core().restart();
    for backend in [&shop.n1, &shop.n2] {
        shop.site.apply(shop.service.slice(&[backend]));
        shop.n1.reaches(at(VIP), &[&backend.name]);
    }
}
