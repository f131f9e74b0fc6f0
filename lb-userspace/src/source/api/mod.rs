//! The cluster state from an API server.

mod backoff;
mod client;
mod events;
mod fault;
mod nodes;
mod object;
mod request;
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
use nodes::{Nodes, Selector};
pub use object::call;
use request::Query;
use tokio::time::{Instant, timeout_at};
use watch::Event;

use super::{Update, Updates, decode::Decoded};
use crate::cluster::{Change, Kind, Locality, Name, Node, Object, Topology};

/// A new tier looks empty until its Nodes are listed, so changes wait this long for that list.
const HOLD: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Services,
    Slices,
    Nodes(Selector),
}

impl Subject {
    fn kind(&self) -> Kind {
        match self {
            Self::Services => Kind::Service,
            Self::Slices => Kind::Slice,
            Self::Nodes(_) => Kind::Node,
        }
    }
}

struct Watch {
    abort: AbortHandle,
    /// The names that the list in progress has had so far.
    listed: HashSet<Name>,
    /// When it was last known to be current. `None` until its first list ends.
    heard: Option<Instant>,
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
    own_node: Name,
    nodes: Nodes,
    watches: BTreeMap<Subject, Watch>,
    events: SelectAll<BoxStream<'static, (Subject, Event)>>,
    /// The last moment reported. `None` until everything has been listed.
    heard: Option<Instant>,
    changes: Vec<Change>,
    triggers: Vec<Update>,
    reports: Vec<Update>,
    complaints: Option<Events>,
}

impl ApiSource {
    pub fn new(client: Client, topology: &Topology, default_locality: &Locality) -> Self {
        let mut nodes = Nodes::new(topology.clone());
        nodes.want(default_locality.tiers());
        Self {
            client,
            own_node: topology.node.clone(),
            nodes,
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
        Self { complaints: Some(Events::start(self.client.clone(), self.own_node.clone())), ..self }
    }

    /// Runs until the receiver goes away.
    pub async fn run(mut self, updates: Updates) {
        self.adjust_watches();
        let mut hold_until = None;
        loop {
            let next = match hold_until {
                Some(deadline) => timeout_at(deadline, self.events.next()).await.ok().flatten(),
                None => self.events.next().await,
            };
            if let Some((subject, event)) = next {
                self.handle(&subject, event);
            }
            if self.adjust_watches() && self.heard.is_some() {
                hold_until = Some(Instant::now() + HOLD);
            }
            // `None` is the least, so this is a moment only if every watch has listed.
            let heard = self.watches.values().map(|watch| watch.heard).min().flatten();
            hold_until.take_if(|deadline| heard.is_some() || *deadline <= Instant::now());

            if hold_until.is_none() && !self.changes.is_empty() {
                self.reports.push(Update::Changes(std::mem::take(&mut self.changes)));
                self.reports.append(&mut self.triggers);
            }
            if let Some(moment) = heard.filter(|_| heard > self.heard) {
                self.reports.push(Update::Heard(moment.into_std()));
                if self.heard.replace(moment).is_none() {
                    self.reports.push(Update::Synced);
                }
            }
            for update in self.reports.drain(..) {
                if updates.send(update).await.is_err() {
                    return;
                }
            }
        }
    }

    fn handle(&mut self, subject: &Subject, event: Event) {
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
                vec![Change::KeepOnly(kind, std::mem::take(&mut watch.listed))]
            }
            Event::Put(decoded) => {
                self.triggers.extend(decoded.triggered_at.map(Update::Triggered));
                Vec::from_iter(self.accept(kind, decoded))
            }
            Event::Deleted(name) => vec![Change::Remove(kind, name)],
            Event::Current(moment) => return watch.heard = Some(moment),
            Event::Failed(reason) => {
                let failure = anyhow::anyhow!("cannot watch {}s: {reason}", kind.name());
                return self.reports.push(Update::Failure(failure));
            }
        };
        for change in changes {
            match subject {
                Subject::Nodes(selector) => self.changes.extend(self.nodes.merge(selector, change)),
                _ => self.changes.push(change),
            }
        }
    }

    fn accept(&mut self, kind: Kind, decoded: Decoded) -> Option<Change> {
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

    /// Says whether it started one.
    fn adjust_watches(&mut self) -> bool {
        let nodes = self.nodes.selectors().into_iter().map(Subject::Nodes);
        let wanted: BTreeSet<_> = nodes.chain([Subject::Services, Subject::Slices]).collect();
        for (subject, watch) in self.watches.extract_if(.., |subject, _| !wanted.contains(subject))
        {
            watch.abort.abort();
            if let Subject::Nodes(selector) = subject {
                self.changes.extend(self.nodes.forget(&selector));
            }
        }
        let new: Vec<_> = wanted.into_iter().filter(|s| !self.watches.contains_key(s)).collect();
        let any_new = !new.is_empty();
        new.into_iter().for_each(|subject| self.start(subject));
        any_new
    }

    fn start(&mut self, subject: Subject) {
        let own = &self.own_node;
        let (labels, fields) = match &subject {
            Subject::Services => (None, None),
            Subject::Slices => (Some("!service.kubernetes.io/headless".into()), None),
            Subject::Nodes(Selector::Own) => (None, Some(format!("metadata.name={own}"))),
            Subject::Nodes(Selector::Label(label)) => {
                (Some(label.clone()), Some(format!("metadata.name!={own}")))
            }
        };
        let query = Query::new(self.client.clone(), subject.kind(), labels, fields);
        let (events, abort) = abortable(watch::watch(query));
        let watch = Watch { abort, listed: HashSet::new(), heard: None };
        self.watches.insert(subject.clone(), watch);
        self.events.push(events.map(move |event| (subject.clone(), event)).boxed());
    }
}
