//! The overview of a pool in which one agent is of release 0.1.0.

use nearside_lab::{Service, eventually_eq};
use serde_json::{Value, json};

use super::{ADDRESS, overview_where, shop};
use crate::{TARGET_PORT, upgrade::from_0_1_0::released};

#[test]
fn an_old_peer_is_shown_by_its_record_and_is_sent_nothing_that_it_would_reject() {
    let mut pool = shop(2);
    pool.members[1].node.wipe_datapath();
    pool.members[1].launch_build(&released());
    assert!(pool.members[1].node.wait_until_serving());
    let [new, old] = [0, 1].map(|member| &pool.members[member].node);
    let cordoned = json!({ "unschedulable": true });
    pool.members[0].change_node(&pool.site, &super::SHOP, cordoned);
    let web = Service::new("web", "10.96.0.80").tcp(80, TARGET_PORT);
    pool.site.apply(web.slice(&[&pool.members[1].places[0].0]));
    pool.site.apply(&web.with("externalIPs", json!([ADDRESS])));

    for _ in 0..5 {
        let overview = overview_where(new, |overview| overview["addresses"][0]["node"] == "n2");
        let fields =
            ["version", "health", "holds", "summary"].map(|key| &overview["nodes"][1][key]);
        assert_eq!(json!(fields), json!(["0.1.0", "running", [ADDRESS], null]));
    }
    eventually_eq(|| crate::tools::json(new, "status --pool")["findings"].take(), json!([]));
    let status = old.with_agent_settings(released()).args(["status", "-ojson"]).output().unwrap();
    let status: Value = serde_json::from_slice(&status.stdout).unwrap();
    assert_eq!(status["agent"]["peers"]["rejected"]["malformed"], 0);
}
