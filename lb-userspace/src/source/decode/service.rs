use std::{net::IpAddr, sync::Arc};

use serde::Deserialize;
use serde_json::Value;

use super::{
    Report,
    annotations::Annotations,
    external,
    fields::{PortFields, given, one_of, unicast_ip},
};
use crate::cluster::{Name, Object, Port, Service};

const PROXY_NAME: &str = "service.kubernetes.io/service-proxy-name";
const DEFAULT_AFFINITY_SECONDS: i64 = 10_800;

#[derive(Deserialize)]
struct Fields<'a> {
    metadata: Metadata,
    #[serde(borrow)]
    spec: Option<Spec<'a>>,
}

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

pub fn decode(name: Name, value: &Value, report: &mut Report) -> Option<Object> {
    let Fields { metadata, spec } = report.read(value)?;
    let Some(spec) = spec else {
        return report.fail("spec", "missing");
    };
    let types = ["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"].map(|name| (name, name));
    let r#type = report.check("spec.type", one_of(spec.r#type, &types))?;
    if r#type == "ExternalName" || spec.first_cluster_ip() == Some("None") {
        return None;
    }
    let proxy_name = value["metadata"]["labels"].get(PROXY_NAME);
    let policy = one_of(spec.internal_traffic_policy, &[("Cluster", false), ("Local", true)]);
    let annotations = Annotations::of(&value["metadata"], report);
    Some(Object::Service(Arc::new(Service {
        name,
        file: report.file.cloned(),
        created: metadata.creation_timestamp.map(|created| created.as_second()),
        cluster_ips: spec.cluster_ips(report)?,
        ports: spec.ports(report)?,
        affinity_seconds: spec.affinity_seconds(report)?,
        internal_local: report.check("spec.internalTrafficPolicy", policy)?,
        locality: annotations.locality(report),
        presence: annotations.presence(r#type, report),
        health: annotations.health(report),
        proxy_name: proxy_name.map(|name| name.as_str().unwrap_or_default().into()),
        external: external::decode(r#type, value, report)?,
    })))
}

impl Spec<'_> {
    fn listed_ips(&self) -> &[&str] {
        self.cluster_ips.as_deref().unwrap_or_default()
    }

    fn first_cluster_ip(&self) -> Option<&str> {
        given(self.cluster_ip).or(self.listed_ips().first().copied())
    }

    fn cluster_ips(&self, report: &mut Report) -> Option<Box<[IpAddr]>> {
        let mut ips = Vec::new();
        for (index, text) in self.listed_ips().iter().enumerate() {
            ips.push(report.check(format_args!("spec.clusterIPs[{index}]"), unicast_ip(text))?);
        }
        if let Some(text) = given(self.cluster_ip) {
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

    fn ports(&self, report: &mut Report) -> Option<Box<[Port]>> {
        let mut ports: Vec<Port> = Vec::new();
        for (index, fields) in self.ports.iter().flatten().enumerate() {
            let field = format!("spec.ports[{index}]");
            let port = fields.decode(&field, report)?;
            let clashes = |other: &Port| {
                other.protocol == port.protocol
                    && (other.number == port.number || other.name == port.name)
            };
            if let Some(earlier) = ports.iter().position(clashes) {
                return report
                    .fail(field, format!("has the name or number of spec.ports[{earlier}]"));
            }
            ports.push(port);
        }
        if ports.is_empty() {
            return report.fail("spec.ports", "missing");
        }
        Some(ports.into())
    }

    fn affinity_seconds(&self, report: &mut Report) -> Option<u32> {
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
