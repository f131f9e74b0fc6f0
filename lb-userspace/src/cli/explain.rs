//! `nearside explain`, which prints the endpoints that a Service's traffic goes to, and why. The
//! agent works out the explanation, and this file only formats it.

use std::{
    collections::BTreeMap,
    fmt::{Display, Write},
    net::SocketAddr,
};

use super::{
    flags::{Explain, Output},
    output::{self, Table, or_dash},
};
use crate::{
    admin::control::{
        self, EndpointView, Explanation, FrontendView, NodeShare, Request, Route, ServiceView,
        SpreadView, Subject, Why,
    },
    cluster::{Balance, KeptBecause, Origin},
    health::Reply,
    plan::Reason,
    util::text::Printable,
};

/// A summary has at most this many items of a list, and this many endpoints with the same outcome.
const MAX_SHOWN: usize = 8;

pub fn print(flags: Explain) -> anyhow::Result<()> {
    let Explain { target, namespace, probe, all, inspection } = flags;
    let subject = Subject::read(&target, &namespace).map_err(anyhow::Error::msg)?;
    let request = Request::Explain { subject, probes: probe };
    let explanation: Explanation = control::ask(&inspection.folders.state_dir, &request)?;
    match inspection.output {
        Output::Json => output::json(&explanation),
        Output::Table if all => output::text(&render_up_to(usize::MAX, &explanation)?),
        Output::Table => output::text(&render(&explanation)?),
    }
}

pub fn render(explanation: &Explanation) -> Result<String, std::fmt::Error> {
    render_up_to(MAX_SHOWN, explanation)
}

/// Adds a row for each of the first `limit` items, and one that counts the rest.
fn add_rows(table: &mut Table, limit: usize, head: &str, items: &[impl Display]) {
    items.iter().take(limit).for_each(|item| table.add([&head, item]));
    if items.len() > limit {
        table.add([&head, &format!("and {} more; --all lists them", items.len() - limit)]);
    }
}

fn render_up_to(limit: usize, explanation: &Explanation) -> Result<String, std::fmt::Error> {
    let Explanation { node, pool, services, unreachable_nodes, untested_nodes } = explanation;
    let pool = pool.as_ref().map_or("no pool".into(), |pool| format!("pool {}", Printable(pool)));
    let mut text = String::new();
    for ServiceView {
        namespace,
        name,
        affinity_seconds,
        routes,
        omitted_frontends,
        from_outside,
        addresses,
        spread,
        problems,
        warnings,
    } in services
    {
        let separator = if text.is_empty() { "" } else { "\n" };
        writeln!(
            text,
            "{separator}Service {namespace}/{name}, from node {} in {pool}",
            Printable(node)
        )?;
        let mut first = Table::default();
        add_rows(&mut first, limit, "Warning:", warnings);
        write!(text, "{first}")?;
        if *affinity_seconds > 0 {
            writeln!(
                text,
                "A client keeps its backend for {affinity_seconds} s after each connection."
            )?;
        }
        for route in routes.iter().take(limit) {
            write!(text, "\n{}", describe(route, unreachable_nodes.is_some(), limit))?;
        }
        let mut notes = Table::default();
        let left_out: usize = routes.iter().skip(limit).map(|route| route.frontends.len()).sum();
        if left_out > 0 {
            notes.add([&"Not shown:", &format!("{left_out} more frontends; --all lists them")]);
        }
        if *omitted_frontends > 0 {
            let rest = format!("{omitted_frontends} more frontends; to see one, give its IP:PORT");
            notes.add([&"Not shown:", &rest]);
        }
        if from_outside.is_empty() && !routes.is_empty() {
            notes.add([
                &"From outside:",
                &"no way in; that takes a NodePort, a LoadBalancer address or an external IP",
            ]);
        }
        add_rows(&mut notes, limit, "From outside:", from_outside);
        add_rows(
            &mut notes,
            limit,
            "Announced:",
            &Vec::from_iter(addresses.iter().map(output::holder)),
        );
        let spread = spread.iter().map(|SpreadView { frontend, nodes }| {
            let share =
                |NodeShare { node, share }: &NodeShare| format!("{node} {:.0}%", share * 100.0);
            format!("{frontend} over {}", Vec::from_iter(nodes.iter().map(share)).join(", "))
        });
        add_rows(&mut notes, limit, "Spread:", &Vec::from_iter(spread));
        add_rows(&mut notes, limit, "Problem:", problems);
        write!(text, "\n{notes}")?;
    }
    if let (Some(unreachable), Some(untested)) = (unreachable_nodes, untested_nodes) {
        let mut notes = Table::default();
        let names =
            |nodes: &[String]| if nodes.is_empty() { "none".into() } else { nodes.join(", ") };
        notes.add([&"Nodes that cannot be reached from here:", &names(unreachable)]);
        if !untested.is_empty() {
            notes.add([&"Nodes of which a probe proves nothing:", &names(untested)]);
        }
        write!(text, "\n{notes}")?;
    }
    Ok(text)
}

fn describe(route: &Route, is_probed: bool, limit: usize) -> String {
    let Route { frontends, rule, balance, tiers, tier, endpoints } = route;
    let mut head = Table::default();
    for of_one_kind in frontends.chunk_by(|a, b| a.kind == b.kind) {
        let rows =
            of_one_kind.iter().map(|FrontendView { address, port, protocol, kind, clients }| {
                let frontend = SocketAddr::new(*address, *port);
                format!("{frontend}/{protocol} ({})", output::kind(kind, clients))
            });
        add_rows(&mut head, limit, "Frontend:", &Vec::from_iter(rows));
    }
    let outcome = match tier {
        Some(tiers) if tiers.contains('=') => format!("tiers {tiers} are in use"),
        Some(tier) => format!("tier {tier} is in use"),
        None if endpoints.iter().any(|endpoint| endpoint.used) => {
            "the hinted endpoints are in use".into()
        }
        None if endpoints.is_empty() => "there is no endpoint, so clients are refused".into(),
        None => "no endpoint can be used, so clients get none".into(),
    };
    head.add([&"Rule:", &format!("{}; {outcome}", output::rule(rule, tiers))]);
    if balance != Balance::Random.name() {
        head.add([&"Balance:", &format!("{balance}; a client's address decides its backend")]);
    }
    let probe_head = if is_probed { "PROBE" } else { "" };
    // Weights and shares are left out if every weight is the default and no tier has a percentage.
    let is_usual = |endpoint: &EndpointView| endpoint.weight.is_none_or(|weight| weight == 100.0);
    let is_even = endpoints.iter().all(is_usual) && !tier.as_ref().is_some_and(|t| t.contains('='));
    let used_heads = if is_even { "USED" } else { "USED\tWEIGHT\tSHARE" };
    let mut table =
        Table::new(["ENDPOINT", "NODE", "POOL", "TIER", "FROM", used_heads, "WHY", probe_head]);
    // The limit is for each outcome, so that the few endpoints that differ from the rest are shown.
    let mut outcomes = BTreeMap::<_, usize>::new();
    for endpoint @ EndpointView { node, pool, tier, .. } in endpoints {
        let alike = outcomes.entry(outcome_of(endpoint, is_probed)).or_default();
        *alike += 1;
        if *alike > limit {
            continue;
        }
        let [node, pool, tier] = [node, pool, tier].map(|cell| or_dash(cell.as_ref()));
        let node = match &endpoint.cluster {
            Some(cluster) if endpoint.node.is_none() => format!("in cluster {cluster}"),
            _ => node.to_string(),
        };
        let mut why = why(endpoint).to_string();
        if let Some(health) = &endpoint.health {
            why += &format!(": {}", Printable(&health.message));
        }
        let origin = match endpoint.address_from {
            Some(Origin::Runtime) => "runtime",
            Some(Origin::Peer) => "peer",
            Some(Origin::Cluster) | None => "cluster",
        };
        if let Some(listed) = endpoint.listed_address {
            why += &format!("; the cluster lists {listed}");
        }
        let address = SocketAddr::new(endpoint.address, endpoint.port);
        let used = if endpoint.used { "yes" } else { "no" };
        let probe = if is_probed { reply(endpoint.probe) } else { "" };
        let (weight, share) = (or_dash(endpoint.weight), output::percent(endpoint.share));
        match is_even {
            true => table.add([&address, &node, &pool, &tier, &origin, &used, &why, &probe]),
            false => table.add([
                &address, &node, &pool, &tier, &origin, &used, &weight, &share, &why, &probe,
            ]),
        }
    }
    let mut rest = Table::default();
    for (outcome, count) in outcomes.into_iter().filter(|&(_, count)| count > limit) {
        rest.add([&format!("and {} more {outcome}; --all lists them", count - limit)]);
    }
    if endpoints.is_empty() { head.to_string() } else { format!("{head}{table}{rest}") }
}

/// Says whether an endpoint is in use and why. Endpoints with the same text are counted together in
/// a summary.
fn outcome_of(endpoint: &EndpointView, is_probed: bool) -> String {
    let tier = endpoint.tier.as_ref().map(|tier| format!("tier {tier}"));
    let why = Some(why(endpoint).to_string()).filter(|why| why != "-");
    let probe = is_probed.then(|| format!("probe: {}", reply(endpoint.probe)));
    let details = Vec::from_iter([tier, why, probe].into_iter().flatten());
    let used = if endpoint.used { "in use" } else { "not in use" };
    if details.is_empty() { used.into() } else { format!("{used} ({})", details.join(", ")) }
}

fn why(endpoint: &EndpointView) -> &'static str {
    match (endpoint.reason, endpoint.kept_because) {
        (Why::Planned(Reason::Chosen), Some(because)) => kept(because),
        (Why::Planned(Reason::Chosen), _) if endpoint.health.is_some() => "no other is better",
        (other, _) => reason(other),
    }
}

fn reason(why: Why) -> &'static str {
    match why {
        Why::NotInKernel => "chosen, but the maps are full or not yet updated",
        Why::OnlyInKernel => "the kernel has it, though the agent's state does not choose it",
        Why::Planned(Reason::Chosen) => "-",
        Why::Planned(Reason::NoPort) => "its slice has no port of that name and protocol",
        Why::Planned(Reason::Unconfirmed) => "another pod may have its address by now",
        Why::Planned(Reason::NotReady) => "not ready",
        Why::Planned(Reason::Terminating) => "terminating",
        Why::Planned(Reason::Ejected) => "ejected",
        Why::Planned(Reason::Degraded) => "gets no new clients",
        Why::Planned(Reason::NodeDead) => "its node does not answer this one",
        Why::Planned(Reason::NotHinted) => "hinted for another node or zone",
        Why::Planned(Reason::OutsideTiers) => "in none of the rule's tiers",
        Why::Planned(Reason::FartherTier) => "an earlier tier has backends",
        Why::Planned(Reason::ZeroWeight) => "its weight is 0, so it only keeps its clients",
        Why::Planned(Reason::ZeroPercent) => "its tier takes 0% while a later tier has backends",
    }
}

fn kept(because: KeptBecause) -> &'static str {
    match because {
        KeptBecause::NodeLost => "not ready only since the control plane lost its node",
        KeptBecause::NodeReturned => "its node is back, and the kubelet has yet to report the pod",
        KeptBecause::NodeUnchecked => "just marked as not ready, and its Node is being read again",
        KeptBecause::TrustLocalHealth => "not ready, but passes probes under trust-local-health",
    }
}

fn reply(reply: Option<Reply>) -> &'static str {
    match reply {
        Some(Reply::Answers) => "answers",
        Some(Reply::Refuses) => "refuses",
        Some(Reply::Unreachable) => "unreachable",
        Some(Reply::Hangs) => "hangs",
        Some(Reply::Fails) => "fails",
        Some(Reply::Silent) => "silent",
        Some(Reply::Unknown) | None => "not dialled",
    }
}
