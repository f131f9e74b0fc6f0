//! Decodes what concerns a pool's addresses: a Service's request and status, and a Node's
//! annotation.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use lb_common::Protocol;
use serde_json::Value;

use super::{
    Problems,
    fields::{non_empty, unicast_ip},
};
use crate::{
    cluster::{MAX_POOL_ADDRESSES, Place, PoolRequest, Recorded, Severity},
    util::{ip::is_routable_unicast, text::list_items},
};

const POOL_ADDRESSES: &str = "nearside/pool-addresses";
/// MetalLB's annotation for requested addresses, under its current prefix and its older one.
const METALLB_KEYS: [&str; 2] =
    ["metallb.io/loadBalancerIPs", "metallb.universe.tf/loadBalancerIPs"];

/// Decodes the request of a LoadBalancer Service. `None` if its class is another balancer's.
///
/// A bad address is not reported here, since a Service without a class may not be nearside's.
pub fn request(
    value: &Value,
    cluster_ips: &[IpAddr],
    report: &mut Problems,
) -> Option<Box<PoolRequest>> {
    let field = "spec.loadBalancerClass";
    let class = report.read_at::<Option<&str>>(field, &value["spec"]["loadBalancerClass"])?;
    let class = non_empty(class);
    if let Some(other) = class.filter(|&class| class != PoolRequest::CLASS) {
        if other.trim().to_lowercase().starts_with("nearside") {
            let message = format!("{other:?} is unknown; there is {}", PoolRequest::CLASS);
            report.add(Severity::Warning, field, message);
        }
        return None;
    }
    Some(Box::new(PoolRequest {
        has_class: class.is_some(),
        addresses: requested(value, cluster_ips).map_err(Box::from),
        recorded: recorded(&value["status"]["loadBalancer"]["ingress"]),
        uid: value["metadata"]["uid"].as_str().map(Box::from),
    }))
}

/// The field and the annotations may be set together, as long as they agree.
fn requested(value: &Value, cluster_ips: &[IpAddr]) -> Result<Box<[IpAddr]>, String> {
    let annotations = METALLB_KEYS.map(|key| (key, &value["metadata"]["annotations"][key]));
    let mut ips = Vec::<IpAddr>::new();
    for (name, text) in [("spec.loadBalancerIP", &value["spec"]["loadBalancerIP"])]
        .into_iter()
        .chain(annotations)
        .filter(|(_, text)| !text.is_null())
    {
        let text = text.as_str().ok_or(format!("{name}: expected text in quotes"))?;
        for item in list_items(text) {
            let item: String = item.chars().take(64).collect();
            let ip = unicast_ip(&item).map_err(|why| format!("{name}: {why}"))?;
            let is_alike = |other: &&IpAddr| other.is_ipv4() == ip.is_ipv4();
            match (cluster_ips.iter().find(is_alike), ips.iter().find(is_alike)) {
                (None, _) => {
                    return Err(format!(
                        "{name}: the Service has no ClusterIP of the family of {ip}"
                    ));
                }
                (_, Some(&other)) if other != ip => {
                    return Err(format!(
                        "{name}: the Service asks for both {other} and {ip}, but gets one address of each family"
                    ));
                }
                (_, Some(_)) => {}
                (_, None) => ips.push(ip),
            }
        }
    }
    Ok(ips.into())
}

fn recorded(ingress: &Value) -> Recorded {
    let entries = ingress.as_array().map_or(&[][..], Vec::as_slice);
    // The controller never writes a list this long, and keeping another balancer's list would only
    // cost memory.
    if entries.len() > 2 * Recorded::MAX_LISTED {
        return Recorded::default();
    }
    let named = |entry: &Value| Place::from_host_name(entry["hostname"].as_str()?);
    let places = entries.iter().filter_map(|entry| {
        named(entry).or_else(|| unicast_ip(entry["ip"].as_str()?).ok().map(Place::Address))
    });
    let first =
        entries.first().filter(|first| first["ipMode"] == "Proxy" || named(first).is_some());
    let ports = first.and_then(|first| first["ports"].as_array()).into_iter().flatten();
    let mut ports = Vec::from_iter(ports.filter_map(|port| {
        let protocol = Protocol::ALL.into_iter().find(|known| port["protocol"] == known.name())?;
        Some((port["port"].as_u64()?.try_into().ok()?, protocol))
    }));
    ports.sort();
    Recorded { places: places.collect(), ports }
}

/// Decodes a Node's `nearside/pool-addresses`. A bad item is reported and left out. The word `none`
/// declares that the pool has no addresses, whatever `--pool-address-hosts` says.
pub fn addresses(metadata: &Value, report: &mut Problems) -> Option<Box<[IpAddr]>> {
    if metadata["labels"].get(POOL_ADDRESSES).is_some() {
        let field = format!("metadata.labels.{POOL_ADDRESSES}");
        report.add(Severity::Warning, field, "works only as an annotation");
    }
    let keys = metadata["annotations"].as_object().into_iter().flatten().map(|(key, _)| key);
    for key in keys.filter(|&key| key != POOL_ADDRESSES) {
        if key.to_lowercase().starts_with("nearside/") && key.to_lowercase().contains("addr") {
            let field = format!("metadata.annotations.{key}");
            report.add(Severity::Warning, field, format!("unknown; there is {POOL_ADDRESSES}"));
        }
    }
    let field = format!("metadata.annotations.{POOL_ADDRESSES}");
    let text =
        match report.read_at::<Option<&str>>(&field, &metadata["annotations"][POOL_ADDRESSES]) {
            Some(text) => non_empty(text.map(str::trim))?,
            None => "none",
        };
    let mut ips = Vec::<IpAddr>::new();
    for item in list_items(text).filter(|item| !item.eq_ignore_ascii_case("none")) {
        let Some((first, range)) = report.check(&field, range(&item)) else { continue };
        let listed = ips.iter().filter(|ip| ip.is_ipv4() == first.is_ipv4()).count();
        let mut range = range.into_iter();
        ips.extend(range.by_ref().take(MAX_POOL_ADDRESSES - listed));
        if range.next().is_some() {
            let message = format!("only the first {MAX_POOL_ADDRESSES} of each family are used");
            report.add(Severity::Warning, &field, message);
        }
    }
    Some(ips.into())
}

/// Parses an address, `A-B` or a CIDR. Returns its start, and enough addresses to fill a pool.
fn range(item: &str) -> Result<(IpAddr, Vec<IpAddr>), String> {
    let cidr = item.parse::<IpNet>().ok();
    let (first, last) = match (cidr, item.split_once('-')) {
        (Some(cidr), _) if cidr.addr() != cidr.network() => {
            return Err(format!("{item} is not the start of its range; write the address alone"));
        }
        (Some(cidr), _) => (unicast_ip(&cidr.network().to_string())?, cidr.broadcast()),
        (None, Some((first, last))) => {
            let advice = |why| format!("{why}; write a range as 192.0.2.240-192.0.2.243");
            (unicast_ip(first).map_err(advice)?, unicast_ip(last).map_err(advice)?)
        }
        (None, None) => unicast_ip(item).map(|ip| (ip, ip))?,
    };
    let ips: Box<dyn Iterator<Item = IpAddr>> = match (first, last) {
        _ if first > last => return Err(format!("{item} ends before it starts")),
        (IpAddr::V4(first), IpAddr::V4(last)) => {
            Box::new((first.to_bits()..=last.to_bits()).map(|n| Ipv4Addr::from_bits(n).into()))
        }
        (IpAddr::V6(first), IpAddr::V6(last)) => {
            Box::new((first.to_bits()..=last.to_bits()).map(|n| Ipv6Addr::from_bits(n).into()))
        }
        _ => return Err(format!("{item} mixes IPv4 and IPv6")),
    };
    // A CIDR is likely to include the network's or the broadcast address of the LAN.
    let is_a_host = |ip: &IpAddr| match ip {
        IpAddr::V4(ip) => cidr.is_none() || !matches!(ip.octets()[3], 0 | 255),
        IpAddr::V6(ip) => cidr.is_none() || ip.to_bits() as u64 != 0,
    };
    let ips = ips.take(2 * MAX_POOL_ADDRESSES).filter(is_a_host);
    Ok((first, ips.filter(|&ip| is_routable_unicast(ip)).collect()))
}
