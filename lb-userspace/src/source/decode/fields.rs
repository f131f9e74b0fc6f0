//! Decodes the fields that several kinds of object have: names, addresses and ports.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use lb_common::Protocol;
use serde::Deserialize;
use serde_json::Value;

use super::Problems;
use crate::{
    cluster::{AppProtocol, Kind, Name, Port},
    util::{ip::is_routable_unicast, names::object_name},
};

/// Returns the name under which the cluster state keeps the object, which includes the namespace if
/// the kind has one.
pub fn qualified_name(kind: Kind, value: &Value, report: &mut Problems) -> Option<Name> {
    #[derive(Default, Deserialize)]
    struct Names<'a> {
        name: Option<&'a str>,
        namespace: Option<&'a str>,
    }
    let names =
        report.read_at::<Option<Names>>("metadata", &value["metadata"])?.unwrap_or_default();
    let Some(name) = non_empty(names.name) else {
        return report.fail("metadata.name", "missing");
    };
    let name = report.check("metadata.name", object_name(name))?;
    if !kind.is_namespaced() {
        return Some(name.into());
    }
    let namespace = non_empty(names.namespace).unwrap_or("default");
    let namespace = report.check("metadata.namespace", object_name(namespace))?;
    match kind {
        Kind::Import => Some(Name::of_import(namespace, name)),
        Kind::Service if name.ends_with(Name::IMPORT_SUFFIX) => {
            report.fail("metadata.name", "a Service's name has no dots")
        }
        _ => Some(Name::namespaced(namespace, name)),
    }
}

/// Treats an empty string as absent, as Kubernetes does.
pub fn non_empty(text: Option<&str>) -> Option<&str> {
    text.filter(|text| !text.is_empty())
}

/// Looks up the value of an enumerated field. An absent field gives the first choice.
pub fn one_of<T: Copy>(text: Option<&str>, choices: &[(&str, T)]) -> Result<T, String> {
    let chosen = choices.iter().find(|(name, _)| non_empty(text).is_none_or(|text| text == *name));
    chosen.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("{:?} is not one of {}", text.unwrap_or_default(), names.join(", "))
    })
}

/// Parses an address that traffic can be sent to from any network namespace.
pub fn unicast_ip(text: &str) -> Result<IpAddr, String> {
    let ip = any_ip(text)?;
    if !is_routable_unicast(ip) {
        return Err(format!("{ip} is a loopback, link-local, multicast or unspecified address"));
    }
    Ok(ip)
}

/// Parses an endpoint of `default/kubernetes`. It may be an IPv4 link-local address, because the
/// edge platforms point that Service at their API proxy on the node.
pub fn api_server_ip(text: &str) -> Result<IpAddr, String> {
    match any_ip(text)? {
        IpAddr::V4(ip) if ip.is_link_local() => Ok(ip.into()),
        ip if ip.is_loopback() => Err(format!(
            "{ip} is a loopback address, which is never opened to pods; set --kubernetes-backend"
        )),
        _ => unicast_ip(text),
    }
}

fn any_ip(text: &str) -> Result<IpAddr, String> {
    ipv4_in_decimal(text)
        .map(IpAddr::V4)
        .or_else(|| text.parse::<Ipv6Addr>().ok().map(|ip| ip.to_canonical()))
        .ok_or_else(|| format!("{text:?} is not an IP address"))
}

/// Parses an IPv4 address that may have leading zeros. Old objects can have those, and Kubernetes
/// reads them as decimal rather than octal.
fn ipv4_in_decimal(text: &str) -> Option<Ipv4Addr> {
    let octet = |part: &str| part.parse().ok().filter(|_| !part.starts_with('+'));
    let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

pub fn port_number(number: i64) -> Result<u16, String> {
    let number = u16::try_from(number).ok().filter(|&number| number != 0);
    number.ok_or_else(|| "needs a number from 1 to 65535".into())
}

#[derive(Deserialize)]
pub struct PortFields<'a> {
    name: Option<&'a str>,
    protocol: Option<&'a str>,
    #[serde(rename = "appProtocol")]
    app_protocol: Option<&'a str>,
    pub port: Option<i64>,
}

impl PortFields<'_> {
    pub fn decode(&self, field: &str, report: &mut Problems) -> Option<Port> {
        let name = object_name(self.name.unwrap_or_default());
        let protocol = one_of(self.protocol, &Protocol::ALL.map(|known| (known.name(), known)));
        Some(Port {
            app_protocol: self.app_protocol.and_then(AppProtocol::read),
            name: report.check(format_args!("{field}.name"), name)?.into(),
            protocol: report.check(format_args!("{field}.protocol"), protocol)?,
            number: report
                .check(format_args!("{field}.port"), port_number(self.port.unwrap_or_default()))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn leading_zeros_are_decimal_and_mapped_addresses_are_ipv4() {
        for text in ["10.96.011.012", "010.096.11.12", "::ffff:10.96.11.12"] {
            assert_eq!(unicast_ip(text), Ok(IpAddr::from([10, 96, 11, 12])), "{text}");
        }
    }

    #[test]
    fn garbage_and_special_addresses_are_refused() {
        let garbage = ["", "10.96.1", "10.96.1.1.1", "10.96.1.256", "10.96.+1.1", "10.0.0.1/32"];
        let special = ["127.0.0.1", "::1", "0.0.0.0", "169.254.1.1", "fe80::1", "224.0.0.1"];
        for text in garbage.into_iter().chain(special) {
            assert!(unicast_ip(text).is_err(), "{text}");
        }
    }
}
