//! Nodes.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Name;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Node {
    pub name: Name,
    /// Labels with an empty value are left out, so that they put the node in no pool or tier.
    pub labels: BTreeMap<Box<str>, Box<str>>,
    /// Whether the Node is being deleted, so that outside balancers should stop using it.
    pub is_leaving: bool,
    /// Whether the Node is cordoned, or is labelled as excluded from external load balancers.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_cordoned: bool,
    /// Whether its `Ready` condition is `Unknown`, which means that the control plane has lost it.
    pub is_unreachable: bool,
    #[serde(default, skip_serializing_if = "Readiness::is_empty")]
    pub readiness: Readiness,
    pub addresses: Box<[IpAddr]>,
    /// The addresses in the annotation `nearside/pool-addresses`, if the Node has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_addresses: Option<Box<[IpAddr]>>,
    /// The boot id that the node's kubelet last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<Box<str>>,
}

/// What the kubelet last wrote in the Node's `Ready` condition. It is empty while the condition is
/// `Unknown`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Readiness {
    pub is_false: bool,
    /// When the condition became `True`, by the kubelet's clock.
    pub since: Option<Timestamp>,
    /// Whether the kubelet has reported again, at least [`Self::SETTLING_TIME`] after `since`.
    pub is_settled: bool,
}

impl Readiness {
    /// How long a kubelet may take to report its pods after its Node. Its watch of pods backs off
    /// for up to 60 s, it compares their status every 10 s, and then it sends them one by one.
    pub const SETTLING_TIME: Duration = Duration::from_secs(90);

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(|value| &**value)
    }

    /// Finds a label whatever its case. Returns the key as this Node spells it, and the value.
    pub fn label_in_any_case(&self, key: &str) -> Option<(&str, &str)> {
        let loosely = || self.labels.iter().find(|(other, _)| other.eq_ignore_ascii_case(key));
        self.labels.get_key_value(key).or_else(loosely).map(|(key, value)| (&**key, &**value))
    }
}
