//! Gathers the metrics of one scrape, and writes them in Prometheus's text format.

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder, core::Collector};

/// The metrics of one scrape. A name that ends in `_total` is registered as a counter, and any
/// other as a gauge.
pub struct Page(Registry);

impl Page {
    /// Every series gets the label `pool`, if there is one.
    pub fn new(pool: Option<&str>) -> prometheus::Result<Self> {
        let labels = pool.map(|pool| [("pool".into(), pool.into())].into());
        Registry::new_custom(None, labels).map(Self)
    }

    pub fn into_text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.gather())
    }

    pub fn collect(&self, collector: impl Collector + 'static) -> prometheus::Result<()> {
        self.0.register(Box::new(collector))
    }

    pub fn plain(&self, name: &str, help: &str, value: u64) -> prometheus::Result<()> {
        self.add(name, help, [], [([], value as f64)])
    }

    pub fn labelled<'a>(
        &self,
        name: &str,
        help: &str,
        label: &str,
        values: impl IntoIterator<Item = (&'a str, u64)>,
    ) -> prometheus::Result<()> {
        self.add(
            name,
            help,
            [label],
            values.into_iter().map(|(label, value)| ([label], value as f64)),
        )
    }

    pub fn add<'a, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        values: impl IntoIterator<Item = ([&'a str; N], f64)>,
    ) -> prometheus::Result<()> {
        let (options, values) = (Opts::new(name, help), values.into_iter());
        if name.ends_with("_total") {
            let counters = CounterVec::new(options, &labels)?;
            values.for_each(|(labels, value)| counters.with_label_values(&labels).inc_by(value));
            self.collect(counters)
        } else {
            let gauges = GaugeVec::new(options, &labels)?;
            values.for_each(|(labels, value)| gauges.with_label_values(&labels).set(value));
            self.collect(gauges)
        }
    }
}
