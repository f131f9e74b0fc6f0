//! Tests the surveys by which `nearside status --pool` gets the peers' summaries.

use std::time::Duration;

use super::{
    SECOND,
    network::{Network, name},
};
use crate::peers::{MAX_SUMMARY_BYTES, Summaries};

const STEP: Duration = Duration::from_millis(10);

fn summary_of(node: usize) -> Vec<u8> {
    vec![node as u8; 3000]
}

/// Has node 0 survey the pool, in which the agents in `stuck` write no summary. Returns the result,
/// how long it took, and how many summaries the agents were asked for.
fn survey(network: &mut Network, stuck: &[usize]) -> (Summaries, Duration, usize) {
    let (started, mut questions) = (network.now, 0);
    network.protocol(0).start_survey(started);
    network.change(0, |_| {});
    while network.surveys.is_empty() {
        assert!(network.now < started + 2 * SECOND, "the survey has not ended");
        network.run(STEP);
        for node in std::mem::take(&mut network.questions) {
            questions += 1;
            if !stuck.contains(&node) {
                let now = network.now;
                network.protocol(node).set_summary(&summary_of(node), now);
                network.change(node, |_| {});
            }
        }
    }
    (network.surveys.remove(0), network.now - started, questions)
}

fn summaries(nodes: &[usize]) -> Summaries {
    nodes.iter().map(|&node| (name(node), summary_of(node))).collect()
}

#[test]
fn a_survey_ends_with_its_last_answer_and_waits_for_no_dead_peer() {
    let mut network = Network::settled(4, 1);
    network.partition(&[3]);
    network.run(4 * SECOND);
    assert_eq!(network.questions, [0; 0], "an idle pool writes no summaries");
    assert_eq!(survey(&mut network, &[]), (summaries(&[1, 2]), 2 * STEP, 2));
    assert_eq!(survey(&mut network, &[]), (summaries(&[1, 2]), STEP, 0), "they are reused");
    network.run(SECOND);
    assert_eq!(survey(&mut network, &[]).2, 2, "but not for long");
}

#[test]
fn a_stuck_agent_delays_a_survey_by_a_second_and_is_asked_once() {
    let mut network = Network::settled(3, 2);
    assert_eq!(survey(&mut network, &[2]), (summaries(&[1]), SECOND, 2));
    assert!(network.is_fully_connected());
}

#[test]
fn a_survey_gets_whole_summaries_over_a_lossy_network_and_none_counts_as_an_attack() {
    for seed in 0..10 {
        let mut network = Network::settled(5, seed);
        (0..5).for_each(|node| network.protocol(node).rejections.clear());
        network.loss_percent = 5;
        assert_eq!(survey(&mut network, &[]).0, summaries(&[1, 2, 3, 4]), "seed {seed}");
        network.run(SECOND);
        assert!((0..5).all(|node| network.protocol(node).rejections.is_empty()), "seed {seed}");
    }
}

#[test]
fn the_largest_summary_arrives_and_a_larger_one_is_not_sent() {
    for (size, answers) in [(MAX_SUMMARY_BYTES, 1), (MAX_SUMMARY_BYTES + 1, 0)] {
        let mut network = Network::settled(2, 3);
        let now = network.now;
        network.protocol(1).set_summary(&vec![0; size], now);
        assert_eq!(survey(&mut network, &[1]).0.len(), answers);
    }
}
