//! Passes the programs' decisions to `nearside trace`, and keeps them quiet while nobody listens.

use std::{collections::HashMap, ffi::CStr, time::Duration};

use aya::maps::{Array, MapData};
use futures::future::select_all;
use jiff::Timestamp;
use lb_common::{Address, Decision, Event, Tracing};
use tokio::time::{Instant, sleep_until};

use crate::{
    cluster::State,
    control::{Answers, Traced},
    datapath::Ring,
    plan::Planner,
};

/// Between two reads, so that a flood costs a bounded share of the agent's time.
const REST: Duration = Duration::from_millis(50);

struct Listener {
    answers: Answers,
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

    pub fn add(&mut self, answers: Answers) {
        if self.listeners.is_empty() {
            self.ring.discard();
            self.lost_in_kernel = 0;
            if let Err(error) = self.switch.set(0, Tracing { is_on: 1, lost: 0 }, 0) {
                answers.send(Err::<(), _>(format!("cannot turn tracing on: {error}")));
                return;
            }
        }
        answers.send(Ok(()));
        self.listeners.push(Listener { answers, lost: 0 });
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
        let (mut routes, time) = (HashMap::new(), Timestamp::now());
        for decision in decisions {
            let route = routes.entry((decision.frontend, decision.backend));
            let route = route.or_insert_with(|| describe_route(decision, planner, state));
            let traced = describe(decision, Traced { time, count: 1, ..route.clone() });
            for listener in &mut self.listeners {
                listener.lost += u64::from(!listener.answers.send(Ok(&traced)));
            }
        }
        for Listener { answers, lost } in &mut self.listeners {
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

fn describe_route(
    Decision { frontend, backend, .. }: &Decision,
    planner: &Planner,
    state: &State,
) -> Traced {
    let entry = planner.entry(state, frontend).filter(|_| backend.port != 0);
    let chosen = entry.as_ref().and_then(|entry| {
        Some((
            entry.selection.tier,
            entry.selection.backends.iter().find(|b| b.address == *backend)?.node,
        ))
    });
    Traced {
        frontend: Some(frontend.socket_addr()),
        protocol: Some(frontend.protocol_name().into()),
        service: planner.owner(state, frontend).as_ref().map(Into::into),
        backend: (backend.port != 0).then(|| backend.socket_addr()),
        tier: chosen.and_then(|(tier, _)| tier).map(ToString::to_string),
        node: chosen.and_then(|(_, node)| node).map(Into::into),
        ..Traced::default()
    }
}

fn describe(decision: &Decision, route: Traced) -> Traced {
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
        ..route
    }
}
