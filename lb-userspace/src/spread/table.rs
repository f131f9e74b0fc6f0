//! Computes the table that gives each flow its node, by weighted rendezvous hashing.
//!
//! A node's score in a row depends only on its name and its weight. So all nodes compute the same
//! table, and a node that comes or goes changes only the rows that it wins. Nodes of different
//! releases must agree too, which is why no library's hash or shuffle is used here.

use std::hash::BuildHasher;

use fnv::FnvBuildHasher;
use lb_common::{NodeNumber, Spread};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Contender {
    /// A hash of the node's name.
    pub seed: u32,
    pub number: NodeNumber,
    pub weight: u32,
    /// A node that takes no new connections can only be a row's second node.
    pub takes_new: bool,
}

/// Identifies the table by its contents, so that frontends with the same nodes share one.
pub fn id(contenders: &[Contender]) -> u32 {
    (FnvBuildHasher::default().hash_one(contenders) as u32).max(1)
}

/// Returns the rows as [`lb_common::Rows`] describes them.
pub fn rows(contenders: &[Contender]) -> Vec<u16> {
    const NOBODY: (f32, NodeNumber) = (f32::INFINITY, Spread::THIS_NODE);
    // The lowest of several exponential draws, each divided by its weight, falls to each node in
    // proportion to that weight. Every node gets the same evenly spaced draws in an order of its
    // own, which spreads the rows more evenly than independent draws would.
    let draw = |rank| -((rank as f64 + 0.5) / Spread::ROWS as f64).ln() as f32;
    let draws = Vec::from_iter((0..Spread::ROWS).map(draw));
    let mut contenders = contenders.to_vec();
    contenders.sort_by_key(|contender| (!contender.takes_new, contender.seed));
    let mut best = vec![[NOBODY; 2]; Spread::ROWS];
    for Contender { seed, number, weight, takes_new } in contenders {
        for ([first, second], draw) in best.iter_mut().zip(shuffled(&draws, seed)) {
            let scored = (draw / weight as f32, number);
            if takes_new && scored.0 < first.0 {
                *second = std::mem::replace(first, scored);
            } else if scored.0 < second.0 {
                *second = scored;
            }
        }
    }
    best.iter().map(|[first, second]| u16::from_le_bytes([first.1, second.1])).collect()
}

/// A Fisher-Yates shuffle, driven by the generator SplitMix64.
fn shuffled(draws: &[f32], seed: u32) -> Vec<f32> {
    let (mut draws, mut state) = (draws.to_vec(), u64::from(seed));
    for last in (1..draws.len()).rev() {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let random = (state ^ state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let random = (random ^ random >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        draws.swap(last, (((random >> 32) * (last as u64 + 1)) >> 32) as usize);
    }
    draws
}

#[cfg(test)]
mod tests {
    use lb_common::{Address, Protocol, Tuple};

    use super::*;

    fn nodes(seed: u64, weights: &[u32]) -> Vec<Contender> {
        let mut random = fastrand::Rng::with_seed(seed);
        let node =
            |(number, &weight)| Contender { seed: random.u32(..), number, weight, takes_new: true };
        (0..).zip(weights).map(node).collect()
    }

    fn columns(contenders: &[Contender]) -> Vec<[NodeNumber; 2]> {
        rows(contenders).into_iter().map(u16::to_le_bytes).collect()
    }

    #[test]
    fn each_nodes_share_of_the_rows_is_within_one_percentage_point_of_its_weight() {
        for (seed, weights) in
            (0..24).zip([&[100, 100, 100][..], &[5, 95], &[1, 2, 3, 4]].iter().cycle())
        {
            let table = columns(&nodes(seed, weights));
            for (number, &weight) in (0..).zip(*weights) {
                let share =
                    table.iter().filter(|row| row[0] == number).count() as f64 / table.len() as f64;
                let wanted = f64::from(weight) / f64::from(weights.iter().sum::<u32>());
                assert!((share - wanted).abs() < 0.01, "seed {seed}: {share} for {wanted}");
            }
        }
    }

    #[test]
    fn a_node_that_joins_takes_rows_only_for_itself_and_leaves_their_old_node_second() {
        let all = nodes(1, &[100, 200, 100, 100]);
        for (before, after) in columns(&all[..3]).into_iter().zip(columns(&all)) {
            assert!(after[0] == before[0] || after == [3, before[0]], "{before:?}, then {after:?}");
        }
    }

    #[test]
    fn a_draining_node_is_second_in_every_row_that_it_had() {
        let mut all = nodes(2, &[100; 5]);
        let earlier = columns(&all);
        all[2].takes_new = false;
        for (before, after) in earlier.into_iter().zip(columns(&all)) {
            match before {
                [2, second] => assert_eq!(after, [second, 2]),
                [first, _] => assert_eq!(after[0], first),
            }
        }
    }

    #[test]
    fn nodes_that_number_each_other_differently_agree_on_every_row() {
        let one = nodes(3, &[100, 300, 100]);
        let other =
            Vec::from_iter(one.iter().rev().map(|c| Contender { number: 2 - c.number, ..*c }));
        let renumbered = columns(&other).into_iter().map(|row| row.map(|number| 2 - number));
        assert!(renumbered.eq(columns(&one)));
    }

    #[test]
    fn consecutive_ports_and_addresses_spread_evenly() {
        let table = columns(&nodes(4, &[100; 3]));
        let destination = Address::new([10, 0, 0, 240].into(), 80, Protocol::Tcp);
        let by_port = |n: u16| Address::new([10, 0, 0, 9].into(), 32_768 + n, Protocol::Tcp);
        let by_ip =
            |n: u16| Address::new([10, 1, (n >> 8) as u8, n as u8].into(), 5000, Protocol::Tcp);
        let cases: [(&dyn Fn(u16) -> Address, u8); 3] =
            [(&by_port, 0), (&by_ip, 0), (&by_ip, Spread::HASHES_CLIENTS)];
        for (source, flags) in cases {
            let mut counts = [0_u32; 3];
            for n in 0..10_000 {
                let row = Spread::row_of(&Tuple { source: source(n), destination }, flags);
                counts[usize::from(table[row as usize][0])] += 1;
            }
            assert!(counts.iter().all(|count| count.abs_diff(3333) < 167), "{counts:?}");
        }
    }

    /// Agents of different releases serve one address during an upgrade.
    #[test]
    fn the_table_and_the_hashes_never_change() {
        let node = |number| Contender {
            seed: u32::from(number) + 7,
            number,
            weight: 100,
            takes_new: true,
        };
        assert_eq!(columns(&[0, 1, 2].map(node))[..4], [[1, 2], [0, 2], [2, 1], [2, 1]]);
        let tuple = Tuple {
            source: Address::new([10, 0, 0, 9].into(), 40_000, Protocol::Udp),
            destination: Address::new([10, 0, 0, 240].into(), 53, Protocol::Udp),
        };
        assert_eq!(
            [0, Spread::HASHES_CLIENTS].map(|flags| Spread::row_of(&tuple, flags)),
            [14_649, 9596]
        );
    }
}
