//! Wires the stages together: source, cluster state, plan, reconciler, kernel.

use std::{
    collections::{BTreeSet, HashMap},
    io,
    net::SocketAddr,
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
    cluster::{Change, Problem, Severity, State},
    datapath::{Datapath, Options, Pins},
    follow::Follower,
    health::Health,
    memory,
    network::{self, Network},
    plan::Planner,
    reconcile::{FULL, Reconciler, Wanted},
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
    pub options: Options,
    pub health_address: Option<SocketAddr>,
    pub follow_udp: bool,
}

/// Runs until SIGTERM or SIGINT, and leaves the datapath serving.
pub async fn run(settings: Settings) -> anyhow::Result<()> {
    let Settings {
        source,
        planner,
        cgroup,
        pin_dir,
        state_dir,
        options,
        health_address,
        follow_udp,
    } = settings;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;

    let mut datapath = Datapath::load(Pins::open(&pin_dir)?, &cgroup, options)?;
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
        true => Some(Follower::start(
            cgroup,
            options.socket_scope,
            datapath.service_maps()?,
            datapath.connections()?,
        )?),
        false => None,
    };
    let mut networks = network::watch().context("cannot list the network devices")?;
    networks.mark_changed();
    let mut agent = Agent {
        network: Network::default(),
        devices_are_stale: false,
        device_failure: None,
        health: Health::start(health_address),
        state: State::new(planner.topology.node.clone()),
        reconciler: Reconciler::new(datapath.service_maps()?).context("cannot read the maps")?,
        planner,
        datapath,
        follower,
        serving: false,
        touched: BTreeSet::new(),
        failed: HashMap::new(),
        retry_at: None,
    };

    let mut batch = Vec::new();
    loop {
        let timer = agent.next_timer();
        tokio::select! {
            // So that the node's addresses are known before the first plan is.
            biased;
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            changed = networks.changed() => {
                changed.context("the watch of the network devices has stopped")?;
                agent.set_network(networks.borrow_and_update().clone());
            }
            received = updates.recv_many(&mut batch, BATCH) => {
                anyhow::ensure!(received > 0, "the source of the cluster state has stopped");
                batch.drain(..).try_for_each(|update| agent.take(update))?;
            }
            () = tokio::time::sleep_until(timer.unwrap_or_else(Instant::now).into()),
                if timer.is_some() => {}
        }
        agent.reconcile();
    }
    info!("stopping; Services stay as they are until `nearside cleanup`");
    Ok(())
}

struct Agent {
    network: Network,
    devices_are_stale: bool,
    device_failure: Option<String>,
    health: Health,
    state: State,
    planner: Planner,
    reconciler: Reconciler,
    datapath: Datapath,
    follower: Option<Follower>,
    /// False until the first full list. Until then the maps are left alone.
    serving: bool,
    touched: BTreeSet<Address>,
    failed: HashMap<Address, io::ErrorKind>,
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
            Update::Heard(_) => {}
            Update::Synced => self.start_serving()?,
        }
        Ok(())
    }

    fn set_network(&mut self, network: Network) {
        self.state.apply(Change::Addresses(network.addresses()), &mut self.touched);
        (self.network, self.devices_are_stale) = (network, true);
    }

    fn start_serving(&mut self) -> anyhow::Result<()> {
        self.touched.extend(self.reconciler.frontends().context("cannot read the maps")?);
        self.apply_touched();
        self.datapath.activate()?;
        self.serving = true;
        self.reconcile();
        memory::release_unused();
        self.planner.unknown_node(&self.state).iter().for_each(log);
        let count = self.reconciler.frontends()?.len();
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
            self.touched.extend(self.failed.keys());
            self.devices_are_stale |= self.device_failure.is_some();
        }
        self.apply_touched();
        if std::mem::take(&mut self.devices_are_stale) {
            let failure =
                self.datapath.follow_devices(&self.network).err().map(|e| format!("{e:#}"));
            if let Some(message) = &failure {
                self.retry_at.get_or_insert(now + RETRY_AFTER);
                if failure != self.device_failure {
                    error!("{message}");
                }
            }
            self.device_failure = failure;
        }
        let is_leaving = self
            .state
            .node(self.planner.topology.node.as_str())
            .is_some_and(|node| node.is_leaving);
        // One Service that is too large, or one odd device, must not take the node out of use.
        let is_behind = self.failed.values().any(|&kind| kind != FULL);
        self.health.update(is_behind, is_leaving, self.planner.health_checks(&self.state));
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
        // Removals make room, and a set for outside clients must be there before it is pointed at.
        touched.sort_by_cached_key(|frontend| {
            (self.state.claims_on(frontend).next().is_some(), frontend.scope == Address::INSIDE)
        });
        for frontend in touched {
            let entry = self.planner.entry(&self.state, &frontend);
            self.planner.problems(&self.state, &frontend).iter().for_each(log);
            match self.reconciler.apply(&frontend, entry.as_ref().map(Wanted::from).as_ref()) {
                Ok(()) => drop(self.failed.remove(&frontend)),
                Err(error) => {
                    self.retry_at.get_or_insert_with(|| Instant::now() + RETRY_AFTER);
                    if self.failed.insert(frontend, error.kind()).is_none() {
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
