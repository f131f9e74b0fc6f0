//! Feeds the cluster state from the snapshot, the source, the container runtime and the peers.

use std::{collections::BTreeSet, net::IpAddr, time::Instant};

use jiff::Timestamp;
use lb_common::{Address, Ip, ListedPod};

use super::{
    node_reader::{Answer, NodeReader},
    pool::Pool,
};
use crate::{
    cluster::{Change, Contact, Listing, Object, Observation, OutageEvent, Pods, State},
    datapath::PinnedStore,
    plan::Planner,
    snapshot::{self, AssignmentFile, Saver, Snapshot},
    source::cri::Runtime,
};

pub struct Inputs {
    pub state: State,
    /// The frontends whose plan may have changed since the last pass over the maps.
    pub dirty: BTreeSet<Address>,
    /// Collects what the source sends until its first list has ended.
    first_list: Option<Listing>,
    /// False until the API server has confirmed the objects, which may be from an API proxy's
    /// cache.
    pub from_api_server: bool,
    /// The flag `--stable-pod-addresses`.
    has_stable_pod_addresses: bool,
    pub runtime: Runtime,
    /// Keeps the pod IP overrides across a restart of the agent, but not across a reboot.
    stored_overrides: PinnedStore<ListedPod, Ip>,
    /// `None` once the agent has left the pool, as it stops.
    pub pool: Option<Pool>,
    /// `None` with manifests, which need no snapshot.
    pub saver: Option<Saver>,
    assignment_file: AssignmentFile,
    pub node_reader: NodeReader,
}

impl Inputs {
    pub fn new(
        mut state: State,
        has_stable_pod_addresses: bool,
        runtime: Runtime,
        stored_overrides: PinnedStore<ListedPod, Ip>,
        pool: Option<Pool>,
        (saver, assignment_file): (Option<Saver>, AssignmentFile),
        node_reader: NodeReader,
    ) -> Self {
        state.restore_assignments(assignment_file.saved());
        let mut dirty = BTreeSet::new();
        state.note(Observation::PodIpOverrides(stored_overrides.entries().clone()), &mut dirty);
        Self {
            state,
            dirty,
            first_list: Some(Listing::default()),
            from_api_server: !node_reader.has_client(),
            has_stable_pod_addresses,
            runtime,
            stored_overrides,
            pool,
            saver,
            assignment_file,
            node_reader,
        }
    }

    pub fn has_full_list(&self) -> bool {
        self.first_list.is_none()
    }

    pub fn take_snapshot(&mut self, Snapshot { header, mut objects }: Snapshot) {
        let predates_reboot = !header.is_of_this_boot() && !self.has_stable_pod_addresses;
        self.state.note(Observation::ObjectsPredateReboot(predates_reboot), &mut self.dirty);
        self.saver.iter_mut().for_each(|saver| saver.current_at = header.current_at());
        // Release 0.1.0 stored Services of any size.
        for object in &mut objects {
            if let Object::Service(service) = object {
                if let Some(refused) = service.refused_for_its_size() {
                    *service = refused.into();
                }
                service.size_problem().inspect(|problem| tracing::error!("{problem}"));
            }
        }
        self.state.apply_all(objects.into_iter().map(Change::Put), &mut self.dirty);
        self.state.set_known_peers(header.peers);
        self.state.resume_outages(header.outages);
    }

    /// Works out where the snapshot's pods are now. Call it before the snapshot is served.
    pub fn locate_pods(&mut self, planner: &Planner) {
        self.apply_peer_reports(planner);
        self.update_overrides();
    }

    /// Returns whether the state has changed.
    pub fn take_changes(&mut self, planner: &Planner, changes: Vec<Change>) -> bool {
        if let Some(listing) = &mut self.first_list {
            changes.into_iter().for_each(|change| listing.take(change, &self.state));
            return false;
        }
        let has_changed = self.apply_changes(planner, changes, false);
        self.note_contact(planner, true);
        has_changed
    }

    /// Replaces the snapshot's objects by those listed. Returns false if that was done already.
    pub fn end_first_list(&mut self, planner: &Planner) -> bool {
        let Some(listing) = self.first_list.take() else { return false };
        self.apply_changes(planner, listing.into_changes(), true);
        self.state.thaw_assignments(&mut self.dirty);
        self.note_contact(planner, self.from_api_server);
        true
    }

    /// Records the source's confirmation that what it has sent was complete at `moment`.
    pub fn note_current(&mut self, planner: &Planner, moment: Instant, from_api_server: bool) {
        self.from_api_server = from_api_server;
        if let Some(saver) = &mut self.saver {
            saver.current_at = Timestamp::now().checked_sub(moment.elapsed()).ok();
        }
        if self.has_full_list() {
            // With no changes, this only decides again whether the objects predate a reboot.
            self.apply_changes(planner, [], false);
            self.note_contact(planner, from_api_server);
            if from_api_server {
                self.follow_outages(planner, OutageEvent::Current(moment));
            }
        }
    }

    /// Takes the result of reading a Node again. A failed read is ignored if the API server
    /// confirms the watches, because they will then deliver the Node's state.
    pub fn take_node(&mut self, planner: &Planner, Answer { name, node, asked_at }: Answer) {
        if node.is_some() || !self.from_api_server {
            self.follow_outages(planner, OutageEvent::NodeRead(&name, node.as_deref(), asked_at));
        }
    }

    fn follow_outages(&mut self, planner: &Planner, event: OutageEvent) {
        let mut dirty = BTreeSet::new();
        if self.state.follow_outages(event, &planner.topology, Instant::now(), &mut dirty) {
            self.saver.iter_mut().for_each(|saver| saver.note_change(&dirty));
            self.note_news_for_peers();
            self.dirty.append(&mut dirty);
        }
    }

    /// Returns whether the state has changed.
    fn apply_changes(
        &mut self,
        planner: &Planner,
        changes: impl IntoIterator<Item = Change>,
        is_first_list: bool,
    ) -> bool {
        let (mut dirty, mut has_changed) = (BTreeSet::new(), is_first_list);
        let (mut has_unconfirmed, mut has_disputed) = (is_first_list, is_first_list);
        let changes = Vec::from_iter(changes);
        for change in &changes {
            if let Change::Put(Object::Slice(slice)) = change {
                has_unconfirmed |= slice.endpoints.iter().any(|e| self.state.is_unconfirmed(e));
                has_disputed |= slice.endpoints.iter().any(|e| self.state.is_disputed(e));
            }
        }
        self.follow_outages(planner, OutageEvent::Changes(&changes));
        has_changed |= self.state.apply_all(changes, &mut dirty);
        if is_first_list || !self.node_reader.has_client() {
            self.follow_outages(planner, OutageEvent::Current(Instant::now()));
        }
        let predates_reboot = self.list_predates_reboot();
        if predates_reboot != self.state.objects_predate_reboot() {
            self.state.note(Observation::ObjectsPredateReboot(predates_reboot), &mut dirty);
            (has_changed, has_disputed) = (true, true);
        }
        if has_unconfirmed {
            self.runtime.refresh();
        }
        if self.apply_peer_reports(planner) || has_disputed {
            self.update_overrides();
        }
        if has_changed {
            self.saver.iter_mut().for_each(|saver| saver.note_change(&dirty));
            self.note_news_for_peers();
        }
        self.dirty.append(&mut dirty);
        has_changed
    }

    /// An API proxy's cache survives a reboot. The cache is current once its copy of this Node has
    /// this boot's id.
    fn list_predates_reboot(&self) -> bool {
        let own = self.state.node(self.state.own_node().as_str());
        let listed_boot = own.and_then(|own| own.boot_id.as_deref());
        !self.from_api_server
            && !self.has_stable_pod_addresses
            && listed_boot.is_some_and(|id| id != snapshot::boot_id())
    }

    /// Contact with the API server is what makes kept endpoints and silent peers' reports expire.
    fn note_contact(&mut self, planner: &Planner, is_proven: bool) {
        let contact =
            Contact { is_proven, from_api_server: self.from_api_server, at: Instant::now() };
        self.follow_outages(planner, OutageEvent::Contact(contact));
        if let Some(pool) = self.pool.as_mut().filter(|_| !self.state.objects_predate_reboot()) {
            pool.note_contact(contact);
            self.take_peers(planner);
        }
    }

    pub fn take_peers(&mut self, planner: &Planner) {
        self.pool.iter_mut().for_each(Pool::take_view);
        if self.apply_peer_reports(planner) {
            self.update_overrides();
        }
    }

    /// Returns whether any peer's report has changed.
    fn apply_peer_reports(&mut self, planner: &Planner) -> bool {
        let Some(pool) = &mut self.pool else { return false };
        let has_changed = pool.apply_reports(planner, &mut self.state, &mut self.dirty);
        if *self.state.known_peers() != pool.known_peers() {
            self.state.set_known_peers(pool.known_peers());
            // The previous agent's snapshot stays until this agent has a full list to replace it.
            if let Some(saver) = self.saver.as_mut().filter(|_| self.first_list.is_none()) {
                saver.note_change(&BTreeSet::new());
            }
        }
        has_changed
    }

    pub fn set_pods(&mut self, pods: Option<Pods>, is_serving: bool) {
        self.state.note(Observation::Pods(pods), &mut self.dirty);
        self.note_news_for_peers();
        // A state with no objects yet would erase the previous agent's overrides.
        if is_serving {
            self.update_overrides();
        }
    }

    fn update_overrides(&mut self) {
        let (all, to_store) = self.state.pod_ip_overrides();
        self.stored_overrides.set_all(&to_store);
        self.state.note(Observation::PodIpOverrides(all), &mut self.dirty);
    }

    /// Call it for any change of the node's network, since a new device may belong to a new pod.
    pub fn set_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        self.state.apply(Change::Addresses(addresses), &mut self.dirty);
        self.runtime.refresh();
        self.note_news_for_peers();
    }

    pub fn save_assignments(&mut self) {
        if self.assignment_file.save(self.state.assignments()) {
            self.note_news_for_peers();
        }
    }

    pub fn note_news_for_peers(&mut self) {
        self.pool.iter_mut().for_each(Pool::note_news);
    }
}
