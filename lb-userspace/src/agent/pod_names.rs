//! Finds the names of this node's pods, for `nearside trace`.

use std::net::{IpAddr, Ipv6Addr};

use lb_common::Namespace;
use tokio::sync::watch;

use crate::{datapath::Map, source::cri::Names};

pub struct PodNames {
    by_address: watch::Receiver<Names>,
    namespaces: Box<dyn Map<u64, Namespace>>,
}

impl PodNames {
    pub fn new(
        by_address: watch::Receiver<Names>,
        namespaces: Box<dyn Map<u64, Namespace>>,
    ) -> Self {
        Self { by_address, namespaces }
    }

    /// The pod that has this address, as `namespace/name`.
    pub fn at(&self, ip: IpAddr) -> Option<String> {
        self.by_address.borrow().get(&ip).map(ToString::to_string)
    }

    /// The pod whose network namespace has this cookie.
    pub fn in_namespace(&self, cookie: u64) -> Option<String> {
        [true, false].into_iter().find_map(|is_ipv4| {
            let namespace = self.namespaces.get(&Namespace::key(cookie, is_ipv4)).ok()??;
            self.at(Ipv6Addr::from(namespace.source).to_canonical())
        })
    }
}
