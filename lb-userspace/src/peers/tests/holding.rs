//! Tests who holds an address through restarts, stalls, failures and conflicts.

use std::time::Duration;

use super::{
    SECOND,
    network::{ADDRESS, Network, STRANGER, name},
};
use crate::{peers::PeerState, spread::Offer};

const FAILOVER: Duration = Duration::from_millis(1200);

/// Yields pools of two to five nodes, each with its size and its holder. Each pool has run for a
/// different time, so that the tests begin at different phases of its timers.
fn pools(count: u64) -> impl Iterator<Item = (Network, usize, usize)> {
    (0..count).zip([3, 4, 2, 5].into_iter().cycle()).map(|(seed, size)| {
        let mut network = Network::settled(size, seed);
        network.run(Duration::from_millis(70 * seed));
        let [holder] = std::mem::take(&mut network.takers)[..] else { panic!("one taker") };
        (network, size, holder)
    })
}

fn others(size: usize, node: usize) -> impl Iterator<Item = usize> {
    (0..size).filter(move |&other| other != node)
}

#[test]
fn a_holder_that_loses_power_is_dead_and_replaced_in_time_for_the_third_retransmission() {
    for has_agent in [true, false] {
        for (mut network, size, holder) in pools(24) {
            if !has_agent {
                network.terminate(holder);
                network.run(Duration::from_millis(900 + 130 * size as u64));
            }
            network.partition(&[holder]);
            network.run(FAILOVER);
            assert!(
                others(size, holder).all(|node| network.state(node, holder) == PeerState::Dead)
            );
            assert_eq!(network.takers.len(), 1);
        }
    }
}

#[test]
fn lost_packets_and_short_outages_kill_no_peer_and_move_nothing() {
    for (mut network, size, holder) in pools(4) {
        let none_is_dead = |network: &Network| {
            let states = (0..size).flat_map(|node| network.view(node).peers.values());
            assert!(states.into_iter().all(|peer| peer.state != PeerState::Dead));
        };
        for _ in 0..10 {
            network.partition(&[holder]);
            network.run_checking(Duration::from_millis(450), none_is_dead);
            network.partition(&[]);
            network.run_checking(Duration::from_millis(2130), none_is_dead);
        }
        network.loss_percent = 10;
        network.run_checking(60 * SECOND, none_is_dead);
        assert_eq!(network.takers, [0; 0]);
    }
}

#[test]
fn watching_the_peers_keeps_the_idle_traffic_low() {
    for (mut network, size, _) in pools(4) {
        network.bytes_sent = 0;
        network.run(30 * SECOND);
        let idle = network.bytes_sent / 30 / size;
        assert!(idle < 1500, "{idle} bytes a second in a pool of {size}");
    }
}

#[test]
fn the_address_stays_while_the_holders_agent_or_every_agent_is_away() {
    for (mut network, size, holder) in pools(8) {
        let stays = |network: &Network| assert_eq!(network.leases, [holder].into());
        let is_up = |network: &Network| {
            assert!(others(size, holder).all(|n| network.state(n, holder) != PeerState::Dead));
            stays(network);
        };
        for stop in [Network::terminate, Network::stop] {
            for seconds in [0, 1, 20] {
                stop(&mut network, holder);
                network.run_checking(seconds * SECOND, is_up);
                network.restart(holder);
                network.run_checking(5 * SECOND, is_up);
            }
            (0..size).for_each(|node| stop(&mut network, node));
            others(size, holder).for_each(|node| network.restart(node));
            network.run_checking(10 * SECOND, is_up);
            let view = network.view((holder + 1) % size);
            assert!(view.holders[&ADDRESS] == Some(name(holder)) && view.conflicts.is_empty());
            network.restart(holder);
            network.run_checking(5 * SECOND, is_up);
        }
        network.stall(holder, 8 * SECOND, is_up);
        network.run_checking(5 * SECOND, is_up);
        assert!(network.is_fully_connected() && network.holders() == [holder]);
    }
}

#[test]
fn a_stopping_agents_last_record_keeps_its_offers() {
    let mut network = Network::settled(2, 0);
    let offer = Offer {
        ip: ADDRESS,
        node_ip: ADDRESS,
        mac: [2; 6],
        ports: Vec::new(),
        unheard: Vec::new(),
    };
    network.change(1, |own| own.offers = [offer.clone()].into());
    network.terminate(1);
    network.run(SECOND / 100);
    let peer = &network.view(0).peers["n1"];
    assert_eq!((peer.state, &peer.offers[..]), (PeerState::Agentless, &[offer][..]));
}

#[test]
fn an_agent_that_stays_away_loses_the_address_once_and_for_good() {
    for is_stalled in [false, true] {
        for (mut network, _, holder) in pools(8) {
            let has_one_at_most = |network: &Network| assert!(network.leases.len() <= 1);
            if is_stalled {
                network.stall(holder, 40 * SECOND, has_one_at_most);
            } else {
                network.stop(holder);
                network.run_checking(40 * SECOND, has_one_at_most);
                network.restart(holder);
            }
            network.run_checking(10 * SECOND, has_one_at_most);
            assert!(matches!(network.takers[..], [taker] if taker != holder));
            assert_eq!(network.holders(), network.takers);
        }
    }
}

#[test]
fn a_node_that_is_cleaned_up_is_replaced_within_a_second() {
    for (mut network, _, holder) in pools(8) {
        network.terminate(holder);
        network.run(SECOND);
        network.leases.clear();
        network.run(SECOND);
        assert_eq!(network.takers.len(), 1);
    }
}

#[test]
fn a_lease_that_outlives_a_partition_is_ended_by_the_new_holder() {
    for (mut network, _, holder) in pools(4) {
        network.stop(holder);
        network.partition(&[holder]);
        network.run(10 * SECOND);
        assert_eq!(network.leases.len(), 2);
        network.partition(&[]);
        network.run(11 * SECOND);
        assert_eq!(Vec::from_iter(network.leases.clone()), network.takers);
        assert!(network.view(network.takers[0]).conflicts.is_empty());
    }
}

#[test]
fn a_firewall_between_the_agents_makes_no_second_holder() {
    let mut network = Network::settled(2, 0);
    network.blocked = vec![(0, 1), (1, 0)];
    network.run(60 * SECOND);
    assert_eq!((network.takers.len(), network.leases.len()), (1, 1));
}

#[test]
fn a_holder_answers_until_a_better_node_has_taken_over_however_many_records_are_lost() {
    for (mut network, size, holder) in pools(8) {
        network.loss_percent = 20;
        network.change(holder, |own| own.shortfalls = [(ADDRESS, 1)].into());
        network.run_checking(5 * SECOND, |network| assert!(!network.leases.is_empty()));
        assert!(matches!(network.holders()[..], [next] if next != holder), "a pool of {size}");
    }
}

#[test]
fn an_address_that_another_device_has_is_taken_only_when_that_device_has_gone() {
    let mut network = Network::new(3, 0);
    network.has_stranger = true;
    network.run(60 * SECOND);
    assert_eq!(network.takers, [0; 0]);
    assert!((0..3).all(|node| network.view(node).conflicts == [(ADDRESS, STRANGER)].into()));
    network.has_stranger = false;
    network.run(3 * SECOND);
    assert_eq!(network.takers.len(), 1);
    assert!((0..3).all(|node| network.view(node).conflicts.is_empty()));
}

#[test]
fn a_device_that_appears_later_is_reported_and_stops_neither_a_restart_nor_a_failover() {
    for (mut network, _, holder) in pools(4) {
        network.has_stranger = true;
        network.run(13 * SECOND);
        assert_eq!(network.view(holder).conflicts, [(ADDRESS, STRANGER)].into());
        network.terminate(holder);
        network.restart(holder);
        network.run(5 * SECOND);
        assert_eq!((network.holders(), network.takers.len()), (vec![holder], 0));
        network.partition(&[holder]);
        network.run(FAILOVER);
        assert_eq!(network.takers.len(), 1);
    }
}
