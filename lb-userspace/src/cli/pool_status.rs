//! `nearside status --pool`, which prints what is wrong with the pool and then a row for each node.

use std::{fmt::Write, path::Path};

use jiff::Timestamp;

use super::{
    flags::{Inspection, Output},
    output::{self, Table, list, or_dash},
    status::time,
};
use crate::{
    admin::{
        control::{self, Request},
        overview::{Facts, Finding, Member, Offline, Overview, Severity, Summary},
    },
    util::text::Printable,
};

const MAX_ADDRESSES_SHOWN: usize = 2;

pub fn overview(state_dir: &Path) -> anyhow::Result<Overview> {
    control::ask(state_dir, &Request::Pool).map(Overview::of)
}

/// Prints the overview, and returns whether it is free of errors.
pub fn print(Inspection { folders, output }: &Inspection) -> anyhow::Result<bool> {
    let overview = overview(&folders.state_dir)?;
    match output {
        Output::Json => output::json(&overview)?,
        Output::Table => output::text(&render(&overview)?)?,
    }
    Ok(overview.findings.iter().all(|finding| finding.severity != Severity::Error))
}

fn render(Overview { findings, facts, .. }: &Overview) -> Result<String, std::fmt::Error> {
    let Facts { time: now, node, pool, peers_enabled, nodes, .. } = facts;
    let pool =
        pool.as_ref().map_or("The nodes without a pool".into(), |name| format!("Pool {name}"));
    let mut text = format!("{}, seen from {}\n\n", Printable(pool), Printable(node));
    for Finding { severity, text: headline, since, detail, .. } in findings {
        let label = if *severity == Severity::Error { "Error:" } else { "Warning:" };
        let since = since.map(|then| format!(" since {} ({} ago)", time(then), age(then, *now)));
        writeln!(text, "{label:9}{}{}.", Printable(headline), since.unwrap_or_default())?;
        if !detail.is_empty() {
            writeln!(text, "{:9}{}", "", Printable(detail))?;
        }
    }
    if findings.is_empty() {
        writeln!(text, "All is well.")?;
    }
    let mut table =
        Table::new(["NODE", "ADDRESS", "VERSION", "HEALTH", "DATA", "HOLDS", "EJECTED"]);
    for Member { name, address, health, version, holds, ejected, summary, .. } in nodes {
        let mut held = list(holds.iter().take(MAX_ADDRESSES_SHOWN));
        if holds.len() > MAX_ADDRESSES_SHOWN {
            held += &format!(" + {} more", holds.len() - MAX_ADDRESSES_SHOWN);
        }
        table.add([
            name,
            &or_dash(address.as_ref()),
            &or_dash(version.as_ref()),
            &health.name(),
            &or_dash(summary.as_ref().and_then(|summary| data(summary, *now))),
            &held,
            &or_dash(Some(ejected).filter(|&&count| count > 0 || version.is_some())),
        ]);
    }
    write!(text, "\n{table}")?;
    if !peers_enabled {
        writeln!(text, "\nThe agent has no --peer-key-file, so it cannot ask any other node.")?;
    }
    Ok(text)
}

fn data(summary: &Summary, now: Timestamp) -> Option<String> {
    Some(match &summary.offline {
        Some(Offline { since: Some(then), .. }) => format!("offline for {}", age(*then, now)),
        Some(_) => "offline".into(),
        None if summary.source == "manifests" => "manifests".into(),
        None => format!("{} old", duration(summary.data_age_seconds?)),
    })
}

fn age(then: Timestamp, now: Timestamp) -> String {
    duration(now.duration_since(then).as_secs().try_into().unwrap_or(0))
}

fn duration(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds} s"),
        120..7_200 => format!("{} min", seconds / 60),
        7_200..172_800 => format!("{} h", seconds / 3_600),
        _ => format!("{} days", seconds / 86_400),
    }
}
