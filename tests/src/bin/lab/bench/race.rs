//! Runs contenders in short, shuffled turns, so that a change in the machine's speed hits all.

use fastrand::Rng;

use super::figure::{Figure, quantile};

const TURNS_PER_ROUND: usize = 11;

/// Times in microseconds, indexed by round, then by turn, then by sample.
pub struct Samples(Vec<Vec<Vec<f64>>>);

pub fn race<T>(
    contenders: &[T],
    rounds: usize,
    turn: impl Fn(&T, &mut Rng) -> Vec<f64>,
) -> Vec<Samples> {
    let mut random = Rng::with_seed(1);
    let mut order = Vec::from_iter(0..contenders.len());
    let mut samples = Vec::from_iter(order.iter().map(|_| Samples(vec![Vec::new(); rounds])));
    for round in (0..rounds).flat_map(|round| [round; TURNS_PER_ROUND]) {
        random.shuffle(&mut order);
        for &index in &order {
            samples[index].0[round].push(turn(&contenders[index], &mut random));
        }
    }
    samples
}

impl Samples {
    pub fn turns(&self) -> usize {
        self.0.len() * TURNS_PER_ROUND
    }

    pub fn quantile(&self, share: f64) -> f64 {
        quantile(self.0.concat().concat(), share)
    }

    /// Returns the median ratio to `base`. It compares turn by turn, because within a round the
    /// machine's speed can change by more than the contenders differ.
    pub fn ratio_to(&self, base: &Self) -> Figure {
        let median = |turn: &Vec<f64>| quantile(turn.clone(), 0.5);
        Figure::median(self.0.iter().zip(&base.0).map(|(own, base)| {
            Figure::median(own.iter().zip(base).map(|(own, base)| median(own) / median(base))).value
        }))
    }
}
