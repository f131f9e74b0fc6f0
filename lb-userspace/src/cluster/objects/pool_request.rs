//! What a LoadBalancer Service asks of each pool's addresses, and what its status records of them.

use std::net::IpAddr;

use lb_common::Protocol;
use serde::{Deserialize, Serialize};

/// The host names in a status end in this. RFC 2606 reserves `.invalid`, so they never resolve.
const DOMAIN: &str = ".pool.nearside.invalid";

/// A Service's request for pool addresses. Every LoadBalancer Service has one, unless its class is
/// another balancer's.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct PoolRequest {
    /// A Service without the class is served only with `--default-load-balancer`.
    pub has_class: bool,
    /// The addresses that the Service insists on, at most one of each family, or else what is wrong
    /// with them. With none, any address of the pool will do.
    pub addresses: Result<Box<[IpAddr]>, Box<str>>,
    pub recorded: Recorded,
    /// The Service's UID. The controller sends it with each write, so that it never writes to a
    /// later Service of the same name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<Box<str>>,
}

impl PoolRequest {
    pub const CLASS: &str = "nearside/pool";
}

/// The contents of `status.loadBalancer`.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Recorded {
    pub places: Vec<Place>,
    /// The ports that the Service had when it got those places, sorted. They are empty if another
    /// balancer wrote the status.
    pub ports: Vec<(u16, Protocol)>,
}

impl Recorded {
    /// A status lists no more addresses of one family than this.
    pub const MAX_LISTED: usize = 8;
}

/// Where a Service is served, in one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Place {
    /// At this address, in the pools that have it.
    Address(IpAddr),
    /// At the address with this index in each pool's list.
    Position { is_ipv4: bool, index: u8 },
}

impl Place {
    /// Encodes the place as a host name, which kube-proxy and its replacements ignore. Positions
    /// count from one.
    pub fn host_name(self) -> String {
        let label = match self {
            Self::Position { is_ipv4, index } => {
                format!("ipv{}-address-{}", if is_ipv4 { 4 } else { 6 }, usize::from(index) + 1)
            }
            Self::Address(IpAddr::V4(ip)) => ip.to_string().replace('.', "-"),
            Self::Address(IpAddr::V6(ip)) => ip.segments().map(|s| format!("{s:x}")).join("-"),
        };
        label + DOMAIN
    }

    pub fn from_host_name(name: &str) -> Option<Self> {
        let label = name.strip_suffix(DOMAIN)?;
        let Some((family, number)) = label.split_once("-address-") else {
            let ip = [".", ":"].into_iter().find_map(|sign| label.replace('-', sign).parse().ok());
            return ip.map(Self::Address);
        };
        let index = number.parse::<usize>().ok()?.checked_sub(1)?.try_into().ok()?;
        let is_ipv4 = family == "ipv4";
        (is_ipv4 || family == "ipv6").then_some(Self::Position { is_ipv4, index })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_is_read_back_from_its_host_name() {
        for (place, label) in [
            (Place::Position { is_ipv4: true, index: 0 }, "ipv4-address-1"),
            (Place::Position { is_ipv4: false, index: 255 }, "ipv6-address-256"),
            (Place::Address([10, 0, 0, 240].into()), "10-0-0-240"),
            (Place::Address("fd00::f0".parse().unwrap()), "fd00-0-0-0-0-0-0-f0"),
        ] {
            assert_eq!(place.host_name(), format!("{label}{DOMAIN}"));
            assert_eq!(Place::from_host_name(&place.host_name()), Some(place));
        }
        for label in ["ipv4-address-0", "ipv4-address-257", "foo-address-1", "10-0-0", ""] {
            assert_eq!(Place::from_host_name(&format!("{label}{DOMAIN}")), None);
        }
    }
}
