//! Sends the decisions of the socket hooks and of nftables to `nearside trace`. Tracing is switched
//! off in the kernel while no one listens.

use std::{collections::HashMap, ffi::CStr, time::Duration};

use aya::maps::{Array, MapData};
use futures::future::select_all;
use jiff::Timestamp;
use lb_common::{Address, Counter, PickMethod, Scope, Tag, TraceEvent, Tracing};
use tokio::time::{Instant, sleep_until};

use super::pod_names::PodNames;
use crate::{
    admin::control::{Responder, ServiceName, Subject, TraceLine},
    cluster::State,
    datapath::{Ring, Table, TableTraceEvent},
    plan::{Entry, Planner},
    reconcile::{Reconciler, Translations},
};

/// Reads are spaced out, so that a flood of events takes a bounded share of the agent's time.
const READ_INTERVAL: Duration = Duration::from_millis(50);

struct Listener {
    answers: Responder,
    only: Option<Subject>,
    /// How many decisions the listener has missed and has not yet been told about.
    lost: u64,
}

pub struct Tracer {
    ring: Ring<TraceEvent>,
    switch: Array<MapData, Tracing>,
    pods: PodNames,
    listeners: Vec<Listener>,
    /// How many events the hooks and nftables had lost in all, at the last read.
    lost_by_hooks: u32,
    lost_by_table: u64,
    next_read: Instant,
}

impl Tracer {
    pub fn new(
        (ring, switch): (Ring<TraceEvent>, Array<MapData, Tracing>),
        pods: PodNames,
    ) -> Self {
        Self {
            ring,
            switch,
            pods,
            listeners: Vec::new(),
            lost_by_hooks: 0,
            lost_by_table: 0,
            next_read: Instant::now(),
        }
    }

    pub fn add(&mut self, answers: Responder, only: Option<Subject>, reconciler: &mut Reconciler) {
        if self.listeners.is_empty()
            && let Err(error) = self.switch_to(true, reconciler)
        {
            answers.send(Err::<(), _>(format!("cannot turn tracing on: {error}")));
            return;
        }
        answers.send(Ok(()));
        self.listeners.push(Listener { answers, only, lost: 0 });
    }

    fn switch_to(&mut self, is_on: bool, reconciler: &mut Reconciler) -> anyhow::Result<()> {
        // Events from an earlier trace may be left in the ring.
        self.ring.take_ready();
        self.lost_by_hooks = 0;
        self.switch.set(0, Tracing { is_on: is_on.into(), lost: 0 }, 0)?;
        if let Some(Translations { table, .. }) = &mut reconciler.translations {
            self.lost_by_table = table.lost_decisions()?;
            table.set_tracing(is_on)?;
        }
        Ok(())
    }

    /// Returns the hooks' decisions once it is time to call [`Self::send`]. Safe to cancel.
    pub async fn wait(&mut self) -> Vec<TraceEvent> {
        if self.listeners.is_empty() {
            return std::future::pending().await;
        }
        sleep_until(self.next_read).await;
        let departures =
            self.listeners.iter().map(|listener| Box::pin(listener.answers.abandoned()));
        tokio::select! {
            Ok(decisions) = self.ring.next() => decisions,
            _ = select_all(departures) => Vec::new(),
            // nftables sends no events, so its decisions are polled.
            () = sleep_until(self.next_read + READ_INTERVAL) => Vec::new(),
        }
    }

    pub fn send(
        &mut self,
        decisions: &[TraceEvent],
        planner: &Planner,
        state: &State,
        reconciler: &mut Reconciler,
    ) {
        self.listeners.retain(|listener| !listener.answers.is_abandoned());
        if self.listeners.is_empty() {
            // If this fails, the kernel only goes on filling buffers of a fixed size.
            let _ = self.switch_to(false, reconciler);
            return;
        }
        let lost = self.switch.get(&0, 0).map_or(self.lost_by_hooks, |tracing| tracing.lost);
        let mut newly_lost =
            u64::from(lost.wrapping_sub(std::mem::replace(&mut self.lost_by_hooks, lost)));
        let mut all = Vec::new();
        if let Some(translations) = &reconciler.translations {
            let found = translations.table.take_decisions().unwrap_or_default();
            all.extend(found.iter().map(|decision| Decision::of_packet(decision, translations)));
            let lost = translations.table.lost_decisions().unwrap_or(self.lost_by_table);
            newly_lost += lost.saturating_sub(std::mem::replace(&mut self.lost_by_table, lost));
        }
        all.extend(decisions.iter().map(Decision::of_socket));
        let (mut entries, time) = (HashMap::new(), Timestamp::now());
        for seen in &all {
            let entry = entries
                .entry(seen.frontend)
                .or_insert_with(|| planner.entry(state, &seen.frontend));
            let traced = seen.describe(entry.as_ref(), &self.pods, time);
            let ends = [seen.client, Some(seen.frontend), seen.backend];
            let is_meant =
                |only: &Subject| only.covers(traced.service.as_ref(), ends.iter().flatten());
            for listener in
                self.listeners.iter_mut().filter(|l| l.only.as_ref().is_none_or(is_meant))
            {
                listener.lost += seen.count * u64::from(!listener.answers.send(Ok(&traced)));
            }
        }
        for Listener { answers, lost, .. } in &mut self.listeners {
            *lost += newly_lost;
            let (outcome, cause) = ("lost".into(), "too_many".into());
            if *lost > 0
                && answers.send(Ok(TraceLine {
                    time,
                    outcome,
                    cause,
                    count: *lost,
                    ..TraceLine::default()
                }))
            {
                *lost = 0;
            }
        }
        self.next_read = Instant::now() + READ_INTERVAL;
    }
}

/// What the socket path or the packet path has done with a new connection.
struct Decision<'a> {
    client: Option<Address>,
    /// The id and the name of the process that has called a hook.
    process: Option<(u32, &'a [u8; 16])>,
    /// The cookie of that process's network namespace.
    namespace: Option<u64>,
    frontend: Address,
    backend: Option<Address>,
    /// The outcome and its cause, joined by an underscore, as in `refused_no_backend`.
    event: &'static str,
    count: u64,
}

fn sent(is_by_affinity: bool) -> &'static str {
    if is_by_affinity { "sent_affinity" } else { "sent_random" }
}

impl<'a> Decision<'a> {
    fn of_socket(decision: &'a TraceEvent) -> Self {
        let failure = Counter::ALL.get(decision.outcome as usize).map(|event| event.name());
        Self {
            client: None,
            process: Some((decision.process, &decision.command)),
            namespace: Some(decision.namespace),
            frontend: decision.frontend,
            backend: failure.is_none().then_some(decision.backend),
            event: failure.unwrap_or(sent(decision.outcome == PickMethod::ByAffinity as u32)),
            count: 1,
        }
    }

    fn of_packet(decision: &TableTraceEvent, translations: &Translations<Table>) -> Self {
        let TableTraceEvent { client, frontend, tag, packets } = *decision;
        let scope = if tag.0 & Tag::OUTSIDE_SET == 0 { Scope::Inside } else { Scope::Outside };
        Self {
            client: Some(client),
            process: None,
            namespace: None,
            frontend: frontend.with_scope(scope),
            backend: translations.backend_with(tag.target()),
            event: decision.failure().unwrap_or(sent(tag.0 & Tag::BY_AFFINITY != 0)),
            count: packets,
        }
    }

    fn describe(&self, entry: Option<&Entry>, pods: &PodNames, time: Timestamp) -> TraceLine {
        let chosen = entry.map(|entry| &entry.selection).zip(self.backend).and_then(
            |(selection, backend)| {
                let index =
                    selection.backends.binary_search_by_key(&backend, |b| b.address).ok()?;
                Some((selection.backends[index].tier, selection.backends[index].node))
            },
        );
        let (outcome, cause) = self.event.split_once('_').unwrap_or_default();
        let is_hashed = entry.is_some_and(|entry| !entry.selection.balance.is_random());
        let cause = if is_hashed && cause == "random" { "client_hash" } else { cause };
        let command = self.process.and_then(|(_, name)| CStr::from_bytes_until_nul(name).ok());
        let pod_at = |end: Option<Address>| pods.at(end?.ip_addr());
        TraceLine {
            outcome: outcome.into(),
            cause: cause.into(),
            client: self.client.map(|client| client.socket_addr()),
            process: self.process.map(|(number, _)| number),
            command: command.map(|name| name.to_string_lossy().into()),
            pod: pod_at(self.client).or_else(|| pods.in_namespace(self.namespace?)),
            frontend: Some(self.frontend.socket_addr()),
            protocol: Some(self.frontend.protocol_name().into()),
            service: entry.map(|entry| ServiceName::new(entry.service, entry.port)),
            backend: self.backend.map(|backend| backend.socket_addr()),
            backend_pod: pod_at(self.backend),
            tier: chosen.and_then(|(tier, _)| tier).map(ToString::to_string),
            node: chosen.and_then(|(_, node)| node).map(Into::into),
            time,
            count: self.count,
        }
    }
}
