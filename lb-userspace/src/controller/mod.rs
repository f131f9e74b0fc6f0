//! `nearside controller`, the only part of nearside that writes to Services.
//!
//! It watches all Services and Nodes, has `fleet` work out every pool's addresses, and records the
//! result in each Service's `status`. The agents work the same out for themselves, so they never
//! wait for it. Two controllers reach the same result too, so there is no leader election.

mod fleet;
mod status;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use fleet::{Decision, Fleet};
use futures::{FutureExt, StreamExt};
use status::StatusWriter;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use crate::{
    cluster::{Change, Kind, Name, Object, PoolPolicy, Recorded, Service, State},
    source::{
        Update,
        api::{self, Client, EventRecorder},
    },
    util::text::Printable,
};

/// The pause after each pass, in which a burst of changes collects. It also bounds the rate of
/// writes if another controller keeps undoing them.
const PASS_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// A pass runs at least this often, to post again the Events that have expired.
const RESYNC_INTERVAL: Duration = Duration::from_secs(300);
const EVENT_INTERVAL: Duration = Duration::from_millis(200);

struct Controller {
    policy: PoolPolicy,
    fleet: Fleet,
    writer: StatusWriter,
    events: EventRecorder,
    /// For each Service that this controller does not serve, the status that it has already tried
    /// to withdraw. If that status stays, it is another balancer's, so the withdrawal is not
    /// repeated.
    released: HashMap<Name, Recorded>,
    /// The failure that was last logged.
    last_error: Option<String>,
}

/// Never returns, because every error is retried.
pub async fn run(client: Client, policy: PoolPolicy) {
    let mut state = State::new(policy.topology.node.clone(), None);
    let mut updates = api::watch_fleet(&client);
    let mut controller = Controller {
        fleet: Fleet::default(),
        writer: StatusWriter::new(client.clone(), policy.proxy_name.as_deref()),
        events: EventRecorder::start(client, "nearside-controller", None, EVENT_INTERVAL),
        released: HashMap::new(),
        last_error: None,
        policy,
    };
    // There is no pass until both Services and Nodes are listed, since an earlier pass would clear
    // statuses that are right.
    let mut due = None;
    loop {
        let mut next = match due {
            Some(due) => timeout_at(due, updates.next()).await.ok().flatten(),
            None => updates.next().await,
        };
        let mut has_changed = false;
        while let Some(update) = next {
            match update {
                Update::Changes(changes) => {
                    for change in changes {
                        let matters = matters(&controller.policy, &state, &change);
                        has_changed |= state.apply(change, &mut BTreeSet::new()) && matters;
                    }
                }
                Update::FirstListEnded => {
                    info!("watching {} Services", state.service_count());
                    due = Some(Instant::now());
                }
                Update::Problem(problem) => warn!("{problem}"),
                Update::Failure(failure) => warn!("{}", Printable(failure)),
                Update::Current { .. } | Update::Triggered(_) => {}
            }
            next = updates.next().now_or_never().flatten();
        }
        if due.is_some_and(|due| has_changed || due <= Instant::now()) {
            let is_done = controller.pass(&state).await;
            due = Some(Instant::now() + if is_done { RESYNC_INTERVAL } else { RETRY_INTERVAL });
            sleep(PASS_INTERVAL).await;
        }
    }
}

/// Whether a change can alter what a pass does. Most changes to Services cannot, and a pass over a
/// large fleet is costly.
fn matters(policy: &PoolPolicy, state: &State, change: &Change) -> bool {
    let is_involved = |service: &Service| {
        policy.covers(service)
            || service.pool_request.as_ref().is_some_and(|r| !r.recorded.ports.is_empty())
            || service.claims().any(|claim| claim.kind.is_at_an_outside_address())
    };
    let was_involved = |name| state.service(name).is_some_and(is_involved);
    match change {
        Change::Put(Object::Service(new)) => is_involved(new) || was_involved(&new.name),
        Change::Remove(Kind::Service, name) => was_involved(name),
        _ => true,
    }
}

impl Controller {
    /// Brings every status up to date. Returns false if something has to be tried again.
    async fn pass(&mut self, state: &State) -> bool {
        let (mut writes, mut is_done) = (Vec::new(), true);
        for Decision { service, request, recorded, complaint } in
            self.fleet.decide(&self.policy, state)
        {
            if let Some(complaint) = complaint {
                let uid = request.uid.as_deref();
                is_done &= self.events.warn(&service.name, uid, "NoPoolAddress", &complaint);
            }
            // An earlier balancer's status stays until there is an address to put in its place.
            let has_nothing_to_say =
                recorded.places.is_empty() && request.recorded.ports.is_empty();
            if recorded != request.recorded && !has_nothing_to_say {
                writes.push((service, request, recorded));
            }
        }
        self.released.retain(|name, _| state.service(name).is_some_and(|s| !self.policy.covers(s)));
        for service in state.services().filter(|service| !self.policy.covers(service)) {
            if let Some(request) = service.pool_request.as_deref()
                && !request.recorded.ports.is_empty()
                && self.released.get(&service.name) != Some(&request.recorded)
            {
                writes.push((service, request, Recorded::default()));
            }
        }
        for (service, request, recorded) in writes {
            let (name, title) = (&service.name, service.title());
            match self.writer.write(name, request.uid.as_deref(), &recorded).await {
                Ok(()) if !self.policy.covers(service) => {
                    self.released.insert(name.clone(), request.recorded.clone());
                }
                Ok(()) => info!("{title} now has {}", status::summary(&recorded)),
                Err(error) => {
                    is_done = false;
                    if self.last_error.replace(error.to_string()) != self.last_error {
                        warn!("cannot write the status of {title}: {error}");
                    }
                    // Any other write would fail in the same way, perhaps after a long wait.
                    if !matches!(error, api::ApiError::Refused { code: 400..429, .. }) {
                        sleep(error.retry_after()).await;
                        break;
                    }
                }
            }
        }
        self.last_error.take_if(|_| is_done);
        is_done
    }
}
