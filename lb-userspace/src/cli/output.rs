//! Prints tables and JSON to standard output, with control characters escaped.

use std::{
    fmt::{self, Display},
    io::{self, Write},
};

use lb_common::Address;
use serde::Serialize;
use tabwriter::TabWriter;

use crate::{
    admin::control::Holder,
    plan::fractions,
    util::text::{Printable, printable_json},
};

/// The error for a standard output that its reader has closed.
#[derive(Debug)]
pub struct StdoutClosed;

impl Display for StdoutClosed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("standard output has been closed")
    }
}

pub fn write(bytes: &[u8]) -> anyhow::Result<()> {
    let mut out = io::stdout().lock();
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::msg(StdoutClosed))
        }
        outcome => Ok(outcome?),
    }
}

pub fn text(text: &str) -> anyhow::Result<()> {
    write(text.as_bytes())
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    text(&(printable_json(&serde_json::to_string_pretty(value)?) + "\n"))
}

/// A table with aligned columns. Control characters in its cells are escaped.
#[derive(Default)]
pub struct Table(String);

impl Table {
    pub fn new<const N: usize>(heads: [&str; N]) -> Self {
        Self(heads.join("\t") + "\n")
    }

    pub fn add<const N: usize>(&mut self, cells: [&dyn Display; N]) {
        self.0 += &cells.map(|cell| Printable(cell).to_string()).join("\t");
        self.0.push('\n');
    }
}

impl Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = TabWriter::new(Vec::new()).padding(3);
        table.write_all(self.0.as_bytes()).map_err(|_| fmt::Error)?;
        let bytes = table.into_inner().map_err(|_| fmt::Error)?;
        String::from_utf8_lossy(&bytes)
            .lines()
            .try_for_each(|line| writeln!(f, "{}", line.trim_end()))
    }
}

pub fn or_dash(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

/// Joins the values with commas, or returns a dash if there are none.
pub fn list(values: impl IntoIterator<Item = impl Display>) -> String {
    let values: Vec<_> = values.into_iter().map(|value| value.to_string()).collect();
    or_dash(Some(values.join(",")).filter(|joined| !joined.is_empty()))
}

/// Shows a fraction as a percentage with at most two decimals. A tiny one is shown as `<0.01%` and
/// not as zero.
pub fn percent(fraction: f64) -> String {
    match (fraction * 10_000.0).round() as u32 {
        0 if fraction > 0.0 => "<0.01%".into(),
        hundredths => format!("{}%", f64::from(hundredths) / 100.0),
    }
}

/// Shows backends, each with its share unless `shares` is empty because all are equal.
pub fn backends(all: &[Address], shares: &[u32]) -> impl Iterator<Item = String> {
    all.iter().zip(fractions(shares, all.len())).map(|(backend, share)| match shares.is_empty() {
        true => backend.socket_addr().to_string(),
        false => format!("{}={}", backend.socket_addr(), percent(share)),
    })
}

pub fn kind(kind: &str, clients: &str) -> String {
    if clients == "all" { kind.into() } else { format!("{kind}/{clients}") }
}

pub fn rule(name: &str, tiers: &[String]) -> String {
    if tiers.is_empty() { name.into() } else { format!("{name}={}", tiers.join(",")) }
}

pub fn holder(Holder { address, node }: &Holder) -> String {
    format!("{address}, by {}", node.as_deref().unwrap_or("no node at the moment"))
}
