//! `nearside status`, which prints the agent's state, the use of the maps and the history of
//! incidents.

use std::collections::BTreeMap;

use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use super::{
    flags::{Inspection, Output},
    output::{self, Table, list, or_dash},
};
use crate::{
    admin::{
        control::{self, AgentStatus, NoAgent, PeerStatus, PoolStatus, Request},
        history::{History, Incident},
    },
    datapath::{Inspector, Usage},
    util::text::Printable,
};

#[derive(Args)]
pub struct Flags {
    /// Show every node of the pool and what is wrong there, by asking the peers
    #[arg(long, env = "NEARSIDE_POOL")]
    pool: bool,
    #[command(flatten)]
    inspection: Inspection,
}

/// Prints the status, and returns whether all is well enough for the command to succeed.
pub fn print(Flags { pool, inspection }: &Flags) -> anyhow::Result<bool> {
    if *pool { super::pool_status::print(inspection) } else { print_node(inspection) }
}

/// Returns whether a healthy agent is running.
fn print_node(Inspection { folders, output }: &Inspection) -> anyhow::Result<bool> {
    let mut agent = match control::ask::<AgentStatus>(&folders.state_dir, &Request::Status) {
        Err(error) if !error.is::<NoAgent>() => return Err(error),
        outcome => outcome,
    };
    let history = match &mut agent {
        Ok(agent) => std::mem::take(&mut agent.history),
        Err(_) => History::load(&folders.state_dir).incidents().into(),
    };
    let kernel = Inspector::of_pins(&folders.pin_dir)
        .and_then(|kernel| Ok((kernel.usage()?, kernel.counters()?)));
    let no_counters = BTreeMap::new();
    let (usage, counters) = kernel.as_ref().map_or((&[][..], &no_counters), |(u, c)| (&u[..], c));
    if let Output::Json = output {
        let mut report = json!({ "agent": agent.as_ref().ok(), "maps": usage, "counters": counters, "history": history });
        report["agent"].as_object_mut().map(|agent| agent.remove("history"));
        output::json(&report)?;
    } else {
        let mut head = Table::default();
        match &agent {
            Ok(agent) => describe(agent, &mut head),
            Err(error) => head.add([&"Agent:", error]),
        }
        if let Err(error) = &kernel {
            head.add([&"Kernel:", &format!("{error:#}")]);
        }
        let counted = counters.iter().filter(|(_, count)| **count > 0);
        head.add([&"Counters:", &list(counted.map(|(name, count)| format!("{name}={count}")))]);
        let problems = agent.iter().flat_map(|agent| &agent.problems);
        let problems: String =
            problems.map(|problem| format!("\n  {}", Printable(problem))).collect();
        let problems = (!problems.is_empty())
            .then(|| format!("Latest problems, which may have been fixed since:{problems}\n"));
        let pool = agent.as_ref().ok().and_then(|agent| peers(agent.peers.as_ref()?));
        let parts = [Some(head.to_string()), pool, maps(usage), incidents(&history), problems];
        output::text(&parts.into_iter().flatten().collect::<Vec<_>>().join("\n"))?;
    }
    Ok(agent.is_ok_and(|agent| agent.healthy))
}

fn describe(agent: &AgentStatus, head: &mut Table) {
    let AgentStatus { version, node, source, services, .. } = agent;
    let health = if agent.healthy { "healthy" } else { "not healthy" };
    head.add([&"Agent:", &format!("{version}, {health}, started {}", time(agent.started))]);
    head.add([&"Node:", &format!("{node}, pool {}", or_dash(agent.pool.as_ref()))]);
    let age =
        agent.data_age_seconds.map(|age| format!(", current {age} s ago")).unwrap_or_default();
    head.add([&"Source:", &format!("{source}{age}")]);
    let serving = match agent.serving_from.as_str() {
        "nothing" => "nothing new, until there is a snapshot or a full list".into(),
        "snapshot" => format!("{services} Services, from the snapshot"),
        _ => format!("{services} Services"),
    };
    head.add([&"Serving:", &serving]);
    head.add([&"Runtime:", if agent.runtime_connected { &"connected" } else { &"none" }]);
    head.add([&"Devices:", &list(&agent.devices)]);
    agent.device_failure.iter().for_each(|failure| head.add([&"", failure]));
    agent.damage.iter().for_each(|damage| head.add([&"Damage:", damage]));
    agent.warnings.iter().for_each(|warning| head.add([&"Warning:", warning]));
    head.add([&"Ejected:", &list(&agent.ejected)]);
    if let Some(PoolStatus { peers, addresses, rejected }) = &agent.peers {
        let rejected = rejected.iter().filter(|(_, count)| **count > 0);
        let rejected = list(rejected.map(|(cause, count)| format!("{cause}={count}")));
        head.add([&"Peers:", &format!("{}; messages rejected: {rejected}", peers.len())]);
        addresses.iter().for_each(|holder| head.add([&"Announced:", &output::holder(holder)]));
    }
}

fn peers(pool: &PoolStatus) -> Option<String> {
    let mut table = Table::new(["PEER", "ADDRESS", "PODS", "STATE"]);
    for PeerStatus { node, address, state, is_trusted, pods } in &pool.peers {
        let note = if *is_trusted { "" } else { ", so the API server's endpoints are used for it" };
        table.add([node, &or_dash(address.as_ref()), pods, &format!("{}{note}", state.name())]);
    }
    (!pool.peers.is_empty()).then(|| table.to_string())
}

fn maps(usage: &[Usage]) -> Option<String> {
    let mut table = Table::new(["MAP", "USED", "CAPACITY"]);
    usage.iter().for_each(|Usage { map, used, capacity }| table.add([map, used, capacity]));
    (!usage.is_empty()).then(|| table.to_string())
}

fn incidents(history: &[Incident]) -> Option<String> {
    let mut table = Table::new(["SINCE", "UNTIL", "TIMES", "WHAT"]);
    for incident @ Incident { since, until, times, .. } in history {
        table.add([&time(*since), &until.map_or("now".into(), time), times, incident]);
    }
    (!history.is_empty()).then(|| table.to_string())
}

pub fn time(time: Timestamp) -> String {
    format!("{time:.0}")
}
