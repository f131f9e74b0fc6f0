//! What this node and its peers have found out, and trust more than the cluster's word.

mod report;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv6Addr},
};

use lb_common::{Address, Ip, Listed, Protocol};

pub use report::{Report, Word};
use serde::{Deserialize, Serialize};

use super::{Endpoint, Name, PodId, State};

/// Half of what the next agent can be left, so that this node's own always fit.
const MOST_REMOTE_CORRECTIONS: usize = 1024;

/// This node's pods. One that has stopped or gone has no addresses. Those on the host's network
/// are left out.
pub type Pods = BTreeMap<PodId, Box<[IpAddr]>>;

/// What the runtime and the peers made of endpoints: an address, or zero for none. Each holds only
/// while the cluster lists the same address, so it can outlive their answer.
pub type Corrections = BTreeMap<Listed, Ip>;

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// `None` while the runtime cannot be asked.
    Pods(Option<Pods>),
    /// They stand in for the runtime meanwhile, and for peers that are awaited.
    Corrections(Corrections),
    /// With `None`, only the cluster speaks for that node.
    Peers(Vec<(Name, Option<Word>)>),
    /// Whether the objects are from before a reboot, in which pods get new addresses.
    Rebooted(bool),
    /// Whether a probed address is out of use.
    Ejected(Address, bool),
    /// Whether it has passed a probe, while the cluster cannot see its node.
    Vouched(Address, bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Origin {
    Cluster,
    Runtime,
    Peer,
}

#[derive(Default)]
pub(super) struct Findings {
    pods: Option<Pods>,
    corrections: Corrections,
    peers: BTreeMap<Name, Word>,
    /// The peers that have ever spoken. The others may have no agent at all.
    acquaintances: BTreeSet<Name>,
    /// The addresses of `pods`.
    held: BTreeSet<IpAddr>,
    has_rebooted: bool,
    ejected: BTreeSet<Address>,
    vouched: BTreeSet<Address>,
}

impl State {
    /// Applies `finding`, and adds to `touched` every frontend whose plan it can alter.
    pub fn note(&mut self, finding: Finding, touched: &mut BTreeSet<Address>) {
        let findings = &mut self.findings;
        let (probed, set, is_member) = match finding {
            Finding::Pods(pods) => {
                findings.held = pods.iter().flat_map(Pods::values).flatten().copied().collect();
                findings.pods = pods;
                return self.touch_local_pods(touched);
            }
            Finding::Corrections(corrections) if corrections == findings.corrections => return,
            Finding::Corrections(corrections) => {
                findings.corrections = corrections;
                return self.touch_endpoints(|e| e.pod.is_some() && self.is_corrected(e), touched);
            }
            Finding::Peers(words) => {
                let names: BTreeSet<_> = words.iter().map(|(name, _)| name.clone()).collect();
                for (name, word) in words {
                    match word {
                        Some(word) => findings.peers.insert(name, word),
                        None => findings.peers.remove(&name),
                    };
                }
                let is_theirs =
                    |e: &Endpoint| e.node_name().is_some_and(|node| names.contains(node));
                return self.touch_endpoints(is_theirs, touched);
            }
            Finding::Rebooted(has_rebooted) if has_rebooted == findings.has_rebooted => return,
            Finding::Rebooted(has_rebooted) => {
                findings.has_rebooted = has_rebooted;
                return self.touch_endpoints(|e| e.pod.is_some(), touched);
            }
            Finding::Ejected(probed, is_ejected) => (probed, &mut findings.ejected, is_ejected),
            Finding::Vouched(probed, is_vouched) => (probed, &mut findings.vouched, is_vouched),
        };
        if if is_member { set.insert(probed) } else { set.remove(&probed) } {
            let ip = Some(probed.ip_addr());
            self.touch_endpoints(|endpoint| self.address_of(endpoint) == ip, touched);
        }
    }

    fn touch_local_pods(&self, touched: &mut BTreeSet<Address>) {
        self.touch_endpoints(|e| e.pod.is_some() && self.is_here(e), touched);
    }

    /// Where the endpoint is now. `None` if another pod may have the address that it lists.
    pub fn address_of(&self, endpoint: &Endpoint) -> Option<IpAddr> {
        let is_doubted = self.findings.has_rebooted && endpoint.pod.is_some();
        match self.word_on(endpoint) {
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
    fn word_on(&self, endpoint: &Endpoint) -> Option<Option<IpAddr>> {
        let Findings { pods, held, corrections, .. } = &self.findings;
        let pod = endpoint.pod?;
        let corrected = || {
            let ip = Ipv6Addr::from(*corrections.get(&listed(pod, endpoint))?);
            Some((!ip.is_unspecified()).then(|| ip.to_canonical()))
        };
        if !self.is_here(endpoint) {
            return match self.peers_word(endpoint)? {
                &Word::Awaited { is_doubted } => corrected().or(is_doubted.then_some(None)),
                Word::Reports(report) => report.word_on(pod, endpoint),
                Word::Dead => Some(None),
            };
        }
        match pods.as_ref().map(|pods| pods.get(&pod)) {
            _ if pod == PodId::UNKNOWN => None,
            None => corrected(),
            Some(Some(ips)) => Some(address_in(ips, endpoint)),
            Some(None) => held.contains(&endpoint.ip).then_some(None),
        }
    }

    /// Whether corrections are what speaks for it.
    fn is_corrected(&self, endpoint: &Endpoint) -> bool {
        match self.is_here(endpoint) {
            true => self.findings.pods.is_none(),
            false => matches!(self.peers_word(endpoint), Some(Word::Awaited { .. })),
        }
    }

    /// All of them, and those that the next agent is to be left. It reads every slice.
    pub fn corrections(&self) -> (Corrections, Corrections) {
        let (mut local, mut remote) = (Corrections::new(), Vec::new());
        for (_, endpoint) in self.endpoints() {
            let Some((pod, word)) = endpoint.pod.zip(self.word_on(endpoint)) else { continue };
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
        (with(usize::MAX), with(MOST_REMOTE_CORRECTIONS))
    }

    /// Whether the runtime or a peer says that it is not where the cluster lists it.
    pub fn is_disputed(&self, endpoint: &Endpoint) -> bool {
        self.word_on(endpoint).is_some_and(|word| word != Some(endpoint.ip))
    }

    /// Who has placed the endpoint.
    pub fn origin_of(&self, endpoint: &Endpoint) -> Origin {
        match self.word_on(endpoint).filter(|_| !self.is_at_its_node(endpoint)) {
            None => Origin::Cluster,
            Some(_) if self.is_here(endpoint) => Origin::Runtime,
            Some(_) => Origin::Peer,
        }
    }

    /// Whether it is a pod here that the container runtime has not confirmed at that address.
    pub fn is_unconfirmed(&self, endpoint: &Endpoint) -> bool {
        self.is_here(endpoint)
            && endpoint.pod.is_some()
            && self.word_on(endpoint) != Some(Some(endpoint.ip))
    }

    /// For a set that is newer than this state, and so cannot be planned: takes out the addresses
    /// that their pods have left, and those that are out unless all are. It was written under the
    /// corrections `then`.
    pub fn sift(&self, backends: &mut Vec<Address>, then: &Corrections) {
        let now = &self.findings.corrections;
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

    pub fn acquaintances(&self) -> &BTreeSet<Name> {
        &self.findings.acquaintances
    }

    /// No plan depends on them.
    pub fn set_acquaintances(&mut self, names: BTreeSet<Name>) {
        self.findings.acquaintances = names;
    }

    pub fn has_rebooted(&self) -> bool {
        self.findings.has_rebooted
    }

    pub fn is_ejected(&self, probed: &Address) -> bool {
        self.findings.ejected.contains(probed)
    }

    pub fn ejected(&self) -> &BTreeSet<Address> {
        &self.findings.ejected
    }

    pub fn is_vouched(&self, probed: &Address) -> bool {
        self.findings.vouched.contains(probed)
    }
}

fn address_in(ips: &[IpAddr], endpoint: &Endpoint) -> Option<IpAddr> {
    ips.iter().copied().find(|ip| ip.is_ipv4() == endpoint.ip.is_ipv4())
}

fn listed(pod: PodId, endpoint: &Endpoint) -> Listed {
    Listed { pod: pod.number(), ip: octets(endpoint.ip) }
}

fn octets(ip: IpAddr) -> Ip {
    Address::default().at(ip).ip
}
