//! Nodes.

use std::{collections::BTreeMap, net::IpAddr};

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
    pub addresses: Box<[IpAddr]>,
    /// The addresses in the annotation `nearside/pool-addresses`, if the Node has it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool_addresses: Option<Box<[IpAddr]>>,
    /// The boot id that the node's kubelet last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<Box<str>>,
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
