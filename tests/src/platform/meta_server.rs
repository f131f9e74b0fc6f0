//! A stand-in for KubeEdge's MetaServer.
//!
//! It speaks only JSON, never paginates, and starts each watch by replaying its whole store.

use std::io;

use serde_json::{Value, json};

use super::{Exchange, key, read_json, redirect_api_service};

const ON_LOOPBACK: (&str, u16) = ("127.0.0.1", 10550);

pub fn serve(mut exchange: Exchange) -> io::Result<()> {
    let listed = list_in_the_cloud(&exchange);
    exchange.begin("200 OK", "")?;
    if !exchange.request.is_watch() {
        let mut list = listed.unwrap_or_else(|| list_in_the_store(&exchange));
        list["kind"] = format!("{}List", exchange.request.resource()).into();
        return exchange.send(&list);
    }
    let mut events = None;
    if let Some(list) = listed {
        // Objects that were deleted since the last watch leave the store without a DELETED event.
        exchange.with_store(|store| {
            store.retain(|_, object| !is_selected(&exchange, object));
            let items = list["items"].as_array().unwrap();
            store.extend(items.iter().map(|item| (key(item), item.clone())));
        });
        let mut watch = exchange.request.clone();
        watch.set_parameter(
            "resourceVersion",
            list["metadata"]["resourceVersion"].as_str().unwrap(),
        );
        watch.set_parameter("allowWatchBookmarks", "false");
        events = Some(exchange.ask(&watch)?.1);
    }
    for object in list_in_the_store(&exchange)["items"].as_array().unwrap() {
        exchange.send(&json!({ "type": "ADDED", "object": object }))?;
    }
    exchange.relay(events, |exchange, event| {
        redirect_api_service(&mut event["object"], ON_LOOPBACK);
        exchange.remember(event);
    })
}

fn list_in_the_cloud(exchange: &Exchange) -> Option<Value> {
    let mut request = exchange.request.clone();
    for (name, value) in [("watch", "false"), ("limit", "0"), ("resourceVersion", "")] {
        request.set_parameter(name, value);
    }
    let mut list = read_json(exchange.is_online().then(|| exchange.ask(&request).ok())??.1);
    let items = list.get_mut("items")?.as_array_mut()?;
    items.iter_mut().for_each(|item| redirect_api_service(item, ON_LOOPBACK));
    Some(list)
}

fn list_in_the_store(exchange: &Exchange) -> Value {
    exchange.with_store(|store| {
        let version = |item: &Value| item["metadata"]["resourceVersion"].as_str()?.parse().ok();
        let version = store.values().filter_map(version).max().map(|most: u64| most.to_string());
        let items = Value::from_iter(store.values().filter(|o| is_selected(exchange, o)).cloned());
        json!({ "metadata": { "resourceVersion": version }, "items": items })
    })
}

/// Applies the request's selectors. Contenders selectors can match only the name and the namespace.
fn is_selected(exchange: &Exchange, object: &Value) -> bool {
    let metadata = &object["metadata"];
    let fields =
        json!({ "metadata.name": metadata["name"], "metadata.namespace": metadata["namespace"] });
    exchange.selectors().iter().zip([&metadata["labels"], &fields]).all(|(selector, values)| {
        selector.split(',').filter(|term| !term.is_empty()).all(|term| match term.split_once('=') {
            Some((key, value)) => match key.strip_suffix('!') {
                Some(key) => values[key] != value,
                None => values[key] == value,
            },
            None => values[term.trim_start_matches('!')].is_null() == term.starts_with('!'),
        })
    })
}
