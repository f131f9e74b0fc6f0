//! The overview of the whole pool, which both `nearside status --pool` and `nearside ui` show.
//!
//! The agent gathers the [`Facts`], which include a [`Summary`] from each peer that answers. The
//! command turns them into an [`Overview`], in which `findings` says what is wrong in plain words.
//! The field names appear in the JSON of `status --pool`, so they must not change.

mod findings;
mod summary;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, net::IpAddr};

pub use findings::{Finding, Severity};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
pub use summary::{Ejection, Event, Offline, Summary};

use crate::peers::PeerState;

const MAX_INCIDENTS: usize = 100;
/// Two nodes' incidents of one subject count as one if they are no further apart than this.
const SAME_INCIDENT_WINDOW: SignedDuration = SignedDuration::from_secs(10);

/// What one agent knows of its pool.
#[derive(Default, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Facts {
    pub time: Timestamp,
    /// The node whose agent has gathered the facts.
    pub node: String,
    pub pool: Option<String>,
    /// False without `--peer-key-file`, when `nodes` has only this node.
    pub peers_enabled: bool,
    /// Whether any message has been signed with a key that this node lacks.
    pub wrong_key_seen: bool,
    pub nodes: Vec<Member>,
    pub addresses: Vec<FloatingIp>,
    pub problems: Vec<ServiceProblem>,
}

#[derive(Deserialize, Serialize)]
pub struct Member {
    pub name: String,
    pub address: Option<IpAddr>,
    pub state: PeerState,
    /// When this agent saw the node enter that state.
    pub since: Option<Timestamp>,
    pub health: Health,
    pub version: Option<String>,
    /// The floating IPs that the node holds.
    pub holds: Vec<IpAddr>,
    pub ejected: usize,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ejections: Vec<Ejection>,
    pub summary: Option<Summary>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Health {
    Healthy,
    Unhealthy,
    /// The agent is alive, but is of release 0.1.0, which sends no summary.
    Running,
    /// The agent is alive, but its summary has not come in time.
    NoAnswer,
    NoAgent,
    Down,
    Unheard,
}

impl Health {
    pub fn name(self) -> &'static str {
        match self {
            Self::Healthy => "healthy",
            Self::Unhealthy => "not healthy",
            Self::Running => "running",
            Self::NoAnswer => "no answer",
            Self::NoAgent => "no agent",
            Self::Down => "down",
            Self::Unheard => "not heard",
        }
    }
}

impl Member {
    /// A node of which only its state is known so far.
    pub fn new(name: &str, state: PeerState) -> Self {
        let health = match state {
            PeerState::Alive => Health::NoAnswer,
            PeerState::Agentless => Health::NoAgent,
            PeerState::Dead => Health::Down,
            PeerState::Unheard => Health::Unheard,
        };
        let (address, since, version, holds, ejected, ejections, summary) = Default::default();
        let name = name.into();
        Self { name, address, state, since, health, version, holds, ejected, ejections, summary }
    }

    pub fn set_summary(&mut self, mut summary: Summary) {
        self.health = if summary.healthy { Health::Healthy } else { Health::Unhealthy };
        self.version = Some(summary.version.clone());
        (self.ejected, self.ejections) = (summary.ejected, std::mem::take(&mut summary.ejections));
        self.summary = Some(summary);
    }
}

/// An address that the pool should announce.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FloatingIp {
    pub address: IpAddr,
    /// The node that holds it.
    pub node: Option<String>,
    pub services: Vec<String>,
    /// The MAC address of a device outside the pool that answers for it.
    pub conflict: Option<String>,
    /// Whether it is on one of this node's subnets.
    pub on_subnet: bool,
    /// Whether any node offers to hold it.
    pub has_bids: bool,
}

/// Something that is wrong with a Service now.
#[derive(Deserialize, Serialize)]
pub struct ServiceProblem {
    pub service: String,
    pub text: String,
}

/// An ejection or an incident, with the nodes that report it.
#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reported<T> {
    #[serde(flatten)]
    pub item: T,
    pub reported_by: Vec<String>,
}

#[derive(Serialize)]
pub struct Overview {
    /// What is wrong, with likely causes before their effects.
    pub findings: Vec<Finding>,
    #[serde(flatten)]
    pub facts: Facts,
    pub ejections: Vec<Reported<Ejection>>,
    /// The open incidents of all nodes, and then the latest.
    pub incidents: Vec<Reported<Event>>,
}

impl Overview {
    pub fn of(mut facts: Facts) -> Self {
        let ejections = take_ejections(&mut facts.nodes);
        let incidents = take_incidents(&mut facts.nodes);
        Self { findings: findings::diagnose(&facts, &ejections), facts, ejections, incidents }
    }
}

fn take_ejections(nodes: &mut [Member]) -> Vec<Reported<Ejection>> {
    let mut merged = BTreeMap::new();
    for Member { name, ejections, .. } in nodes {
        for item in std::mem::take(ejections) {
            let new = || Reported { item: item.clone(), reported_by: Vec::new() };
            let known = merged.entry(item.backend.clone()).or_insert_with(new);
            known.reported_by.push(name.clone());
            // A backend's own node knows the cause best, since no network is between them.
            if item.node.as_ref() == Some(name) {
                known.item = item;
            }
        }
    }
    merged.into_values().collect()
}

fn take_incidents(nodes: &mut [Member]) -> Vec<Reported<Event>> {
    let mut events = Vec::new();
    for Member { name, summary, .. } in nodes {
        let own = summary.iter_mut().flat_map(|summary| std::mem::take(&mut summary.incidents));
        events.extend(own.map(|event| (name.clone(), event)));
    }
    events.sort_by_key(|(_, event)| event.recency());
    let mut merged = Vec::<Reported<Event>>::new();
    for (name, event) in events {
        // `known` never ends before `event` does, because the events are sorted by their end,
        // latest first.
        let is_alike = |known: &&mut Reported<Event>| {
            let gap = event.until.map(|end| known.item.since.duration_since(end));
            (&known.item.kind, &known.item.subject) == (&event.kind, &event.subject)
                && gap.is_none_or(|gap| gap <= SAME_INCIDENT_WINDOW)
                && !known.reported_by.contains(&name)
        };
        let has_room = merged.len() < MAX_INCIDENTS;
        match merged.iter_mut().find(is_alike) {
            Some(Reported { item, reported_by }) => {
                (item.since, item.times) =
                    (item.since.min(event.since), item.times.max(event.times));
                reported_by.push(name);
                reported_by.sort();
            }
            None if has_room => merged.push(Reported { item: event, reported_by: vec![name] }),
            None => {}
        }
    }
    merged
}
