//! Takes news into the cluster state: from the snapshot, the source, the runtime and the peers.

use std::{collections::BTreeSet, time::Instant};

use tracing::{info, warn};

use super::{Agent, credence::Contact, pool::Pool};
use crate::{
    cluster::{Change, Finding, Object},
    network::Network,
    snapshot::{self, Snapshot},
    source::Update,
};

impl Agent {
    pub(super) fn start_from(&mut self, snapshot: Snapshot) -> anyhow::Result<()> {
        let Snapshot { header, objects } = snapshot;
        let touched = &mut self.applier.touched;
        let has_rebooted = !header.is_of_this_boot() && !self.has_stable_pod_addresses;
        self.state.note(Finding::Rebooted(has_rebooted), touched);
        objects.into_iter().for_each(|object| _ = self.state.apply(Change::Put(object), touched));
        self.state.set_acquaintances(header.peers);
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

    pub(super) fn take(&mut self, update: Update) -> anyhow::Result<()> {
        match update {
            Update::Changes(changes) => match &mut self.listing {
                Some(listing) => changes.into_iter().for_each(|c| listing.take(c, &self.state)),
                None => {
                    self.take_changes(changes, false);
                    self.cluster_heard(true);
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

    fn take_changes(&mut self, changes: impl IntoIterator<Item = Change>, is_first_list: bool) {
        let (mut touched, mut has_changed) = (BTreeSet::new(), is_first_list);
        let (mut is_unconfirmed, mut is_disputed) = (is_first_list, is_first_list);
        for change in changes {
            if let Change::Put(Object::Slice(slice)) = &change {
                is_unconfirmed |= slice.endpoints.iter().any(|e| self.state.is_unconfirmed(e));
                is_disputed |= slice.endpoints.iter().any(|e| self.state.is_disputed(e));
            }
            has_changed |= self.state.apply(change, &mut touched);
        }
        if has_changed {
            self.follow_cluster();
        }
        let has_rebooted = self.is_listed_as_before_reboot();
        if has_rebooted != self.state.has_rebooted() {
            self.state.note(Finding::Rebooted(has_rebooted), &mut touched);
            (has_changed, is_disputed) = (true, true);
        }
        if is_unconfirmed {
            self.runtime.refresh();
        }
        if self.inform_of_peers() || is_disputed {
            self.note_corrections();
        }
        if let Some(saver) = self.saver.as_mut().filter(|_| has_changed) {
            saver.note_change(&touched);
        }
        self.applier.touched.append(&mut touched);
        self.has_news_for_peers |= has_changed;
    }

    fn cluster_heard(&mut self, is_proven: bool) {
        if let Some(pool) = self.pool.as_mut().filter(|_| !self.state.has_rebooted()) {
            pool.cluster_heard(Contact {
                is_proven,
                is_firsthand: self.is_firsthand,
                at: Instant::now(),
            });
            self.take_peers();
        }
    }

    pub(super) fn take_peers(&mut self) {
        self.pool.iter_mut().for_each(Pool::take_view);
        if self.inform_of_peers() {
            self.note_corrections();
        }
    }

    fn inform_of_peers(&mut self) -> bool {
        let Self { pool: Some(pool), planner, state, applier, .. } = self else { return false };
        let has_changed = pool.inform(planner, state, &mut applier.touched);
        if *state.acquaintances() != pool.acquaintances() {
            state.set_acquaintances(pool.acquaintances());
            // Until then the snapshot is not this agent's to write.
            if let Some(saver) = self.saver.as_mut().filter(|_| self.listing.is_none()) {
                saver.note_change(&BTreeSet::new());
            }
        }
        has_changed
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

    pub(super) fn take_pods(&mut self) {
        let pods = self.runtime.pods.borrow_and_update().clone();
        self.state.note(Finding::Pods(pods), &mut self.applier.touched);
        self.has_news_for_peers = true;
        // With no state yet, it would wipe the earlier agent's.
        if self.is_serving {
            self.note_corrections();
        }
    }

    fn note_corrections(&mut self) {
        let (corrections, to_leave) = self.state.corrections();
        self.corrections.set_all(&to_leave);
        self.state.note(Finding::Corrections(corrections), &mut self.applier.touched);
    }

    pub(super) fn set_network(&mut self, network: Network) {
        self.state.apply(Change::Addresses(network.addresses()), &mut self.applier.touched);
        (self.network, self.devices_due) = (network, Some(Instant::now()));
        self.update_surroundings();
        self.runtime.refresh();
        self.has_news_for_peers = true;
    }
}
