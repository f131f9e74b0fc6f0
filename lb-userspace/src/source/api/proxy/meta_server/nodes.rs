//! Infers from a watch of Nodes the two changes that CloudCore does not send.
//!
//! CloudCore sends nothing for a Node that stops matching a watch's selector, so that Node's
//! updates just stop. It may also filter EndpointSlices by NodeGroup, but does not send them again
//! when the groups change.

use std::{collections::HashMap, time::Duration};

use tokio::time::Instant;

use crate::{
    cluster::{Name, Object},
    source::{
        api::{request::Query, watch::Event},
        decode::Decoded,
    },
};

const GROUP_LABEL: &str = "apps.kubeedge.io/belonging-to";
/// An idle node reports its status every five minutes.
const MAX_SILENCE: Duration = Duration::from_secs(360);

struct Sighting {
    version: Option<u64>,
    group: Option<Box<str>>,
    /// When to list again if no update of the Node has arrived. It is `None` once a list has shown
    /// that the Node still matches the selector and has just not changed.
    overdue_at: Option<Instant>,
}

pub struct Sightings {
    selects_by_label: bool,
    follows_groups: bool,
    has_listed: bool,
    nodes: HashMap<Name, Sighting>,
    /// The Nodes from before the list that is in progress.
    earlier: HashMap<Name, Sighting>,
}

impl Sightings {
    pub fn new(query: &Query) -> Self {
        Self {
            selects_by_label: query.labels.is_some(),
            follows_groups: query.labels.as_ref().is_none_or(|text| text.contains(GROUP_LABEL)),
            has_listed: false,
            nodes: HashMap::new(),
            earlier: HashMap::new(),
        }
    }

    /// Returns whether the event shows a change of NodeGroups. Objects of other kinds are ignored.
    pub fn note(&mut self, event: &Event) -> bool {
        let mut is_regrouped = false;
        match event {
            Event::Page { objects, is_first } => {
                if *is_first {
                    self.earlier.extend(self.nodes.drain());
                }
                objects.iter().for_each(|decoded| is_regrouped |= self.see(decoded));
            }
            Event::Listed(_) => (self.has_listed, self.earlier) = (true, HashMap::new()),
            Event::Put(decoded) => is_regrouped = self.see(decoded),
            Event::Deleted(name) => _ = self.nodes.remove(name),
            Event::Current(_) | Event::Failed(_) | Event::Unserved { .. } => {}
        }
        is_regrouped && self.has_listed && self.follows_groups
    }

    fn see(&mut self, decoded: &Decoded) -> bool {
        let Some(Object::Node(node)) = &decoded.object else { return false };
        let last = self.nodes.remove(&node.name).or_else(|| self.earlier.remove(&node.name));
        let (now, group) = (Instant::now(), node.label(GROUP_LABEL).map(Box::from));
        let overdue_at = match &last {
            Some(last) if last.version == decoded.version => last.overdue_at.filter(|&at| at > now),
            _ => Some(now + MAX_SILENCE),
        };
        let is_regrouped = last.is_none_or(|last| last.group != group);
        let sighting = Sighting { version: decoded.version, group, overdue_at };
        self.nodes.insert(node.name.clone(), sighting);
        is_regrouped
    }

    /// When to list again, to see whether a silent Node has left the selection.
    pub fn next_list(&self) -> Option<Instant> {
        let nodes = self.nodes.values().filter(|_| self.selects_by_label);
        nodes.filter_map(|sighting| sighting.overdue_at).min()
    }
}
