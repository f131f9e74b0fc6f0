//! The cluster state from an API server.

mod client;
mod nodes;
mod watch;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

pub use client::{client, configure};
use futures::{
    StreamExt,
    stream::{AbortHandle, BoxStream, SelectAll, abortable},
};
use kube::{Client, runtime::watcher};
use nodes::{Nodes, Selector};
use tokio::time::{Instant, timeout_at};
use watch::Event;

use super::{Update, Updates, decode::Decoded};
use crate::cluster::{Change, Kind, Locality, Name, Object, Topology};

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
    has_listed: bool,
}

pub struct ApiSource {
    client: Client,
    own_node: Name,
    nodes: Nodes,
    watches: BTreeMap<Subject, Watch>,
    events: SelectAll<BoxStream<'static, (Subject, watcher::Result<Event>)>>,
    synced: bool,
    changes: Vec<Change>,
    reports: Vec<Update>,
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
            synced: false,
            changes: Vec::new(),
            reports: Vec::new(),
        }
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
            match next {
                Some((subject, Ok(event))) => self.handle(&subject, event),
                // kube's errors repeat their causes in their own text.
                Some((subject, Err(error))) => self.reports.push(Update::Failure(anyhow::anyhow!(
                    "cannot watch {}s: {}",
                    subject.kind().name(),
                    anyhow::Error::new(error).root_cause()
                ))),
                None => {}
            }
            if self.adjust_watches() && self.synced {
                hold_until = Some(Instant::now() + HOLD);
            }
            let all_listed = self.watches.values().all(|watch| watch.has_listed);
            hold_until.take_if(|deadline| all_listed || *deadline <= Instant::now());

            if hold_until.is_none() && !self.changes.is_empty() {
                self.reports.push(Update::Changes(std::mem::take(&mut self.changes)));
            }
            if all_listed && !std::mem::replace(&mut self.synced, true) {
                self.reports.push(Update::Synced);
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
        let change = match event {
            Event::Init => return watch.listed.clear(),
            Event::InitApply(decoded) => {
                watch.listed.extend(decoded.name.clone());
                self.accept(kind, decoded)
            }
            Event::InitDone => {
                watch.has_listed = true;
                Some(Change::KeepOnly(kind, std::mem::take(&mut watch.listed)))
            }
            Event::Apply(decoded) => self.accept(kind, decoded),
            Event::Delete(decoded) => decoded.name.map(|name| Change::Remove(kind, name)),
        };
        match (subject, change) {
            (Subject::Nodes(selector), Some(change)) => {
                self.changes.extend(self.nodes.merge(selector, change))
            }
            (_, change) => self.changes.extend(change),
        }
    }

    fn accept(&mut self, kind: Kind, decoded: Decoded) -> Option<Change> {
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
        let config = watcher::Config::default();
        let config = match &subject {
            Subject::Services => config,
            Subject::Slices => config.labels("!service.kubernetes.io/headless"),
            Subject::Nodes(Selector::Own) => {
                config.fields(&format!("metadata.name={}", self.own_node))
            }
            Subject::Nodes(Selector::Label(label)) => config.labels(label),
        };
        let (events, abort) = abortable(watch::watch(&self.client, subject.kind(), config));
        let watch = Watch { abort, listed: HashSet::new(), has_listed: false };
        self.watches.insert(subject.clone(), watch);
        self.events.push(events.map(move |event| (subject.clone(), event)).boxed());
    }
}
