//! A stand-in for OpenYurt's YurtHub.
//!
//! It acts as if `nearside` were listed for the `forwardkubesvctraffic` filter and for caching,
//! which is the harder case for the agent.

use std::io;

use serde_json::{Value, json};

use super::{Exchange, key, read_json, redirect_api_service, status};

const ON_THE_NODE: (&str, u16) = ("169.254.2.1", 10268);

pub fn serve(mut exchange: Exchange) -> io::Result<()> {
    if !exchange.is_online() {
        return serve_offline(exchange);
    }
    let (head, answer) = exchange.ask(&exchange.request)?;
    let audit = head.split_inclusive('\n').find(|line| line.starts_with("Audit-Id"));
    exchange.begin(status(&head), audit.unwrap_or_default())?;
    if exchange.request.is_watch() && status(&head).starts_with("200") {
        return exchange.relay(Some(answer), |exchange, event| {
            if is_listed(exchange) {
                redirect_api_service(&mut event["object"], ON_THE_NODE);
                exchange.remember(event);
            }
        });
    }
    let mut list = read_json(answer);
    if let Some(items) =
        list.get_mut("items").and_then(Value::as_array_mut).filter(|_| is_listed(&exchange))
    {
        items.iter_mut().for_each(|item| redirect_api_service(item, ON_THE_NODE));
        let keeps_others = is_by_name(&exchange);
        if is_cached(&exchange) {
            // Each page of a list replaces the whole cache for its resource.
            exchange.with_store(|store| {
                store.retain(|_, _| keeps_others);
                store.extend(items.iter().map(|item| (key(item), item.clone())));
            });
        }
    }
    exchange.send(&list)
}

fn serve_offline(mut exchange: Exchange) -> io::Result<()> {
    if exchange.request.is_watch() {
        exchange.begin("200 OK", "")?;
        return exchange.relay(None::<io::Empty>, |_, _| {});
    }
    if !is_listed(&exchange) || !is_cached(&exchange) {
        return exchange.begin("400 Bad Request", "");
    }
    let mut items: Vec<Value> = exchange.with_store(|store| store.values().cloned().collect());
    if let Some(name) = exchange.selectors()[1].strip_prefix("metadata.name=") {
        items.retain(|item| item["metadata"]["name"] == name);
    } else if items.is_empty() && exchange.request.resource() == "serviceimports" {
        return exchange.begin("404 Not Found", "");
    }
    let version = |item: &Value| item["metadata"]["resourceVersion"].as_str()?.parse::<u64>().ok();
    let version = items.iter().filter_map(version).max().unwrap_or(0).to_string();
    exchange.begin("200 OK", "")?;
    exchange.send(&json!({ "metadata": { "resourceVersion": version }, "items": items }))
}

fn is_listed(exchange: &Exchange) -> bool {
    exchange.request.header("user-agent").and_then(|text| text.split('/').next())
        == Some("nearside")
}

fn is_by_name(exchange: &Exchange) -> bool {
    exchange.selectors()[1].starts_with("metadata.name=")
}

/// For each resource, YurtHub caches only the lists that have the first selectors it saw.
fn is_cached(exchange: &Exchange) -> bool {
    let mut first = exchange.shared.cached_selectors.lock().unwrap();
    is_by_name(exchange)
        || *first.entry(exchange.request.resource().into()).or_insert(exchange.selectors())
            == exchange.selectors()
}
