//! The packet path: TC programs for whatever the socket hooks did not see.
//!
//! A request's destination is rewritten as it enters the node and its source as it leaves, and a
//! reply's the other way round. So the stack, conntrack and network policy see one tuple. A packet
//! that skips the stack has both rewritten as it enters.

mod flow;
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
use lb_common::{BYPASS_PRIORITY, Event, Flow, MemberKey, News, Parcel, Tuple, filter_bit};
use network_types::{eth::EthHdr, ip::Ipv4Hdr, ip::Ipv6Hdr};
use parse::{ACK, Headers, Packet, RST, SYN};

use crate::{
    kernel::{Entries, Route, Skb},
    maps::SCRATCH,
    pick::may_be_frontend,
    report, witness,
};

/// Leaves the verdict to other tools' programs, and then to the stack.
const PASS: i32 = TC_ACT_UNSPEC;
const DROP: i32 = TC_ACT_SHOT;

const INGRESS: u8 = 0;
const EGRESS: u8 = 1;
const TCP_FLAGS: usize = 13;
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
            if is_surely_not_ours(skb, $link_header) {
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

/// Decides for plain TCP and UDP without a helper call or a hash lookup.
#[inline(always)]
fn is_surely_not_ours(skb: Skb, offset: usize) -> bool {
    // A tagged packet is seen again, untagged, on its VLAN device.
    if skb.vlan_present() != 0 {
        return true;
    }
    let word = u32::from_ne_bytes;
    let (protocol, source, destination, ports, transport) = match skb.protocol() {
        IPV4 => match skb.peek::<WithPorts<Ipv4Hdr>>(offset) {
            Some(WithPorts(ip, ports)) if ip.vihl == 0x45 && parse::fragment_bits(ip) == 0 => {
                (ip.proto, word(ip.src_addr), word(ip.dst_addr), ports, offset + Ipv4Hdr::LEN)
            }
            _ => return false,
        },
        IPV6 => match skb.peek::<WithPorts<Ipv6Hdr>>(offset) {
            Some(WithPorts(ip, ports)) => {
                let last = |&[.., a, b, c, d]: &[u8; 16]| word([a, b, c, d]);
                (ip.next_hdr, last(&ip.src_addr), last(&ip.dst_addr), ports, offset + Ipv6Hdr::LEN)
            }
            None => return false,
        },
        _ => return true,
    };
    let [source_port, destination_port] = ports.map(u16::from_be_bytes);
    let (source, destination) =
        (filter_bit(source, source_port), filter_bit(destination, destination_port));
    // No hook sees a handshake, or what a UDP socket does after its `connect`.
    let (is_request, is_answer) = match protocol {
        parse::TCP => {
            let flags =
                skb.peek::<u8>(transport + TCP_FLAGS).map_or(0, |flags| flags & (SYN | RST | ACK));
            if flags == RST | ACK {
                witness::hung_up(witness::tag(source, protocol), true);
            }
            (flags == SYN, flags == SYN | ACK)
        }
        parse::UDP => (true, true),
        _ => return false,
    };
    if is_answer {
        witness::answered(witness::tag(source, protocol));
    }
    // The agent's probes must not raise the suspicion that they are to settle.
    if is_request && skb.priority() != BYPASS_PRIORITY {
        witness::asked(witness::tag(destination, protocol));
    }
    !may_be_ours(source, destination)
}

#[repr(C)]
struct WithPorts<T>(T, [[u8; 2]; 2]);

#[inline(always)]
fn may_be_ours(source: u32, destination: u32) -> bool {
    may_be_frontend(destination) || table::involves(source) || table::involves(destination)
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
