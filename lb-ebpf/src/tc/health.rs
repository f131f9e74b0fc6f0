//! Tells passive health how backends reply, as far as TC can see it.

use lb_common::{Address, BYPASS_PRIORITY, Protocol, RecentPick, Tuple, WatchSlot};

use super::parse::{ACK, Packet, RST, SYN, Shape, TCP, Tcp};
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::{
        maps::{RECENT_PICK_SLOTS, RECENT_PICKS},
        passive_health::{self, Status},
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
        passive_health::on_connect(backend, passive_health::FORWARDED);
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
        TCP => observe_segment(tag, packet.flags & (SYN | RST | ACK), packet.sequence),
        _ => passive_health::on_reply(tag),
    }
}

#[inline(always)]
fn observe_segment(tag: u32, flags: u8, sequence: u32) {
    if flags == SYN | ACK {
        passive_health::on_reply(tag);
    } else if flags == RST | ACK && sequence == 0 {
        // Only the reset that answers a SYN has the sequence number zero (RFC 9293, 3.10.7.1). Any
        // other reset ends an open connection, and says nothing about one that is just being
        // opened.
        passive_health::on_close(WatchSlot::short_tag(tag), true, None);
    }
}

/// Observes a reset, whose source may be a backend. `transport` is the offset of its header.
#[inline(never)]
pub fn observe_reset(skb: Skb, source_tag: u32, transport: u32) {
    let tcp = &mut Tcp::default();
    if skb.load(transport, tcp) {
        observe_segment(source_tag, RST | ACK, tcp.sequence);
    }
}

/// Observes a TCP segment with the PSH flag, which ends a write. Either of its ends may be a
/// backend, and `transport` is the offset of its header.
#[inline(never)]
pub fn observe_data(skb: Skb, source_tag: u32, destination_tag: u32, transport: u32) {
    passive_health::on_data_from(source_tag, || http_status(skb, transport));
    if skb.priority() != BYPASS_PRIORITY {
        passive_health::on_data_to(destination_tag);
    }
}

/// Reads the status of data that starts like `HTTP/1.1 503`.
#[inline(never)]
fn http_status(skb: Skb, transport: u32) -> Status {
    let (tcp, words) = (&mut Tcp::default(), &mut [0_u32; 3]);
    let is_http = skb.load(transport, tcp)
        && skb.load(transport + u32::from(tcp.header_length >> 4) * 4, words)
        && words[0] == u32::from_ne_bytes(*b"HTTP");
    match &words[2].to_ne_bytes() {
        b" 503" if is_http => Status::Unavailable,
        [b' ', b'5', ..] if is_http => Status::ServerError,
        _ => Status::Other,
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
