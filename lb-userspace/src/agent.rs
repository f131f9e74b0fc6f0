//! Wires the stages together: source, cluster state, plan, reconciler, kernel.

use std::{
    collections::{BTreeSet, HashSet},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Context;
use lb_common::{Address, BYPASS_PRIORITY};
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
};
use tracing::{error, info, warn};

use crate::{
    cluster::{Problem, Severity, State},
    datapath::{Capacities, Datapath, Pins},
    follow::Follower,
    memory,
    plan::Planner,
    reconcile::{Reconciler, Wanted},
    source::{
        Source, Update,
        api::{self, ApiSource},
        manifests::{self, LastGood},
    },
};

const RETRY_AFTER: Duration = Duration::from_secs(1);
/// How many updates may wait, and so the most that one pass over the maps takes in.
const BATCH: usize = 256;

pub struct Settings {
    pub source: Source,
    pub planner: Planner,
    pub cgroup: PathBuf,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
    pub capacities: Capacities,
    pub follow_udp: bool,
}

/// Runs until SIGTERM or SIGINT, and leaves the datapath serving.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let Settings { source, planner, cgroup, pin_dir, state_dir, capacities, follow_udp } = settings;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let mut datapath = Datapath::load(Pins::open(&pin_dir)?, &cgroup, capacities)?;
    memory::release_unused();
    datapath.forward_log()?;

    let (sender, mut updates) = mpsc::channel(BATCH);
    match source {
        Source::Manifests(path) => manifests::watch(&path, LastGood::new(&state_dir), sender)?,
        Source::Api(config) => {
            info!("listing from {}", config.cluster_url);
            let client = api::client(&config, Some(BYPASS_PRIORITY))?;
            let source = ApiSource::new(client, &planner.topology, &planner.default_locality);
            tokio::spawn(source.run(sender));
        }
    }
    let follower = match follow_udp {
        true => Some(Follower::start(cgroup, datapath.service_maps()?, datapath.connections()?)?),
        false => None,
    };
    let mut agent = Agent {
        state: State::new(planner.topology.node.clone()),
        reconciler: Reconciler::new(datapath.service_maps()?).context("cannot read the maps")?,
        planner,
        datapath,
        follower,
        serving: false,
        touched: BTreeSet::new(),
        failed: HashSet::new(),
        retry_at: None,
    };

    let mut batch = Vec::new();
    loop {
        let timer = agent.next_timer();
        tokio::select! {
            received = updates.recv_many(&mut batch, BATCH) => {
                anyhow::ensure!(received > 0, "the source of the cluster state has stopped");
                batch.drain(..).try_for_each(|update| agent.take(update))?;
            }
            () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now).into()),
                if timer.is_some() => {}
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
        }
        agent.reconcile();
    }
    info!("stopping; Services stay as they are until `nearside cleanup`");
    Ok(())
}

struct Agent {
    state: State,
    planner: Planner,
    reconciler: Reconciler,
    datapath: Datapath,
    follower: Option<Follower>,
    /// False until the first full list. Until then the maps are left alone.
    serving: bool,
    touched: BTreeSet<Address>,
    failed: HashSet<Address>,
    retry_at: Option<Instant>,
}

impl Agent {
    fn take(&mut self, update: Update) -> anyhow::Result<()> {
        match update {
            Update::Changes(changes) => {
                changes.into_iter().for_each(|change| self.state.apply(change, &mut self.touched));
            }
            Update::Problem(problem) => log(&problem),
            Update::Failure(failure) => warn!("{failure:#}"),
            Update::Synced => self.start_serving()?,
        }
        Ok(())
    }

    fn start_serving(&mut self) -> anyhow::Result<()> {
        self.touched.extend(self.reconciler.frontends().context("cannot read the maps")?);
        self.apply_touched();
        self.datapath.activate()?;
        self.serving = true;
        memory::release_unused();
        self.planner.unknown_node(&self.state).iter().for_each(log);
        let count = self.state.frontends().count();
        info!("serving {count} frontends as node {}", self.planner.topology.node);
        Ok(())
    }

    fn next_timer(&self) -> Option<Instant> {
        self.retry_at.or(self.reconciler.next_collection()).filter(|_| self.serving)
    }

    fn reconcile(&mut self) {
        if !self.serving {
            return;
        }
        let now = Instant::now();
        if self.retry_at.take_if(|due| *due <= now).is_some() {
            self.touched.extend(&self.failed);
        }
        self.apply_touched();
        if let Err(error) = self.reconciler.collect(now) {
            error!("cannot delete replaced backends: {error}");
            self.retry_at.get_or_insert(now + RETRY_AFTER);
        }
        if self.reconciler.take_udp_change()
            && let Some(follower) = &self.follower
        {
            follower.wake();
        }
    }

    fn apply_touched(&mut self) {
        let mut touched = Vec::from_iter(std::mem::take(&mut self.touched));
        // Removals first, as they make room.
        touched.sort_by_key(|frontend| self.state.claimants(frontend).next().is_some());
        for frontend in touched {
            let entry = self.planner.entry(&self.state, &frontend);
            entry.iter().flat_map(|entry| entry.problems()).for_each(|problem| log(&problem));
            match self.reconciler.apply(&frontend, entry.as_ref().map(Wanted::from).as_ref()) {
                Ok(()) => drop(self.failed.remove(&frontend)),
                Err(error) => {
                    self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_AFTER);
                    if self.failed.insert(frontend) {
                        let service =
                            entry.map_or("(deleted)", |entry| entry.service.name.as_str());
                        error!("Service {service}: cannot update {frontend}: {error}");
                    }
                }
            }
        }
    }
}

fn log(problem: &Problem) {
    match problem.severity {
        Severity::Warning => warn!("{problem}"),
        Severity::Error => error!("{problem}"),
    }
}
