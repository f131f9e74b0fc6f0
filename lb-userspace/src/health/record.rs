//! What is known of one probed address, and what follows from it. No I/O and no clock.
//!
//! A failed probe of a local pod is proof. A remote one's may only mean that network policy keeps
//! this node out, so any client's success overrules it, and its ejection lapses.

use std::time::Duration;

use lb_common::verdict::{EJECTED, PROVEN, VOUCHED};
use tokio::time::Instant;

use super::dial::Outcome;
use crate::plan::Target;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const VOUCHED_PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// How long clients have to show that a remote backend is well.
const VETO_WINDOW: Duration = Duration::from_millis(100);
const VETO_WINDOW_AFTER_LAPSE: Duration = Duration::from_secs(1);
const VETO_WINDOW_IF_DENIED: Duration = Duration::from_secs(10);
const LAPSE: Duration = Duration::from_secs(3);
const LAPSE_IF_PROVEN: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub struct Health {
    pub target: Target,
    /// Its endpoint stays in use only while it passes probes.
    pub needs_vouching: bool,
    pub has_passed_probe: bool,
    pub ejected_at: Option<Instant>,
    /// When a client's failure, which is not settled yet, was first seen.
    suspected_at: Option<Instant>,
    /// No suspicion is looked into before this.
    calm_until: Option<Instant>,
    is_probing: bool,
    probed_at: Option<Instant>,
    /// The latest probe failed, and no client has got through since.
    has_failed: bool,
    /// A client has got through since the latest probe was asked for.
    was_reached: bool,
    /// A probe has passed, so policy lets this node in.
    is_proven: bool,
    seeks_proof: bool,
    has_lapsed: bool,
    /// How often clients have got through where a probe did not.
    vetoes: u8,
}

impl Health {
    /// What the next agent should start from. Zero for a backend like any other.
    pub fn verdict(&self) -> u32 {
        let out = self.ejected_at.map_or(0, |_| EJECTED | if self.is_proven { PROVEN } else { 0 });
        out | if self.has_passed_probe { VOUCHED } else { 0 }
    }

    pub fn resume(&mut self, verdict: u32, now: Instant) {
        self.ejected_at = (verdict & EJECTED != 0).then_some(now);
        (self.is_proven, self.has_passed_probe) = (verdict & PROVEN != 0, verdict & VOUCHED != 0);
    }

    pub fn client_failed(&mut self, now: Instant) {
        if self.ejected_at.or(self.suspected_at).is_none() {
            (self.suspected_at, self.has_failed) = (Some(now), false);
        }
    }

    pub fn client_succeeded(&mut self) {
        if self.target.is_local {
            return;
        }
        if std::mem::take(&mut self.has_failed) {
            self.veto();
        }
        (self.suspected_at, self.ejected_at, self.was_reached) = (None, None, true);
        // Now, while it is known to be well, is the time to learn what a failure would mean.
        self.seeks_proof =
            self.target.must_answer() && !self.is_proven && self.vetoes == 0 && !self.is_probing;
    }

    pub fn probe_ended(&mut self, outcome: Outcome, now: Instant) {
        (self.is_probing, self.probed_at) = (false, Some(now));
        if self.suspected_at.is_some() || outcome != Outcome::Passed {
            self.calm_until = Some(now + PROBE_INTERVAL);
        }
        match outcome {
            Outcome::Passed => {
                (self.suspected_at, self.ejected_at, self.has_failed) = (None, None, false);
                (self.is_proven, self.vetoes, self.has_passed_probe) =
                    (self.target.must_answer(), 0, self.needs_vouching);
                self.has_lapsed = false;
            }
            Outcome::Failed if self.was_reached => self.veto(),
            Outcome::Failed => (self.has_failed, self.has_passed_probe) = (true, false),
            Outcome::Unknown => {}
        }
    }

    fn veto(&mut self) {
        (self.is_proven, self.vetoes) = (false, self.vetoes.saturating_add(1));
    }

    pub fn is_suspected(&self) -> bool {
        self.suspected_at.is_some()
    }

    /// Lets time pass. True if a probe is to start.
    pub fn advance(&mut self, now: Instant) -> bool {
        let is_due = |time: Option<Instant>| time.is_some_and(|time| time <= now);
        if is_due(self.ejection()) {
            (self.suspected_at, self.ejected_at) = (None, Some(now));
        }
        if is_due(self.lapse()) {
            (self.ejected_at, self.has_lapsed) = (None, true);
        }
        let starts = is_due(self.next_probe(now));
        if starts {
            (self.is_probing, self.was_reached) = (true, std::mem::take(&mut self.seeks_proof));
        }
        starts
    }

    pub fn next_step(&self, now: Instant) -> Option<Instant> {
        [self.ejection(), self.lapse(), self.next_probe(now)].into_iter().flatten().min()
    }

    fn ejection(&self) -> Option<Instant> {
        let window = match self.vetoes {
            _ if self.target.is_local => Duration::ZERO,
            // One may have been an answer that was on its way as the backend died.
            2.. => VETO_WINDOW_IF_DENIED,
            _ if self.has_lapsed => VETO_WINDOW_AFTER_LAPSE,
            _ => VETO_WINDOW,
        };
        self.suspected_at.filter(|_| self.has_failed).map(|since| since + window)
    }

    fn lapse(&self) -> Option<Instant> {
        let since = self.ejected_at.filter(|_| !self.target.is_local)?;
        Some(since + if self.is_proven { LAPSE_IF_PROVEN } else { LAPSE })
    }

    fn next_probe(&self, now: Instant) -> Option<Instant> {
        let after = |gap| Some(self.probed_at.map_or(now, |ended| ended + gap));
        if self.is_probing {
            None
        } else if self.seeks_proof || self.is_suspected() && !self.has_failed {
            Some(self.calm_until.unwrap_or(now))
        } else if self.ejected_at.is_some() || self.needs_vouching && !self.has_passed_probe {
            after(PROBE_INTERVAL)
        } else if self.needs_vouching {
            after(VOUCHED_PROBE_INTERVAL)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Plays a record against a world, a millisecond at a time.
    struct Play {
        record: Health,
        now: Instant,
        probes: u32,
    }

    impl Play {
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

        /// Clients fail and succeed every so many milliseconds, or never for zero, while the
        /// backend is in use. Returns for how many milliseconds it was out.
        fn run(&mut self, span: u32, outcome: Outcome, [failing, succeeding]: [u32; 2]) -> u32 {
            let mut out = 0;
            for tick in 1..=span {
                self.now += Duration::from_millis(1);
                if self.record.ejected_at.is_some() {
                    out += 1;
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
            out
        }
    }

    #[test]
    fn a_dead_backend_stays_out_and_returns_with_the_first_probe_that_passes() {
        for is_local in [true, false] {
            let mut play = Play::new(is_local);
            play.run(60_000, Outcome::Passed, [0, 10]);
            assert_eq!(play.probes, u32::from(!is_local), "only a remote one needs proof");
            assert!(play.run(50_000, Outcome::Failed, [10, 0]) > 50_000 - 150);
            assert!(play.run(10_000, Outcome::Passed, [0, 10]) <= 1000);
            assert_eq!(play.record.next_step(play.now), None);
        }
    }

    #[test]
    fn a_failing_client_costs_a_well_backend_one_probe_a_second() {
        let mut play = Play::new(true);
        assert_eq!(play.run(10_000, Outcome::Passed, [1, 0]), 0);
        assert!(play.probes <= 10);
    }

    #[test]
    fn a_denied_client_cannot_keep_a_remote_backend_from_a_slow_allowed_one() {
        for is_proven in [false, true] {
            let mut play = Play::new(false);
            play.record.is_proven = is_proven;
            play.run(600_000, Outcome::Failed, [10, 701]);
            assert_eq!(play.run(600_000, Outcome::Failed, [10, 701]), 0, "{is_proven}");
        }
    }

    #[test]
    fn without_proof_an_ejection_soon_lapses() {
        let mut play = Play::new(false);
        assert!(play.run(200, Outcome::Failed, [10, 0]) > 0);
        assert!(play.run(10_000, Outcome::Failed, [0, 0]) <= 3000);
        assert_eq!(play.record.next_step(play.now), None);
    }

    #[test]
    fn a_fault_of_this_node_ejects_nothing() {
        assert_eq!(Play::new(true).run(10_000, Outcome::Unknown, [10, 0]), 0);
    }
}
