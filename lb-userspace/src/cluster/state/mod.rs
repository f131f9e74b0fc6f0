//! All objects and observations, with the indexes that find frontends and endpoints quickly.

mod announced;
mod change;
mod dirty;
mod headless;
mod index;
mod observations;
mod pool;

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

pub use change::Change;
use headless::SlicesByIp;
use index::Index;
use ipnet::IpNet;
use lb_common::{Address, Scope};
use observations::Observations;
pub use observations::{
    Kept, KeptBecause, Observation, Origin, OutageEvent, Outages, PeerReport, PodIpOverrides,
    PodReport, Pods,
};
use pool::Pool;

use super::{
    Claim, Endpoint, FrontendKind, Kind, Name, Node, Object, Service, ServiceCidr, Slice, Weight,
    claim::unspecified_like,
};

pub const API_SERVICE: &str = "default/kubernetes";

/// The objects are indexed so that a change can find the frontends that it affects.
pub struct State {
    own_node: Name,
    own_cluster: Option<Box<str>>,
    addresses: BTreeSet<IpAddr>,
    observations: Observations,
    announced: BTreeSet<IpAddr>,
    with_health_check_port: BTreeSet<Name>,
    with_trusted_health: BTreeSet<Name>,
    services: HashMap<Name, Arc<Service>>,
    slices: HashMap<Name, Arc<Slice>>,
    nodes: HashMap<Name, Arc<Node>>,
    nodes_by_ip: Index<IpAddr, Node>,
    /// The weights that differ from the default. Most clusters have none, which makes the lookup
    /// almost free.
    node_weights: HashMap<Name, Weight>,
    service_cidrs: HashMap<Name, Arc<ServiceCidr>>,
    claims: Index<Address, Service>,
    by_cluster_ip: Index<IpAddr, Service>,
    slices_by_service: Index<Name, Slice>,
    /// The key is a hash of the node's name, since a collision only marks too much as dirty.
    slices_by_node: Index<u64, Slice>,
    slices_by_ip: SlicesByIp,
    pool: Pool,
}

impl State {
    pub fn new(own_node: Name, own_cluster: Option<Box<str>>) -> Self {
        Self {
            own_node,
            own_cluster,
            addresses: BTreeSet::new(),
            observations: Observations::default(),
            announced: BTreeSet::new(),
            with_health_check_port: BTreeSet::new(),
            with_trusted_health: BTreeSet::new(),
            services: HashMap::new(),
            slices: HashMap::new(),
            nodes: HashMap::new(),
            nodes_by_ip: Index::new(),
            node_weights: HashMap::new(),
            service_cidrs: HashMap::new(),
            claims: Index::new(),
            by_cluster_ip: Index::new(),
            slices_by_service: Index::new(),
            slices_by_node: Index::new(),
            slices_by_ip: SlicesByIp::default(),
            pool: Pool::default(),
        }
    }

    pub fn own_node(&self) -> &Name {
        &self.own_node
    }

    pub fn is_here(&self, endpoint: &Endpoint) -> bool {
        endpoint.node_name() == Some(self.own_node.as_str())
    }

    pub fn object(&self, kind: Kind, name: &Name) -> Option<Object> {
        match kind {
            Kind::Service | Kind::Import => self.services.get(name).cloned().map(Object::Service),
            Kind::Slice => self.slices.get(name).cloned().map(Object::Slice),
            Kind::Node => self.nodes.get(name).cloned().map(Object::Node),
            Kind::ServiceCidr => self.service_cidrs.get(name).cloned().map(Object::ServiceCidr),
        }
    }

    pub fn objects(&self) -> Vec<Object> {
        let nodes = self.nodes.values().cloned().map(Object::Node);
        let slices = self.slices.values().cloned().map(Object::Slice);
        let services = self.services.values().cloned().map(Object::Service);
        let cidrs = self.service_cidrs.values().cloned().map(Object::ServiceCidr);
        nodes.chain(slices).chain(services).chain(cidrs).collect()
    }

    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(Arc::as_ref)
    }

    pub fn service_of(&self, slice: &Slice) -> Option<&Service> {
        slice.services().find_map(|name| self.service(name))
    }

    pub fn service_count(&self) -> usize {
        self.services.len()
    }

    pub fn endpoints(&self) -> impl Iterator<Item = (&Slice, &Endpoint)> {
        self.slices.values().flat_map(|slice| slice.endpoints.iter().map(move |e| (&**slice, e)))
    }

    /// The address of each endpoint at each port of its slice.
    pub fn backends(&self) -> impl Iterator<Item = (&Slice, Address)> {
        self.endpoints().flat_map(|(slice, endpoint)| {
            let ip = self.address_of(endpoint).unwrap_or(endpoint.ip);
            slice
                .ports
                .iter()
                .map(move |port| (slice, Address::new(ip, port.number, port.protocol)))
        })
    }

    /// Every frontend that some Service may have.
    pub fn frontends(&self) -> BTreeSet<Address> {
        let claims = self.services.values().flat_map(|service| self.claims_of(service));
        claims.flat_map(|claim| self.frontends_of(claim)).collect()
    }

    /// The claims on a frontend of any scope, in no particular order.
    pub fn claims_on(&self, frontend: &Address) -> impl Iterator<Item = Claim<'_>> + use<'_> {
        let (exact, ip) = (frontend.with_scope(Scope::Inside), frontend.ip_addr());
        let is_own = frontend.has_scope(Scope::Host) || self.addresses.contains(&ip);
        let node_port = (is_own && !ip.is_unspecified()).then(|| exact.at(unspecified_like(ip)));
        let claims = [exact].into_iter().chain(node_port).flat_map(move |claimed| {
            self.claims.get(&claimed).flat_map(move |service| {
                service.claims_on(claimed).chain(self.pool_claim_on(service, claimed))
            })
        });
        claims.chain(self.headless_claims_at(ip).filter(move |claim| claim.frontend == exact))
    }

    /// The claims on a frontend by Services that list its address themselves.
    pub(super) fn listed_claims_on(&self, frontend: Address) -> impl Iterator<Item = Claim<'_>> {
        self.claims.get(&frontend).flat_map(move |service| service.claims_on(frontend))
    }

    fn claims_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = Claim<'a>> {
        self.indexed_claims_of(service).chain(self.headless_claims_of(service))
    }

    /// The Services that have `ip` as a ClusterIP.
    pub fn cluster_ip_owners(&self, ip: IpAddr) -> impl Iterator<Item = &Service> {
        self.by_cluster_ip.get(&ip).filter(|s| s.kind() == Kind::Service && !s.ports.is_empty())
    }

    pub fn addresses(&self) -> &BTreeSet<IpAddr> {
        &self.addresses
    }

    /// The Services that have a `healthCheckNodePort`.
    pub fn with_health_check_port(&self) -> impl Iterator<Item = &Service> {
        self.with_health_check_port.iter().filter_map(|name| self.service(name))
    }

    /// The Services with [`BackendHealth::Trusted`](super::BackendHealth::Trusted).
    pub fn with_trusted_health(&self) -> impl Iterator<Item = &Service> {
        self.with_trusted_health.iter().filter_map(|name| self.service(name))
    }

    /// A Service's slices, in no particular order.
    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> + use<'_> {
        let is_headless = self.service(service).is_some_and(Service::is_headless);
        self.slices_by_service.get(service).filter(move |slice| is_headless || !slice.is_headless)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    /// The product of the weights of an endpoint's slice and of its Node.
    pub fn weight_of(&self, slice: &Slice, endpoint: &Endpoint) -> u32 {
        let of_node = endpoint.node_name().and_then(|node| self.node_weights.get(node));
        slice.weight.times(of_node.copied().unwrap_or_default())
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    /// The known Nodes that list `ip` among their addresses.
    pub fn nodes_at(&self, ip: IpAddr) -> impl Iterator<Item = &Node> {
        self.nodes_by_ip.get(&ip)
    }

    pub fn services(&self) -> impl Iterator<Item = &Service> {
        self.services.values().map(Arc::as_ref)
    }

    /// The ranges of all ServiceCIDRs, in order and merged so that none overlaps another.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        let ranges = self.service_cidrs.values().flat_map(|cidr| cidr.ranges.iter().copied());
        IpNet::aggregate(&ranges.collect())
    }

    /// One lookup answers this, because mapped IPv4 addresses sort before all usable IPv6 ones.
    pub fn has_ipv6_services(&self) -> bool {
        self.claims
            .keys_from(Address::default().at(Ipv6Addr::from_bits(1 << 48).into()))
            .next()
            .is_some()
    }

    /// The frontends that are claimed in a range, apart from NodePorts and those of headless
    /// Services.
    pub fn claimed_within(&self, range: IpNet) -> impl Iterator<Item = &Address> {
        let first = Address::default().at(range.network());
        self.claims.keys_from(first).take_while(move |claimed| range.contains(&claimed.ip_addr()))
    }

    pub fn frontends_claimed_by(&self, name: &Name) -> impl Iterator<Item = Address> + use<'_> {
        let claims = self.service(name).into_iter().flat_map(|service| self.claims_of(service));
        claims.flat_map(|claim| self.frontends_of(claim))
    }

    /// Expands a claim into its frontends: one for each scope, and for a NodePort each node
    /// address.
    fn frontends_of(&self, claim: Claim) -> Vec<Address> {
        let Claim { frontend, kind, .. } = claim;
        let in_family = self.addresses.iter().filter(|ip| ip.is_ipv4() == frontend.is_ipv4());
        let places = match kind {
            FrontendKind::ClusterIp | FrontendKind::Import | FrontendKind::Headless => {
                return vec![frontend];
            }
            FrontendKind::NodePort => in_family.map(|&ip| frontend.at(ip)).collect(),
            FrontendKind::LoadBalancer | FrontendKind::ExternalIp => vec![frontend],
        };
        // In `nearside plan`, the unspecified address stands for all node addresses, loopback too.
        let has_loopback =
            kind == FrontendKind::NodePort && !self.addresses.contains(&frontend.ip_addr());
        let localhost: IpAddr = if frontend.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        };
        places
            .into_iter()
            .flat_map(|inside| [inside, inside.with_scope(Scope::Outside)])
            .chain(has_loopback.then(|| frontend.at(localhost).with_scope(Scope::Host)))
            .collect()
    }

    /// The Services that claim a frontend at `ip`. A Service is repeated for each such frontend.
    fn services_at(&self, ip: IpAddr) -> impl Iterator<Item = &Service> {
        let first = Address::default().at(ip);
        self.claims.run(first, move |claimed| claimed.ip == first.ip)
    }
}
