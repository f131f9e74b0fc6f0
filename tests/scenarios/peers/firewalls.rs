//! Nodes whose agents cannot talk to each other still use each other's pods.

use nearside_lab::{Member, Pool, eventually_eq};

use super::{
    SHOP,
    by_default::{give_key, install},
    serves_all,
};

/// Replaces the member's firewall with one rule in each of `chains`.
fn set_firewall(member: &Member, chains: &[&str], rule: &str) {
    let chains = chains.iter().map(|chain| {
        format!(
            "add chain inet wall {chain} {{ type filter hook {chain} priority 0; }}
            add rule inet wall {chain} {rule}\n"
        )
    });
    let reset = "add table inet wall; delete table inet wall; add table inet wall
        add counter inet wall dropped\n";
    member.node.nft(&(reset.to_string() + &String::from_iter(chains)));
}

const DROP_THE_PORT: &str = "meta l4proto { tcp, udp } th dport 10357 counter name dropped drop";

#[test]
fn a_firewall_or_another_key_takes_no_working_pod_out_of_use() {
    let mut pool = install(&SHOP);
    let all_see = |pool: &Pool, state| {
        pool.members.iter().for_each(|member| eventually_eq(|| member.peer_states(), [state]));
    };
    set_firewall(&pool.members[1], &["input"], DROP_THE_PORT);
    pool.members.iter().for_each(|member| give_key(member, Pool::KEY));
    eventually_eq(|| pool.members[1].node.nft_counter("inet wall dropped") > 5, true);
    all_see(&pool, "unheard");
    serves_all(&pool);

    // The rest happens offline, where the API server could not bring an endpoint back.
    pool.site.api_server().stop();
    let mut goes_unnoticed = |obstruct: &dyn Fn(&mut Pool)| {
        set_firewall(&pool.members[1], &[], "");
        give_key(&pool.members[1], Pool::KEY);
        pool.wait_for_peers();
        serves_all(&pool);
        let written = pool.members[0].node.set_ids();
        obstruct(&mut pool);
        serves_all(&pool);
        assert_eq!(pool.members[0].node.set_ids(), written);
    };
    for chains in [&["input"][..], &["output"], &["input", "output"]] {
        goes_unnoticed(&|pool| {
            set_firewall(&pool.members[1], chains, DROP_THE_PORT);
            all_see(pool, "agentless");
        });
    }
    goes_unnoticed(&|pool| {
        give_key(&pool.members[1], "a-key-that-no-other-node-has");
        all_see(pool, "agentless");
    });
    // A firewall that admits no new connection lets the agents' datagrams pass as replies to each
    // other. It drops the TCP probes of the node while its agent is being replaced.
    goes_unnoticed(&|pool| {
        set_firewall(&pool.members[1], &["input"], "iifname eth0 ct state new drop");
        drop(pool.members[1].node.take_agent());
        eventually_eq(|| pool.members[0].peer_states(), ["agentless"]);
    });
}
