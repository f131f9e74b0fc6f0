//! Decides which address to probe in order to learn a backend's health.

use std::collections::{BTreeMap, BTreeSet};

use lb_common::{Address, Protocol};

use super::{Planner, tiers::TierMatcher};
use crate::cluster::{BackendHealth, Endpoint, Port, Slice, State, Tier};

const DNS_PORT: u16 = 53;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub address: Address,
    /// Whether the pod is on this node, in which case no network policy can block the probe.
    pub is_local: bool,
    /// Whether the Service port is UDP 53, so that a DNS query can serve as the probe.
    pub is_dns: bool,
}

impl Target {
    /// Whether a probe that gets no answer has failed.
    pub fn must_answer(&self) -> bool {
        self.is_dns || self.address.has_protocol(Protocol::Tcp)
    }
}

/// The port to probe for `port`. A silent UDP port may be healthy, so a TCP port of the same pod
/// is probed in its place if there is one.
pub(super) fn probed_port<'a>(
    ports: impl IntoIterator<Item = &'a Port>,
    port: &'a Port,
) -> &'a Port {
    let tcp = ports.into_iter().filter(|other| other.protocol == Protocol::Tcp);
    match port.protocol {
        Protocol::Udp => {
            tcp.min_by_key(|other| (other.number != port.number, other.number)).unwrap_or(port)
        }
        Protocol::Tcp | Protocol::Sctp => port,
    }
}

/// Whether the endpoint is in this pool, on a node that the control plane has lost.
pub(super) fn is_on_a_lost_node(state: &State, matcher: &TierMatcher, endpoint: &Endpoint) -> bool {
    let node = endpoint.node_name().and_then(|name| state.node(name));
    node.is_some_and(|node| node.is_unreachable) && matcher.contains(&Tier::Pool, endpoint)
}

pub(super) fn target(
    state: &State,
    slice: &Slice,
    endpoint: &Endpoint,
    port: &Port,
) -> Option<Target> {
    let port = probed_port(&slice.ports, port);
    let address = Address::new(state.address_of(endpoint)?, port.number, port.protocol);
    let mut exposed = state.service_of(slice)?.ports.iter().filter(|own| own.joins(port));
    let is_dns = port.protocol == Protocol::Udp && exposed.any(|own| own.number == DNS_PORT);
    Some(Target { address, is_local: state.is_here(endpoint), is_dns })
}

impl Planner {
    /// The probe target for each of `backends`, found by reading every slice. There is none for an
    /// address that is no endpoint, for SCTP, or for a Service whose health is ignored.
    pub fn targets(
        &self,
        state: &State,
        backends: &BTreeSet<Address>,
    ) -> BTreeMap<Address, Target> {
        let ips: BTreeSet<_> = backends.iter().map(Address::ip_addr).collect();
        let mut targets = BTreeMap::new();
        for (slice, endpoint) in state.endpoints() {
            let Some(ip) = state.address_of(endpoint).filter(|ip| ips.contains(ip)) else {
                continue;
            };
            if state.service_of(slice).is_none_or(|s| s.health == BackendHealth::Ignored) {
                continue;
            }
            for port in slice.ports.iter().filter(|port| port.protocol != Protocol::Sctp) {
                let backend = Address::new(ip, port.number, port.protocol);
                if let Some(target) = target(state, slice, endpoint, port)
                    && backends.contains(&backend)
                {
                    // The smallest target is kept, so that the order of the slices does not matter.
                    let chosen = targets.entry(backend).or_insert(target);
                    *chosen = target.min(*chosen);
                }
            }
        }
        targets
    }

    /// The endpoints on lost nodes that stay in use for as long as they pass probes. Ready ones are
    /// included, so that they have passed a probe by the time the cluster marks them as not ready.
    pub fn targets_on_lost_nodes(&self, state: &State) -> BTreeSet<Target> {
        let matcher = TierMatcher::new(state, &self.topology);
        let mut targets = BTreeSet::new();
        for slice in state.with_trusted_health().flat_map(|service| state.slices_of(&service.name))
        {
            for endpoint in slice.endpoints.iter().filter(|e| is_on_a_lost_node(state, &matcher, e))
            {
                let ports = slice.ports.iter().filter(|port| port.protocol == Protocol::Tcp);
                targets.extend(ports.filter_map(|port| target(state, slice, endpoint, port)));
            }
        }
        targets
    }
}
