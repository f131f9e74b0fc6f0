//! A measured value with its spread, and its formatting.

#[derive(Clone, Copy)]
pub struct Figure {
    pub value: f64,
    /// The lowest and the highest sample, if the value is the median of several.
    spread: Option<[f64; 2]>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Ratio,
    Seconds,
    /// Seconds, always written as nanoseconds so that a table's rows compare at a glance.
    Nanoseconds,
    Mebibytes,
    /// A fraction from 0 to 1, written as a percentage.
    Percent,
    Count,
}

impl From<f64> for Figure {
    fn from(value: f64) -> Self {
        Self { value, spread: None }
    }
}

impl Figure {
    pub fn median(values: impl IntoIterator<Item = f64>) -> Self {
        let values = Vec::from_iter(values);
        let [low, value, high] = [0.0, 0.5, 1.0].map(|share| quantile(values.clone(), share));
        Self { value, spread: (values.len() > 1).then_some([low, high]) }
    }

    pub fn show(self, unit: Unit) -> String {
        let (scale, decimals, suffix) = unit.format_for(self.value);
        let number = |value: f64| format!("{:.decimals$}", value * scale);
        let spread = self.spread.map(|[low, high]| format!(" ({}–{})", number(low), number(high)));
        format!("{}{suffix}{}", number(self.value), spread.unwrap_or_default())
    }
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        Figure::from(value).show(self)
    }

    fn format_for(self, value: f64) -> (f64, usize, &'static str) {
        let (scale, suffix) = match self {
            Self::Ratio => return (1.0, if value < 2.0 { 3 } else { 1 }, "×"),
            Self::Seconds if value < 1e-4 => (1e6, " µs"),
            Self::Seconds if value < 1.0 => (1e3, " ms"),
            Self::Seconds => (1.0, " s"),
            Self::Mebibytes => (1.0, " MiB"),
            Self::Nanoseconds => return (1e9, 0, " ns"),
            Self::Percent => return (100.0, 1, "%"),
            Self::Count => return (1.0, 0, ""),
        };
        (scale, usize::from(value * scale < 100.0), suffix)
    }
}

pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * share).round() as usize]
}

/// Formats a number with commas between the thousands.
pub fn count(number: u32) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", count(number / 1000), number % 1000),
    }
}
