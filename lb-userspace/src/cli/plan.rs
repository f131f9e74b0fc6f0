//! `nearside plan`, which reads the cluster once and prints the frontends and backends that an
//! agent would program. It does not touch the kernel.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use anyhow::{Context, bail};
use ipnet::IpNet;
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::timeout};

use super::{
    flags::{self, Output},
    output::{self, StdoutClosed, Table},
};
use crate::{
    admin::control::ServiceName,
    cluster::{Change, Problem, State, Step},
    network::Network,
    peers::PeersWithoutPool,
    plan::{Entry, Planner, fractions},
    snapshot::AssignmentFile,
    source::{
        Source, Update,
        api::{self, ApiSource},
        manifests::{self, Scan},
    },
};

const LIST_TIMEOUT: Duration = Duration::from_secs(30);

/// Prints the plan, and returns false if any object has an error.
pub async fn print(flags: flags::Plan) -> anyhow::Result<bool> {
    let (source, mut planner) = flags.input.resolve(Some(PeersWithoutPool::Nearby)).await?;
    planner.announce_ranges = flags.announce_ranges;
    let Scan { changes, mut problems } = match source {
        Source::Manifests(path) => manifests::read(&path),
        Source::Api(config, scope) => list(&config, scope)
            .await
            .with_context(|| format!("the API server at {}", config.cluster_url))?,
    };
    let mut state = planner.empty_state();
    let mut dirty = BTreeSet::new();
    state.restore_assignments(
        AssignmentFile::open(&flags.state_dir, &planner.topology.node).saved(),
    );
    // The command may run on another machine, so the unspecified addresses stand in for the node's
    // own.
    let any = Change::Addresses([IpAddr::from([0; 4]), IpAddr::from([0; 16])].into());
    state.apply_all(changes.into_iter().chain([any]), &mut dirty);
    if let Some(subnets) = subnets_if_on_the_node(&state) {
        state.set_subnets(subnets, &mut dirty);
    }

    let entries = planner.entries(&state);
    problems
        .extend(state.frontends().iter().flat_map(|frontend| planner.problems(&state, frontend)));
    let mut services = Vec::from_iter(state.services());
    services.sort_by_key(|service| &service.name);
    problems.extend(services.into_iter().flat_map(|service| planner.unused_parts(&state, service)));
    if !problems.iter().any(Problem::is_error) {
        problems.extend(planner.unknown_node(&state));
        problems.extend(planner.assumed_subnet_warning(&state));
    }
    let written = match flags.output {
        Output::Table => output::text(&table(&entries)),
        Output::Json => output::json(&to_json(&planner, &state, &entries, &problems)),
    };
    written.or_else(|error| if error.is::<StdoutClosed>() { Ok(()) } else { Err(error) })?;
    for problem in &problems {
        eprintln!("{}: {problem}", problem.severity.name());
    }
    Ok(!problems.iter().any(Problem::is_error))
}

/// This machine's subnets, if it has one of the Node's addresses.
fn subnets_if_on_the_node(state: &State) -> Option<Vec<IpNet>> {
    let own = state.node(state.own_node().as_str()).filter(|own| !own.addresses.is_empty())?;
    let subnets = Network::read().ok()?.subnets();
    subnets.iter().any(|subnet| own.addresses.contains(&subnet.addr())).then_some(subnets)
}

/// Lists the cluster as the agent does, but fails on the first error instead of retrying.
async fn list(config: &kube::Config, scope: api::Scope) -> anyhow::Result<Scan> {
    let client = api::client(config, None)?;
    let (sender, mut updates) = mpsc::channel(64);
    tokio::spawn(ApiSource::new(client, scope).run(sender));
    let mut scan = Scan::default();
    loop {
        match timeout(LIST_TIMEOUT, updates.recv()).await {
            Ok(Some(Update::Changes(changes))) => scan.changes.extend(changes),
            Ok(Some(Update::Problem(problem))) => scan.problems.push(problem),
            Ok(Some(Update::FirstListEnded)) => return Ok(scan),
            Ok(Some(Update::Failure(failure))) => return Err(failure),
            Ok(Some(Update::Current { .. } | Update::Triggered(_))) => {}
            Ok(None) | Err(_) => bail!("no answer for {} s", LIST_TIMEOUT.as_secs()),
        }
    }
}

fn table(entries: &[Entry]) -> String {
    let mut table = Table::new(["SERVICE", "TYPE", "FRONTEND", "RULE", "TIER", "BACKENDS"]);
    for entry @ Entry { frontend, service, selection, .. } in entries {
        let rule = output::rule(selection.rule.name(), &tier_names(&selection.tiers));
        let tier = output::or_dash(selection.tiers_in_use());
        let backends = Vec::from_iter(selection.backends.iter().map(|backend| backend.address));
        let shares = selection.relative_shares();
        let mut backends = Vec::from_iter(output::backends(&backends, &shares)).join(",");
        if !backends.is_empty() && !selection.balance.is_random() {
            backends += &format!(" ({})", selection.balance.name());
        }
        let note = match (backends.is_empty(), selection.terminating) {
            (true, _) if selection.only_elsewhere => "none (only on other nodes)",
            (true, _) => "none (refused)",
            (false, true) => " (terminating)",
            (false, false) => "",
        };
        let kind = output::kind(entry.kind.name(), entry.clients());
        table.add([&service.name, &kind, frontend, &rule, &tier, &format!("{backends}{note}")]);
    }
    table.to_string()
}

fn to_json(planner: &Planner, state: &State, entries: &[Entry], problems: &[Problem]) -> Value {
    let frontends = entries.iter().map(|entry @ Entry { frontend, service, port, selection, .. }| {
        let shares = selection.relative_shares();
        let shares = fractions(&shares, selection.backends.len());
        let backends = selection.backends.iter().zip(shares).map(|(backend, share)| {
            json!({
                "address": backend.address.ip_addr(),
                "port": backend.address.port,
                "node": backend.node,
                "tier": backend.tier.map(ToString::to_string),
                "share": share,
            })
        });
        json!({
            "address": frontend.ip_addr(),
            "port": frontend.port,
            "protocol": frontend.protocol_name(),
            "type": entry.kind.name(),
            "clients": entry.clients(),
            "sourceRanges": Value::from_iter(entry.source_ranges.iter().map(ToString::to_string)),
            "service": ServiceName::new(service, port),
            "affinitySeconds": service.affinity_seconds,
            "rule": selection.rule.name(),
            "balance": selection.balance.name(),
            "tiers": tier_names(&selection.tiers),
            "tier": selection.tiers_in_use(),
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

fn tier_names(tiers: &[Step]) -> Vec<String> {
    tiers.iter().map(Step::to_string).collect()
}
