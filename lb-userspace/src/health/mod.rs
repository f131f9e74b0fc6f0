//! Backend health: takes failing backends out of use (ejects them), and returns them when they
//! recover.
//!
//! The kernel programs report when clients fail or succeed, and `evidence` says what that proves. A
//! failure only makes the backend a suspect, and a probe then decides. [`HealthMonitor`] does the
//! I/O and keeps the timers. `record` and `degradation` are the state machines of one backend, and
//! `update` acts on their changes. `dial` sends one probe, and `loss_test` a series. `readiness`
//! says when this node's pods need probes without a failure. `sweep` and `outages` treat
//! unreachable backends as a group.

mod changes;
mod degradation;
mod diagnosis;
mod dial;
mod dns;
mod evidence;
mod http;
mod loss_test;
mod outages;
mod readiness;
mod record;
mod silence;
mod slots;
mod sweep;
mod targets;
mod update;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::Arc,
    time::Duration,
};

use changes::Changes;
pub use diagnosis::Diagnosis;
use dial::Finding;
pub use dial::{Reply, dial};
use lb_common::{Address, HealthEvent, HealthEventKind};
use outages::Outages;
use readiness::{Readiness, Source};
use record::Health;
use slots::Slots;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tracing::debug;

use crate::{
    cluster::{Name, Observation, State},
    datapath::{Datapath, PinnedStore, Ring},
    plan::{Check, Planner, Target},
    source::Update,
};

/// The limits bound the agent's sockets. Urgent probes have a limit of their own, so that they
/// never wait behind the others. It is lower because each of them can have several sockets open.
const MAX_URGENT_PROBES: usize = 64;
const MAX_OTHER_PROBES: usize = 256;
/// Finding a backend's probe target reads every slice, so events that are not failures are
/// collected for this long and looked up together.
const LOOKUP_DELAY: Duration = Duration::from_millis(200);

/// Doubles `first` for each earlier time, up to `longest`.
fn backoff(first: Duration, times: u32, longest: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(times)).min(longest)
}

enum Input {
    Event(HealthEvent),
    /// The number is that of the [`dial::Probe`].
    Probed(Address, u32, Finding),
    LossTested(Address, (loss_test::Loss, u64)),
}

pub struct HealthMonitor {
    events: Ring<HealthEvent>,
    slots: Slots,
    /// What has arrived since the last call of [`Self::observations`].
    inputs: Vec<Input>,
    /// The verdict of each address, kept in a pinned map so that it survives a restart of the
    /// agent.
    verdicts: PinnedStore<Address, u32>,
    /// The previous agent's verdicts that have not been matched with an endpoint yet.
    inherited: BTreeMap<Address, u32>,
    /// The events of backends whose probe target has not been looked up yet.
    unresolved: Vec<HealthEvent>,
    /// The TCP ports to probe because a UDP port of the same remote pod has just given its first
    /// answer.
    to_introduce: BTreeSet<Address>,
    lookup_at: Option<Instant>,
    /// What has changed since the records were last pruned.
    changes: Changes,
    prune_at: Option<Instant>,
    /// The backends that have had events, but have no probe target.
    unprobed: BTreeSet<Address>,
    on_lost_nodes: BTreeSet<Address>,
    /// See [`Planner::kept_backends`].
    kept: BTreeMap<Address, bool>,
    source: Source,
    readiness: (Readiness, Option<Instant>),
    /// When to find out again which of this node's pods need routine probes.
    routine_at: Option<Instant>,
    records: BTreeMap<Address, Health>,
    outages: Outages,
    /// When a backend on each node has last answered a client or a probe.
    nodes_seen_at: BTreeMap<Name, Instant>,
    /// The backends whose neighbours are to be probed at `sweep_at`.
    failed: BTreeSet<Address>,
    sweep_at: Option<Instant>,
    timers: BTreeSet<(Instant, Address)>,
    probes: JoinSet<Input>,
    urgent_permits: Arc<Semaphore>,
    other_permits: Arc<Semaphore>,
    observations: Vec<Observation>,
    pub probes_sent: u64,
}

impl HealthMonitor {
    pub fn new(datapath: &mut Datapath, has_api_server: bool) -> anyhow::Result<Self> {
        let verdicts = datapath.probe_verdicts()?;
        Ok(Self {
            events: datapath.health_events()?,
            slots: Slots::new(datapath.watch_slots()?),
            inputs: Vec::new(),
            inherited: verdicts.entries().clone(),
            verdicts,
            unresolved: Vec::new(),
            to_introduce: BTreeSet::new(),
            lookup_at: None,
            changes: Changes::default(),
            prune_at: None,
            unprobed: BTreeSet::new(),
            on_lost_nodes: BTreeSet::new(),
            kept: BTreeMap::new(),
            source: Source::new(has_api_server, Instant::now()),
            readiness: (Readiness::Reported, None),
            routine_at: None,
            records: BTreeMap::new(),
            outages: Outages::default(),
            nodes_seen_at: BTreeMap::new(),
            failed: BTreeSet::new(),
            sweep_at: None,
            timers: BTreeSet::new(),
            probes: JoinSet::new(),
            urgent_permits: Arc::new(Semaphore::new(MAX_URGENT_PROBES)),
            other_permits: Arc::new(Semaphore::new(MAX_OTHER_PROBES)),
            observations: Vec::new(),
            probes_sent: 0,
        })
    }

    /// Waits until [`Self::observations`] may have something new. It is safe to cancel.
    pub async fn wait(&mut self) -> io::Result<()> {
        let timers = [
            self.timers.first().map(|&(due, _)| due),
            self.lookup_at,
            self.prune_at,
            self.readiness.1,
            self.routine_at,
            self.sweep_at,
            self.slots.next_poll,
            self.outages.next_trial(),
        ];
        let due = timers.into_iter().flatten().min();
        tokio::select! {
            // Clients' successes come first, since they may overrule a probe that has just ended.
            biased;
            events = self.events.next() => self.inputs.extend(events?.into_iter().map(Input::Event)),
            Some(Ok(input)) = self.probes.join_next() => self.inputs.push(input),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
        }
        self.inputs.extend(std::iter::from_fn(|| self.probes.try_join_next()).flatten());
        Ok(())
    }

    /// Call it for each update from the source, which shows whether the API server can be reached.
    pub fn note_update(&mut self, update: &Update) {
        self.source.note(update, Instant::now());
    }

    /// Says why the backend is ejected or degraded, if it is.
    pub fn diagnosis(&self, backend: &Address) -> Option<Diagnosis> {
        let record = self.records.get(backend)?;
        let ejection = record
            .ejection()
            .map(|(cause, failure)| Diagnosis::of_ejection(&record.target, cause, failure));
        ejection.or_else(|| record.degradation.symptom().map(Diagnosis::of_degradation))
    }

    pub fn observations(&mut self, planner: &Planner, state: &State) -> Vec<Observation> {
        // A success that was read only after a probe's start would seem newer than that probe.
        self.inputs.extend(self.events.take_ready().into_iter().map(Input::Event));
        for input in std::mem::take(&mut self.inputs) {
            match input {
                Input::Event(event) => self.handle_event(state, event),
                Input::Probed(address, number, finding) => {
                    self.handle_finding(state, address, number, finding)
                }
                Input::LossTested(address, (loss, probes)) => {
                    self.probes_sent += probes;
                    self.update(state, address, |record| {
                        let must_answer = record.target.must_answer();
                        record.degradation.test_ended(loss, must_answer, Instant::now());
                    });
                }
            }
        }
        let now = Instant::now();
        let is_due = |timer: &mut Option<Instant>| timer.take_if(|due| *due <= now).is_some();
        if is_due(&mut self.prune_at) {
            self.prune(planner, state);
        }
        self.follow_readiness(state, now);
        if is_due(&mut self.routine_at) {
            self.choose_routine(planner, state);
        }
        for backend in self.slots.poll(now) {
            self.handle_event(state, HealthEvent { backend, kind: HealthEventKind::Silent as u32 });
        }
        if is_due(&mut self.lookup_at) {
            let events = std::mem::take(&mut self.unresolved);
            let tcp_ports = std::mem::take(&mut self.to_introduce);
            let backends = events.iter().map(|event| event.backend).chain(tcp_ports.clone());
            self.look_up(planner, state, backends.collect());
            tcp_ports.into_iter().for_each(|port| self.update(state, port, Health::introduce));
            events.into_iter().for_each(|event| self.handle_event(state, event));
        }
        if is_due(&mut self.sweep_at) {
            self.sweep(planner, state, now);
        }
        for backend in self.outages.take_trials(now) {
            self.update(state, backend, Health::expire);
        }
        while let Some(&(due, address)) = self.timers.first()
            && due <= now
        {
            self.timers.pop_first();
            self.update(state, address, |_| {});
        }
        std::mem::take(&mut self.observations)
    }

    fn sweep(&mut self, planner: &Planner, state: &State, now: Instant) {
        let failed = std::mem::take(&mut self.failed);
        let found = sweep::neighbours(planner, state, &self.records, &failed, now);
        let stand_ins = sweep::stand_ins(planner, state, &self.records, &failed);
        self.look_up(planner, state, found.keys().chain(&stand_ins).copied().collect());
        for (backend, cause) in found {
            self.update(state, backend, |record| record.sweep(cause));
        }
        for backend in stand_ins {
            self.update(state, backend, |record| record.degradation.load_has_risen());
        }
    }

    fn handle_event(&mut self, state: &State, event: HealthEvent) {
        use HealthEventKind::{Answered, Requested, Served};
        let (now, backend) = (Instant::now(), event.backend);
        let Some(kind) = event.kind().filter(|_| !self.unprobed.contains(&backend)) else { return };
        let Some(record) = self.records.get(&backend) else {
            let due = if matches!(kind, Answered | Served | Requested) {
                now + LOOKUP_DELAY
            } else {
                now
            };
            self.lookup_at = Some(self.lookup_at.map_or(due, |earlier| earlier.min(due)));
            return self.unresolved.push(event);
        };
        if kind == Requested && record.target.check == Check::Dns {
            return self.slots.time_requests(backend, now);
        }
        if matches!(kind, Answered | Served) {
            self.nodes_seen_at.extend(record.target.node.clone().map(|node| (node, now)));
        }
        let Target { is_local, check, .. } = record.target;
        if kind == Answered
            && !record.has_answered
            && !is_local
            && check == Check::Plain
            && let Some(tcp_port) = record.target.tcp_backend()
        {
            self.to_introduce.insert(tcp_port);
            self.lookup_at.get_or_insert(now + LOOKUP_DELAY);
        }
        let (was_out, mut has_overruled) = (record.is_ejected() || record.expiries > 0, false);
        self.update(state, backend, |record| has_overruled = evidence::weigh(record, kind, now));
        if was_out && has_overruled {
            self.end_outage_around(state, backend);
        }
    }

    fn handle_finding(&mut self, state: &State, address: Address, number: u32, finding: Finding) {
        debug!("probed {address}: {finding:?}");
        let (Some(record), now) = (self.records.get(&address), Instant::now()) else { return };
        if matches!(finding.reply, Reply::Answers | Reply::Hangs | Reply::Fails) {
            self.nodes_seen_at.extend(record.target.node.clone().map(|node| (node, now)));
        }
        let was_unreachable = record.is_unreachable();
        self.update(state, address, |record| record.probe_ended(number, finding, now));
        if was_unreachable {
            self.end_outage_around(state, address);
        }
    }

    /// Once one unreachable backend is back, those of its Service and its node are probed at once.
    /// If clients reach it but probes do not, the Service's other backends return to use without a
    /// probe.
    fn end_outage_around(&mut self, state: &State, backend: Address) {
        let Some(record) = self.records.get(&backend).filter(|record| !record.is_ejected()) else {
            return;
        };
        let (back, is_probe_blocked) = (record.target.clone(), record.is_probe_blocked());
        for other in Vec::from_iter(self.outages.backends()) {
            let Some(target) = self.records.get(&other).map(|record| &record.target) else {
                continue;
            };
            let is_same_service = target.service() == back.service();
            if is_same_service && is_probe_blocked {
                self.update(state, other, Health::expire);
            } else if is_same_service || target.node.is_some() && target.node == back.node {
                self.update(state, other, Health::recheck);
            }
        }
    }
}
