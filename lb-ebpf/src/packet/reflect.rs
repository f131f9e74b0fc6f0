//! The host's own SCTP, which passes no socket hook and is first seen as it leaves.
//!
//! Its request is turned round, and so enters the node as an outside client's does. The stack takes
//! no packet from its own address, so the frontend's stands in, and replies leave by the same device.

use lb_common::Address;

use super::{DROP, EGRESS, INGRESS, PASS, Scratch, parse::SCTP, route::TURNED_ROUND};
use crate::{
    kernel::{Entries, Skb},
    maps::{FLOW_INDEX, FRONTENDS},
};

/// The verdict on a packet that belongs to no flow at this hook.
#[inline(never)]
pub fn pass_or_turn_round(skb: Skb, scratch: &mut Scratch) -> i32 {
    let key = &mut scratch.packet.key;
    let Address { protocol, scope, .. } = key.source;
    if protocol != SCTP || scope != EGRESS || skb.ingress_ifindex() != 0 {
        return PASS;
    }
    key.source.scope = INGRESS;
    let is_ours = FRONTENDS.lookup(&key.destination).is_some()
        || FLOW_INDEX.lookup(key).is_some_and(|entry| entry % 8 == 0);
    if is_ours && skb.set_tag(TURNED_ROUND) {
        turn_round(skb, scratch.packet.outer.network != 0)
    } else {
        PASS
    }
}

#[inline(always)]
pub fn turn_round(skb: Skb, is_ethernet: bool) -> i32 {
    let mut addresses = [[0_u16; 3]; 2];
    let is_addressed_to_us = !is_ethernet
        || skb.load(0, &mut addresses) && skb.store(0, &[addresses[1], addresses[0]], 0);
    if is_addressed_to_us { skb.redirect_to_ingress() } else { DROP }
}
