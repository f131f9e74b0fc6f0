//! The controller's decisions, read back as an agent would read them.

use std::collections::{BTreeMap, BTreeSet};

use fastrand::Rng;
use serde_json::{Value, json};

use super::{fleet::Fleet, matters, status};
use crate::{
    cluster::{
        Assignments, Change, Kind, Name, Recorded, State,
        pool_tests::{addresses, agent, name, node, node_at, put, random_change, service},
    },
    plan::clusters,
};

/// Runs one pass of a new controller, and writes the statuses into `services`. Pool 0 is that of
/// [`agent`]. Returns the complaints.
fn pass(services: &mut BTreeMap<Name, Value>, pools: &[String], can_list_ips: bool) -> Vec<String> {
    let mut state = State::new("none".into(), None);
    let nodes =
        pools.iter().enumerate().map(|(n, list)| node(&format!("n{n}"), &format!("p{n}"), list));
    let objects = services.values().map(|object| put(Kind::Service, object));
    state.apply_all(nodes.chain(objects), &mut BTreeSet::new());
    let decisions = Fleet::default().decide(&clusters::planner().pool_policy(), &state);
    for decision in &decisions {
        services.get_mut(&decision.service.name).unwrap()["status"]["loadBalancer"]["ingress"] =
            status::ingress(&decision.recorded, can_list_ips);
    }
    decisions.into_iter().filter_map(|decision| decision.complaint).collect()
}

fn shops(count: u16) -> Vec<String> {
    let subnets = (0..count).map(|shop| format!("10.{}.{}", shop / 256, shop % 256));
    subnets.map(|subnet| format!("{subnet}.240-{subnet}.242")).collect()
}

#[test]
fn no_change_moves_another_service_though_the_controller_restarts_each_time() {
    for (seed, count) in (0..24).zip([1, 3, 9].into_iter().cycle()) {
        let (mut random, mut services) = (Rng::with_seed(seed), BTreeMap::<Name, Value>::new());
        let (mut before, mut saved) = (BTreeMap::new(), Assignments::default());
        for _ in 0..30 {
            let (edited, object) = random_change(&mut random);
            let status = services.remove(&edited).map(|mut old| old["status"].take());
            if let Some(mut object) = object {
                object["status"] = status.unwrap_or_default();
                services.insert(edited.clone(), object);
            }
            before.remove(&edited);
            pass(&mut services, &shops(count), seed % 2 == 0);
            let state = agent(saved, services.values());
            let now = addresses(&state);
            assert!(
                before.iter().all(|(name, ip)| now.get(name) == Some(ip)),
                "seed {seed}: {before:?} to {now:?} with {}",
                json!(services)
            );
            if usize::from(count) <= Recorded::MAX_LISTED {
                let new_node = agent(Assignments::default(), services.values());
                assert_eq!(addresses(&new_node), now, "listed addresses need no memory");
            }
            (before, saved) = (now, state.assignments().clone());
        }
    }
}

#[test]
fn a_status_is_as_small_for_a_thousand_pools_as_for_nine() {
    let ingress = |pools: &[String]| {
        let mut services = BTreeMap::from_iter([1, 2].map(|n| (name(n), service(n, &[80]))));
        assert_eq!(pass(&mut services, pools, true), [""; 0]);
        services[&name(2)]["status"]["loadBalancer"]["ingress"].clone()
    };
    let ports = json!([{ "port": 80, "protocol": "TCP" }]);
    let by_position =
        json!([{ "hostname": "ipv4-address-2.pool.nearside.invalid", "ports": ports }]);
    assert_eq!(ingress(&shops(8)).as_array().unwrap().len(), 8);
    assert_eq!(ingress(&shops(9)), by_position);
    assert_eq!(ingress(&shops(1000)), by_position);
    let alike = vec![shops(1).remove(0); 1000];
    assert_eq!(ingress(&alike), json!([{ "ip": "10.0.0.241", "ipMode": "Proxy", "ports": ports }]));
    let overlapping = ["10.0.0.240-10.0.0.242".into(), "10.0.0.241-10.0.0.243".into()];
    assert_eq!(ingress(&overlapping), by_position);
}

#[test]
fn a_pool_that_is_short_of_addresses_is_named_and_a_pool_without_any_is_not() {
    let mut services = BTreeMap::from_iter([1, 2].map(|n| (name(n), service(n, &[80]))));
    let pools = ["10.0.0.240-10.0.0.242", "10.0.1.240", "none"].map(String::from);
    let [complaint] = &pass(&mut services, &pools, true)[..] else { panic!() };
    assert!(
        complaint.starts_with("no address in pool p1: 10.0.1.240:80/TCP belongs to Service ns/s1")
    );
    assert_eq!(services[&name(2)]["status"]["loadBalancer"]["ingress"][0]["ip"], "10.0.0.241");
}

#[test]
fn ips_are_listed_only_where_every_supported_kube_proxy_honours_their_mode() {
    let honours = |minor: &str| status::honours_ip_mode(&json!({ "major": "1", "minor": minor }));
    assert_eq!(["29", "32", "33", "34+", ""].map(honours), [false, false, true, true, false]);
    let emulating =
        json!({ "major": "1", "minor": "34", "emulationMajor": "1", "emulationMinor": "31" });
    assert!(!status::honours_ip_mode(&emulating));
}

#[test]
fn a_restarted_controller_does_not_promise_a_displaced_services_address_to_a_newcomer() {
    let (mut services, mut pools) = (BTreeMap::new(), shops(12));
    pools[0] = "10.0.0.240-10.0.0.241".into();
    let mut insisting = service(1, &[80]);
    insisting["spec"]["loadBalancerIP"] = "10.0.0.240".into();
    for (number, object) in [(1, insisting), (2, service(2, &[80]))] {
        services.insert(name(number), object);
    }
    pass(&mut services, &pools, true);
    // This position is taken in the first pool, where the Service then has the other address.
    services.get_mut(&name(2)).unwrap()["status"]["loadBalancer"]["ingress"][0]["hostname"] =
        "ipv4-address-1.pool.nearside.invalid".into();
    services.insert(name(3), service(3, &[80]));
    let mut state = State::new("none".into(), None);
    let objects = services.values().map(|object| put(Kind::Service, object));
    let nodes =
        pools.iter().zip(0..).map(|(list, n)| node(&format!("n{n}"), &format!("p{n}"), list));
    state.apply_all(nodes.chain(objects), &mut BTreeSet::new());
    let decisions = Fleet::default().decide(&clusters::planner().pool_policy(), &state);
    assert_eq!(
        Vec::from_iter(decisions.iter().map(|d| d.complaint.is_some())),
        [false, false, true]
    );
}

#[test]
fn a_node_of_another_shop_with_the_same_subnet_takes_no_address() {
    let mut state = State::new("none".into(), None);
    let objects = [
        node("a", "shop", "192.168.1.240"),
        node_at("b", "another-shop", "192.168.1.240"),
        put(Kind::Service, &service(1, &[80])),
    ];
    state.apply_all(objects, &mut BTreeSet::new());
    let decisions = Fleet::default().decide(&clusters::planner().pool_policy(), &state);
    assert_eq!(status::summary(&decisions[0].recorded), "192.168.1.240");
}

#[test]
fn only_a_service_that_is_or_was_involved_with_addresses_causes_a_pass() {
    let (policy, mut state) = (clusters::planner().pool_policy(), State::new("none".into(), None));
    let mut plain = service(1, &[80]);
    (plain["spec"]["type"], plain["spec"]["loadBalancerClass"]) = ("ClusterIP".into(), Value::Null);
    let mut listing = plain.clone();
    listing["spec"]["externalIPs"] = json!(["10.0.0.240"]);
    let [plain, listing, ours] =
        [plain, listing, service(1, &[80])].map(|o| put(Kind::Service, &o));
    let gone = Change::Remove(Kind::Service, name(1));
    for (change, expected) in [
        (&plain, false),
        (&gone, false),
        (&ours, true),
        (&plain, true),
        (&listing, true),
        (&gone, true),
    ] {
        assert_eq!(matters(&policy, &state, change), expected, "{change:?}");
        state.apply(change.clone(), &mut BTreeSet::new());
    }
}
