//! Starts the stages, and feeds the agent their news until it is told to stop.

use std::{collections::BTreeSet, net::SocketAddr, path::PathBuf, pin::pin, time::Duration};

use anyhow::Context;
use lb_common::BYPASS_PRIORITY;
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};
use tracing::info;

use super::{
    Agent, PoolSettings, applier::Applier, journal::Journal, packet_path::PacketPath, pool::Pool,
    tracer::Tracer,
};
use crate::{
    cluster::{Finding, Listing},
    control,
    datapath::{Datapath, Marks, Options, Pins},
    follow::Follower,
    healthz::Healthz,
    history::History,
    memory,
    metrics::{Metrics, Scrape},
    network,
    plan::{Planner, Room},
    probe::Monitor,
    reconcile::Reconciler,
    runtime::Runtime,
    snapshot::{Saver, Store},
    source::{
        Source, Updates,
        api::{self, ApiSource, Client},
        manifests::{self, LastGood},
    },
    standby,
};

/// How many updates may wait, and so the most that one pass over the maps takes in.
const BATCH: usize = 256;
/// The first plan waits this long for the container runtime.
const RUNTIME_PATIENCE: Duration = Duration::from_millis(500);
const LAST_SAVE_PATIENCE: Duration = Duration::from_secs(10);

pub struct Settings {
    pub planner: Planner,
    pub cgroup: PathBuf,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
    pub options: Options,
    pub health_addresses: Vec<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub follow_udp: bool,
    pub runtime_socket: Option<PathBuf>,
    pub has_stable_pod_addresses: bool,
    pub pool: Option<PoolSettings>,
}

pub enum Ending {
    Signal,
    DisableFile,
}

/// Leaves the datapath serving when it ends.
pub async fn run(source: Source, mut settings: Settings) -> anyhow::Result<Ending> {
    let state_dir = settings.state_dir.clone();
    let mut stop = pin!(standby::stop_signal()?);
    let mut disabled = pin!(standby::until_disabled_is(&state_dir, true));
    let datapath =
        Datapath::load(Pins::open(&settings.pin_dir)?, &settings.cgroup, settings.options)?;
    memory::release_unused();
    let start_pool = |pool| Pool::start(&settings.planner.topology.node, pool);
    let pool = settings.pool.take().map(start_pool).transpose()?;

    // Manifests are on this disk already.
    let store = matches!(source, Source::Api(..)).then(|| Store::new(&settings.state_dir));
    let snapshot = store.as_ref().and_then(|store| store.load(&settings.planner.topology.node));
    let (sender, mut updates) = mpsc::channel(BATCH);
    let source = start_source(source, &settings, sender)?;
    let (sender, mut questions) = mpsc::channel(1);
    control::serve(state_dir.clone(), sender);
    let (sender, mut scrapes) = mpsc::channel(1);
    let mut networks = network::watch().context("cannot list the network devices")?;
    let mut agent = assemble(settings, datapath, pool, store, source, sender, &networks)?;
    agent.set_network(networks.borrow_and_update().clone());
    let _ = timeout(RUNTIME_PATIENCE, agent.runtime.pods.changed()).await;
    agent.take_pods();
    if let Some(snapshot) = snapshot {
        agent.start_from(snapshot)?;
    }

    let mut batch = Vec::new();
    let ending = loop {
        let timer = agent.next_timer().map(Instant::from);
        let history_due = agent.journal.history.next_save();
        tokio::select! {
            () = &mut stop => break Ending::Signal,
            () = &mut disabled => break Ending::DisableFile,
            Some(question) = questions.recv() => agent.answer(question),
            Some(scrape) = scrapes.recv() => drop(scrape.send(agent.scrape())),
            decisions = agent.tracer.wait() => {
                agent.tracer.tell(&decisions, &agent.planner, &agent.state, &mut agent.applier.reconciler);
            }
            Some(notice) = async { Some(agent.packet_path.as_ref()?.watch.next().await) } => {
                agent.note_table_change(notice.context("cannot watch nftables")?);
            }
            () = sleep_until(history_due.unwrap_or_else(Instant::now)), if history_due.is_some() => {
                drop(agent.journal.history.save());
            }
            changed = networks.changed() => {
                changed.context("the watch of the network devices has stopped")?;
                agent.set_network(networks.borrow_and_update().clone());
            }
            Ok(()) = agent.runtime.pods.changed() => agent.take_pods(),
            Some(changed) = async { Some(agent.pool.as_mut()?.link.view.changed().await) } => {
                changed.context("the link to the peers has stopped")?;
                agent.take_peers();
            }
            received = updates.recv_many(&mut batch, BATCH) => {
                anyhow::ensure!(received > 0, "the source of the cluster state has stopped");
                batch.drain(..).try_for_each(|update| agent.take(update))?;
            }
            Some(waited) = async { Some(agent.monitor.as_mut()?.wait().await) } => {
                waited.context("cannot read the kernel's signs")?;
            }
            Some(saver) = async {
                let saver = agent.saver.as_mut()?;
                saver.wait().await;
                Some(saver)
            } => saver.save(&agent.state),
            () = sleep_until(timer.unwrap_or_else(Instant::now)), if timer.is_some() => {}
        }
        agent.reconcile();
    };
    agent.pool.take().into_iter().for_each(|pool| pool.link.leave());
    if let Ending::DisableFile = ending {
        return Ok(ending);
    }
    if let Some(saver) = &mut agent.saver {
        let _ = timeout(LAST_SAVE_PATIENCE, saver.flush(&agent.state)).await;
    }
    if agent.journal.history.next_save().is_some() {
        let _ = timeout(LAST_SAVE_PATIENCE, agent.journal.history.save()).await;
    }
    info!("stopping; Services stay as they are until `nearside cleanup`");
    Ok(ending)
}

/// Returns its name, and the client if it is an API server.
fn start_source(
    source: Source,
    settings: &Settings,
    updates: Updates,
) -> anyhow::Result<(String, Option<Client>)> {
    match source {
        Source::Manifests(path) => {
            manifests::watch(&path, LastGood::new(&settings.state_dir), updates)?;
            Ok((path.display().to_string(), None))
        }
        Source::Api(config, scope) => {
            info!("listing from {}", config.cluster_url);
            let client = api::client(&config, Some(BYPASS_PRIORITY))?;
            let source = ApiSource::new(client.clone(), scope);
            tokio::spawn(source.with_events().run(updates));
            Ok((config.cluster_url.to_string(), Some(client)))
        }
    }
}

fn assemble(
    settings: Settings,
    mut datapath: Datapath,
    pool: Option<Pool>,
    store: Option<Store>,
    (source, client): (String, Option<Client>),
    scrapes: mpsc::Sender<Scrape>,
    networks: &watch::Receiver<network::Network>,
) -> anyhow::Result<Agent> {
    let Settings { planner, cgroup, options, .. } = settings;
    datapath.forward_log()?;
    let follower = match settings.follow_udp {
        true => Some(Follower::start(cgroup, options.socket_scope, datapath.connections()?)?),
        false => None,
    };
    let (corrections, mut state) = (datapath.corrections()?, planner.empty_state());
    state.note(Finding::Corrections(corrections.entries().clone()), &mut BTreeSet::new());
    let monitor = match options.watches_backends {
        true => Some(Monitor::new(datapath.signs()?, datapath.verdicts()?)),
        false => None,
    };
    let unsaved = datapath.unsaved()?;
    let limits =
        Room { frontends: options.max_frontends as usize, backends: options.max_backends as usize };
    let start_packet_path = || PacketPath::start(&mut datapath, options, &planner, networks);
    let (packet_path, translations) =
        options.has_packet_path().then(start_packet_path).transpose()?.unzip();
    let applier = Reconciler::new(datapath.service_maps()?, translations).and_then(|reconciler| {
        Applier::new(reconciler, limits, unsaved.marks().clone(), corrections.entries().clone())
    });
    let inspector = datapath.inspector()?;
    let metrics = Metrics::start(settings.metrics_address, scrapes, &inspector)?;
    Ok(Agent {
        journal: Journal::new(source, History::load(&settings.state_dir), metrics),
        tracer: Tracer::new(datapath.decisions()?),
        inspector,
        client,
        triggers: Vec::new(),
        state,
        corrections,
        listing: Some(Listing::default()),
        can_serve_a_snapshot: datapath.has_adopted_services()
            || *unsaved.marks() == Marks::default(),
        is_serving: false,
        has_stable_pod_addresses: settings.has_stable_pod_addresses,
        is_firsthand: true,
        applier: applier.context("cannot read the maps")?,
        packet_path,
        network: network::Network::default(),
        devices_due: None,
        device_failure: None,
        runtime: Runtime::start(settings.runtime_socket),
        monitor,
        pool,
        has_news_for_peers: true,
        saver: store.map(|store| Saver::new(store, unsaved)),
        healthz: Healthz::start(&settings.health_addresses, planner.node_port_ranges.clone()),
        follower,
        planner,
        datapath,
    })
}
