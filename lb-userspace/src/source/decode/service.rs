//! Decodes a Service, including the fields that a ServiceImport shares with it.

use std::{collections::HashMap, net::IpAddr};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Problems,
    annotations::Annotations,
    external,
    fields::{PortFields, non_empty, one_of, unicast_ip},
    pool,
};
use crate::cluster::{Indexed, Name, Object, PoolRequest, Port, Service, ServiceKind, Severity};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    creation_timestamp: Option<jiff::Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    r#type: Option<&'a str>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<&'a str>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<&'a str>>,
}

/// The fields that both a Service and a ServiceImport have.
pub struct CommonFields<'a> {
    metadata: Metadata,
    spec: CommonSpec<'a>,
    proxy_name: Option<&'a Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CommonSpec<'a> {
    #[serde(borrow)]
    ports: Option<Vec<PortFields<'a>>>,
    internal_traffic_policy: Option<&'a str>,
    session_affinity: Option<&'a str>,
    session_affinity_config: Option<AffinityConfig>,
}

#[derive(Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<i64>,
}

pub fn is_headless(value: &Value) -> bool {
    let spec = &value["spec"];
    non_empty(spec["clusterIP"].as_str()).or(spec["clusterIPs"][0].as_str()) == Some("None")
}

/// Whether any `targetPort` differs from its port. Only a numeric one counts, since a named
/// `targetPort` may well stand for the port itself.
pub fn maps_a_port(value: &Value) -> bool {
    value["spec"]["ports"].as_array().into_iter().flatten().any(|port| {
        // Protobuf wraps the number in an `IntOrString` message.
        let target = port["targetPort"].as_i64().or(port["targetPort"]["intVal"].as_i64());
        target.is_some_and(|target| target != 0 && port["port"] != target)
    })
}

/// Returns the Service, or reports that it is too large and returns its placeholder.
pub fn within_limits(service: Service, report: &mut Problems) -> Object {
    let Some(refused) = service.refused_for_its_size() else {
        return Object::Service(service.into());
    };
    report.problems = Vec::from_iter(refused.size_problem());
    Object::Service(refused.into())
}

pub fn decode(name: Name, value: &Value, report: &mut Problems) -> Option<Object> {
    let common = CommonFields::read(value, report)?;
    let spec: Spec = report.read_at("spec", &value["spec"])?;
    let types = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"].map(|name| (name, name));
    let r#type = report.check("spec.type", one_of(spec.r#type, &types))?;
    let has_no_ports = common.spec.ports.as_ref().is_none_or(Vec::is_empty);
    if r#type == "ExternalName" || is_headless(value) && has_no_ports {
        return None;
    }
    let annotations = Annotations::of(&value["metadata"], report);
    if is_headless(value) {
        return Some(within_limits(common.into_service(name, &annotations, report)?, report));
    }
    let cluster_ips = spec.cluster_ips(report)?;
    let service = common.into_service(name, &annotations, report)?;
    let is_balanced = r#type == "LoadBalancer";
    let pool_request = is_balanced.then(|| pool::request(value, &cluster_ips, report)).flatten();
    if !is_balanced && value["spec"]["loadBalancerClass"] == PoolRequest::CLASS {
        let message = "works only for the type LoadBalancer";
        report.add(Severity::Warning, "spec.loadBalancerClass", message);
    }
    let service = Service {
        pool_request,
        presence: annotations.presence(&service.name, r#type, report),
        external: external::decode(r#type, value, &annotations, &cluster_ips, report)?,
        cluster_ips,
        ..service
    };
    Some(within_limits(service, report))
}

impl<'a> CommonFields<'a> {
    pub fn read(value: &'a Value, report: &mut Problems) -> Option<Self> {
        let metadata = report.read_at("metadata", &value["metadata"])?;
        let Some(spec) = report.read_at("spec", &value["spec"])? else {
            return report.fail("spec", "missing");
        };
        Some(Self { metadata, spec, proxy_name: value["metadata"]["labels"].get(PROXY_NAME) })
    }

    /// Builds a Service that has no addresses yet. The caller adds those.
    pub fn into_service(
        self,
        name: Name,
        annotations: &Annotations,
        report: &mut Problems,
    ) -> Option<Service> {
        let policy =
            one_of(self.spec.internal_traffic_policy, &[("Cluster", false), ("Local", true)]);
        let ports = self.spec.ports(report)?;
        Some(Service {
            health_check: annotations.health_check(&ports, report),
            kind: ServiceKind::Service,
            name,
            file: report.file.cloned(),
            created: self.metadata.creation_timestamp.map(|created| created.as_second()),
            cluster_ips: [].into(),
            ports,
            affinity_seconds: self.spec.affinity_seconds(report)?,
            internal_local: report.check("spec.internalTrafficPolicy", policy)?,
            locality: annotations.locality(report),
            balance: annotations.balance(report),
            health: annotations.health(report),
            proxy_name: self.proxy_name.map(|name| name.as_str().unwrap_or_default().into()),
            external: None,
            pool_request: None,
            presence: None,
            unserved: None,
        })
    }
}

impl Spec<'_> {
    fn listed_ips(&self) -> &[&str] {
        self.cluster_ips.as_deref().unwrap_or_default()
    }

    fn cluster_ips(&self, report: &mut Problems) -> Option<Box<[IpAddr]>> {
        let mut ips = Vec::new();
        for (index, text) in self.listed_ips().iter().enumerate() {
            ips.push(report.check(format_args!("spec.clusterIPs[{index}]"), unicast_ip(text))?);
        }
        if let Some(text) = non_empty(self.cluster_ip) {
            let ip = report.check("spec.clusterIP", unicast_ip(text))?;
            match ips.first() {
                None => ips.push(ip),
                Some(&first) if first == ip => {}
                Some(_) => return report.fail("spec.clusterIPs[0]", "differs from spec.clusterIP"),
            }
        }
        match ips[..] {
            [] => {
                report.fail("spec.clusterIP", "missing; without an API server, choose one yourself")
            }
            [_] => Some(ips.into()),
            [first, second] if first.is_ipv4() != second.is_ipv4() => Some(ips.into()),
            _ => report.fail("spec.clusterIPs", "may hold one IPv4 and one IPv6 address"),
        }
    }
}

impl CommonSpec<'_> {
    fn ports(&self, report: &mut Problems) -> Option<Indexed<Port>> {
        let (mut ports, mut numbers, mut names) = (Vec::new(), HashMap::new(), HashMap::new());
        for (index, fields) in self.ports.iter().flatten().enumerate() {
            let field = format!("spec.ports[{index}]");
            let port = fields.decode(&field, report)?;
            let by_number = numbers.insert((port.protocol, port.number), index);
            let by_name = names.insert((port.protocol, port.name.clone()), index);
            if let Some(earlier) = by_number.or(by_name) {
                return report
                    .fail(field, format!("has the name or number of spec.ports[{earlier}]"));
            }
            ports.push(port);
        }
        if ports.is_empty() {
            return report.fail("spec.ports", "missing");
        }
        Some(ports.into_iter().collect())
    }

    fn affinity_seconds(&self, report: &mut Problems) -> Option<u32> {
        let affinity = one_of(self.session_affinity, &[("None", false), ("ClientIP", true)]);
        if !report.check("spec.sessionAffinity", affinity)? {
            return Some(0);
        }
        let config = self.session_affinity_config.as_ref().and_then(|c| c.client_ip.as_ref());
        match config.and_then(|c| c.timeout_seconds).unwrap_or(DEFAULT_AFFINITY_SECONDS) {
            seconds @ 1..=86_400 => Some(seconds as u32),
            _ => report.fail(
                "spec.sessionAffinityConfig.clientIP.timeoutSeconds",
                "needs a number from 1 to 86400",
            ),
        }
    }
}
