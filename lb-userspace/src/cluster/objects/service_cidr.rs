//! The ranges that the cluster takes its ClusterIPs from.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Name;

/// One ServiceCIDR object, with a range for each address family.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ServiceCidr {
    pub name: Name,
    pub ranges: Box<[IpNet]>,
}
