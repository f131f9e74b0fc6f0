//! Applies a probe's result to the backend's record.

use tokio::time::Instant;

use super::{
    Cause, Errand, Health, MAX_COOLDOWN, MAX_PROBE_TIMEOUT, PROBE_INTERVAL, Phase, Running, Vetoes,
};
use crate::{
    health::{
        backoff,
        dial::{Depth, Finding, Layer, PROBE_TIMEOUT, Reply},
    },
    plan::Check,
};

impl Health {
    /// `number` is the [`Probe::number`](crate::health::dial::Probe::number) of the probe that has
    /// ended.
    pub fn probe_ended(&mut self, number: u32, finding: Finding, now: Instant) {
        let Some(running) = self.running.take_if(|_| number == self.probes) else { return };
        self.last_probe_ended_at = Some(now);
        if let Phase::Suspected { cause, .. } = self.phase
            && running.depth != self.depth_for(Some(cause), None)
            && running.depth != Depth::Full
            && finding.has_passed()
        {
            // The suspicion arose while a probe was running that could not settle it.
            self.proven =
                self.proven.max((finding.reply == Reply::Answers).then_some(Layer::Transport));
            return;
        }
        // A routine probe that the server may have ignored must not delay the next client's
        // failure.
        let is_routine = self.phase == Phase::Healthy && running.errand.is_none();
        let is_ignored = finding.reply == Reply::Hangs && self.may_be_ignored(finding);
        if self.is_suspected() || !(finding.has_passed() || is_routine && is_ignored) {
            self.cooldown_until =
                Some(now + backoff(PROBE_INTERVAL, self.unanswered_datagrams, MAX_COOLDOWN));
        }
        if finding.has_passed() {
            self.pass(finding, running, now);
        } else if running.reached >= Some(finding.layer()) && finding.reply != Reply::Unknown {
            self.failure = None;
            self.veto(finding);
        } else if finding.reply != Reply::Unknown {
            self.fail(finding, running, now);
        }
    }

    fn pass(&mut self, finding: Finding, running: Running, now: Instant) {
        // A handshake does not show that the server has stopped ignoring the probe's request.
        if running.depth != Depth::Reach || self.is_shallow() || self.proven.is_none() {
            self.vetoes = Vetoes::default();
        }
        self.vetoes.of_transport = 0;
        if finding.reply != Reply::Answers {
            self.unanswered_datagrams = self.unanswered_datagrams.saturating_add(1);
        } else {
            self.proven = self.proven.max(Some(finding.layer()));
        }
        if finding.reply == Reply::Answers && finding.layer() == Layer::Application {
            let needed = (2 * (now - running.since)).min(MAX_PROBE_TIMEOUT);
            self.slow_timeout = (needed > PROBE_TIMEOUT).then_some(needed);
            // The probe may have waited for the server to wake, so a second one measures its speed.
            if self.slow_timeout.is_some() && running.is_for_a_suspect {
                self.errand = Some(Errand::Recheck);
            }
        }
        (self.phase, self.failure, self.expiries) = (Phase::Healthy, None, 0);
        self.has_passed_probe = self.requires_probe;
    }

    fn fail(&mut self, finding: Finding, running: Running, now: Instant) {
        (self.failure, self.has_passed_probe) = (Some(finding), false);
        if finding.layer() == Layer::Application && self.phase != Phase::Healthy {
            self.double_timeout();
        }
        if self.phase != Phase::Healthy || self.vetoes.against(finding, self.target.check) > 0 {
            return;
        }
        let cause = match running.errand {
            // If the node answers, or the pod refuses, a network policy is the likelier
            // explanation.
            Some(Errand::Sweep(cause)) => Some(cause).filter(|_| {
                self.is_probe_allowed()
                    || finding.is_unreachable() && self.node_seen_at < Some(running.since)
            }),
            _ if self.routine_interval.is_none() => None,
            _ if self.may_be_ignored(finding) => Some(Cause::Routine)
                .filter(|_| self.target.check == Check::Http && self.expiries == 0),
            _ => Some(Cause::Routine),
        };
        if let Some(cause) = cause {
            self.phase = Phase::Suspected { since: now, cause };
            // An unanswered probe has tried several times already, but a bad answer must be
            // confirmed by a second probe.
            self.failure.take_if(|failure| failure.reply == Reply::Fails);
        }
    }
}
