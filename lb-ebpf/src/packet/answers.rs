//! Tells the witnesses how backends answer the packet path's clients.

use lb_common::{Address, Protocol, RecentPick, Tuple};

use super::parse::{ACK, Packet, RST, SYN, TCP};
use crate::{
    kernel::{self, Entries, Shared, Skb},
    maps::{RECENT_PICK_SLOTS, RECENT_PICKS},
    witness,
};

#[inline(always)]
fn slot(flow: u32) -> Option<Shared<RecentPick>> {
    RECENT_PICKS.lookup(&(flow % RECENT_PICK_SLOTS as u32)).filter(|_| kernel::watches_backends())
}

/// `flow` is the digest of the request's tuple.
#[inline(never)]
pub fn expect(flow: u32, backend: &Address) {
    if backend.has_protocol(Protocol::Tcp) {
        witness::dialling(backend);
    }
    // Nothing here sees an SCTP answer.
    if !backend.has_protocol(Protocol::Sctp)
        && let Some(slot) = slot(flow)
    {
        witness::asking(backend);
        slot.set(&RecentPick { flow, witness: witness::tag_of(backend) });
    }
}

#[inline(always)]
fn picked_for(request: &Tuple) -> Option<u32> {
    let flow = request.digest(kernel::seed());
    let pick = slot(flow)?.get();
    (pick.flow == flow).then_some(pick.witness)
}

/// For a reply that leaves under the frontend's address. The packet has the request's tuple.
#[inline(always)]
pub fn note_reply(skb: Skb, packet: &Packet) {
    let may_tell = match packet.protocol() {
        TCP => packet.flags & (SYN | RST) != 0,
        // A forwarded datagram has been seen at ingress, under its backend's own address.
        _ => skb.ingress_ifindex() == 0,
    };
    if may_tell {
        note_answer(packet);
    }
}

#[inline(never)]
fn note_answer(packet: &Packet) {
    let Some(tag) = picked_for(&packet.tuple) else { return };
    match packet.protocol() {
        TCP => note_segment(tag, packet.flags & (SYN | RST | ACK)),
        _ => witness::answered(tag),
    }
}

#[inline(always)]
pub fn note_segment(tag: u32, flags: u8) {
    if flags == SYN | ACK {
        witness::answered(tag);
    } else if flags == RST | ACK {
        witness::hung_up(tag, true);
    }
}

/// The packet has the tuple that the error quotes, which names the backend or its frontend.
#[inline(never)]
pub fn note_error(packet: &Packet) {
    let tag = picked_for(&packet.tuple);
    witness::unreachable(tag.unwrap_or(witness::tag_of(&packet.tuple.destination)));
}
