//! Keeps the addresses of this node's pool shared out as the objects and the peers' assignments
//! change, and turns them into claims.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use lb_common::Address;

use super::{State, dirty::Marks};
use crate::cluster::{
    Allocator, Applicant, Assignments, Claim, FrontendKind, Name, Node, Outcome, PoolAddresses,
    PoolPolicy, Problem, Service, pool::take_vetoed,
};

#[derive(Default)]
pub(super) struct Pool {
    /// Without a policy, no Service gets an address.
    policy: Option<PoolPolicy>,
    /// The node's addresses on its LANs, with their prefix lengths. `None` away from the node.
    subnets: Option<Vec<IpNet>>,
    addresses: PoolAddresses,
    applicants: BTreeSet<Name>,
    outcomes: HashMap<Name, Outcome>,
    assignments: Assignments,
    peers_assignments: BTreeMap<Name, Assignments>,
    /// Whether the objects are a snapshot's, which may be older than the assignments.
    are_assignments_frozen: bool,
    are_addresses_stale: bool,
    are_outcomes_stale: bool,
    /// The Services that have been refused since [`State::take_pool_problems`].
    newly_refused: BTreeSet<Name>,
}

impl Pool {
    pub fn note_service(&mut self, service: &Service, exists: bool) {
        let is_applicant = self.policy.as_ref().is_some_and(|policy| policy.covers(service));
        if is_applicant && exists {
            self.applicants.insert(service.name.clone());
        } else if is_applicant {
            self.applicants.remove(&service.name);
        }
        // A Service that lists an address itself may be in an applicant's way.
        let lists_addresses =
            || service.claims().any(|claim| claim.kind.is_at_an_outside_address());
        self.are_outcomes_stale |= is_applicant || !self.applicants.is_empty() && lists_addresses();
    }

    pub fn note_node(&mut self, node: &Node, is_own: bool) {
        let is_listed = |&ip| self.addresses.position_of(ip).is_some();
        self.are_addresses_stale |=
            is_own || node.pool_addresses.is_some() || node.addresses.iter().any(is_listed);
        // A Service may insist on an address in a range.
        let is_in_a_range = |&ip| self.policy.as_ref().is_some_and(|p| p.is_in_a_range(ip));
        self.are_outcomes_stale |= node.addresses.iter().any(is_in_a_range);
    }
}

impl State {
    pub fn with_pool_policy(mut self, policy: PoolPolicy) -> Self {
        self.pool.policy = Some(policy);
        self
    }

    pub fn pool_addresses(&self) -> &PoolAddresses {
        &self.pool.addresses
    }

    /// `None` unless the Service is one that gets an address from its pool.
    pub fn pool_outcome(&self, service: &Service) -> Option<&Outcome> {
        service.pool_request.as_ref().and_then(|_| self.pool.outcomes.get(&service.name))
    }

    /// The addresses that the pool has given to the Service.
    pub fn pool_ips(&self, service: &Service) -> &[IpAddr] {
        self.pool_outcome(service).map_or(&[], |outcome| &outcome.ips)
    }

    /// Whether the claim is at a known Node's address. If the pool has that address too, the Node
    /// is at another site with the same subnet, and does not count.
    pub fn is_at_a_node(&self, claim: &Claim) -> bool {
        let ip = claim.frontend.ip_addr();
        self.nodes_at(ip).next().is_some()
            && !self.pool.addresses.usable().contains(&ip)
            && !self.pool_ips(claim.service).contains(&ip)
    }

    /// The errors about Services that have been refused an address since the last call.
    pub fn take_pool_problems(&mut self) -> Vec<Problem> {
        let names = std::mem::take(&mut self.pool.newly_refused);
        let services = names.iter().filter_map(|name| self.service(name));
        services.flat_map(|service| self.pool_problems(service)).filter(Problem::is_error).collect()
    }

    pub fn pool_problems(&self, service: &Service) -> impl Iterator<Item = Problem> {
        // A Service that is too large is reported as such.
        let outcome = self.pool_outcome(service).filter(|_| service.unserved.is_none());
        outcome.into_iter().flat_map(|one| &one.refusals).map(|refusal| refusal.problem(service))
    }

    pub fn subnets(&self) -> Option<&[IpNet]> {
        self.pool.subnets.as_deref()
    }

    pub fn set_subnets(&mut self, subnets: Vec<IpNet>, dirty: &mut BTreeSet<Address>) {
        if self.subnets() != Some(&subnets) {
            self.pool.subnets = Some(subnets);
            (self.pool.are_addresses_stale, self.pool.are_outcomes_stale) = (true, true);
            let mut marks = Marks::new(dirty);
            marks.external();
            self.share_out_addresses(&mut marks, true);
            marks.finish(self);
        }
    }

    pub fn assignments(&self) -> &Assignments {
        &self.pool.assignments
    }

    /// Starts from the assignments of an earlier agent. They stay as they are until
    /// [`Self::thaw_assignments`], since a Service that is missing from a snapshot may well exist.
    pub fn restore_assignments(&mut self, assignments: Assignments) {
        (self.pool.assignments, self.pool.are_assignments_frozen) = (assignments, true);
    }

    /// Call it once the state holds a full list.
    pub fn thaw_assignments(&mut self, dirty: &mut BTreeSet<Address>) {
        self.pool.are_assignments_frozen = false;
        self.share_out_again(dirty, true);
    }

    /// Takes the tables of the peers that are alive. Returns whether they have changed.
    pub fn set_peers_assignments(
        &mut self,
        tables: BTreeMap<Name, Assignments>,
        dirty: &mut BTreeSet<Address>,
    ) -> bool {
        let has_changed = self.pool.peers_assignments != tables;
        if has_changed {
            self.pool.peers_assignments = tables;
            self.share_out_again(dirty, false);
        }
        has_changed
    }

    fn share_out_again(&mut self, dirty: &mut BTreeSet<Address>, have_objects_changed: bool) {
        self.pool.are_outcomes_stale = true;
        let mut marks = Marks::new(dirty);
        self.share_out_addresses(&mut marks, have_objects_changed);
        marks.finish(self);
    }

    pub(super) fn share_out_addresses(&mut self, dirty: &mut Marks, have_objects_changed: bool) {
        if std::mem::take(&mut self.pool.are_addresses_stale) {
            let addresses = self.find_pool_addresses();
            if addresses != self.pool.addresses {
                dirty.external();
            }
            (self.pool.addresses, self.pool.are_outcomes_stale) = (addresses, true);
        }
        let Some(policy) = self.pool.policy.as_ref().filter(|_| self.pool.are_outcomes_stale)
        else {
            return;
        };
        let Pool { addresses, applicants, assignments, peers_assignments, .. } = &self.pool;
        let services = applicants.iter().filter_map(|name| self.service(name));
        let mut applicants = Applicant::among(policy, services);
        let pool = (addresses, self.node(self.own_node.as_str()), self.subnets());
        let tables = peers_assignments.values().chain([assignments]);
        let vetoed = take_vetoed(&mut applicants, tables.clone(), |applicants| {
            let mut blank = Allocator::new((policy, self), pool, applicants, std::iter::empty());
            blank.place_requests();
            blank.finish().0
        });
        let mut allocator = Allocator::new((policy, self), pool, &applicants, tables);
        allocator.place_requests();
        let (outcomes, granted) = allocator.finish();
        let names = applicants.iter().map(|applicant| applicant.service.name.clone());
        let outcomes = HashMap::<_, _>::from_iter(names.zip(outcomes).chain(vetoed));
        if !self.pool.are_assignments_frozen {
            self.pool.assignments =
                assignments.succeeded_by(granted, peers_assignments.values(), have_objects_changed);
        }

        let gone = self.pool.outcomes.keys().filter(|&name| !outcomes.contains_key(name));
        for name in Vec::from_iter(gone.cloned()) {
            self.set_outcome(name, None, dirty);
        }
        for (name, outcome) in outcomes {
            self.set_outcome(name, Some(outcome), dirty);
        }
        self.pool.are_outcomes_stale = false;
    }

    fn find_pool_addresses(&self) -> PoolAddresses {
        let Some(policy) = &self.pool.policy else { return PoolAddresses::default() };
        let (own, pool_of) =
            (self.node(self.own_node.as_str()), |node| policy.topology.pool_of(node));
        let members = self.nodes().filter(|node| own.map(pool_of) == Some(pool_of(node)));
        PoolAddresses::of(policy, self, own, members, self.subnets())
    }

    /// Removes the Service from the indexes with its old claims, and adds it again with its new
    /// ones.
    fn set_outcome(&mut self, name: Name, outcome: Option<Outcome>, dirty: &mut Marks) {
        if self.pool.outcomes.get(&name) == outcome.as_ref() {
            return;
        }
        let service = self.services.get(&name).cloned();
        self.set_service(&name, None, dirty);
        self.pool.outcomes.remove(&name);
        self.pool.newly_refused.remove(&name);
        if let Some(outcome) = outcome {
            self.pool.newly_refused.extend(outcome.refusals.first().map(|_| name.clone()));
            self.pool.outcomes.insert(name.clone(), outcome);
        }
        self.set_service(&name, service, dirty);
    }

    /// The claims that the Service makes itself, and those at the addresses that its pool gives it.
    pub(super) fn indexed_claims_of<'a>(
        &'a self,
        service: &'a Service,
    ) -> impl Iterator<Item = Claim<'a>> {
        let given = self.pool_ips(service).iter().flat_map(move |&ip| {
            let claim = move |port| Claim::new(FrontendKind::LoadBalancer, ip, service, port);
            service.ports.iter().map(claim)
        });
        service.claims().chain(given)
    }

    pub(super) fn pool_claim_on<'a>(
        &self,
        service: &'a Service,
        frontend: Address,
    ) -> Option<Claim<'a>> {
        let ip = *self.pool_ips(service).iter().find(|&&ip| ip == frontend.ip_addr())?;
        let ports = service.ports.positions_of(frontend.port).map(|at| &service.ports[at]);
        ports
            .map(|port| Claim::new(FrontendKind::LoadBalancer, ip, service, port))
            .find(|claim| claim.frontend == frontend)
    }
}
