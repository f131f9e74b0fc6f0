//! The scenarios that need several agents, many objects or a real API server.

mod controller;
mod manual;
mod pools;

use nearside_lab::Site;
use serde_json::Value;

/// The addresses or host names in the status of a Service in the namespace `default`.
fn shown(site: &Site, name: &str) -> Vec<String> {
    let service = site.api_server().get(&format!("/api/v1/namespaces/default/services/{name}"));
    let ingress = service.unwrap()["status"]["loadBalancer"]["ingress"].take();
    let text = |entry: &Value| entry["ip"].as_str().or(entry["hostname"].as_str()).unwrap().into();
    ingress.as_array().into_iter().flatten().map(text).collect()
}
