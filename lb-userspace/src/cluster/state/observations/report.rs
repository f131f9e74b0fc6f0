//! What a node's agent tells its peers about its pods.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use lb_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{Observed, Pods, address_in};
use crate::{
    cluster::{Endpoint, PodId, State},
    util::ip::is_routable_unicast,
};

/// A node's report. Its fields are sent in this order, so they are part of the peers' protocol.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct PodReport {
    pub pods: Pods,
    /// Whether the node's pods that are missing from `pods` must not be used. A node sets this when
    /// the cluster's addresses for it predate its reboot, or when its pods do not fit in a report.
    pub excludes_unlisted_pods: bool,
    /// The probed addresses whose backends the node has ejected.
    pub ejected: BTreeSet<(SocketAddr, Protocol)>,
}

impl PodReport {
    /// The first usable address of each pod that has one.
    pub fn pod_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.pods.values().filter_map(|ips| routable(ips).next())
    }

    /// `None` if the report says nothing about the endpoint.
    pub(super) fn observed_ip(&self, pod: PodId, endpoint: &Endpoint) -> Option<Observed> {
        let is_held_by_another_pod =
            || pod != PodId::UNKNOWN && self.pods.values().flatten().any(|&ip| ip == endpoint.ip);
        match self.pods.get(&pod) {
            Some(ips) => Some(address_in(&Vec::from_iter(routable(ips)), endpoint)),
            None => {
                (self.excludes_unlisted_pods || is_held_by_another_pod()).then_some(Observed::Gone)
            }
        }
    }
}

/// What this node currently knows from one of its peers.
#[derive(Clone, Debug, PartialEq)]
pub enum PeerReport {
    /// No agent on that node is reporting, so the pod IP overrides from its last report are used.
    /// With `may_have_rebooted`, the listed addresses may predate a reboot, and are not used
    /// either.
    Awaited {
        may_have_rebooted: bool,
    },
    Received(Arc<PodReport>),
    /// The node does not answer. Its pods are not used, since they may return at other addresses.
    Dead,
}

impl State {
    pub fn report(&self) -> PodReport {
        let observations = &self.observations;
        let listed: BTreeSet<_> =
            observations.pod_ip_overrides.keys().map(|listed| listed.pod).collect();
        let mut pods: Pods = match &observations.pods {
            // Pods that have gone are of no interest once no slice lists them.
            Some(pods) => {
                let pods = pods
                    .iter()
                    .filter(|(pod, ips)| !ips.is_empty() || listed.contains(&pod.number()));
                pods.map(|(&pod, ips)| (pod, ips.clone())).collect()
            }
            None => self.overridden_pods(),
        };
        pods.values_mut().for_each(|ips| *ips = routable(ips).collect());
        // Peers ignore the ejections of endpoints that are not on this node, so those are left out.
        let own = self.node(self.own_node().as_str());
        let is_local = |ip| {
            observations.pod_ips.contains(&ip) || own.is_some_and(|own| own.addresses.contains(&ip))
        };
        let ejected = self
            .ejected()
            .iter()
            .filter(|probed| observations.pods.is_none() || is_local(probed.ip_addr()));
        let ejected = ejected.filter_map(key).collect();
        PodReport { pods, excludes_unlisted_pods: observations.objects_predate_reboot, ejected }
    }

    /// This node's pods as the overrides have them, for use while the runtime cannot be asked.
    fn overridden_pods(&self) -> Pods {
        let mut pods = Pods::new();
        if self.observations.pod_ip_overrides.is_empty() {
            return pods;
        }
        for (_, endpoint) in self.endpoints().filter(|(_, endpoint)| self.is_here(endpoint)) {
            if let Some((pod, observed)) = endpoint.pod.zip(self.observed_ip(endpoint)) {
                let ips = pods.entry(pod).or_default();
                *ips = BTreeSet::from_iter(ips.iter().copied().chain(observed.ip()))
                    .into_iter()
                    .collect();
            }
        }
        pods
    }

    pub fn peer_report(&self, endpoint: &Endpoint) -> Option<&PeerReport> {
        self.observations.peers.get(endpoint.node_name()?)
    }

    /// Whether the node is a peer from which this agent has a current report.
    pub fn is_live_peer(&self, node: &str) -> bool {
        matches!(self.observations.peers.get(node), Some(PeerReport::Received(_)))
    }

    /// Whether the endpoint's own node is dead, or reports that it has ejected the address
    /// `probed`.
    pub fn is_ejected_by_its_node(&self, endpoint: &Endpoint, probed: &Address) -> bool {
        match self.peer_report(endpoint) {
            Some(PeerReport::Dead) => true,
            Some(PeerReport::Received(report)) => {
                key(probed).is_some_and(|key| report.ejected.contains(&key))
            }
            Some(PeerReport::Awaited { .. }) | None => false,
        }
    }
}

/// The addresses that a pod's clients may be sent to. A received report is filtered too, because a
/// peer can claim any address, and release 0.1.0 includes its pods' link-local ones.
fn routable(ips: &[IpAddr]) -> impl Iterator<Item = IpAddr> {
    ips.iter().map(IpAddr::to_canonical).filter(|&ip| is_routable_unicast(ip))
}

fn key(probed: &Address) -> Option<(SocketAddr, Protocol)> {
    let protocol = Protocol::ALL.into_iter().find(|&protocol| probed.has_protocol(protocol))?;
    Some((probed.socket_addr(), protocol))
}
