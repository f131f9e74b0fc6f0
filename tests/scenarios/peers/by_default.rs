//! Peers in a default install. The agents get their flags from the plain manifest.

use std::{fs, net::UdpSocket};

use nearside_lab::{ApiProxy, Member, Pool, eventually_eq, node};
use serde_json::json;

use super::{
    SHOP,
    healing::{gives_up, without_wrong_answers},
    serves_all,
};

pub fn give_key(member: &Member, key: &str) {
    fs::write(member.key_file().with_extension("new"), key).unwrap();
    fs::rename(member.key_file().with_extension("new"), member.key_file()).unwrap();
}

/// Starts two nodes with two pods each, whose Services use any node's pods.
pub fn install(labels: &[(&str, &str)]) -> Pool {
    let mut pool = Pool::of_the_manifest(&[2, 2], labels);
    pool.members.iter_mut().for_each(Member::start_agent);
    pool
}

#[test]
fn agents_serve_until_the_key_comes_and_then_never_use_a_rebooted_nodes_old_addresses() {
    for labels in [&SHOP[..], &[]] {
        let mut pool = install(labels);
        serves_all(&pool);
        assert!(pool.members.iter().all(|member| member.peer_states().is_empty()));
        let status = crate::tools::json(&pool.members[0].node, "status");
        assert!(status["agent"]["warnings"].to_string().contains("nearside-peer-key"));

        // Like a missing key, another program on the peer port only delays the peers.
        let squatter =
            pool.members[0].node.within(|| UdpSocket::bind(("0.0.0.0", Pool::PORT)).unwrap());
        pool.members.iter().for_each(|member| give_key(member, Pool::KEY));
        pool.members[0].node.wait_for_log(&["serving without peers", "--peer-port"]);
        serves_all(&pool);
        drop(squatter);
        pool.wait_for_peers();

        pool.site.api_server().stop();
        without_wrong_answers(&mut pool, |pool| {
            pool.set_cut_off(1, true);
            pool.members[1].power_off();
            gives_up(&pool.members[0], &pool.members[1]);
            pool.members[1].shuffle_pods();
            pool.set_cut_off(1, false);
            pool.members[1].start_agent();
            serves_all(pool);
        });
    }
}

#[test]
fn nodes_without_a_pool_are_neither_watched_nor_contacted_once_they_are_many() {
    let mut pool = install(&[]);
    pool.members.iter().for_each(|member| give_key(member, Pool::KEY));
    let add_node = |pool: &Pool, name: &str, address: &str| {
        let mut object = node(name, &[]);
        object["status"]["addresses"] = json!([{ "type": "InternalIP", "address": address }]);
        pool.site.apply(object);
    };
    add_node(&pool, "on-another-subnet", "10.0.9.1");
    add_node(&pool, "on-this-subnet", "10.0.0.99");
    eventually_eq(|| pool.members[0].peer_states(), ["alive", "unheard"]);
    assert_eq!(pool.members[0].status()["nodes"][1]["node"], "on-this-subnet");

    (0..70).for_each(|number| add_node(&pool, &format!("more-{number}"), "10.0.0.98"));
    pool.members.iter().for_each(|member| eventually_eq(|| member.peer_states().len(), 0));
    serves_all(&pool);

    // A new agent reads one short page of those Nodes, and sends nothing to any of them.
    let proxy = ApiProxy::start(&pool.site);
    let member = &mut pool.members[0];
    assert!(member.node.take_agent().terminate().success());
    member.node.nft(
        "add table inet tap; add counter inet tap sent
        add chain inet tap out { type filter hook output priority 0; }
        add rule inet tap out udp dport 10357 counter name sent",
    );
    member.node.launch_agent(member.command_of_the_manifest().args(ApiProxy::FLAGS));
    proxy.wait_for_requests(1, |request| request.watches("nodes"));
    member.node.wait_for_log(&["from a full list"]);
    let is_for_others = |request: &nearside_lab::ApiRequest| {
        let labels = request.parameter("labelSelector");
        // The Nodes that have a weight are watched for another reason, and there are none here.
        request.resource() == "nodes"
            && !labels.is_empty()
            && !labels.starts_with("nearside/weight")
    };
    serves_all(&pool);
    assert_eq!(proxy.count(is_for_others), 1);
    assert_eq!(
        proxy.count(|request| is_for_others(request) && request.parameter("limit") == "33"),
        1
    );
    assert_eq!(pool.members[0].node.nft_counter("inet tap sent"), 0);

    // Nodes that share a pool label still become peers in a cluster of this size.
    for member in &pool.members {
        let mut object = node(&member.node.name, &SHOP);
        object["status"]["addresses"] =
            json!([{ "type": "InternalIP", "address": member.node.ipv4 }]);
        pool.site.apply(object);
    }
    pool.wait_for_peers();
}
