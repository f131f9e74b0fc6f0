//! The plan says which backends each frontend gets. It is a pure function of the cluster state.
//!
//! [`Planner::entry`] plans one frontend: `claims` decides which Service owns it, `endpoints`
//! gathers that Service's candidates, and `select` chooses among them by the rules and `tiers`.
//! `shares` divides the connections among the chosen ones. `selections` lets the frontends of one
//! Service port share that work. `access` says which clients the frontend is for. `announce` lists
//! the addresses that the pool answers for, and `own_endpoints` plans this node's part of their
//! connections.

mod access;
mod announce;
mod checks;
mod claims;
mod endpoints;
mod own_endpoints;
mod pool_addresses;
mod probes;
mod select;
mod selections;
mod shares;
mod slice_ports;
#[cfg(test)]
mod tests;
mod tiers;
mod unused;

use std::{collections::BTreeSet, hash::Hasher, net::IpAddr, rc::Rc};

pub use access::Reach;
pub use checks::Check;
pub use endpoints::{Candidate, Reason};
use ipnet::IpNet;
use lb_common::{Address, Scope};
pub use probes::Target;
pub use select::Selection;
pub use selections::Selections;
pub use shares::{fractions, reduced, sort_with_shares};
#[cfg(test)]
pub use tests::clusters;

use crate::cluster::{
    Claim, FrontendKind, Locality, Port, Problem, Service, Severity, State, Topology,
};

pub struct Planner {
    pub topology: Topology,
    pub default_locality: Locality,
    /// Only Services with this `service-proxy-name` are served.
    pub proxy_name: Option<Box<str>>,
    /// The ranges in which NodePorts are served. An empty list allows all addresses.
    pub node_port_ranges: Vec<IpNet>,
    pub external_ip_ranges: Vec<IpNet>,
    /// Without `external_ip_ranges`, the operator is taken to have allowed the addresses in these
    /// ranges.
    pub announce_ranges: Vec<IpNet>,
    /// Whether LoadBalancer Services without a class get a pool's address too.
    pub is_default_load_balancer: bool,
    /// The host numbers of a pool's addresses, if none of its Nodes declares them.
    pub pool_address_hosts: Vec<u32>,
    /// The namespaces in which headless Services get frontends.
    pub headless_namespaces: Vec<String>,
    /// The flag `--backend-health`.
    pub watches_backends: bool,
}

/// The plan for one frontend, in one scope.
#[derive(Debug, PartialEq)]
pub struct Entry<'a> {
    pub frontend: Address,
    pub kind: FrontendKind,
    pub service: &'a Service,
    pub port: &'a Port,
    pub selection: Rc<Selection<'a>>,
    /// Whether outside clients have a separate entry, in [`Scope::Outside`].
    pub has_outside: bool,
    /// Whether the entry for outside clients can have backends on other nodes.
    pub outside_may_be_remote: bool,
    pub reach: Reach,
    /// The ranges that clients must be in. An empty list admits every client.
    pub source_ranges: Vec<IpNet>,
    pub admits_host: bool,
    /// Whether the node has this ClusterIP on one of its devices, as with NodeLocal DNSCache.
    pub is_held_by_node: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ServedBy {
    Nearside,
    AnotherProxy,
}

/// Names the clients that a frontend's backends are for, as the commands print it.
pub fn clients(frontend: &Address, is_for_inside: bool, is_for_outside: bool) -> &'static str {
    match (is_for_inside, is_for_outside) {
        _ if frontend.has_scope(Scope::Outside) => "outside",
        _ if frontend.has_scope(Scope::Host) => "inside",
        (true, true) => "all",
        (true, false) => "inside",
        (false, true) => "outside",
        (false, false) => "none",
    }
}

impl Planner {
    const HEADLESS_FLAG: &str = "--headless-ports";

    pub fn empty_state(&self) -> State {
        State::new(self.topology.node.clone(), self.topology.cluster.clone())
            .with_pool_policy(self.pool_policy())
    }

    /// The label, annotation or flag that keeps this node from serving the Service, if there is
    /// one.
    pub fn left_out_by(&self, state: &State, service: &Service) -> Option<&'static str> {
        if service.proxy_name != self.proxy_name {
            return Some("service.kubernetes.io/service-proxy-name");
        }
        let namespace = service.name.parts().0;
        if service.is_headless() && !self.headless_namespaces.iter().any(|n| n == namespace) {
            return Some(Self::HEADLESS_FLAG);
        }
        let (presence, own) =
            (service.presence.as_ref()?, state.node(self.topology.node.as_str())?);
        presence.hidden_by(own, self.topology.pool_of(own))
    }

    /// The claim that gets the frontend.
    pub fn owner<'a>(&self, state: &'a State, frontend: &Address) -> Option<Claim<'a>> {
        claims::winner(self, state, frontend)
    }

    /// `None` if no Service gets the frontend.
    pub fn entry<'a>(&'a self, state: &'a State, frontend: &Address) -> Option<Entry<'a>> {
        self.entry_among(state, frontend, &mut Selections::default())
    }

    /// Works like [`Self::entry`], but shares a selection with the frontends planned before.
    pub fn entry_among<'a>(
        &'a self,
        state: &'a State,
        frontend: &Address,
        selections: &mut Selections<'a>,
    ) -> Option<Entry<'a>> {
        let claim = claims::winner(self, state, frontend)?;
        let Claim { kind, service, port, .. } = claim;
        let external = service.external.as_deref().filter(|_| kind.is_external());
        let is_local = external.is_some_and(|external| external.local);
        let is_split = is_local || external.is_some() && state.is_announced(frontend.ip_addr());
        let is_inside = frontend.has_scope(Scope::Inside);
        if frontend.has_scope(Scope::Outside) && !is_split {
            return None;
        }
        let source_ranges = access::source_ranges(&claim, frontend);
        Some(Entry {
            frontend: *frontend,
            kind,
            service,
            port,
            selection: selections.select(self, state, &claim, frontend),
            has_outside: is_split && is_inside,
            outside_may_be_remote: is_split && !is_local,
            reach: access::reach(self, state, &claim, frontend),
            admits_host: source_ranges
                .iter()
                .any(|range| state.addresses().iter().any(|ip| range.contains(ip))),
            source_ranges,
            is_held_by_node: kind == FrontendKind::ClusterIp
                && state.addresses().contains(&frontend.ip_addr()),
        })
    }

    /// Whether traffic to the Service range that matches no frontend is refused. It is not refused
    /// with `--service-proxy-name`, because most of that range belongs to another Service proxy.
    pub fn owns_the_service_range(&self) -> bool {
        self.proxy_name.is_none()
    }

    /// Who serves a ClusterIP. `None` if `ip` is no ClusterIP, or if nothing is refused at it.
    pub fn served_by(&self, state: &State, ip: IpAddr) -> Option<ServedBy> {
        let service =
            state.cluster_ip_owners(ip).next().filter(|_| self.owns_the_service_range())?;
        Some(if service.proxy_name.is_none() { ServedBy::Nearside } else { ServedBy::AnotherProxy })
    }

    /// The whole plan, sorted by Service and then by frontend.
    pub fn entries<'a>(&'a self, state: &'a State) -> Vec<Entry<'a>> {
        let mut selections = Selections::default();
        let entry = |frontend| self.entry_among(state, &frontend, &mut selections);
        let mut entries = Vec::from_iter(state.frontends().into_iter().filter_map(entry));
        entries.sort_by_key(|entry| (&entry.service.name, entry.kind, entry.frontend));
        entries
    }

    /// A problem for each Service that claims the frontend and does not get it, and for an owner
    /// that has too many endpoints.
    pub fn problems(&self, state: &State, frontend: &Address) -> Vec<Problem> {
        let mut problems = claims::problems(self, state, frontend);
        // One frontend of the Service is enough to report it.
        let is_first = |claim: &Claim| {
            !claim.kind.is_external() && claim.service.ports.first() == Some(claim.port)
        };
        let owner = self.owner(state, frontend).filter(is_first);
        problems.extend(owner.and_then(|owner| endpoints::size_problem(state, owner.service)));
        problems
    }

    /// Each `healthCheckNodePort`, with its Service and the number of ready endpoints on this node.
    pub fn health_checks<'a>(
        &self,
        state: &'a State,
    ) -> impl Iterator<Item = (u16, &'a Service, usize)> {
        state
            .with_health_check_port()
            .filter(|service| self.left_out_by(state, service).is_none())
            .filter_map(|service| {
                let endpoints = state.slices_of(&service.name).flat_map(|slice| {
                    let is_kept = |e| state.kept(slice, e).is_some_and(|kept| !kept.is_draining);
                    let ready = slice.endpoints.iter().filter(move |&e| e.ready || is_kept(e));
                    ready.filter(|endpoint| state.weight_of(slice, endpoint) > 0)
                });
                let here = endpoints.filter(|e| state.is_here(e));
                // A dual-stack pod has an endpoint in each family.
                let (ipv4, ipv6): (BTreeSet<IpAddr>, BTreeSet<_>) =
                    here.filter_map(|e| state.address_of(e)).partition(IpAddr::is_ipv4);
                Some((
                    service.external.as_ref()?.health_check_port?,
                    service,
                    ipv4.len().max(ipv6.len()),
                ))
            })
    }

    /// Warns if this node has no Node object. A mistyped name silently leaves the near tiers empty.
    pub fn unknown_node(&self, state: &State) -> Option<Problem> {
        let name = &self.topology.node;
        let unknown = state.node(name.as_str()).is_none();
        unknown.then(|| Problem {
            severity: Severity::Warning,
            file: None,
            object: Some(format!("Node {name}")),
            field: None,
            message: "not found, so this node is a pool of one and has no zone".into(),
        })
    }
}

impl Entry<'_> {
    pub fn clients(&self) -> &'static str {
        let is_for_outside = !self.has_outside && self.kind != FrontendKind::Headless;
        clients(&self.frontend, self.reach != Reach::OnlyOutside, is_for_outside)
    }

    /// Identifies the Service port in one address family, and stays the same across restarts.
    /// A collision is harmless, because a remembered backend is checked before it is used.
    pub fn service_port_id(&self) -> u64 {
        let (namespace, name) = self.service.name.parts();
        let mut hasher = fnv::FnvHasher::default();
        hasher.write(namespace.as_bytes());
        let of_namespace = hasher.finish() << 32;
        hasher.write(b"/");
        hasher.write(name.as_bytes());
        hasher.write(&self.port.number.to_be_bytes());
        hasher.write(&[self.frontend.protocol, self.frontend.is_ipv4().into()]);
        of_namespace | hasher.finish() & u64::from(u32::MAX)
    }
}
