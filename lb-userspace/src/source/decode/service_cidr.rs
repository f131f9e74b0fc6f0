//! Decodes a ServiceCIDR, which gives the ranges that ClusterIPs are assigned from.

use std::sync::Arc;

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{Problems, fields::unicast_ip};
use crate::cluster::{Name, Object, ServiceCidr};

#[derive(Deserialize)]
struct Spec<'a> {
    #[serde(borrow)]
    cidrs: Option<Vec<&'a str>>,
}

/// Decodes a ServiceCIDR. One that is being deleted still counts, because Kubernetes keeps it for
/// as long as a Service has an address in it.
pub fn decode(name: Name, value: &Value, report: &mut Problems) -> Option<Object> {
    let spec: Option<Spec> = report.read_at("spec", &value["spec"])?;
    let texts = spec.and_then(|spec| spec.cidrs).unwrap_or_default();
    if !matches!(texts.len(), 1 | 2) {
        return report.fail("spec.cidrs", "needs one or two ranges");
    }
    let ranges = texts.iter().enumerate();
    let ranges =
        ranges.map(|(at, text)| report.check(format_args!("spec.cidrs[{at}]"), range(text)));
    Some(Object::ServiceCidr(Arc::new(ServiceCidr {
        name,
        ranges: ranges.collect::<Option<_>>()?,
    })))
}

/// Parses a range, which must start at a unicast address. Traffic to a range's unused addresses is
/// refused, so a typo such as `/0` would cut the node off.
fn range(text: &str) -> Result<IpNet, String> {
    let range = text
        .parse::<IpNet>()
        .map_err(|_| format!("{text:?} is not a range such as 10.96.0.0/16"))?;
    unicast_ip(&range.network().to_string()).map(|_| range.trunc())
}
