//! Selects a frontend's backends, and records for each endpoint why it was chosen or passed over.
//!
//! A new balancing rule is a variant of [`Rule`] and a case in [`rule_for`].

use lb_common::{Address, Frontend, Protocol, Scope, TierPercentages};

use super::{
    Planner, claims,
    endpoints::{self, Candidate, Condition, Reason},
    shares::{self, Split},
    slice_ports::SlicePorts,
    tiers::TierMatcher,
};
use crate::cluster::{
    API_SERVICE, BackendHealth, Balance, Claim, FrontendKind, Hints, Service, State, Step, Tier,
};

/// What decides a frontend's backends, in order of precedence.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    Headless,
    ExternalPolicy,
    /// Outside clients at an announced address get this node's own endpoints.
    PoolAddress,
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
            Self::PoolAddress => "pool-address",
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
    /// The product of its slice's and its Node's weights, before any percentage. It is never zero.
    pub weight: u32,
    /// The tier that it came from. The rules for hints have none.
    pub tier: Option<&'a Tier>,
    /// Whether it is in this node's pool, whichever tier it came from.
    pub is_in_pool: bool,
}

#[derive(Debug, PartialEq)]
pub struct Selection<'a> {
    pub rule: Rule,
    /// The tiers that the rule lists. The rules for hints and headless Services list none.
    pub tiers: Vec<Step<'a>>,
    /// The tiers that the backends came from, nearest first. Only percentages make it more than
    /// one.
    pub split: Split<'a>,
    pub balance: Balance,
    /// Whether the backends are terminating endpoints, because no listed tier had a ready one.
    pub terminating: bool,
    /// Sorted, with each address once. If there are none, clients are refused.
    pub backends: Vec<Backend<'a>>,
    /// The part of [`Frontend::WHOLE`] that the backends outside this node's pool take.
    pub outside_pool: u16,
    /// The endpoints in any listed tier that still serve but get no new clients, because they are
    /// terminating or `paused`. They keep their UDP flows, and are sorted.
    pub draining: Vec<Address>,
    /// Those of `draining` that are ready, but are degraded, have a weight or a percentage of zero,
    /// or have stood in for a backend that is on probation. They also keep the clients that have
    /// affinity to them.
    pub paused: Vec<Address>,
    /// Whether a Local policy has left no backend, though other nodes have some. Packets are then
    /// dropped, so that an outside balancer tries another node.
    pub only_elsewhere: bool,
    /// Every endpoint that was considered, with the reason for its outcome, sorted by address.
    pub candidates: Vec<Candidate<'a>>,
}

impl Selection<'_> {
    /// An index into [`Frontend::TIERS`].
    pub fn tier_code(&self) -> u8 {
        code_of(match self.split[..] {
            [] if self.backends.is_empty() => "none",
            [] => "hints",
            [(tier, _)] => tier.name().unwrap_or("label"),
            _ => "mixed",
        })
    }

    /// The percentage for each tier. All are zero unless several tiers are in use.
    pub fn percentages(&self) -> TierPercentages {
        let mut percentages = TierPercentages::default();
        for (tier, percent) in self.split.iter().filter(|_| self.split.len() > 1) {
            percentages[usize::from(code_of(tier.name().unwrap_or("label"))) - 1] += percent;
        }
        percentages
    }

    /// The tier in use, or several of them with their percentages, as in `node=70,pool=30`.
    pub fn tiers_in_use(&self) -> Option<String> {
        let step = |&(tier, percent)| {
            Step { tier, percent: Some(percent).filter(|_| self.split.len() > 1) }.to_string()
        };
        self.split.iter().map(step).reduce(|all, next| all + "," + &next)
    }
}

fn code_of(name: &str) -> u8 {
    Frontend::TIERS.iter().position(|&known| known == name).unwrap_or_default() as u8
}

/// Which candidates one attempt at finding backends accepts.
#[derive(Clone, Copy, Default)]
struct Attempt {
    takes_terminating: bool,
    takes_ejected: bool,
}

impl Attempt {
    /// If every candidate is ejected, the fault may be this node's, so ejected ones are used as a
    /// last resort.
    const IN_ORDER: [Self; 4] = [
        Self { takes_terminating: false, takes_ejected: false },
        Self { takes_terminating: true, takes_ejected: false },
        Self { takes_terminating: false, takes_ejected: true },
        Self { takes_terminating: true, takes_ejected: true },
    ];

    fn accepts(self, candidate: &Candidate) -> bool {
        candidate.weight > 0
            && (self.takes_ejected || !candidate.is_ejected())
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
    select_with(planner, state, claim, frontend, slice_ports, |rule, tiers| (rule, tiers))
}

/// Works like [`select`], but with the rule and tiers that `derive` makes from the frontend's own.
pub fn select_with<'a>(
    planner: &'a Planner,
    state: &'a State,
    claim: &Claim<'a>,
    frontend: &Address,
    slice_ports: &mut SlicePorts<'a>,
    derive: impl FnOnce(Rule, Vec<Step<'a>>) -> (Rule, Vec<Step<'a>>),
) -> Selection<'a> {
    let matcher = TierMatcher::new(state, &planner.topology);
    let mut candidates = endpoints::candidates(
        planner,
        state,
        &matcher,
        claim.service,
        claim.port,
        frontend,
        slice_ports,
    );
    settle_weights(&mut candidates, claim);
    // With no candidates, the slices may be too many to look at.
    let has_imported = !candidates.is_empty()
        && state.slices_of(&claim.service.name).any(|slice| slice.imported.is_some());
    let import = has_imported.then(|| claims::import_behind(state, claim)).flatten();
    let (rule, tiers) = rule_for(planner, claim, import, frontend, &matcher, &candidates);
    let (rule, tiers) = derive(rule, tiers);
    for candidate in &mut candidates {
        let mut listed = tiers.iter().map(|step| step.tier);
        candidate.tier = listed.find(|tier| matcher.contains(tier, candidate.endpoint));
    }
    endpoints::settle_degraded(state, claim.service, &tiers, &mut candidates);
    let (attempt, mut split) = tiers_to_use(&tiers, &candidates).unwrap_or_default();
    for candidate in &mut candidates {
        let is_chosen = match rule {
            // The client has dialled this very endpoint, so its readiness does not matter.
            Rule::Headless => candidate.is_usable(),
            Rule::NodeHints | Rule::ZoneHints => is_chosen_by_hints(rule, &matcher, candidate),
            _ => {
                split.iter().any(|&(tier, _)| candidate.tier == Some(tier))
                    && attempt.accepts(candidate)
            }
        };
        candidate.reason =
            if is_chosen { Reason::Chosen } else { why_not(candidate, &tiers, attempt) };
    }
    let mut backends = merge_duplicates(&mut candidates, &split, &matcher);
    if rule == Rule::Headless && !backends.is_empty() {
        split.push((&Tier::Any, 100));
        backends.iter_mut().for_each(|backend| backend.tier = Some(&Tier::Any));
    }
    let stand_ins = stand_in_tiers(state, claim, &tiers, &candidates);
    let has_no_share = |c: &Candidate| match c.reason {
        Reason::ZeroWeight | Reason::ZeroPercent | Reason::Degraded => true,
        Reason::FartherTier => stand_ins.iter().any(|step| c.tier == Some(step.tier)),
        _ => false,
    };
    let passed_over = |is_wanted: &dyn Fn(&Candidate) -> bool| {
        let mut addresses = Vec::from_iter(candidates.iter().filter_map(|c| {
            let is_in_a_tier = tiers.is_empty() || c.tier.is_some();
            (c.reason != Reason::Chosen && !c.is_ejected() && is_in_a_tier && is_wanted(c))
                .then_some(c.address)
        }));
        addresses.dedup();
        addresses
    };
    let selection = Selection {
        rule,
        split,
        balance: match claim.service.balance {
            Balance::Random => import.map_or(Balance::Random, |import| import.balance),
            own => own,
        },
        terminating: attempt.takes_terminating,
        only_elsewhere: backends.is_empty()
            && matches!(rule, Rule::InternalPolicy | Rule::ExternalPolicy)
            && candidates.iter().any(|c| c.weight > 0 && (c.is_ready() || c.is_draining())),
        backends,
        outside_pool: 0,
        draining: passed_over(&|c| c.is_draining() || has_no_share(c)),
        paused: passed_over(&|c| c.is_ready() && has_no_share(c)),
        tiers,
        candidates,
    };
    Selection { outside_pool: selection.share_outside_pool(), ..selection }
}

/// The tiers that may have taken sessions while the backends that are on probation were ejected.
/// Those sessions stay, because the nearer backends may still be broken. The backend set thus grows
/// by no more than it held during the ejection.
fn stand_in_tiers<'a, 'b>(
    state: &State,
    claim: &Claim,
    tiers: &'b [Step<'a>],
    candidates: &[Candidate],
) -> &'b [Step<'a>] {
    let has_sessions = claim.port.protocol == Protocol::Udp || claim.service.affinity_seconds > 0;
    let is_unproven = |c: &Candidate| state.is_on_probation(&c.address);
    if !has_sessions
        || claim.service.health == BackendHealth::Ignored
        || !candidates.iter().any(|c| c.reason == Reason::Chosen && is_unproven(c))
    {
        return &[];
    }
    let is_proven = |c: &Candidate| Attempt::default().accepts(c) && !is_unproven(c);
    let has_a_proven_one =
        |step: &Step| candidates.iter().any(|c| c.tier == Some(step.tier) && is_proven(c));
    let without_them = shares::split(tiers.iter().copied().filter(has_a_proven_one));
    let farthest =
        without_them.last().and_then(|&(last, _)| tiers.iter().position(|step| step.tier == last));
    farthest.map_or(tiers, |place| &tiers[..=place])
}

/// An address that several slices list gets the lowest of their weights, so that one slice is
/// enough to drain it. A headless frontend stands for one endpoint, so weights mean nothing there.
fn settle_weights(candidates: &mut [Candidate], claim: &Claim) {
    for same in candidates.chunk_by_mut(|a, b| a.address == b.address) {
        let lowest = same.iter().map(|candidate| candidate.weight).min().unwrap_or_default();
        let weight = if claim.kind == FrontendKind::Headless { lowest.max(1) } else { lowest };
        same.iter_mut().for_each(|candidate| candidate.weight = weight);
    }
}

/// The first rule that applies to the frontend, and its tiers.
fn rule_for<'a>(
    planner: &'a Planner,
    claim: &Claim<'a>,
    import: Option<&'a Service>,
    frontend: &Address,
    matcher: &TierMatcher,
    candidates: &[Candidate],
) -> (Rule, Vec<Step<'a>>) {
    let Claim { service, kind, .. } = *claim;
    let only = |tier: &'a Tier| vec![tier.into()];
    if kind == FrontendKind::Headless {
        return (Rule::Headless, Vec::new());
    }
    if frontend.has_scope(Scope::Outside) && service.external.as_ref().is_some_and(|e| e.local) {
        return (Rule::ExternalPolicy, only(&Tier::Node));
    }
    let is_local = service.internal_local || import.is_some_and(|import| import.internal_local);
    if is_local && matches!(kind, FrontendKind::ClusterIp | FrontendKind::Import) {
        return (Rule::InternalPolicy, only(&Tier::Node));
    }
    if let Some((annotation, locality)) =
        service.locality.as_ref().or_else(|| import?.locality.as_ref())
    {
        return (Rule::Annotation(annotation.key()), locality.steps().collect());
    }
    // Hints apply only if every ready endpoint has them and they give this node a backend.
    for rule in [Rule::NodeHints, Rule::ZoneHints] {
        if candidates.iter().all(|c| !c.is_ready() || !hints(rule, c).is_empty())
            && candidates.iter().any(|c| is_chosen_by_hints(rule, matcher, c))
        {
            return (rule, Vec::new());
        }
    }
    let mut usable = candidates.iter().filter(|c| c.is_usable()).peekable();
    let names_no_node = usable.peek().is_some() && usable.all(|c| c.endpoint.node.is_none());
    if names_no_node || service.name.as_str() == API_SERVICE {
        return (Rule::Unplaced, only(&Tier::Any));
    }
    (Rule::Default, planner.default_locality.steps().collect())
}

/// The first attempt that finds a backend, and the tiers in which it uses them.
fn tiers_to_use<'a>(tiers: &[Step<'a>], candidates: &[Candidate]) -> Option<(Attempt, Split<'a>)> {
    Attempt::IN_ORDER.into_iter().find_map(|attempt| {
        // A tier that is listed again has no endpoints at its second place.
        let has_a_backend = |&(place, step): &(usize, &Step)| {
            tiers[..place].iter().all(|earlier| earlier.tier != step.tier)
                && candidates.iter().any(|c| c.tier == Some(step.tier) && attempt.accepts(c))
        };
        let split = shares::split(tiers.iter().enumerate().filter(has_a_backend).map(|(_, &s)| s));
        (!split.is_empty()).then_some((attempt, split))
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

/// Of all that keeps a candidate from being chosen, the reason that matters most to an operator.
fn why_not(candidate: &Candidate, tiers: &[Step], attempt: Attempt) -> Reason {
    let step = tiers.iter().find(|step| Some(step.tier) == candidate.tier);
    match candidate.condition {
        Condition::Unusable(reason) => reason,
        _ if !candidate.is_ready() && !candidate.is_draining() => Reason::NotReady,
        _ if candidate.tier.is_none() && !tiers.is_empty() => Reason::OutsideTiers,
        Condition::Usable { ejection: Some(reason), .. } => reason,
        _ if !candidate.is_ready() && !attempt.takes_terminating => Reason::Terminating,
        _ if candidate.is_degraded => Reason::Degraded,
        _ if candidate.weight == 0 => Reason::ZeroWeight,
        _ if tiers.is_empty() => Reason::NotHinted,
        _ if step.is_some_and(|step| step.percent == Some(0)) => Reason::ZeroPercent,
        _ => Reason::FartherTier,
    }
}

/// Returns one backend for each chosen address. Several slices can list the same address, and all
/// of its usable candidates count as chosen if one is.
fn merge_duplicates<'a>(
    candidates: &mut [Candidate<'a>],
    split: &Split,
    matcher: &TierMatcher,
) -> Vec<Backend<'a>> {
    let nearness = |c: &Candidate| split.iter().position(|&(tier, _)| c.tier == Some(tier));
    let backends = candidates.chunk_by_mut(|a, b| a.address == b.address).filter_map(|same| {
        let chosen = same.iter().filter(|c| c.reason == Reason::Chosen);
        let &Candidate { address, endpoint, weight, tier, .. } =
            chosen.min_by_key(|c| (nearness(c), c.endpoint.node_name()))?;
        same.iter_mut().filter(|c| c.is_usable()).for_each(|c| c.reason = Reason::Chosen);
        let is_in_pool = tier == Some(&Tier::NodeGroup) || matcher.contains(&Tier::Pool, endpoint);
        Some(Backend { address, node: endpoint.node_name(), weight, tier, is_in_pool })
    });
    backends.collect()
}
