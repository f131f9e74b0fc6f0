//! The endpoints that a frontend could lead to, and what is known of each before any rule applies.

use lb_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{Check, Planner, probes, slice_ports::SlicePorts, tiers::TierMatcher};
use crate::cluster::{
    BackendHealth, Endpoint, Kept, KeptBecause, PeerReport, Port, Problem, Service, Slice, State,
    Step, Tier,
};

/// The most pairs of an endpoint and a port that one Service may have. The agent goes over all of
/// them for each change, during which no other Service is updated.
const MAX_PAIRS: usize = 250_000;

/// Why an endpoint is among a frontend's backends, or is not. `nearside explain` prints it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Reason {
    Chosen,
    /// Its slice lacks the Service's port.
    NoPort,
    /// Another pod may have its address by now.
    Unconfirmed,
    NotReady,
    Terminating,
    Ejected,
    /// It loses or ignores requests, so it keeps its clients but gets no new ones.
    Degraded,
    /// The pool has lost contact with its node.
    NodeDead,
    NotHinted,
    OutsideTiers,
    FartherTier,
    ZeroWeight,
    /// Its tier's percentage is zero, and a later tier has backends.
    ZeroPercent,
}

/// Whether an endpoint could take traffic, apart from where it is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Condition {
    /// It has no address or port that could be used, under any rule.
    Unusable(Reason),
    Usable {
        is_ready: bool,
        is_draining: bool,
        kept_because: Option<KeptBecause>,
        /// Why the health checks have taken it out of use, if they have.
        ejection: Option<Reason>,
    },
}

/// One endpoint, as considered for one frontend.
#[derive(Debug, PartialEq)]
pub struct Candidate<'a> {
    pub slice: &'a Slice,
    pub endpoint: &'a Endpoint,
    /// The slice's port for the frontend's Service port.
    pub port: Option<&'a Port>,
    /// Where traffic would go. The port is 0 if the slice has none.
    pub address: Address,
    pub(super) condition: Condition,
    /// The product of its slice's and its Node's weights.
    pub weight: u32,
    /// Whether [`settle_degraded`] has taken its weight away.
    pub(super) is_degraded: bool,
    /// The first of the rule's tiers that holds the endpoint. The selection fills it in.
    pub tier: Option<&'a Tier>,
    /// Why the endpoint is chosen or passed over. The selection fills it in.
    pub reason: Reason,
}

impl Candidate<'_> {
    /// What `explain --probe` dials for this endpoint. SCTP cannot be probed.
    pub fn probe_target(&self, state: &State) -> Option<probes::Target> {
        let port = self.port.filter(|port| port.protocol != Protocol::Sctp)?;
        probes::target(state, self.slice, self.endpoint, port)
    }

    pub(super) fn is_usable(&self) -> bool {
        matches!(self.condition, Condition::Usable { .. })
    }

    pub(super) fn is_ready(&self) -> bool {
        matches!(self.condition, Condition::Usable { is_ready: true, .. })
    }

    /// Whether it is terminating and still serves.
    pub(super) fn is_draining(&self) -> bool {
        matches!(self.condition, Condition::Usable { is_draining: true, .. })
    }

    /// Why it counts as serving, if the cluster says that it does not.
    pub fn kept_because(&self) -> Option<KeptBecause> {
        match self.condition {
            Condition::Usable { kept_because, .. } => kept_because,
            Condition::Unusable(_) => None,
        }
    }

    pub(super) fn is_ejected(&self) -> bool {
        matches!(self.condition, Condition::Usable { ejection: Some(_), .. })
    }
}

/// The Service's slices, each with its endpoints that are in the frontend's address family. A
/// headless Service's frontend has only the endpoints at its own address.
pub(super) fn of_frontend<'a>(
    state: &'a State,
    service: &Service,
    frontend: &Address,
) -> impl Iterator<Item = (&'a Slice, impl Iterator<Item = &'a Endpoint>)> {
    let (ip, is_headless) = (frontend.ip_addr(), service.is_headless());
    let slices: Vec<_> = match is_headless {
        true => state.slices_at(ip).filter(|slice| slice.service == service.name).collect(),
        false => state.slices_of(&service.name).collect(),
    };
    let fits =
        move |e: &&Endpoint| if is_headless { e.ip == ip } else { e.ip.is_ipv4() == ip.is_ipv4() };
    slices.into_iter().map(move |slice| (slice, slice.endpoints.iter().filter(fits)))
}

/// Whether the Service is past [`MAX_PAIRS`]. An empty slice counts as one endpoint, because it
/// takes time to look at too.
fn has_too_many(state: &State, service: &Service) -> bool {
    let sizes = state.slices_of(&service.name).map(|slice| slice.endpoints.len().max(1));
    let limit = MAX_PAIRS / service.ports.len().max(1);
    !service.is_headless() && { sizes }.try_fold(limit, usize::checked_sub).is_none()
}

/// The error to report for a Service that gets no backends because it has too many endpoints.
pub(super) fn size_problem(state: &State, service: &Service) -> Option<Problem> {
    has_too_many(state, service).then(|| {
        let message = format!("refused: it has over {MAX_PAIRS} pairs of an endpoint and a port");
        Problem::of_service(service, message)
    })
}

/// A candidate for each endpoint of the frontend, sorted by address.
pub(super) fn candidates<'a>(
    planner: &Planner,
    state: &'a State,
    matcher: &TierMatcher,
    service: &Service,
    service_port: &'a Port,
    frontend: &Address,
    slice_ports: &mut SlicePorts<'a>,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    if has_too_many(state, service) {
        return candidates;
    }
    for (slice, endpoints) in of_frontend(state, service, frontend) {
        let (port, probed_port) = slice_ports.find(slice, service_port).map(Into::into).unzip();
        let number = port.map_or(0, |port| port.number);
        let can_notice_death = || {
            let must_answer = |(port, probed): (&Port, &Port)| {
                probed.protocol == Protocol::Tcp
                    || port.protocol == Protocol::Udp
                        && Check::choose(service, service_port, port).0 == Check::Dns
            };
            planner.watches_backends
                && service.health != BackendHealth::Ignored
                && port.zip(probed_port).is_some_and(must_answer)
        };
        candidates.extend(endpoints.map(|endpoint| {
            let ip = port.and(state.address_of(endpoint));
            let condition = match (probed_port, ip) {
                (None, _) => Condition::Unusable(Reason::NoPort),
                (_, None) => {
                    Condition::Unusable(unless_node_is_dead(state, endpoint, Reason::Unconfirmed))
                }
                (Some(probed), Some(ip)) => {
                    let probed = Address::new(ip, probed.number, probed.protocol);
                    let backend = Address::new(ip, number, service_port.protocol);
                    // The control plane may be right that the node is down, so an endpoint that is
                    // in doubt is kept only if a probe would notice that.
                    let kept = (!endpoint.ready).then(|| state.kept(slice, endpoint)).flatten();
                    let kept = kept.filter(|&kept| {
                        !state.is_in_doubt(endpoint, kept)
                            || can_notice_death() && !state.is_ejected(&probed)
                    });
                    health(state, matcher, service, endpoint, kept, &backend, &probed)
                }
            };
            let address = Address::new(ip.unwrap_or(endpoint.ip), number, service_port.protocol);
            let (tier, reason) = (None, Reason::NotReady);
            let weight = state.weight_of(slice, endpoint);
            Candidate {
                slice,
                endpoint,
                port,
                address,
                condition,
                weight,
                is_degraded: false,
                tier,
                reason,
            }
        }));
    }
    // The slice's name comes last, so that the order in which slices arrived does not matter.
    candidates.sort_by(|a, b| {
        let tie_breaker = |c: &Candidate<'a>| (&c.endpoint.node, &c.slice.name);
        a.address.cmp(&b.address).then_with(|| tie_breaker(a).cmp(&tie_breaker(b)))
    });
    candidates
}

/// Gives the degraded candidates no new clients, provided that a healthy one can take them. If none
/// is healthy, the load may be too much for any one tier, so they all move to the farthest of their
/// tiers and share it. Call this once each candidate's `tier` is set.
pub(super) fn settle_degraded<'a>(
    state: &State,
    service: &Service,
    tiers: &[Step<'a>],
    candidates: &mut [Candidate<'a>],
) {
    let is_usable =
        |c: &Candidate| c.is_ready() && !c.is_ejected() && c.weight > 0 && c.tier.is_some();
    let is_degraded = |c: &Candidate| is_usable(c) && state.is_degraded(&c.address);
    if service.health == BackendHealth::Ignored || !candidates.iter().any(is_degraded) {
        return;
    }
    let has_a_healthy_one = candidates.iter().any(|c| is_usable(c) && !is_degraded(c));
    let is_in_use = |tier: &&Tier| candidates.iter().any(|c| is_usable(c) && c.tier == Some(tier));
    let farthest = tiers.iter().map(|step| step.tier).rfind(is_in_use);
    for candidate in candidates.iter_mut().filter(|c| is_degraded(c)) {
        match has_a_healthy_one {
            true => (candidate.weight, candidate.is_degraded) = (0, true),
            false => candidate.tier = farthest,
        }
    }
}

/// The condition of an endpoint at the address `backend`. If the control plane has lost its node,
/// the probes of `probed` can stand in for its readiness.
fn health(
    state: &State,
    matcher: &TierMatcher,
    service: &Service,
    endpoint: &Endpoint,
    kept: Option<Kept>,
    backend: &Address,
    probed: &Address,
) -> Condition {
    let is_kept_by_probes = service.health == BackendHealth::Trusted
        && state.has_passed_probe(probed)
        && probes::is_on_a_lost_node(state, matcher, endpoint);
    let is_ejected = service.health != BackendHealth::Ignored
        && (state.is_ejected(backend) || state.is_ejected_by_its_node(endpoint, backend));
    let kept = match is_kept_by_probes {
        _ if endpoint.ready => None,
        true => Some(Kept { because: KeptBecause::TrustLocalHealth, is_draining: false }),
        false => kept.filter(|_| !is_ejected),
    };
    Condition::Usable {
        is_ready: endpoint.ready || kept.is_some_and(|kept| !kept.is_draining),
        is_draining: endpoint.draining || kept.is_some_and(|kept| kept.is_draining),
        kept_because: kept.map(|kept| kept.because),
        ejection: is_ejected.then(|| unless_node_is_dead(state, endpoint, Reason::Ejected)),
    }
}

/// A dead node is the better explanation for whatever is wrong with its endpoints.
fn unless_node_is_dead(state: &State, endpoint: &Endpoint, reason: Reason) -> Reason {
    if state.peer_report(endpoint) == Some(&PeerReport::Dead) { Reason::NodeDead } else { reason }
}
