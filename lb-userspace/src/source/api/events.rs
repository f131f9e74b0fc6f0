//! Posts a Kubernetes Event for each bad annotation of a Service, or for an address that it cannot
//! get, so that the Service's author sees the mistake in `kubectl describe`.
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

/// The rate limit allows this many requests at once.
const BURST: usize = 5;
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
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

#[derive(Clone, Serialize)]
struct EventSource {
    component: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<Name>,
}

pub struct EventRecorder {
    source: EventSource,
    queue: mpsc::Sender<Event>,
    /// When each recent Event was queued, by the hash in its name.
    queued_at: HashMap<u64, Instant>,
}

impl EventRecorder {
    /// On average, one Event is posted in each `interval`.
    pub fn start(
        client: Client,
        component: &'static str,
        host: Option<Name>,
        interval: Duration,
    ) -> Self {
        let (queue, events) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(post_events(client, events, interval));
        Self { source: EventSource { component, host }, queue, queued_at: HashMap::new() }
    }

    /// Queues an Event for each problem in a Service's metadata. A full queue drops the Event.
    pub(super) fn note(&mut self, Decoded { name, problems, uid, .. }: &Decoded) {
        let Some(name) = name else { return };
        for Problem { field, message, .. } in problems {
            if let Some(field) = field.as_ref().filter(|field| field.starts_with("metadata.")) {
                self.warn(name, uid.as_deref(), "BadAnnotation", &format!("{field}: {message}"));
            }
        }
    }

    /// Queues a warning about a Service, unless the same one is recent. Returns false if the queue
    /// is full.
    pub fn warn(
        &mut self,
        service: &Name,
        uid: Option<&str>,
        reason: &'static str,
        message: &str,
    ) -> bool {
        let (namespace, name) = service.parts();
        let message = Printable(message).to_string();
        let message: String = message.chars().take(MAX_MESSAGE_CHARS).collect();
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(format!("{namespace}/{name} {uid:?} {message}").as_bytes());
        let id = hasher.finish();
        if self.queued_at.get(&id).is_some_and(|at| at.elapsed() < REPEAT_INTERVAL) {
            return true;
        }
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let event = Event {
            api_version: "v1",
            kind: "Event",
            metadata: ObjectMeta { namespace: namespace.into(), name: format!("{name}.{id:016x}") },
            involved_object: ObjectReference {
                api_version: "v1",
                kind: "Service",
                namespace: namespace.into(),
                name: name.into(),
                uid: uid.map(Box::from),
            },
            r#type: "Warning",
            reason,
            message,
            source: self.source.clone(),
            first_timestamp: now.clone(),
            last_timestamp: now,
            count: 1,
        };
        let is_queued = self.queue.try_send(event).is_ok();
        if is_queued {
            self.queued_at.retain(|_, at| at.elapsed() < REPEAT_INTERVAL);
            self.queued_at.insert(id, Instant::now());
        }
        is_queued
    }
}

async fn post_events(client: Client, mut events: mpsc::Receiver<Event>, interval: Duration) {
    // The times of the latest requests are kept oldest first, for the rate limit.
    let mut request_times = [None::<Instant>; BURST];
    let mut is_failing = false;
    while let Some(event) = events.recv().await {
        let route = format!("/api/v1/namespaces/{}/events", event.metadata.namespace);
        for _ in 0..MAX_ATTEMPTS {
            if let Some(oldest) = request_times[0] {
                sleep((interval * BURST as u32).saturating_sub(oldest.elapsed())).await;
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
            sleep(RETRY_INTERVAL.max(error.retry_after())).await;
        }
    }
}
