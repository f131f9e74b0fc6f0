//! Nodes.

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};

use super::Name;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct Node {
    pub name: Name,
    /// Only those with a value: an empty one places a node nowhere.
    pub labels: BTreeMap<Box<str>, Box<str>>,
    /// It is being deleted, so outside balancers should stop using it.
    pub is_leaving: bool,
    /// Its readiness is `Unknown`: the control plane has lost touch with it.
    pub is_unreachable: bool,
    pub addresses: Box<[IpAddr]>,
    /// The boot in which its kubelet last reported.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<Box<str>>,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(|value| &**value)
    }

    /// The label that a tier names, as this node spells it, and its value.
    pub fn label_in_any_case(&self, key: &str) -> Option<(&str, &str)> {
        let loosely = || self.labels.iter().find(|(other, _)| other.eq_ignore_ascii_case(key));
        self.labels.get_key_value(key).or_else(loosely).map(|(key, value)| (&**key, &**value))
    }
}
