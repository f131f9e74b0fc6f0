//! Wires the stages together: source, cluster state, plan, reconciler, kernel.

mod answers;
mod applier;
mod explain;
mod journal;
mod pool;
mod start;
mod survey;
mod tracer;

use std::{
    collections::BTreeSet,
    time::{Duration, Instant},
};

use applier::Applier;
use jiff::Timestamp;
use journal::Journal;
use lb_common::{Ip, Listed};
use pool::Pool;
pub use pool::Settings as PoolSettings;
pub use start::{Ending, Settings, run};
use tracer::Tracer;
use tracing::{error, info, warn};

use crate::{
    cluster::{Change, Finding, Listing, Object, State},
    datapath::{Datapath, DeviceFailure, Inspector, Notebook},
    follow::Follower,
    healthz::{Condition, Healthz},
    memory,
    network::Network,
    plan::Planner,
    probe::Monitor,
    runtime::Runtime,
    snapshot::{self, Saver, Snapshot},
    source::{Update, api::Client},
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
    fn start_from(&mut self, snapshot: Snapshot) -> anyhow::Result<()> {
        let Snapshot { header, objects } = snapshot;
        let touched = &mut self.applier.touched;
        let has_rebooted = !header.is_of_this_boot() && !self.has_stable_pod_addresses;
        self.state.note(Finding::Rebooted(has_rebooted), touched);
        objects.into_iter().for_each(|object| _ = self.state.apply(Change::Put(object), touched));
        self.healthz.set_data_time(header.saved_at);
        if !self.can_serve_a_snapshot {
            warn!("the earlier programs know more than the snapshot, and stay until all is listed");
            return Ok(());
        }
        if has_rebooted {
            info!("the snapshot is from an earlier boot, so pods' addresses must be confirmed");
        }
        self.inform_of_peers();
        self.note_corrections();
        self.serve()
    }

    fn take(&mut self, update: Update) -> anyhow::Result<()> {
        match update {
            Update::Changes(changes) => match &mut self.listing {
                Some(listing) => changes.into_iter().for_each(|c| listing.take(c, &self.state)),
                None => {
                    let has_changed = self.take_changes(changes, false);
                    self.cluster_heard(has_changed);
                }
            },
            Update::Synced => {
                let Some(listing) = self.listing.take() else { return Ok(()) };
                self.take_changes(listing.into_changes(), true);
                self.cluster_heard(self.is_firsthand);
                self.applier.thaw();
                self.serve()?;
            }
            Update::Heard { moment, is_firsthand } => {
                self.is_firsthand = is_firsthand;
                if self.listing.is_none() {
                    self.take_changes([], false);
                    self.cluster_heard(is_firsthand);
                }
                self.healthz.set_heard(moment);
                self.journal.source_heard(moment);
            }
            Update::Triggered(time) if self.listing.is_none() => self.triggers.push(time),
            Update::Triggered(_) => {}
            Update::Problem(problem) => self.journal.problem(problem),
            Update::Failure(failure) => self.journal.source_failed(&failure),
        }
        Ok(())
    }

    /// True if the state has changed.
    fn take_changes(
        &mut self,
        changes: impl IntoIterator<Item = Change>,
        is_first_list: bool,
    ) -> bool {
        let (mut touched, mut has_changed) = (BTreeSet::new(), is_first_list);
        let (mut is_disputed, mut is_disputed_by_a_peer) = (is_first_list, false);
        for change in changes {
            if let Change::Put(Object::Slice(slice)) = &change {
                is_disputed |= slice.endpoints.iter().any(|e| self.state.is_unconfirmed(e));
                is_disputed_by_a_peer |=
                    slice.endpoints.iter().any(|e| self.state.is_disputed_by_a_peer(e));
            }
            has_changed |= self.state.apply(change, &mut touched);
        }
        let has_rebooted = self.is_listed_as_before_reboot();
        if has_rebooted != self.state.has_rebooted() {
            self.state.note(Finding::Rebooted(has_rebooted), &mut touched);
            (has_changed, is_disputed) = (true, true);
        }
        if is_disputed {
            self.runtime.refresh();
        }
        if self.inform_of_peers() || is_disputed || is_disputed_by_a_peer {
            self.note_corrections();
        }
        if let Some(saver) = self.saver.as_mut().filter(|_| has_changed) {
            saver.note_change(&touched);
        }
        self.applier.touched.append(&mut touched);
        self.has_news_for_peers |= has_changed;
        has_changed
    }

    fn cluster_heard(&mut self, is_proven: bool) {
        if let Some(pool) = self.pool.as_mut().filter(|_| !self.state.has_rebooted()) {
            pool.cluster_heard(is_proven, Instant::now());
            self.take_peers();
        }
    }

    fn take_peers(&mut self) {
        self.pool.iter_mut().for_each(Pool::take_view);
        if self.inform_of_peers() {
            self.note_corrections();
        }
    }

    fn inform_of_peers(&mut self) -> bool {
        let Self { pool, planner, state, applier, .. } = self;
        pool.as_mut().is_some_and(|pool| pool.inform(planner, state, &mut applier.touched))
    }

    /// A proxy's store outlasts a reboot. It is current once the Node in it has this boot's id.
    fn is_listed_as_before_reboot(&self) -> bool {
        let own = self.state.node(self.state.own_node().as_str());
        !self.is_firsthand
            && !self.has_stable_pod_addresses
            && own
                .and_then(|own| own.boot_id.as_deref())
                .is_some_and(|id| id != snapshot::boot_id())
    }

    fn take_pods(&mut self) {
        let pods = self.runtime.pods.borrow_and_update().clone();
        self.state.note(Finding::Pods(pods), &mut self.applier.touched);
        self.has_news_for_peers = true;
        // With no state yet, it would wipe the earlier agent's.
        if self.is_serving {
            self.note_corrections();
        }
    }

    fn note_corrections(&mut self) {
        let corrections = self.state.corrections();
        self.corrections.set_all(&corrections);
        self.state.note(Finding::Corrections(corrections), &mut self.applier.touched);
    }

    fn set_network(&mut self, network: Network) {
        self.state.apply(Change::Addresses(network.addresses()), &mut self.applier.touched);
        (self.network, self.devices_due) = (network, Some(Instant::now()));
        self.runtime.refresh();
        self.has_news_for_peers = true;
    }

    fn serve(&mut self) -> anyhow::Result<()> {
        let is_full_list = self.listing.is_none();
        if let Some(monitor) = &mut self.monitor {
            monitor.resume(&self.planner, &self.state, is_full_list);
        }
        self.apply_plan();
        if !std::mem::replace(&mut self.is_serving, true) {
            let failure = self.datapath.activate(&self.network)?;
            self.note_devices(failure);
            if let Err(error) = self.resume_outages() {
                warn!("cannot tell which outages go on: {error}");
            }
        }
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
        let timers = [self.applier.next_timer(), self.devices_due];
        timers.into_iter().flatten().min().filter(|_| self.is_serving)
    }

    fn reconcile(&mut self) {
        if !self.is_serving {
            return;
        }
        self.apply_plan();
        if self.devices_due.is_some_and(|due| due <= Instant::now()) {
            let failure = self.datapath.follow_devices(&self.network);
            self.note_devices(failure);
        }
        if let Some(pool) =
            self.pool.as_mut().filter(|_| std::mem::take(&mut self.has_news_for_peers))
        {
            pool.publish(&self.planner, &self.state, &self.network);
        }
        let own = self.state.node(self.planner.topology.node.as_str());
        self.healthz.set_condition(Condition {
            is_behind: self.applier.is_behind(),
            lacks_an_uplink: self.device_failure.as_ref().is_some_and(|f| f.is_of_uplink),
            node_is_leaving: own.is_some_and(|node| node.is_leaving),
        });
        if self.applier.reconciler.take_udp_change()
            && let Some(follower) = &self.follower
        {
            follower.wake();
        }
    }

    fn apply_plan(&mut self) {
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
        applier.apply(planner, state);
        if has_changes {
            journal.metrics.note_sync(started.elapsed());
        }
        journal.ejections(state, &ejections);
        self.triggers.drain(..).for_each(|time| journal.metrics.note_programmed(time));
        applier.problems.drain(..).for_each(|problem| journal.problem(problem));
        for (frontend, is_out) in std::mem::take(&mut applier.reconciler.outages) {
            journal.outage(planner, state, frontend, is_out);
        }
    }

    fn note_devices(&mut self, failure: Option<DeviceFailure>) {
        self.devices_due = failure.as_ref().map(|_| Instant::now() + RETRY_AFTER);
        if let Some(DeviceFailure { message, .. }) = &failure
            && self.device_failure.as_ref().is_none_or(|earlier| earlier.message != *message)
        {
            error!("{message}");
        }
        self.device_failure = failure;
    }
}
