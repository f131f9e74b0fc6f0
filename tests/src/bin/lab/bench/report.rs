//! Collects the measurements, and judges them against their targets.

use std::time::Duration;

use super::{
    figure::{Figure, Unit, count},
    race::Samples,
};

#[derive(Default)]
pub struct Report {
    pub rows: Vec<Row>,
    /// This field and those below hold the formatted cells of one table each.
    pub latencies: Vec<Vec<String>>,
    pub work: Vec<Vec<String>>,
    pub packets: Vec<Vec<String>>,
    pub programs: Vec<Vec<String>>,
    pub board: Vec<Vec<String>>,
    pub growth: Vec<Vec<String>>,
    pub autonomy: Vec<Vec<String>>,
    pub peers: Vec<Vec<String>>,
}

pub struct Row {
    pub measure: String,
    pub services: u32,
    pub unit: Unit,
    /// One figure for each balancer that was measured, in the order of `Balancer::ALL`.
    pub figures: Vec<Figure>,
    pub target: Option<Target>,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    /// The limit is the figure of the better kube-proxy mode, divided by this number.
    Fraction(u32),
}

impl Report {
    pub fn add(
        &mut self,
        (measure, services): (&str, u32),
        unit: Unit,
        figures: impl IntoIterator<Item = impl Into<Figure>>,
        target: Option<Target>,
    ) {
        let figures = Vec::from_iter(figures.into_iter().map(Into::into));
        let shown = Vec::from_iter(figures.iter().map(|figure: &Figure| figure.show(unit)));
        eprintln!("  {measure}: {}", shown.join(", "));
        self.rows.push(Row { measure: measure.into(), services, unit, figures, target });
    }

    /// Adds each balancer's ratio to the node with no balancer, whose samples must come first.
    pub fn add_race(&mut self, case: (&str, u32), samples: &[Samples], limit: Option<f64>) {
        let ratios = samples[1..].iter().map(|own| own.ratio_to(&samples[0]));
        self.add(case, Unit::Ratio, ratios, limit.map(Target::AtMost));
        self.add_latencies(case, samples);
    }

    fn add_latencies(&mut self, (measure, services): (&str, u32), samples: &[Samples]) {
        let cell = |own: &Samples| format!("{:.1}, {:.0}", own.quantile(0.5), own.quantile(0.99));
        let cells = [measure.into(), count(services)].into_iter().chain(samples.iter().map(cell));
        self.latencies.push(cells.collect());
    }
}

impl Row {
    /// Returns the target as text and whether it is met, or `None` if a figure that it needs is
    /// missing.
    pub fn verdict(&self) -> Option<(String, bool)> {
        let (own, others) = (self.figures[0].value, self.figures[1..].iter().map(|f| f.value));
        Some(match self.target? {
            Target::AtMost(limit) if self.unit == Unit::Ratio => {
                (format!("≤ {limit}×"), own <= limit)
            }
            Target::AtMost(limit) => (format!("≤ {}", self.unit.show(limit)), own <= limit),
            Target::Fraction(divisor) => {
                let limit = others.reduce(f64::min)? / f64::from(divisor);
                let part =
                    if divisor == 1 { "1×".into() } else { format!("1/{}", count(divisor)) };
                (format!("≤ {part}: {}", self.unit.show(limit)), own <= limit)
            }
        })
    }
}

/// Returns a row that judges the slowest of `times` against a target in seconds.
pub fn slowest(what: &str, times: &[Duration], target: f64) -> Vec<String> {
    let slowest = times.iter().max().unwrap().as_secs_f64();
    let [shown, limit] = [slowest, target].map(|seconds| Unit::Seconds.show(seconds));
    vec![what.into(), shown, limit, yes_or_no(slowest <= target)]
}

pub fn yes_or_no(holds: bool) -> String {
    if holds { "yes" } else { "**no**" }.into()
}
