//! The frontends that a Service asks for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use lb_common::Address;

use super::{Indexed, Kind, Port, Service};

/// Why a Service has a frontend. If two Services claim the same frontend, the kind that is listed
/// first here wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    Import,
    LoadBalancer,
    ExternalIp,
    Headless,
}

impl FrontendKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::Import => "ClusterSetIP",
            Self::LoadBalancer => "LoadBalancer",
            Self::ExternalIp => "ExternalIP",
            Self::Headless => "Headless",
        }
    }

    /// Whether such a frontend is meant for clients outside the cluster.
    pub fn is_external(self) -> bool {
        matches!(self, Self::NodePort | Self::LoadBalancer | Self::ExternalIp)
    }

    /// Like [`Self::is_external`], but false for a NodePort.
    pub fn is_at_an_outside_address(self) -> bool {
        matches!(self, Self::LoadBalancer | Self::ExternalIp)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Claim<'a> {
    /// For a NodePort, the IP is the unspecified address of its family.
    pub frontend: Address,
    pub kind: FrontendKind,
    pub service: &'a Service,
    pub port: &'a Port,
}

impl<'a> Claim<'a> {
    pub(super) fn new(
        kind: FrontendKind,
        ip: IpAddr,
        service: &'a Service,
        port: &'a Port,
    ) -> Self {
        Self { frontend: Address::new(ip, port.number, port.protocol), kind, service, port }
    }

    /// Whether the address comes from the annotation `nearside/addresses`.
    pub fn is_annotated(&self) -> bool {
        let ip = self.frontend.ip_addr();
        self.kind == FrontendKind::ExternalIp
            && self.service.external.as_ref().is_some_and(|external| external.annotated_ips.has(ip))
    }
}

pub(super) fn unspecified_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl Service {
    /// The frontends that the Service asks for. A headless Service has none here, since its
    /// frontends depend on its slices.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        let own = self.cluster_ips.iter().map(|&ip| (self.own_kind(), ip));
        let external =
            self.external_lists().flat_map(|(kind, ips)| ips.iter().map(move |&ip| (kind, ip)));
        let at_addresses = own.chain(external.filter(|&(_, ip)| self.has_family_of(ip))).flat_map(
            move |(kind, ip)| self.ports.iter().map(move |port| Claim::new(kind, ip, self, port)),
        );
        let node_ports = self.cluster_ips.iter().flat_map(move |&ip| {
            (0..self.ports.len()).filter_map(move |at| self.node_port_claim(ip, at))
        });
        at_addresses.chain(node_ports)
    }

    /// Those of [`Self::claims`] that are on one frontend. It uses indexes, so it is fast even for
    /// a Service with many ports or addresses.
    pub(super) fn claims_on(&self, frontend: Address) -> impl Iterator<Item = Claim<'_>> {
        let ip = frontend.ip_addr();
        let own = self.cluster_ips.contains(&ip).then(|| self.own_kind());
        let external = self.external_lists().filter(move |(_, ips)| ips.has(ip));
        let at_the_address =
            own.into_iter().chain(external.map(|(kind, _)| kind)).flat_map(move |kind| {
                let ports = self.ports.positions_of(frontend.port);
                ports.map(move |at| Claim::new(kind, ip, self, &self.ports[at]))
            });
        let node_ports = self.external.iter().filter(move |_| ip.is_unspecified());
        let node_ports = node_ports
            .flat_map(move |external| external.node_ports.positions_of(Some(frontend.port)))
            .filter_map(move |at| self.node_port_claim(ip, at));
        at_the_address
            .chain(node_ports)
            .filter(move |claim| claim.frontend == frontend && self.has_family_of(ip))
    }

    fn own_kind(&self) -> FrontendKind {
        if self.kind() == Kind::Import { FrontendKind::Import } else { FrontendKind::ClusterIp }
    }

    fn has_family_of(&self, ip: IpAddr) -> bool {
        self.cluster_ips.iter().any(|own| own.is_ipv4() == ip.is_ipv4())
    }

    fn external_lists(&self) -> impl Iterator<Item = (FrontendKind, &Indexed<IpAddr>)> {
        self.external.iter().flat_map(|external| {
            [
                (FrontendKind::LoadBalancer, &external.load_balancer_ips),
                (FrontendKind::ExternalIp, &external.external_ips),
                (FrontendKind::ExternalIp, &external.annotated_ips),
            ]
        })
    }

    /// The claim on the NodePort of the port at this position, in the address family of `ip`.
    fn node_port_claim(&self, ip: IpAddr, at: usize) -> Option<Claim<'_>> {
        let number = (*self.external.as_ref()?.node_ports.get(at)?)?;
        let claim =
            Claim::new(FrontendKind::NodePort, unspecified_like(ip), self, self.ports.get(at)?);
        Some(Claim { frontend: Address { port: number, ..claim.frontend }, ..claim })
    }
}
