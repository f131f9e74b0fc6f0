//! `nearside explain`, which prints the endpoints that a Service's traffic goes to, and why. The
//! agent works out the explanation, and this file only formats it.

use std::{fmt::Write, net::SocketAddr};

use super::{
    flags::{Explain, Output},
    output::{self, Table, or_dash},
};
use crate::{
    admin::control::{
        self, EndpointView, Explanation, FrontendView, NodeShare, Request, Route, ServiceView,
        SpreadView, Why,
    },
    cluster::{Balance, KeptBecause, Origin},
    health::Reply,
    plan::Reason,
    util::text::Printable,
};

pub fn print(Explain { subject, probe, inspection }: Explain) -> anyhow::Result<()> {
    let request = Request::Explain { subject, probes: probe };
    let explanation: Explanation = control::ask(&inspection.folders.state_dir, &request)?;
    match inspection.output {
        Output::Json => output::json(&explanation),
        Output::Table => output::text(&render(&explanation)?),
    }
}

pub fn render(explanation: &Explanation) -> Result<String, std::fmt::Error> {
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
    } in services
    {
        let separator = if text.is_empty() { "" } else { "\n" };
        writeln!(
            text,
            "{separator}Service {namespace}/{name}, from node {} in {pool}",
            Printable(node)
        )?;
        if *affinity_seconds > 0 {
            writeln!(
                text,
                "A client keeps its backend for {affinity_seconds} s after each connection."
            )?;
        }
        for route in routes {
            write!(text, "\n{}", describe(route, unreachable_nodes.is_some()))?;
        }
        let mut notes = Table::default();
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
        from_outside.iter().for_each(|way| notes.add([&"From outside:", way]));
        addresses.iter().for_each(|holder| notes.add([&"Announced:", &output::holder(holder)]));
        for SpreadView { frontend, nodes } in spread {
            let share =
                |NodeShare { node, share }: &NodeShare| format!("{node} {:.0}%", share * 100.0);
            let shares = Vec::from_iter(nodes.iter().map(share)).join(", ");
            notes.add([&"Spread:", &format!("{frontend} over {shares}")]);
        }
        problems.iter().for_each(|problem| notes.add([&"Problem:", problem]));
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

fn describe(route: &Route, is_probed: bool) -> String {
    let Route { frontends, rule, balance, tiers, tier, endpoints } = route;
    let mut head = Table::default();
    for FrontendView { address, port, protocol, kind, clients } in frontends {
        let frontend = SocketAddr::new(*address, *port);
        head.add([
            &"Frontend:",
            &format!("{frontend}/{protocol} ({})", output::kind(kind, clients)),
        ]);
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
    // Weights and shares are left out where they are all the usual ones.
    let is_usual = |endpoint: &EndpointView| endpoint.weight.is_none_or(|weight| weight == 100.0);
    let is_even = endpoints.iter().all(is_usual) && !tier.as_ref().is_some_and(|t| t.contains('='));
    let used_heads = if is_even { "USED" } else { "USED\tWEIGHT\tSHARE" };
    let mut table =
        Table::new(["ENDPOINT", "NODE", "POOL", "TIER", "FROM", used_heads, "WHY", probe_head]);
    for endpoint @ EndpointView { node, pool, tier, .. } in endpoints {
        let [node, pool, tier] = [node, pool, tier].map(|cell| or_dash(cell.as_ref()));
        let node = match &endpoint.cluster {
            Some(cluster) if endpoint.node.is_none() => format!("in cluster {cluster}"),
            _ => node.to_string(),
        };
        let mut why = match (endpoint.reason, endpoint.kept_because) {
            (Why::Planned(Reason::Chosen), Some(because)) => kept(because),
            (Why::Planned(Reason::Chosen), _) if endpoint.health.is_some() => "no other is better",
            (other, _) => reason(other),
        }
        .to_string();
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
    if endpoints.is_empty() { head.to_string() } else { format!("{head}{table}") }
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
