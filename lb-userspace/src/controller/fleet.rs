//! Runs the allocator of every pool, and combines the outcomes into one status for each Service.
//!
//! A status has no room for a thousand addresses. So a Service gets the same position in every
//! pool's list, and its status names that position if the addresses are many.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use crate::cluster::{
    Allocator, Applicant, Assignments, Node, Outcome, Place, PoolAddresses, PoolPolicy,
    PoolRequest, Recorded, Refusal, Service, State, assumed_subnets,
};

/// What the controller wants a Service's status to be, and what the Service's owner should be told.
pub struct Decision<'a> {
    pub service: &'a Service,
    pub request: &'a PoolRequest,
    pub recorded: Recorded,
    pub complaint: Option<String>,
}

#[derive(Default)]
pub struct Fleet {
    /// What each pool was given in the last pass. It stands in for a status that the watch has not
    /// delivered yet, or that was cleared while the pool had no addresses.
    assignments: HashMap<String, Assignments>,
}

struct Pool<'a> {
    /// Names the pool in a message.
    title: String,
    node: Option<&'a Node>,
    addresses: PoolAddresses,
}

impl Fleet {
    pub fn decide<'a>(&mut self, policy: &PoolPolicy, state: &'a State) -> Vec<Decision<'a>> {
        let applicants = Applicant::among(policy, state.services());
        if applicants.is_empty() {
            self.assignments.clear();
            return Vec::new();
        }
        let pools = pools(policy, state);
        let mut allocators = Vec::from_iter(pools.iter().map(|pool| {
            let (view, earlier) =
                ((&pool.addresses, pool.node, None), self.assignments.get(&pool.title));
            Allocator::new((policy, state), view, &applicants, earlier.into_iter())
        }));
        allocators.iter_mut().for_each(Allocator::place_requests);
        let mut positions = Vec::new();
        for (who, applicant) in applicants.iter().enumerate() {
            let place = |is_ipv4| place_alike(&mut allocators, who, applicant, is_ipv4);
            positions.push([true, false].map(place));
        }
        let mut outcomes = Vec::new();
        for (pool, allocator) in pools.iter().zip(allocators) {
            let (of_pool, list) = allocator.finish();
            outcomes.push(of_pool);
            self.assignments
                .insert(pool.title.clone(), Assignments { generation: 0, list: list.into() });
        }
        self.assignments.retain(|_, assignments| !assignments.list.is_empty());

        let decisions = applicants.iter().enumerate().map(|(who, applicant)| {
            let outcomes = Vec::from_iter(pools.iter().zip(outcomes.iter().map(|all| &all[who])));
            let families = [true, false].into_iter().zip(positions[who]);
            let places =
                Vec::from_iter(families.flat_map(|(is_ipv4, position)| {
                    places(applicant, &outcomes, is_ipv4, position)
                }));
            let ports = if places.is_empty() { Vec::new() } else { applicant.ports.clone() };
            let &Applicant { service, request, .. } = applicant;
            let complaint = complaint(service, &outcomes, !places.is_empty());
            Decision { service, request, recorded: Recorded { places, ports }, complaint }
        });
        decisions.collect()
    }
}

/// The nodes without a pool count as one pool for each subnet.
fn pools<'a>(policy: &PoolPolicy, state: &'a State) -> Vec<Pool<'a>> {
    let mut groups = BTreeMap::<String, Vec<&Node>>::new();
    for node in state.nodes() {
        let title = match (policy.topology.pool_of(node), assumed_subnets(node).first()) {
            (Some(pool), _) => format!("pool {pool}"),
            (None, Some(subnet)) => format!("the nodes in {}", subnet.trunc()),
            (None, None) => format!("node {}", node.name),
        };
        groups.entry(title).or_default().push(node);
    }
    let pools = groups.into_iter().map(|(title, nodes)| {
        let node = nodes.iter().copied().min_by_key(|n| (n.addresses.is_empty(), &n.name));
        let addresses = PoolAddresses::of(policy, state, node, nodes.into_iter(), None);
        Pool { title, node, addresses }
    });
    let mut pools = Vec::from_iter(pools);
    // A cluster without Nodes still has to say why a Service has no address.
    if pools.is_empty() {
        pools.push(Pool { title: "the cluster".into(), node: None, addresses: Default::default() });
    }
    pools
}

/// Puts the Service at one position in the lists of all pools where it has no address yet: the
/// position that it has elsewhere, or else the first that is free in the most pools. Returns that
/// position, or `None` if there is none or the Service insists on an address.
fn place_alike(
    allocators: &mut [Allocator],
    who: usize,
    applicant: &Applicant,
    is_ipv4: bool,
) -> Option<usize> {
    if applicant.requested(is_ipv4).is_some() {
        return None;
    }
    let free_at = |pool: &Allocator, index: usize| {
        pool.addresses.list(is_ipv4).get(index).copied().filter(|&ip| pool.fits(who, ip))
    };
    let held = |pool: &Allocator| pool.addresses.position_of(pool.address_of(who, is_ipv4)?);
    let free = allocators.iter().flat_map(|pool| {
        let indexes = 0..pool.addresses.list(is_ipv4).len();
        indexes.filter(move |&index| free_at(pool, index).is_some())
    });
    let held = || allocators.iter().filter_map(held);
    let recorded = applicant.position(is_ipv4).map(usize::from);
    let index = held().find(|&index| Some(index) == recorded);
    let index = index.or_else(|| commonest(held())).or_else(|| commonest(free))?;
    for pool in allocators {
        if let Some(ip) = free_at(pool, index) {
            pool.place(who, ip);
        }
    }
    Some(index)
}

/// Returns the index that occurs most often, or the lowest one in a tie.
fn commonest(indexes: impl Iterator<Item = usize>) -> Option<usize> {
    let mut counts = BTreeMap::<usize, usize>::new();
    indexes.for_each(|index| *counts.entry(index).or_default() += 1);
    counts.into_iter().min_by_key(|&(index, count)| (Reverse(count), index)).map(|(index, _)| index)
}

/// Lists the Service's addresses of one family if they are few and certain, and each pool can tell
/// which is its own. Otherwise it names the position.
fn places(
    applicant: &Applicant,
    outcomes: &[(&Pool, &Outcome)],
    is_ipv4: bool,
    position: Option<usize>,
) -> Vec<Place> {
    let ips = outcomes.iter().flat_map(|(_, outcome)| &outcome.ips);
    let ips = BTreeSet::<IpAddr>::from_iter(ips.copied().filter(|ip| ip.is_ipv4() == is_ipv4));
    let is_clear = |(pool, outcome): &(&Pool, &Outcome)| {
        let mut listed = ips.intersection(pool.addresses.usable());
        listed.all(|ip| !pool.addresses.is_assumed && outcome.ips.contains(ip))
    };
    // Where a pool has had to choose another position, only its agents know for sure which. They
    // may even have found room where the controller sees none, and a list would leave that address
    // out.
    let short = outcomes.iter().filter(|(_, outcome)| {
        outcome
            .refusals
            .iter()
            .any(|why| matches!(why, Refusal::Full(frontend, _) if frontend.is_ipv4() == is_ipv4))
    });
    let missed = short.filter_map(|(pool, _)| pool.addresses.list(is_ipv4).get(position?));
    let missed = BTreeSet::from_iter(missed.copied());
    let is_in_line = |(pool, outcome): &(&Pool, &Outcome)| {
        let mut own = outcome.ips.iter().filter(|ip| ip.is_ipv4() == is_ipv4);
        own.all(|&ip| pool.addresses.position_of(ip) == position)
    };
    let is_certain = applicant.position(is_ipv4).is_none()
        || missed.is_empty() && outcomes.iter().all(is_in_line);
    match position.and_then(|index| u8::try_from(index).ok()) {
        Some(index)
            if ips.union(&missed).count() > Recorded::MAX_LISTED
                || !is_certain
                || !outcomes.iter().all(is_clear) =>
        {
            vec![Place::Position { is_ipv4, index }]
        }
        _ => ips.into_iter().map(Place::Address).collect(),
    }
}

/// The warning for the Service's owner. For a Service that is served somewhere, routine refusals
/// are left out.
fn complaint(service: &Service, outcomes: &[(&Pool, &Outcome)], is_served: bool) -> Option<String> {
    let refusals = outcomes.iter().filter_map(|&(pool, outcome)| {
        Some((pool, outcome.refusals.iter().min_by_key(|refusal| refusal.is_routine())?))
    });
    let (routine, faults): (Vec<_>, Vec<_>) = refusals.partition(|(_, why)| why.is_routine());
    let describe = |why: &Refusal| why.describe(Some(service.name.parts().0));
    match (&faults[..], routine.first()) {
        ([(_, why @ Refusal::Invalid(_)), ..], _) => Some(describe(why)),
        ([(pool, why)], _) => Some(format!("no address in {}: {}", pool.title, describe(why))),
        ([(pool, why), more @ ..], _) => {
            Some(format!("no address in {} and {} more: {}", pool.title, more.len(), describe(why)))
        }
        ([], _) if is_served => None,
        ([], Some((_, why))) => Some(format!("no address in any pool: {}", describe(why))),
        ([], None) => Some("no address in any pool: its annotations hide it from them all".into()),
    }
}
