//! Builds the agent from its settings, and serves from the snapshot until the source has listed.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use anyhow::Context;
use lb_common::BYPASS_PRIORITY;
use tokio::{sync::mpsc, time::timeout};
use tracing::{info, warn};

use super::{
    Admin, Agent, Kernel, ServingFrom,
    audit::Audit,
    devices::Devices,
    event_loop::{Ending, Events, MAX_UPDATES},
    inputs::Inputs,
    node_reader::NodeReader,
    packet_path::PacketPath,
    pod_names::PodNames,
    pool::{self, Pool},
    recorder::Recorder,
    tracer::Tracer,
};
use crate::{
    admin::{
        control,
        healthz::Healthz,
        history::History,
        metrics::{self, Metrics},
    },
    datapath::{Datapath, FrontendBitmap, Options, Pins, udp_reconnect::UdpReconnector},
    health::HealthMonitor,
    network,
    peers::Leases,
    plan::Planner,
    reconcile::{Applier, Capacity, Frozen, Reconciler},
    snapshot::{AssignmentFile, Saver, Snapshot, Store},
    source::{
        Source, Updates,
        api::{self, ApiSource, Client},
        cri::Runtime,
        manifests::{self, LastGood},
    },
    spread::Spreader,
    util::{memory, stop},
};

/// How long the first plan waits for the container runtime.
const RUNTIME_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Settings {
    pub planner: Planner,
    pub cgroup: PathBuf,
    pub pin_dir: PathBuf,
    pub state_dir: PathBuf,
    pub options: Options,
    pub health_addresses: Vec<SocketAddr>,
    pub metrics_address: Option<SocketAddr>,
    pub metrics_names: metrics::Names,
    pub follow_udp: bool,
    pub runtime_socket: Option<PathBuf>,
    pub has_stable_pod_addresses: bool,
    pub pool: pool::Settings,
}

/// Runs the agent. The datapath goes on serving after it returns.
pub async fn run(source: Source, settings: Settings) -> anyhow::Result<Ending> {
    let (signal, state_dir) = (stop::stop_signal()?, settings.state_dir.clone());
    let ending = async {
        tokio::select! {
            () = signal => Ending::Signal,
            () = stop::until_disabled_is(&state_dir, true) => Ending::DisableFile,
        }
    };
    let (mut agent, events) = start(source, settings).await?;
    let ending = agent.run_until(ending, events).await?;
    agent.stop(ending).await;
    Ok(ending)
}

async fn start(source: Source, settings: Settings) -> anyhow::Result<(Agent, Events)> {
    let options = settings.options;
    let mut datapath = Datapath::load(Pins::open(&settings.pin_dir)?, &settings.cgroup, options)?;
    memory::release_unused();
    let leases = Leases::new(datapath.leases()?);
    let pool = Some(Pool::start(&settings.planner.topology.node, settings.pool.clone(), leases)?);

    // Manifests need no snapshot, since they are on this disk already.
    let store = matches!(source, Source::Api(..)).then(|| Store::new(&settings.state_dir));
    let snapshot = store.as_ref().and_then(|store| store.load(&settings.planner.topology.node));
    let (update_sender, updates) = mpsc::channel(MAX_UPDATES);
    let (source_name, api_client) =
        start_source(source, &settings, snapshot.is_some(), update_sender)?;
    let (question_sender, questions) = mpsc::channel(1);
    control::serve(settings.state_dir.clone(), question_sender);
    let mut networks = network::watch().context("cannot list the network devices")?;

    let Settings { planner, cgroup, state_dir, .. } = settings;
    datapath.forward_log()?;
    let namespace_paths = Some(datapath.namespace_paths(cgroup.clone(), settings.follow_udp)?);
    let udp_reconnector = match settings.follow_udp {
        true => Some(UdpReconnector::start(cgroup, options.socket_scope, datapath.connections()?)?),
        false => None,
    };
    let health = match options.watches_backends {
        true => Some(HealthMonitor::new(&mut datapath, api_client.is_some())?),
        false => None,
    };
    let start_packet_path = || PacketPath::start(&mut datapath, options, &planner, &networks);
    let (packet_path, translations) =
        options.has_packet_path().then(start_packet_path).transpose()?.unzip();
    let spreader = match options.has_packet_path() {
        true => Some(Spreader::new(
            &planner.topology.node,
            datapath.spread_maps()?,
            datapath.peer_offers()?,
        )?),
        false => None,
    };

    let (overrides, unsaved) = (datapath.pod_ip_overrides()?, datapath.unsaved()?);
    // The previous agent may have made changes that its snapshot lacks. Serving the snapshot would
    // undo them, unless this agent can read the maps that hold them.
    let old = if datapath.has_adopted_services() {
        Some(Vec::new())
    } else {
        datapath.old_frontends()?
    };
    let can_serve_snapshot = old.is_some() || *unsaved.marks() == FrontendBitmap::default();
    let frozen =
        Frozen::new(unsaved.marks().clone(), overrides.entries().clone(), old.unwrap_or_default());
    let (frontends, backends) = (options.max_frontends as usize, options.max_backends as usize);
    let tally = datapath.tally()?;
    let applier = Reconciler::new(datapath.service_maps()?, translations)
        .and_then(|reconciler| reconciler.with_tally(tally))
        .and_then(|reconciler| Applier::new(reconciler, Capacity { frontends, backends }, frozen));

    let (inspector, (scrape_sender, scrapes)) = (datapath.inspector()?, mpsc::channel(1));
    let metrics = Metrics::start(settings.metrics_address, settings.metrics_names, scrape_sender)?;
    let runtime = Runtime::start(settings.runtime_socket);
    let pod_names = PodNames::new(runtime.names.clone(), datapath.namespaces()?);
    let mut agent = Agent {
        applier: applier.context("cannot read the maps")?,
        admin: Admin {
            recorder: Recorder::new(source_name, History::load(&state_dir), metrics),
            tracer: Tracer::new(datapath.trace_events()?, pod_names),
            healthz: Healthz::start(&settings.health_addresses, planner.node_port_ranges.clone())?,
            inspector,
            api_client: api_client.clone(),
            kernel_facts: Default::default(),
        },
        inputs: Inputs::new(
            planner.empty_state(),
            settings.has_stable_pod_addresses,
            runtime,
            overrides,
            pool,
            (
                store.map(|store| Saver::new(store, unsaved)),
                AssignmentFile::open(&state_dir, &planner.topology.node),
            ),
            NodeReader::new(api_client),
        ),
        kernel: Kernel {
            datapath,
            devices: Devices::default(),
            audit: Audit::default(),
            packet_path,
            spreader,
            udp_reconnector,
            namespace_paths,
        },
        serving_from: ServingFrom::Nothing,
        health,
        planner,
    };
    agent.set_network(networks.borrow_and_update().clone());
    let _ = timeout(RUNTIME_TIMEOUT, agent.inputs.runtime.pods.changed()).await;
    agent.take_pods();
    if let Some(snapshot) = snapshot {
        agent.start_from(snapshot, can_serve_snapshot)?;
    }
    Ok((agent, Events { updates, networks, questions, scrapes }))
}

/// Returns the source's name for messages, and the client if the source is an API server.
fn start_source(
    source: Source,
    settings: &Settings,
    has_snapshot: bool,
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
            let source = ApiSource::new(client.clone(), scope).with_snapshot(has_snapshot);
            tokio::spawn(source.with_events().run(updates));
            Ok((config.cluster_url.to_string(), Some(client)))
        }
    }
}

impl Agent {
    fn start_from(&mut self, snapshot: Snapshot, can_serve_it: bool) -> anyhow::Result<()> {
        snapshot.header.current_at().inspect(|&time| self.admin.healthz.set_data_time(time));
        self.inputs.take_snapshot(snapshot);
        if !can_serve_it {
            warn!("the earlier programs know more than the snapshot, and stay until all is listed");
            return Ok(());
        }
        if self.inputs.state.objects_predate_reboot() {
            info!("the snapshot is from an earlier boot, so pods' addresses must be confirmed");
        }
        self.inputs.locate_pods(&self.planner);
        self.serve(ServingFrom::Snapshot)
    }
}
