//! A stand-in for both generations of OpenYurt's YurtHub.
//!
//! It acts as if `nearside` were listed for the `forwardkubesvctraffic` filter and for caching,
//! which is the harder case for the agent.

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{
    Platform, PlatformProxy,
    exchange::{Answer, Exchange, Listener, POLL_INTERVAL},
    objects::{API_SERVICE, is_selected, items, key, redirect, selectors, version},
};
use crate::{ApiRequest, ApiServer, Host, api_request::Upstream};

const ON_THE_NODE: (&str, u16) = ("169.254.2.1", 10268);
/// How long the multiplexer takes to fill its cache of a resource, from the first request for it.
const STARTUP_TIME: Duration = Duration::from_millis(500);

pub struct YurtHub {
    hub: Arc<Hub>,
    _listener: Listener,
}

struct Hub {
    upstream: Upstream,
    has_multiplexer: bool,
    is_online: AtomicBool,
    resources: Mutex<BTreeMap<String, Resource>>,
}

struct Resource {
    first_asked_at: Instant,
    /// YurtHub caches only the lists that have the first selectors that it saw.
    selectors: Option<[String; 2]>,
    objects: BTreeMap<String, Value>,
}

impl YurtHub {
    pub fn start(platform: Platform, node: &Host, api_server: &ApiServer) -> Self {
        let hub = Arc::new(Hub {
            upstream: Upstream::new(api_server),
            has_multiplexer: platform == Platform::YurtHubMultiplexer,
            is_online: AtomicBool::new(true),
            resources: Mutex::default(),
        });
        let serving = hub.clone();
        let serve = move |exchange| serving.serve(exchange);
        Self { hub, _listener: Listener::start((node, platform.address()), None, serve) }
    }
}

impl PlatformProxy for YurtHub {
    fn go_offline(&self) {
        self.hub.is_online.store(false, Relaxed);
    }

    fn go_online(&self) {
        self.hub.is_online.store(true, Relaxed);
    }

    fn lose_store(&self) {
        self.hub.resources.lock().unwrap().clear();
    }
}

impl Hub {
    fn is_online(&self) -> bool {
        self.is_online.load(Relaxed)
    }

    fn is_multiplexed(&self, request: &ApiRequest) -> bool {
        self.has_multiplexer && ["services", "endpointslices"].contains(&request.resource())
    }

    fn with_resource<T>(&self, request: &ApiRequest, work: impl FnOnce(&mut Resource) -> T) -> T {
        let mut resources = self.resources.lock().unwrap();
        work(resources.entry(request.resource().into()).or_insert_with(|| Resource {
            first_asked_at: Instant::now(),
            selectors: None,
            objects: BTreeMap::new(),
        }))
    }

    fn serve(&self, mut exchange: Exchange) -> io::Result<()> {
        let mut request = exchange.request.clone();
        let is_multiplexed = self.is_multiplexed(&request);
        if is_multiplexed {
            if self.with_resource(&request, |r| r.first_asked_at.elapsed()) < STARTUP_TIME {
                return exchange.refuse(429, "retry-after: 1\r\n", "the cacher is initializing");
            }
            request.set_parameter("limit", "0");
        }
        if !self.is_online() {
            return match request.is_watch() {
                true => exchange.begin(200, "").and_then(|()| self.relay(exchange, None)),
                false => self.list_the_cache(exchange),
            };
        }
        let answer = Answer::to(&self.upstream, request.clone())?;
        let audit_id = if is_multiplexed { String::new() } else { answer.audit_id.clone() };
        if request.is_watch() && answer.code == 200 {
            exchange.begin(200, &audit_id)?;
            return self.relay(exchange, Some(answer));
        }
        let (code, mut body) = (answer.code, answer.json());
        items(&mut body).iter_mut().for_each(filter);
        if body["items"].is_array() && self.is_cached(&request) {
            let keeps_others = is_by_name(&request) && items(&mut body).len() == 1;
            // Any other list, and each page of one, replaces the whole cache for its resource.
            self.with_resource(&request, |Resource { objects, .. }| {
                objects.retain(|_, _| keeps_others);
                objects.extend(items(&mut body).iter().map(|item| (key(item), item.clone())));
            });
        }
        exchange.answer(code, &audit_id, &body)
    }

    /// Forwards a watch's events. `events` is `None` for a watch that has begun offline.
    fn relay(&self, mut exchange: Exchange, mut events: Option<Answer>) -> io::Result<()> {
        let request = exchange.request.clone();
        let (is_multiplexed, mut has_lost_link) = (self.is_multiplexed(&request), false);
        // An event is sent one iteration after it is read, in case the link is cut during the read.
        let mut next: Option<Value> = None;
        while !exchange.has_client_left() {
            // Only the API server ends a watch that was forwarded to it.
            let is_ended_here = is_multiplexed || events.is_none();
            match &mut events {
                _ if is_ended_here && exchange.due <= Instant::now() => return exchange.end(),
                _ if !self.is_online() => {
                    has_lost_link = true;
                    thread::sleep(POLL_INTERVAL);
                }
                // The multiplexer's clients notice nothing of an outage.
                None if is_multiplexed => {
                    events = Some(Answer::to(&self.upstream, request.clone())?)
                }
                None => return exchange.end(),
                Some(_) if has_lost_link && !is_multiplexed => break,
                Some(answer) => {
                    if let Some(mut event) = next {
                        filter(&mut event["object"]);
                        self.remember(&request, &event);
                        exchange.send(&event)?;
                    }
                    let Ok(event) = answer.next_event() else { return exchange.end() };
                    next = event;
                }
            }
        }
        Ok(())
    }

    fn remember(&self, request: &ApiRequest, event: &Value) {
        let object = &event["object"];
        self.with_resource(request, |Resource { objects, .. }| match event["type"].as_str() {
            Some("ADDED" | "MODIFIED") => objects.insert(key(object), object.clone()),
            Some("DELETED") => objects.remove(&key(object)),
            _ => None,
        });
    }

    fn list_the_cache(&self, exchange: Exchange) -> io::Result<()> {
        let request = &exchange.request;
        if request.method != "GET" || request.path() == "/api" || !self.is_cached(request) {
            return exchange.refuse(400, "", "the local proxy does not support this request");
        }
        let mut objects: Vec<_> =
            self.with_resource(request, |resource| resource.objects.values().cloned().collect());
        if is_by_name(request) {
            objects.retain(|object| is_selected(request, object));
        } else if objects.is_empty() && request.resource() == "serviceimports" {
            return exchange.refuse(404, "", "no such resource is cached");
        }
        let version = objects.iter().map(version).max().unwrap_or(0).to_string();
        exchange.answer(
            200,
            "",
            &json!({ "metadata": { "resourceVersion": version }, "items": objects }),
        )
    }

    fn is_cached(&self, request: &ApiRequest) -> bool {
        let selectors = selectors(request);
        is_by_name(request)
            || self.with_resource(request, |r| {
                *r.selectors.get_or_insert(selectors.clone()) == selectors
            })
    }
}

fn is_by_name(request: &ApiRequest) -> bool {
    request.parameter("fieldSelector").starts_with("metadata.name=")
}

fn filter(object: &mut Value) {
    if key(object) == API_SERVICE {
        redirect(object, ON_THE_NODE);
    }
}
