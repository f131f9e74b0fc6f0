//! Decides when a backend is degraded: it fails some of its clients, but no probe shows it to be
//! down. It does no I/O and reads no clock.
//!
//! The evidence is weaker than for an ejection, so a degraded backend only gets no new clients. It
//! keeps its UDP flows, and the clients that have affinity to it.

use std::time::Duration;

use tokio::time::Instant;

use super::{backoff, loss_test::Loss};

/// The pause after a loss test that finds nothing. It doubles with each such test.
const TEST_INTERVAL: Duration = Duration::from_millis(250);
const MAX_TEST_INTERVAL: Duration = Duration::from_secs(60);
/// After this many clean tests, a server that need not answer is taken to ignore some requests by
/// design.
const MAX_CLEAN_TESTS: u32 = 8;
/// How many reports of silence in a row degrade a backend. They come at least 0.7 s apart.
const MIN_SILENCES: u32 = 3;
const MAX_TOLERATED_SILENCES: u32 = 64;
/// How long a backend stays degraded at first. An overloaded one recovers as soon as it is left
/// alone, so the time doubles with each relapse.
const DEGRADED_TIME: Duration = Duration::from_secs(20);
const MAX_DEGRADED_TIME: Duration = Duration::from_secs(300);
/// How long relapses, silences that have ended with an answer, and clean tests are remembered. A
/// probation lasts this long too.
const MEMORY: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Symptom {
    /// It loses requests, and has lost probes in a test.
    Loss,
    /// A backend whose protocol no probe speaks has answered before, and has stopped.
    Silence,
    /// It answers many of its HTTP clients with the status 503.
    Shedding,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Test {
    #[default]
    Idle,
    Due,
    Running,
    /// The running test began before the load rose, so another follows if it finds nothing.
    Outdated,
    /// Tests say nothing about the backend, because it ignores their probes or some of its
    /// requests.
    Useless,
}

/// A count that returns to zero once it has not been set for [`MEMORY`].
#[derive(Clone, Copy, Debug, Default)]
struct Recent(Option<(u32, Instant)>);

impl Recent {
    fn get(self, now: Instant) -> u32 {
        self.0.filter(|&(_, at)| now < at + MEMORY).map_or(0, |(count, _)| count)
    }
}

#[derive(Debug, Default)]
pub struct Degradation {
    /// The symptom, and when to look at the backend again.
    current: Option<(Symptom, Instant)>,
    /// An overloaded backend looks well while it is left alone, so only time in use proves a
    /// recovery.
    pub probation_until: Option<Instant>,
    test: Test,
    clean_tests: Recent,
    relapses: Recent,
    /// The reports of silence since the backend last answered.
    silences: u32,
    /// Twice the longest run of such reports that has ended with an answer, as happens with a slow
    /// server.
    tolerated_silences: Recent,
}

impl Degradation {
    pub fn symptom(&self) -> Option<Symptom> {
        self.current.map(|(symptom, _)| symptom)
    }

    /// One client can make a backend look lossy, so a test by probes decides.
    pub fn clients_lost_requests(&mut self, now: Instant) {
        let pause = |count: u32| backoff(TEST_INTERVAL, count, MAX_TEST_INTERVAL);
        let has_paused = self.clean_tests.0.is_none_or(|(count, at)| at + pause(count) <= now);
        if self.test == Test::Idle && self.current.is_none() && has_paused {
            self.test = Test::Due;
        }
    }

    /// Asks for a test, however recent the last one is, because the backend has taken over the
    /// clients of a lossy one.
    pub fn load_has_risen(&mut self) {
        match (self.test, self.current) {
            (Test::Idle, None) => self.test = Test::Due,
            (Test::Running, None) => self.test = Test::Outdated,
            _ => {}
        }
    }

    /// A backend that is degraded still gets clients if all others are too, and then stays
    /// degraded.
    pub fn clients_were_turned_away(&mut self, now: Instant) {
        match &mut self.current {
            Some((_, due)) => *due = (now + DEGRADED_TIME).max(*due),
            None => self.begin(Symptom::Shedding, now),
        }
    }

    /// An overloaded pod fails its readiness probe, and passes it as soon as its clients have left.
    /// The probation keeps its sessions from moving back and forth with each change of its
    /// readiness.
    pub fn turned_unready(&mut self, now: Instant) {
        self.probation_until = Some(now + MEMORY);
    }

    pub fn clients_got_no_answer(&mut self, now: Instant) {
        self.silences += 1;
        if self.current.is_none()
            && self.silences >= MIN_SILENCES.max(self.tolerated_silences.get(now))
        {
            self.begin(Symptom::Silence, now);
        }
    }

    /// An ejection explains the silence before it, and the probe that ends the ejection proves the
    /// recovery. So that silence needs no probation.
    pub fn forget_silence(&mut self) {
        self.silences = 0;
        self.current.take_if(|(symptom, _)| *symptom == Symptom::Silence);
    }

    pub fn client_got_an_answer(&mut self, now: Instant) {
        let tolerated = (2 * std::mem::take(&mut self.silences)).min(MAX_TOLERATED_SILENCES);
        if tolerated > self.tolerated_silences.get(now) / 2 {
            self.tolerated_silences =
                Recent(Some((tolerated.max(self.tolerated_silences.get(now)), now)));
        }
        if self.symptom() == Some(Symptom::Silence) {
            self.end(now);
        }
    }

    /// `must_answer` says whether the backend's protocol obliges it to answer the test's probes.
    pub fn test_ended(&mut self, loss: Loss, must_answer: bool, now: Instant) {
        let was_outdated = std::mem::take(&mut self.test) == Test::Outdated;
        match (loss, self.symptom()) {
            (Loss::None | Loss::All, Some(Symptom::Loss)) => self.end(now),
            (_, Some(Symptom::Loss)) => self.current = Some((Symptom::Loss, now + DEGRADED_TIME)),
            (Loss::All, _) if !must_answer => self.test = Test::Useless,
            (Loss::Several, None) => self.begin(Symptom::Loss, now),
            (_, None) if was_outdated => self.test = Test::Due,
            _ if !must_answer && self.clean_tests.get(now) >= MAX_CLEAN_TESTS => {
                self.test = Test::Useless
            }
            _ => self.clean_tests = Recent(Some((self.clean_tests.get(now) + 1, now))),
        }
    }

    fn begin(&mut self, symptom: Symptom, now: Instant) {
        let relapses = self.relapses.get(now);
        self.current = Some((symptom, now + backoff(DEGRADED_TIME, relapses, MAX_DEGRADED_TIME)));
        (self.relapses, self.clean_tests) = (Recent(Some((relapses + 1, now))), Recent::default());
    }

    fn end(&mut self, now: Instant) {
        (self.current, self.probation_until) = (None, Some(now + MEMORY));
        self.relapses.0 = self.relapses.0.map(|(count, _)| (count, now));
    }

    /// Makes the transitions that are due at `now`. Returns true if the caller must start a test.
    pub fn advance(&mut self, now: Instant) -> bool {
        self.probation_until.take_if(|until| *until <= now);
        match self.symptom().filter(|_| self.next_step().is_some_and(|due| due <= now)) {
            Some(Symptom::Loss) => self.test = Test::Due,
            // No probe can tell whether the backend has recovered, so clients have to try.
            Some(Symptom::Silence | Symptom::Shedding) => self.end(now),
            None => {}
        }
        let starts_test = self.test == Test::Due;
        if starts_test {
            self.test = Test::Running;
        }
        starts_test
    }

    pub fn next_step(&self) -> Option<Instant> {
        self.current.filter(|_| self.test != Test::Running).map(|(_, due)| due)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_overloaded_backend_is_left_alone_for_longer_after_each_relapse() {
        let (mut degradation, mut now) = (Degradation::default(), Instant::now());
        for seconds in [20, 40, 80, 160, 300, 300] {
            degradation.clients_lost_requests(now);
            assert!(degradation.advance(now));
            degradation.test_ended(Loss::Several, true, now);
            assert_eq!(degradation.symptom(), Some(Symptom::Loss));
            now += Duration::from_secs(seconds);
            assert_eq!(degradation.next_step(), Some(now));
            assert!(degradation.advance(now));
            degradation.test_ended(Loss::None, true, now);
            assert_eq!((degradation.symptom(), degradation.next_step()), (None, None));
            assert_eq!(degradation.probation_until, Some(now + MEMORY));
        }
        degradation.advance(now + MEMORY);
        assert_eq!(degradation.probation_until, None);
    }

    #[test]
    fn one_clients_losses_degrade_nothing_and_cause_few_tests() {
        for (loss, must_answer, most_tests) in [
            (Loss::Unclear, true, 20),
            (Loss::All, true, 20),
            (Loss::All, false, 1),
            (Loss::None, false, 9),
        ] {
            let (mut degradation, start, mut tests) = (Degradation::default(), Instant::now(), 0);
            for now in (0..600).map(|second| start + Duration::from_secs(second)) {
                degradation.clients_lost_requests(now);
                if degradation.advance(now) {
                    tests += 1;
                    degradation.test_ended(loss, must_answer, now);
                }
                assert_eq!(degradation.symptom(), None);
            }
            assert!((1..=most_tests).contains(&tests), "{tests}");
        }
    }

    #[test]
    fn a_server_that_answers_only_now_and_then_is_degraded_only_once() {
        let (mut degradation, mut now) = (Degradation::default(), Instant::now());
        for round in 0..100 {
            for _ in 0..14 {
                now += Duration::from_millis(700);
                degradation.clients_got_no_answer(now);
            }
            assert_eq!(degradation.symptom(), (round == 0).then_some(Symptom::Silence));
            degradation.client_got_an_answer(now);
        }
    }

    #[test]
    fn a_backend_that_takes_over_clients_is_tested_again_even_right_after_or_during_a_test() {
        let (mut degradation, now) = (Degradation::default(), Instant::now());
        degradation.load_has_risen();
        assert!(degradation.advance(now));
        degradation.test_ended(Loss::None, true, now);
        degradation.load_has_risen();
        assert!(degradation.advance(now));
        degradation.load_has_risen();
        assert!(!degradation.advance(now));
        degradation.test_ended(Loss::Unclear, true, now);
        assert!(degradation.advance(now));
        degradation.test_ended(Loss::Several, true, now);
        degradation.load_has_risen();
        assert!(!degradation.advance(now) && degradation.symptom() == Some(Symptom::Loss));
    }
}
