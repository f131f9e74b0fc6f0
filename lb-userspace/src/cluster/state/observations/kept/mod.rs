//! Keeps the pool's endpoints that are unready only because the control plane lost their node.
//!
//! When a kubelet stops reporting, the node lifecycle controller sets its Node's `Ready` condition
//! to `Unknown`, and then marks each of its pods as not ready (`MarkPodsNotReady`). On its return
//! the kubelet reports the Node first. It corrects the pods later, once its own watch has shown it
//! the marks (`needsReconcile` in its status manager).
//!
//! A slice does not say who marked an endpoint, so the agent infers that from the Node's history.
//! Slices and Nodes come over separate watches, either of which can be the first to recover. So if
//! an endpoint turns unready while its Node seems fine, it is kept until the agent has read that
//! Node again.

mod outage;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    time::Instant,
};

use lb_common::Address;
use outage::Outage;
use serde::{Deserialize, Serialize};

use crate::cluster::{
    Change, Contact, Endpoint, Kind, Name, Node, Object, PeerReport, Slice, State, Topology,
};

/// The outage of each node that has one.
pub type Outages = BTreeMap<Name, Outage>;

/// Why an endpoint is in use although the cluster lists it as not ready.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum KeptBecause {
    /// It was ready until the control plane lost its node.
    NodeLost,
    /// It was ready until the control plane lost its node, and its Node is Ready again.
    NodeReturned,
    /// It has just turned unready, and the agent is reading its Node again.
    NodeUnchecked,
    /// Its Service has `nearside/trust-local-health`.
    TrustLocalHealth,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kept {
    pub because: KeptBecause,
    /// Whether it counts as terminating and still serving, and not as ready.
    pub is_draining: bool,
}

/// What can start, explain or end an outage.
pub enum OutageEvent<'a> {
    /// The state is about to take these changes.
    Changes(&'a [Change]),
    /// The result of a request for the Node, and the time at which the request was sent. The Node
    /// is `None` if it could not be read.
    NodeRead(&'a Name, Option<&'a Node>, Instant),
    /// All objects are known to be no older than this.
    Current(Instant),
    Contact(Contact),
}

impl State {
    /// Applies `event`, and adds to `dirty` every frontend whose plan it can alter. Returns whether
    /// an existing outage has ended, or has changed in a way that can alter a plan or a snapshot.
    pub fn follow_outages(
        &mut self,
        event: OutageEvent,
        topology: &Topology,
        now: Instant,
        dirty: &mut BTreeSet<Address>,
    ) -> bool {
        let mut outages = std::mem::take(&mut self.observations.outages);
        let before = Vec::from_iter(outages.iter().map(|(node, o)| (node.clone(), o.summary())));
        match event {
            OutageEvent::Changes(changes) => {
                // A list has its slices before its Nodes, but the Nodes explain the slices.
                self.follow_nodes(&mut outages, changes, topology, now);
                self.follow_slices(&mut outages, changes, topology, now);
            }
            OutageEvent::NodeRead(name, node, asked_at) => {
                // If nothing is unchecked any more, the watch has already delivered a newer copy.
                if let Some(outage) =
                    outages.get_mut(name).filter(|o| o.unchecked_since().is_some())
                {
                    if let Some(node) = node {
                        outage.may_have_rebooted |=
                            self.node(name.as_str()).is_some_and(|old| has_rebooted(old, node));
                        outage.note_node(node, false, now);
                    }
                    outage.note_node_is_current(asked_at);
                }
            }
            OutageEvent::Current(moment) => outages.values_mut().for_each(|outage| {
                outage.note_node_is_current(moment);
                outage.note_slices_are_current(moment);
            }),
            OutageEvent::Contact(contact) => {
                outages.values_mut().for_each(|outage| outage.note_contact(contact));
            }
        }
        outages.retain(|_, outage| !outage.is_over());
        // A new outage is left out, since its endpoints come from a changed slice, and applying
        // that change marks the frontends.
        let changed = before
            .iter()
            .filter(|(node, old)| outages.get(node).is_none_or(|new| new.summary() != *old));
        let changed = Vec::from_iter(changed.map(|(node, _)| node));
        self.mark_slices(changed.iter().flat_map(|node| self.slices_on(node.as_str())), dirty);
        self.observations.outages = outages;
        !changed.is_empty()
    }

    fn follow_nodes(
        &self,
        outages: &mut Outages,
        changes: &[Change],
        topology: &Topology,
        now: Instant,
    ) {
        let mut latest = HashMap::new();
        for change in changes {
            match change {
                Change::Put(Object::Node(new)) => {
                    let old = latest.insert(&new.name, &**new).or(self.node(new.name.as_str()));
                    let Some(old) = old else { continue };
                    if (old.is_unreachable, old.readiness) == (new.is_unreachable, new.readiness) {
                        continue;
                    }
                    // A kubelet that reported its own Node as not ready could reach the API server,
                    // so there was no outage.
                    if old.readiness.is_false && !new.is_unreachable {
                        continue;
                    }
                    if let Some(outage) = self.outage_in(outages, old, topology) {
                        outage.may_have_rebooted |= has_rebooted(old, new);
                        outage.note_node(new, old.is_unreachable, now);
                    }
                }
                Change::Remove(Kind::Node, name) => _ = outages.remove(name),
                Change::KeepOnly(Kind::Node, listed) => outages.retain(|n, _| listed.contains(n)),
                _ => {}
            }
        }
    }

    fn follow_slices(
        &self,
        outages: &mut Outages,
        changes: &[Change],
        topology: &Topology,
        now: Instant,
    ) {
        let mut latest = HashMap::new();
        for change in changes {
            match change {
                Change::Put(Object::Slice(new)) => {
                    let known = || self.slices.get(&new.name).map(|slice| &**slice);
                    let Some(old) = latest.insert(&new.name, &**new).or_else(known) else {
                        continue;
                    };
                    for (name, outage) in outages.iter_mut() {
                        let is_there = |e: &&Endpoint| e.node.as_deref() == Some(name.as_str());
                        outage.note_slice(&new.name, new.endpoints.iter().filter(is_there), now);
                    }
                    for endpoint in turned_unready(old, new) {
                        let node = endpoint.node.as_deref().and_then(|name| self.node(name));
                        let node = node.filter(|node| !node.readiness.is_false);
                        if let Some(outage) =
                            node.and_then(|n| self.outage_in(outages, n, topology))
                        {
                            outage.note_unready(&new.name, endpoint, now);
                        }
                    }
                }
                Change::Remove(Kind::Slice, name) => {
                    outages.values_mut().for_each(|outage| outage.note_slice(name, [], now));
                }
                _ => {}
            }
        }
    }

    /// The node's outage, which is started if need be. `None` if the node is neither in this pool
    /// nor a peer.
    fn outage_in<'a>(
        &self,
        outages: &'a mut Outages,
        node: &Node,
        topology: &Topology,
    ) -> Option<&'a mut Outage> {
        let pool = self.node(self.own_node().as_str()).and_then(|own| topology.pool_of(own));
        let is_near = node.name == *self.own_node()
            || pool.is_some() && pool == topology.pool_of(node)
            || self.known_peers().contains(&node.name);
        let outage = is_near.then(|| outages.entry(node.name.clone()))?;
        let outage = outage.or_insert_with(|| Outage::of(node));
        outage.may_have_rebooted |= self.objects_predate_reboot();
        Some(outage)
    }

    /// Whether and why an endpoint that the cluster lists as not ready is kept. The caller must
    /// still judge its health.
    pub fn kept(&self, slice: &Slice, endpoint: &Endpoint) -> Option<Kept> {
        let outage = self.observations.outages.get(endpoint.node_name()?)?;
        let (because, is_passed_over) = outage.find(&slice.name, endpoint)?;
        let may_have_moved =
            outage.may_have_rebooted && endpoint.pod.is_some() && !self.is_at_its_node(endpoint);
        if may_have_moved && self.observed_ip(endpoint).is_none() {
            return None;
        }
        // A pod drains once its kubelet has reported other pods as ready, unless its Service has
        // affinity. The kubelet may be about to report this pod too, and draining would cost it
        // the clients that have affinity to it.
        let has_affinity = || self.service_of(slice).is_some_and(|s| s.affinity_seconds > 0);
        Some(Kept {
            because,
            is_draining: endpoint.terminating || is_passed_over && !has_affinity(),
        })
    }

    /// Whether a kept endpoint is on a lost node, and only a probe could show that it is alive.
    /// That is not so on a known peer whose report is awaited, since the peer will soon either
    /// report or count as dead.
    pub fn is_in_doubt(&self, endpoint: &Endpoint, kept: Kept) -> bool {
        let is_known = |node| self.known_peers().contains(node);
        let is_a_peer = match self.peer_report(endpoint) {
            Some(PeerReport::Received(_)) => true,
            Some(PeerReport::Awaited { .. }) => endpoint.node_name().is_some_and(is_known),
            Some(PeerReport::Dead) | None => false,
        };
        kept.because == KeptBecause::NodeLost && !self.is_here(endpoint) && !is_a_peer
    }

    /// Every kept endpoint, with its slice.
    pub fn kept_endpoints(&self) -> impl Iterator<Item = (&Slice, &Endpoint)> {
        let names =
            BTreeSet::from_iter(self.observations.outages.values().flat_map(Outage::slices));
        let slices = names.into_iter().filter_map(|name| self.slices.get(name));
        let endpoints = slices.flat_map(|slice| slice.endpoints.iter().map(move |e| (&**slice, e)));
        endpoints.filter(|(slice, endpoint)| self.kept(slice, endpoint).is_some())
    }

    /// Whether any of this node's own pods is kept, so that its true readiness is not known.
    pub fn keeps_own_pods(&self) -> bool {
        self.observations.outages.get(self.own_node()).is_some_and(Outage::keeps_any)
    }

    /// The Nodes that must be read again, each with the time that the request must not predate.
    pub fn unchecked_nodes(&self) -> impl Iterator<Item = (&Name, Instant)> {
        let outages = self.observations.outages.iter();
        outages.filter_map(|(name, outage)| Some((name, outage.unchecked_since()?)))
    }

    pub fn outages(&self) -> &Outages {
        &self.observations.outages
    }

    /// Takes over the outages of a snapshot. Call it before the first plan.
    pub fn resume_outages(&mut self, mut outages: Outages) {
        outages.values_mut().for_each(|o| o.may_have_rebooted |= self.objects_predate_reboot());
        self.observations.outages = outages;
    }
}

fn has_rebooted(old: &Node, new: &Node) -> bool {
    old.boot_id.is_some() && old.boot_id != new.boot_id
}

/// The endpoints of `new` that do not serve, and that were ready in `old`.
fn turned_unready<'a>(old: &'a Slice, new: &'a Slice) -> Vec<&'a Endpoint> {
    let mut unready = Vec::from_iter(new.endpoints.iter().filter(|e| !e.ready && !e.draining));
    if !unready.is_empty() {
        let identity = |endpoint: &'a Endpoint| (endpoint.ip, endpoint.pod, &endpoint.node);
        let ready = old.endpoints.iter().filter(|e| e.ready && !e.is_foreign);
        let ready: HashSet<_> = ready.map(identity).collect();
        unready.retain(|&endpoint| ready.contains(&identity(endpoint)));
    }
    unready
}
