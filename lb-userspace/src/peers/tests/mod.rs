//! Tests whole pools on a simulated network and clock.

mod golden;
mod holding;
mod hostile;
mod network;
mod surveys;

use std::time::Duration;

use network::{ADDRESS, Network, keys};

use super::*;

const SECOND: Duration = Duration::from_secs(1);

#[test]
fn a_lost_node_is_dead_and_replaced_within_three_seconds_and_returns_without_a_flap() {
    for (seed, size) in (0..12).zip([2, 3, 3, 20].into_iter().cycle()) {
        let mut network = Network::settled(size, seed);
        let [first] = network.holders()[..] else { panic!("one holder") };
        network.partition(&[first]);
        network.run(3 * SECOND);
        let others = || (0..size).filter(move |&node| node != first);
        assert!(others().all(|node| network.state(node, first) == PeerState::Dead));
        let [second] = Vec::from_iter(network.holders().into_iter().filter(|&n| n != first))[..]
        else {
            panic!("one holder on the larger side")
        };
        network.run(Duration::from_secs(5 + 10 * seed));

        network.partition(&[]);
        network.run_checking(10 * SECOND, |network| {
            assert!(
                others()
                    .all(|a| others().all(|b| a == b || network.state(a, b) == PeerState::Alive))
            );
            assert!(size == 2 || network.holders().contains(&second));
        });
        assert!(network.is_fully_connected() && network.holders().len() == 1, "seed {seed}");
    }
}

#[test]
fn every_node_of_a_large_pool_notices_a_lost_node() {
    // With these seeds, one node misses the loss if SWIM transmits each update only eight times.
    for seed in [36, 89] {
        let mut network = Network::settled(50, seed);
        let [lost] = network.holders()[..] else { panic!("one holder") };
        network.partition(&[lost]);
        network.run(3 * SECOND);
        let is_unaware =
            |&node: &usize| node != lost && network.state(node, lost) != PeerState::Dead;
        assert_eq!(Vec::from_iter((0..50).filter(is_unaware)), [0; 0], "seed {seed}");
    }
}

#[test]
fn the_simulation_is_deterministic_for_a_seed() {
    let [first, second] = [7, 7].map(|seed| {
        let recording = Network::settled(10, seed).recording;
        Vec::from_iter(recording.into_iter().map(|(sender, datagram)| (sender, datagram.len())))
    });
    assert!(!first.is_empty() && first == second);
}

#[test]
fn every_partition_heals_to_one_holder_on_a_lossy_network() {
    for seed in 0..12 {
        let (mut network, mut random) = (Network::settled(6, seed), fastrand::Rng::with_seed(seed));
        network.loss_percent = 15;
        for _ in 0..4 {
            network.partition(&Vec::from_iter((0..6).filter(|_| random.bool())));
            network.restart(random.usize(..6));
            network.run(Duration::from_millis(random.u64(..6000)));
        }
        network.partition(&[]);
        network.run(5 * SECOND);
        network.loss_percent = 0;
        network.run(5 * SECOND);
        assert!(network.is_fully_connected() && network.holders().len() == 1, "seed {seed}");
        network.bytes_sent = 0;
        network.run(10 * SECOND);
        assert!(network.bytes_sent / 60 < 1200, "seed {seed} has not come to rest");
    }
}

#[test]
fn a_node_that_only_loses_its_agent_is_not_dead_until_its_kernel_falls_silent() {
    let mut network = Network::settled(3, 1);
    network.stop(2);
    network.run_checking(30 * SECOND, |network| assert_ne!(network.state(0, 2), PeerState::Dead));
    assert_eq!(network.state(0, 2), PeerState::Agentless);
    assert!(matches!(network.holders()[..], [0 | 1]));
    network.partition(&[2]);
    network.run(4 * SECOND);
    network.partition(&[]);
    network.run(10 * SECOND);
    assert_eq!(network.state(0, 2), PeerState::Dead, "it may have rebooted");
    network.restart(2);
    network.run(SECOND);
    assert!(network.is_fully_connected());
}

#[test]
fn idle_traffic_does_not_grow_with_the_pool_and_a_large_record_reaches_all() {
    let idle = [3, 50].map(|size| {
        let mut network = Network::settled(size, 2);
        network.run(10 * SECOND);
        network.bytes_sent = 0;
        network.run(5 * SECOND);
        let idle = network.bytes_sent / 5 / size;

        let pod = |n: u8| {
            (
                crate::cluster::PodId::of(&n.to_string()),
                [[10, 244, 0, n].into(), [0xfd; 16].into()].into(),
            )
        };
        let report =
            Arc::new(PodReport { pods: (1..=250).map(pod).collect(), ..PodReport::default() });
        network.loss_percent = 10;
        network.change(0, |own| own.report = report.clone());
        network.run(5 * SECOND);
        assert!((1..size).all(|node| network.view(node).peers["n0"].report == report));
        idle
    });
    assert!(idle[1] < 1200 && idle[1] <= idle[0] * 11 / 10, "{idle:?} bytes a second");
}

#[test]
fn a_pool_that_has_lost_all_other_agents_costs_the_last_one_little() {
    let mut network = Network::settled(30, 6);
    (1..30).for_each(|node| network.stop(node));
    network.run(60 * SECOND);
    assert!((1..30).all(|node| network.state(0, node) == PeerState::Agentless));
    network.bytes_sent = 0;
    network.run(10 * SECOND);
    assert!(network.bytes_sent / 10 < 1200, "{}", network.bytes_sent);
}

#[test]
fn an_address_goes_to_the_node_that_serves_most_of_it() {
    let mut network = Network::settled(3, 3);
    for best in [0, 1, 2] {
        let before = network.holders();
        (0..3).for_each(|node| {
            network.change(node, |own| own.shortfalls = [(ADDRESS, u16::from(node != best))].into())
        });
        network.run(SECOND * 9 / 10);
        assert_eq!(network.holders(), before, "a holder has a second in which to match the bid");
        network.run(SECOND / 5);
        assert_eq!(network.holders(), [best]);
    }
    (0..3).for_each(|node| network.change(node, |own| own.shortfalls.clear()));
    network.run(SECOND / 10);
    assert_eq!(network.holders(), [0; 0]);
}

#[test]
fn keys_rotate_node_by_node_with_no_message_lost() {
    let mut network = Network::settled(3, 4);
    (0..3).for_each(|node| network.protocol(node).rejections.clear());
    for step in ["the-first-shared-key\nthe-second-shared-key", "the-second-shared-key"] {
        for node in 0..3 {
            network.protocol(node).keys = keys(step);
            network.run_checking(3 * SECOND, |network| assert!(network.is_fully_connected()));
        }
    }
    assert!((0..3).all(|node| network.protocol(node).rejections.is_empty()));
}

#[test]
fn two_nodes_with_a_firewall_between_them_stop_trusting_each_others_records() {
    for (seed, size) in (0..6).zip([2, 3, 6].into_iter().cycle()) {
        let mut network = Network::settled(size, seed);
        network.blocked = if seed < 3 { vec![(0, 1)] } else { vec![(0, 1), (1, 0)] };
        network.run_checking(20 * SECOND, |network| {
            assert!(
                network.state(0, 1) != PeerState::Dead && network.state(1, 0) != PeerState::Dead
            );
            assert!((2..size).all(|other| network.state(other, 0) == PeerState::Alive));
        });
        let states = [network.state(0, 1), network.state(1, 0)];
        assert_eq!(states, [PeerState::Agentless; 2], "seed {seed}");
        network.blocked.clear();
        network.run(5 * SECOND);
        assert!(network.is_fully_connected(), "seed {seed}");
    }
}
