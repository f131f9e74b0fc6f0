//! Gives each Service an address of one pool, in each of its families.
//!
//! The steps run in this order, and none takes anything from a Service that an earlier one has
//! placed:
//!
//! 1. A Service keeps the address in its status or its assignment, in the order of [`Standing`].
//!    Those whose ports have changed come last, and stay only if all of their ports are free. Then
//!    each Service whose recorded position is taken in this pool gets the first address that suits
//!    it.
//! 2. A Service that insists on an address gets it, if its ports are free there.
//! 3. Any other Service gets the first address at which its ports are free.
//!
//! So an edit can move only the Service that was edited. Within a step, older Services go first.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    net::IpAddr,
};

use ipnet::IpNet;
use lb_common::{Address, Protocol};
use ring::digest::{SHA256, digest};

use super::{Assignment, Assignments, PoolAddresses, PoolPolicy, Refusal, is_announced_elsewhere};
use crate::cluster::{FrontendKind, Name, Node, Place, PoolRequest, Service, State, Unserved};

/// A Service that wants an address, with what the allocators of all pools need to know of it.
pub struct Applicant<'a> {
    pub service: &'a Service,
    pub request: &'a PoolRequest,
    /// The Service's ports, sorted.
    pub ports: Vec<(u16, Protocol)>,
    /// The ports that another applicant has too, sorted.
    contested: Vec<(u16, Protocol)>,
    has_only_recorded_ports: bool,
    name_hash: [u8; 8],
    ports_hash: [u8; 8],
}

impl<'a> Applicant<'a> {
    /// The applicants among `services`, oldest first.
    pub fn among(policy: &PoolPolicy, services: impl Iterator<Item = &'a Service>) -> Vec<Self> {
        let mut services = Vec::from_iter(services.filter(|service| policy.covers(service)));
        services.sort_by_key(|service| service.age_order());
        let mut users = HashMap::<_, usize>::new();
        for port in services.iter().flat_map(|service| service.ports.iter()) {
            *users.entry((port.number, port.protocol)).or_default() += 1;
        }
        let applicants = services.into_iter().filter_map(|service| {
            let request = service.pool_request.as_deref()?;
            let mut ports = Vec::from_iter(service.ports.iter().map(|p| (p.number, p.protocol)));
            ports.sort();
            let bytes = ports.iter().flat_map(|&(number, protocol)| {
                number.to_be_bytes().into_iter().chain([protocol as u8])
            });
            let is_recorded = |port| request.recorded.ports.binary_search(port).is_ok();
            Some(Self {
                service,
                request,
                contested: ports.iter().copied().filter(|port| users[port] > 1).collect(),
                has_only_recorded_ports: ports.iter().all(is_recorded),
                name_hash: hash(service.name.as_str().as_bytes()),
                ports_hash: hash(&Vec::from_iter(bytes)),
                ports,
            })
        });
        applicants.collect()
    }

    /// The address of this family that the Service insists on.
    pub fn requested(&self, is_ipv4: bool) -> Option<IpAddr> {
        self.request.addresses.iter().flatten().copied().find(|ip| ip.is_ipv4() == is_ipv4)
    }

    /// The position in each pool's list that the Service's status names.
    pub fn position(&self, is_ipv4: bool) -> Option<u8> {
        self.request.recorded.places.iter().find_map(|&place| match place {
            Place::Position { is_ipv4: family, index } if family == is_ipv4 => Some(index),
            _ => None,
        })
    }

    /// Whether the assignment is for this Service and its current ports, and no status has recorded
    /// it yet.
    pub(super) fn awaits_a_status_for(&self, assignment: &Assignment) -> bool {
        !assignment.is_recorded
            && (assignment.service, assignment.ports) == (self.name_hash, self.ports_hash)
    }

    /// The lowest port that both applicants have.
    fn shared_port(&self, other: &Self) -> Option<(u16, Protocol)> {
        let mut lists = [&self.contested, &other.contested];
        lists.sort_by_key(|list| list.len());
        lists[0].iter().copied().find(|port| lists[1].binary_search(port).is_ok())
    }

    fn fault(&self) -> Option<&str> {
        match self.service.unserved.as_deref() {
            Some(Unserved::TooLarge(why)) => Some(why),
            _ => self.request.addresses.as_ref().err().map(|why| &**why),
        }
    }

    /// A Service that insists on an address gets no other, in either family.
    fn wants(&self, is_ipv4: bool) -> bool {
        let takes_any = self.request.addresses.as_ref().is_ok_and(|ips| ips.is_empty());
        self.fault().is_none()
            && self.service.cluster_ips.iter().any(|ip| ip.is_ipv4() == is_ipv4)
            && (takes_any || self.requested(is_ipv4).is_some())
    }
}

/// The hash is a cryptographic one, so that a tenant cannot pose as another Service by a collision.
fn hash(bytes: &[u8]) -> [u8; 8] {
    digest(&SHA256, bytes).as_ref().first_chunk().copied().unwrap_or_default()
}

/// The grounds on which a Service keeps an address, the strongest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Standing {
    /// The status names the address or a position, and the pool has served the address since that
    /// was recorded. The position may point at another address, if it was taken in this pool or if
    /// the pool's list has changed.
    Settled,
    RecordedAddress,
    RecordedPosition,
    /// The pool assigned the address, and no status records it yet. There may be no controller to
    /// write one.
    Assigned,
    /// The Service was settled at the address with other ports, and its status names a position.
    Edited,
    /// The Service had the address with other ports, or from another balancer.
    Changed,
}

/// What one Service gets in one pool.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub ips: Vec<IpAddr>,
    pub refusals: Vec<Refusal>,
}

/// Allocates one pool's addresses. The parameter `who` of its methods is an index in `applicants`.
pub struct Allocator<'a> {
    policy: &'a PoolPolicy,
    state: &'a State,
    pub addresses: &'a PoolAddresses,
    /// A node of the pool, and that node's subnets if they are known.
    node: Option<&'a Node>,
    subnets: Option<&'a [IpNet]>,
    applicants: &'a [Applicant<'a>],
    /// Each applicant's IPv6 and IPv4 address so far.
    placed: Vec<[Option<IpAddr>; 2]>,
    /// The applicants with contested ports at each address. The controller has an allocator for
    /// every pool at once, so none of them may hold a copy of the ports.
    holders: HashMap<IpAddr, Vec<usize>>,
    /// The assignments of the applicants, with those of the highest generation first.
    remembered: Vec<(usize, Assignment)>,
}

impl<'a> Allocator<'a> {
    /// Runs step 1, with these tables of assignments.
    pub fn new<'t>(
        (policy, state): (&'a PoolPolicy, &'a State),
        (addresses, node, subnets): (&'a PoolAddresses, Option<&'a Node>, Option<&'a [IpNet]>),
        applicants: &'a [Applicant<'a>],
        tables: impl Iterator<Item = &'t Assignments>,
    ) -> Self {
        let by_hash: HashMap<_, _> = applicants.iter().map(|one| one.name_hash).zip(0..).collect();
        let assignments = tables.flat_map(|table| {
            let ranked = |assignment: &Assignment| {
                Some((Reverse(table.generation), *by_hash.get(&assignment.service)?, *assignment))
            };
            table.list.iter().filter_map(ranked)
        });
        let mut assignments = Vec::from_iter(assignments);
        assignments.sort();
        assignments.dedup();
        let mut allocator = Self {
            policy,
            state,
            addresses,
            node,
            subnets,
            applicants,
            placed: vec![[None; 2]; applicants.len()],
            holders: HashMap::new(),
            remembered: assignments
                .into_iter()
                .map(|(_, who, assignment)| (who, assignment))
                .collect(),
        };
        allocator.keep_addresses();
        allocator.place_displaced();
        allocator
    }

    fn keep_addresses(&mut self) {
        let applicants = self.applicants;
        let assigned =
            self.remembered.iter().map(|&(who, Assignment { ip, ports, is_recorded, .. })| {
                let (applicant, is_ipv4) = (&applicants[who], ip.is_ipv4());
                let has_position = applicant.position(is_ipv4).is_some();
                let is_settled =
                    is_recorded && (has_position || self.recorded(applicant, is_ipv4) == Some(ip));
                let standing = match ports == applicant.ports_hash {
                    true if is_settled => Standing::Settled,
                    true => Standing::Assigned,
                    false if is_settled && has_position => Standing::Edited,
                    false => Standing::Changed,
                };
                (standing, who, ip)
            });
        let assigned = Vec::from_iter(assigned);
        let edited = assigned.iter().filter(|(standing, ..)| *standing == Standing::Edited);
        let edited =
            HashMap::<_, _>::from_iter(edited.map(|&(_, who, ip)| ((who, ip.is_ipv4()), ip)));
        let recorded = self.families().filter_map(|(who, is_ipv4)| {
            let ip = self.recorded(&applicants[who], is_ipv4)?;
            let was_elsewhere = edited.get(&(who, is_ipv4)).is_some_and(|&old| old != ip);
            let standing = match applicants[who].position(is_ipv4) {
                _ if !applicants[who].has_only_recorded_ports || was_elsewhere => Standing::Changed,
                Some(_) => Standing::RecordedPosition,
                None => Standing::RecordedAddress,
            };
            Some((standing, who, ip))
        });
        let mut earlier = Vec::from_iter(recorded.chain(assigned));
        earlier.sort_by_key(|&(standing, ..)| standing);
        for (standing, who, ip) in earlier {
            // Only a Service that is new or has changed gives way to one that lists the address
            // itself.
            if self.may_have(who, ip)
                && self.rival(who, ip).is_none()
                && (standing < Standing::Edited || self.other_claim(who, ip).is_none())
            {
                self.place(who, ip);
            }
        }
    }

    /// Places each Service whose recorded position is taken in this pool. A controller that has
    /// restarted knows only that position, but the pool has given the Service another address
    /// already, which must not be promised to a newcomer.
    fn place_displaced(&mut self) {
        for (who, is_ipv4) in self.families() {
            let applicant = &self.applicants[who];
            if applicant.has_only_recorded_ports && applicant.position(is_ipv4).is_some() {
                self.place_anywhere(who, is_ipv4);
            }
        }
    }

    fn place_anywhere(&mut self, who: usize, is_ipv4: bool) {
        let list = if self.is_waiting(who, is_ipv4) { self.addresses.list(is_ipv4) } else { &[] };
        if let Some(&ip) = list.iter().find(|&&ip| self.fits(who, ip)) {
            self.place(who, ip);
        }
    }

    /// The address that the Service's status names in this pool.
    fn recorded(&self, applicant: &Applicant, is_ipv4: bool) -> Option<IpAddr> {
        if let Some(index) = applicant.position(is_ipv4) {
            return self.addresses.list(is_ipv4).get(usize::from(index)).copied();
        }
        let is_here =
            |ip| self.addresses.usable().contains(&ip) || applicant.requested(is_ipv4) == Some(ip);
        applicant.request.recorded.places.iter().find_map(|&place| match place {
            Place::Address(ip) if ip.is_ipv4() == is_ipv4 && is_here(ip) => Some(ip),
            _ => None,
        })
    }

    /// Each applicant with each family, where true stands for IPv4.
    pub fn families(&self) -> impl Iterator<Item = (usize, bool)> + use<> {
        (0..self.applicants.len()).flat_map(|who| [(who, true), (who, false)])
    }

    pub fn address_of(&self, who: usize, is_ipv4: bool) -> Option<IpAddr> {
        self.placed[who][usize::from(is_ipv4)]
    }

    fn is_hidden(&self, who: usize) -> bool {
        let presence = self.applicants[who].service.presence.as_ref().zip(self.node);
        presence.is_some_and(|(presence, node)| {
            presence.hidden_by(node, self.policy.topology.pool_of(node)).is_some()
        })
    }

    fn is_waiting(&self, who: usize, is_ipv4: bool) -> bool {
        self.address_of(who, is_ipv4).is_none()
            && self.applicants[who].wants(is_ipv4)
            && !self.is_hidden(who)
    }

    /// Whether the applicant still lacks an address of this family, and may have this one.
    fn may_have(&self, who: usize, ip: IpAddr) -> bool {
        let is_the_pools = self.addresses.usable().contains(&ip);
        let is_a_nodes = || match self.policy.announce_ranges.iter().any(|net| net.contains(&ip)) {
            true => self.policy.is_a_members(self.state, self.node, ip),
            false => self.state.nodes_at(ip).next().is_some(),
        };
        let is_in_a_range = || {
            self.policy.is_in_a_range(ip)
                && !is_announced_elsewhere(ip, &self.policy.announce_ranges, self.subnets)
                && !is_a_nodes()
        };
        self.is_waiting(who, ip.is_ipv4())
            && match self.applicants[who].requested(ip.is_ipv4()) {
                Some(requested) => requested == ip && (is_the_pools || is_in_a_range()),
                None => is_the_pools,
            }
    }

    /// A port of the applicant's that another applicant has at this address, with its owner.
    fn rival(&self, who: usize, ip: IpAddr) -> Option<(Address, &'a Name)> {
        let applicants = self.applicants;
        let holders = self.holders.get(&ip).filter(|_| !applicants[who].contested.is_empty())?;
        let shared = holders
            .iter()
            .filter_map(|&other| Some((applicants[who].shared_port(&applicants[other])?, other)));
        let ((number, protocol), owner) = shared.min()?;
        Some((Address::new(ip, number, protocol), &applicants[owner].service.name))
    }

    /// Like [`Self::rival`], but for a Service that lists the address itself, as a LoadBalancer
    /// address or as an external IP that the operator allows.
    fn other_claim(&self, who: usize, ip: IpAddr) -> Option<(Address, &'a Name)> {
        let Applicant { service, ports, .. } = &self.applicants[who];
        let frontends = ports.iter().map(|&(number, protocol)| Address::new(ip, number, protocol));
        let mut claims = frontends.flat_map(|frontend| self.state.listed_claims_on(frontend));
        let claim = claims.find(|claim| {
            let is_allowed = claim.service.file.is_some() || self.policy.is_in_a_range(ip);
            claim.service.name != service.name
                && (claim.kind == FrontendKind::LoadBalancer
                    || claim.kind == FrontendKind::ExternalIp && is_allowed)
        })?;
        Some((claim.frontend, &claim.service.name))
    }

    fn clash(&self, who: usize, ip: IpAddr) -> Option<(Address, &'a Name)> {
        self.rival(who, ip).or_else(|| self.other_claim(who, ip))
    }

    pub fn fits(&self, who: usize, ip: IpAddr) -> bool {
        self.may_have(who, ip) && self.clash(who, ip).is_none()
    }

    /// Call it only for an address that [fits](Self::fits).
    pub fn place(&mut self, who: usize, ip: IpAddr) {
        self.placed[who][usize::from(ip.is_ipv4())] = Some(ip);
        if !self.applicants[who].contested.is_empty() {
            self.holders.entry(ip).or_default().push(who);
        }
    }

    /// Runs step 2, which places the Services that insist on an address.
    pub fn place_requests(&mut self) {
        for (who, is_ipv4) in self.families() {
            if let Some(ip) = self.applicants[who].requested(is_ipv4)
                && self.fits(who, ip)
            {
                self.place(who, ip);
            }
        }
    }

    /// Runs step 3. Returns each applicant's outcome, and the assignments to remember.
    pub fn finish(mut self) -> (Vec<Outcome>, Vec<Assignment>) {
        for (who, is_ipv4) in self.families() {
            self.place_anywhere(who, is_ipv4);
        }
        let recorded = self.remembered.iter().filter(|(_, assignment)| assignment.is_recorded);
        let settled = HashSet::<_>::from_iter(recorded.map(|(who, earlier)| (*who, earlier.ip)));
        let mut assignments = Vec::from_iter(self.families().filter_map(|(who, is_ipv4)| {
            let (applicant, ip) = (&self.applicants[who], self.address_of(who, is_ipv4)?);
            let is_recorded = match applicant.position(is_ipv4) {
                // A recorded address stays recorded through an edit, since the position alone might
                // lead to another address.
                Some(_) => applicant.has_only_recorded_ports || settled.contains(&(who, ip)),
                None => {
                    applicant.has_only_recorded_ports
                        && self.recorded(applicant, is_ipv4) == Some(ip)
                }
            };
            Some(Assignment {
                service: applicant.name_hash,
                ip,
                ports: applicant.ports_hash,
                is_recorded,
            })
        }));
        // The pool's addresses can vanish for a while, as before DHCP has answered. The assignments
        // are kept until the addresses return.
        let waiting = self.remembered.iter().filter(|(who, assignment)| {
            self.address_of(*who, assignment.ip.is_ipv4()).is_none()
                && self.addresses.list(assignment.ip.is_ipv4()).is_empty()
        });
        assignments.extend(waiting.map(|(_, assignment)| assignment));
        assignments.sort_by_key(|assignment| (assignment.service, assignment.ip.is_ipv6()));
        assignments.dedup_by_key(|assignment| (assignment.service, assignment.ip.is_ipv6()));
        ((0..self.applicants.len()).map(|who| self.outcome(who)).collect(), assignments)
    }

    fn outcome(&self, who: usize) -> Outcome {
        let ips = Vec::from_iter(self.placed[who].into_iter().rev().flatten());
        let waiting = [true, false].into_iter().filter(|&is_ipv4| self.is_waiting(who, is_ipv4));
        let mut refusals = Vec::from_iter(waiting.filter_map(|family| self.refusal(who, family)));
        if ips.is_empty() && refusals.is_empty() && !self.is_hidden(who) {
            let fault = self.applicants[who].fault();
            refusals.push(fault.map_or(Refusal::NoAddresses, |why| Refusal::Invalid(why.into())));
        }
        Outcome { ips, refusals }
    }

    /// `None` if the pool simply has no address of this family.
    fn refusal(&self, who: usize, is_ipv4: bool) -> Option<Refusal> {
        let clash_at = |ip| self.may_have(who, ip).then(|| self.clash(who, ip)).flatten();
        if let Some(ip) = self.applicants[who].requested(is_ipv4) {
            let taken = clash_at(ip).map(|(frontend, by)| Refusal::Taken(frontend, by.clone()));
            return taken.or(Some(Refusal::NotThePools(ip)));
        }
        let (frontend, by) = self.addresses.list(is_ipv4).iter().find_map(|&ip| clash_at(ip))?;
        Some(Refusal::Full(frontend, by.clone()))
    }
}
