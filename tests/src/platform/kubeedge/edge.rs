//! The stand-in EdgeCore's store, and its connection to the cloud that feeds the store.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, Weak, atomic::Ordering::Relaxed, mpsc},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

use super::cloud::Cloud;
use crate::{
    ApiRequest,
    platform::{
        exchange::POLL_INTERVAL,
        objects::{is_selected, items, key, version},
    },
};

const SLICES: &str = "/apis/discovery.k8s.io/v1/endpointslices";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const RECONNECT_INTERVAL: Duration = Duration::from_secs(30);
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(15);
/// EdgeCore acknowledges at most 30 objects in a second.
const DELIVERY_INTERVAL: Duration = Duration::from_millis(33);
/// CloudCore writes to the API server twice before it first sends an object to a node, and answers
/// nothing meanwhile. This is how long that takes on a busy machine.
const RECORDING_TIME: Duration = Duration::from_millis(50);

// What the messages cost in IP bytes, in both directions together and without their objects.
const HEARTBEAT_BYTES: u64 = 700;
const REQUEST_BYTES: u64 = 2200;
const DELIVERY_BYTES: u64 = 900;
/// When a watch ends, EdgeCore sends every other watch again, at this cost for each.
const RESENT_WATCH_BYTES: u64 = 650;

pub struct Edge {
    pub cloud: Arc<Cloud>,
    node: String,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    pub is_cut: bool,
    /// When EdgeCore next tries to connect. It is `None` while EdgeCore is connected.
    pub retry_at: Option<Instant>,
    /// Counts the connections that have been lost.
    losses: usize,
    /// The count of CloudCore's restarts when the present connection was made.
    restarts: usize,
    /// The objects with their resources' paths, in the order of their last write.
    pub store: Vec<(String, Value)>,
    /// The highest version that an object of any kind has had in the store.
    pub revision: u64,
    /// CloudCore's record of what it has sent, by which it never sends a version twice.
    sent: HashMap<(String, String), u64>,
    queue: VecDeque<(String, Value)>,
    /// Each open watch's resource, the revision at its start, and the channel for its events.
    pub hooks: Vec<(String, u64, mpsc::Sender<Value>)>,
    /// How many watches CloudCore knows of.
    listeners: u64,
    pub bytes: u64,
    pub bits_per_second: Option<u32>,
    /// When the link from the cloud will have carried all that has been sent.
    busy_until: Option<Instant>,
}

impl Edge {
    pub fn start(cloud: Arc<Cloud>, node: &str) -> Arc<Self> {
        let state = State { restarts: cloud.restarts.load(Relaxed), ..State::default() };
        let edge = Arc::new(Self { cloud, node: node.into(), state: Mutex::new(state) });
        let (weak, mut heartbeat) = (Arc::downgrade(&edge), Instant::now());
        thread::spawn(move || {
            while let Some(edge) = weak.upgrade() {
                if edge.connection().is_some() && heartbeat.elapsed() >= HEARTBEAT_INTERVAL {
                    heartbeat = Instant::now();
                    edge.state().bytes += HEARTBEAT_BYTES;
                }
                edge.deliver_one();
                thread::sleep(DELIVERY_INTERVAL);
            }
        });
        edge
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Loses or makes the connection if it is time to, and returns a number that identifies it.
    pub fn connection(&self) -> Option<usize> {
        let (mut state, now) = (self.state(), Instant::now());
        let restarts = self.cloud.restarts.load(Relaxed);
        let is_possible = !state.is_cut && !self.cloud.is_stopped.load(Relaxed);
        match state.retry_at {
            None if !is_possible || state.restarts != restarts => {
                (state.retry_at, state.losses) = (Some(now + RECONNECT_INTERVAL), state.losses + 1);
                // The deletions in the queue are lost for good.
                for (resource, event) in std::mem::take(&mut state.queue) {
                    state.sent.remove(&(resource, key(&event["object"])));
                }
            }
            Some(due) if due <= now && !is_possible => {
                state.retry_at = Some(now + RECONNECT_INTERVAL)
            }
            Some(due) if due <= now => {
                state.retry_at = None;
                if std::mem::replace(&mut state.restarts, restarts) != restarts {
                    // A new CloudCore sends the changed slices in a form that EdgeCore acknowledges
                    // but cannot read.
                    for slice in items(&mut self.cloud.get(SLICES)) {
                        let sent = state.sent.entry((SLICES.into(), key(slice)));
                        sent.and_modify(|sent| *sent = version(slice));
                    }
                }
            }
            _ => {}
        }
        state.retry_at.is_none().then_some(state.losses)
    }

    /// Has the cloud make a request. Returns `None` at once if EdgeCore is disconnected, and after
    /// 10 s if the answer takes longer.
    pub fn ask(&self, request: &ApiRequest) -> Option<(u16, Value)> {
        let (connection, deadline) = (self.connection()?, Instant::now() + ANSWER_TIMEOUT);
        let mut answer = None;
        let mut arrival = deadline;
        if !self.cloud.settings.lacks_dynamic_controller {
            let (code, body) = self.cloud.ask_for(&self.node, request.clone()).ok()?;
            // The body travels in base64.
            arrival = self.state().carry(REQUEST_BYTES + body.to_string().len() as u64 * 4 / 3);
            answer = Some((code, body));
        }
        thread::sleep(arrival.min(deadline).saturating_duration_since(Instant::now()));
        answer.filter(|_| arrival < deadline && self.connection() == Some(connection))
    }

    /// Has the cloud send the objects that `watch` selects to the store, while `watching` exists.
    pub fn listen(self: &Arc<Self>, watch: ApiRequest, watching: Weak<()>) {
        let edge = self.clone();
        let open =
            |edge: &Self, path: &str| Some((edge.connection()?, edge.cloud.inform(path).ok()?));
        // CloudCore misses nothing from the moment that it has accepted the watch.
        let mut first = open(self, watch.path());
        thread::spawn(move || {
            edge.state().listeners += 1;
            let is_wanted = || watching.strong_count() > 0;
            while is_wanted() {
                if let Some((connection, mut events)) =
                    first.take().or_else(|| open(&edge, watch.path()))
                {
                    while is_wanted()
                        && let Ok(event) = events.next_event()
                        && edge.connection() == Some(connection)
                    {
                        // Nothing is sent for an object that has left the selection.
                        let event = event.filter(|event| is_selected(&watch, &event["object"]));
                        event.into_iter().for_each(|event| edge.enqueue(watch.path(), event));
                    }
                }
                thread::sleep(POLL_INTERVAL);
            }
            let mut state = edge.state();
            state.listeners -= 1;
            state.bytes += REQUEST_BYTES / 2 + state.listeners * RESENT_WATCH_BYTES;
        });
    }

    fn enqueue(&self, resource: &str, mut event: Value) {
        let version = version(&event["object"]);
        self.cloud.filter(&self.node, &mut event["object"]);
        let mut state = self.state();
        let id = (resource.into(), key(&event["object"]));
        if !state.sent.contains_key(&id) {
            state.occupy(RECORDING_TIME);
        }
        let sent = state.sent.entry(id).or_default();
        if std::mem::replace(sent, version.max(*sent)) < version {
            state.queue.push_back((resource.into(), event));
        }
    }

    fn deliver_one(&self) {
        let Some((resource, event)) = self.state().queue.pop_front() else { return };
        let arrival = self.state().carry(DELIVERY_BYTES + event["object"].to_string().len() as u64);
        thread::sleep(arrival.saturating_duration_since(Instant::now()));
        let (mut state, object) = (self.state(), &event["object"]);
        state.write(&resource, object, event["type"] == "DELETED");
        // A watch never gets an object that is older than the store was at the watch's start.
        state.hooks.retain(|(watched, start, hook)| {
            *watched != resource || version(object) <= *start || hook.send(event.clone()).is_ok()
        });
    }
}

impl State {
    pub fn write(&mut self, resource: &str, object: &Value, is_deleted: bool) {
        let written = key(object);
        self.store.retain(|(other, stored)| other != resource || key(stored) != written);
        if !is_deleted {
            self.revision = self.revision.max(version(object));
            self.store.push((resource.into(), object.clone()));
        }
    }

    pub fn objects(&self, resource: &str) -> Vec<Value> {
        let of_the_kind = self.store.iter().filter(|(other, _)| other == resource);
        of_the_kind.map(|(_, object)| object.clone()).collect()
    }

    /// Counts a message from the cloud, and returns when it will have arrived.
    fn carry(&mut self, bytes: u64) -> Instant {
        self.bytes += bytes;
        let seconds = self.bits_per_second.map_or(0.0, |rate| 8.0 * bytes as f64 / f64::from(rate));
        self.occupy(Duration::from_secs_f64(seconds))
    }

    fn occupy(&mut self, duration: Duration) -> Instant {
        let start = self.busy_until.map_or(Instant::now(), |until| until.max(Instant::now()));
        *self.busy_until.insert(start + duration)
    }
}
