//! Takes note of what happens, for the log, the metrics and `nearside status`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use lb_common::Address;
use tracing::{error, warn};

use crate::{
    cluster::{FrontendKind, Problem, Severity, State},
    history::{History, Trouble},
    metrics::Metrics,
    plan::Planner,
    text::Printable,
};

const KEPT_PROBLEMS: usize = 20;
const LONGEST_TEXT: usize = 500;

pub struct Journal {
    /// The API server's URL or the manifests' path.
    pub source: String,
    pub history: History,
    pub metrics: Metrics,
    pub problems: VecDeque<Problem>,
    /// When the source last failed, while it has not been heard since.
    failed_at: Option<std::time::Instant>,
}

impl Journal {
    pub fn new(source: String, history: History, metrics: Metrics) -> Self {
        Self { source, history, metrics, problems: VecDeque::new(), failed_at: None }
    }

    pub fn problem(&mut self, mut problem: Problem) {
        match problem.severity {
            Severity::Warning => warn!("{problem}"),
            Severity::Error => error!("{problem}"),
        }
        self.metrics.note_problem(problem.severity);
        problem.message = shortened(&problem.message);
        self.problems.retain(|earlier| *earlier != problem);
        self.problems.truncate(KEPT_PROBLEMS - 1);
        self.problems.push_front(problem);
    }

    pub fn source_failed(&mut self, failure: &anyhow::Error) {
        let reason = Printable(format!("{failure:#}")).to_string();
        warn!("{reason}");
        self.metrics.source_failures += 1;
        self.failed_at = Some(std::time::Instant::now());
        self.history.begin(
            Trouble::SourceLost,
            self.source.clone(),
            shortened(&reason),
            Timestamp::now(),
        );
    }

    pub fn source_heard(&mut self, moment: std::time::Instant) {
        if self.failed_at.take_if(|failed_at| *failed_at <= moment).is_some() {
            self.history.end(Trouble::SourceLost, &self.source, Timestamp::now());
        }
    }

    /// Each backend with whether it is out now. Naming them reads every slice, once for all.
    pub fn ejections(&mut self, state: &State, changes: &[(Address, bool)]) {
        let ejected = changes.iter().filter(|(_, is_out)| *is_out);
        let mut owners: BTreeMap<_, _> =
            ejected.map(|&(backend, _)| (backend, BTreeSet::new())).collect();
        if !owners.is_empty() {
            for (slice, backend) in state.backends() {
                owners.get_mut(&backend).map(|names| names.insert(slice.service.as_str()));
            }
        }
        for (backend, is_out) in changes {
            let (subject, now) = (backend.to_string(), Timestamp::now());
            if let Some(names) = owners.get(backend).filter(|_| *is_out) {
                self.metrics.ejections += 1;
                let names = shortened(&Vec::from_iter(names.iter().copied()).join(", "));
                self.history.begin(Trouble::Ejection, subject, names, now);
            } else {
                self.history.end(Trouble::Ejection, &subject, now);
            }
        }
    }

    /// Only ClusterIPs are noted: a Service's other frontends would repeat them.
    pub fn outage(&mut self, planner: &Planner, state: &State, frontend: Address, is_out: bool) {
        let (subject, now) = (frontend.to_string(), Timestamp::now());
        if !is_out {
            self.history.end(Trouble::NoBackend, &subject, now);
        } else if let Some(claim) = planner.owner(state, &frontend)
            && matches!(claim.kind, FrontendKind::ClusterIp | FrontendKind::Import)
        {
            self.history.begin(Trouble::NoBackend, subject, claim.service.name.to_string(), now);
        }
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(LONGEST_TEXT).collect()
}
