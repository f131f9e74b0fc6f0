//! What a node's agent tells its peers about its pods.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use lb_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{Observed, Pods, address_in};
use crate::cluster::{Endpoint, PodId, State};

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
    pub fn is_valid(&self) -> bool {
        self.pods.values().flatten().all(|&ip| usable(ip) == Some(ip))
    }

    /// `None` if the report says nothing about the endpoint.
    pub(super) fn observed_ip(&self, pod: PodId, endpoint: &Endpoint) -> Option<Observed> {
        let is_held_by_another_pod =
            || pod != PodId::UNKNOWN && self.pods.values().flatten().any(|&ip| ip == endpoint.ip);
        match self.pods.get(&pod) {
            Some(ips) => Some(match address_in(ips, endpoint) {
                Observed::At(ip) if is_link_local(ip) => Observed::Gone,
                observed => observed,
            }),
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
    /// With `may_have_rebooted`, the listed addresses may predate a reboot, and are not used either.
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
        pods.values_mut().for_each(|ips| *ips = ips.iter().copied().filter_map(usable).collect());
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

    /// Whether the endpoint's own node is dead, or reports that it has ejected the address `probed`.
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

/// Filters out addresses that no pod has. A loopback one would lead a peer's clients to that peer.
fn usable(ip: IpAddr) -> Option<IpAddr> {
    Some(ip.to_canonical())
        .filter(|ip| !ip.is_loopback() && !ip.is_unspecified() && !ip.is_multicast())
}

/// Kubernetes allows no such address in an EndpointSlice, since a cloud's metadata service has one.
/// A peer must not be able to send this node's clients there either.
fn is_link_local(ip: IpAddr) -> bool {
    match ip {
        IpAddr::V4(ip) => ip.is_link_local(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    }
}

fn key(probed: &Address) -> Option<(SocketAddr, Protocol)> {
    let protocol = Protocol::ALL.into_iter().find(|&protocol| probed.has_protocol(protocol))?;
    Some((probed.socket_addr(), protocol))
}
