//! The ranges that the cluster takes its ClusterIPs from.

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Name, State};

/// With its field names, it is a part of the snapshot's format.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub struct ServiceCidr {
    pub name: Name,
    pub ranges: Box<[IpNet]>,
}

impl State {
    /// The ranges of all ServiceCIDRs, in order and merged so that none overlaps another.
    pub fn service_ranges(&self) -> Vec<IpNet> {
        let ranges = self.service_cidrs.values().flat_map(|cidr| cidr.ranges.iter().copied());
        IpNet::aggregate(&ranges.collect())
    }
}
