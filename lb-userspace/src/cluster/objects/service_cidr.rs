//! The ranges that the cluster takes its ClusterIPs from.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Name;

/// With its field names, it is a part of the snapshot's format.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ServiceCidr {
    pub name: Name,
    pub ranges: Box<[IpNet]>,
}
