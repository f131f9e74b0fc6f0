//! Backend health: takes failing backends out of use (ejects them), and returns them when they
//! recover.
//!
//! The kernel programs report when a client's connection to a backend fails or succeeds. A failure
//! only makes the backend a suspect, and a probe then decides. [`HealthMonitor`] does the I/O and
//! keeps the timers, `record` holds the state machine of one address, and `dial` sends one probe.

mod dial;
mod record;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use dial::Outcome;
pub use dial::{Reply, dial};
use lb_common::{Address, HealthEvent, HealthEventKind};
use record::Health;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tracing::{debug, info, warn};

use crate::{
    cluster::{Observation, State},
    datapath::{PinnedStore, Ring},
    plan::{Planner, Target},
};

/// The limit applies separately to urgent probes and to routine ones, so that urgent probes never
/// wait behind the others. A probe is urgent if its backend is local or is a suspect.
const MAX_CONCURRENT_PROBES: usize = 256;
/// Finding a backend's probe target reads every slice, so events that are not failures are
/// collected for this long and looked up together.
const LOOKUP_DELAY: Duration = Duration::from_millis(200);
/// How long after a change of the cluster state the backends that have gone are forgotten.
const PRUNE_DELAY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Backend {
    /// The address to probe for this backend, or `None` if the backend is not probed.
    target: Option<Target>,
    /// Whether any client has ever got an answer from this backend.
    has_answered: bool,
}

pub struct HealthMonitor {
    events: Ring<HealthEvent>,
    /// The verdict of each address, kept in a pinned map so that it survives a restart of the
    /// agent.
    verdicts: PinnedStore<Address, u32>,
    /// The previous agent's verdicts that have not been matched with an endpoint yet.
    inherited: BTreeMap<Address, u32>,
    /// The events of backends whose probe target has not been looked up yet.
    unresolved: Vec<HealthEvent>,
    lookup_at: Option<Instant>,
    prune_at: Option<Instant>,
    backends: BTreeMap<Address, Backend>,
    targets_on_lost_nodes: BTreeSet<Target>,
    /// The health of each probed address. Several backends can share one, since a UDP port is
    /// probed through a TCP port of the same endpoint if there is one.
    records: BTreeMap<Address, Health>,
    timers: BTreeSet<(Instant, Address)>,
    probes: JoinSet<(Address, Outcome)>,
    urgent_permits: Arc<Semaphore>,
    routine_permits: Arc<Semaphore>,
    observations: Vec<Observation>,
    pub probes_sent: u64,
}

impl HealthMonitor {
    pub fn new(events: Ring<HealthEvent>, verdicts: PinnedStore<Address, u32>) -> Self {
        Self {
            events,
            inherited: verdicts.entries().clone(),
            verdicts,
            unresolved: Vec::new(),
            lookup_at: None,
            prune_at: None,
            backends: BTreeMap::new(),
            targets_on_lost_nodes: BTreeSet::new(),
            records: BTreeMap::new(),
            timers: BTreeSet::new(),
            probes: JoinSet::new(),
            urgent_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_PROBES)),
            routine_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_PROBES)),
            observations: Vec::new(),
            probes_sent: 0,
        }
    }

    /// Waits until [`Self::observations`] may have something new. It is safe to cancel.
    pub async fn wait(&mut self) -> io::Result<()> {
        let timer = self.timers.first().map(|&(due, _)| due);
        let due = [timer, self.lookup_at, self.prune_at].into_iter().flatten().min();
        tokio::select! {
            events = self.events.next() => events?.into_iter().for_each(|event| self.handle_event(event)),
            Some(Ok((address, outcome))) = self.probes.join_next() => {
                debug!("probed {address}: {outcome:?}");
                self.update(address, |record| record.probe_ended(outcome, Instant::now()));
            }
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
        Ok(())
    }

    /// Updates which backends need probing. Call it whenever the cluster state has changed.
    pub fn follow(&mut self, planner: &Planner, state: &State) {
        if !self.backends.is_empty() || !self.records.is_empty() {
            self.prune_at.get_or_insert_with(|| Instant::now() + PRUNE_DELAY);
        }
        let new = planner.targets_on_lost_nodes(state);
        let old = std::mem::replace(&mut self.targets_on_lost_nodes, new.clone());
        for target in old.difference(&new) {
            self.update(target.address, |r| {
                (r.requires_probe, r.has_passed_probe) = (false, false)
            });
        }
        for &target in new.difference(&old) {
            self.update_target(target, |record| record.requires_probe = true);
        }
    }

    /// Restores the previous agent's verdicts. A verdict for an address that the snapshot lacks is
    /// kept until the full list has arrived.
    pub fn resume(&mut self, planner: &Planner, state: &State, is_full_list: bool) {
        let targets = planner.targets(state, &self.inherited.keys().copied().collect());
        for (address, verdict) in std::mem::take(&mut self.inherited) {
            match targets.get(&address).filter(|target| target.address == address) {
                Some(&target) => {
                    self.backends.entry(address).or_default().target = Some(target);
                    self.update_target(target, |record| record.resume(verdict, Instant::now()));
                }
                None if is_full_list => self.verdicts.set(address, None),
                None => _ = self.inherited.insert(address, verdict),
            }
        }
    }

    pub fn observations(&mut self, planner: &Planner, state: &State) -> Vec<Observation> {
        let now = Instant::now();
        if self.prune_at.take_if(|due| *due <= now).is_some() {
            self.prune(planner, state);
        }
        if self.lookup_at.take_if(|due| *due <= now).is_some() {
            let events = std::mem::take(&mut self.unresolved);
            let targets =
                planner.targets(state, &events.iter().map(|event| event.backend).collect());
            for event in events {
                self.backends.entry(event.backend).or_default().target =
                    targets.get(&event.backend).copied();
                self.handle_event(event);
            }
        }
        while let Some(&(due, address)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.update(address, |_| {});
        }
        std::mem::take(&mut self.observations)
    }

    /// Forgets the backends that no endpoint has any more, and withdraws their ejections.
    fn prune(&mut self, planner: &Planner, state: &State) {
        let targets = planner.targets(state, &self.backends.keys().copied().collect());
        self.backends.retain(|address, backend| {
            backend.target = targets.get(address).copied();
            backend.target.is_some()
        });
        let kept: BTreeSet<_> =
            targets.values().chain(&self.targets_on_lost_nodes).map(|t| t.address).collect();
        let gone = self.records.extract_if(.., |address, _| !kept.contains(address));
        for (address, _) in gone.filter(|(_, record)| record.verdict() != 0) {
            self.observations.extend([
                Observation::Ejected(address, false),
                Observation::PassedProbe(address, false),
            ]);
            self.verdicts.set(address, None);
        }
    }

    fn handle_event(&mut self, event: HealthEvent) {
        let now = Instant::now();
        let Some(backend) = self.backends.get_mut(&event.backend) else {
            let due = if event.kind() == Some(HealthEventKind::Answered) {
                now + LOOKUP_DELAY
            } else {
                now
            };
            self.lookup_at = Some(self.lookup_at.map_or(due, |earlier| earlier.min(due)));
            return self.unresolved.push(event);
        };
        let Some(target) = backend.target else { return };
        if event.kind() == Some(HealthEventKind::Answered) {
            backend.has_answered = true;
            return self.update_target(target, Health::client_succeeded);
        }
        // Some UDP servers, such as collectors of logs or metrics, never answer. Their silence is
        // no failure, and must not cause a stream of empty probe datagrams.
        if target.must_answer()
            || backend.has_answered
            || event.kind() == Some(HealthEventKind::Refused)
        {
            self.update_target(target, |record| record.client_failed(now));
        }
    }

    fn update_target(&mut self, target: Target, change: impl FnOnce(&mut Health)) {
        self.records.entry(target.address).or_default().target = target;
        self.update(target.address, change);
    }

    /// Applies `change` to an address's record, and then acts on the result: starts a probe if one
    /// is due, stores the verdict, sets the next timer and reports any ejection.
    fn update(&mut self, address: Address, change: impl FnOnce(&mut Health)) {
        let Some(record) = self.records.get_mut(&address) else { return };
        let (was_ejected, had_passed_probe) = (record.is_ejected(), record.has_passed_probe);
        change(record);
        let now = Instant::now();
        if record.advance(now) {
            let target = record.target;
            let permits = match target.is_local || record.is_suspected() {
                true => self.urgent_permits.clone(),
                false => self.routine_permits.clone(),
            };
            self.probes_sent += 1;
            self.probes.spawn(async move {
                let _permit = permits.acquire().await;
                (address, dial::probe(target).await)
            });
        }
        self.verdicts.set(address, Some(record.verdict()).filter(|&verdict| verdict != 0));
        self.timers.extend(record.next_step(now).map(|due| (due, address)));
        if record.is_ejected() != was_ejected {
            self.observations.push(Observation::Ejected(address, !was_ejected));
            match was_ejected {
                false => warn!("backend {address} is out: clients and a probe have failed"),
                true => info!("backend {address} is back"),
            }
        }
        if record.has_passed_probe != had_passed_probe {
            self.observations.push(Observation::PassedProbe(address, record.has_passed_probe));
        }
    }
}
