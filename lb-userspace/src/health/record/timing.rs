//! Says when a backend is next due to be ejected, restored or probed.

use std::time::Duration;

use tokio::time::Instant;

use super::{Cause, Health, MAX_COOLDOWN, PROBE_INTERVAL, Phase};
use crate::health::{backoff, dial::Layer};

/// How often a backend on an unreachable node is probed while it keeps passing.
const PASSING_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// An ejected backend on another node is probed less and less often, until its Service as a whole
/// gets one probe in this time.
const OUTAGE_PROBE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_PROBE_INTERVAL: Duration = Duration::from_secs(300);
/// How long after a client's failure other clients have to reach a remote backend before it is
/// ejected.
const VETO_WINDOW: Duration = Duration::from_millis(100);
/// A server that does not answer may only be slow. Counted from the suspicion, these two windows
/// give it about 2.4 s from the first request that it left waiting, a client's or a routine
/// probe's.
const VETO_WINDOW_IF_SILENT: Duration = Duration::from_millis(1700);
const VETO_WINDOW_AFTER_SILENT_ROUTINE: Duration = Duration::from_millis(900);
/// The window is longer if an earlier ejection has expired and no probe has passed since.
const VETO_WINDOW_AFTER_EXPIRY: Duration = Duration::from_secs(1);
/// The window is longest if clients keep overruling the probes.
const VETO_WINDOW_IF_DENIED: Duration = Duration::from_secs(10);
/// How long a remote backend first stays ejected if a network policy could explain its failed
/// probes.
pub const EJECTION_TIME: Duration = Duration::from_secs(3);
/// How long a backend first stays ejected if it has never answered a probe that it may simply
/// ignore.
const EJECTION_TIME_IF_PROBE_IGNORED: Duration = Duration::from_secs(30);
/// How long a remote backend first stays ejected if probes are known to be able to reach it.
pub const EJECTION_TIME_IF_PROBE_ALLOWED: Duration = Duration::from_secs(60);
pub const MAX_EJECTION_TIME: Duration = Duration::from_secs(600);

impl Health {
    /// Returns when [`Self::advance`] next has something to do.
    pub fn next_step(&self, now: Instant) -> Option<Instant> {
        let times = [
            self.ejection_starts_at(),
            self.ejection_expires_at(),
            self.stall_counts_at(),
            self.next_probe(now),
        ];
        times.into_iter().flatten().min()
    }

    /// The stalled client gets as long for its answer as it would if no probe had failed before.
    pub(super) fn stall_counts_at(&self) -> Option<Instant> {
        Some(self.stalled_at? + VETO_WINDOW_IF_SILENT)
    }

    pub(super) fn ejection_starts_at(&self) -> Option<Instant> {
        let (Phase::Suspected { since, cause }, Some(failure)) = (self.phase, self.failure) else {
            return None;
        };
        let window = match self.vetoes.against(failure, self.target.check) {
            _ if failure.layer() == Layer::Status => Duration::ZERO,
            // A single veto may come from an answer that was in flight when the backend died.
            2.. => VETO_WINDOW_IF_DENIED,
            _ if failure.layer() == Layer::Application => match cause {
                Cause::Client(_) => VETO_WINDOW_IF_SILENT,
                _ => VETO_WINDOW_AFTER_SILENT_ROUTINE,
            },
            _ if self.target.is_local => Duration::ZERO,
            _ if self.expiries > 0 => VETO_WINDOW_AFTER_EXPIRY,
            _ => VETO_WINDOW,
        };
        Some(since + window)
    }

    /// An unreachable backend whose node shows no sign of life has no expiry of its own. `Outages`
    /// decides when clients try it.
    pub(super) fn ejection_expires_at(&self) -> Option<Instant> {
        let (Phase::Ejected { since, cause }, Some(failure)) = (self.phase, self.failure) else {
            return None;
        };
        let (first, longest) =
            if self.is_kept || self.is_unreachable() && self.node_seen_at <= Some(since) {
                return None;
            } else if self.target.is_local
                || failure.layer() != Layer::Transport && !self.is_unreachable()
            {
                // Where clients have failed to connect too, the probe is not to blame.
                let is_confirmed = failure.layer() == Layer::Transport && cause != Cause::Routine;
                (self.may_be_ignored(failure) && !is_confirmed)
                    .then_some((EJECTION_TIME_IF_PROBE_IGNORED, MAX_EJECTION_TIME))?
            } else if self.is_probe_allowed() {
                (EJECTION_TIME_IF_PROBE_ALLOWED, MAX_EJECTION_TIME)
            } else {
                (EJECTION_TIME, EJECTION_TIME_IF_PROBE_ALLOWED)
            };
        Some(since + backoff(first, self.expiries, longest))
    }

    pub(super) fn next_probe(&self, now: Instant) -> Option<Instant> {
        let after = |interval| Some(self.last_probe_ended_at.map_or(now, |ended| ended + interval));
        match self.phase {
            _ if self.running.is_some() => None,
            Phase::Suspected { .. } if self.failure.is_none() => {
                Some(self.cooldown_until.unwrap_or(now))
            }
            Phase::Ejected { since, .. } if self.errand.is_none() => {
                after(self.retry_interval(since))
            }
            Phase::Ejected { .. } => after(PROBE_INTERVAL),
            Phase::Healthy if self.errand.is_some() => Some(self.cooldown_until.unwrap_or(now)),
            _ if self.requires_probe && !self.has_passed_probe => after(PROBE_INTERVAL),
            _ if self.requires_probe || self.is_in_doubt && self.target.must_answer() => {
                after(PASSING_PROBE_INTERVAL)
            }
            // Probes that the server seems to ignore can eject nothing, so few are sent.
            _ if self.vetoes.total() > 1
                || self.failure.is_some_and(|failure| self.may_be_ignored(failure)) =>
            {
                after(self.routine_interval?.max(MAX_COOLDOWN))
            }
            _ => after(self.routine_interval?),
        }
    }

    /// The pause grows with the age of the ejection, so a short outage ends quickly and a long one
    /// costs little. Backends that were ejected together get different limits, which spreads their
    /// probes out.
    fn retry_interval(&self, ejected_at: Instant) -> Duration {
        if self.target.is_local || self.requires_probe {
            return PROBE_INTERVAL;
        }
        let age =
            self.last_probe_ended_at.unwrap_or(ejected_at).saturating_duration_since(ejected_at);
        let limit =
            (OUTAGE_PROBE_INTERVAL * self.outage_size.max(1) as u32).min(MAX_PROBE_INTERVAL);
        let spread =
            0.5 + f64::from(self.target.address.filter_bit()) / f64::from(2 * u32::from(u16::MAX));
        (age / 4).min(limit).mul_f64(spread).max(PROBE_INTERVAL)
    }
}
