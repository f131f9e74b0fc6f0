//! The packet path: TC programs for the traffic that the socket hooks have not translated.
//!
//! `prefilter` lets most packets pass at once, and `parse` reads the headers of the rest. At
//! ingress, `tag` picks a backend and tags the packet, and nftables then sets up the DNAT that the
//! tag asks for. `flow_cache` forwards the packets of busy flows past the stack, `spread` hands the
//! packets for a pool's address to other nodes, and `health` feeds passive health. `lease` answers
//! ARP and neighbour discovery for floating IPs.

mod flow_cache;
mod health;
mod lease;
mod parse;
mod prefilter;
mod spread;
mod tag;

use aya_ebpf::{
    bindings::{TC_ACT_REDIRECT, TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use flow_cache::{
    Lookup,
    learn::{self, Marker},
    meter,
};
use lb_common::Tag;
use network_types::eth::EthHdr;
use parse::{Packet, parse};
use prefilter::FilterKey;
use spread::Outcome;

use crate::kernel::{self, Skb};

/// This return value leaves the packet to other tools' programs, and then to the stack.
const PASS: i32 = TC_ACT_UNSPEC;

#[derive(Clone, Copy, PartialEq)]
enum Hook {
    Ingress,
    Egress,
}

macro_rules! programs {
    ($($name:ident: $hook:ident, $link_header:expr;)+) => {$(
        #[classifier]
        pub fn $name(context: TcContext) -> i32 {
            run(Skb::new(&context), Hook::$hook, $link_header)
        }
    )+};
}

programs! {
    nearside_in: Ingress, EthHdr::LEN;
    nearside_out: Egress, EthHdr::LEN;
    nearside_in_ip: Ingress, 0;
    nearside_out_ip: Egress, 0;
}

#[inline(always)]
fn run(skb: Skb, hook: Hook, link_header: usize) -> i32 {
    // Any marker or tag is removed first. At ingress it may have been forged by the sender, and at
    // egress it has done its job.
    let marker = Marker::take(skb);
    if hook == Hook::Egress && marker == Marker::FORWARDED {
        return PASS;
    }
    if Tag::is_tag(skb.priority()) {
        skb.set_priority(0);
    }
    if hook == Hook::Ingress
        && link_header != 0
        && skb.protocol() != parse::IPV4
        && lease::answer(skb)
    {
        return TC_ACT_REDIRECT;
    }
    let may_be_ours = prefilter::may_be_ours(skb, hook, link_header);
    match hook {
        Hook::Ingress if may_be_ours => ingress(skb, link_header as u32),
        Hook::Egress if may_be_ours || marker.is_probe() => egress(skb, link_header as u32, marker),
        _ => PASS,
    }
}

#[inline(never)]
fn ingress(skb: Skb, link_header: u32) -> i32 {
    let packet = &mut Packet::default();
    if !parse(skb, link_header, packet) {
        return PASS;
    }
    if packet.is_error() {
        observe_error(packet);
    } else {
        match flow_cache::look_up(skb, packet) {
            Lookup::Unknown => {}
            Lookup::TakesTheStack => packet.is_known = true,
            Lookup::Dropped => return TC_ACT_SHOT,
            Lookup::Redirected => return TC_ACT_REDIRECT,
        }
        if !FilterKey::of(&packet.tuple.destination).may_be_frontend() {
            return PASS;
        }
    }
    kernel::untrack(packet);
    // A cached TCP connection is already served by this node, so it needs no placing. A cached UDP
    // flow must still renew its entry in `spread_memory`.
    if link_header != 0 && !(packet.is_known && packet.protocol() == parse::TCP) {
        match spread::place(skb, packet) {
            Outcome::Stays => {}
            Outcome::Tagged => return PASS,
            Outcome::Redirected => return TC_ACT_REDIRECT,
        }
    }
    if packet.is_error() {
        return PASS;
    }
    meter::count(packet);
    if packet.may_open_a_connection() {
        tag::choose(skb, packet);
    }
    PASS
}

/// Shows an ICMP error to passive health, and reverses its tuple, because an error about a reply
/// must reach the node that has sent that reply.
#[inline(never)]
fn observe_error(packet: &mut Packet) {
    health::observe_icmp_error(packet);
    packet.tuple = packet.tuple.reversed();
}

#[inline(never)]
fn egress(skb: Skb, link_header: u32, marker: Marker) -> i32 {
    let packet = &mut Packet::default();
    if !parse(skb, link_header, packet) {
        return PASS;
    }
    if packet.is_error() {
        health::observe_icmp_error(packet);
        return PASS;
    }
    // The reversed tuple is the one with which packets of the other direction arrive.
    packet.tuple = packet.tuple.reversed();
    if marker.is_probe() {
        learn::finish(skb, packet, marker);
    }
    if FilterKey::of(&packet.tuple.destination).may_be_frontend() {
        meter::count(packet);
        health::observe_reply(skb, packet);
    }
    PASS
}
