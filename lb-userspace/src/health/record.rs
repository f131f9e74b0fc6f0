//! The health state machine of one probed address. It does no I/O and reads no clock.
//!
//! A failed probe of a pod on this node proves that the pod is down. A failed probe of a remote pod
//! may only mean that a network policy blocks this node. So any client's success vetoes a remote
//! ejection, and such an ejection expires after a while.

use std::time::Duration;

use lb_common::verdict::{EJECTED, PROVEN, VOUCHED};
use tokio::time::Instant;

use super::dial::Outcome;
use crate::plan::Target;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How often a backend on an unreachable node is probed while it keeps passing.
const PASSING_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How long after a client's failure other clients have to reach a remote backend before it is
/// ejected.
const VETO_WINDOW: Duration = Duration::from_millis(100);
/// The window is longer if an earlier ejection has expired and no probe has passed since.
const VETO_WINDOW_AFTER_EXPIRY: Duration = Duration::from_secs(1);
/// The window is longest if a network policy seems to block this node's probes.
const VETO_WINDOW_IF_DENIED: Duration = Duration::from_secs(10);
/// How long a remote backend stays ejected if a network policy could explain its failed probes.
const EJECTION_TIME: Duration = Duration::from_secs(3);
/// How long a remote backend stays ejected if probes are known to be able to reach it.
const EJECTION_TIME_IF_PROBE_ALLOWED: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    /// The backend is in use, and no client's failure is being investigated.
    #[default]
    Healthy,
    /// A client failed at `since`. The backend stays in use until a probe has failed too and the
    /// veto window has passed.
    Suspected { since: Instant },
    /// The backend is out of use until a probe passes. For a remote backend, a client's success
    /// or the passing of time also ends the ejection.
    Ejected {
        since: Instant,
        /// This is set only if the backend was already a suspect when the previous agent's
        /// ejection was restored.
        suspected_since: Option<Instant>,
    },
}

impl Phase {
    fn in_use(suspected_since: Option<Instant>) -> Self {
        suspected_since.map_or(Self::Healthy, |since| Self::Suspected { since })
    }

    fn suspected_since(self) -> Option<Instant> {
        match self {
            Self::Healthy => None,
            Self::Suspected { since } => Some(since),
            Self::Ejected { suspected_since, .. } => suspected_since,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Probing {
    /// No probe is running.
    #[default]
    Idle,
    /// A client has just reached the backend, so a probe now will show whether a network policy
    /// blocks this node.
    PolicyCheckDue,
    /// A probe has been started, and its result has not arrived.
    Running,
}

#[derive(Debug, Default)]
pub struct Health {
    pub target: Target,
    /// Whether the endpoint is on a node that the control plane has lost, so that it stays in use
    /// only while it passes probes.
    pub requires_probe: bool,
    /// Whether the endpoint meets that requirement now.
    pub has_passed_probe: bool,
    phase: Phase,
    probing: Probing,
    last_probe_ended_at: Option<Instant>,
    /// A client's failure starts no probe before this time, which limits the rate of probes.
    cooldown_until: Option<Instant>,
    /// Whether the latest probe failed and no client has reached the backend since.
    has_probe_failed: bool,
    /// Whether a client has reached the backend since the latest probe became due.
    was_reached: bool,
    /// Whether a probe has got an answer, which shows that no network policy blocks this node.
    is_probe_allowed: bool,
    /// Whether an ejection has expired since the last probe that passed.
    has_ejection_expired: bool,
    /// How many times clients have reached the backend although a probe could not.
    vetoes: u8,
}

impl Health {
    /// Returns the bits that the next agent needs to restore this record, or zero if there is
    /// nothing to restore.
    pub fn verdict(&self) -> u32 {
        let bit = |is_set, bit| if is_set { bit } else { 0 };
        bit(self.is_ejected(), EJECTED | bit(self.is_probe_allowed, PROVEN))
            | bit(self.has_passed_probe, VOUCHED)
    }

    /// Restores the previous agent's [`Self::verdict`].
    pub fn resume(&mut self, verdict: u32, now: Instant) {
        let suspected_since = self.phase.suspected_since();
        self.phase = match verdict & EJECTED != 0 {
            true => Phase::Ejected { since: now, suspected_since },
            false => Phase::in_use(suspected_since),
        };
        self.is_probe_allowed = verdict & PROVEN != 0;
        self.has_passed_probe = verdict & VOUCHED != 0;
    }

    pub fn client_failed(&mut self, now: Instant) {
        if self.phase == Phase::Healthy {
            (self.phase, self.has_probe_failed) = (Phase::Suspected { since: now }, false);
        }
    }

    pub fn client_succeeded(&mut self) {
        if self.target.is_local {
            return;
        }
        if std::mem::take(&mut self.has_probe_failed) {
            self.veto();
        }
        (self.phase, self.was_reached) = (Phase::Healthy, true);
        if self.probing != Probing::Running {
            let is_policy_unknown =
                self.target.must_answer() && !self.is_probe_allowed && self.vetoes == 0;
            self.probing = if is_policy_unknown { Probing::PolicyCheckDue } else { Probing::Idle };
        }
    }

    pub fn probe_ended(&mut self, outcome: Outcome, now: Instant) {
        if self.probing == Probing::Running {
            self.probing = Probing::Idle;
        }
        self.last_probe_ended_at = Some(now);
        if self.is_suspected() || outcome != Outcome::Passed {
            self.cooldown_until = Some(now + PROBE_INTERVAL);
        }
        match outcome {
            Outcome::Passed => {
                self.phase = Phase::Healthy;
                self.has_probe_failed = false;
                self.has_passed_probe = self.requires_probe;
                self.is_probe_allowed = self.target.must_answer();
                self.has_ejection_expired = false;
                self.vetoes = 0;
            }
            Outcome::Failed if self.was_reached => self.veto(),
            Outcome::Failed => (self.has_probe_failed, self.has_passed_probe) = (true, false),
            Outcome::Unknown => {}
        }
    }

    fn veto(&mut self) {
        (self.is_probe_allowed, self.vetoes) = (false, self.vetoes.saturating_add(1));
    }

    pub fn is_suspected(&self) -> bool {
        self.phase.suspected_since().is_some()
    }

    pub fn is_ejected(&self) -> bool {
        matches!(self.phase, Phase::Ejected { .. })
    }

    /// Makes the transitions that are due at `now`. Returns true if the caller must start a probe.
    pub fn advance(&mut self, now: Instant) -> bool {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if is_due(self.ejection_starts_at()) {
            self.phase = Phase::Ejected { since: now, suspected_since: None };
        }
        if is_due(self.ejection_expires_at()) {
            self.phase = Phase::in_use(self.phase.suspected_since());
            self.has_ejection_expired = true;
        }
        let starts_probe = is_due(self.next_probe(now));
        if starts_probe {
            self.was_reached = self.probing == Probing::PolicyCheckDue;
            self.probing = Probing::Running;
        }
        starts_probe
    }

    /// Returns when [`Self::advance`] next has something to do.
    pub fn next_step(&self, now: Instant) -> Option<Instant> {
        let times = [self.ejection_starts_at(), self.ejection_expires_at(), self.next_probe(now)];
        times.into_iter().flatten().min()
    }

    fn ejection_starts_at(&self) -> Option<Instant> {
        let window = match self.vetoes {
            _ if self.target.is_local => Duration::ZERO,
            // A single veto may come from an answer that was in flight when the backend died.
            2.. => VETO_WINDOW_IF_DENIED,
            _ if self.has_ejection_expired => VETO_WINDOW_AFTER_EXPIRY,
            _ => VETO_WINDOW,
        };
        self.phase.suspected_since().filter(|_| self.has_probe_failed).map(|since| since + window)
    }

    fn ejection_expires_at(&self) -> Option<Instant> {
        match self.phase {
            Phase::Ejected { .. } if self.target.is_local => None,
            Phase::Ejected { since, .. } if self.is_probe_allowed => {
                Some(since + EJECTION_TIME_IF_PROBE_ALLOWED)
            }
            Phase::Ejected { since, .. } => Some(since + EJECTION_TIME),
            Phase::Healthy | Phase::Suspected { .. } => None,
        }
    }

    fn next_probe(&self, now: Instant) -> Option<Instant> {
        let after = |interval| Some(self.last_probe_ended_at.map_or(now, |ended| ended + interval));
        if self.probing == Probing::Running {
            None
        } else if self.probing == Probing::PolicyCheckDue
            || self.is_suspected() && !self.has_probe_failed
        {
            Some(self.cooldown_until.unwrap_or(now))
        } else if self.is_ejected() || self.requires_probe && !self.has_passed_probe {
            after(PROBE_INTERVAL)
        } else if self.requires_probe {
            after(PASSING_PROBE_INTERVAL)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Drives a record with simulated clients and probes, one millisecond at a time.
    struct Simulation {
        record: Health,
        now: Instant,
        probes: u32,
    }

    impl Simulation {
        fn new(is_local: bool) -> Self {
            Self {
                record: Health {
                    target: Target { is_local, is_dns: true, ..Target::default() },
                    ..Health::default()
                },
                now: Instant::now(),
                probes: 0,
            }
        }

        /// Runs with every probe ending in `outcome`. While the backend is in use, a client fails
        /// every `failing` milliseconds and one succeeds every `succeeding`, where zero means
        /// never. Returns for how many milliseconds the backend was ejected.
        fn run(
            &mut self,
            duration_ms: u32,
            outcome: Outcome,
            [failing, succeeding]: [u32; 2],
        ) -> u32 {
            let mut ejected_ms = 0;
            for tick in 1..=duration_ms {
                self.now += Duration::from_millis(1);
                if self.record.is_ejected() {
                    ejected_ms += 1;
                } else if tick.is_multiple_of(succeeding) {
                    self.record.client_succeeded();
                } else if tick.is_multiple_of(failing) {
                    self.record.client_failed(self.now);
                }
                if self.record.advance(self.now) {
                    self.probes += 1;
                    self.record.probe_ended(outcome, self.now);
                }
            }
            ejected_ms
        }
    }

    #[test]
    fn a_dead_backend_stays_ejected_until_the_first_probe_that_passes() {
        for is_local in [true, false] {
            let mut simulation = Simulation::new(is_local);
            simulation.run(60_000, Outcome::Passed, [0, 10]);
            assert_eq!(
                simulation.probes,
                u32::from(!is_local),
                "only a remote backend needs a policy check"
            );
            assert!(simulation.run(50_000, Outcome::Failed, [10, 0]) > 50_000 - 150);
            assert!(simulation.run(10_000, Outcome::Passed, [0, 10]) <= 1000);
            assert_eq!(simulation.record.next_step(simulation.now), None);
        }
    }

    #[test]
    fn a_failing_client_costs_a_healthy_backend_one_probe_a_second() {
        let mut simulation = Simulation::new(true);
        assert_eq!(simulation.run(10_000, Outcome::Passed, [1, 0]), 0);
        assert!(simulation.probes <= 10);
    }

    #[test]
    fn a_client_blocked_by_policy_cannot_eject_a_remote_backend_that_a_slow_client_reaches() {
        for is_probe_allowed in [false, true] {
            let mut simulation = Simulation::new(false);
            simulation.record.is_probe_allowed = is_probe_allowed;
            simulation.run(600_000, Outcome::Failed, [10, 701]);
            assert_eq!(
                simulation.run(600_000, Outcome::Failed, [10, 701]),
                0,
                "{is_probe_allowed}"
            );
        }
    }

    #[test]
    fn an_ejection_soon_expires_if_no_probe_has_ever_passed() {
        let mut simulation = Simulation::new(false);
        assert!(simulation.run(200, Outcome::Failed, [10, 0]) > 0);
        assert!(simulation.run(10_000, Outcome::Failed, [0, 0]) <= 3000);
        assert_eq!(simulation.record.next_step(simulation.now), None);
    }

    #[test]
    fn a_fault_of_this_node_ejects_nothing() {
        assert_eq!(Simulation::new(true).run(10_000, Outcome::Unknown, [10, 0]), 0);
    }
}
