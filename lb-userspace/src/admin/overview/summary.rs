//! What one agent says about itself when a peer asks.
//!
//! It travels as JSON between agents that may be of different releases, so a field must keep its
//! name and meaning. A reader ignores unknown fields, and gives a missing one its default.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{admin::history::Incident, peers::MAX_SUMMARY_BYTES};

/// A summary's lists are cut to the first of these lengths at which it fits in a peer's answer.
const LIST_LENGTHS: [usize; 4] = [20, 8, 2, 0];
/// A smaller difference between two clocks may be only the time that the answer took.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Summary {
    /// The time on the node's clock. The summary's other times are on that clock too.
    pub time: Timestamp,
    pub version: String,
    pub healthy: bool,
    /// One of `apiServer`, `apiProxy` and `manifests`.
    pub source: String,
    pub data_age_seconds: Option<u64>,
    pub offline: Option<Offline>,
    pub services: usize,
    /// The node's connections to Services, by tier.
    pub connections: BTreeMap<String, u64>,
    /// What keeps the agent from being healthy.
    pub faults: Vec<String>,
    pub warnings: Vec<String>,
    /// The peers that the node does not count as alive.
    pub lost_peers: Vec<String>,
    /// The Services that have lost their last backend on the node.
    pub outages: Vec<String>,
    /// The number of ejected and degraded backends, of which `ejections` may list only some.
    pub ejected: usize,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ejections: Vec<Ejection>,
    /// The open incidents, and then the latest.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub incidents: Vec<Event>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Offline {
    /// When the node last knew that its data was current, if it ever did.
    pub since: Option<Timestamp>,
    /// The last error. There is none while a link only drops packets and nothing has timed out.
    pub error: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Ejection {
    pub backend: String,
    /// A Service that lists the backend.
    pub service: Option<String>,
    /// The node that the backend is on.
    pub node: Option<String>,
    /// Whether the backend keeps its clients, and only gets no new ones.
    pub degraded: bool,
    pub cause: String,
}

/// An incident as its own node describes it, so that a reader need not know its kind.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Event {
    pub kind: String,
    pub subject: String,
    pub text: String,
    pub since: Timestamp,
    pub until: Option<Timestamp>,
    pub times: u32,
}

impl Event {
    pub fn of(incident @ Incident { kind, subject, since, until, times, .. }: &Incident) -> Self {
        let kind = serde_json::to_value(kind).unwrap_or_default();
        Self {
            kind: kind.as_str().unwrap_or_default().into(),
            subject: subject.clone(),
            text: incident.to_string(),
            since: *since,
            until: *until,
            times: *times,
        }
    }

    /// A sort key that puts open incidents first, and the latest first among the rest.
    pub fn recency(&self) -> impl Ord + use<> {
        std::cmp::Reverse((self.until.unwrap_or(Timestamp::MAX), self.since))
    }
}

impl Summary {
    pub fn encode(mut self) -> Vec<u8> {
        let encodings = LIST_LENGTHS.into_iter().filter_map(|length| {
            for list in [&mut self.faults, &mut self.warnings, &mut self.lost_peers] {
                list.truncate(length);
            }
            self.outages.truncate(length);
            self.ejections.truncate(length);
            self.incidents.truncate(length);
            serde_json::to_vec(&self).ok()
        });
        encodings.into_iter().find(|bytes| bytes.len() <= MAX_SUMMARY_BYTES).unwrap_or_default()
    }

    /// Reads a peer's summary, and converts its times to this node's clock. The clocks of boards
    /// without a battery can be days apart after an offline boot.
    pub fn decode(bytes: &[u8], now: Timestamp) -> Option<Self> {
        let mut summary: Self = serde_json::from_slice(bytes).ok()?;
        let skew = now.duration_since(summary.time);
        if skew.abs() > MAX_CLOCK_SKEW {
            let offline = summary.offline.iter_mut().flat_map(|offline| &mut offline.since);
            let events = summary.incidents.iter_mut();
            let events = events.flat_map(|event| event.until.iter_mut().chain([&mut event.since]));
            for time in offline.chain(events).chain([&mut summary.time]) {
                *time = time.checked_add(skew).unwrap_or(now);
            }
        }
        Some(summary)
    }
}
