//! Tells passive health how backends reply to the clients of the packet path.

use lb_common::{Address, Protocol, RecentPick, Tuple};

use super::parse::{ACK, Packet, RST, SYN, Shape, TCP};
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::{
        maps::{RECENT_PICK_SLOTS, RECENT_PICKS},
        passive_health,
    },
};

#[inline(always)]
fn slot(flow: u32) -> Option<Shared<RecentPick>> {
    RECENT_PICKS.lookup(&(flow % RECENT_PICK_SLOTS as u32)).filter(|_| kernel::watches_backends())
}

/// Records that a request is going to `backend`. `flow` is the hash of the request's tuple.
#[inline(never)]
pub fn on_pick(flow: u32, backend: &Address) {
    if backend.has_protocol(Protocol::Tcp) {
        passive_health::on_connect(backend);
    }
    // SCTP backends are not watched, because no program here recognises an SCTP reply.
    if !backend.has_protocol(Protocol::Sctp)
        && let Some(slot) = slot(flow)
    {
        passive_health::on_request(backend);
        slot.set(&RecentPick { flow, watch_tag: passive_health::tag_of(backend) });
    }
}

#[inline(always)]
fn picked_for(request: &Tuple) -> Option<u32> {
    let flow = request.flow_hash(kernel::seed());
    let pick = slot(flow)?.get();
    (pick.flow == flow).then_some(pick.watch_tag)
}

/// Observes an outgoing reply whose source is the frontend, after reverse NAT. The caller has
/// reversed the packet's tuple, so that it matches the request.
#[inline(always)]
pub fn observe_reply(skb: Skb, packet: &Packet) {
    let is_informative = match packet.protocol() {
        TCP => packet.flags & (SYN | RST) != 0,
        // Only the node's own datagrams count here. Ingress has already seen a forwarded one, with
        // its backend's address.
        _ => skb.ingress_ifindex() == 0,
    };
    if is_informative {
        match_reply_to_pick(packet);
    }
}

#[inline(never)]
fn match_reply_to_pick(packet: &Packet) {
    let Some(tag) = picked_for(&packet.tuple) else { return };
    match packet.protocol() {
        TCP => observe_segment(tag, packet.flags & (SYN | RST | ACK)),
        _ => passive_health::on_reply(tag),
    }
}

#[inline(always)]
pub fn observe_segment(tag: u32, flags: u8) {
    if flags == SYN | ACK {
        passive_health::on_reply(tag);
    } else if flags == RST | ACK {
        passive_health::on_close(tag, true);
    }
}

/// Observes an ICMP error. The packet's tuple is the one that the error quotes, so its destination
/// is either the backend or the frontend.
#[inline(never)]
pub fn observe_icmp_error(packet: &Packet) {
    if packet.shape != Shape::Unreachable {
        return;
    }
    let tag = picked_for(&packet.tuple);
    passive_health::on_icmp_error(tag.unwrap_or(passive_health::tag_of(&packet.tuple.destination)));
}
