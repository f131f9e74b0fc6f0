//! Reads a Node again when one of its endpoints turns unready, in case the watch of Nodes is
//! behind.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};

use crate::{
    cluster::{Name, Node, State},
    source::api::{self, Client},
};

/// Each request may need a connection of its own, on an uplink that has only just returned.
const MAX_REQUESTS: usize = 4;
/// The pause before each further request after one has failed. The last one repeats.
const RETRY_DELAYS_MS: [u64; 6] = [200, 500, 1000, 2000, 4000, 8000];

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
    /// When each unchecked Node was last asked for, unless that request has failed.
    asked_at: BTreeMap<Name, Instant>,
    /// How many requests in a row have failed.
    failures: usize,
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
        if unchecked.is_empty() {
            self.failures = 0;
        }
        for name in unchecked.into_keys() {
            if self.requests.len() < MAX_REQUESTS && !self.asked_at.contains_key(name) {
                let (client, name) = (client.clone(), name.clone());
                let delay = RETRY_DELAYS_MS.iter().take(self.failures).next_back().copied();
                self.asked_at.insert(name.clone(), Instant::now());
                self.requests.push(Box::pin(async move {
                    if let Some(delay) = delay {
                        tokio::time::sleep(Duration::from_millis(delay)).await;
                    }
                    let asked_at = Instant::now();
                    Answer { node: api::find_node(client, name.as_str()).await, name, asked_at }
                }));
            }
        }
        let answer = self.requests.next().await?;
        if answer.node.is_some() {
            self.failures = 0;
        } else {
            self.failures += 1;
            self.asked_at.remove(&answer.name);
        }
        Some(answer)
    }
}
