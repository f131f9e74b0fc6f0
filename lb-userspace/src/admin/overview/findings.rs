//! Says in plain words what is wrong with a pool. It is a pure function of the facts.
//!
//! One fault often has many effects: a dead node's pods are ejected, and their Services may be left
//! without a backend. So the rules run from causes to effects, and each rule reports only a few
//! findings.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::Serialize;

use super::{Ejection, Facts, FloatingIp, Health, Member, Reported, ServiceProblem, Summary};

/// A rule's further findings are only counted, so that no rule pushes another off the screen.
const MAX_PER_RULE: usize = 3;
const MAX_NAMES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Severity {
    /// The pool still serves its clients.
    Warning,
    Error,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    /// The rule that has made the finding.
    pub kind: &'static str,
    /// A sentence without its full stop. If there is a `since`, "since" and that time can follow.
    pub text: String,
    pub since: Option<Timestamp>,
    /// Whole sentences that give the evidence, and what to check.
    pub detail: String,
    pub service: Option<String>,
}

fn error(text: String, detail: impl Into<String>) -> Finding {
    let (severity, detail) = (Severity::Error, detail.into());
    Finding { severity, kind: "", text, since: None, detail, service: None }
}

fn warning(text: String, detail: impl Into<String>) -> Finding {
    Finding { severity: Severity::Warning, ..error(text, detail) }
}

pub fn diagnose(facts: &Facts, ejections: &[Reported<Ejection>]) -> Vec<Finding> {
    let rules = [
        ("nodeDown", "nodes are down", dead_nodes(facts)),
        ("unhealthy", "agents are not healthy", unhealthy_agents(facts)),
        ("address", "addresses have a fault", addresses(facts)),
        ("offline", "nodes are offline", Vec::from_iter(offline(facts))),
        ("service", "Services have a problem", service_problems(facts)),
        ("peer", "peers are silent", silent_peers(facts)),
        ("ejection", "backends are out", ejected_backends(facts, ejections)),
        ("outage", "Services have no backend", outages(facts)),
        ("warning", "warnings are left out", warnings(facts)),
    ];
    let mut all = Vec::new();
    for (kind, what, mut findings) in rules {
        // A line that counts a single finding would save nothing.
        if findings.len() > MAX_PER_RULE + 1 {
            let rest = findings.split_off(MAX_PER_RULE);
            let severity = rest.iter().map(|f| f.severity).fold(Severity::Warning, Ord::max);
            findings.push(Finding { severity, ..error(format!("{} more {what}", rest.len()), "") });
        }
        all.extend(findings.into_iter().map(|finding| Finding { kind, ..finding }));
    }
    all
}

impl Facts {
    fn nodes_that_are(&self, health: Health) -> impl Iterator<Item = &Member> {
        self.nodes.iter().filter(move |node| node.health == health)
    }

    fn summaries(&self) -> impl Iterator<Item = (&str, &Summary)> {
        self.nodes.iter().filter_map(|node| Some((node.name.as_str(), node.summary.as_ref()?)))
    }

    /// Maps each item of a list in the summaries to the nodes that have it there.
    fn nodes_by(&self, list: fn(&Summary) -> &[String]) -> BTreeMap<&str, Vec<&str>> {
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for (name, summary) in self.summaries() {
            list(summary).iter().for_each(|item| nodes.entry(&**item).or_default().push(name));
        }
        nodes
    }
}

fn dead_nodes(facts: &Facts) -> Vec<Finding> {
    let (dead, own) = (Vec::from_iter(facts.nodes_that_are(Health::Down)), &facts.node);
    if dead.len() > 1 && dead.len() + 1 == facts.nodes.len() {
        let text = format!("Node {own} has been cut off from all {} of its peers", dead.len());
        let detail = format!(
            "Check the network cable and the switch of {own}, and then the power of the others."
        );
        let since = dead.iter().filter_map(|node| node.since).max();
        return vec![Finding { since, ..error(text, detail) }];
    }
    let detail = format!("Nothing on it answers {own}. Check its power and its network cable.");
    let finding = |node: &Member| Finding {
        since: node.since,
        ..error(format!("Node {} has been down", node.name), &detail)
    };
    dead.into_iter().map(finding).collect()
}

fn unhealthy_agents(facts: &Facts) -> Vec<Finding> {
    let unhealthy = facts.summaries().filter(|(_, summary)| !summary.healthy);
    let finding = |(name, summary): (&str, &Summary)| {
        let detail = match &summary.faults[..] {
            [] => "It cannot write its changes to the kernel. Its log gives the error.".into(),
            faults => sentence(&faults.join("; ")),
        };
        error(format!("The agent on {name} is not healthy"), detail)
    };
    unhealthy.map(finding).collect()
}

fn addresses(facts: &Facts) -> Vec<Finding> {
    let finding = |FloatingIp { address, node, services, conflict, on_subnet, has_bids }: &_| {
        let what = match &services[..] {
            [] => address.to_string(),
            services => format!("{address}, the address of {}", names(services)),
        };
        let unheld = |detail: &str| error(format!("No node holds {what}"), detail);
        Some(match (node, conflict) {
            (Some(_), None) => return None,
            (Some(holder), Some(mac)) => error(
                format!("Another device answers for {what}"),
                format!(
                    "Clients may reach {mac} instead of {holder}. Give that device another address."
                ),
            ),
            (None, Some(mac)) => unheld(&format!(
                "Another device, {mac}, has that address. Give the device or the pool another one."
            )),
            (None, None) if *has_bids => Finding {
                severity: Severity::Warning,
                ..unheld("The pool is choosing a holder, which takes a few seconds.")
            },
            (None, None) if *on_subnet => unheld(
                "No node offers to. That takes a healthy agent with the packet path, and the peers' key.",
            ),
            (None, None) => unheld(&format!(
                "It is on no subnet of {}. Check nearside/pool-addresses and the node's link.",
                facts.node
            )),
        })
    };
    facts.addresses.iter().filter_map(finding).collect()
}

fn offline(facts: &Facts) -> Option<Finding> {
    let offline = facts.summaries().filter_map(|(name, s)| Some((name, s.offline.as_ref()?)));
    let (nodes, offline): (Vec<_>, Vec<_>) = offline.unzip();
    let since = offline.iter().filter_map(|offline| offline.since).max();
    let verb = |one, many| if nodes.len() == 1 { one } else { many };
    let who = match nodes.len() {
        0 => return None,
        count @ 2.. if count == facts.nodes.len() => "The whole pool has".into(),
        _ => format!("{} {} {}", verb("Node", "Nodes"), names(&nodes), verb("has", "have")),
    };
    let mut detail = String::from(match nodes.len() < facts.summaries().count() {
        true => "Other nodes reach the API server, so check the route and the credentials there.",
        false => "The API server cannot be read, so check the uplink.",
    });
    if since.is_some() {
        detail += " Services are still served as they were then.";
    }
    if let Some(error) = offline.iter().find_map(|offline| offline.error.as_ref()) {
        detail += &format!(" The last error was: {error}");
    }
    let from_when = if since.is_some() { "" } else { " from the start" };
    Some(Finding { since, ..warning(format!("{who} been offline{from_when}"), detail) })
}

fn service_problems(facts: &Facts) -> Vec<Finding> {
    let finding = |ServiceProblem { service, text }: &_| Finding {
        service: Some(service.clone()),
        ..error(format!("Service {service} cannot be served as written"), sentence(text))
    };
    facts.problems.iter().map(finding).collect()
}

fn silent_peers(facts: &Facts) -> Vec<Finding> {
    let own = &facts.node;
    let keys = match facts.wrong_key_seen {
        true => " Messages have come with another key, so compare the nodes' key files.",
        false => "",
    };
    let finding = |Member { name, health, since, .. }: &_| {
        let (text, detail) = match health {
            Health::NoAgent => (
                format!("The agent on {name} has been silent"),
                format!(
                    "The node is up and its pods stay in use. The agent has stopped, or a firewall blocks the peers' port.{keys}"
                ),
            ),
            Health::Unheard => (
                format!("Node {name} has not been heard from"),
                format!(
                    "The agent on {own} began to call it then. It is off, it runs no agent, or a firewall blocks the peers' port.{keys}"
                ),
            ),
            Health::NoAnswer => {
                let detail = "It is running, so it is busy or stuck, or the network loses packets.";
                return Some(warning(
                    format!("The agent on {name} has not answered in time"),
                    detail,
                ));
            }
            Health::Healthy | Health::Unhealthy | Health::Running | Health::Down => return None,
        };
        Some(Finding { since: *since, ..warning(text, detail) })
    };
    let answering = BTreeSet::from_iter(facts.summaries().map(|(name, _)| name));
    let lost = facts.nodes_by(|summary| &summary.lost_peers).into_iter();
    let partly_lost = lost.filter(|(name, _)| answering.contains(name)).map(|(name, by)| {
        let detail = "Its agent runs, so look for a firewall or a bad link between them.";
        warning(format!("Node {name} is not heard by {}", names(&by)), detail)
    });
    facts.nodes.iter().filter_map(finding).chain(partly_lost).collect()
}

/// The backends of a dead node are left out, since they only repeat that it is down.
fn ejected_backends(facts: &Facts, ejections: &[Reported<Ejection>]) -> Vec<Finding> {
    let dead = BTreeSet::from_iter(facts.nodes_that_are(Health::Down).map(|node| &node.name));
    let finding = |Reported { item, reported_by }: &Reported<Ejection>| {
        let Ejection { backend, service, node, degraded, cause } = item;
        let of = service.as_ref().map(|name| format!(" of {name}")).unwrap_or_default();
        let on = node.as_ref().map(|name| format!(" on {name}")).unwrap_or_default();
        let state = if *degraded { "gets no new clients" } else { "is ejected" };
        let detail = format!("{} Seen by {}.", sentence(cause), names(reported_by));
        let finding = warning(format!("Backend {backend}{of}{on} {state}"), detail);
        let is_on_a_dead_node = node.as_ref().is_some_and(|node| dead.contains(node));
        (!is_on_a_dead_node).then(|| Finding { service: service.clone(), ..finding })
    };
    ejections.iter().filter_map(finding).collect()
}

fn outages(facts: &Facts) -> Vec<Finding> {
    let finding = |(service, nodes): (&str, Vec<&str>)| Finding {
        service: Some(service.into()),
        ..error(
            format!("Service {service} has lost its last backend"),
            format!("Its clients on {} are refused.", names(&nodes)),
        )
    };
    facts.nodes_by(|summary| &summary.outages).into_iter().map(finding).collect()
}

fn warnings(facts: &Facts) -> Vec<Finding> {
    let finding = |(text, nodes): (&str, Vec<&str>)| {
        warning(format!("A setting needs attention on {}", names(&nodes)), sentence(text))
    };
    facts.nodes_by(|summary| &summary.warnings).into_iter().map(finding).collect()
}

/// Lists names as a sentence would, and only counts those after the first few.
fn names(all: &[impl AsRef<str>]) -> String {
    let all = Vec::from_iter(all.iter().map(AsRef::as_ref));
    match &all[..] {
        _ if all.len() > MAX_NAMES => {
            let (first, rest) = all.split_at(MAX_NAMES - 1);
            format!("{} and {} more", first.join(", "), rest.len())
        }
        [first @ .., last] if !first.is_empty() => format!("{} and {last}", first.join(", ")),
        _ => all.concat(),
    }
}

/// Gives a message a full stop, and a capital unless it starts with a name such as a sysctl's.
fn sentence(message: &str) -> String {
    let mut text = format!("{}.", message.trim_end_matches('.'));
    let starts_with_a_word =
        message.split(' ').next().is_some_and(|word| word.bytes().all(|b| b.is_ascii_lowercase()));
    if let Some(first) = text.get_mut(..1).filter(|_| starts_with_a_word) {
        first.make_ascii_uppercase();
    }
    text
}
