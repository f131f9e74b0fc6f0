use std::{
    collections::{BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use lb_common::Address;

use super::{
    BackendHealth, Claim, Endpoint, FrontendKind, Kind, Name, Node, Object, Service, Slice,
    findings::Findings, index::Index, objects::unspecified_like,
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
    addresses: BTreeSet<IpAddr>,
    pub(super) findings: Findings,
    health_checked: BTreeSet<Name>,
    trusting: BTreeSet<Name>,
    services: HashMap<Name, Arc<Service>>,
    slices: HashMap<Name, Arc<Slice>>,
    nodes: HashMap<Name, Arc<Node>>,
    claims: Index<Address, Service>,
    slices_by_service: Index<Name, Slice>,
}

impl State {
    pub fn new(own_node: Name) -> Self {
        Self {
            own_node,
            addresses: BTreeSet::new(),
            findings: Findings::default(),
            health_checked: BTreeSet::new(),
            trusting: BTreeSet::new(),
            services: HashMap::new(),
            slices: HashMap::new(),
            nodes: HashMap::new(),
            claims: Index::new(),
            slices_by_service: Index::new(),
        }
    }

    pub fn own_node(&self) -> &Name {
        &self.own_node
    }

    pub fn is_here(&self, endpoint: &Endpoint) -> bool {
        endpoint.node.as_deref() == Some(self.own_node.as_str())
    }

    pub fn object(&self, kind: Kind, name: &Name) -> Option<Object> {
        match kind {
            Kind::Service => self.services.get(name).cloned().map(Object::Service),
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
        let claims = self.services.values().flat_map(|service| service.claims());
        claims.flat_map(|claim| self.frontends_of(claim)).collect()
    }

    /// The claims on a frontend of either scope, in no particular order.
    pub fn claims_on(&self, frontend: &Address) -> impl Iterator<Item = Claim<'_>> + use<'_> {
        let (exact, ip) = (Address { scope: Address::INSIDE, ..*frontend }, frontend.ip_addr());
        let node_port = (self.addresses.contains(&ip) && !ip.is_unspecified())
            .then(|| exact.at(unspecified_like(ip)));
        [exact].into_iter().chain(node_port).flat_map(move |claimed| {
            let claims = self.claims.get(&claimed).flat_map(Service::claims);
            claims.filter(move |claim| claim.frontend == claimed)
        })
    }

    pub fn is_cluster_ip(&self, ip: IpAddr) -> bool {
        self.services_at(ip).any(|service| service.cluster_ips.contains(&ip))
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
        self.slices_by_service.get(service)
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.get(name).map(Arc::as_ref)
    }

    /// Applies `change`, and adds to `touched` every frontend whose plan it can alter. False if the
    /// state had it already.
    pub fn apply(&mut self, change: Change, touched: &mut BTreeSet<Address>) -> bool {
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
            Change::Remove(Kind::Service, name) => self.set_service(&name, None, touched),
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
                    Kind::Service => self.services.keys().collect(),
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
            let claimed: BTreeSet<_> = new.claims().map(|claim| claim.frontend).collect();
            claimed.into_iter().for_each(|frontend| self.claims.add(frontend, &new));
            if new.external.as_ref().is_some_and(|external| external.health_check_port.is_some()) {
                self.health_checked.insert(name.clone());
            }
            if new.health == BackendHealth::Trusted {
                self.trusting.insert(name.clone());
            }
            self.touch_addresses_of(&new, touched);
            self.services.insert(name.clone(), new);
        }
    }

    fn set_slice(&mut self, name: &Name, new: Option<Arc<Slice>>, touched: &mut BTreeSet<Address>) {
        if let Some(old) = self.slices.remove(name) {
            self.slices_by_service.remove(&old.service, &old);
            self.touch_slice(&old, touched);
        }
        if let Some(new) = new {
            self.slices_by_service.add(new.service.clone(), &new);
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
        self.touch_endpoints(|endpoint| endpoint.node.as_deref() == Some(name.as_str()), touched);
    }

    /// For what happens rarely, so that a scan is cheaper than an index would be.
    pub(super) fn touch_endpoints(
        &self,
        is_hit: impl Fn(&Endpoint) -> bool,
        touched: &mut BTreeSet<Address>,
    ) {
        for slice in self.slices.values() {
            if slice.endpoints.iter().any(&is_hit) {
                self.touch_service(&slice.service, touched);
            }
        }
    }

    fn touch_service(&self, name: &Name, touched: &mut BTreeSet<Address>) {
        touched.extend(self.frontends_claimed_by(name));
    }

    pub fn frontends_claimed_by(&self, name: &Name) -> impl Iterator<Item = Address> + use<'_> {
        let claims = self.services.get(name).into_iter().flat_map(|service| service.claims());
        claims.flat_map(|claim| self.frontends_of(claim))
    }

    /// Its own frontends, and others' claims on its ClusterIPs, which it bars.
    fn touch_addresses_of(&self, service: &Service, touched: &mut BTreeSet<Address>) {
        let neighbours = service.cluster_ips.iter().flat_map(|&ip| self.services_at(ip));
        let mut services: Vec<_> = neighbours.chain([service]).collect();
        services.sort_by_key(|service| std::ptr::from_ref(*service));
        services.dedup_by_key(|service| std::ptr::from_ref(*service));
        let claims = services.into_iter().flat_map(Service::claims);
        touched.extend(claims.flat_map(|claim| self.frontends_of(claim)));
    }

    fn touch_slice(&self, slice: &Slice, touched: &mut BTreeSet<Address>) {
        self.touch_service(&slice.service, touched);
        // No outside address may be the API server's.
        if slice.service.as_str() == API_SERVICE {
            self.touch_external(touched);
        }
    }

    fn touch_external(&self, touched: &mut BTreeSet<Address>) {
        for service in self.services.values().filter(|service| service.external.is_some()) {
            self.touch_service(&service.name, touched);
        }
    }

    /// A claim at each of this node's addresses if it is a NodePort, and in each scope.
    fn frontends_of(&self, claim: Claim) -> Vec<Address> {
        let Claim { frontend, kind, .. } = claim;
        let in_family = self.addresses.iter().filter(|ip| ip.is_ipv4() == frontend.is_ipv4());
        let places = match kind {
            FrontendKind::ClusterIp => return vec![frontend],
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
