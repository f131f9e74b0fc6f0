//! Posts a Kubernetes Event for each bad annotation of a Service, so that the Service's author sees
//! the mistake in `kubectl describe`.
//!
//! Every node finds the same mistake. An Event's name is therefore a hash of the mistake, so the
//! API server stores the first node's Event and refuses the others with 409 Conflict.

use std::{collections::HashMap, hash::Hasher, time::Duration};

use serde::Serialize;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::{Client, error::ApiError, object::post};
use crate::{
    cluster::{Name, Problem},
    source::decode::Decoded,
    util::text::Printable,
};

/// The rate limit allows this many requests at once, and one per [`POST_INTERVAL`] on average.
const BURST: usize = 5;
const POST_INTERVAL: Duration = Duration::from_secs(10);
/// An API server keeps an Event for an hour by default, so the same one is not posted sooner.
const REPEAT_INTERVAL: Duration = Duration::from_secs(3600);
const MAX_ATTEMPTS: usize = 3;
const MAX_QUEUED: usize = 64;
const MAX_MESSAGE_CHARS: usize = 1000;

/// The fields of a core/v1 Event that nearside sets.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Event {
    api_version: &'static str,
    kind: &'static str,
    metadata: ObjectMeta,
    involved_object: ObjectReference,
    r#type: &'static str,
    reason: &'static str,
    message: String,
    source: EventSource,
    first_timestamp: String,
    last_timestamp: String,
    count: u32,
}

#[derive(Serialize)]
struct ObjectMeta {
    namespace: String,
    name: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ObjectReference {
    api_version: &'static str,
    kind: &'static str,
    namespace: String,
    name: String,
    uid: Option<Box<str>>,
}

#[derive(Serialize)]
struct EventSource {
    component: &'static str,
    host: Name,
}

pub struct EventRecorder {
    node: Name,
    queue: mpsc::Sender<Event>,
    /// When each recent Event was queued, by the hash in its name.
    queued_at: HashMap<u64, Instant>,
}

impl EventRecorder {
    pub fn start(client: Client, node: Name) -> Self {
        let (queue, events) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(post_events(client, events));
        Self { node, queue, queued_at: HashMap::new() }
    }

    /// Queues an Event for each problem in a Service's metadata. A full queue drops the Event.
    pub fn note(&mut self, Decoded { name, problems, uid, .. }: &Decoded) {
        let Some((namespace, name)) = name.as_ref().map(Name::parts) else { return };
        for Problem { field, message, .. } in problems {
            let Some(field) = field.as_ref().filter(|field| field.starts_with("metadata.")) else {
                continue;
            };
            let message = Printable(format!("{field}: {message}")).to_string();
            let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
            let mut hasher = fnv::FnvHasher::default();
            hasher.write(format!("{namespace}/{name} {uid:?} {message}").as_bytes());
            let id = hasher.finish();
            let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
            self.queued_at.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
            let event = Event {
                api_version: "v1",
                kind: "Event",
                metadata: ObjectMeta {
                    namespace: namespace.into(),
                    name: format!("{name}.{id:016x}"),
                },
                involved_object: ObjectReference {
                    api_version: "v1",
                    kind: "Service",
                    namespace: namespace.into(),
                    name: name.into(),
                    uid: uid.clone(),
                },
                r#type: "Warning",
                reason: "BadAnnotation",
                message,
                source: EventSource { component: "nearside", host: self.node.clone() },
                first_timestamp: now.clone(),
                last_timestamp: now,
                count: 1,
            };
            if !self.queued_at.contains_key(&id) && self.queue.try_send(event).is_ok() {
                self.queued_at.insert(id, Instant::now());
            }
        }
    }
}

async fn post_events(client: Client, mut events: mpsc::Receiver<Event>) {
    // The times of the latest requests are kept oldest first, for the rate limit.
    let mut request_times = [None::<Instant>; BURST];
    let mut is_failing = false;
    while let Some(event) = events.recv().await {
        let route = format!("/api/v1/namespaces/{}/events", event.metadata.namespace);
        for _ in 0..MAX_ATTEMPTS {
            if let Some(oldest) = request_times[0] {
                sleep((POST_INTERVAL * BURST as u32).saturating_sub(oldest.elapsed())).await;
            }
            request_times[0] = Some(Instant::now());
            request_times.rotate_left(1);
            let outcome = post(&client, &route, &event).await;
            let error =
                outcome.err().filter(|error| !matches!(error, ApiError::Refused { code: 409, .. }));
            let was_failing = std::mem::replace(&mut is_failing, error.is_some());
            let Some(error) = error else { break };
            if !was_failing {
                tracing::warn!("cannot post an Event: {error}");
            }
            if matches!(error, ApiError::Refused { code: 400..429, .. }) {
                break;
            }
            sleep(POST_INTERVAL.max(error.retry_after())).await;
        }
    }
}
