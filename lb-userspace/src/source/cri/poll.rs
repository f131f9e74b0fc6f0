//! Decides when to poll the runtime, and what to publish when the runtime does not answer.

use std::{path::PathBuf, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{
    Names, Pods,
    grpc::{CALL_TIMEOUT, Error},
    inventory::Inventory,
    messages,
    sockets::{SandboxList, Sockets},
};

/// The agent's start waits for the first poll. After this long, a slow runtime is reported as
/// absent until it answers.
const FIRST_POLL_TIMEOUT: Duration = Duration::from_millis(400);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(3);
/// How long the last result stays in use while the runtime is unreachable.
///
/// Pods keep running while their runtime restarts, and no address is assigned while it is down, so
/// the result stays true for a while. The time is limited because the runtime may be running where
/// the agent cannot reach it.
pub const GRACE: Duration = Duration::from_secs(60);
const MAX_CONCURRENT_CALLS: usize = 8;
const NOT_FOUND: u32 = 5;

/// Polls the runtime until every receiver of `sender` has been dropped.
pub async fn run(
    sockets: Sockets,
    sender: watch::Sender<Option<Pods>>,
    names: watch::Sender<Names>,
    wake: Arc<Notify>,
) {
    let mut poller = Poller {
        sockets,
        inventory: Inventory::default(),
        names,
        answered_at: None,
        logged: Logged::None,
        statuses_are_failing: false,
    };
    let publish = |pods: Option<Pods>| {
        if *sender.borrow() != pods {
            sender.send_replace(pods);
        }
    };
    {
        let mut first = pin!(poller.poll());
        match timeout(FIRST_POLL_TIMEOUT, &mut first).await {
            Ok(pods) => drop(sender.send_replace(pods)),
            Err(_) => {
                sender.send_replace(None);
                publish(first.await);
            }
        }
    }
    let mut interval = MAX_POLL_INTERVAL;
    loop {
        let earliest = Instant::now() + MIN_POLL_INTERVAL;
        interval = tokio::select! {
            () = sender.closed() => return,
            () = wake.notified() => MIN_POLL_INTERVAL,
            () = sleep(interval) => MAX_POLL_INTERVAL.min(interval * 2),
        };
        sleep_until(earliest).await;
        let pods = poller.poll().await;
        if pods.is_some() || poller.answered_at.is_none_or(|at| at.elapsed() >= GRACE) {
            publish(pods);
        }
    }
}

/// The most serious condition that has been logged since the runtime last answered, so that each is
/// logged only once.
#[derive(PartialEq, PartialOrd)]
enum Logged {
    None,
    Absent,
    Failing,
}

struct Poller {
    sockets: Sockets,
    inventory: Inventory,
    names: watch::Sender<Names>,
    answered_at: Option<Instant>,
    logged: Logged,
    statuses_are_failing: bool,
}

impl Poller {
    async fn poll(&mut self) -> Option<Pods> {
        let listing = self.sockets.list().await.map_err(|failures| self.report(&failures)).ok()?;
        if std::mem::replace(&mut self.logged, Logged::None) != Logged::None {
            info!("the container runtime answers");
        }
        self.answered_at = Some(Instant::now());
        self.fetch_statuses(&listing).await;
        self.names.send_replace(self.inventory.names(&listing.sandboxes));
        Some(self.inventory.pods(listing.sandboxes))
    }

    /// Fetches the status of each sandbox whose addresses are not known yet. A call that fails does
    /// not delay the others, and is repeated at the next poll.
    async fn fetch_statuses(&mut self, SandboxList { channel, sandboxes }: &SandboxList) {
        let new = sandboxes.iter().filter(|sandbox| self.inventory.needs_status(sandbox));
        let new: Vec<_> = new.map(|sandbox| sandbox.id.clone()).collect();
        let answers = stream::iter(new)
            .map(|id| async move { (messages::status(channel, &id).await, id) })
            .buffer_unordered(MAX_CONCURRENT_CALLS)
            .take_until(sleep(CALL_TIMEOUT * 2));
        let mut answers = pin!(answers);
        let mut failure = None;
        while let Some((answer, id)) = answers.next().await {
            match answer {
                Ok(status) => self.inventory.learn(&id, &status),
                // The sandbox was removed after the runtime had listed it.
                Err(Error::Status { code: NOT_FOUND, .. }) => {}
                Err(error) => failure = Some((id, error)),
            }
        }
        if let Some((id, error)) = failure.as_ref().filter(|_| !self.statuses_are_failing) {
            warn!("the container runtime gives no status for sandbox {id:?}: {error}");
        }
        self.statuses_are_failing = failure.is_some();
    }

    fn report(&mut self, failures: &[(PathBuf, Error)]) {
        let has_answered = self.answered_at.is_some();
        match failures.iter().find(|(_, error)| has_answered || !error.is_not_a_runtime()) {
            Some((socket, error)) if self.logged < Logged::Failing => {
                warn!("cannot ask the container runtime at {}: {error}", socket.display());
                self.logged = Logged::Failing;
            }
            None if self.logged < Logged::Absent => {
                let tried: Vec<_> = failures.iter().map(|(s, _)| s.to_string_lossy()).collect();
                info!("no container runtime at {}; see --runtime-socket", tried.join(", "));
                self.logged = Logged::Absent;
            }
            _ => {}
        }
    }
}
