//! The addresses that this node could hold for its pool. Their frontends serve outside clients from
//! this node's own endpoints, since the pool spreads those clients over its nodes.

use std::{collections::BTreeSet, net::IpAddr};

use lb_common::Address;

use super::{State, dirty::Marks};

impl State {
    pub fn is_announced(&self, ip: IpAddr) -> bool {
        self.announced.contains(&ip)
    }

    pub fn set_announced(&mut self, ips: BTreeSet<IpAddr>, dirty: &mut BTreeSet<Address>) {
        let old = std::mem::replace(&mut self.announced, ips);
        let mut marks = Marks::new(dirty);
        old.symmetric_difference(&self.announced).for_each(|&ip| marks.address(self, ip));
    }
}
