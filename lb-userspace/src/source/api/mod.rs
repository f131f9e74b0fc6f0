//! The cluster state from an API server.

mod backoff;
mod client;
mod events;
mod fault;
mod imports;
mod nodes;
mod object;
mod replay;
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
use events::Events;
pub use fault::Fault;
use futures::{
    StreamExt,
    stream::{AbortHandle, BoxStream, SelectAll, abortable},
};
use imports::Imports;
use nodes::{Nodes, Selector};
pub use object::call;
use request::Query;
pub use scope::Scope;
use tokio::time::{Instant, timeout_at};
use watch::{Event, SyncedAt};

use super::{Update, Updates, decode::Decoded};
use crate::cluster::{API_SERVICE, Change, Kind, Name, Node, Object, Tier};

/// A new tier looks empty until its Nodes are listed, so changes wait this long for that list.
/// The first plan waits as long for ServiceImports.
const HOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Watched {
    Services,
    Imports,
    ServiceCidrs,
    Slices,
    Nodes(Selector),
}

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
    /// The names that the list in progress has had so far.
    listed: HashSet<Name>,
    /// When it was last known to be current. `None` until its first list ends.
    heard: Option<SyncedAt>,
}

/// One Node, whether or not it is watched. `None` too if the server cannot be asked.
pub async fn find_node(client: Client, name: &str) -> Option<Arc<Node>> {
    let mut query = Query::new(client, Kind::Node, None, Some(format!("metadata.name={name}")));
    query.page(None).await.ok()?.objects.into_iter().find_map(|decoded| match decoded.object {
        Some(Object::Node(node)) if node.name.as_str() == name => Some(node),
        _ => None,
    })
}

pub struct ApiSource {
    client: Client,
    scope: Scope,
    nodes: Nodes,
    imports: Imports,
    /// Why ServiceCIDRs are not watched, as last logged.
    service_cidr_fault: Option<String>,
    watches: BTreeMap<Watched, WatchHandle>,
    events: SelectAll<BoxStream<'static, (Watched, Event)>>,
    /// The last moment reported. `None` until everything has been listed.
    heard: Option<Instant>,
    changes: Vec<Change>,
    triggers: Vec<Update>,
    reports: Vec<Update>,
    complaints: Option<Events>,
}

impl ApiSource {
    pub fn new(client: Client, scope: Scope) -> Self {
        let mut nodes = Nodes::new(scope.topology.clone());
        nodes.want(scope.default_locality.tiers());
        nodes.want(scope.has_peers.then_some(Tier::NodeGroup).as_slice());
        Self {
            client,
            scope,
            nodes,
            imports: Imports::default(),
            service_cidr_fault: None,
            watches: BTreeMap::new(),
            events: SelectAll::new(),
            heard: None,
            changes: Vec::new(),
            triggers: Vec::new(),
            reports: Vec::new(),
            complaints: None,
        }
    }

    /// Also tells the cluster of Services' bad annotations.
    pub fn with_events(self) -> Self {
        Self {
            complaints: Some(Events::start(self.client.clone(), self.scope.topology.node.clone())),
            ..self
        }
    }

    /// Runs until the receiver goes away.
    pub async fn run(mut self, updates: Updates) {
        self.adjust_watches();
        let (mut hold_until, mut imports_due) = (None, None);
        loop {
            let next = match hold_until.or(imports_due.filter(|_| !self.imports.is_asked)) {
                Some(deadline) => timeout_at(deadline, self.events.next()).await.ok().flatten(),
                None => self.events.next().await,
            };
            if let Some((subject, event)) = next {
                self.handle(&subject, event);
            }
            if self.adjust_watches() && self.heard.is_some() {
                hold_until = Some(Instant::now() + HOLD);
            }
            let heard = self.heard_by_all();
            imports_due = imports_due.or(heard.map(|_| Instant::now() + HOLD));
            self.imports.is_asked |= imports_due.is_some_and(|due| due <= Instant::now());
            hold_until.take_if(|deadline| heard.is_some() || *deadline <= Instant::now());

            if hold_until.is_none() && !self.changes.is_empty() {
                self.reports.push(Update::Changes(std::mem::take(&mut self.changes)));
                self.reports.append(&mut self.triggers);
            }
            if let Some(SyncedAt { moment, from_api_server }) = heard
                && Some(moment) > self.heard
                && self.imports.is_asked
            {
                self.reports.push(Update::Current { moment: moment.into_std(), from_api_server });
                if self.heard.replace(moment).is_none() {
                    self.reports.push(Update::FirstListEnded);
                }
            }
            for update in self.reports.drain(..) {
                if updates.send(update).await.is_err() {
                    return;
                }
            }
        }
    }

    /// `None` until every watch that is not optional has listed.
    fn heard_by_all(&self) -> Option<SyncedAt> {
        let needed = self.watches.iter().filter(|(subject, _)| !subject.kind().is_optional());
        let heard: Vec<_> = needed.map(|(_, watch)| watch.heard).collect::<Option<_>>()?;
        let from_api_server = heard.iter().all(|heard| heard.from_api_server);
        Some(SyncedAt { from_api_server, ..heard.into_iter().min()? })
    }

    fn note_optional_fault(&mut self, kind: Kind, reason: String) {
        if kind == Kind::Import {
            self.reports.extend(self.imports.note_fault(reason).map(Update::Problem));
        } else if self.service_cidr_fault.as_ref() != Some(&reason) {
            tracing::info!("going on without a watch of ServiceCIDRs: {reason}");
            self.service_cidr_fault = Some(reason);
        }
    }

    fn handle(&mut self, subject: &Watched, event: Event) {
        let Some(watch) = self.watches.get_mut(subject) else { return };
        let kind = subject.kind();
        let changes = match event {
            Event::Page { objects, is_first } => {
                if is_first {
                    watch.listed.clear();
                }
                watch.listed.extend(objects.iter().filter_map(|decoded| decoded.name.clone()));
                objects.into_iter().filter_map(|decoded| self.accept(kind, decoded)).collect()
            }
            Event::Listed(moment) => {
                watch.heard = Some(moment);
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
            Event::Current(moment) => return watch.heard = Some(moment),
            Event::Unserved { is_gone, reason } => {
                if kind == Kind::Import {
                    self.imports.are_served = Some(false);
                }
                self.note_optional_fault(kind, reason);
                Vec::from_iter(is_gone.then(|| Change::KeepOnly(kind, HashSet::new())))
            }
            Event::Failed(reason) if kind.is_optional() => {
                return self.note_optional_fault(kind, reason);
            }
            Event::Failed(reason) => {
                let failure = anyhow::anyhow!("cannot watch {}s: {reason}", kind.name());
                return self.reports.push(Update::Failure(failure));
            }
        };
        for change in changes {
            self.imports.note(&change);
            match subject {
                Watched::Nodes(selector) => self.changes.extend(self.nodes.merge(selector, change)),
                _ => self.changes.push(change),
            }
        }
    }

    fn accept(&mut self, kind: Kind, mut decoded: Decoded) -> Option<Change> {
        self.scope.narrow(&mut decoded);
        if let Some(events) = self.complaints.as_mut().filter(|_| kind == Kind::Service) {
            events.note(&decoded);
        }
        self.reports.extend(decoded.problems.into_iter().map(Update::Problem));
        if let Some(Object::Service(service)) = &decoded.object
            && let Some((_, locality)) = &service.locality
        {
            self.nodes.want(locality.tiers());
        }
        match decoded.object {
            Some(object) => Some(Change::Put(object)),
            None => decoded.name.map(|name| Change::Remove(kind, name)),
        }
    }

    /// Says whether it started one of Nodes.
    fn adjust_watches(&mut self) -> bool {
        let nodes = self.nodes.selectors().into_iter().map(Watched::Nodes);
        let imports = self.imports.are_wanted().then_some(Watched::Imports);
        let wanted: BTreeSet<_> = nodes
            .chain([Watched::Services, Watched::ServiceCidrs, Watched::Slices])
            .chain(imports)
            .collect();
        for (subject, watch) in self.watches.extract_if(.., |subject, _| !wanted.contains(subject))
        {
            watch.abort.abort();
            if let Watched::Nodes(selector) = subject {
                self.changes.extend(self.nodes.forget(&selector));
            }
        }
        let new: Vec<_> = wanted.into_iter().filter(|s| !self.watches.contains_key(s)).collect();
        let any_new = new.iter().any(|subject| subject.kind() == Kind::Node);
        new.into_iter().for_each(|subject| self.start(subject));
        any_new
    }

    fn start(&mut self, subject: Watched) {
        let own = &self.scope.topology.node;
        let (labels, fields, sentinel) = match &subject {
            Watched::Services => (None, None, Some(API_SERVICE.into())),
            Watched::Imports | Watched::ServiceCidrs => (None, None, None),
            Watched::Slices => (self.scope.slice_selector(), None, Some(API_SERVICE.into())),
            Watched::Nodes(Selector::Own) => {
                (None, Some(format!("metadata.name={own}")), Some(own.clone()))
            }
            Watched::Nodes(Selector::Label(label)) => {
                (Some(label.clone()), Some(format!("metadata.name!={own}")), None)
            }
        };
        let query = Query::new(self.client.clone(), subject.kind(), labels, fields);
        let (events, abort) = abortable(watch::watch(query, sentinel));
        let watch = WatchHandle { abort, listed: HashSet::new(), heard: None };
        self.watches.insert(subject.clone(), watch);
        self.events.push(events.map(move |event| (subject.clone(), event)).boxed());
    }
}
