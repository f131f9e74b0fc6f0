//! The state machine of one node whose endpoints are kept. It does no I/O and reads no clock.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::KeptBecause;
use crate::cluster::{Connected, Contact, Endpoint, Name, Node, PodId, Readiness};

/// How long the cluster must be reachable before a Node that stays `Unknown` loses its endpoints.
/// By default, the control plane itself waits this long before it evicts the pods.
const LOST_GRACE: Duration = Duration::from_secs(300);
/// The control plane waits at least 40 s for a kubelet. So if a kubelet was heard within this time,
/// an event that shows its Node as `Unknown` is an old one that has arrived late.
const LATE_NEWS_WINDOW: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
enum Phase {
    /// The control plane is not known to have lost the node.
    #[default]
    Reporting,
    /// The Node is `Unknown`, so only the control plane can be marking its pods.
    Lost,
    /// The Node is Ready again, and the control plane's marks may still be on their way here.
    Returned,
    /// The Node is Ready again and those marks have arrived, so any further one is the kubelet's.
    CaughtUp,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
struct KeptEndpoint {
    ip: IpAddr,
    pod: Option<PodId>,
    /// Whether it is unknown who marked the endpoint as not ready. Reading the Node again settles
    /// that.
    is_unchecked: bool,
    /// Whether the kubelet has since reported another pod of the same slice as ready.
    is_passed_over: bool,
    #[serde(skip)]
    marked_at: Option<Instant>,
}

impl KeptEndpoint {
    /// Only a kubelet changes a pod's address, so a pod that is unready at a new address was marked
    /// by its kubelet, and does not match.
    fn is(&self, endpoint: &Endpoint) -> bool {
        (self.ip, self.pod) == (endpoint.ip, endpoint.pod)
    }
}

/// One node's loss of contact with the control plane, whether known or only suspected.
#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Outage {
    phase: Phase,
    /// When the Node last became Ready. A new value reveals an outage that no watch has shown.
    ready_since: Option<Timestamp>,
    /// The kept endpoints, by slice.
    kept: BTreeMap<Name, Vec<KeptEndpoint>>,
    /// Whether the node's pods may have other addresses than those that the cluster lists.
    pub may_have_rebooted: bool,
    /// How long the cluster has been reachable in this phase.
    #[serde(skip)]
    connected: Connected,
    #[serde(skip)]
    returned_at: Option<Instant>,
    /// When a kept endpoint last became ready, which only a kubelet can cause.
    #[serde(skip)]
    kubelet_heard_at: Option<Instant>,
}

impl Outage {
    /// Starts from what was last known of the Node.
    pub fn of(node: &Node) -> Self {
        Self {
            phase: if node.is_unreachable { Phase::Lost } else { Phase::Reporting },
            ready_since: node.readiness.since,
            kept: BTreeMap::new(),
            may_have_rebooted: false,
            connected: Connected::default(),
            returned_at: None,
            kubelet_heard_at: None,
        }
    }

    /// Takes a newer copy of the Node. `was_unreachable` is about the copy that it replaces.
    pub fn note_node(&mut self, node: &Node, was_unreachable: bool, now: Instant) {
        let Readiness { is_false, since, is_settled } = node.readiness;
        if node.is_unreachable {
            self.kubelet_heard_at.take_if(|heard_at| *heard_at + LATE_NEWS_WINDOW < now);
            return self.enter(Phase::Lost, now);
        }
        let before = std::mem::replace(&mut self.ready_since, since);
        let is_new = before.is_some() && before != since;
        if is_false {
            self.end();
        } else if was_unreachable || is_new && !is_settled {
            let has_caught_up =
                self.kubelet_heard_at.is_some_and(|at| now <= at + LATE_NEWS_WINDOW);
            self.enter(if has_caught_up { Phase::CaughtUp } else { Phase::Returned }, now);
        } else if is_settled && (is_new || self.phase != Phase::Lost) {
            self.phase = Phase::Reporting;
            self.retain(|kept| kept.is_unchecked);
        }
    }

    fn enter(&mut self, phase: Phase, now: Instant) {
        if std::mem::replace(&mut self.phase, phase) != phase {
            self.connected = Connected::default();
        }
        self.returned_at = Some(now);
        self.kept.values_mut().flatten().for_each(|kept| kept.is_unchecked = false);
    }

    /// Takes an endpoint that was ready and is not any more.
    pub fn note_unready(&mut self, slice: &Name, endpoint: &Endpoint, now: Instant) {
        self.kept.entry(slice.clone()).or_default().push(KeptEndpoint {
            ip: endpoint.ip,
            pod: endpoint.pod,
            is_unchecked: matches!(self.phase, Phase::Reporting | Phase::CaughtUp),
            is_passed_over: false,
            marked_at: Some(now),
        });
    }

    /// Forgets the slice's kept endpoints that have gone from it or serve again.
    pub fn note_slice<'a>(
        &mut self,
        slice: &Name,
        on_the_node: impl IntoIterator<Item = &'a Endpoint>,
        now: Instant,
    ) {
        let Some(all) = self.kept.get_mut(slice) else { return };
        let on_the_node = Vec::from_iter(on_the_node);
        let mut has_heard_kubelet = false;
        all.retain(|kept| {
            let serves = on_the_node.iter().find(|e| kept.is(e)).map(|e| e.ready || e.draining);
            has_heard_kubelet |= serves == Some(true);
            serves == Some(false)
        });
        if has_heard_kubelet && on_the_node.iter().any(|endpoint| endpoint.ready) {
            all.iter_mut().for_each(|kept| kept.is_passed_over = true);
        }
        if all.is_empty() {
            self.kept.remove(slice);
        }
        if has_heard_kubelet {
            self.kubelet_heard_at = Some(now);
            if self.phase != Phase::Returned && self.phase != Phase::CaughtUp {
                self.connected = Connected::default();
            }
            self.phase = Phase::CaughtUp;
        }
    }

    /// Notes that the Node as known is no older than `moment`. An unchecked endpoint that was
    /// marked before then was marked by the kubelet, and so is dropped.
    pub fn note_node_is_current(&mut self, moment: Instant) {
        self.retain(|kept| !kept.is_unchecked || kept.marked_at > Some(moment));
    }

    /// Notes that the slices as known are no older than `moment`.
    pub fn note_slices_are_current(&mut self, moment: Instant) {
        if self.phase == Phase::Returned && self.returned_at <= Some(moment) {
            self.phase = Phase::CaughtUp;
        }
    }

    pub fn note_contact(&mut self, contact: Contact) {
        let grace = if self.phase == Phase::Lost { LOST_GRACE } else { Readiness::SETTLING_TIME };
        if contact.is_proven && self.connected.note(contact) >= grace {
            self.end();
        }
    }

    pub fn end(&mut self) {
        self.phase = Phase::Reporting;
        self.kept.clear();
    }

    fn retain(&mut self, mut keeps: impl FnMut(&KeptEndpoint) -> bool) {
        self.kept.retain(|_, all| {
            all.retain(&mut keeps);
            !all.is_empty()
        });
    }

    pub fn is_over(&self) -> bool {
        self.phase == Phase::Reporting && self.kept.is_empty()
    }

    /// A value to compare before and after an event. It changes with any event that alters a plan
    /// or a snapshot, other than a change of a slice.
    pub fn summary(&self) -> impl PartialEq + use<> {
        (self.phase, self.kept.values().map(Vec::len).sum::<usize>(), self.may_have_rebooted)
    }

    /// An unchecked endpoint does not count, since it usually turns out to be just unready.
    pub fn keeps_any(&self) -> bool {
        self.kept.values().flatten().any(|kept| !kept.is_unchecked)
    }

    pub fn slices(&self) -> impl Iterator<Item = &Name> {
        self.kept.keys()
    }

    /// When the latest of the unchecked endpoints was marked, if there is one.
    pub fn unchecked_since(&self) -> Option<Instant> {
        self.kept.values().flatten().filter(|k| k.is_unchecked).filter_map(|k| k.marked_at).max()
    }

    /// Why the endpoint is kept, and whether its kubelet has since reported another pod of the
    /// slice as ready.
    pub fn find(&self, slice: &Name, endpoint: &Endpoint) -> Option<(KeptBecause, bool)> {
        let kept = self.kept.get(slice)?.iter().find(|kept| kept.is(endpoint))?;
        let because = match self.phase {
            _ if kept.is_unchecked => KeptBecause::NodeUnchecked,
            Phase::Lost => KeptBecause::NodeLost,
            Phase::Reporting | Phase::Returned | Phase::CaughtUp => KeptBecause::NodeReturned,
        };
        Some((because, kept.is_passed_over))
    }
}
