use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use lb_common::Address;

use super::{
    BackendHealth, Claim, Endpoint, FrontendKind, Kind, Name, Node, Object, Service, Slice,
    claim::unspecified_like, findings::Findings, headless::SlicesByIp, index::Index,
};

pub const API_SERVICE: &str = "default/kubernetes";

#[derive(Clone, Debug)]
pub enum Change {
    Put(Object),
    Remove(Kind, Name),
    /// Ends a full list: every other object of this kind is gone.
    KeepOnly(Kind, HashSet<Name>),
    /// This node's own addresses, at which its NodePorts are.
    Addresses(BTreeSet<IpAddr>),
}

/// The objects, indexed so that a change names the frontends that it touches.
pub struct State {
    own_node: Name,
    own_cluster: Option<Box<str>>,
    addresses: BTreeSet<IpAddr>,
    pub(super) findings: Findings,
    health_checked: BTreeSet<Name>,
    trusting: BTreeSet<Name>,
    services: HashMap<Name, Arc<Service>>,
    slices: HashMap<Name, Arc<Slice>>,
    nodes: HashMap<Name, Arc<Node>>,
    claims: Index<Address, Service>,
    slices_by_service: Index<Name, Slice>,
    pub(super) slices_by_ip: SlicesByIp,
}

impl State {
    pub fn new(own_node: Name, own_cluster: Option<Box<str>>) -> Self {
        Self {
            own_node,
            own_cluster,
            addresses: BTreeSet::new(),
            findings: Findings::default(),
            health_checked: BTreeSet::new(),
            trusting: BTreeSet::new(),
            services: HashMap::new(),
            slices: HashMap::new(),
            nodes: HashMap::new(),
            claims: Index::new(),
            slices_by_service: Index::new(),
            slices_by_ip: SlicesByIp::default(),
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
        }
    }

    /// Nodes first, which is the cheapest order to apply them in.
    pub fn objects(&self) -> Vec<Object> {
        let nodes = self.nodes.values().cloned().map(Object::Node);
        let slices = self.slices.values().cloned().map(Object::Slice);
        nodes.chain(slices).chain(self.services.values().cloned().map(Object::Service)).collect()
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

    /// Each endpoint at each port of its slice.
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

    /// The claims on a frontend of either scope, in no particular order.
    pub fn claims_on(&self, frontend: &Address) -> impl Iterator<Item = Claim<'_>> + use<'_> {
        let (exact, ip) = (Address { scope: Address::INSIDE, ..*frontend }, frontend.ip_addr());
        let node_port = (self.addresses.contains(&ip) && !ip.is_unspecified())
            .then(|| exact.at(unspecified_like(ip)));
        let claims = [exact].into_iter().chain(node_port).flat_map(move |claimed| {
            let claims = self.claims.get(&claimed).flat_map(Service::claims);
            claims.filter(move |claim| claim.frontend == claimed)
        });
        claims.chain(self.headless_claims_at(ip).filter(move |claim| claim.frontend == exact))
    }

    fn claims_of<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = Claim<'a>> {
        service.claims().chain(self.headless_claims_of(service))
    }

    /// The Services whose ClusterIP it is.
    pub fn cluster_ip_owners(&self, ip: IpAddr) -> impl Iterator<Item = &Service> {
        self.services_at(ip)
            .filter(move |s| s.kind() == Kind::Service && s.cluster_ips.contains(&ip))
    }

    pub fn addresses(&self) -> &BTreeSet<IpAddr> {
        &self.addresses
    }

    /// The Services that have a `healthCheckNodePort`.
    pub fn health_checked(&self) -> impl Iterator<Item = &Service> {
        self.health_checked.iter().filter_map(|name| self.service(name))
    }

    /// The Services whose health is [`BackendHealth::Trusted`].
    pub fn trusting(&self) -> impl Iterator<Item = &Service> {
        self.trusting.iter().filter_map(|name| self.service(name))
    }

    /// A Service's slices, in no particular order.
    pub fn slices_of(&self, service: &Name) -> impl Iterator<Item = &Slice> + use<'_> {
        let is_headless = self.service(service).is_some_and(Service::is_headless);
        self.slices_by_service.get(service).filter(move |slice| is_headless || !slice.is_headless)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.nodes.values().map(Arc::as_ref)
    }

    /// Without NodePorts and headless Services' frontends.
    pub fn claimed_within(&self, range: IpNet) -> impl Iterator<Item = &Address> {
        let first = Address::default().at(range.network());
        self.claims.keys_from(first).take_while(move |claimed| range.contains(&claimed.ip_addr()))
    }

    /// Applies `change`, and adds to `touched` every frontend whose plan it can alter. False if the
    /// state had it already.
    pub fn apply(&mut self, mut change: Change, touched: &mut BTreeSet<Address>) -> bool {
        if let Change::Put(Object::Slice(slice)) = &mut change {
            self.mark_foreign(slice);
        }
        match change {
            Change::Put(new) if self.object(new.id().0, new.id().1).as_ref() == Some(&new) => {
                return false;
            }
            Change::Remove(kind, name) if self.object(kind, &name).is_none() => return false,
            Change::Put(Object::Service(new)) => {
                self.set_service(&new.name.clone(), Some(new), touched);
            }
            Change::Put(Object::Slice(new)) => {
                self.set_slice(&new.name.clone(), Some(new), touched)
            }
            Change::Put(Object::Node(new)) => self.set_node(&new.name.clone(), Some(new), touched),
            Change::Remove(Kind::Service | Kind::Import, name) => {
                self.set_service(&name, None, touched)
            }
            Change::Remove(Kind::Slice, name) => self.set_slice(&name, None, touched),
            Change::Remove(Kind::Node, name) => self.set_node(&name, None, touched),
            Change::Addresses(new) if new == self.addresses => return false,
            Change::Addresses(new) => {
                self.touch_external(touched);
                self.addresses = new;
                self.touch_external(touched);
            }
            Change::KeepOnly(kind, listed) => {
                let known: Vec<&Name> = match kind {
                    Kind::Service | Kind::Import => {
                        let of_kind = self.services.values().filter(|s| s.kind() == kind);
                        of_kind.map(|service| &service.name).collect()
                    }
                    Kind::Slice => self.slices.keys().collect(),
                    Kind::Node => self.nodes.keys().collect(),
                };
                let gone = known.into_iter().filter(|&name| !listed.contains(name));
                let gone: Vec<_> = gone.map(|name| Change::Remove(kind, name.clone())).collect();
                return gone
                    .into_iter()
                    .fold(false, |any, change| any | self.apply(change, touched));
            }
        }
        true
    }

    fn mark_foreign(&self, slice: &mut Arc<Slice>) {
        let is_foreign = slice.imported.as_ref().is_some_and(|imported| {
            self.own_cluster.is_none() || imported.cluster != self.own_cluster
        });
        if slice.endpoints.first().is_some_and(|first| first.is_foreign != is_foreign) {
            Arc::make_mut(slice).endpoints.iter_mut().for_each(|e| e.is_foreign = is_foreign);
        }
    }

    fn set_service(
        &mut self,
        name: &Name,
        new: Option<Arc<Service>>,
        touched: &mut BTreeSet<Address>,
    ) {
        if let Some(old) = self.services.get(name).cloned() {
            self.touch_addresses_of(&old, touched);
            old.claims().for_each(|claim| self.claims.remove(&claim.frontend, &old));
            self.health_checked.remove(name);
            self.trusting.remove(name);
            self.services.remove(name);
        }
        if let Some(new) = new {
            if new.is_headless() {
                self.slices_by_ip.start(self.slices.values());
            }
            let claimed: BTreeSet<_> = new.claims().map(|claim| claim.frontend).collect();
            claimed.into_iter().for_each(|frontend| self.claims.add(frontend, &new));
            if new.external.as_ref().is_some_and(|external| external.health_check_port.is_some()) {
                self.health_checked.insert(name.clone());
            }
            if new.health == BackendHealth::Trusted {
                self.trusting.insert(name.clone());
            }
            self.services.insert(name.clone(), new.clone());
            self.touch_addresses_of(&new, touched);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, touched: &mut BTreeSet<Address>) {
        if let Some(old) = self.slices.remove(name) {
            self.touch_slice(&old, touched);
            old.services().for_each(|service| self.slices_by_service.remove(service, &old));
            self.slices_by_ip.remove(&old);
        }
        if let Some(new) = new {
            new.services().for_each(|service| self.slices_by_service.add(service.clone(), &new));
            self.slices_by_ip.add(&new);
            self.touch_slice(&new, touched);
            self.slices.insert(name.clone(), new);
        }
    }

    fn set_node(&mut self, name: &Name, new: Option<Arc<Node>>, touched: &mut BTreeSet<Address>) {
        match new {
            Some(new) => self.nodes.insert(name.clone(), new),
            None => self.nodes.remove(name),
        };
        if *name == self.own_node {
            touched.extend(self.frontends());
            return;
        }
        self.touch_endpoints(|endpoint| endpoint.node_name() == Some(name.as_str()), touched);
    }

    /// For what happens rarely, so that a scan is cheaper than an index would be.
    pub(super) fn touch_endpoints(
        &self,
        is_hit: impl Fn(&Endpoint) -> bool,
        touched: &mut BTreeSet<Address>,
    ) {
        for slice in self.slices.values() {
            if slice.endpoints.iter().any(&is_hit) {
                self.touch_users_of(slice, touched);
            }
        }
    }

    fn touch_users_of(&self, slice: &Slice, touched: &mut BTreeSet<Address>) {
        let claims =
            slice.services().filter_map(|name| self.service(name)).flat_map(Service::claims);
        touched.extend(claims.flat_map(|claim| self.frontends_of(claim)));
        self.touch_headless(slice, touched);
    }

    pub fn frontends_claimed_by(&self, name: &Name) -> impl Iterator<Item = Address> + use<'_> {
        let claims = self.service(name).into_iter().flat_map(|service| self.claims_of(service));
        claims.flat_map(|claim| self.frontends_of(claim))
    }

    /// Its own frontends, and others' claims on its ClusterIPs, which it bars.
    fn touch_addresses_of(&self, service: &Service, touched: &mut BTreeSet<Address>) {
        let neighbours = service.cluster_ips.iter().flat_map(|&ip| self.services_at(ip));
        let mut services: Vec<_> = neighbours.chain([service]).collect();
        services.sort_by_key(|service| std::ptr::from_ref(*service));
        services.dedup_by_key(|service| std::ptr::from_ref(*service));
        let headless = service.cluster_ips.iter().flat_map(|&ip| self.headless_claims_at(ip));
        let claims = services.into_iter().flat_map(|s| self.claims_of(s)).chain(headless);
        touched.extend(claims.flat_map(|claim| self.frontends_of(claim)));
    }

    fn touch_slice(&self, slice: &Slice, touched: &mut BTreeSet<Address>) {
        self.touch_users_of(slice, touched);
        // No outside address may be the API server's.
        if slice.service.as_str() == API_SERVICE {
            self.touch_external(touched);
        }
    }

    fn touch_external(&self, touched: &mut BTreeSet<Address>) {
        for service in
            self.services.values().filter(|s| s.external.is_some() || s.kind() == Kind::Import)
        {
            touched.extend(self.frontends_claimed_by(&service.name));
        }
    }

    /// A claim at each of this node's addresses if it is a NodePort, and in each scope.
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
        places
            .into_iter()
            .flat_map(|inside| [inside, Address { scope: Address::OUTSIDE, ..inside }])
            .collect()
    }

    /// Each once for every frontend that it claims at `ip`.
    fn services_at(&self, ip: IpAddr) -> impl Iterator<Item = &Service> {
        let first = Address::default().at(ip);
        self.claims.run(first, move |claimed| claimed.ip == first.ip)
    }
}
