//! Tells whether MetaServer can reach the cloud, since its watches do not show that.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, watch},
    time::{Instant, sleep_until},
};

use super::{Failure, has_timed_out, read};
use crate::{
    cluster::Kind,
    source::api::{ApiError, Client, request::Query},
};

/// EdgeCore waits for two heartbeats, 30 s by default, before it reconnects. Checks at this
/// interval therefore see every loss of its connection. Each costs the uplink about 2 kB.
const CHECK_INTERVAL: Duration = Duration::from_secs(27);
/// A check that starts more than this long after it was due may have missed a disconnection.
const MAX_LATENESS: Duration = Duration::from_millis(2500);
/// While EdgeCore is disconnected, a check does not leave the node.
const OFFLINE_CHECK_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// The first check has not ended.
    Unknown,
    Down,
    /// The cloud has been reachable without a break from `since` until at least `confirmed_at`.
    Up {
        since: Instant,
        confirmed_at: Instant,
    },
}

/// What the watches of all kinds share.
#[derive(Clone)]
pub struct Link {
    pub reach: watch::Sender<Reach>,
    /// Held while a page is fetched or a watch is opened. All answers share one connection to the
    /// cloud, so requests that were made at once would make each other time out.
    pub turn: Arc<Mutex<()>>,
    /// Has a receiver for each first list that is in progress. New watches wait for those lists.
    pub first_lists: watch::Sender<()>,
    /// Changes when a Node joins this node's NodeGroup, or this node joins another.
    pub regrouped: watch::Sender<()>,
    /// Why the last check has failed, if MetaServer itself was unreachable or refused it.
    local_error: watch::Sender<Option<String>>,
}

impl Link {
    /// Starts the checks, which go on for as long as the process runs.
    pub fn start(client: Client) -> Self {
        let (turn, first_lists, regrouped, local_error) = Default::default();
        let link = Self {
            reach: watch::Sender::new(Reach::Unknown),
            turn,
            first_lists,
            regrouped,
            local_error,
        };
        tokio::spawn(link.clone().keep_checking(client));
        link
    }

    async fn keep_checking(self, client: Client) {
        loop {
            let started = Instant::now();
            let is_up = self.check(&client).await;
            let due = started + if is_up { CHECK_INTERVAL } else { OFFLINE_CHECK_INTERVAL };
            let due = due.max(Instant::now());
            sleep_until(due).await;
            if due.elapsed() > MAX_LATENESS {
                self.reach.send_replace(Reach::Unknown);
            }
        }
    }

    /// Asks the cloud for a list that is always empty, and returns whether the cloud has answered.
    ///
    /// One timeout is tolerated. It shows that EdgeCore still had its connection, and CloudCore
    /// loses no change while that connection lasts.
    pub async fn check(&self, client: &Client) -> bool {
        let fields = Some("metadata.name=-".into());
        let mut query = Query::new(client.clone(), Kind::Service, None, fields);
        query.may_be_cached = true;
        for _ in 0..2 {
            let asked_at = Instant::now();
            let Err(error) = read(&mut query).await else {
                self.reach.send_modify(|reach| match reach {
                    Reach::Up { confirmed_at, .. } => *confirmed_at = asked_at.max(*confirmed_at),
                    _ => *reach = Reach::Up { since: asked_at, confirmed_at: asked_at },
                });
                return true;
            };
            let is_local = !matches!(error, ApiError::Offline);
            self.local_error.send_replace(is_local.then(|| error.to_string()));
            if !has_timed_out(asked_at) || !matches!(*self.reach.borrow(), Reach::Up { .. }) {
                break;
            }
        }
        self.reach.send_if_modified(|reach| std::mem::replace(reach, Reach::Down) != Reach::Down);
        false
    }

    /// Why the link is down.
    pub fn failure(&self) -> Failure {
        let local_error = self.local_error.borrow().clone();
        local_error.map_or(Failure::Offline, |reason| ApiError::Connection(reason).into())
    }

    /// Waits until `is_wanted` holds, and returns that state.
    pub async fn until(&self, is_wanted: impl FnMut(&Reach) -> bool) -> Reach {
        self.reach.subscribe().wait_for(is_wanted).await.map_or(Reach::Down, |reach| *reach)
    }

    /// Waits until the link, which came up at `start`, is no longer known to have stayed up.
    pub async fn until_break(&self, start: Instant) {
        self.until(|reach| !matches!(reach, Reach::Up { since, .. } if *since == start)).await;
    }
}
