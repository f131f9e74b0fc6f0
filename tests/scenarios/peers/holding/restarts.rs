//! The address stays where it is while its holder's agent or carrier is away for a moment.

use std::fs;

use nearside_lab::{Member, Service, eventually_eq, output};
use rustix::process::Signal;

use super::{Shop, frontends, pass};

fn terminate(member: &mut Member) {
    assert!(member.node.take_agent().terminate().success());
}

fn kill(member: &mut Member) {
    drop(member.node.take_agent());
}

#[track_caller]
fn has_seen_no_death(member: &Member) {
    let log = member.node.agent().log();
    assert!(!log.contains("is dead") && !log.contains("another device"), "{log}");
}

#[test]
fn nothing_moves_and_nothing_is_lost_when_agents_restart_or_are_killed() {
    let mut shop = Shop::start(3);
    let holders = shop.holders(&shop.everyone());
    let newcomer = shop.pool.site.bare_node("newcomer");
    shop.pool.site.api_server().stop();
    let stays = |shop: &Shop| {
        let found = frontends().map(|frontend| shop.resolve(&newcomer, frontend));
        assert_eq!(found, holders.map(Some));
    };
    shop.with_open_connections(|shop| {
        for stop in [terminate, kill] {
            for member in shop.everyone() {
                stop(&mut shop.pool.members[member]);
                for other in shop.all_but(member) {
                    let states = || shop.pool.members[other].peer_states();
                    eventually_eq(|| states().contains(&"agentless".into()), true);
                }
                pass(if holders.contains(&member) { 1.5 } else { 0.0 });
                stays(shop);
                shop.pool.members[member].start_agent();
                shop.pool.wait_for_peers();
                assert_eq!(shop.holders(&shop.everyone()), holders);
                shop.pool.members.iter().for_each(has_seen_no_death);
            }
            // All agents stop at once, and the holder's comes back long after the others.
            shop.pool.members.iter_mut().for_each(stop);
            stays(shop);
            shop.all_but(holders[0]).into_iter().for_each(|m| shop.pool.members[m].start_agent());
            pass(3.5);
            stays(shop);
            shop.pool.members[holders[0]].start_agent();
            shop.pool.wait_for_peers();
            assert_eq!(shop.holders(&shop.everyone()), holders);
            shop.pool.members.iter().for_each(has_seen_no_death);
            for (frontend, holder) in frontends().into_iter().zip(holders) {
                let expected = shop.everyone().into_iter().map(|m| usize::from(m == holder));
                assert_eq!(shop.takings(frontend), Vec::from_iter(expected));
            }
        }
    });
}

#[test]
fn an_address_that_is_newer_than_the_snapshot_outlives_a_crash_and_goes_with_its_service() {
    let mut shop = Shop::without_a_service(1);
    let snapshot = shop.pool.members[0].node.state_dir().join("snapshot");
    eventually_eq(|| snapshot.exists(), true);
    let without_the_service = fs::read(&snapshot).unwrap();
    shop.add_service();
    shop.holders(&[0]);
    kill(&mut shop.pool.members[0]);
    fs::write(snapshot, without_the_service).unwrap();
    shop.pool.site.delete(&Service::new("s", "10.96.0.80"));
    shop.pool.site.api_server().stop();

    shop.pool.members[0].start_agent();
    for frontend in frontends() {
        eventually_eq(|| shop.takings(frontend), [1]);
        assert_eq!(shop.resolve(&shop.client, frontend), Some(0));
    }
    shop.pool.site.api_server().resume(&shop.pool.site.switch);
    eventually_eq(|| shop.pool.members[0].node.dump("leases").len(), 0);
}

#[test]
fn nothing_moves_when_an_agent_stalls_or_a_carrier_drops() {
    let mut shop = Shop::start(3);
    let holders = shop.holders(&shop.everyone());
    let newcomer = shop.pool.site.bare_node("newcomer");
    shop.pool.site.api_server().stop();
    let before = frontends().map(|frontend| shop.takings(frontend));
    shop.with_open_connections(|shop| {
        // The kernel reports a lost carrier at most once a second.
        for member in shop.everyone().repeat(2) {
            shop.drop_carrier(member);
            pass(1.3);
        }
        let stalled = shop.pool.members[holders[0]].node.agent();
        stalled.pause();
        pass(8.0);
        let found = frontends().map(|frontend| shop.resolve(&newcomer, frontend));
        assert_eq!(found, holders.map(Some));
        stalled.signal(Signal::CONT);
        shop.pool.wait_for_peers();
        assert_eq!(shop.holders(&shop.everyone()), holders);
    });
    assert_eq!(frontends().map(|frontend| shop.takings(frontend)), before);
    shop.pool.members.iter().for_each(has_seen_no_death);
}

#[test]
fn a_node_without_an_agent_stays_in_the_addresss_multicast_group_until_it_is_cleaned_up() {
    let mut shop = Shop::start(1);
    shop.holders(&[0]);
    let member = &mut shop.pool.members[0];
    member.node.ip("neighbour add proxy fd00::77 dev eth0");
    let is_in = |member: &Member, group| {
        output(member.node.command("ip").args(["maddress", "show", "eth0"])).contains(group)
    };
    kill(member);
    assert!(is_in(member, "ff02::1:ff00:f0") && is_in(member, "33:33:ff:00:00:f0"));
    member.node.wipe_datapath();
    assert!(!is_in(member, "ff02::1:ff00:f0") && is_in(member, "ff02::1:ff00:77"));
}

#[test]
fn a_node_whose_uplink_is_a_bridge_answers_without_its_agent() {
    let mut shop = Shop::without_a_service(1);
    let node = &shop.pool.members[0].node;
    // A bridge whose ports are all veth pairs would be taken for the pods' bridge.
    node.ip("link add lan type bridge
        link add other type vxlan id 1 dstport 4789
        link set other master lan
        link set eth0 master lan
        link set lan up
        address add 10.0.0.11/24 dev lan
        address add fd00::11/64 dev lan
        address flush dev eth0 scope global");
    shop.add_service();
    for frontend in frontends() {
        let node = &shop.pool.members[0].node;
        node.wait_for_log(&[&format!("INFO answering for {}", frontend.ip())]);
    }
    eventually_eq(|| shop.pool.members[0].node.dump("leases").len(), 2);
    frontends().into_iter().for_each(|frontend| shop.client.reaches(frontend, &["pod-1-1"]));
    kill(&mut shop.pool.members[0]);
    output(shop.client.command("ip").args(["neighbour", "flush", "all"]));
    frontends().into_iter().for_each(|frontend| shop.client.reaches(frontend, &["pod-1-1"]));
}

#[test]
#[ignore = "long"]
fn an_agent_that_stalls_for_long_loses_the_address_once_and_for_good() {
    let shop = Shop::start(3);
    let [first, _] = shop.holders(&shop.everyone());
    shop.pool.site.api_server().stop();
    let stalled = shop.pool.members[first].node.agent();
    stalled.pause();
    let next = shop.holders(&shop.all_but(first));
    let before = frontends().map(|frontend| shop.takings(frontend));
    stalled.signal(Signal::CONT);
    shop.pool.wait_for_peers();
    pass(4.0);
    assert_eq!(shop.holders(&shop.everyone()), next);
    assert_eq!(frontends().map(|frontend| shop.takings(frontend)), before);
    assert_eq!(shop.pool.members[first].node.dump("leases").len(), 0);
}
