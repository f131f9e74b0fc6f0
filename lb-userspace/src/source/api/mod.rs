//! Reads the cluster state from an API server, or from an edge platform's API proxy on this node.
//!
//! [`ApiSource`] runs one list-then-watch loop (`watch`) for each kind of object, and merges their
//! events into one stream of updates. `scope`, `nodes` and `imports` decide what is watched. Below
//! each loop, `request` makes single requests through `client`, and `wire` decodes the responses.
//! `proxy` has all that is particular to API proxies. `object` and `events` make the few requests
//! that are not lists or watches. `fleet` has the controller's watches.

mod backoff;
mod client;
mod connector;
mod error;
mod events;
mod exec_plugin;
mod fleet;
#[cfg(feature = "fuzzing")]
pub mod fuzz;
mod imports;
mod nodes;
mod object;
mod proxy;
mod request;
mod scope;
#[cfg(test)]
mod tests;
mod watch;
mod wire;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
    time::Duration,
};

pub use client::{Client, client, configure};
pub use error::ApiError;
pub use events::EventRecorder;
pub use fleet::watch_fleet;
use futures::{
    StreamExt,
    stream::{AbortHandle, BoxStream, SelectAll, abortable},
};
use imports::Imports;
use nodes::{Nodes, Selector};
pub use object::{apply, force_apply, get, patch};
use proxy::Origin;
use request::Query;
pub use scope::Scope;
use tokio::time::{Instant, timeout_at};
use watch::{Event, SyncedAt};

use super::{Update, Updates, decode::Decoded};
use crate::cluster::{API_SERVICE, Change, Kind, Name, Node, Object, Tier, Weight};

/// How long changes are held back while the Nodes of a new tier are listed, since that tier would
/// look empty until then. The first plan waits for ServiceImports for the same time.
const LIST_WAIT: Duration = Duration::from_secs(5);
/// Agents post few Events, since every one of them finds the same mistakes.
const AGENT_EVENT_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Watched {
    Services,
    Imports,
    ServiceCidrs,
    Slices,
    Nodes(Selector),
}

const WEIGHTS: Watched = Watched::Nodes(Selector::Weighted);
/// A watch sends a Node's metadata with each of its status reports. From about this many weighted
/// Nodes, the API server compresses their list, so repeating the list costs far less than a watch.
const MAX_WATCHED_WEIGHTS: usize = 64;

impl Watched {
    fn kind(&self) -> Kind {
        match self {
            Self::Services => Kind::Service,
            Self::Imports => Kind::Import,
            Self::ServiceCidrs => Kind::ServiceCidr,
            Self::Slices => Kind::Slice,
            Self::Nodes(_) => Kind::Node,
        }
    }
}

struct WatchHandle {
    abort: AbortHandle,
    /// The names in the pages of the current list so far. All other objects are removed when the
    /// list ends.
    listed: HashSet<Name>,
    /// When this watch was last known to be up to date. It is `None` until the first list ends.
    synced_at: Option<SyncedAt>,
    has_failed: bool,
}

/// Fetches one Node, whether or not it is watched. Returns `None` if there is no such Node or the
/// API server cannot be asked.
pub async fn find_node(client: Client, name: &str) -> Option<Arc<Node>> {
    let query = Query::new(client, Kind::Node, None, Some(format!("metadata.name={name}")));
    proxy::read(query).await.ok()?.objects.into_iter().find_map(|decoded| match decoded.object {
        Some(Object::Node(node)) if node.name.as_str() == name => Some(node),
        _ => None,
    })
}

pub struct ApiSource {
    client: Client,
    scope: Scope,
    /// Whether the agent has a snapshot, which no API proxy's cache may replace.
    has_snapshot: bool,
    nodes: Nodes,
    imports: Imports,
    /// The last logged reason why ServiceCIDRs cannot be watched.
    service_cidr_error: Option<String>,
    watches: BTreeMap<Watched, WatchHandle>,
    events: SelectAll<BoxStream<'static, (Watched, Event)>>,
    /// The latest time at which all required watches were up to date. It is `None` until every
    /// required kind has been listed.
    synced_at: Option<Instant>,
    /// The changes that have not been sent yet. They accumulate while a new tier's Nodes are
    /// listed.
    changes: Vec<Change>,
    /// The [`Update::Triggered`] for those changes, which must be sent after them.
    triggers: Vec<Update>,
    /// The updates to send at the end of this turn of the loop.
    outbox: Vec<Update>,
    event_recorder: Option<EventRecorder>,
}

impl ApiSource {
    pub fn new(client: Client, scope: Scope) -> Self {
        let mut nodes = Nodes::new(scope.topology.clone());
        nodes.add_tiers(scope.default_locality.tiers());
        scope.peers.into_iter().for_each(|choice| nodes.add_peers(choice));
        Self {
            client,
            scope,
            has_snapshot: false,
            nodes,
            imports: Imports::default(),
            service_cidr_error: None,
            watches: BTreeMap::new(),
            events: SelectAll::new(),
            synced_at: None,
            changes: Vec::new(),
            triggers: Vec::new(),
            outbox: Vec::new(),
            event_recorder: None,
        }
    }

    pub fn with_snapshot(self, has_snapshot: bool) -> Self {
        Self { has_snapshot, ..self }
    }

    /// Makes the source also post a Kubernetes Event for each bad annotation of a Service.
    pub fn with_events(self) -> Self {
        Self {
            event_recorder: Some(EventRecorder::start(
                self.client.clone(),
                "nearside",
                Some(self.scope.topology.node.clone()),
                AGENT_EVENT_INTERVAL,
            )),
            ..self
        }
    }

    /// Sends updates until the receiver of `updates` is dropped.
    pub async fn run(mut self, updates: Updates) {
        self.adjust_watches();
        let (mut hold_until, mut imports_due) = (None, None);
        loop {
            let next = match hold_until.or(imports_due.filter(|_| self.imports.is_pending())) {
                Some(deadline) => timeout_at(deadline, self.events.next()).await.ok().flatten(),
                None => self.events.next().await,
            };
            if let Some((watched, event)) = next {
                self.handle(&watched, event);
            }
            if self.adjust_watches() && self.synced_at.is_some() {
                hold_until = Some(Instant::now() + LIST_WAIT);
            }
            let synced_at = self.oldest_sync();
            imports_due = imports_due.or(synced_at.map(|_| Instant::now() + LIST_WAIT));
            if imports_due.is_some_and(|due| due <= Instant::now()) {
                self.imports.stop_waiting();
            }
            hold_until.take_if(|deadline| synced_at.is_some() || *deadline <= Instant::now());

            if hold_until.is_none() && !self.changes.is_empty() {
                self.outbox.push(Update::Changes(std::mem::take(&mut self.changes)));
                self.outbox.append(&mut self.triggers);
            }
            if let Some(SyncedAt { moment, origin }) = synced_at
                && Some(moment) > self.synced_at
                && !self.imports.is_pending()
            {
                if origin != Origin::Cache {
                    let (moment, from_api_server) =
                        (moment.into_std(), origin == Origin::ApiServer);
                    self.outbox.push(Update::Current { moment, from_api_server });
                }
                if self.synced_at.replace(moment).is_none() {
                    self.outbox.push(Update::FirstListEnded);
                }
            }
            for update in self.outbox.drain(..) {
                if updates.send(update).await.is_err() {
                    return;
                }
            }
        }
    }

    /// Returns the latest time at which all required watches were up to date, or `None` if one of
    /// them has not finished its first list.
    fn oldest_sync(&self) -> Option<SyncedAt> {
        let needed = self.watches.iter().filter(|(watched, _)| !watched.kind().is_optional());
        // An offline API proxy may have cached every list but that of the weighted Nodes. The agent
        // then serves without the weights.
        let is_from_a_cache = needed
            .clone()
            .any(|(_, watch)| watch.synced_at.is_some_and(|at| at.origin != Origin::ApiServer));
        // After their first list, the weighted Nodes do not count toward the age of the data, since
        // they may be listed only every few minutes.
        let needed = needed.filter(|&(watched, watch)| {
            *watched != WEIGHTS
                || watch.synced_at.is_none() && !(is_from_a_cache && watch.has_failed)
        });
        let syncs: Vec<_> = needed.map(|(_, watch)| watch.synced_at).collect::<Option<_>>()?;
        let origin = syncs.iter().map(|sync| sync.origin).min()?;
        Some(SyncedAt { origin, ..syncs.into_iter().min()? })
    }

    fn note_optional_error(&mut self, kind: Kind, reason: String) {
        if kind == Kind::Import {
            self.outbox.extend(self.imports.note_error(reason).map(Update::Problem));
        } else if self.service_cidr_error.as_ref() != Some(&reason) {
            tracing::info!("continuing without watching ServiceCIDRs: {reason}");
            self.service_cidr_error = Some(reason);
        }
    }

    fn handle(&mut self, watched: &Watched, event: Event) {
        let Some(watch) = self.watches.get_mut(watched) else { return };
        let kind = watched.kind();
        let changes = match event {
            Event::Page { objects, is_first } => {
                if is_first {
                    watch.listed.clear();
                }
                watch.listed.extend(objects.iter().filter_map(|decoded| decoded.name.clone()));
                objects.into_iter().filter_map(|decoded| self.accept(kind, decoded)).collect()
            }
            Event::Listed(moment) => {
                watch.synced_at = Some(moment);
                if kind == Kind::Import {
                    self.imports.note_listed();
                }
                vec![Change::KeepOnly(kind, std::mem::take(&mut watch.listed))]
            }
            Event::Put(decoded) => {
                self.triggers.extend(decoded.triggered_at.map(Update::Triggered));
                Vec::from_iter(self.accept(kind, decoded))
            }
            Event::Deleted(name) => vec![Change::Remove(kind, name)],
            Event::Current(moment) => return watch.synced_at = Some(moment),
            Event::Unserved { is_gone, reason } => {
                if kind == Kind::Import {
                    self.imports.note_not_served();
                }
                self.note_optional_error(kind, reason);
                Vec::from_iter(is_gone.then(|| Change::KeepOnly(kind, HashSet::new())))
            }
            Event::Failed(reason) if kind.is_optional() => {
                return self.note_optional_error(kind, reason);
            }
            Event::Failed(reason) => {
                watch.has_failed = true;
                let failure = anyhow::anyhow!("cannot watch {}s: {reason}", kind.name());
                return self.outbox.push(Update::Failure(failure));
            }
        };
        for change in changes {
            self.imports.note(&change);
            match watched {
                Watched::Nodes(selector) => self.changes.extend(self.nodes.merge(selector, change)),
                _ => self.changes.push(change),
            }
        }
    }

    /// Reports an object's problems and turns the object into a change. An object that is broken or
    /// out of scope becomes a removal.
    fn accept(&mut self, kind: Kind, mut decoded: Decoded) -> Option<Change> {
        self.scope.apply(&mut decoded);
        if let Some(events) = self.event_recorder.as_mut().filter(|_| kind == Kind::Service) {
            events.note(&decoded);
        }
        self.outbox.extend(decoded.problems.into_iter().map(Update::Problem));
        if let Some(Object::Service(service)) = &decoded.object
            && let Some((_, locality)) = &service.locality
        {
            self.nodes.add_tiers(locality.tiers());
        }
        // Hints can lead to any Node, whatever the default locality is.
        if let Some(Object::Slice(slice)) = &decoded.object
            && slice.endpoints.iter().any(|endpoint| endpoint.hints.is_some())
        {
            self.nodes.add_tiers(&[Tier::Any]);
        }
        match decoded.object {
            Some(object) => Some(Change::Put(object)),
            None => decoded.name.map(|name| Change::Remove(kind, name)),
        }
    }

    /// Starts and stops watches to match what is needed now. Returns whether a watch of Nodes was
    /// started.
    fn adjust_watches(&mut self) -> bool {
        let nodes = self.nodes.selectors().into_iter().map(Watched::Nodes);
        let can_list_imports = self.client.server.is_identified();
        let imports = (can_list_imports && self.imports.should_watch()).then_some(Watched::Imports);
        let mut desired: BTreeSet<_> = nodes
            .chain([Watched::Services, Watched::ServiceCidrs, Watched::Slices])
            .chain(imports)
            .collect();
        // YurtHub caches the Nodes of the first selector that it sees, so the tiers' Nodes are
        // listed before the weighted ones.
        let is_listed = |watched| self.watches.get(watched).is_some_and(|w| w.synced_at.is_some());
        if self.watches.contains_key(&WEIGHTS)
            || self.nodes.needs_all_weights()
                && desired.iter().filter(|watched| watched.kind() == Kind::Node).all(is_listed)
        {
            desired.insert(WEIGHTS);
        }
        for (watched, watch) in self.watches.extract_if(.., |watched, _| !desired.contains(watched))
        {
            watch.abort.abort();
            if let Watched::Nodes(selector) = watched {
                self.changes.extend(self.nodes.forget(&selector));
            }
        }
        let new: Vec<_> = desired.into_iter().filter(|s| !self.watches.contains_key(s)).collect();
        let any_new = new.iter().any(|watched| watched.kind() == Kind::Node);
        new.into_iter().for_each(|watched| self.start(watched));
        any_new
    }

    fn start(&mut self, watched: Watched) {
        let own = &self.scope.topology.node;
        let (labels, fields, sentinel) = match &watched {
            Watched::Services => (None, None, Some(API_SERVICE.into())),
            Watched::Imports | Watched::ServiceCidrs => (None, None, None),
            Watched::Slices => (self.scope.slice_selector(), None, Some(API_SERVICE.into())),
            Watched::Nodes(Selector::Own) => {
                (None, Some(format!("metadata.name={own}")), Some(own.clone()))
            }
            Watched::Nodes(Selector::Weighted) => {
                (Some(Weight::selector()), Some(format!("metadata.name!={own}")), None)
            }
            Watched::Nodes(Selector::Label(label)) => {
                (Some(label.clone()), Some(format!("metadata.name!={own}")), None)
            }
        };
        let mut query = Query::new(self.client.clone(), watched.kind(), labels, fields);
        (query.sentinel, query.accepts_cache) = (sentinel, !self.has_snapshot);
        if let Watched::Nodes(selector) = &watched
            && let Some(limit) = self.nodes.limit_of(selector)
        {
            // One more Node is enough to show that there are too many.
            (query.page_size, query.is_tentative) = (limit as u32 + 1, true);
        }
        if watched == WEIGHTS {
            query.ask_only_for_metadata();
            query.max_watched = MAX_WATCHED_WEIGHTS;
        }
        let (events, abort) = abortable(proxy::watch(query));
        let watch =
            WatchHandle { abort, listed: HashSet::new(), synced_at: None, has_failed: false };
        self.watches.insert(watched.clone(), watch);
        self.events.push(events.map(move |event| (watched.clone(), event)).boxed());
    }
}
