//! Decodes a Node: its labels, addresses and boot ID, and whether it is unreachable or being
//! removed.

use std::sync::Arc;

use serde_json::Value;

use super::{Problems, annotations::check_node_weight, fields::non_empty};
use crate::{
    cluster::{Name, Node, Object},
    util::names::label_value,
};

/// This label counts with any value but `false`, and usually has an empty one.
const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";

/// Decodes a Node. A bad label is reported and left out.
pub fn decode(name: Name, value: &Value, report: &mut Problems) -> Option<Object> {
    let labels = &value["metadata"]["labels"];
    if !labels.is_object() && !labels.is_null() {
        return report.fail("metadata.labels", "expected lines of `key: value`");
    }
    let labels = labels.as_object().into_iter().flatten().filter_map(|(key, value)| {
        let field = format_args!("metadata.labels.{key}");
        let value = non_empty(report.read_at(field, value)?)?;
        Some((key.as_str().into(), report.check(field, label_value(value))?.into()))
    });
    let mut taints = value["spec"]["taints"].as_array().into_iter().flatten();
    let is_leaving = !value["metadata"]["deletionTimestamp"].is_null()
        || taints.any(|taint| taint["key"] == "ToBeDeletedByClusterAutoscaler");
    let is_false = |value: &Value| {
        *value == false || value.as_str().is_some_and(|v| v.trim().eq_ignore_ascii_case("false"))
    };
    let is_cordoned = value["spec"]["unschedulable"] == true
        || value["metadata"]["labels"].get(EXCLUDED).is_some_and(|value| !is_false(value));
    let status = |key| value["status"][key].as_array().into_iter().flatten();
    let is_unreachable =
        status("conditions").any(|entry| entry["type"] == "Ready" && entry["status"] == "Unknown");
    // The list also holds host names, which do not parse and so are skipped.
    let addresses = status("addresses").filter_map(|entry| entry["address"].as_str()?.parse().ok());
    let (labels, addresses) = (labels.collect(), addresses.collect());
    check_node_weight(&value["metadata"], report);
    let boot_id = non_empty(value["status"]["nodeInfo"]["bootID"].as_str()).map(Box::from);
    Some(Object::Node(Arc::new(Node {
        name,
        labels,
        is_leaving,
        is_cordoned,
        is_unreachable,
        addresses,
        pool_addresses: super::pool::addresses(&value["metadata"], report),
        boot_id,
    })))
}
