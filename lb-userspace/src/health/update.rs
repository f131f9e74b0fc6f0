//! Acts on a change to one backend's record, with probes, timers, observations and log lines.

use std::time::Duration;

use lb_common::Address;
use tokio::time::Instant;
use tracing::{info, warn};

use super::{
    HealthMonitor, Input,
    dial::Probe,
    loss_test,
    record::{Cause, Health},
};
use crate::cluster::{Observation, State};

/// Backends that become unreachable within this time share one sweep.
const SWEEP_DELAY: Duration = Duration::from_millis(50);

impl HealthMonitor {
    /// Applies `change` to a backend's record, and then acts on the result: starts a probe if one
    /// is due, stores the verdict, sets the next timer and reports what has changed.
    pub(super) fn update(
        &mut self,
        state: &State,
        address: Address,
        change: impl FnOnce(&mut Health),
    ) {
        let beside = self.records.get(&address).and_then(|record| record.target.tcp_backend());
        let has_tcp_port_answered =
            beside.and_then(|port| self.records.get(&port)).is_some_and(Health::is_probe_allowed);
        let Some(record) = self.records.get_mut(&address) else { return };
        let now = Instant::now();
        let flags = |r: &Health| {
            [
                r.is_ejected(),
                r.is_unreachable(),
                r.is_degraded(),
                r.is_on_probation(),
                r.has_passed_probe,
            ]
        };
        let [was_ejected, was_unreachable, was_degraded, was_on_probation, had_passed_probe] =
            flags(record);
        let kept = self.kept.get(&address);
        (record.is_kept, record.is_in_doubt) = (kept.is_some(), kept == Some(&true));
        record.has_tcp_port_answered |= has_tcp_port_answered;
        record.outage_size = self.outages.size_of(record.target.service());
        record.node_seen_at =
            record.target.node.as_ref().and_then(|node| match state.is_live_peer(node.as_str()) {
                true => Some(now),
                false => self.nodes_seen_at.get(node).copied(),
            });
        change(record);
        record.set_unwatched(record.is_suspected() && !self.slots.hold(&address));
        let (probe, test) = (record.advance(now), record.degradation.advance(now));
        if !record.is_suspected() {
            self.timers.extend(self.slots.release(&address).map(|next| (now, next)));
        }
        let [is_ejected, is_unreachable, is_degraded, is_on_probation, has_passed_probe] =
            flags(record);
        self.verdicts.set(address, Some(record.verdict()).filter(|&verdict| verdict != 0));
        let timers = [
            record.next_step(now),
            record.degradation.next_step(),
            record.degradation.probation_until,
        ];
        self.timers.extend(timers.into_iter().flatten().min().map(|due| (due, address)));

        if is_unreachable && !was_unreachable {
            self.outages.add(record, now);
        } else if was_unreachable && !is_unreachable {
            self.outages.remove(&address);
        }
        // A network policy may be all that has silenced another Service's backend on the same node,
        // so that backend starts no further sweep.
        let is_a_lead = record.is_probe_allowed()
            || record.ejection().is_some_and(|(cause, _)| cause != Cause::SameNode);
        // The backends that stand in for a degraded one may be worse, so they are probed too.
        if is_unreachable && !was_unreachable && is_a_lead
            || is_degraded && !was_degraded && record.target.must_answer()
        {
            self.failed.insert(address);
            self.sweep_at.get_or_insert(now + SWEEP_DELAY);
        }
        if test {
            let (target, permits) = (record.target.clone(), self.other_permits.clone());
            self.probes.spawn(async move {
                let _permits = permits.acquire_many(loss_test::PROBES).await;
                Input::LossTested(address, loss_test::run(&target).await)
            });
        }
        probe.into_iter().for_each(|probe| self.start(probe));

        if was_ejected && !is_ejected {
            self.slots.forget_unanswered(&address);
        }
        if is_ejected != was_ejected {
            self.observations.push(Observation::Ejected(address, is_ejected));
        }
        if is_degraded != was_degraded {
            self.observations.push(Observation::Degraded(address, is_degraded));
        }
        if is_on_probation != was_on_probation {
            self.observations.push(Observation::OnProbation(address, is_on_probation));
        }
        if has_passed_probe != had_passed_probe {
            self.observations.push(Observation::PassedProbe(address, has_passed_probe));
        }
        if is_ejected != was_ejected || !is_ejected && is_degraded != was_degraded {
            let verdict = if is_ejected { "out" } else { "degraded" };
            match self.diagnosis(&address) {
                Some(diagnosis) => warn!("backend {address} is {verdict}: {}", diagnosis.message),
                None => info!("backend {address} is back"),
            }
        }
    }

    fn start(&mut self, probe: Probe) {
        let permits =
            if probe.is_urgent { &self.urgent_permits } else { &self.other_permits }.clone();
        self.slots.report_replies(&probe.target.address);
        self.probes_sent += 1;
        self.probes.spawn(async move {
            let _permit = permits.acquire().await;
            Input::Probed(probe.target.address, probe.number, probe.send().await)
        });
    }
}
