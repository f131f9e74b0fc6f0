//! Passes the programs' decisions to `nearside trace`, and keeps them quiet while nobody listens.

use std::{collections::HashMap, ffi::CStr, time::Duration};

use aya::maps::{Array, MapData};
use futures::future::select_all;
use jiff::Timestamp;
use lb_common::{Address, Decision, Event, Tracing};
use tokio::time::{Instant, sleep_until};

use crate::{
    cluster::State,
    control::{Answers, ServiceName, Subject, Traced},
    datapath::Ring,
    plan::{Entry, Planner},
};

/// Between two reads, so that a flood costs a bounded share of the agent's time.
const REST: Duration = Duration::from_millis(50);

struct Listener {
    answers: Answers,
    only: Option<Subject>,
    /// Decisions that it has not been told of.
    lost: u64,
}

pub struct Tracer {
    ring: Ring<Decision>,
    switch: Array<MapData, Tracing>,
    listeners: Vec<Listener>,
    lost_in_kernel: u32,
    rested_at: Instant,
}

impl Tracer {
    pub fn new((ring, switch): (Ring<Decision>, Array<MapData, Tracing>)) -> Self {
        Self { ring, switch, listeners: Vec::new(), lost_in_kernel: 0, rested_at: Instant::now() }
    }

    pub fn add(&mut self, answers: Answers, only: Option<Subject>) {
        if self.listeners.is_empty() {
            self.ring.discard();
            self.lost_in_kernel = 0;
            if let Err(error) = self.switch.set(0, Tracing { is_on: 1, lost: 0 }, 0) {
                answers.send(Err::<(), _>(format!("cannot turn tracing on: {error}")));
                return;
            }
        }
        answers.send(Ok(()));
        self.listeners.push(Listener { answers, only, lost: 0 });
    }

    /// Returns decisions for [`Self::tell`], or none if a listener has left. Safe to cancel.
    pub async fn wait(&mut self) -> Vec<Decision> {
        if self.listeners.is_empty() {
            return std::future::pending().await;
        }
        sleep_until(self.rested_at).await;
        let departures =
            self.listeners.iter().map(|listener| Box::pin(listener.answers.abandoned()));
        tokio::select! {
            Ok(decisions) = self.ring.next() => decisions,
            _ = select_all(departures) => Vec::new(),
        }
    }

    pub fn tell(&mut self, decisions: &[Decision], planner: &Planner, state: &State) {
        self.listeners.retain(|listener| !listener.answers.is_abandoned());
        if self.listeners.is_empty() {
            // A failure leaves the programs to fill the ring, and nothing worse.
            let _ = self.switch.set(0, Tracing::default(), 0);
            return;
        }
        let lost = self.switch.get(&0, 0).map_or(self.lost_in_kernel, |tracing| tracing.lost);
        let newly_lost = lost.wrapping_sub(std::mem::replace(&mut self.lost_in_kernel, lost));
        let (mut entries, time) = (HashMap::new(), Timestamp::now());
        for decision @ Decision { client, frontend, backend, .. } in decisions {
            let entry = entries.entry(frontend).or_insert_with(|| planner.entry(state, frontend));
            let traced = describe(decision, entry.as_ref(), time);
            let is_meant =
                |only: &Subject| only.covers(traced.service.as_ref(), [client, frontend, backend]);
            for listener in
                self.listeners.iter_mut().filter(|l| l.only.as_ref().is_none_or(is_meant))
            {
                listener.lost += u64::from(!listener.answers.send(Ok(&traced)));
            }
        }
        for Listener { answers, lost, .. } in &mut self.listeners {
            *lost += u64::from(newly_lost);
            let (outcome, cause) = ("lost".into(), "too_many".into());
            if *lost > 0
                && answers.send(Ok(Traced {
                    time,
                    outcome,
                    cause,
                    count: *lost,
                    ..Traced::default()
                }))
            {
                *lost = 0;
            }
        }
        self.rested_at = Instant::now() + REST;
    }
}

fn describe(decision: &Decision, entry: Option<&Entry>, time: Timestamp) -> Traced {
    let Decision { frontend, backend, .. } = decision;
    let chosen = entry.map(|entry| &entry.selection).and_then(|selection| {
        let index = selection.backends.binary_search_by_key(backend, |b| b.address).ok()?;
        Some((selection.tier, selection.backends[index].node))
    });
    let event = Event::ALL.get(decision.outcome as usize).and_then(|e| e.name().split_once('_'));
    let (outcome, cause) = event.unwrap_or(match decision.outcome {
        Decision::BY_AFFINITY => ("sent", "affinity"),
        _ => ("sent", "random"),
    });
    let is_socket = decision.client == Address::default();
    let command = CStr::from_bytes_until_nul(&decision.command).ok().filter(|_| is_socket);
    Traced {
        outcome: outcome.into(),
        cause: cause.into(),
        client: (!is_socket).then(|| decision.client.socket_addr()),
        process: is_socket.then_some(decision.process),
        command: command.map(|name| name.to_string_lossy().into()),
        frontend: Some(frontend.socket_addr()),
        protocol: Some(frontend.protocol_name().into()),
        service: entry.map(|entry| ServiceName::new(entry.service, entry.port)),
        backend: (backend.port != 0).then(|| backend.socket_addr()),
        tier: chosen.and_then(|(tier, _)| tier).map(ToString::to_string),
        node: chosen.and_then(|(_, node)| node).map(Into::into),
        time,
        count: 1,
    }
}
