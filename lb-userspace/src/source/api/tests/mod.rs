//! Tests [`ApiSource`] against a scripted API server, on a paused clock.

mod meta_server;
mod platforms;
mod service_cidrs;

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use futures::{FutureExt, future::pending, stream};
use http::{Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use serde_json::{Value, json};
use tokio::{sync::mpsc, time::sleep};

use super::*;
use crate::cluster::Topology;

const MINUTE: Duration = Duration::from_secs(60);
const IMPORTS: &str = "serviceimports";

#[derive(Clone)]
enum Reply {
    /// Answers like a healthy cluster without ServiceImports: a list has one object, and a watch
    /// has no events and ends on time.
    Usual,
    /// Sends this body and ends the response at once.
    Body(Value),
    /// Sends this body without an `Audit-Id` header, as an API proxy does from its cache.
    Cached(Value),
    /// Sends these watch events, and ends the watch on time.
    Events(Vec<Value>),
    Refuse(u16),
    /// Refuses without an `Audit-Id` header, as an API proxy does on its own.
    ProxyRefuses(u16),
    /// Sends the other reply after this time.
    Late(Duration, Box<Reply>),
    /// Sends the headers and then nothing.
    Stall,
    /// Sends nothing, not even the headers.
    Never,
}

struct Run {
    started: Instant,
    requests: Arc<Mutex<Vec<(Duration, String)>>>,
    updates: Vec<(Duration, Update)>,
}

/// Runs the source of an agent that has a snapshot, for `length`. For each request, `script` gets
/// the time since the start and a string with the request's path, query and `Accept` header.
async fn run(
    length: Duration,
    script: impl FnMut(Duration, &str) -> Reply + Send + 'static,
) -> Run {
    run_from(true, length, script).await
}

async fn run_from(
    has_snapshot: bool,
    length: Duration,
    script: impl FnMut(Duration, &str) -> Reply + Send + 'static,
) -> Run {
    let mut run = Run { started: Instant::now(), requests: Arc::default(), updates: Vec::new() };
    let (started, requests, script) = (run.started, run.requests.clone(), Mutex::new(script));
    let serve = Arc::new(move |request: Request<kube::client::Body>| {
        let target = format!("{} {:?}", request.uri(), request.headers()["accept"]);
        requests.lock().unwrap().push((started.elapsed(), target.clone()));
        respond(script.lock().unwrap()(started.elapsed(), &target), target)
    });
    let client = Client::new(move || {
        let serve = serve.clone();
        Ok((kube::Client::new(tower::service_fn(move |request| serve(request)), "default"), None))
    });
    let scope = Scope {
        topology: Topology { node: "here".into(), cluster: None, pool_labels: vec!["pool".into()] },
        default_locality: "any".parse().unwrap(),
        peers: None,
        headless_namespaces: Vec::new(),
        kubernetes_backend: None,
    };
    let source = ApiSource::new(client, scope).with_snapshot(has_snapshot);
    let (sender, mut updates) = mpsc::channel(16);
    tokio::spawn(source.run(sender));
    while let Ok(update) = timeout_at(started + length, updates.recv()).await {
        run.updates.push((started.elapsed(), update.unwrap()));
    }
    run
}

type Body = StreamBody<BoxStream<'static, Result<Frame<Bytes>, Infallible>>>;

async fn respond(mut reply: Reply, target: String) -> Result<Response<Body>, Infallible> {
    if let Reply::Late(delay, late) = reply {
        sleep(delay).await;
        reply = *late;
    }
    let duration =
        target.split_once("timeoutSeconds=").and_then(|(_, rest)| rest.split(['&', ' ']).next());
    let duration = duration.map(|seconds| Duration::from_secs(seconds.parse().unwrap()));
    let now = |value: Value| async move { value.to_string() }.boxed();
    let from_api_server = !matches!(reply, Reply::Cached(_) | Reply::ProxyRefuses(_));
    let (status, body) = match (reply, duration) {
        (Reply::Usual, _) if target.contains(IMPORTS) => (404, now(Value::Null)),
        (Reply::Events(events), Some(duration)) => {
            let frames =
                stream::iter(events).map(|event| Ok(Frame::data(event.to_string().into())));
            let frames = frames.chain(stream::pending()).take_until(sleep(duration)).boxed();
            let response = Response::builder().header("audit-id", "1");
            return Ok(response.body(StreamBody::new(frames)).unwrap());
        }
        (Reply::Events(_), None) => unreachable!("only a watch has events"),
        (Reply::Usual, Some(duration)) => (200, sleep(duration).map(|()| String::new()).boxed()),
        (Reply::Usual, None) => (200, now(list(&[object("7", "shop")]))),
        (Reply::Body(value) | Reply::Cached(value), _) => (200, now(value)),
        (Reply::Late(..), _) => unreachable!("only one delay"),
        (Reply::Refuse(status) | Reply::ProxyRefuses(status), _) => (status, now(Value::Null)),
        (Reply::Stall, _) => (200, pending().boxed()),
        (Reply::Never, _) => pending().await,
    };
    let mut response = Response::builder().status(status);
    if from_api_server {
        response = response.header("audit-id", "1");
    }
    if status == 429 {
        response = response.header("retry-after", "40");
    }
    let frames = stream::once(body.map(|text| Ok(Frame::data(text.into()))));
    Ok(response.body(StreamBody::new(frames.boxed())).unwrap())
}

/// Builds an object that decodes as any kind except a ServiceImport.
fn object(version: &str, pool: &str) -> Value {
    json!({
        "metadata": { "name": "here", "resourceVersion": version, "labels": { "pool": pool } },
        "spec": { "clusterIP": "None", "cidrs": ["10.96.0.0/16"] }, "addressType": "IPv4",
    })
}

fn service(name: &str, version: &str) -> Value {
    json!({
        "metadata": { "name": name, "resourceVersion": version },
        "spec": { "clusterIP": "10.96.0.2", "ports": [{ "port": 80 }] },
    })
}

fn added(object: Value) -> Value {
    json!({ "type": "ADDED", "object": object })
}

fn list(items: &[Value]) -> Value {
    json!({ "kind": "Misspelt", "metadata": { "resourceVersion": "7" }, "items": items })
}

fn watches(target: &str, part: &str) -> bool {
    target.contains(part) && target.contains("watch=true")
}

fn lists(target: &str, part: &str) -> bool {
    target.contains(part) && !target.contains("watch=true")
}

impl Run {
    fn times(&self, is_match: impl Fn(&str) -> bool) -> Vec<Duration> {
        let requests = self.requests.lock().unwrap();
        requests.iter().filter(|(_, target)| is_match(target)).map(|&(time, _)| time).collect()
    }

    fn changes(&self) -> impl Iterator<Item = (Duration, &Change)> {
        self.updates.iter().flat_map(|(time, update)| match update {
            Update::Changes(changes) => changes.iter().map(|change| (*time, change)).collect(),
            _ => Vec::new(),
        })
    }

    /// Returns the times at which the named object was added or changed.
    fn puts(&self, name: &str) -> Vec<Duration> {
        let is_match =
            |change: &Change| matches!(change, Change::Put(o) if o.id().1.as_str() == name);
        self.changes().filter(|(_, change)| is_match(change)).map(|(time, _)| time).collect()
    }

    /// Returns, for each [`Update::Current`], when it arrived and the time that it carried.
    fn syncs(&self) -> Vec<(Duration, Duration)> {
        let syncs = self.updates.iter().filter_map(|(time, update)| match update {
            Update::Current { moment, .. } => Some((*time, *moment - self.started.into_std())),
            _ => None,
        });
        syncs.collect()
    }

    fn failures(&self) -> Vec<String> {
        let failures = self.updates.iter().filter_map(|(_, update)| match update {
            Update::Failure(failure) => Some(failure.to_string()),
            _ => None,
        });
        failures.collect()
    }

    fn synced_at(&self) -> Option<Duration> {
        self.updates
            .iter()
            .find(|(_, update)| matches!(update, Update::FirstListEnded))
            .map(|u| u.0)
    }
}

#[tokio::test(start_paused = true)]
async fn a_quiet_cluster_is_listed_once_and_its_data_stays_under_a_minute_old() {
    let run = run(60 * MINUTE, |_, _| Reply::Usual).await;
    assert_eq!(run.times(|target| lists(target, "")).len(), 6 + 2, "two for ServiceImports");
    assert!(run.failures().is_empty());
    let syncs = run.syncs();
    assert!((60..60 * 6).contains(&syncs.len()));
    assert!(syncs.windows(2).all(|pair| pair[1].0 - pair[0].1 < MINUTE && pair[1].1 <= pair[1].0));
}

#[tokio::test(start_paused = true)]
async fn a_silent_watch_or_list_is_retried_within_a_minute_and_does_not_count_as_a_sync() {
    for silence in [Reply::Stall, Reply::Never] {
        for is_match in [watches, lists] {
            let mut silence = Some(silence.clone());
            let script = move |_, target: &str| {
                silence.take_if(|_| is_match(target, "services")).unwrap_or(Reply::Usual)
            };
            let run = run(2 * MINUTE, script).await;
            let again = run.times(|target| is_match(target, "services"))[1];
            assert!(again < Duration::from_secs(55));
            assert_eq!(run.failures(), ["cannot watch Services: the server has gone silent"]);
            assert!(run.syncs().iter().all(|&(time, moment)| time >= again || moment.is_zero()));
            assert!(run.syncs().last().unwrap().1 > again);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_long_outage_is_reported_once_and_over_within_a_minute_of_its_end() {
    for second in 0..50 {
        let end = 20 * MINUTE + Duration::from_secs(second);
        let script = move |time, _: &str| match (MINUTE..end).contains(&time) {
            true => Reply::Never,
            false => Reply::Usual,
        };
        let run = run(end + MINUTE, script).await;
        assert_eq!(run.failures().len(), 5, "one for each watch");
        assert_eq!(run.times(|target| lists(target, "")).len(), 6 + 2, "two for ServiceImports");
        assert!(run.syncs().iter().all(|(_, moment)| !(2 * MINUTE..end).contains(moment)));
        assert!(run.syncs().last().unwrap().1 >= end);
    }
}

#[tokio::test(start_paused = true)]
async fn a_server_that_keeps_failing_is_asked_less_and_less_often() {
    let gone = json!({ "type": "ERROR", "object": { "code": 410 } });
    let replay = json!({ "type": "ADDED", "object": object("7", "shop") });
    let bodies = [gone, replay, json!("garbage")].map(Reply::Body);
    for reply in bodies.into_iter().chain([401, 410, 500].map(Reply::Refuse)) {
        let script = move |_, target: &str| match watches(target, "services") {
            true => reply.clone(),
            false => Reply::Usual,
        };
        let run = run(10 * MINUTE, script).await;
        let times = run.times(|target| watches(target, "services"));
        let pauses = BTreeSet::from_iter(times[5..].windows(2).map(|pair| pair[1] - pair[0]));
        assert!(pauses.len() > 10, "they are jittered");
        assert!(pauses.iter().all(|pause| (15..=30).contains(&pause.as_secs())), "{pauses:?}");
        let lists = run.times(|target| lists(target, "services"));
        assert!(run.syncs().iter().all(|(_, moment)| lists.last() >= Some(moment)), "only lists");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_is_honoured() {
    let run = run(2 * MINUTE, |_, _| Reply::Refuse(429)).await;
    let times = run.times(|target| lists(target, "services"));
    assert_eq!(Vec::from_iter(times.iter().map(|time| time.as_secs() / 10)), [0, 4, 8]);
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_from_its_last_event_until_the_server_has_lost_that_version() {
    let restored = json!({ "code": 504, "message": "Timeout: Too large resource version: 9" });
    for status in [json!({ "code": 410 }), restored] {
        let mut events = vec![
            json!({ "type": "ERROR", "object": status }),
            json!({ "type": "BOOKMARK", "object": { "metadata": { "resourceVersion": "9" } } }),
            json!({ "type": "MODIFIED", "object": object("8", "shop") }),
        ];
        let script = move |_, target: &str| {
            events.pop_if(|_| watches(target, "services")).map_or(Reply::Usual, Reply::Body)
        };
        let run = run(MINUTE, script).await;
        let [from_8, from_9] = ["Version=8", "Version=9"].map(|v| run.times(|t| watches(t, v)));
        let lists = run.times(|target| lists(target, "services"));
        assert_eq!([from_8.len(), from_9.len(), lists.len()], [1, 1, 2]);
        assert!(lists[1] > from_9[0] && run.failures().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_list_neither_syncs_nor_removes_objects() {
    for resource in ["services", "endpointslices", ""] {
        let script = move |time, target: &str| match time < MINUTE && lists(target, resource) {
            true => Reply::Body(list(&[])),
            false => Reply::Usual,
        };
        let run = run(2 * MINUTE, script).await;
        assert!(run.synced_at().unwrap() >= MINUTE && run.syncs()[0].0 >= MINUTE);
        assert!(run.failures()[0].contains("the list is empty"));
        let is_change = |update: &Update| matches!(update, Update::Changes(_));
        let changed = run.updates.iter().any(|(time, update)| *time < MINUTE && is_change(update));
        assert_eq!(changed, !resource.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn an_empty_node_list_is_accepted_from_a_server_that_has_services() {
    let script = |_, target: &str| match lists(target, "nodes") {
        true => Reply::Body(list(&[])),
        false => Reply::Usual,
    };
    assert_eq!(run(MINUTE, script).await.synced_at(), Some(Duration::ZERO));
}

#[tokio::test(start_paused = true)]
async fn a_server_that_refuses_protobuf_outright_is_asked_for_json() {
    let script = |_, target: &str| match target.contains("protobuf") {
        true => Reply::Refuse(406),
        false => Reply::Usual,
    };
    assert!(run(MINUTE, script).await.synced_at().is_some());
}

#[tokio::test(start_paused = true)]
async fn no_sync_is_reported_until_a_new_pool_is_listed() {
    let mut moved = Some(json!({ "type": "MODIFIED", "object": object("8", "plant") }));
    let script = move |time, target: &str| {
        if lists(target, "plant") && time < 3 * MINUTE {
            return Reply::Never;
        }
        let is_due = time > MINUTE && watches(target, "name%3Dhere");
        moved.take_if(|_| is_due).map_or(Reply::Usual, Reply::Body)
    };
    let run = run(5 * MINUTE, script).await;
    let moved_at = run.times(|target| lists(target, "plant"))[0];
    let mut later = run.updates.iter().filter(|(time, _)| *time >= moved_at);
    let changed = later.find(|(_, update)| matches!(update, Update::Changes(_)));
    assert_eq!(changed.unwrap().0, moved_at + LIST_WAIT);
    assert!(run.syncs().iter().all(|&(time, _)| time <= moved_at || time >= 3 * MINUTE));
    assert!(run.syncs().last().unwrap().1 > 3 * MINUTE);
}

#[tokio::test(start_paused = true)]
async fn weighted_nodes_are_watched_while_they_are_few_and_then_listed_every_few_minutes() {
    let node = |number: usize| json!({ "metadata": { "name": format!("n{number}"), "resourceVersion": "8" } });
    let mut count = MAX_WATCHED_WEIGHTS;
    let script = move |time, target: &str| {
        if lists(target, "weight") {
            Reply::Body(list(&Vec::from_iter((0..count).map(node))))
        } else if watches(target, "weight") && time > 9 * MINUTE {
            count += 1;
            Reply::Events(vec![json!({ "type": "ADDED", "object": node(count - 1) })])
        } else {
            Reply::Usual
        }
    };
    let run = run(60 * MINUTE, script).await;
    let watched = run.times(|target| watches(target, "weight"));
    assert!((9 * MINUTE..10 * MINUTE).contains(watched.last().unwrap()));
    assert_eq!(run.times(|t| watches(t, "as=PartialObjectMetadata;")), watched);
    let listed = run.times(|t| lists(t, "weight") && t.contains("as=PartialObjectMetadataList;"));
    assert!((10..=13).contains(&listed.len()), "{listed:?}");
    assert_eq!(run.times(|t| lists(t, "resourceVersion=0")), listed[1..]);
    assert!(run.syncs().windows(2).all(|pair| pair[1].0 - pair[0].1 < MINUTE));
    assert!(run.failures().is_empty() && run.syncs().last().unwrap().1 > 59 * MINUTE);
}
