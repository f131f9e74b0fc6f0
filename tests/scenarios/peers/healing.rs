//! Peers tell each other their pods' addresses and health while the API server is unreachable.

use std::{
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use nearside_lab::{
    Member, Pool, Service, at, eventually, eventually_eq, pod_reference, repeat_during,
};
use serde_json::json;

use super::{SHOP, serves_all};
use crate::{TARGET_PORT, VIP, tools};

/// Runs `work` while each node sends requests to every Service on both paths. A request may fail,
/// but a wrong pod must never answer it.
pub fn without_wrong_answers(pool: &mut Pool, work: impl FnOnce(&mut Pool)) {
    let pods =
        Vec::from_iter(pool.members.iter().map(|m| m.node.pod(&format!("on-{}", m.node.name))));
    let unhooked = Vec::from_iter(pods.iter().map(|pod| pool.site.unhooked(pod)));
    let (services, answered) = (&pool.services(), &AtomicUsize::new(0));
    let rounds = pods.iter().chain(&unhooked).map(|client| {
        let mut services = services.iter().cycle();
        move || {
            let (frontend, uid) = services.next().unwrap();
            let connection = client.connect_within(*frontend, Duration::from_millis(50));
            if let Ok(answer) = connection.and_then(|connection| {
                connection.0.set_read_timeout(Some(Duration::from_millis(300)))?;
                connection.ask()
            }) {
                assert_eq!(answer, *uid, "{} at {frontend}", client.name);
                answered.fetch_add(1, Relaxed);
            }
        }
    });
    repeat_during(Duration::from_millis(3), rounds, |_| work(pool));
    assert!(answered.load(Relaxed) > services.len());
}

/// Waits until `member` refuses the Services of all of `lost`'s pods. The agent updates Services
/// one after another, and the pods must not change addresses until it has updated the last.
#[track_caller]
pub fn gives_up(member: &Member, lost: &Member) {
    for (_, _, uid) in &lost.places {
        member.node.is_refused(lost.frontend_of(uid));
    }
}

fn origins(member: &Member, service: &str) -> serde_json::Value {
    let explained = tools::json(&member.node, &format!("explain {service}"));
    let endpoint = &explained["services"][0]["routes"][0]["endpoints"][0];
    json!([endpoint["addressFrom"], endpoint["listedAddress"], endpoint["reason"]])
}

#[test]
fn a_pool_that_reboots_offline_finds_its_pods_and_ignores_stale_api_addresses() {
    let mut pool = Pool::start(&[3, 3, 3], &SHOP);
    serves_all(&pool);
    pool.site.api_server().stop();
    without_wrong_answers(&mut pool, |pool| {
        pool.members.iter_mut().for_each(Member::power_off);
        pool.members.iter_mut().for_each(Member::shuffle_pods);
        pool.members.iter_mut().for_each(Member::launch_agent);
        serves_all(pool);
        assert_eq!(origins(&pool.members[0], "pod-2-1"), json!(["peer", "10.244.2.2", "chosen"]));
        assert_eq!(
            origins(&pool.members[1], "pod-2-1"),
            json!(["runtime", "10.244.2.2", "chosen"])
        );

        // With the peers' agents down too, a new agent has only the state that the previous agent
        // left.
        pool.members.iter_mut().for_each(|member| drop(member.node.take_agent()));
        pool.members[0].start_agent();
        serves_all(pool);
        pool.members[1..].iter_mut().for_each(Member::start_agent);

        pool.site.api_server().resume(&pool.site.switch);
        pool.members.iter().for_each(|member| member.node.wait_for_log(&["from a full list"]));
        serves_all(pool);
        pool.publish_addresses();
        eventually_eq(|| origins(&pool.members[0], "pod-3-3"), json!(["peer", null, "chosen"]));
        serves_all(pool);
    });
}

#[test]
fn stale_api_addresses_are_not_used_for_a_peer_that_is_late_from_a_reboot() {
    let mut pool = Pool::start(&[2, 2], &SHOP);
    serves_all(&pool);
    without_wrong_answers(&mut pool, |pool| {
        pool.members.iter_mut().for_each(Member::power_off);
        pool.members.iter_mut().for_each(Member::shuffle_pods);
        pool.members[0].start_agent();
        pool.members[0].node.wait_for_log(&["from a full list"]);
        pool.members[0].node.is_refused(at("10.96.2.1:80"));
        pool.members[1].start_agent();
        serves_all(pool);
    });
}

#[test]
fn a_rebooted_nodes_endpoints_are_unused_until_it_reports_their_addresses() {
    let mut pool = Pool::start(&[2, 2, 2], &SHOP);
    serves_all(&pool);
    pool.site.api_server().stop();
    without_wrong_answers(&mut pool, |pool| {
        pool.set_cut_off(2, true);
        pool.members[2].power_off();
        pool.members[..2].iter().for_each(|member| gives_up(member, &pool.members[2]));
        assert_eq!(origins(&pool.members[0], "pod-3-1")[2], "nodeDead");
        pool.members[2].shuffle_pods();
        pool.set_cut_off(2, false);
        pool.members[1].start_agent();
        pool.members[1].node.is_refused(at("10.96.3.1:80"));
        pool.members[2].start_agent();
        serves_all(pool);
    });
}

#[test]
fn a_node_without_its_agent_keeps_its_endpoints() {
    let mut pool = Pool::start(&[1, 1], &SHOP);
    serves_all(&pool);
    pool.site.api_server().stop();
    let written = pool.members[0].node.set_ids();
    drop(pool.members[1].node.take_agent());
    eventually_eq(|| pool.members[0].peer_states(), ["agentless"]);
    pool.members[1].start_agent();
    pool.wait_for_peers();
    assert_eq!(pool.members[0].node.set_ids(), written);
}

#[test]
fn the_api_servers_addresses_are_used_for_a_node_without_an_agent() {
    let mut pool = Pool::start(&[0, 2], &SHOP);
    serves_all(&pool);
    drop(pool.members[1].node.take_agent());
    eventually_eq(|| pool.members[0].peer_states(), ["agentless"]);
    pool.members[1].shuffle_pods();
    pool.publish_addresses();
    pool.services()
        .iter()
        .for_each(|(frontend, uid)| pool.members[0].node.reaches(*frontend, &[uid]));
    assert_eq!(pool.members[0].status()["nodes"][0]["heeded"], true);
}

#[test]
fn a_pod_that_its_own_node_ejects_is_removed_on_the_peers_too() {
    let mut pool = Pool::start(&[1, 1], &SHOP);
    let service = Service::new("both", "10.96.0.80").tcp(80, TARGET_PORT);
    let places = pool.members.iter().flat_map(|member| &member.places);
    pool.site.apply(&service);
    pool.site.apply(
        places
            .fold(service.slice(&[]), |slice, (host, _, uid)| slice.and(host, pod_reference(uid))),
    );
    pool.members.iter().for_each(|member| member.node.wait_for_backends(&format!("{VIP}/6"), 2));
    pool.site.api_server().stop();

    let (host, server, uid) = pool.members[1].places.remove(0);
    drop(server);
    pool.members[1].node.reaches(at(VIP), &["pod-1-1"]);
    pool.members[0].node.wait_for_backends(&format!("{VIP}/6"), 1);
    assert_eq!(tools::json(&pool.members[0].node, "status")["agent"]["ejected"], json!([]));
    let _server = host.serve_as(TARGET_PORT, &uid);
    pool.members[0].node.wait_for_backends(&format!("{VIP}/6"), 2);
}

#[test]
fn nodes_without_a_pool_are_peers_even_at_an_address_that_dhcp_has_changed_offline() {
    let mut pool = Pool::start(&[0, 0], &[]);
    pool.site.api_server().stop();
    pool.members[1].power_off();
    pool.members[1]
        .node
        .ip("address delete 10.0.0.12/24 dev eth0\naddress add 10.0.0.99/24 dev eth0");
    pool.members[1].start_agent();
    eventually("the new address", || {
        let peer = pool.members[0].status()["nodes"][0].clone();
        if (&peer["address"], &peer["state"]) == (&json!("10.0.0.99"), &json!("alive")) {
            Ok(())
        } else {
            Err(peer)
        }
    });
}
