//! Wires the stages together: source, cluster state, plan, reconciler, kernel.

mod answers;
mod applier;
mod credence;
mod explain;
mod intake;
mod journal;
mod packet_path;
mod pool;
mod start;
mod survey;
mod tracer;

use std::time::{Duration, Instant};

use anyhow::Context;
use applier::Applier;
use jiff::Timestamp;
use journal::Journal;
use lb_common::{Ip, Listed};
use packet_path::PacketPath;
use pool::Pool;
pub use pool::Settings as PoolSettings;
pub use start::{Ending, Settings, run};
use tracer::Tracer;
use tracing::{error, info, warn};

use crate::{
    cluster::{Finding, Listing, State},
    datapath::{Datapath, DeviceFailure, Inspector, NFTABLES_OPTIONS, Notebook},
    follow::Follower,
    healthz::{Condition, Healthz},
    memory,
    network::Network,
    plan::Planner,
    probe::Monitor,
    runtime::Runtime,
    snapshot::Saver,
    source::api::Client,
};

const RETRY_AFTER: Duration = Duration::from_secs(1);

struct Agent {
    state: State,
    /// What the source has sent, until it has listed everything once.
    listing: Option<Listing>,
    /// False if the programs in charge know more than the snapshot, in maps that cannot be adopted.
    can_serve_a_snapshot: bool,
    /// Until a snapshot or a full list is there, the maps are left alone.
    is_serving: bool,
    has_stable_pod_addresses: bool,
    /// False while a proxy on this node answers from its own store.
    is_firsthand: bool,
    planner: Planner,
    applier: Applier,
    datapath: Datapath,
    /// `None` if it is off.
    packet_path: Option<PacketPath>,
    network: Network,
    devices_due: Option<Instant>,
    device_failure: Option<DeviceFailure>,
    runtime: Runtime,
    corrections: Notebook<Listed, Ip>,
    monitor: Option<Monitor>,
    pool: Option<Pool>,
    has_news_for_peers: bool,
    saver: Option<Saver>,
    follower: Option<Follower>,
    healthz: Healthz,
    journal: Journal,
    tracer: Tracer,
    inspector: Inspector,
    client: Option<Client>,
    /// When the changes that the maps are about to get were set off.
    triggers: Vec<Timestamp>,
}

impl Agent {
    fn serve(&mut self) -> anyhow::Result<()> {
        let is_full_list = self.listing.is_none();
        if let Some(monitor) = &mut self.monitor {
            monitor.resume(&self.planner, &self.state, is_full_list);
        }
        self.follow_cluster();
        if self.is_serving {
            self.apply_plan().unwrap_or_else(report_table_failure);
        } else {
            self.apply_plan().with_context(|| {
                format!("cannot write the nftables table; the kernel needs {NFTABLES_OPTIONS}")
            })?;
            self.is_serving = true;
            self.packet_path.iter_mut().for_each(PacketPath::raise_limits);
            let failure = self.datapath.activate(&self.network)?;
            self.note_devices(failure);
            if let Err(error) = self.resume_outages() {
                warn!("cannot tell which outages go on: {error}");
            }
        }
        self.log_new_warnings();
        self.reconcile();
        memory::release_unused();
        self.planner
            .unknown_node(&self.state)
            .into_iter()
            .for_each(|problem| self.journal.problem(problem));
        let (count, node) = (self.state.service_count(), &self.planner.topology.node);
        let how = if is_full_list { "from a full list" } else { "from the snapshot" };
        info!("serving {count} Services as node {node}, {how}");
        Ok(())
    }

    /// The reconciler reports only changes, and an outage may have outlasted the last agent.
    fn resume_outages(&mut self) -> std::io::Result<()> {
        let interrupted = std::mem::take(&mut self.journal.history.interrupted);
        if interrupted.is_empty() {
            return Ok(());
        }
        self.inspector.each_frontend(|frontend, entry| {
            if entry.count == 0 && interrupted.contains(&frontend.to_string()) {
                self.journal.outage(&self.planner, &self.state, frontend, true);
            }
        })
    }

    fn next_timer(&self) -> Option<Instant> {
        let timers = [self.applier.next_timer(), self.devices_due, self.mend_due()];
        timers.into_iter().flatten().min().filter(|_| self.is_serving)
    }

    fn reconcile(&mut self) {
        if !self.is_serving {
            return;
        }
        self.mend_if_due();
        self.apply_plan().unwrap_or_else(report_table_failure);
        if self.devices_due.is_some_and(|due| due <= Instant::now()) {
            let failure = self.datapath.follow_devices(&self.network);
            self.note_devices(failure);
        }
        if let Some(pool) =
            self.pool.as_mut().filter(|_| std::mem::take(&mut self.has_news_for_peers))
        {
            let takes_outside_clients =
                self.device_failure.as_ref().is_none_or(|f| !f.is_of_uplink);
            pool.publish(&self.planner, &self.state, &self.network, takes_outside_clients);
        }
        let own = self.state.node(self.planner.topology.node.as_str());
        self.healthz.set_condition(Condition {
            is_behind: self.applier.is_behind(),
            lacks_an_uplink: self.device_failure.as_ref().is_some_and(|f| f.is_of_uplink),
            node_is_leaving: own.is_some_and(|node| node.is_leaving),
        });
        let stale = self.applier.reconciler.take_stale();
        if !stale.is_empty() {
            self.follower.iter().filter(|_| stale.has_udp()).for_each(Follower::wake);
            if let Some(path) = &self.packet_path {
                path.sweeper.sweep(stale);
            }
        }
    }

    /// An error is nftables'.
    fn apply_plan(&mut self) -> std::io::Result<()> {
        let Self { planner, state, applier, journal, .. } = self;
        let (started, mut ejections) = (Instant::now(), Vec::new());
        if !applier.touched.is_empty() {
            self.healthz.set_checks(planner.health_checks(state));
            self.monitor.iter_mut().for_each(|monitor| monitor.follow(planner, state));
        }
        if let Some(monitor) = &mut self.monitor {
            for finding in monitor.findings(planner, state) {
                if let Finding::Ejected(backend, is_out) = finding {
                    ejections.push((backend, is_out));
                    self.has_news_for_peers = true;
                }
                state.note(finding, &mut applier.touched);
            }
        }
        let has_changes = !applier.touched.is_empty();
        let outcome = applier.apply(planner, state);
        if has_changes {
            journal.metrics.note_sync(started.elapsed());
        }
        journal.ejections(state, &ejections);
        self.triggers.drain(..).for_each(|time| journal.metrics.note_programmed(time));
        applier.problems.drain(..).for_each(|problem| journal.problem(problem));
        for (frontend, is_out) in std::mem::take(&mut applier.reconciler.outages) {
            journal.outage(planner, state, frontend, is_out);
        }
        outcome
    }

    fn note_devices(&mut self, failure: Option<DeviceFailure>) {
        let retry = failure.as_ref().map(|_| Instant::now() + RETRY_AFTER);
        self.devices_due = retry.or(self.datapath.next_device_due());
        if let Some(DeviceFailure { message, .. }) = &failure
            && self.device_failure.as_ref().is_none_or(|earlier| earlier.message != *message)
        {
            error!("{message}");
        }
        (self.device_failure, self.has_news_for_peers) = (failure, true);
    }
}

fn report_table_failure(error: std::io::Error) {
    error!("cannot write the nftables table, so the packet path is behind: {error}");
}
