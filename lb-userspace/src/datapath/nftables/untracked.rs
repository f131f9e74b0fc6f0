//! A temporary table that hides some flows' requests from conntrack during an upgrade from release
//! 0.1.0.

use std::io;

use lb_common::Tuple;

use super::{
    batch::Batch,
    fields::Family,
    rule::Rule,
    ruleset::{Chain, Hook},
    sets::{Encoded, Extra, Set, Words},
};
use crate::network::netlink::Socket;

const TABLE: &str = "nearside_upgrade";
const BEFORE_CONNTRACK: i32 = -300;

pub struct Untracked;

impl Untracked {
    /// Adds the tuples to the table, and creates the table if necessary.
    pub fn add(tuples: impl Iterator<Item = Tuple>) -> io::Result<()> {
        let (mut batch, set) = (Batch::new(TABLE), Set::Untracked);
        batch.add_table();
        batch.delete(libc::NFT_MSG_DELRULE, |_| {});
        Family::BOTH.into_iter().for_each(|family| batch.add_set(set, family));
        batch.add_elements(tuples.map(|Tuple { source, destination }| {
            let key = Words::of(&destination).ip_and_port(&source);
            Encoded { set, family: Family::of(source.ip_addr()), key, extra: Extra::None }
        }));
        let hook =
            Hook { kind: "filter", number: libc::NF_INET_PRE_ROUTING, priority: BEFORE_CONNTRACK };
        let rules =
            Family::BOTH.map(|family| Rule::of(family).found_in(set).leave_untracked()).into();
        batch.add_chains(&[Chain { name: "prerouting".into(), hook: Some(hook), rules }]);
        batch.commit(&Socket::netfilter(0)?)
    }

    pub fn remove() -> io::Result<()> {
        super::remove_table(TABLE)
    }
}
