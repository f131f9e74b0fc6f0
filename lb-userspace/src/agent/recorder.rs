//! Records problems and incidents, for the log, the metrics and `nearside status`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use jiff::Timestamp;
use lb_common::Address;
use tracing::{error, warn};

use super::pool_history::PoolHistory;
use crate::{
    admin::{
        history::{History, IncidentKind},
        metrics::Metrics,
    },
    cluster::{FrontendKind, Problem, Severity, State},
    datapath::Inspector,
    peers::View,
    plan::Planner,
    util::text::Printable,
};

const MAX_PROBLEMS: usize = 20;
const MAX_TEXT_LENGTH: usize = 500;

pub struct Recorder {
    /// The API server's URL or the manifests' path.
    pub source: String,
    pub history: History,
    pub pool: PoolHistory,
    pub metrics: Metrics,
    pub problems: VecDeque<Problem>,
    /// The trigger time of each change that the maps are about to get, from its EndpointSlice's
    /// annotation.
    pub trigger_times: Vec<Timestamp>,
    /// When and why the source last failed. `None` once it is current again.
    failure: Option<(std::time::Instant, String)>,
}

impl Recorder {
    pub fn new(source: String, history: History, metrics: Metrics) -> Self {
        Self {
            source,
            history,
            pool: PoolHistory::default(),
            metrics,
            problems: VecDeque::new(),
            trigger_times: Vec::new(),
            failure: None,
        }
    }

    pub fn problem(&mut self, mut problem: Problem) {
        match problem.severity {
            Severity::Warning => warn!("{problem}"),
            Severity::Error => error!("{problem}"),
        }
        self.metrics.note_problem(problem.severity);
        problem.message = shortened(&problem.message);
        self.problems.retain(|earlier| *earlier != problem);
        self.problems.truncate(MAX_PROBLEMS - 1);
        self.problems.push_front(problem);
    }

    pub fn source_failed(&mut self, failure: &anyhow::Error) {
        let reason = Printable(format!("{failure:#}")).to_string();
        warn!("{reason}");
        self.metrics.source_failures += 1;
        self.failure = Some((std::time::Instant::now(), shortened(&reason)));
        self.history.begin(
            IncidentKind::SourceLost,
            self.source.clone(),
            shortened(&reason),
            Timestamp::now(),
        );
    }

    pub fn last_failure(&self) -> Option<String> {
        self.failure.as_ref().map(|(_, reason)| reason.clone())
    }

    pub fn source_is_current(&mut self, moment: std::time::Instant) {
        if self.failure.take_if(|(failed_at, _)| *failed_at <= moment).is_some() {
            self.history.end(IncidentKind::SourceLost, &self.source, Timestamp::now());
        }
    }

    pub fn follow_pool(&mut self, view: &View) {
        self.pool.follow(view, &mut self.history, Timestamp::now());
    }

    /// Call it once the maps have the changes, so that their latency can be measured.
    pub fn changes_programmed(&mut self) {
        self.trigger_times.drain(..).for_each(|time| self.metrics.note_programmed(time));
    }

    /// Takes each backend with whether it is ejected now. Finding their Services reads every slice,
    /// so all of them are handled together.
    pub fn ejections(&mut self, state: &State, changes: &[(Address, bool)]) {
        let ejected = changes.iter().filter(|(_, is_ejected)| *is_ejected);
        let mut owners: BTreeMap<_, _> =
            ejected.map(|&(backend, _)| (backend, BTreeSet::new())).collect();
        if !owners.is_empty() {
            for (slice, backend) in state.backends() {
                owners.get_mut(&backend).map(|names| names.insert(slice.service.as_str()));
            }
        }
        for (backend, is_ejected) in changes {
            let (subject, now) = (backend.to_string(), Timestamp::now());
            if let Some(names) = owners.get(backend).filter(|_| *is_ejected) {
                self.metrics.ejections += 1;
                let names = shortened(&Vec::from_iter(names.iter().copied()).join(", "));
                self.history.begin(IncidentKind::Ejection, subject, names, now);
            } else {
                self.history.end(IncidentKind::Ejection, &subject, now);
            }
        }
    }

    /// Reopens the outages that the previous agent left open and that still go on. The reconciler
    /// would not report them, since it reports only changes.
    pub fn resume_outages(
        &mut self,
        inspector: &Inspector,
        planner: &Planner,
        state: &State,
    ) -> std::io::Result<()> {
        let interrupted = self.history.interrupted.clone();
        if interrupted.is_empty() {
            return Ok(());
        }
        inspector.each_frontend(|frontend, entry| {
            if entry.count == 0 && interrupted.contains(&frontend.to_string()) {
                self.outage(planner, state, frontend, true);
            }
        })
    }

    /// Begins or ends an outage. Only ClusterIPs and ClusterSetIPs count, as a Service's other
    /// frontends would repeat the same outage.
    pub fn outage(
        &mut self,
        planner: &Planner,
        state: &State,
        frontend: Address,
        has_no_backend: bool,
    ) {
        let (subject, now) = (frontend.to_string(), Timestamp::now());
        if !has_no_backend {
            self.history.end(IncidentKind::NoBackend, &subject, now);
        } else if let Some(claim) = planner.owner(state, &frontend)
            && matches!(claim.kind, FrontendKind::ClusterIp | FrontendKind::Import)
        {
            self.history.begin(
                IncidentKind::NoBackend,
                subject,
                claim.service.name.to_string(),
                now,
            );
        }
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(MAX_TEXT_LENGTH).collect()
}
