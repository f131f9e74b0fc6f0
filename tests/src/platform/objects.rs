//! What the stand-ins need to know of the objects that pass through them.

use serde_json::Value;

use crate::ApiRequest;

pub const API_SERVICE: &str = "default/kubernetes";

/// Returns `namespace/name`, with an empty namespace for a Node.
pub fn key(object: &Value) -> String {
    let field = |name| object["metadata"][name].as_str().unwrap_or_default();
    format!("{}/{}", field("namespace"), field("name"))
}

pub fn version(object: &Value) -> u64 {
    object["metadata"]["resourceVersion"].as_str().map_or(0, |text| text.parse().unwrap())
}

pub fn items(list: &mut Value) -> &mut [Value] {
    list.get_mut("items").and_then(Value::as_array_mut).map_or(&mut [], |items| items)
}

pub fn selectors(request: &ApiRequest) -> [String; 2] {
    ["labelSelector", "fieldSelector"].map(|name| request.parameter(name))
}

/// Applies the request's selectors. A field selector can match only the name and the namespace.
pub fn is_selected(request: &ApiRequest, object: &Value) -> bool {
    let metadata = &object["metadata"];
    let label = |key: &str| metadata["labels"][key].as_str();
    let field = |key: &str| metadata[key.trim_start_matches("metadata.")].as_str();
    let [labels, fields] = selectors(request);
    matches(&labels, label) && matches(&fields, field)
}

fn matches<'a>(selector: &str, value_of: impl Fn(&str) -> Option<&'a str>) -> bool {
    selector.split(',').filter(|term| !term.is_empty()).all(|term| match term.split_once('=') {
        Some((key, value)) => {
            (value_of(key.trim_end_matches('!')) == Some(value)) != key.ends_with('!')
        }
        None => value_of(term.trim_start_matches('!')).is_none() == term.starts_with('!'),
    })
}

/// Gives a slice that has a port named `https` this address as its only endpoint.
pub fn redirect(slice: &mut Value, (ip, port): (&str, u16)) {
    let ports = slice["ports"].as_array().into_iter().flatten();
    let index = ports.map(|port| &port["name"]).position(|name| name == "https");
    if let Some(index) = index.filter(|_| slice["endpoints"][0].is_object()) {
        slice["ports"][index]["port"] = port.into();
        slice["endpoints"].as_array_mut().unwrap().truncate(1);
        slice["endpoints"][0]["addresses"] = [ip].into();
    }
}
