//! Sends the same probes to kube-proxy and to nearside, and collects the differences.

use std::{collections::BTreeMap, sync::Mutex, thread};

use super::{
    Case, Client, Probe, Side, Target,
    busy::BusyOutcome,
    observe::{Failure, Outcome, observe},
};

const PROBERS: usize = 32;
/// A probe is retried because its sample of flows can miss a backend or time out too early.
const MAX_ATTEMPTS: usize = 6;

pub struct Comparison<'a> {
    /// kube-proxy's side comes first, and nearside's second.
    sides: &'a [Side; 2],
    differences: Mutex<Vec<String>>,
    /// How many probes of each kind have agreed.
    coverage: Mutex<BTreeMap<&'static str, usize>>,
}

impl<'a> Comparison<'a> {
    pub fn of(sides: &'a [Side; 2]) -> Self {
        Self { sides, differences: Mutex::default(), coverage: Mutex::default() }
    }

    pub fn probe(&self, cases: &[Case], context: &str, takes_part: fn(Client) -> bool) {
        let probes = cases.iter().flat_map(|case| case.probes().map(move |probe| (case, probe)));
        let mut probes = Vec::from_iter(probes.filter(|&(_, (client, _))| takes_part(client)));
        // Probes are popped from the end, so the slow ones start first and overlap with the others.
        probes.sort_by_key(|&(case, probe)| (case.busy == Some(probe), probe.0 == Client::Distant));
        let probes = Mutex::new(probes);
        let next_probe = || probes.lock().unwrap().pop();
        let compare = |(case, probe)| self.compare(case, probe, context);
        thread::scope(|scope| {
            for _ in 0..PROBERS {
                scope.spawn(|| std::iter::from_fn(next_probe).for_each(compare));
            }
        });
    }

    fn compare(&self, case: &Case, probe: Probe, context: &str) {
        for attempt in 1..=MAX_ATTEMPTS {
            let [theirs, ours] = thread::scope(|scope| {
                let start = |side| scope.spawn(move || observe(side, case, probe, attempt));
                self.sides.each_ref().map(start).map(|observer| observer.join().unwrap())
            });
            if agree(&theirs, &ours, case, probe) {
                return self.count(&ours, case, probe);
            }
            if attempt == MAX_ATTEMPTS || is_conclusive_failure(&ours) {
                let (client, target) = probe;
                return self.differences.lock().unwrap().push(format!(
                    "{client:?} to {target:?}, in {context}\n    kube-proxy {theirs:?}\n    \
                     nearside   {ours:?}\n    {case}"
                ));
            }
        }
    }

    fn count(&self, ours: &Outcome, case: &Case, (client, _): Probe) {
        let (is_answered, is_silent) =
            (!ours.answers.is_empty(), ours.failures.contains(&Failure::Silent));
        let is_filtered = case.rule.is_some() && client.uses_the_packet_path();
        let mut coverage = self.coverage.lock().unwrap();
        for (kind, applies) in [
            ("answered", is_answered),
            ("refused", ours.failures.contains(&Failure::Refused)),
            ("silent", is_silent),
            (
                "answered by some backends only, under a rule",
                is_filtered && is_answered && is_silent,
            ),
            ("answered over the slow link", is_answered && client == Client::Distant),
            ("busy, then blocked", ours.busy == Some(BusyOutcome::StoppedByTheRule)),
            ("cached", ours.was_cached),
        ] {
            *coverage.entry(kind).or_default() += usize::from(applies);
        }
    }

    /// Fails if there were differences, or if the cases left out a kind of traffic.
    pub fn conclude(self) {
        let mut coverage = self.coverage.into_inner().unwrap();
        coverage.insert("repeated SYNs", self.sides[1].link.repeated_syns());
        println!("alike: {coverage:?}");
        let differences = self.differences.into_inner().unwrap();
        let (count, list) = (differences.len(), differences.join("\n"));
        assert!(differences.is_empty(), "{count} differences:\n{list}");
        assert!(coverage.values().all(|&count| count > 0), "a kind never came up: {coverage:?}");
    }
}

/// Whether the outcomes are equal, or differ only in a way that the manual lists as deliberate.
fn agree(theirs: &Outcome, ours: &Outcome, case: &Case, (client, target): Probe) -> bool {
    let keeps_the_address_too =
        |(name, &kept): (&String, &bool)| ours.answers.get(name).is_some_and(|&ours| ours || !kept);
    let answers_agree = theirs.answers.len() == ours.answers.len()
        && match case.has_affinity {
            true => ours.answers.len() <= 1,
            false => theirs.answers.iter().all(keeps_the_address_too),
        };
    let a_hook_refuses_instead = case.internal_local
        && target == Target::ClusterIp
        && !client.uses_the_packet_path()
        && theirs.failures == [Failure::Silent].into()
        && ours.failures == [Failure::Refused].into();
    // kube-proxy picks a new backend for each retransmission of a dropped packet, until one passes
    // the rule.
    let repeats_keep_their_backend = case.rule.is_some()
        && client.uses_the_packet_path()
        && !ours.answers.is_empty()
        && theirs.failures.is_empty()
        && ours.failures == [Failure::Silent].into();
    answers_agree
        && (theirs.failures == ours.failures
            || a_hook_refuses_instead
            || repeats_keep_their_backend)
        && theirs.busy == ours.busy
}

/// Whether the outcome has a failure that neither sampling nor packet loss explains. Such a probe
/// is not retried, because a luckier attempt would hide the failure.
fn is_conclusive_failure(ours: &Outcome) -> bool {
    ours.failures.contains(&Failure::Reset)
        || ours.busy.as_ref().is_some_and(|busy| *busy != BusyOutcome::StoppedByTheRule)
}
