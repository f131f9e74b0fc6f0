//! Decodes an EndpointSlice.

use std::{net::IpAddr, sync::Arc};

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    Problems,
    annotations::slice_weight,
    fields::{PortFields, api_server_ip, non_empty, one_of, unicast_ip},
};
use crate::{
    cluster::{API_SERVICE, Endpoint, Hints, Imported, Name, Object, PodId, Severity, Slice},
    util::names::{label_value, object_name},
};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Fields<'a> {
    #[serde(borrow)]
    metadata: Metadata<'a>,
    address_type: Option<&'a str>,
    // These two are only checked to be lists. Their items are decoded one by one later, so that a
    // bad item does not fail the others.
    #[serde(rename = "ports")]
    _ports: Option<Vec<IgnoredAny>>,
    #[serde(rename = "endpoints")]
    _endpoints: Option<Vec<IgnoredAny>>,
}

#[derive(Deserialize)]
struct Metadata<'a> {
    #[serde(borrow)]
    labels: Option<Labels<'a>>,
}

#[derive(Default, Deserialize)]
struct Labels<'a> {
    #[serde(rename = "kubernetes.io/service-name")]
    service: Option<&'a str>,
    #[serde(rename = "multicluster.kubernetes.io/service-name")]
    import: Option<&'a str>,
    #[serde(rename = "multicluster.kubernetes.io/source-cluster")]
    cluster: Option<&'a str>,
}

const CLUSTER_FIELD: &str = "metadata.labels.multicluster.kubernetes.io/source-cluster";
const IMPORT_FIELD: &str = "metadata.labels.multicluster.kubernetes.io/service-name";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct EndpointFields<'a> {
    addresses: Option<Vec<&'a str>>,
    conditions: Option<Conditions>,
    node_name: Option<&'a str>,
    zone: Option<&'a str>,
    hints: Option<HintFields<'a>>,
    target_ref: Option<Target<'a>>,
}

#[derive(Deserialize)]
struct Target<'a> {
    kind: Option<&'a str>,
    name: Option<&'a str>,
    uid: Option<&'a str>,
}

impl Target<'_> {
    /// Returns `None` if the endpoint is not a pod, and [`PodId::UNKNOWN`] for a pod whose address
    /// the container runtime cannot confirm.
    fn pod(&self, node: Option<&str>, is_primary: bool) -> Option<PodId> {
        // A static pod's name ends with its node's name. The slice has the UID of its mirror pod,
        // which differs from the UID that the runtime knows.
        let stem = self.name.zip(node).and_then(|(name, node)| name.strip_suffix(node));
        let is_static = stem.is_some_and(|stem| stem.ends_with('-'));
        let uid = non_empty(self.uid).filter(|_| is_primary && !is_static);
        (self.kind == Some("Pod")).then(|| uid.map_or(PodId::UNKNOWN, PodId::of))
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct HintFields<'a> {
    #[serde(borrow)]
    for_nodes: Option<Vec<Named<'a>>>,
    for_zones: Option<Vec<Named<'a>>>,
}

#[derive(Deserialize)]
struct Named<'a> {
    name: &'a str,
}

#[derive(Clone, Copy, PartialEq)]
enum AddressType {
    Ipv4,
    Ipv6,
    Fqdn,
}

pub fn is_headless(value: &Value) -> bool {
    value["metadata"]["labels"].get("service.kubernetes.io/headless").is_some()
}

type ReadIp = fn(&str) -> Result<IpAddr, String>;

/// Decodes an EndpointSlice. A bad port or endpoint is reported and left out, and the rest of the
/// slice is served.
pub fn decode(name: Name, value: &Value, report: &mut Problems) -> Option<Object> {
    let fields: Fields = report.read(value)?;
    if non_empty(fields.address_type).is_none() {
        return report.fail("addressType", "missing; write IPv4 or IPv6");
    }
    let types =
        [("IPv4", AddressType::Ipv4), ("IPv6", AddressType::Ipv6), ("FQDN", AddressType::Fqdn)];
    let address_type = report.check("addressType", one_of(fields.address_type, &types))?;
    let is_fqdn = address_type == AddressType::Fqdn;
    let (labels, namespace) = (fields.metadata.labels.unwrap_or_default(), name.parts().0);
    let cluster =
        report.check(CLUSTER_FIELD, non_empty(labels.cluster).map(label_value).transpose())?;
    let mut label = |field, text| report.check(field, non_empty(text).map(object_name).transpose());
    let imported = label(IMPORT_FIELD, labels.import)?.map(|import| Imported {
        import: Name::of_import(namespace, import),
        cluster: cluster.map(Box::from),
    });
    let service = label(Slice::SERVICE_FIELD, labels.service)?;
    let service = service.map(|service| Name::namespaced(namespace, service));
    let Some(service) = service.or_else(|| Some(imported.as_ref()?.import.clone())) else {
        // Only a manifest gets this warning. In a cluster, other controllers keep slices that
        // belong to no Service.
        if report.file.is_some() {
            report.add(Severity::Warning, Slice::SERVICE_FIELD, "missing, so no Service uses it");
        }
        return None;
    };
    let read_ip = if name.as_str() == API_SERVICE { api_server_ip } else { unicast_ip };

    let items = |key| value[key].as_array().filter(|_| !is_fqdn).into_iter().flatten().enumerate();
    let ports = items("ports").filter_map(|(index, port)| {
        let field = format!("ports[{index}]");
        let port: PortFields = report.read_at(&field, port)?;
        // The API allows a port without a number, so it is skipped. In a manifest it is reported as
        // a mistake.
        (port.port.is_some() || report.file.is_some()).then(|| port.decode(&field, report))?
    });
    let ports = ports.collect();
    // Other controllers may list pods by their addresses on secondary networks, and CRI does not
    // report those addresses.
    let manager = value["metadata"]["labels"].get("endpointslice.kubernetes.io/managed-by");
    let is_primary = manager.is_none_or(|manager| manager == "endpointslice-controller.k8s.io");
    let endpoints = items("endpoints").filter_map(|(index, endpoint)| {
        let endpoint: EndpointFields =
            report.read_at(format_args!("endpoints[{index}]"), endpoint)?;
        endpoint.decode(index, (address_type, read_ip), is_primary, report)
    });
    let endpoints = endpoints.collect();
    let imported = imported.map(Box::new);
    Some(Object::Slice(Arc::new(Slice {
        name,
        service,
        ports,
        endpoints,
        weight: slice_weight(&value["metadata"], report),
        imported,
        is_headless: is_headless(value),
        is_fqdn,
    })))
}

impl EndpointFields<'_> {
    fn decode(
        &self,
        index: usize,
        (family, read_ip): (AddressType, ReadIp),
        is_primary: bool,
        report: &mut Problems,
    ) -> Option<Endpoint> {
        let ip = match self.addresses.iter().flatten().next() {
            None => Err("missing".into()),
            Some(text) => read_ip(text).and_then(|ip| {
                let fits = ip.is_ipv4() == (family == AddressType::Ipv4);
                fits.then_some(ip).ok_or_else(|| format!("{ip} is not of the slice's addressType"))
            }),
        };
        let ip = report.check(format_args!("endpoints[{index}].addresses[0]"), ip)?;
        let node = non_empty(self.node_name).map(object_name).transpose();
        let node = report.check(format_args!("endpoints[{index}].nodeName"), node)?;

        let Conditions { ready, serving, terminating } = self.conditions.unwrap_or_default();
        let names =
            |list: &Option<Vec<Named>>| list.iter().flatten().map(|n| n.name.into()).collect();
        Some(Endpoint {
            ip,
            pod: self.target_ref.as_ref().and_then(|target| target.pod(node, is_primary)),
            ready: ready.unwrap_or(true),
            draining: serving.unwrap_or(true) && terminating.unwrap_or(false),
            terminating: terminating.unwrap_or(false),
            node: node.map(Box::from),
            zone: non_empty(self.zone).map(Box::from),
            hints: self.hints.as_ref().map(|hints| {
                Box::new(Hints { nodes: names(&hints.for_nodes), zones: names(&hints.for_zones) })
            }),
            is_foreign: false,
        })
    }
}
