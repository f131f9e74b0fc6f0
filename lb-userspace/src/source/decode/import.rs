//! Decodes a ServiceImport of the Multi-Cluster Services API (KEP-1645). It becomes a Service whose
//! kind is [`ServiceKind::Import`].

use std::net::IpAddr;

use serde::Deserialize;
use serde_json::Value;

use super::{
    Problems,
    annotations::Annotations,
    fields::{non_empty, one_of, unicast_ip},
    service::{CommonFields, within_limits},
};
use crate::cluster::{Name, Object, Service, ServiceKind, Severity};

#[derive(Deserialize)]
struct Spec<'a> {
    r#type: Option<&'a str>,
    ips: Option<Vec<&'a str>>,
}

pub fn decode(name: Name, value: &Value, report: &mut Problems) -> Option<Object> {
    let common = CommonFields::read(value, report)?;
    let spec: Spec = report.read_at("spec", &value["spec"])?;
    if non_empty(spec.r#type).is_none() {
        return report.fail("spec.type", "missing; write ClusterSetIP or Headless");
    }
    let types = [("ClusterSetIP", true), ("Headless", false)];
    if !report.check("spec.type", one_of(spec.r#type, &types))? {
        return None;
    }
    let ips = spec.ips.iter().flatten().enumerate();
    let ips = ips.map(|(at, text)| report.check(format_args!("spec.ips[{at}]"), unicast_ip(text)));
    let cluster_ips: Box<[IpAddr]> = ips.collect::<Option<_>>()?;
    match cluster_ips.len() {
        // Only a manifest gets this warning. In a cluster, a controller assigns the address later.
        0 if report.file.is_some() => {
            report.add(Severity::Warning, "spec.ips", "missing, so it has no frontend");
            return None;
        }
        0 => return None,
        1 | 2 => {}
        _ => return report.fail("spec.ips", "may hold two addresses at most"),
    }
    let annotations = Annotations::of(&value["metadata"], report);
    let service = common.into_service(name, &annotations, report)?;
    Some(within_limits(Service { kind: ServiceKind::Import, cluster_ips, ..service }, report))
}
