//! Flows whose backend is not behind the stack's usual way: on another node, or the client itself.

use aya_ebpf::bindings::{BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_SUCCESS};
use lb_common::{Address, Event, state::FROM_HOST};
use network_types::eth::EthHdr;

use super::{
    DROP, INGRESS, PASS, Packet, Scratch,
    flow::{
        BACKEND, CLIENT, DIRECT, DIRECT_REPLY, DIRECT_REQUEST, FRONTEND, REPLY, REQUEST, SOURCE,
    },
    note,
    parse::{self, FIRST_FRAGMENT, LATER_FRAGMENT},
    reflect, rewrite, table,
};
use crate::{
    kernel::{Entries, Route, Skb},
    maps::{DEVICES, FRAGMENTS},
};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
/// Fits any route.
const SMALL: u32 = 256;

/// Tags that one hook leaves on a Service's packet for the next.
pub const TRANSLATED: u32 = 0x6e73;
pub const TURNED_ROUND: u32 = 0x6e74;
/// Translated, and to be turned round at the device that the host expects it from.
pub const HOMEWARD: u32 = 0x6e75;

/// Sets the new flow's source address if replies would not otherwise come back through this node.
#[inline(always)]
pub fn choose_source(skb: Skb, scratch: &mut Scratch, may_leave: bool) -> bool {
    let Scratch { packet, flow, route, .. } = scratch;
    let ends = &mut flow.ends;
    if may_leave {
        // Any length will do, as long as it fits.
        route.length = 1;
        if look_up(skb, packet, &ends[BACKEND], route)
            && let Some(device) = DEVICES.lookup(&route.device)
            && device.faces_pods == 0
        {
            ends[SOURCE].ip = *packet.source_on(device);
            scratch.is_routed = packet.outer.length <= SMALL;
            return true;
        }
        return false;
    }
    // A pod would answer itself directly, so it is given the frontend's address to answer to.
    ends[SOURCE].ip = ends[FRONTEND].ip;
    ends[CLIENT].ip_words() == ends[BACKEND].ip_words()
}

/// Gives the packet a direct role if it can go straight to its device: the stack's way would cross
/// a firewall that knows nothing of Services. False if it must be dropped.
#[inline(never)]
pub fn choose_way(skb: Skb, scratch: &mut Scratch) -> bool {
    let Scratch { packet, flow, route, role, is_routed, .. } = scratch;
    let outer = &packet.outer;
    route.length = match skb.gso_size() {
        0 => outer.length,
        segment => outer.transport - outer.network + u32::from(packet.header_length) + segment,
    } as u16;
    let (direct_role, destination, tag) = match *role {
        REQUEST => (DIRECT_REQUEST, &flow.ends[BACKEND], TRANSLATED),
        _ if flow.state & FROM_HOST != 0 => (DIRECT_REPLY, &flow.ends[FRONTEND], HOMEWARD),
        _ => (DIRECT_REPLY, &flow.ends[CLIENT], TRANSLATED),
    };
    // The stack gets what is too large or out of hops, since it can fragment and send errors.
    let is_direct = flow.roles & DIRECT == DIRECT
        && packet.key.source.scope == INGRESS
        && outer.hops_left > 1
        && (outer.fragment != LATER_FRAGMENT
            || FRAGMENTS
                .lookup(&packet.fragment_key)
                .is_some_and(|first| first.through_stack == 0))
        && (*is_routed || look_up(skb, packet, destination, route))
        && skb.set_tag(tag);
    if outer.fragment == FIRST_FRAGMENT {
        parse::expect_fragments(packet, !is_direct);
    }
    if is_direct {
        *role = direct_role;
    }
    is_direct || flow.roles != DIRECT || table::add_inner_keys(scratch)
}

/// The verdict on a packet that has been rewritten.
#[inline(never)]
pub fn send_on(skb: Skb, scratch: &Scratch) -> i32 {
    let outer = &scratch.packet.outer;
    if scratch.role == REPLY && scratch.flow.state & FROM_HOST != 0 {
        return reflect::turn_round(skb, outer.network != 0);
    }
    if scratch.role < DIRECT_REQUEST {
        return PASS;
    }
    // The redirect expects an Ethernet header, and replaces it.
    if rewrite::spend_hop(skb, outer) && (outer.network != 0 || skb.push_header(EthHdr::LEN as u32))
    {
        Skb::redirect(&scratch.route)
    } else {
        note(Event::RewriteFailed, &scratch.packet);
        DROP
    }
}

/// False if the destination is this node, has no route, or `route.length` does not fit the route.
#[inline(always)]
fn look_up(skb: Skb, packet: &Packet, destination: &Address, route: &mut Route) -> bool {
    let words = |address: &Address| match address.ip_words() {
        [.., last] if packet.outer.is_ipv4 => [last, 0, 0, 0],
        words => words,
    };
    route.family = if packet.outer.is_ipv4 { AF_INET } else { AF_INET6 };
    (route.device, route.tos) = (skb.ifindex(), 0);
    (route.source, route.destination) = (words(&packet.key.source), words(destination));
    matches!(skb.look_up(route) as u32, BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH)
}
