//! The frontends that a Service asks for.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use lb_common::Address;

use super::{Kind, Port, Service};

/// Why a Service has a frontend. Where two claim the same one, the earlier kind wins.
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
}

pub(super) fn unspecified_like(ip: IpAddr) -> IpAddr {
    if ip.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() }
}

impl Service {
    /// The frontends that the Service asks for. A headless Service has none here, since its
    /// frontends depend on its slices.
    pub fn claims(&self) -> impl Iterator<Item = Claim<'_>> {
        self.claims_where(|_| true, |_| true)
    }

    pub(super) fn claims_on(&self, frontend: Address) -> impl Iterator<Item = Claim<'_>> {
        let at_its_ip = move |ip| frontend.at(ip) == frontend;
        let near = self.claims_where(at_its_ip, move |port| port == frontend.port);
        near.filter(move |claim| claim.frontend == frontend)
    }

    /// Applies the filters before it builds each claim, as a Service can have thousands of ports.
    fn claims_where(
        &self,
        wants_ip: impl Fn(IpAddr) -> bool + Copy,
        wants_port: impl Fn(u16) -> bool + Copy,
    ) -> impl Iterator<Item = Claim<'_>> {
        let ports_at = move |ip| if wants_ip(ip) { &*self.ports } else { &[] };
        let at = move |kind, ip| {
            let ports = ports_at(ip).iter().filter(move |port| wants_port(port.number));
            ports.map(move |port| Claim::new(kind, ip, self, port))
        };
        let own_kind = if self.kind() == Kind::Import {
            FrontendKind::Import
        } else {
            FrontendKind::ClusterIp
        };
        self.cluster_ips.iter().flat_map(move |&cluster_ip| {
            let outside = self.external.iter().flat_map(move |external| {
                let anywhere = unspecified_like(cluster_ip);
                let node_ports = ports_at(anywhere).iter().zip(&external.node_ports);
                let node_ports = node_ports.filter_map(move |(port, number)| {
                    let number = number.filter(|&number| wants_port(number))?;
                    let claim = Claim::new(FrontendKind::NodePort, anywhere, self, port);
                    Some(Claim { frontend: Address { port: number, ..claim.frontend }, ..claim })
                });
                let balancers =
                    external.load_balancer_ips.iter().map(|&ip| (FrontendKind::LoadBalancer, ip));
                let others = external
                    .external_ips
                    .iter()
                    .chain(&external.annotated_ips)
                    .map(|&ip| (FrontendKind::ExternalIp, ip));
                let in_family = balancers
                    .chain(others)
                    .filter(move |(_, ip)| ip.is_ipv4() == cluster_ip.is_ipv4());
                node_ports.chain(in_family.flat_map(move |(kind, ip)| at(kind, ip)))
            });
            at(own_kind, cluster_ip).chain(outside)
        })
    }
}
