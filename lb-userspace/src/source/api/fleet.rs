//! Watches what the controller needs: every Service and every Node, and no EndpointSlices.

use std::collections::HashSet;

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};

use super::{Client, proxy, request::Query, watch::Event};
use crate::{
    cluster::{API_SERVICE, Change, Kind, Name},
    source::{Update, decode::Decoded},
};

/// The stream never ends. It reports only the problems of Nodes, since the agents post no Events
/// for those.
pub fn watch_fleet(client: &Client) -> BoxStream<'static, Update> {
    let kinds = [(Kind::Service, Some(API_SERVICE.into())), (Kind::Node, None)];
    let mut unlisted = HashSet::<Kind>::from_iter(kinds.iter().map(|&(kind, _)| kind));
    let watches = kinds.map(|(kind, sentinel)| {
        let mut pages = Vec::new();
        let mut query = Query::new(client.clone(), kind, None, None);
        query.sentinel = sentinel;
        proxy::watch(query).map(move |event| {
            let listed = matches!(event, Event::Listed(_)).then_some(kind);
            (listed, updates_for(kind, event, &mut pages))
        })
    });
    let updates = stream::select_all(watches).flat_map(move |(listed, updates)| {
        let is_last = listed.is_some_and(|kind| unlisted.remove(&kind)) && unlisted.is_empty();
        stream::iter(updates.into_iter().chain(is_last.then_some(Update::FirstListEnded)))
    });
    updates.boxed()
}

/// A list is held back in `pages` until it is complete, so that the controller never decides on a
/// state in which a deleted Service still has its ports.
fn updates_for(kind: Kind, event: Event, pages: &mut Vec<Decoded>) -> Vec<Update> {
    let (objects, mut changes) = match event {
        Event::Page { objects, is_first } => {
            if is_first {
                pages.clear();
            }
            pages.extend(objects);
            return Vec::new();
        }
        Event::Listed(_) => {
            let names = HashSet::<Name>::from_iter(pages.iter().filter_map(|d| d.name.clone()));
            (std::mem::take(pages), vec![Change::KeepOnly(kind, names)])
        }
        Event::Put(decoded) => (vec![decoded], Vec::new()),
        Event::Deleted(name) => (Vec::new(), vec![Change::Remove(kind, name)]),
        Event::Current(_) => return Vec::new(),
        Event::Failed(reason) | Event::Unserved { reason, .. } => {
            return vec![Update::Failure(anyhow::anyhow!(
                "cannot watch {}s: {reason}",
                kind.name()
            ))];
        }
    };
    let mut updates = Vec::new();
    for Decoded { name, object, problems, .. } in objects {
        updates.extend(problems.into_iter().filter(|_| kind == Kind::Node).map(Update::Problem));
        changes.extend(object.map(Change::Put).or(name.map(|name| Change::Remove(kind, name))));
    }
    updates.push(Update::Changes(changes));
    updates
}
