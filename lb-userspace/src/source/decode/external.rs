//! Decodes the fields that expose a Service outside the cluster: NodePorts, external IPs and
//! LoadBalancer addresses.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{
    Problems,
    annotations::Annotations,
    fields::{non_empty, one_of, port_number, unicast_ip},
};
use crate::cluster::{External, Indexed, PoolRequest};

#[derive(Deserialize)]
struct Fields<'a> {
    #[serde(borrow)]
    spec: Spec<'a>,
    status: Option<Status<'a>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    ports: Vec<PortFields>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<&'a str>>,
    load_balancer_source_ranges: Option<Vec<&'a str>>,
    external_traffic_policy: Option<&'a str>,
    health_check_node_port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PortFields {
    node_port: Option<i64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status<'a> {
    #[serde(borrow)]
    load_balancer: Option<LoadBalancer<'a>>,
}

#[derive(Deserialize)]
struct LoadBalancer<'a> {
    #[serde(borrow)]
    ingress: Option<Vec<Ingress<'a>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Ingress<'a> {
    ip: Option<&'a str>,
    ip_mode: Option<&'a str>,
}

/// Returns `None` if the Service is invalid, and `Some(None)` if it is not exposed outside the
/// cluster. A bad address or port is only reported and left out.
pub fn decode(
    r#type: &str,
    value: &Value,
    annotations: &Annotations,
    cluster_ips: &[IpAddr],
    report: &mut Problems,
) -> Option<Option<Box<External>>> {
    let annotated_ips = annotations.addresses(cluster_ips, report);
    let Fields { spec, status } = report.read(value)?;
    let policy = one_of(spec.external_traffic_policy, &[("Cluster", false), ("Local", true)]);
    let local = report.check("spec.externalTrafficPolicy", policy)?;
    let is_load_balancer = r#type == "LoadBalancer";

    let mut port = |field: String, number: Option<i64>| {
        report.check(field, port_number(number.filter(|&n| n != 0)?))
    };
    let node_ports = spec.ports.iter().enumerate().map(|(index, fields)| {
        port(
            format!("spec.ports[{index}].nodePort"),
            fields.node_port.filter(|_| r#type != "ClusterIP"),
        )
    });
    let node_ports: Indexed<_> = node_ports.collect();
    let health_check_port = port("spec.healthCheckNodePort".into(), spec.health_check_node_port);

    let external_ips =
        spec.external_ips.iter().flatten().enumerate().filter_map(|(index, text)| {
            report.check(format_args!("spec.externalIPs[{index}]"), unicast_ip(text))
        });
    let external_ips: Indexed<_> = external_ips.collect();
    // The status of a Service of nearside's class lists the addresses of other pools too.
    let has_class = value["spec"]["loadBalancerClass"] == PoolRequest::CLASS;
    let ingress = status.and_then(|status| status.load_balancer?.ingress);
    let ingress = ingress.filter(|_| is_load_balancer && !has_class);
    let load_balancer_ips = ingress.iter().flatten().enumerate().filter_map(|(index, ingress)| {
        let field = format!("status.loadBalancer.ingress[{index}]");
        let is_ours = one_of(ingress.ip_mode, &[("VIP", true), ("Proxy", false)]);
        report.check(format_args!("{field}.ipMode"), is_ours).filter(|&is_ours| is_ours)?;
        report.check(format_args!("{field}.ip"), unicast_ip(non_empty(ingress.ip)?))
    });
    let external = External {
        load_balancer_ips: load_balancer_ips.collect(),
        source_ranges: source_ranges(
            spec.load_balancer_source_ranges.unwrap_or_default(),
            annotations,
            report,
        ),
        health_check_port: health_check_port.filter(|_| is_load_balancer && local),
        node_ports,
        external_ips,
        annotated_ips,
        local,
    };
    let has_addresses = !external.external_ips.is_empty() || !external.annotated_ips.is_empty();
    Some((r#type != "ClusterIP" || has_addresses).then(|| external.into()))
}

/// As in Kubernetes, the annotation counts only if the field lists nothing.
fn source_ranges(
    listed: Vec<&str>,
    annotations: &Annotations,
    report: &mut Problems,
) -> Box<[IpNet]> {
    let annotation = annotations.source_ranges().filter(|_| listed.is_empty());
    let (field, texts) = match &annotation {
        Some((field, text)) => (field.as_str(), text.split(',').collect()),
        None => ("spec.loadBalancerSourceRanges", listed),
    };
    let mut ranges = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        let range = text
            .trim()
            .parse::<IpNet>()
            .map_err(|_| format!("{text:?} is not a range such as 10.0.0.0/8"));
        match report.check(format_args!("{field}[{index}]"), range) {
            Some(range) => ranges.push(range.trunc()),
            // A bad range is replaced by ranges that match no client. An empty list would allow
            // every client, so a typo would otherwise open the Service to all.
            None => ranges.extend([IpAddr::from([0; 4]), IpAddr::from([0; 16])].map(IpNet::from)),
        }
    }
    ranges.sort();
    ranges.dedup();
    ranges.into()
}
