//! Backend health: the kernel's signs raise a suspicion, and a probe settles it.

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

/// Of each kind: those that are local or settle a suspicion never wait behind the others.
const PROBES_AT_ONCE: usize = 256;
/// Looking a backend up reads every slice, so what is not urgent waits for company.
const LOOK_UP_AFTER: Duration = Duration::from_millis(200);
const REVIEW_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Backend {
    target: Option<Target>,
    has_answered: bool,
}

pub struct HealthMonitor {
    signs: Ring<HealthEvent>,
    verdicts: PinnedStore<Address, u32>,
    /// An earlier agent's verdicts, until there is a state to place them in.
    inherited: BTreeMap<Address, u32>,
    /// Signs of backends that have not been looked up yet.
    unplaced: Vec<HealthEvent>,
    look_up_at: Option<Instant>,
    review_at: Option<Instant>,
    backends: BTreeMap<Address, Backend>,
    targets_on_lost_nodes: BTreeSet<Target>,
    records: BTreeMap<Address, Health>,
    timers: BTreeSet<(Instant, Address)>,
    probes: JoinSet<(Address, Outcome)>,
    permits: [Arc<Semaphore>; 2],
    observations: Vec<Observation>,
    pub probes_sent: u64,
}

impl HealthMonitor {
    pub fn new(signs: Ring<HealthEvent>, verdicts: PinnedStore<Address, u32>) -> Self {
        Self {
            signs,
            inherited: verdicts.entries().clone(),
            verdicts,
            unplaced: Vec::new(),
            look_up_at: None,
            review_at: None,
            backends: BTreeMap::new(),
            targets_on_lost_nodes: BTreeSet::new(),
            records: BTreeMap::new(),
            timers: BTreeSet::new(),
            probes: JoinSet::new(),
            permits: [(); 2].map(|()| Arc::new(Semaphore::new(PROBES_AT_ONCE))),
            observations: Vec::new(),
            probes_sent: 0,
        }
    }

    /// Returns when [`Self::observations`] may have some. Safe to cancel.
    pub async fn wait(&mut self) -> io::Result<()> {
        let timer = self.timers.first().map(|&(due, _)| due);
        let due = [timer, self.look_up_at, self.review_at].into_iter().flatten().min();
        tokio::select! {
            signs = self.signs.next() => signs?.into_iter().for_each(|sign| self.take(sign)),
            Some(Ok((address, outcome))) = self.probes.join_next() => {
                debug!("probed {address}: {outcome:?}");
                self.update(address, |record| record.probe_ended(outcome, Instant::now()));
            }
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
        Ok(())
    }

    /// Call it when the cluster state has changed.
    pub fn follow(&mut self, planner: &Planner, state: &State) {
        if !self.backends.is_empty() || !self.records.is_empty() {
            self.review_at.get_or_insert_with(|| Instant::now() + REVIEW_AFTER);
        }
        let new = planner.targets_on_lost_nodes(state);
        let old = std::mem::replace(&mut self.targets_on_lost_nodes, new.clone());
        for target in old.difference(&new) {
            self.update(target.address, |r| {
                (r.needs_vouching, r.has_passed_probe) = (false, false)
            });
        }
        for &target in new.difference(&old) {
            self.update_target(target, |record| record.needs_vouching = true);
        }
    }

    /// Takes over an earlier agent's verdicts. What a snapshot lacks waits for the full list.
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
        if self.review_at.take_if(|due| *due <= now).is_some() {
            self.review(planner, state);
        }
        if self.look_up_at.take_if(|due| *due <= now).is_some() {
            let signs = std::mem::take(&mut self.unplaced);
            let targets = planner.targets(state, &signs.iter().map(|sign| sign.backend).collect());
            for sign in signs {
                self.backends.entry(sign.backend).or_default().target =
                    targets.get(&sign.backend).copied();
                self.take(sign);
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

    /// Forgets the backends that have gone.
    fn review(&mut self, planner: &Planner, state: &State) {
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

    fn take(&mut self, sign: HealthEvent) {
        let now = Instant::now();
        let Some(backend) = self.backends.get_mut(&sign.backend) else {
            let due = if sign.kind() == Some(HealthEventKind::Answered) {
                now + LOOK_UP_AFTER
            } else {
                now
            };
            self.look_up_at = Some(self.look_up_at.map_or(due, |earlier| earlier.min(due)));
            return self.unplaced.push(sign);
        };
        let Some(target) = backend.target else { return };
        if sign.kind() == Some(HealthEventKind::Answered) {
            backend.has_answered = true;
            self.update_target(target, Health::client_succeeded);
        // A collector of logs or metrics never answers, and should get no empty datagrams for that.
        } else if target.must_answer()
            || backend.has_answered
            || sign.kind() == Some(HealthEventKind::Refused)
        {
            self.update_target(target, |record| record.client_failed(now));
        }
    }

    fn update_target(&mut self, target: Target, change: impl FnOnce(&mut Health)) {
        self.records.entry(target.address).or_default().target = target;
        self.update(target.address, change);
    }

    /// Changes a record, and does what follows.
    fn update(&mut self, address: Address, change: impl FnOnce(&mut Health)) {
        let Some(record) = self.records.get_mut(&address) else { return };
        let (was_ejected, was_vouched) = (record.ejected_at.is_some(), record.has_passed_probe);
        change(record);
        let now = Instant::now();
        if record.advance(now) {
            let (target, is_urgent) =
                (record.target, record.target.is_local || record.is_suspected());
            let permits = self.permits[usize::from(is_urgent)].clone();
            self.probes_sent += 1;
            self.probes.spawn(async move {
                let _permit = permits.acquire().await;
                (address, dial::probe(target).await)
            });
        }
        self.verdicts.set(address, Some(record.verdict()).filter(|&verdict| verdict != 0));
        self.timers.extend(record.next_step(now).map(|due| (due, address)));
        if record.ejected_at.is_some() != was_ejected {
            self.observations.push(Observation::Ejected(address, !was_ejected));
            match was_ejected {
                false => warn!("backend {address} is out: clients and a probe have failed"),
                true => info!("backend {address} is back"),
            }
        }
        if record.has_passed_probe != was_vouched {
            self.observations.push(Observation::PassedProbe(address, record.has_passed_probe));
        }
    }
}
