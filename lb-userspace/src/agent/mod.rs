//! The event loop, and the wiring from its events to the plan and the kernel.
//!
//! `event_loop` hands each event to a part of the [`Agent`], and then calls [`Agent::reconcile`],
//! which writes every dirty frontend to the kernel.

mod audit;
mod devices;
mod event_loop;
mod explain;
mod handlers;
mod inputs;
mod node_reader;
mod overview;
mod packet_path;
mod pod_names;
mod pool;
mod pool_history;
mod recorder;
mod spreading;
mod start;
mod tracer;

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use anyhow::Context;
use audit::Audit;
use devices::Devices;
pub use event_loop::Ending;
use inputs::Inputs;
use packet_path::PacketPath;
pub use pool::Settings as PoolSettings;
use recorder::Recorder;
pub use start::{Settings, run};
use tracer::Tracer;
use tracing::{error, info, warn};

use crate::{
    admin::healthz::{Condition, Healthz},
    cluster::Observation,
    datapath::{
        Datapath, Inspector, NFTABLES_OPTIONS, NamespacePaths, udp_reconnect::UdpReconnector,
    },
    health::HealthMonitor,
    network::Network,
    plan::Planner,
    reconcile::Applier,
    source::{Update, api::Client},
    spread::Spreader,
    util::memory,
};

const RETRY_AFTER: Duration = Duration::from_secs(1);

struct Agent {
    inputs: Inputs,
    planner: Planner,
    applier: Applier,
    serving_from: ServingFrom,
    kernel: Kernel,
    /// `None` with `--backend-health false`.
    health: Option<HealthMonitor>,
    admin: Admin,
}

/// Where the cluster state in the kernel's maps has come from.
#[derive(Clone, Copy, PartialEq)]
enum ServingFrom {
    /// The agent has neither a snapshot nor a full list, so it leaves the maps as they are.
    Nothing,
    /// The source has not finished its first list.
    Snapshot,
    List,
}

/// The parts of the datapath that the agent looks after, beside the Service maps.
struct Kernel {
    datapath: Datapath,
    devices: Devices,
    audit: Audit,
    /// `None` with `--packet-path off`.
    packet_path: Option<PacketPath>,
    /// `None` with `--packet-path off`.
    spreader: Option<Spreader>,
    /// `None` with `--follow-udp false`.
    udp_reconnector: Option<UdpReconnector>,
    /// `None` once its thread has started, which is when the hooks are attached.
    namespace_paths: Option<NamespacePaths>,
}

/// What answers operators and their tools.
struct Admin {
    healthz: Healthz,
    recorder: Recorder,
    tracer: Tracer,
    inspector: Inspector,
    /// Lets `explain` look up Nodes that the agent does not watch. `None` with manifests.
    api_client: Option<Client>,
    /// The facts that were last read from the kernel, and the time until which they are reused.
    kernel_facts: Cell<Option<(overview::KernelFacts, Instant)>>,
}

impl Agent {
    fn is_serving(&self) -> bool {
        self.serving_from != ServingFrom::Nothing
    }

    fn take_update(&mut self, update: Update) -> anyhow::Result<()> {
        self.health.iter_mut().for_each(|health| health.note_update(&update));
        let Self { inputs, planner, admin: Admin { healthz, recorder, .. }, .. } = self;
        let has_changed = match update {
            Update::Changes(changes) => inputs.take_changes(planner, changes),
            Update::FirstListEnded => {
                if inputs.end_first_list(planner) {
                    self.follow_cluster();
                    self.applier.thaw();
                    self.serve(ServingFrom::List)?;
                }
                false
            }
            Update::Current { moment, from_api_server } => {
                inputs.note_current(planner, moment, from_api_server);
                healthz.set_synced_at(moment);
                recorder.source_is_current(moment);
                false
            }
            Update::Triggered(time) => {
                recorder.trigger_times.extend(inputs.has_full_list().then_some(time));
                false
            }
            Update::Problem(problem) => {
                recorder.problem(problem);
                false
            }
            Update::Failure(failure) => {
                recorder.source_failed(&failure);
                false
            }
        };
        if has_changed {
            self.follow_cluster();
        }
        Ok(())
    }

    fn take_pods(&mut self) {
        let pods = self.inputs.runtime.pods.borrow_and_update().clone();
        self.kernel.devices.set_pods(&mut self.kernel.datapath, pods.as_ref());
        self.inputs.set_pods(pods, self.is_serving());
    }

    fn set_network(&mut self, network: Network) {
        self.inputs.set_addresses(network.addresses());
        self.inputs.state.set_subnets(network.subnets(), &mut self.inputs.dirty);
        self.kernel.devices.set_network(network);
        self.update_node_elements();
    }

    /// Updates what depends on the cluster as a whole rather than on one Service: the Service
    /// ranges, and whether there are IPv6 Services.
    fn follow_cluster(&mut self) {
        let is_serving = self.is_serving();
        if let Some(path) = &mut self.kernel.packet_path
            && path.follow_cluster(&self.planner, &self.inputs.state, is_serving)
        {
            self.update_node_elements();
        }
    }

    fn update_node_elements(&mut self) {
        let Kernel { packet_path, devices, .. } = &self.kernel;
        if let (Some(path), Some(translations)) =
            (packet_path, &mut self.applier.reconciler.translations)
        {
            let mut elements = path.node_elements(&devices.network);
            elements.extend(self.inputs.pool.iter().flat_map(|p| p.elements(&devices.network)));
            translations.set_node_elements(elements);
        }
    }

    /// Writes the whole plan. The first call also attaches this agent's programs.
    fn serve(&mut self, from: ServingFrom) -> anyhow::Result<()> {
        if let Some(health) = &mut self.health {
            health.resume(&self.planner, &self.inputs.state, from == ServingFrom::List);
        }
        self.follow_cluster();
        if std::mem::replace(&mut self.serving_from, from) == ServingFrom::Nothing {
            self.kernel.namespace_paths.iter_mut().try_for_each(NamespacePaths::prepare)?;
            self.activate()?;
            self.kernel.namespace_paths.take().map(NamespacePaths::start).transpose()?;
        } else {
            self.apply_plan().unwrap_or_else(report_table_failure);
        }
        self.kernel.packet_path.iter_mut().for_each(PacketPath::log_new_warnings);
        self.reconcile();
        memory::release_unused();
        if let Some(problem) = self.planner.unknown_node(&self.inputs.state) {
            self.admin.recorder.problem(problem);
        }
        let (count, node) = (self.inputs.state.service_count(), &self.planner.topology.node);
        let how = if from == ServingFrom::List { "from a full list" } else { "from the snapshot" };
        info!("serving {count} Services as node {node}, {how}");
        Ok(())
    }

    /// Fills the maps before the programs are attached, so that traffic never meets empty ones.
    fn activate(&mut self) -> anyhow::Result<()> {
        self.apply_plan().with_context(|| {
            format!("cannot write the nftables table; the kernel needs {NFTABLES_OPTIONS}")
        })?;
        let Kernel { datapath, devices, packet_path, .. } = &mut self.kernel;
        packet_path.iter_mut().for_each(PacketPath::raise_limits);
        let translations = self.applier.reconciler.translations.as_mut();
        devices.activate(datapath, translations.map(|translations| &mut translations.table))?;
        self.inputs.note_news_for_peers();
        let Admin { recorder, inspector, .. } = &mut self.admin;
        if let Err(error) = recorder.resume_outages(inspector, &self.planner, &self.inputs.state) {
            warn!("cannot tell which outages go on: {error}");
        }
        Ok(())
    }

    /// When [`Self::reconcile`] has work to do even if no event comes.
    fn next_timer(&self) -> Option<Instant> {
        let repair = self.kernel.packet_path.as_ref().and_then(PacketPath::next_repair);
        let spread = self.kernel.spreader.as_ref().and_then(Spreader::next_timer);
        let timers = [self.applier.next_timer(), self.kernel.devices.next_attach(), repair, spread];
        timers.into_iter().flatten().min().filter(|_| self.is_serving())
    }

    /// Brings the kernel, the peers and the health endpoint up to date. It runs after every event.
    fn reconcile(&mut self) {
        if !self.is_serving() {
            return;
        }
        if let Some(view) = self.inputs.pool.as_mut().and_then(pool::Pool::take_unrecorded_view) {
            self.admin.recorder.follow_pool(view);
        }
        if self.inputs.pool.as_mut().is_some_and(pool::Pool::take_new_holders) {
            self.update_node_elements();
        }
        if let (Some(path), Some(translations)) =
            (&mut self.kernel.packet_path, &mut self.applier.reconciler.translations)
        {
            path.repair_if_due(translations);
        }
        self.apply_plan().unwrap_or_else(report_table_failure);
        if let Some(path) = self.kernel.packet_path.as_mut().filter(|_| !self.applier.is_behind()) {
            path.note_table_written();
        }
        self.write_spreads();

        let has_attached = self.kernel.devices.attach_if_due(&mut self.kernel.datapath);
        let can_serve = self.kernel.can_serve();
        let is_damaged = !can_serve || self.kernel.damage().next().is_some();
        let Kernel { devices, audit, packet_path, spreader, udp_reconnector, .. } =
            &mut self.kernel;
        if std::mem::replace(&mut audit.could_serve, can_serve) != can_serve || has_attached {
            self.inputs.note_news_for_peers();
        }
        let Inputs { state, pool, .. } = &mut self.inputs;
        if let Some(pool) = pool {
            pool.publish_news(
                &self.planner,
                state,
                &devices.network,
                spreader.as_ref().filter(|_| can_serve),
            );
        }
        self.admin.healthz.set_condition(Condition {
            is_behind: self.applier.is_behind(),
            is_damaged,
            node_is_leaving: state.node(state.own_node().as_str()).is_some_and(|n| n.is_leaving),
        });
        let stale = self.applier.reconciler.take_stale();
        if !stale.is_empty() {
            udp_reconnector.iter().filter(|_| stale.has_udp()).for_each(UdpReconnector::wake);
            if let Some(path) = packet_path {
                path.sweeper.sweep(stale);
            }
        }
    }

    /// Plans the dirty frontends and writes them. An error means that nftables refused its part.
    fn apply_plan(&mut self) -> std::io::Result<()> {
        self.follow_announced_addresses();
        let Self { inputs, planner, applier, admin: Admin { healthz, .. }, .. } = self;
        let (started, mut ejections) = (Instant::now(), Vec::new());
        applier.dirty.append(&mut inputs.dirty);
        applier.problems.extend(inputs.state.take_pool_problems());
        inputs.save_assignments();
        if !applier.dirty.is_empty() {
            healthz.set_checks(planner.health_checks(&inputs.state));
            self.health.iter_mut().for_each(|h| h.follow(planner, &inputs.state, &applier.dirty));
        }
        if let Some(health) = &mut self.health {
            for observation in health.observations(planner, &inputs.state) {
                if let Observation::Ejected(backend, is_ejected) = observation {
                    ejections.push((backend, is_ejected));
                    inputs.note_news_for_peers();
                }
                inputs.state.note(observation, &mut applier.dirty);
            }
        }
        self.plan_offers();
        let Self { inputs, planner, applier, admin: Admin { recorder, .. }, .. } = self;
        let has_changes = !applier.dirty.is_empty();
        let outcome = applier.apply(planner, &inputs.state);
        if has_changes {
            recorder.metrics.note_sync(started.elapsed());
        }
        recorder.ejections(&inputs.state, &ejections);
        recorder.changes_programmed();
        applier.problems.drain(..).for_each(|problem| recorder.problem(problem));
        for (frontend, has_no_backend) in std::mem::take(&mut applier.reconciler.outages) {
            recorder.outage(planner, &inputs.state, frontend, has_no_backend);
        }
        outcome
    }
}

fn report_table_failure(error: std::io::Error) {
    error!("cannot write the nftables table, so the packet path is behind: {error}");
}
