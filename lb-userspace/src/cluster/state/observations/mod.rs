//! What this node and its peers have found out, and trust more than the cluster's word.

mod report;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use lb_common::{Address, Ip, ListedPod, Protocol};

pub use report::{PeerReport, PodReport};
use serde::{Deserialize, Serialize};

use super::State;
use crate::cluster::{Endpoint, Name, PodId};

/// Half of what the next agent can be left, so that this node's own always fit.
const MAX_REMOTE_OVERRIDES: usize = 1024;

/// This node's pods. One that has stopped or gone has no addresses. Those on the host's network
/// are left out.
pub type Pods = BTreeMap<PodId, Box<[IpAddr]>>;

/// What the runtime and the peers made of endpoints: an address, or zero for none. Each holds only
/// while the cluster lists the same address, so it can outlive their answer.
pub type PodIpOverrides = BTreeMap<ListedPod, Ip>;

#[derive(Clone, Debug, PartialEq)]
pub enum Observation {
    /// `None` while the runtime cannot be asked.
    Pods(Option<Pods>),
    /// They stand in for the runtime meanwhile, and for peers that are awaited.
    PodIpOverrides(PodIpOverrides),
    /// With `None`, only the cluster speaks for that node.
    Peers(Vec<(Name, Option<PeerReport>)>),
    /// Whether the objects are from before a reboot, in which pods get new addresses.
    ObjectsPredateReboot(bool),
    /// Whether a probed address is out of use.
    Ejected(Address, bool),
    /// Whether it has passed a probe, while the cluster cannot see its node.
    PassedProbe(Address, bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Cluster,
    Runtime,
    Peer,
}

#[derive(Default)]
pub(super) struct Observations {
    pods: Option<Pods>,
    pod_ip_overrides: PodIpOverrides,
    peers: BTreeMap<Name, PeerReport>,
    /// The peers that have ever spoken. The others may have no agent at all.
    known_peers: BTreeSet<Name>,
    /// The addresses of `pods`.
    held: BTreeSet<IpAddr>,
    objects_predate_reboot: bool,
    ejected: BTreeSet<Address>,
    vouched: BTreeSet<Address>,
}

impl State {
    /// Applies `observation`, and adds to `dirty` every frontend whose plan it can alter.
    pub fn note(&mut self, observation: Observation, dirty: &mut BTreeSet<Address>) {
        let observations = &mut self.observations;
        let (probed, set, is_member) = match observation {
            Observation::Pods(pods) => {
                observations.held = pods.iter().flat_map(Pods::values).flatten().copied().collect();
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
                return self.mark_endpoints(|e| e.pod.is_some() && self.is_overridden(e), dirty);
            }
            Observation::Peers(words) => {
                let names: BTreeSet<_> = words.iter().map(|(name, _)| name.clone()).collect();
                for (name, word) in words {
                    match word {
                        Some(word) => observations.peers.insert(name, word),
                        None => observations.peers.remove(&name),
                    };
                }
                let is_theirs =
                    |e: &Endpoint| e.node_name().is_some_and(|node| names.contains(node));
                return self.mark_endpoints(is_theirs, dirty);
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
            Observation::PassedProbe(probed, has_passed_probe) => {
                (probed, &mut observations.vouched, has_passed_probe)
            }
        };
        if if is_member { set.insert(probed) } else { set.remove(&probed) } {
            let ip = Some(probed.ip_addr());
            self.mark_endpoints(|endpoint| self.address_of(endpoint) == ip, dirty);
        }
    }

    fn mark_local_pods(&self, dirty: &mut BTreeSet<Address>) {
        self.mark_endpoints(|e| e.pod.is_some() && self.is_here(e), dirty);
    }

    /// Where the endpoint is now. `None` if another pod may have the address that it lists.
    pub fn address_of(&self, endpoint: &Endpoint) -> Option<IpAddr> {
        let is_doubted = self.observations.objects_predate_reboot && endpoint.pod.is_some();
        match self.observed_ip(endpoint) {
            None if !is_doubted => Some(endpoint.ip),
            _ if self.is_at_its_node(endpoint) => Some(endpoint.ip),
            word => word.flatten(),
        }
    }

    fn is_at_its_node(&self, endpoint: &Endpoint) -> bool {
        let node = endpoint.node_name().and_then(|name| self.node(name));
        node.is_some_and(|node| node.addresses.contains(&endpoint.ip))
    }

    /// That of the runtime, or of the peer whose node it is on. `None` if it has nothing to say.
    fn observed_ip(&self, endpoint: &Endpoint) -> Option<Option<IpAddr>> {
        let Observations { pods, held, pod_ip_overrides, .. } = &self.observations;
        let pod = endpoint.pod?;
        let overridden = || {
            let ip = Ipv6Addr::from(*pod_ip_overrides.get(&listed(pod, endpoint))?);
            Some((!ip.is_unspecified()).then(|| ip.to_canonical()))
        };
        if !self.is_here(endpoint) {
            return match self.peer_report(endpoint)? {
                &PeerReport::Awaited { is_doubted } => overridden().or(is_doubted.then_some(None)),
                PeerReport::Received(report) => report.observed_ip(pod, endpoint),
                PeerReport::Dead => Some(None),
            };
        }
        match pods.as_ref().map(|pods| pods.get(&pod)) {
            _ if pod == PodId::UNKNOWN => None,
            None => overridden(),
            Some(Some(ips)) => Some(address_in(ips, endpoint)),
            Some(None) => held.contains(&endpoint.ip).then_some(None),
        }
    }

    /// Whether pod_ip_overrides are what speaks for it.
    fn is_overridden(&self, endpoint: &Endpoint) -> bool {
        match self.is_here(endpoint) {
            true => self.observations.pods.is_none(),
            false => matches!(self.peer_report(endpoint), Some(PeerReport::Awaited { .. })),
        }
    }

    /// All of them, and those that the next agent is to be left. It reads every slice.
    pub fn pod_ip_overrides(&self) -> (PodIpOverrides, PodIpOverrides) {
        let (mut local, mut remote) = (PodIpOverrides::new(), Vec::new());
        for (_, endpoint) in self.endpoints() {
            let Some((pod, word)) = endpoint.pod.zip(self.observed_ip(endpoint)) else { continue };
            let entry = [(listed(pod, endpoint), word.map(octets).unwrap_or_default())];
            if self.is_here(endpoint) {
                local.extend(entry);
            } else if !self.is_at_its_node(endpoint) {
                remote.extend(entry);
            }
        }
        // Those that merely confirm the cluster's word are the least missed.
        remote.sort_by_key(|&(listed, ip)| (listed.ip == ip, listed));
        let with =
            |count| local.clone().into_iter().chain(remote.iter().copied().take(count)).collect();
        (with(usize::MAX), with(MAX_REMOTE_OVERRIDES))
    }

    /// Whether the runtime or a peer says that it is not where the cluster lists it.
    pub fn is_disputed(&self, endpoint: &Endpoint) -> bool {
        self.observed_ip(endpoint).is_some_and(|word| word != Some(endpoint.ip))
    }

    /// Who has placed the endpoint.
    pub fn origin_of(&self, endpoint: &Endpoint) -> Origin {
        match self.observed_ip(endpoint).filter(|_| !self.is_at_its_node(endpoint)) {
            None => Origin::Cluster,
            Some(_) if self.is_here(endpoint) => Origin::Runtime,
            Some(_) => Origin::Peer,
        }
    }

    /// Whether it is a pod here that the container runtime has not confirmed at that address.
    pub fn is_unconfirmed(&self, endpoint: &Endpoint) -> bool {
        self.is_here(endpoint)
            && endpoint.pod.is_some()
            && self.observed_ip(endpoint) != Some(Some(endpoint.ip))
    }

    /// For a set that is newer than this state, and so cannot be planned: takes out the addresses
    /// that their pods have left, and those that are out unless all are. It was written under the
    /// pod_ip_overrides `then`.
    pub fn retain_valid(&self, backends: &mut Vec<Address>, then: &PodIpOverrides) {
        let now = &self.observations.pod_ip_overrides;
        backends.retain(|backend| match then.iter().find(|(_, ip)| **ip == backend.ip) {
            Some((listed, _)) => now.get(listed).is_none_or(|ip| *ip == backend.ip),
            None => now.iter().all(|(listed, ip)| listed.ip != backend.ip || *ip == backend.ip),
        });
        let is_in = |backend: &Address| {
            let by_tcp = Address { protocol: Protocol::Tcp as u8, ..*backend };
            !self.is_ejected(backend) && !self.is_ejected(&by_tcp)
        };
        if backends.iter().any(is_in) {
            backends.retain(is_in);
        }
    }

    pub fn known_peers(&self) -> &BTreeSet<Name> {
        &self.observations.known_peers
    }

    /// No plan depends on them.
    pub fn set_known_peers(&mut self, names: BTreeSet<Name>) {
        self.observations.known_peers = names;
    }

    pub fn objects_predate_reboot(&self) -> bool {
        self.observations.objects_predate_reboot
    }

    pub fn is_ejected(&self, probed: &Address) -> bool {
        self.observations.ejected.contains(probed)
    }

    pub fn ejected(&self) -> &BTreeSet<Address> {
        &self.observations.ejected
    }

    pub fn has_passed_probe(&self, probed: &Address) -> bool {
        self.observations.vouched.contains(probed)
    }
}

fn address_in(ips: &[IpAddr], endpoint: &Endpoint) -> Option<IpAddr> {
    ips.iter().copied().find(|ip| ip.is_ipv4() == endpoint.ip.is_ipv4())
}

fn listed(pod: PodId, endpoint: &Endpoint) -> ListedPod {
    ListedPod { pod: pod.number(), ip: octets(endpoint.ip) }
}

fn octets(ip: IpAddr) -> Ip {
    Address::default().at(ip).ip
}
