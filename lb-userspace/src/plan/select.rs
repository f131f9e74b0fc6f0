use lb_common::{Address, Frontend};

use super::{Planner, claims, probes, tiers::Vantage};
use crate::cluster::{
    API_SERVICE, BackendHealth, Claim, Endpoint, FrontendKind, Hints, Port, Service, Slice, State,
    Tier,
};

/// What decided a frontend's backends, in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Headless,
    InternalPolicy,
    ExternalPolicy,
    Annotation(&'static str),
    NodeHints,
    ZoneHints,
    /// `default/kubernetes` and Services whose endpoints name no node ignore the default.
    Unplaced,
    Default,
}

impl Rule {
    /// The field, annotation or flag to look at.
    pub fn name(self) -> &'static str {
        match self {
            Self::Headless => "headless-ports",
            Self::InternalPolicy => "internalTrafficPolicy",
            Self::ExternalPolicy => "externalTrafficPolicy",
            Self::Annotation(key) => key,
            Self::NodeHints => "hints.forNodes",
            Self::ZoneHints => "hints.forZones",
            Self::Unplaced => "unplaced",
            Self::Default => "default-locality",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Backend<'a> {
    pub address: Address,
    pub node: Option<&'a str>,
}

#[derive(Debug, PartialEq)]
pub struct Selection<'a> {
    pub rule: Rule,
    /// The tiers that the rule lists. Hints have none.
    pub tiers: &'a [Tier],
    /// The tier that the backends came from.
    pub tier: Option<&'a Tier>,
    /// No listed tier had a ready endpoint, so these are serving and terminating.
    pub terminating: bool,
    /// Sorted, each address once. Empty refuses clients.
    pub backends: Vec<Backend<'a>>,
    /// Terminating endpoints that still serve, in any listed tier, and are not among the backends.
    /// Sorted. Their UDP flows stay.
    pub draining: Vec<Address>,
    /// A Local policy has left no backend, though other nodes have some. Packets are then dropped,
    /// so that an outside balancer tries another node.
    pub only_elsewhere: bool,
}

impl Selection<'_> {
    /// An index into [`Frontend::TIERS`].
    pub fn tier_code(&self) -> u8 {
        let name = match self.tier {
            None if self.backends.is_empty() => "none",
            None => "hints",
            Some(tier) => tier.word().unwrap_or("label"),
        };
        Frontend::TIERS.iter().position(|&known| known == name).unwrap_or_default() as u8
    }
}

pub(super) struct Candidate<'a> {
    pub address: Address,
    pub endpoint: &'a Endpoint,
    pub is_ready: bool,
    pub is_ejected: bool,
}

pub fn select<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
) -> Selection<'a> {
    let Claim { service, port, .. } = *claim;
    let vantage = Vantage::new(state, &planner.topology);
    let candidates = candidates(state, &vantage, service, port, frontend);
    let mut selection = by_rules(planner, state, claim, frontend, (&vantage, &candidates));
    let Selection { tiers, backends: chosen, .. } = &selection;
    let draining = backends(&candidates, |c| {
        c.endpoint.draining
            && !c.is_ejected
            && chosen.binary_search_by_key(&c.address, |backend| backend.address).is_err()
            && (tiers.is_empty() || tiers.iter().any(|tier| vantage.contains(tier, c.endpoint)))
    });
    selection.draining = draining.into_iter().map(|backend| backend.address).collect();
    selection
}

fn by_rules<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
    (vantage, candidates): (&Vantage, &[Candidate<'a>]),
) -> Selection<'a> {
    let Claim { service, kind, .. } = *claim;
    let by_tiers = |rule, tiers| by_tiers(vantage, candidates, rule, tiers);

    // The client has chosen this endpoint itself, ready or not.
    if kind == FrontendKind::Headless {
        let backends = backends(candidates, |_| true);
        let tier = (!backends.is_empty()).then_some(&Tier::Any);
        return Selection { tier, backends, ..by_tiers(Rule::Headless, &[]) };
    }
    if frontend.scope == Address::OUTSIDE {
        return by_tiers(Rule::ExternalPolicy, &[Tier::Node]);
    }
    if service.internal_local && kind == FrontendKind::ClusterIp {
        return by_tiers(Rule::InternalPolicy, &[Tier::Node]);
    }
    let has_imported = || state.slices_of(&service.name).any(|slice| slice.imported.is_some());
    let inherited =
        || has_imported().then(|| claims::import_behind(state, claim))??.locality.as_ref();
    if let Some((annotation, locality)) = service.locality.as_ref().or_else(inherited) {
        return by_tiers(Rule::Annotation(annotation.key()), locality.tiers());
    }
    let hinted = by_hints(candidates, Rule::NodeHints, vantage.own_name(), |hints| &hints.nodes)
        .or_else(|| {
            by_hints(candidates, Rule::ZoneHints, vantage.own_zone()?, |hints| &hints.zones)
        });
    if let Some(hinted) = hinted {
        return hinted;
    }
    let names_no_node =
        !candidates.is_empty() && candidates.iter().all(|c| c.endpoint.node.is_none());
    if names_no_node || service.name.as_str() == API_SERVICE {
        return by_tiers(Rule::Unplaced, &[Tier::Any]);
    }
    by_tiers(Rule::Default, planner.default_locality.tiers())
}

/// The slices, and in each the endpoints, that a frontend of the Service may lead to.
pub(super) fn members<'a>(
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

/// Those endpoints, each with its port for this Service port.
pub(super) fn candidates<'a>(
    state: &'a State,
    vantage: &Vantage,
    service: &Service,
    port: &Port,
    frontend: &Address,
) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    for (slice, endpoints) in members(state, service, frontend) {
        let Some(target) = slice.ports.iter().find(|target| target.joins(port)) else { continue };
        let probed_port = probes::probed_port(slice, target);
        candidates.extend(endpoints.filter_map(|endpoint| {
            let ip = state.address_of(endpoint)?;
            let probed = Address::new(ip, probed_port.number, probed_port.protocol);
            let is_vouched = service.health == BackendHealth::Trusted
                && state.is_vouched(&probed)
                && probes::is_out_of_sight(state, vantage, endpoint);
            Some(Candidate {
                address: Address::new(ip, target.number, port.protocol),
                endpoint,
                is_ready: endpoint.ready || is_vouched,
                is_ejected: service.health != BackendHealth::Ignored
                    && (state.is_ejected(&probed)
                        || state.is_given_up_by_its_node(endpoint, &probed)),
            })
        }));
    }
    candidates
}

fn by_tiers<'a>(
    vantage: &Vantage,
    candidates: &[Candidate<'a>],
    rule: Rule,
    tiers: &'a [Tier],
) -> Selection<'a> {
    // If every candidate is out, the fault may be this node's, so health is ignored.
    for (heeds_health, terminating) in [(true, false), (true, true), (false, false), (false, true)]
    {
        let usable = |c: &Candidate| {
            !(heeds_health && c.is_ejected)
                && if terminating { c.endpoint.draining } else { c.is_ready }
        };
        for tier in tiers {
            let backends =
                backends(candidates, |c| usable(c) && vantage.contains(tier, c.endpoint));
            if !backends.is_empty() {
                return Selection {
                    rule,
                    tiers,
                    tier: Some(tier),
                    terminating,
                    backends,
                    draining: Vec::new(),
                    only_elsewhere: false,
                };
            }
        }
    }
    let only_elsewhere = matches!(rule, Rule::InternalPolicy | Rule::ExternalPolicy)
        && candidates.iter().any(|c| c.is_ready || c.endpoint.draining);
    Selection {
        rule,
        tiers,
        tier: None,
        terminating: false,
        backends: Vec::new(),
        draining: Vec::new(),
        only_elsewhere,
    }
}

/// Hints apply only if every ready endpoint has them and one of them names `ours`.
fn by_hints<'a>(
    candidates: &[Candidate<'a>],
    rule: Rule,
    ours: &str,
    field: fn(&Hints) -> &[Box<str>],
) -> Option<Selection<'a>> {
    let names = |e: &'a Endpoint| e.hints.as_deref().map(field).unwrap_or_default();
    if candidates.iter().any(|c| c.is_ready && names(c.endpoint).is_empty()) {
        return None;
    }
    let backends = backends(candidates, |c| {
        let is_namesake = rule == Rule::NodeHints && c.endpoint.is_foreign;
        c.is_ready
            && !c.is_ejected
            && !is_namesake
            && names(c.endpoint).iter().any(|n| &**n == ours)
    });
    let selection = Selection {
        rule,
        tiers: &[],
        tier: None,
        terminating: false,
        backends,
        draining: Vec::new(),
        only_elsewhere: false,
    };
    (!selection.backends.is_empty()).then_some(selection)
}

fn backends<'a>(
    candidates: &[Candidate<'a>],
    wanted: impl Fn(&Candidate<'a>) -> bool,
) -> Vec<Backend<'a>> {
    let mut backends: Vec<_> = candidates
        .iter()
        .filter(|candidate| wanted(candidate))
        .map(|c| Backend { address: c.address, node: c.endpoint.node_name() })
        .collect();
    backends.sort_unstable_by_key(|backend| (backend.address, backend.node));
    backends.dedup_by_key(|backend| backend.address);
    backends
}
