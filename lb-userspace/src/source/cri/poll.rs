//! When to ask the runtime, and what to publish when it does not answer.

use std::{path::PathBuf, pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::{
    sync::{Notify, watch},
    time::{Instant, sleep, sleep_until, timeout},
};
use tracing::{info, warn};

use super::{
    Pods,
    grpc::{DEADLINE, Error},
    inventory::Inventory,
    messages,
    sockets::{SandboxList, Sockets},
};

/// The agent's start waits for the first word, so a slow runtime counts as none until it answers.
const FIRST_WORD: Duration = Duration::from_millis(400);
const SHORTEST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);
/// How long the last answer stands. Pods outlive a runtime that restarts, and it hands out no
/// address while it is down; but it may also be up and out of our reach.
pub const GRACE: Duration = Duration::from_secs(60);
const CALLS_AT_ONCE: usize = 8;
const NOT_FOUND: u32 = 5;

/// Runs until no one listens.
pub async fn run(sockets: Sockets, sender: watch::Sender<Option<Pods>>, wake: Arc<Notify>) {
    let mut poller = Poller {
        sockets,
        inventory: Inventory::default(),
        answered_at: None,
        logged: Logged::None,
        statuses_fail: false,
    };
    let publish = |pods: Option<Pods>| {
        if *sender.borrow() != pods {
            sender.send_replace(pods);
        }
    };
    {
        let mut first = pin!(poller.look());
        match timeout(FIRST_WORD, &mut first).await {
            Ok(pods) => drop(sender.send_replace(pods)),
            Err(_) => {
                sender.send_replace(None);
                publish(first.await);
            }
        }
    }
    let mut pause = LONGEST_PAUSE;
    loop {
        let rested = Instant::now() + SHORTEST_PAUSE;
        pause = tokio::select! {
            () = sender.closed() => return,
            () = wake.notified() => SHORTEST_PAUSE,
            () = sleep(pause) => LONGEST_PAUSE.min(pause * 2),
        };
        sleep_until(rested).await;
        let pods = poller.look().await;
        if pods.is_some() || poller.answered_at.is_none_or(|at| at.elapsed() >= GRACE) {
            publish(pods);
        }
    }
}

/// The worst that has been logged since the last answer.
#[derive(PartialEq, PartialOrd)]
enum Logged {
    None,
    Absent,
    Failing,
}

struct Poller {
    sockets: Sockets,
    inventory: Inventory,
    answered_at: Option<Instant>,
    logged: Logged,
    statuses_fail: bool,
}

impl Poller {
    async fn look(&mut self) -> Option<Pods> {
        let listing = self.sockets.list().await.map_err(|failures| self.report(&failures)).ok()?;
        if std::mem::replace(&mut self.logged, Logged::None) != Logged::None {
            info!("the container runtime answers");
        }
        self.answered_at = Some(Instant::now());
        self.learn_statuses(&listing).await;
        Some(self.inventory.pods(listing.sandboxes))
    }

    /// A sandbox whose status fails holds up no other, and is asked about again next time.
    async fn learn_statuses(&mut self, SandboxList { channel, sandboxes }: &SandboxList) {
        let new = sandboxes.iter().filter(|sandbox| self.inventory.needs_status(sandbox));
        let new: Vec<_> = new.map(|sandbox| sandbox.id.clone()).collect();
        let answers = stream::iter(new)
            .map(|id| async move { (messages::status(channel, &id).await, id) })
            .buffer_unordered(CALLS_AT_ONCE)
            .take_until(sleep(DEADLINE * 2));
        let mut answers = pin!(answers);
        let mut failure = None;
        while let Some((answer, id)) = answers.next().await {
            match answer {
                Ok(status) => self.inventory.learn(&id, &status),
                // It was removed after the list was made.
                Err(Error::Status { code: NOT_FOUND, .. }) => {}
                Err(error) => failure = Some((id, error)),
            }
        }
        if let Some((id, error)) = failure.as_ref().filter(|_| !self.statuses_fail) {
            warn!("the container runtime gives no status for sandbox {id:?}: {error}");
        }
        self.statuses_fail = failure.is_some();
    }

    fn report(&mut self, failures: &[(PathBuf, Error)]) {
        let was_there = self.answered_at.is_some();
        match failures.iter().find(|(_, error)| was_there || !error.is_absence()) {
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
