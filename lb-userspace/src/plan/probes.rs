//! Decides which backends to probe, and with what.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lb_common::{Address, Protocol};

use super::{Check, Planner, Reason, Selections, tiers::TierMatcher};
use crate::cluster::{BackendHealth, Endpoint, HealthCheck, Name, Port, Slice, State, Tier};

/// [`Planner::targets_on`] returns at most this many backends of one slice, so that a huge slice
/// cannot crowd out the others.
const MAX_PER_SLICE: usize = 64;
/// The frontends of a Service port have only a few different selections, so this many are enough.
const MAX_FRONTENDS: usize = 8;

/// A backend, and how to probe it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub address: Address,
    /// Whether the pod is on this node, in which case no network policy can block the probe.
    pub is_local: bool,
    /// The Service's annotation, if it applies to this port.
    pub declared: Option<Arc<HealthCheck>>,
    /// The probe of the port itself.
    pub check: Check,
    /// For a UDP port, a TCP port of the same pod. It can show that the pod is unreachable, but
    /// says nothing else about the UDP port.
    pub tcp_port: Option<u16>,
    pub node: Option<Name>,
    /// The Service, and the number of its port.
    pub service_port: Option<(Name, u16)>,
}

impl Target {
    pub fn is_tcp(&self) -> bool {
        self.address.has_protocol(Protocol::Tcp)
    }

    /// Whether a request to the port that gets no answer has failed.
    pub fn must_answer(&self) -> bool {
        self.check == Check::Dns || self.is_tcp()
    }

    /// The port and the path of an HTTP check that stands for the whole pod.
    pub fn health_page(&self) -> Option<(u16, &str)> {
        match self.declared.as_deref()? {
            HealthCheck::Http { port, path } => Some(((*port)?, path)),
            HealthCheck::Tcp | HealthCheck::Dns => None,
        }
    }

    /// Whether the annotation has chosen the probe of the port itself, so that a bad answer fails.
    pub fn is_strict(&self) -> bool {
        self.declared.is_some() && self.health_page().is_none()
    }

    /// The backend at [`Self::tcp_port`].
    pub fn tcp_backend(&self) -> Option<Address> {
        Some(Address::new(self.address.ip_addr(), self.tcp_port?, Protocol::Tcp))
    }

    pub fn service(&self) -> Option<&Name> {
        self.service_port.as_ref().map(|(service, _)| service)
    }
}

/// The port that shows whether the pod of `port` is there at all. A silent UDP port may be healthy,
/// so it is a TCP port of the same pod if there is one.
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
    let address = Address::new(state.address_of(endpoint)?, port.number, port.protocol);
    let service = state.service_of(slice)?;
    let exposed = service.ports.iter().find(|own| own.joins(port)).unwrap_or(port);
    let (check, declared) = Check::choose(service, exposed, port);
    let beside = probed_port(&slice.ports, port);
    Some(Target {
        address,
        is_local: state.is_here(endpoint),
        declared,
        check,
        tcp_port: (beside.protocol != port.protocol).then_some(beside.number),
        node: endpoint.node_name().map(Name::from),
        service_port: Some((service.name.clone(), exposed.number)),
    })
}

fn is_watched(state: &State, slice: &Slice) -> bool {
    state.service_of(slice).is_some_and(|service| {
        service.health != BackendHealth::Ignored && (service.is_headless() || !slice.is_headless)
    })
}

fn probeable_ports(slice: &Slice) -> impl Iterator<Item = &Port> {
    slice.ports.iter().filter(|port| port.protocol != Protocol::Sctp)
}

impl Planner {
    /// The probe target for each of `backends`, and the Services that list it among `endpoints`.
    /// There is none for an address that is no endpoint, for SCTP, or for a Service whose health is
    /// ignored.
    ///
    /// Several Services can list one backend. Within a namespace the strictest probe wins, so that
    /// it is enough to annotate one of them. Among namespaces the mildest wins, so that a tenant
    /// cannot get another's pod ejected by listing it with a probe that must fail.
    pub fn targets<'a>(
        &self,
        state: &State,
        endpoints: impl Iterator<Item = (&'a Slice, &'a Endpoint)>,
        backends: &BTreeSet<Address>,
    ) -> BTreeMap<Address, (Target, Vec<Name>)> {
        let mut listed_by = BTreeMap::<_, BTreeSet<_>>::new();
        let ips: BTreeSet<_> = backends.iter().map(Address::ip_addr).collect();
        let mut by_namespace = BTreeMap::<_, Target>::new();
        for (slice, endpoint) in endpoints.take_while(|_| !ips.is_empty()) {
            let ip = state.address_of(endpoint).filter(|ip| ips.contains(ip));
            let Some(ip) = ip.filter(|_| is_watched(state, slice)) else { continue };
            for port in probeable_ports(slice) {
                let backend = Address::new(ip, port.number, port.protocol);
                if backends.contains(&backend)
                    && let Some(target) = target(state, slice, endpoint, port)
                {
                    let chosen = by_namespace.entry((backend, slice.name.parts().0)).or_default();
                    *chosen = target.max(std::mem::take(chosen));
                    listed_by.entry(backend).or_default().extend(slice.services());
                }
            }
        }
        let mut targets = BTreeMap::<_, Target>::new();
        for ((backend, _), target) in by_namespace {
            let mildest = match targets.remove(&backend) {
                Some(other) => {
                    let is_local = other.is_local && target.is_local;
                    let mildness = |t: &Target| (t.declared.is_some(), t.check);
                    let mut mildest = std::cmp::min_by_key(other.clone(), target.clone(), mildness);
                    if other.declared != target.declared && mildest.declared.take().is_some() {
                        mildest.check = Check::Plain;
                    }
                    Target { is_local, ..mildest }
                }
                None => target,
            };
            targets.insert(backend, mildest);
        }
        let both = targets.into_iter().zip(listed_by.into_values());
        both.map(|((backend, target), names)| {
            (backend, (target, names.into_iter().cloned().collect()))
        })
        .collect()
    }

    /// The ports of the ready or kept endpoints on a node, each as its own Service would probe it.
    pub fn targets_on<'a>(
        &self,
        state: &'a State,
        node: &'a str,
    ) -> impl Iterator<Item = Target> + use<'a> {
        let slices =
            state.slices_on(node).filter(|slice| !slice.is_headless && is_watched(state, slice));
        slices.flat_map(move |slice| {
            let endpoints = slice.endpoints.iter().filter(move |e| {
                e.node_name() == Some(node) && (e.ready || state.kept(slice, e).is_some())
            });
            let pairs = endpoints.flat_map(|e| probeable_ports(slice).map(move |port| (e, port)));
            pairs
                .take(MAX_PER_SLICE)
                .filter_map(|(endpoint, port)| target(state, slice, endpoint, port))
        })
    }

    /// The backends on other nodes to which this node sends the clients of `target`'s Service port.
    pub fn remote_backends_beside(&self, state: &State, target: &Target) -> BTreeSet<Address> {
        let Some((service, port)) = &target.service_port else { return BTreeSet::new() };
        let frontends = state.frontends_claimed_by(service).filter(|frontend| {
            (frontend.protocol, frontend.is_ipv4())
                == (target.address.protocol, target.address.is_ipv4())
                && self.owner(state, frontend).is_some_and(|claim| {
                    claim.service.name == *service && claim.port.number == *port
                })
        });
        let (mut selections, mut backends) = (Selections::default(), BTreeSet::new());
        for frontend in frontends.take(MAX_FRONTENDS) {
            let Some(entry) = self.entry_among(state, &frontend, &mut selections) else { continue };
            let chosen = entry.selection.candidates.iter().filter(|c| c.reason == Reason::Chosen);
            backends.extend(chosen.filter(|c| !state.is_here(c.endpoint)).map(|c| c.address));
        }
        backends
    }

    /// The backends of the kept endpoints, each with whether only a probe could show it to be
    /// alive.
    pub fn kept_backends(&self, state: &State) -> BTreeMap<Address, bool> {
        let mut backends = BTreeMap::new();
        for (slice, endpoint) in state.kept_endpoints() {
            let kept = state.kept(slice, endpoint);
            let is_in_doubt = kept.is_some_and(|kept| state.is_in_doubt(endpoint, kept));
            for target in probeable_ports(slice).filter_map(|p| target(state, slice, endpoint, p)) {
                *backends.entry(target.address).or_default() |= is_in_doubt;
            }
        }
        backends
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
