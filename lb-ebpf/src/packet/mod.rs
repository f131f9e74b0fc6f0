//! The packet path: TC programs for whatever the socket hooks did not see.
//!
//! A request's destination is rewritten as it enters the node and its source as it leaves, and a
//! reply's the other way round. So the stack, conntrack and network policy see one tuple. A packet
//! that skips the stack has both rewritten as it enters.

mod filter;
mod flow;
mod glance;
mod handover;
mod open;
mod parse;
mod reflect;
mod rewrite;
mod route;
mod state;
mod table;

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    macros::classifier,
    programs::TcContext,
};
use lb_common::{Event, Flow, MemberKey, News, Parcel, Tuple};
use network_types::eth::EthHdr;
use parse::{Headers, Packet};

use crate::{
    kernel::{Entries, Route, Skb},
    maps::SCRATCH,
    report,
};

/// Leaves the verdict to other tools' programs, and then to the stack.
const PASS: i32 = TC_ACT_UNSPEC;
const DROP: i32 = TC_ACT_SHOT;

const INGRESS: u8 = 0;
const EGRESS: u8 = 1;
const IPV4: u32 = 0x0800_u16.to_be() as u32;
const IPV6: u32 = 0x86dd_u16.to_be() as u32;

/// Working memory, which would not fit on the stack. TC programs do not nest on one CPU.
#[repr(C)]
pub struct Scratch {
    packet: Packet,
    /// A copy of the packet's flow, or the one being opened.
    flow: Flow,
    number: u32,
    role: u32,
    now: u32,
    /// When the best place to evict so far was last used.
    stalest: u32,
    /// The flow has been opened or has changed.
    is_news: bool,
    /// `route` already leads where this packet is going.
    is_routed: bool,
    parcel: Parcel,
    news: News,
    choice: MemberKey,
    route: Route,
    other_key: Tuple,
    edit: rewrite::Edit,
}

macro_rules! programs {
    ($($name:ident: $hook:ident, $link_header:expr;)+) => {$(
        #[classifier]
        pub fn $name(context: TcContext) -> i32 {
            let skb = Skb::new(&context);
            if $hook == EGRESS
                && let tag @ (route::TRANSLATED | route::HOMEWARD) = skb.tc_index()
            {
                skb.set_tag(0);
                return if tag == route::HOMEWARD { reflect::turn_round(skb, $link_header != 0) } else { PASS };
            }
            if glance::is_surely_not_ours(skb, $hook, $link_header) {
                return PASS;
            }
            let Some(scratch) = SCRATCH.lookup_mut(&0) else { return PASS };
            scratch.packet.outer.network = $link_header as u32;
            scratch.packet.key.source.scope = $hook;
            translate(skb, scratch)
        }
    )+};
}

programs! {
    nearside_in: INGRESS, EthHdr::LEN;
    nearside_out: EGRESS, EthHdr::LEN;
    nearside_in_ip: INGRESS, 0;
    nearside_out_ip: EGRESS, 0;
}

#[inline(never)]
fn translate(skb: Skb, scratch: &mut Scratch) -> i32 {
    if !parse::parse(skb, &mut scratch.packet) {
        return PASS;
    }
    scratch.now = crate::kernel::seconds_since_boot();
    (scratch.is_news, scratch.is_routed) = (false, false);
    if handover::is_on() && !handover::catch_up(scratch) {
        return DROP;
    }
    match open::find_or_open(skb, scratch) {
        Some(PASS) => return reflect::pass_or_turn_round(skb, scratch),
        Some(verdict) => return verdict,
        None => {}
    }
    if !scratch.packet.is_error() {
        state::note_packet(scratch);
    }
    if !route::choose_way(skb, scratch) {
        return DROP;
    }
    if scratch.is_news && handover::is_on() {
        handover::publish(scratch);
    }
    if !rewrite::rewrite(skb, scratch) {
        note(Event::RewriteFailed, &scratch.packet);
        return DROP;
    }
    route::send_on(skb, scratch)
}

/// Counts and traces what has befallen a packet.
#[inline(always)]
fn note(event: Event, packet: &Packet) {
    report::failure(event, &packet.key.source, &packet.key.destination);
}
