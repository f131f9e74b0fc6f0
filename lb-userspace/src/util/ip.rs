//! Classifies IP addresses.

use std::net::IpAddr;

/// Whether the address means the same single host in every network namespace and on every link.
///
/// Kubernetes allows no other address in an EndpointSlice. A loopback one would lead a client to
/// itself, and a cloud's metadata service has a link-local one.
pub fn is_routable_unicast(ip: IpAddr) -> bool {
    let ip = ip.to_canonical();
    let is_link_only = match ip {
        IpAddr::V4(ip) => ip.is_link_local() || ip.is_broadcast(),
        IpAddr::V6(ip) => ip.is_unicast_link_local(),
    };
    !(is_link_only || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}
