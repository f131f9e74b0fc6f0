//! Reads a Node again when one of its endpoints turns unready, in case the watch of Nodes is behind.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use crate::{
    cluster::{Name, Node, State},
    source::api::{self, Client},
};

/// Each request may need a connection of its own, on an uplink that has only just returned.
const MAX_REQUESTS: usize = 4;

pub struct Answer {
    pub name: Name,
    /// `None` if the request has failed.
    pub node: Option<Arc<Node>>,
    pub asked_at: Instant,
}

#[derive(Default)]
pub struct NodeReader {
    /// `None` with manifests, which are never behind.
    client: Option<Client>,
    /// When each unchecked Node was last asked for, so that a failed request is not repeated.
    asked_at: BTreeMap<Name, Instant>,
    requests: FuturesUnordered<BoxFuture<'static, Answer>>,
}

impl NodeReader {
    pub fn new(client: Option<Client>) -> Self {
        Self { client, ..Self::default() }
    }

    pub fn has_client(&self) -> bool {
        self.client.is_some()
    }

    /// Asks for each Node that the state needs, and waits for one answer. It is safe to cancel.
    pub async fn next(&mut self, state: &State) -> Option<Answer> {
        let client = self.client.as_ref()?;
        let unchecked = BTreeMap::from_iter(state.unchecked_nodes());
        self.asked_at.retain(|name, asked_at| unchecked.get(name).is_some_and(|at| at <= asked_at));
        for name in unchecked.into_keys() {
            if self.requests.len() < MAX_REQUESTS && !self.asked_at.contains_key(name) {
                let (client, name, asked_at) = (client.clone(), name.clone(), Instant::now());
                self.asked_at.insert(name.clone(), asked_at);
                self.requests.push(Box::pin(async move {
                    Answer { node: api::find_node(client, name.as_str()).await, name, asked_at }
                }));
            }
        }
        self.requests.next().await
    }
}
