//! Selects a frontend's backends, and records for each endpoint why it was chosen or passed over.
//!
//! A new balancing rule is a variant of [`Rule`] and a case in [`rule_for`].

use lb_common::{Address, Frontend, Scope};

use super::{
    Planner, claims,
    endpoints::{self, Candidate, Condition, Reason},
    slice_ports::SlicePorts,
    tiers::TierMatcher,
};
use crate::cluster::{API_SERVICE, Claim, FrontendKind, Hints, State, Tier};

/// What decides a frontend's backends, in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Headless,
    ExternalPolicy,
    InternalPolicy,
    /// Holds the annotation's key.
    Annotation(&'static str),
    NodeHints,
    ZoneHints,
    /// `default/kubernetes`, and a Service whose endpoints name no node, use every endpoint.
    Unplaced,
    Default,
}

impl Rule {
    /// The field, annotation or flag that an operator should look at.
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
    /// The tiers that the rule lists. The rules for hints and headless Services list none.
    pub tiers: &'a [Tier],
    /// The tier that the backends came from.
    pub tier: Option<&'a Tier>,
    /// Whether the backends are terminating endpoints, because no listed tier had a ready one.
    pub terminating: bool,
    /// Sorted, with each address once. If there are none, clients are refused.
    pub backends: Vec<Backend<'a>>,
    /// The terminating endpoints in any listed tier that still serve and are not backends, sorted.
    /// They keep their UDP flows.
    pub draining: Vec<Address>,
    /// Whether a Local policy has left no backend, though other nodes have some. Packets are then
    /// dropped, so that an outside balancer tries another node.
    pub only_elsewhere: bool,
    /// Every endpoint that was considered, with the reason for its outcome, sorted by address.
    pub candidates: Vec<Candidate<'a>>,
}

impl Selection<'_> {
    /// An index into [`Frontend::TIERS`].
    pub fn tier_code(&self) -> u8 {
        let name = match self.tier {
            None if self.backends.is_empty() => "none",
            None => "hints",
            Some(tier) => tier.name().unwrap_or("label"),
        };
        Frontend::TIERS.iter().position(|&known| known == name).unwrap_or_default() as u8
    }
}

/// Which candidates one attempt at finding backends accepts.
#[derive(Clone, Copy, Default)]
struct Attempt {
    takes_terminating: bool,
    takes_ejected: bool,
}

impl Attempt {
    /// If every candidate is ejected, the fault may be this node's, so health is given up last.
    const IN_ORDER: [Self; 4] = [
        Self { takes_terminating: false, takes_ejected: false },
        Self { takes_terminating: true, takes_ejected: false },
        Self { takes_terminating: false, takes_ejected: true },
        Self { takes_terminating: true, takes_ejected: true },
    ];

    fn accepts(self, candidate: &Candidate) -> bool {
        (self.takes_ejected || !candidate.is_ejected())
            && if self.takes_terminating { candidate.is_draining() } else { candidate.is_ready() }
    }
}

pub fn select<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
    slice_ports: &mut SlicePorts<'a>,
) -> Selection<'a> {
    let matcher = TierMatcher::new(state, &planner.topology);
    let mut candidates =
        endpoints::candidates(state, &matcher, claim.service, claim.port, frontend, slice_ports);
    let (rule, tiers) = rule_for(planner, state, claim, frontend, &matcher, &candidates);
    for candidate in &mut candidates {
        candidate.tier = tiers.iter().find(|tier| matcher.contains(tier, candidate.endpoint));
    }
    let (attempt, nearest_tier) = nearest_tier(tiers, &candidates).unzip();
    let attempt = attempt.unwrap_or_default();
    for candidate in &mut candidates {
        let is_chosen = match rule {
            // The client has dialled this very endpoint, so its readiness does not matter.
            Rule::Headless => candidate.is_usable(),
            Rule::NodeHints | Rule::ZoneHints => is_chosen_by_hints(rule, &matcher, candidate),
            _ => {
                nearest_tier.is_some()
                    && candidate.tier == nearest_tier
                    && attempt.accepts(candidate)
            }
        };
        candidate.reason =
            if is_chosen { Reason::Chosen } else { why_not(candidate, tiers, attempt) };
    }
    let backends = merge_duplicates(&mut candidates);
    let mut draining = Vec::from_iter(candidates.iter().filter_map(|c| {
        let is_in_a_tier = tiers.is_empty() || c.tier.is_some();
        (c.is_draining() && !c.is_ejected() && c.reason != Reason::Chosen && is_in_a_tier)
            .then_some(c.address)
    }));
    draining.dedup();
    Selection {
        rule,
        tiers,
        tier: match rule {
            Rule::Headless if !backends.is_empty() => Some(&Tier::Any),
            _ => nearest_tier,
        },
        terminating: attempt.takes_terminating,
        only_elsewhere: backends.is_empty()
            && matches!(rule, Rule::InternalPolicy | Rule::ExternalPolicy)
            && candidates.iter().any(|c| c.is_ready() || c.is_draining()),
        backends,
        draining,
        candidates,
    }
}

/// The first rule that applies to the frontend, and its tiers.
fn rule_for<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
    matcher: &TierMatcher,
    candidates: &[Candidate],
) -> (Rule, &'a [Tier]) {
    let Claim { service, kind, .. } = *claim;
    if kind == FrontendKind::Headless {
        return (Rule::Headless, &[]);
    }
    if frontend.has_scope(Scope::Outside) {
        return (Rule::ExternalPolicy, &[Tier::Node]);
    }
    // With no candidates, the slices may be too many to look at.
    let has_imported = !candidates.is_empty()
        && state.slices_of(&service.name).any(|slice| slice.imported.is_some());
    let import = has_imported.then(|| claims::import_behind(state, claim)).flatten();
    let is_local = service.internal_local || import.is_some_and(|import| import.internal_local);
    if is_local && matches!(kind, FrontendKind::ClusterIp | FrontendKind::Import) {
        return (Rule::InternalPolicy, &[Tier::Node]);
    }
    if let Some((annotation, locality)) =
        service.locality.as_ref().or_else(|| import?.locality.as_ref())
    {
        return (Rule::Annotation(annotation.key()), locality.tiers());
    }
    // Hints apply only if every ready endpoint has them and they give this node a backend.
    for rule in [Rule::NodeHints, Rule::ZoneHints] {
        if candidates.iter().all(|c| !c.is_ready() || !hints(rule, c).is_empty())
            && candidates.iter().any(|c| is_chosen_by_hints(rule, matcher, c))
        {
            return (rule, &[]);
        }
    }
    let mut usable = candidates.iter().filter(|c| c.is_usable()).peekable();
    let names_no_node = usable.peek().is_some() && usable.all(|c| c.endpoint.node.is_none());
    if names_no_node || service.name.as_str() == API_SERVICE {
        return (Rule::Unplaced, &[Tier::Any]);
    }
    (Rule::Default, planner.default_locality.tiers())
}

/// The first attempt that finds a backend, and the nearest tier in which it finds one.
fn nearest_tier<'a>(tiers: &'a [Tier], candidates: &[Candidate]) -> Option<(Attempt, &'a Tier)> {
    Attempt::IN_ORDER.into_iter().find_map(|attempt| {
        let has_a_backend =
            |tier: &&Tier| candidates.iter().any(|c| c.tier == Some(tier) && attempt.accepts(c));
        Some((attempt, tiers.iter().find(has_a_backend)?))
    })
}

/// The nodes or the zones that the endpoint is hinted for.
fn hints<'a>(rule: Rule, candidate: &Candidate<'a>) -> &'a [Box<str>] {
    match candidate.endpoint.hints.as_deref() {
        Some(Hints { nodes, .. }) if rule == Rule::NodeHints => nodes,
        Some(Hints { zones, .. }) => zones,
        None => &[],
    }
}

fn is_chosen_by_hints(rule: Rule, matcher: &TierMatcher, candidate: &Candidate) -> bool {
    let ours = match rule {
        // Another cluster's node may have the same name as this one.
        Rule::NodeHints => Some(matcher.own_name()).filter(|_| !candidate.endpoint.is_foreign),
        _ => matcher.own_zone(),
    };
    Attempt::default().accepts(candidate)
        && hints(rule, candidate).iter().any(|name| Some(&**name) == ours)
}

/// Of all that keeps a candidate from being chosen, the reason that an operator should hear first.
fn why_not(candidate: &Candidate, tiers: &[Tier], attempt: Attempt) -> Reason {
    match candidate.condition {
        Condition::Unusable(reason) => reason,
        _ if !candidate.is_ready() && !candidate.is_draining() => Reason::NotReady,
        _ if candidate.tier.is_none() && !tiers.is_empty() => Reason::OutsideTiers,
        Condition::Usable { ejection: Some(reason), .. } => reason,
        _ if !candidate.is_ready() && !attempt.takes_terminating => Reason::Terminating,
        _ if tiers.is_empty() => Reason::NotHinted,
        _ => Reason::FartherTier,
    }
}

/// Returns one backend for each chosen address. Several slices can list the same address, and all
/// of its usable candidates count as chosen if one is.
fn merge_duplicates<'a>(candidates: &mut [Candidate<'a>]) -> Vec<Backend<'a>> {
    let backends = candidates.chunk_by_mut(|a, b| a.address == b.address).filter_map(|same| {
        let chosen = same.iter().filter(|c| c.reason == Reason::Chosen);
        let node = chosen.map(|c| c.endpoint.node_name()).min()?;
        same.iter_mut().filter(|c| c.is_usable()).for_each(|c| c.reason = Reason::Chosen);
        Some(Backend { address: same[0].address, node })
    });
    backends.collect()
}
