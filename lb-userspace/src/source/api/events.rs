//! Kubernetes Events about bad annotations, where a Service's author looks.
//!
//! Every node sees the same mistake, so an Event is named after it and only the first node's lands.

use std::{collections::HashMap, hash::Hasher, time::Duration};

use http::Method;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{Client, call, fault::Fault};
use crate::{
    cluster::{Name, Problem},
    source::decode::Decoded,
    util::text::Printable,
};

const BURST: usize = 5;
const GAP: Duration = Duration::from_secs(10);
/// As long as an API server keeps an Event by default.
const REPEAT_AFTER: Duration = Duration::from_secs(3600);
const ATTEMPTS: usize = 3;
const WAITING: usize = 64;
const LONGEST_MESSAGE: usize = 1000;

pub struct Events {
    node: Name,
    queue: mpsc::Sender<Value>,
    sent: HashMap<u64, Instant>,
}

impl Events {
    pub fn start(client: Client, node: Name) -> Self {
        let (queue, events) = mpsc::channel(WAITING);
        tokio::spawn(post(client, events));
        Self { node, queue, sent: HashMap::new() }
    }

    pub fn note(&mut self, Decoded { name, problems, uid, .. }: &Decoded) {
        let Some((namespace, name)) = name.as_ref().map(Name::parts) else { return };
        for Problem { field, message, .. } in problems {
            let Some(field) = field.as_ref().filter(|field| field.starts_with("metadata.")) else {
                continue;
            };
            let message = Printable(format!("{field}: {message}")).to_string();
            let message: String = message.chars().take(LONGEST_MESSAGE).collect();
            let mut hasher = fnv::FnvHasher::default();
            hasher.write(format!("{namespace}/{name} {uid:?} {message}").as_bytes());
            let (id, now) =
                (hasher.finish(), jiff::Timestamp::now().strftime("%FT%TZ").to_string());
            self.sent.retain(|_, at| at.elapsed() < REPEAT_AFTER);
            let event = json!({
                "apiVersion": "v1", "kind": "Event",
                "metadata": { "namespace": namespace, "name": format!("{name}.{id:016x}") },
                "involvedObject": { "apiVersion": "v1", "kind": "Service", "namespace": namespace, "name": name, "uid": uid },
                "type": "Warning", "reason": "BadAnnotation", "message": message,
                "source": { "component": "nearside", "host": self.node },
                "firstTimestamp": now, "lastTimestamp": now, "count": 1,
            });
            if !self.sent.contains_key(&id) && self.queue.try_send(event).is_ok() {
                self.sent.insert(id, Instant::now());
            }
        }
    }
}

async fn post(client: Client, mut events: mpsc::Receiver<Value>) {
    let (mut turns, mut is_reported) = ([None::<Instant>; BURST], false);
    while let Some(event) = events.recv().await {
        let namespace = event["metadata"]["namespace"].as_str().unwrap_or_default();
        let route = format!("/api/v1/namespaces/{namespace}/events");
        for _ in 0..ATTEMPTS {
            if let Some(oldest) = turns[0] {
                sleep((GAP * BURST as u32).saturating_sub(oldest.elapsed())).await;
            }
            turns[0] = Some(Instant::now());
            turns.rotate_left(1);
            let outcome = call(&client, Method::POST, &route, Some(event.clone())).await;
            let fault =
                outcome.err().filter(|fault| !matches!(fault, Fault::Refused { code: 409, .. }));
            let was_reported = std::mem::replace(&mut is_reported, fault.is_some());
            let Some(fault) = fault else { break };
            if !was_reported {
                tracing::warn!("cannot post an Event: {fault}");
            }
            if matches!(fault, Fault::Refused { code: 400..429, .. }) {
                break;
            }
            sleep(GAP.max(fault.retry_after())).await;
        }
    }
}
