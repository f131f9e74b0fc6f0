//! Lets contenders take short turns in a shuffled order, so that they share the machine's moods.

use fastrand::Rng;

use super::figure::{Figure, quantile};

const TURNS_PER_ROUND: usize = 11;

/// Microseconds: for each round, the samples of each turn.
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
    pub fn quantile(&self, share: f64) -> f64 {
        quantile(self.0.concat().concat(), share)
    }

    pub fn ratio_to(&self, base: &Self) -> Figure {
        self.compared_with(base, |own, base| own / base)
    }

    /// In seconds.
    pub fn excess_over(&self, base: &Self) -> Figure {
        self.compared_with(base, |own, base| (own - base) / 1e6)
    }

    /// Turn by turn, since the machine's speed can change by more than the difference within a round.
    fn compared_with(&self, base: &Self, compare: fn(f64, f64) -> f64) -> Figure {
        let median = |turn: &Vec<f64>| quantile(turn.clone(), 0.5);
        Figure::median(self.0.iter().zip(&base.0).map(|(own, base)| {
            let turns = own.iter().zip(base).map(|(own, base)| compare(median(own), median(base)));
            Figure::median(turns).value
        }))
    }

    /// Thousands a second in each round, if a sample is `each` of them. Slow samples count in full.
    pub fn rate(&self, each: f64) -> Figure {
        let rate =
            |samples: Vec<f64>| 1e3 * each * samples.len() as f64 / samples.iter().sum::<f64>();
        Figure::median(self.0.iter().map(|round| rate(round.concat())))
    }
}
