//! Decodes a Node: its labels, addresses and boot ID, its readiness, and whether it is being
//! removed.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::Value;

use super::{Problems, annotations::check_node_weight, fields::non_empty};
use crate::{
    cluster::{Name, Node, Object, Readiness},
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
    let ready = status("conditions").find(|entry| entry["type"] == "Ready").unwrap_or(&Value::Null);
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
        is_unreachable: ready["status"] == "Unknown",
        readiness: readiness(ready),
        addresses,
        pool_addresses: super::pool::addresses(&value["metadata"], report),
        boot_id,
    })))
}

/// The heartbeat's time is not kept, since the Node would then change with every report.
fn readiness(condition: &Value) -> Readiness {
    let time = |key| condition[key].as_str()?.parse::<Timestamp>().ok();
    let since = time("lastTransitionTime").filter(|_| condition["status"] == "True");
    let age = since.zip(time("lastHeartbeatTime")).map(|(since, last)| last.duration_since(since));
    Readiness {
        is_false: condition["status"] == "False",
        since,
        is_settled: age
            .is_some_and(|age| age.as_secs() >= Readiness::SETTLING_TIME.as_secs() as i64),
    }
}
