//! The request and the response of `nearside explain`. The field names appear in its JSON output,
//! so they must not change.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use lb_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{Holder, ServiceName};
use crate::{
    cluster::{KeptBecause, Name, Origin},
    health::{Diagnosis, Reply},
    peers::PeerState,
    plan::{Reason, Target},
    util::names::looks_like_a_name,
};

/// The Service or address that a command asks about.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Subject {
    Service(Name),
    /// An IP address, with an optional port and protocol. One that is absent matches any.
    Address(IpAddr, Option<u16>, Option<Protocol>),
    /// A port at any address. `explain` takes it to be a NodePort.
    Port(u16, Option<Protocol>),
}

impl Subject {
    /// Whether the subject matches an item, such as a frontend or a flow, that belongs to `service`
    /// and involves `addresses`.
    pub fn covers<'a>(
        &self,
        service: Option<&ServiceName>,
        addresses: impl IntoIterator<Item = &'a Address>,
    ) -> bool {
        match self {
            Self::Service(name) => {
                service.is_some_and(|own| (&*own.namespace, &*own.name) == name.parts())
            }
            Self::Address(..) | Self::Port(..) => {
                addresses.into_iter().any(|address| self.is_at(address))
            }
        }
    }

    pub fn is_at(&self, address: &Address) -> bool {
        let (ip, port, protocol) = match *self {
            Self::Service(_) => return false,
            Self::Address(ip, port, protocol) => (Some(ip), port, protocol),
            Self::Port(port, protocol) => (None, Some(port), protocol),
        };
        ip.is_none_or(|ip| address.ip_addr() == ip)
            && port.is_none_or(|port| port == address.port)
            && protocol.is_none_or(|protocol| address.has_protocol(protocol))
    }

    /// Reads a subject as it is typed. A Service is taken to be in `namespace`, unless the text
    /// names another.
    pub fn read(text: &str, namespace: &str) -> Result<Self, &'static str> {
        const USAGE: &str =
            "write NAMESPACE/NAME, a Service's DNS name, a NodePort, IP:PORT or IP:PORT/PROTOCOL";
        let text = text.trim().to_ascii_lowercase();
        let (first, second) = text.split_once('/').map_or((&*text, None), |(a, b)| (a, Some(b)));
        let named = |name| Protocol::ALL.into_iter().find(|p| p.name().eq_ignore_ascii_case(name));
        let protocol = second.map(|name| named(name).ok_or("the protocol is TCP, UDP or SCTP"));
        let socket = first.parse().map(|socket: SocketAddr| (socket.ip(), Some(socket.port())));
        if let Ok((ip, port)) = socket.or_else(|_| first.parse().map(|ip: IpAddr| (ip, None))) {
            return Ok(Self::Address(ip.to_canonical(), port, protocol.transpose()?));
        }
        // A number before a slash is a namespace, unless a protocol follows.
        if let (Ok(port), Ok(protocol)) =
            (first.strip_prefix(':').unwrap_or(first).parse::<u64>(), protocol.transpose())
        {
            let port = u16::try_from(port).ok().filter(|&port| port > 0);
            return Ok(Self::Port(port.ok_or("a port is from 1 to 65535")?, protocol));
        }
        let name = match second {
            Some(name) => Name::namespaced(first, name),
            None => from_dns_name(first, namespace).ok_or(USAGE)?,
        };
        let (namespace, own) = name.parts();
        let is_valid = looks_like_a_name(namespace) && looks_like_a_name(own);
        is_valid.then_some(Self::Service(name)).ok_or(USAGE)
    }
}

/// Finds the Service that a pod in `namespace` would mean by a DNS name, in any cluster domain.
fn from_dns_name(text: &str, namespace: &str) -> Option<Name> {
    let labels = Vec::from_iter(text.strip_suffix('.').unwrap_or(text).split('.'));
    Some(match labels[..] {
        [name] => Name::namespaced(namespace, name),
        [name, "clusterset"] => Name::of_import(namespace, name),
        [.., name, namespace, "svc", "clusterset", "local"] => Name::of_import(namespace, name),
        // A headless Service's endpoint has its host name in front.
        [name, namespace] | [name, namespace, "svc", ..] | [_, name, namespace, "svc", ..] => {
            Name::namespaced(namespace, name)
        }
        _ => return None,
    })
}

impl FromStr for Subject {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::read(text, "default")
    }
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explanation {
    pub node: String,
    pub pool: Option<String>,
    pub services: Vec<ServiceView>,
    /// With `--probe`, the nodes on which no endpoint answered or refused a probe.
    pub unreachable_nodes: Option<Vec<String>>,
    /// With `--probe`, the nodes whose endpoints were not probed, or need not answer a probe.
    pub untested_nodes: Option<Vec<String>>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServiceView {
    pub namespace: String,
    pub name: String,
    pub affinity_seconds: u32,
    pub routes: Vec<Route>,
    /// The number of frontends that `routes` leaves out because the Service has so many.
    #[serde(default)]
    pub omitted_frontends: usize,
    pub from_outside: Vec<String>,
    /// The Service's outside addresses that the pool announces.
    pub addresses: Vec<Holder>,
    pub spread: Vec<SpreadView>,
    pub problems: Vec<String>,
    /// A sentence for each node that seems to be down, and still has an endpoint in use.
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// A group of frontends that have the same backends for the same reason.
#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Route {
    pub frontends: Vec<FrontendView>,
    pub rule: String,
    pub balance: String,
    pub tiers: Vec<String>,
    pub tier: Option<String>,
    pub endpoints: Vec<EndpointView>,
}

#[derive(PartialEq, Deserialize, Serialize)]
pub struct FrontendView {
    pub address: IpAddr,
    pub port: u16,
    pub protocol: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub clients: String,
}

#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointView {
    pub address: IpAddr,
    pub port: u16,
    /// The address that the cluster lists, if the container runtime or a peer has reported a
    /// different one.
    pub listed_address: Option<IpAddr>,
    pub address_from: Option<Origin>,
    /// The state of the endpoint's node, if that node is a peer.
    pub peer: Option<PeerState>,
    pub node: Option<String>,
    pub pool: Option<String>,
    /// The cluster that the endpoint was imported from, if any.
    pub cluster: Option<String>,
    pub tier: Option<String>,
    /// Whether the kernel's maps have the endpoint as a backend.
    pub used: bool,
    /// The product of the weights of its slice and its Node, divided by 100.
    pub weight: Option<f64>,
    /// The fraction of new connections that the kernel's maps give its address.
    pub share: f64,
    pub reason: Why,
    /// Why the endpoint counts as serving, if the cluster lists it as not ready.
    pub kept_because: Option<KeptBecause>,
    /// What has ejected or degraded the endpoint, if anything has.
    pub health: Option<Diagnosis>,
    pub probe: Option<Reply>,
    #[serde(skip)]
    pub target: Option<Target>,
}

/// Why an endpoint is used or not.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Why {
    /// The plan selects the endpoint, but the kernel's maps lack it.
    NotInKernel,
    /// The kernel's maps have the endpoint, but the plan does not select it or does not know it.
    OnlyInKernel,
    #[serde(untagged)]
    Planned(Reason),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subjects_are_read_as_they_are_typed_or_pasted() {
        let (v4, v6) = ("10.96.0.1".parse().unwrap(), "fd00::1".parse().unwrap());
        for (text, subject) in [
            (" Shop/Web ", Subject::Service("shop/web".into())),
            ("web", Subject::Service("default/web".into())),
            ("web.shop", Subject::Service("shop/web".into())),
            ("web.shop.svc", Subject::Service("shop/web".into())),
            ("web.shop.svc.cluster.local.", Subject::Service("shop/web".into())),
            ("web-0.web.shop.svc.example.org", Subject::Service("shop/web".into())),
            ("web.svc.svc", Subject::Service("svc/web".into())),
            ("web.shop.svc.clusterset.local", Subject::Service("shop/web.clusterset".into())),
            ("web.clusterset", Subject::Service("default/web.clusterset".into())),
            ("shop/a.b", Subject::Service("shop/a.b".into())),
            ("7/web", Subject::Service("7/web".into())),
            ("30080", Subject::Port(30_080, None)),
            (":30053/UDP", Subject::Port(30_053, Some(Protocol::Udp))),
            ("10.96.0.1", Subject::Address(v4, None, None)),
            ("[::ffff:10.96.0.1]:80", Subject::Address(v4, Some(80), None)),
            ("[fd00::1]:53/udp", Subject::Address(v6, Some(53), Some(Protocol::Udp))),
        ] {
            assert_eq!(text.parse(), Ok(subject));
        }
        for text in ["", "a/", "a/b/c", "10.96.0.1:99999", "10.96.0.1:80/icmp", "web:80", "\x1b"] {
            assert!(text.parse::<Subject>().is_err(), "{text:?}");
        }
        for text in ["0", "99999", "10.96.0.999", "www.example.org", "web..svc", ".", ":"] {
            assert!(text.parse::<Subject>().is_err(), "{text:?}");
        }
    }

    #[test]
    fn a_namespace_applies_only_to_a_name_that_has_none() {
        for (text, name) in [("web", "shop/web"), ("a/web", "a/web"), ("web.a", "a/web")] {
            assert_eq!(Subject::read(text, "shop"), Ok(Subject::Service(name.into())));
        }
    }
}

/// The nodes that take the new connections of outside clients to a frontend at an announced
/// address.
#[derive(Deserialize, Serialize)]
pub struct SpreadView {
    pub frontend: String,
    pub nodes: Vec<NodeShare>,
}

#[derive(Deserialize, Serialize)]
pub struct NodeShare {
    pub node: String,
    /// The fraction of new connections that the node takes, from 0 to 1.
    pub share: f64,
}
