//! What this node has found out for itself, and trusts more than the cluster's word.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use lb_common::Address;

use super::{Endpoint, PodId, State};

/// This node's pods. One that has stopped or gone has no addresses. Those on the host's network
/// are left out.
pub type Pods = BTreeMap<PodId, Box<[IpAddr]>>;

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    Pods(Pods),
    /// Whether the objects are from before a reboot, in which pods get new addresses.
    Rebooted(bool),
    /// Whether a probed address is out of use.
    Ejected(Address, bool),
    /// Whether it has passed a probe, while the cluster cannot see its node.
    Vouched(Address, bool),
}

#[derive(Default)]
pub(super) struct Findings {
    pods: Pods,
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
                findings.held = pods.values().flatten().copied().collect();
                findings.pods = pods;
                return self.touch_endpoints(|e| e.pod.is_some() && self.is_here(e), touched);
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

    /// Where the endpoint is now. `None` if another pod may have the address that it lists.
    pub fn address_of(&self, endpoint: &Endpoint) -> Option<IpAddr> {
        let Findings { pods, held, has_rebooted, .. } = &self.findings;
        let (listed, is_here) = (endpoint.ip, self.is_here(endpoint));
        let Some(pod) = endpoint.pod.filter(|_| is_here || *has_rebooted) else {
            return Some(listed);
        };
        let node = endpoint.node.as_deref().and_then(|name| self.node(name));
        if node.is_some_and(|node| node.addresses.contains(&listed)) {
            return Some(listed);
        }
        match pods.get(&pod).filter(|_| is_here) {
            Some(ips) => ips.iter().copied().find(|ip| ip.is_ipv4() == listed.is_ipv4()),
            None if *has_rebooted || pod != PodId::UNKNOWN && held.contains(&listed) => None,
            None => Some(listed),
        }
    }

    /// Whether the container runtime should know more of this endpoint than it has told so far.
    pub fn is_news_to_the_runtime(&self, endpoint: &Endpoint) -> bool {
        let is_known =
            |pod| self.findings.pods.get(&pod).is_some_and(|ips| ips.contains(&endpoint.ip));
        self.is_here(endpoint) && endpoint.pod.is_some_and(|pod| !is_known(pod))
    }

    pub fn is_ejected(&self, probed: &Address) -> bool {
        self.findings.ejected.contains(probed)
    }

    pub fn is_vouched(&self, probed: &Address) -> bool {
        self.findings.vouched.contains(probed)
    }
}
