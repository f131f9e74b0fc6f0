//! What this node and its peers have observed: where pods really are, and which backends fail.
//!
//! Observations take precedence over the API server's objects, which go stale while it is away.

mod kept;
mod report;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::{IpAddr, Ipv6Addr},
};

use lb_common::{Address, Ip, ListedPod};

pub use kept::{Kept, KeptBecause, OutageEvent, Outages};
pub use report::{PeerReport, PodReport};
use serde::{Deserialize, Serialize};

use super::{State, dirty::Marks};
use crate::cluster::{Endpoint, Name, PodId, Slice};

/// Half of the capacity of the pinned map `corrections`, so that this node's own pods always fit.
const MAX_REMOTE_OVERRIDES: usize = 1024;

/// The addresses of a node's pods. A pod that has stopped or gone has none. Pods on the host's
/// network are left out.
pub type Pods = BTreeMap<PodId, Box<[IpAddr]>>;

/// The address that the runtime or a peer last gave for each pod, or zero if the pod had none. The
/// key includes the address that the cluster listed then, so an override ends when that changes.
pub type PodIpOverrides = BTreeMap<ListedPod, Ip>;

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// This node's pods, or `None` while the container runtime cannot be asked.
    Pods(Option<Pods>),
    /// These are used while the runtime cannot be asked, and for peers that have not reported.
    PodIpOverrides(PodIpOverrides),
    /// The peers whose report has changed. With `None`, the API server's endpoints are used as
    /// listed.
    Peers(Vec<(Name, Option<PeerReport>)>),
    /// Whether the objects are from before this node's last reboot, after which pods get new
    /// addresses.
    ObjectsPredateReboot(bool),
    /// Whether this backend is ejected.
    Ejected(Address, bool),
    /// Whether this backend loses or ignores its clients' requests, though no probe has failed.
    Degraded(Address, bool),
    /// Whether this backend is in use again, and has yet to prove that it has recovered.
    OnProbation(Address, bool),
    /// Whether this address has passed a probe while the control plane has lost its node.
    PassedProbe(Address, bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Cluster,
    Runtime,
    Peer,
}

/// What the runtime or a peer says about one endpoint's pod.
#[derive(Clone, Copy, PartialEq)]
enum Observed {
    At(IpAddr),
    /// The pod has no address now, or another pod may have the one that the cluster lists.
    Gone,
}

impl Observed {
    fn ip(self) -> Option<IpAddr> {
        match self {
            Self::At(ip) => Some(ip),
            Self::Gone => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Observations {
    pods: Option<Pods>,
    pod_ip_overrides: PodIpOverrides,
    peers: BTreeMap<Name, PeerReport>,
    /// The peers that have ever sent a message. The other nodes may have no agent at all.
    known_peers: BTreeSet<Name>,
    /// All addresses in `pods`, for quick lookups.
    pod_ips: BTreeSet<IpAddr>,
    objects_predate_reboot: bool,
    ejected: BTreeSet<Address>,
    degraded: BTreeSet<Address>,
    on_probation: BTreeSet<Address>,
    vouched: BTreeSet<Address>,
    outages: Outages,
}

impl State {
    /// Applies `observation`, and adds to `dirty` every frontend whose plan it can alter.
    pub fn note(&mut self, observation: Observation, dirty: &mut BTreeSet<Address>) {
        let observations = &mut self.observations;
        let (probed, set, is_member) = match observation {
            Observation::Pods(pods) => {
                observations.pod_ips =
                    pods.iter().flat_map(Pods::values).flatten().copied().collect();
                observations.pods = pods;
                return self.mark_local_pods(dirty);
            }
            Observation::PodIpOverrides(pod_ip_overrides)
                if pod_ip_overrides == observations.pod_ip_overrides =>
            {
                return;
            }
            Observation::PodIpOverrides(pod_ip_overrides) => {
                observations.pod_ip_overrides = pod_ip_overrides;
                let is_hit = |e: &Endpoint| e.pod.is_some() && self.is_overridden(e);
                let slices = self.observed_slices().filter(|s| s.endpoints.iter().any(is_hit));
                return self.mark_slices(slices, dirty);
            }
            Observation::Peers(reports) => {
                let names: BTreeSet<_> = reports.iter().map(|(name, _)| name.clone()).collect();
                for (name, report) in reports {
                    if let Some(report) = report {
                        observations.peers.insert(name, report);
                    } else if observations.peers.remove(&name) == Some(PeerReport::Dead) {
                        // From here on, the API server's endpoints are used for the dead node.
                        observations.outages.remove(&name);
                    }
                }
                let slices = names.iter().flat_map(|name| self.slices_on(name.as_str()));
                return self.mark_slices(slices, dirty);
            }
            Observation::ObjectsPredateReboot(objects_predate_reboot)
                if objects_predate_reboot == observations.objects_predate_reboot =>
            {
                return;
            }
            Observation::ObjectsPredateReboot(objects_predate_reboot) => {
                observations.objects_predate_reboot = objects_predate_reboot;
                return self.mark_endpoints(|e| e.pod.is_some(), dirty);
            }
            Observation::Ejected(probed, is_ejected) => {
                (probed, &mut observations.ejected, is_ejected)
            }
            Observation::Degraded(backend, is_degraded) => {
                (backend, &mut observations.degraded, is_degraded)
            }
            Observation::OnProbation(backend, is_on_probation) => {
                (backend, &mut observations.on_probation, is_on_probation)
            }
            Observation::PassedProbe(probed, has_passed_probe) => {
                (probed, &mut observations.vouched, has_passed_probe)
            }
        };
        if if is_member { set.insert(probed) } else { set.remove(&probed) } {
            let ip = Some(probed.ip_addr());
            self.mark_endpoints(|endpoint| self.address_of(endpoint) == ip, dirty);
        }
    }

    /// The slices that have an endpoint on this node or on a peer, each listed once.
    fn observed_slices(&self) -> impl Iterator<Item = &Slice> {
        let nodes = self.observations.peers.keys().chain([self.own_node()]);
        let mut seen = HashSet::new();
        nodes.flat_map(|node| self.slices_on(node.as_str())).filter(move |&s| seen.insert(&s.name))
    }

    fn mark_local_pods(&self, dirty: &mut BTreeSet<Address>) {
        self.mark_slices(self.slices_on(self.own_node().as_str()), dirty);
    }

    /// Marks the frontends of every endpoint that `is_hit` selects. It scans all slices, which is
    /// cheaper than keeping an index for events as rare as these.
    fn mark_endpoints(&self, is_hit: impl Fn(&Endpoint) -> bool, dirty: &mut BTreeSet<Address>) {
        let slices = self.slices.values().filter(|slice| slice.endpoints.iter().any(&is_hit));
        self.mark_slices(slices.map(|slice| &**slice), dirty);
    }

    fn mark_slices<'a>(
        &self,
        slices: impl Iterator<Item = &'a Slice>,
        dirty: &mut BTreeSet<Address>,
    ) {
        let mut marks = Marks::new(dirty);
        slices.for_each(|slice| marks.users_of(self, slice));
        marks.finish(self);
    }

    /// The endpoint's current address. `None` if that is unknown and another pod may have the
    /// listed one.
    pub fn address_of(&self, endpoint: &Endpoint) -> Option<IpAddr> {
        let may_have_rebooted = self.observations.objects_predate_reboot && endpoint.pod.is_some();
        match self.observed_ip(endpoint) {
            None if !may_have_rebooted => Some(endpoint.ip),
            // A pod on the host's network has its node's address, whatever has happened to it.
            _ if self.is_at_its_node(endpoint) => Some(endpoint.ip),
            observed => observed?.ip(),
        }
    }

    fn is_at_its_node(&self, endpoint: &Endpoint) -> bool {
        let node = endpoint.node_name().and_then(|name| self.node(name));
        node.is_some_and(|node| node.addresses.contains(&endpoint.ip))
    }

    /// Where the runtime, or the peer on the endpoint's node, says that the pod is. `None` if
    /// nothing is known of the pod.
    fn observed_ip(&self, endpoint: &Endpoint) -> Option<Observed> {
        let Observations { pods, pod_ips, pod_ip_overrides, .. } = &self.observations;
        let pod = endpoint.pod?;
        let overridden = || {
            let ip = Ipv6Addr::from(*pod_ip_overrides.get(&listed(pod, endpoint))?);
            Some(if ip.is_unspecified() { Observed::Gone } else { Observed::At(ip.to_canonical()) })
        };
        if !self.is_here(endpoint) {
            return match self.peer_report(endpoint)? {
                &PeerReport::Awaited { may_have_rebooted } => {
                    overridden().or(may_have_rebooted.then_some(Observed::Gone))
                }
                PeerReport::Received(report) => report.observed_ip(pod, endpoint),
                PeerReport::Dead => Some(Observed::Gone),
            };
        }
        match pods.as_ref().map(|pods| pods.get(&pod)) {
            _ if pod == PodId::UNKNOWN => None,
            None => overridden(),
            Some(Some(ips)) => Some(address_in(ips, endpoint)),
            Some(None) => pod_ips.contains(&endpoint.ip).then_some(Observed::Gone),
        }
    }

    /// Whether the endpoint's address comes from the overrides, for lack of a live answer.
    fn is_overridden(&self, endpoint: &Endpoint) -> bool {
        match self.is_here(endpoint) {
            true => self.observations.pods.is_none(),
            false => matches!(self.peer_report(endpoint), Some(PeerReport::Awaited { .. })),
        }
    }

    /// Works the overrides out from the current observations. Returns all of them, and also as many
    /// as can be stored for the next agent.
    pub fn pod_ip_overrides(&self) -> (PodIpOverrides, PodIpOverrides) {
        let (mut local, mut remote) = (PodIpOverrides::new(), Vec::new());
        for endpoint in self.observed_slices().flat_map(|slice| &slice.endpoints) {
            let Some((pod, observed)) = endpoint.pod.zip(self.observed_ip(endpoint)) else {
                continue;
            };
            let entry = [(listed(pod, endpoint), observed.ip().map(octets).unwrap_or_default())];
            if self.is_here(endpoint) {
                local.extend(entry);
            } else if !self.is_at_its_node(endpoint) {
                remote.extend(entry);
            }
        }
        // Overrides that only confirm the listed address matter least, so they are dropped first.
        remote.sort_by_key(|&(listed, ip)| (listed.ip == ip, listed));
        let with =
            |count| local.clone().into_iter().chain(remote.iter().copied().take(count)).collect();
        (with(usize::MAX), with(MAX_REMOTE_OVERRIDES))
    }

    /// Whether the runtime or a peer says that the endpoint is not at its listed address.
    pub fn is_disputed(&self, endpoint: &Endpoint) -> bool {
        self.observed_ip(endpoint).is_some_and(|observed| observed != Observed::At(endpoint.ip))
    }

    /// Where the endpoint's current address comes from.
    pub fn origin_of(&self, endpoint: &Endpoint) -> Origin {
        match self.observed_ip(endpoint).filter(|_| !self.is_at_its_node(endpoint)) {
            None => Origin::Cluster,
            Some(_) if self.is_here(endpoint) => Origin::Runtime,
            Some(_) => Origin::Peer,
        }
    }

    /// Whether the endpoint is a pod on this node whose address the runtime has not confirmed.
    pub fn is_unconfirmed(&self, endpoint: &Endpoint) -> bool {
        self.is_here(endpoint)
            && endpoint.pod.is_some()
            && self.observed_ip(endpoint) != Some(Observed::At(endpoint.ip))
    }

    /// Filters a backend set that the previous agent wrote after its last snapshot, and that
    /// therefore cannot be planned again yet. It removes the addresses that their pods have left,
    /// and the ejected backends unless all are ejected. `then` holds the overrides that were in
    /// force when the set was written.
    pub fn retain_valid(&self, backends: &mut Vec<Address>, then: &PodIpOverrides) {
        let now = &self.observations.pod_ip_overrides;
        backends.retain(|backend| match then.iter().find(|(_, ip)| **ip == backend.ip) {
            Some((listed, _)) => now.get(listed).is_none_or(|ip| *ip == backend.ip),
            None => now.iter().all(|(listed, ip)| listed.ip != backend.ip || *ip == backend.ip),
        });
        let is_in = |backend: &Address| !self.is_ejected(backend);
        if backends.iter().any(is_in) {
            backends.retain(is_in);
        }
    }

    pub fn known_peers(&self) -> &BTreeSet<Name> {
        &self.observations.known_peers
    }

    /// This marks no frontend as dirty, because no plan depends on the known peers.
    pub fn set_known_peers(&mut self, names: BTreeSet<Name>) {
        self.observations.known_peers = names;
    }

    pub fn objects_predate_reboot(&self) -> bool {
        self.observations.objects_predate_reboot
    }

    pub fn is_ejected(&self, probed: &Address) -> bool {
        self.observations.ejected.contains(probed)
    }

    pub fn is_degraded(&self, backend: &Address) -> bool {
        self.observations.degraded.contains(backend)
    }

    pub fn is_on_probation(&self, backend: &Address) -> bool {
        self.observations.on_probation.contains(backend)
    }

    pub fn ejected(&self) -> &BTreeSet<Address> {
        &self.observations.ejected
    }

    pub fn degraded(&self) -> &BTreeSet<Address> {
        &self.observations.degraded
    }

    pub fn has_passed_probe(&self, probed: &Address) -> bool {
        self.observations.vouched.contains(probed)
    }
}

fn address_in(ips: &[IpAddr], endpoint: &Endpoint) -> Observed {
    let in_family = ips.iter().find(|ip| ip.is_ipv4() == endpoint.ip.is_ipv4());
    in_family.map_or(Observed::Gone, |&ip| Observed::At(ip))
}

fn listed(pod: PodId, endpoint: &Endpoint) -> ListedPod {
    ListedPod { pod: pod.number(), ip: octets(endpoint.ip) }
}

fn octets(ip: IpAddr) -> Ip {
    Address::default().at(ip).ip
}
