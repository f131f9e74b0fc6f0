//! `nearside plan`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    net::IpAddr,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, bail};
use lb_common::Address;
use serde_json::{Value, json};
use tabwriter::TabWriter;
use tokio::{sync::mpsc, time::timeout};

use super::flags::{self, Output};
use crate::{
    cluster::{Change, Problem, State, Tier},
    plan::{Entry, Planner},
    source::{
        Source, Update,
        api::{self, ApiSource},
        manifests::{self, Scan},
    },
};

const PATIENCE: Duration = Duration::from_secs(30);

pub async fn print(flags: flags::Plan) -> anyhow::Result<ExitCode> {
    let (source, planner) = flags.input.resolve().await?;
    let Scan { changes, mut problems } = match source {
        Source::Manifests(path) => manifests::read(&path),
        Source::Api(config) => list(&config, &planner)
            .await
            .with_context(|| format!("the API server at {}", config.cluster_url))?,
    };
    let mut state = State::new(planner.topology.node.clone());
    let mut touched = BTreeSet::new();
    // The node's own addresses are not known here, so these stand for them.
    let any = Change::Addresses([IpAddr::from([0; 4]), IpAddr::from([0; 16])].into());
    changes.into_iter().chain([any]).for_each(|change| _ = state.apply(change, &mut touched));

    let entries = planner.entries(&state);
    problems
        .extend(state.frontends().iter().flat_map(|frontend| planner.problems(&state, frontend)));
    if !problems.iter().any(Problem::is_error) {
        problems.extend(planner.unknown_node(&state));
    }
    let out = io::BufWriter::new(io::stdout().lock());
    let written = match flags.output {
        Output::Table => write_table(out, &entries),
        Output::Json => write_json(out, &to_json(&planner, &state, &entries, &problems)),
    };
    // A reader such as `head` may leave early.
    written.or_else(|e| if e.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(e) })?;
    for problem in &problems {
        eprintln!("{}: {problem}", problem.severity.name());
    }
    Ok(if problems.iter().any(Problem::is_error) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// Reads the cluster as the agent does, but gives up where the agent would retry.
async fn list(config: &kube::Config, planner: &Planner) -> anyhow::Result<Scan> {
    let client = api::client(config, None)?;
    let (sender, mut updates) = mpsc::channel(64);
    tokio::spawn(ApiSource::new(client, &planner.topology, &planner.default_locality).run(sender));
    let mut scan = Scan::default();
    loop {
        match timeout(PATIENCE, updates.recv()).await {
            Ok(Some(Update::Changes(changes))) => scan.changes.extend(changes),
            Ok(Some(Update::Problem(problem))) => scan.problems.push(problem),
            Ok(Some(Update::Synced)) => return Ok(scan),
            Ok(Some(Update::Failure(failure))) => return Err(failure),
            Ok(Some(Update::Heard(_))) => {}
            Ok(None) | Err(_) => bail!("no answer for {} s", PATIENCE.as_secs()),
        }
    }
}

fn write_table(out: impl Write, entries: &[Entry]) -> io::Result<()> {
    let mut table = TabWriter::new(out).padding(3);
    writeln!(table, "SERVICE\tTYPE\tFRONTEND\tRULE\tTIER\tBACKENDS")?;
    for entry @ Entry { frontend, service, selection, .. } in entries {
        let mut rule = selection.rule.name().to_string();
        if !selection.tiers.is_empty() {
            rule = format!("{rule}={}", tier_names(selection.tiers).join(","));
        }
        let tier = selection.tier.map_or("-".into(), Tier::to_string);
        let backends = selection.backends.iter().map(|b| b.address.socket_addr().to_string());
        let backends = backends.collect::<Vec<_>>().join(",");
        let note = match (backends.is_empty(), selection.terminating) {
            (true, _) if selection.only_elsewhere => "none (only on other nodes)",
            (true, _) => "none (refused)",
            (false, true) => " (terminating)",
            (false, false) => "",
        };
        let kind = match clients(entry) {
            "all" => entry.kind.name().into(),
            clients => format!("{}/{clients}", entry.kind.name()),
        };
        writeln!(table, "{}\t{kind}\t{frontend}\t{rule}\t{tier}\t{backends}{note}", service.name)?;
    }
    table.flush()?;
    table.into_inner().map_err(|error| error.error().kind())?.flush()
}

fn write_json(mut out: impl Write, value: &Value) -> io::Result<()> {
    writeln!(out, "{value:#}")?;
    out.flush()
}

fn to_json(planner: &Planner, state: &State, entries: &[Entry], problems: &[Problem]) -> Value {
    let frontends = entries.iter().map(|entry @ Entry { frontend, service, port, selection, .. }| {
        let (namespace, name) = service.name.parts();
        let backends = selection.backends.iter().map(|backend| {
            let (address, port) = (backend.address.ip_addr(), backend.address.port);
            json!({ "address": address, "port": port, "node": backend.node })
        });
        json!({
            "address": frontend.ip_addr(),
            "port": frontend.port,
            "protocol": frontend.protocol_name(),
            "type": entry.kind.name(),
            "clients": clients(entry),
            "sourceRanges": Value::from_iter(entry.source_ranges.iter().map(ToString::to_string)),
            "service": { "namespace": namespace, "name": name, "portName": port.name },
            "affinitySeconds": service.affinity_seconds,
            "rule": selection.rule.name(),
            "tiers": tier_names(selection.tiers),
            "tier": selection.tier.map(Tier::to_string),
            "terminating": selection.terminating,
            "backends": Value::from_iter(backends),
        })
    });
    let problems = problems.iter().map(|problem| {
        json!({
            "severity": problem.severity.name(),
            "file": problem.file.as_ref().map(|file| file.to_string_lossy()),
            "object": problem.object,
            "field": problem.field,
            "message": problem.message,
        })
    });
    let node = planner.topology.node.as_str();
    json!({
        "node": node,
        "pool": state.node(node).and_then(|node| planner.topology.pool_of(node)),
        "frontends": Value::from_iter(frontends),
        "problems": Value::from_iter(problems),
    })
}

fn clients(entry: &Entry) -> &'static str {
    match (entry.frontend.scope, entry.has_outside) {
        (Address::OUTSIDE, _) => "outside",
        (_, true) => "inside",
        (_, false) => "all",
    }
}

fn tier_names(tiers: &[Tier]) -> Vec<String> {
    tiers.iter().map(Tier::to_string).collect()
}
