//! Decides whether a packet continues a flow, opens one, or is none of our business.

use aya_ebpf::maps::lpm_trie::Key;
use lb_common::{
    Address, Decision, Event, Frontend, Ip, RangeKey, SetId,
    state::{CLASHED, FROM_HOST},
};

use super::{
    DROP, INGRESS, PASS, Scratch,
    flow::{
        self, BACKEND, CLIENT, DIRECT, FRONTEND, GUARD, INNER, NEW_DESTINATION, NEW_SOURCE,
        REQUEST, SOURCE, SOURCE_STAGE,
    },
    handover, note,
    parse::{LATER_FRAGMENT, UDP},
    route::{self, TURNED_ROUND},
    state, table,
};
use crate::{
    kernel::{Entries, Skb},
    maps::{DEVICES, SOURCE_RANGES},
    pick::{Client, Pick, pick},
    report::Origin,
    witness,
};

const PACKET_HOST: u32 = 0;

struct Sender<'a> {
    address: &'a Address,
    is_outside: bool,
    backend: Option<&'a Address>,
}

impl Origin for Sender<'_> {
    #[inline(always)]
    fn introduce(&self, decision: &mut Decision) {
        self.address.introduce(decision);
    }
}

impl Client for Sender<'_> {
    #[inline(always)]
    fn identity(&self) -> Ip {
        self.address.ip
    }

    #[inline(always)]
    fn remembered(&self, _: &Address) -> Option<&Address> {
        self.backend
    }

    #[inline(always)]
    fn is_outside(&self) -> bool {
        self.is_outside
    }

    #[inline(always)]
    fn is_in_range(&self, set: &SetId, _: &Frontend) -> bool {
        let client = RangeKey { set: *set, client: self.address.ip };
        SOURCE_RANGES.get(&Key::new(RangeKey::SET_BITS + 128, client)).is_some()
    }
}

/// What to do about the flow that a packet's tuple has led to.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Follow,
    Pass,
    Drop,
    Forget,
    /// Open the flow in the scratch.
    Open,
    /// Forget the one that was found first.
    Replace,
}

/// Leaves the flow to follow in the scratch, or returns a verdict.
#[inline(always)]
pub fn find_or_open(skb: Skb, scratch: &mut Scratch) -> Option<i32> {
    let step = core::hint::black_box(decide(skb, scratch));
    match step {
        Step::Follow => return None,
        Step::Pass => return Some(PASS),
        Step::Drop => return Some(DROP),
        Step::Open if !table::choose_place(scratch) => return Some(DROP),
        Step::Forget => handover::publish_as_forgotten(scratch),
        Step::Open | Step::Replace => {}
    }
    let Some(place) = table::clear(scratch) else {
        note(Event::Contended, &scratch.packet);
        return Some(DROP);
    };
    let verdict = match step {
        Step::Forget => Some(PASS),
        _ => (!table::open(scratch, place)).then_some(DROP),
    };
    table::release(place);
    verdict
}

#[inline(never)]
fn decide(skb: Skb, scratch: &mut Scratch) -> Step {
    let found = flow::find(scratch);
    if found && state::notice_clash(scratch) {
        return Step::Pass;
    }
    let Scratch { packet, flow, role, now, .. } = scratch;
    let is_live = found && !flow.is_expired(*now);
    let is_udp = packet.key.source.protocol == UDP;
    let can_open = !packet.is_error()
        && packet.outer.fragment != LATER_FRAGMENT
        && (is_udp || packet.is_bare_syn());

    if is_live && *role % 3 == GUARD {
        return match (can_open, state::is_over(flow, *now)) {
            (true, false) => move_aside(scratch),
            // An older connection has this tuple, and ours has not come about.
            (false, false) if packet.flags != 0 && !flow.is_established() => Step::Forget,
            (false, _) => Step::Pass,
            (true, true) => Step::Forget,
        };
    }
    let is_moved_aside = flow::is_moved_aside(&flow.ends);
    // The port that it was given last time may be another's by now.
    if found && can_open && is_moved_aside && *role % 3 == REQUEST && state::is_over(flow, *now) {
        move_aside(scratch);
        return Step::Replace;
    }
    let is_service_request = *role == REQUEST && !is_moved_aside;
    // A datagram or a SYN keeps its flow's backend only while that is in use.
    if is_live && !(can_open && is_service_request) {
        return Step::Follow;
    }
    if !can_open || packet.key.source.scope != INGRESS {
        return if found { Step::Forget } else { Step::Pass };
    }
    let is_continued = is_live && !state::is_over(flow, *now);
    let has_clashed = is_live && flow.state & CLASHED != 0;
    let step = choose_backend(skb, scratch, is_continued);
    if step == Step::Open && has_clashed {
        scratch.flow.ends[INNER].port = table::random_port();
    }
    match (step, found) {
        (Step::Open, true) => Step::Replace,
        (Step::Pass, true) => Step::Forget,
        (step, _) => step,
    }
}

/// A flow that is no Service's has the tuple that one of ours was given, and gets another port.
#[inline(always)]
fn move_aside(scratch: &mut Scratch) -> Step {
    let (mut client, server) = (scratch.packet.key.source, &scratch.packet.key.destination);
    client.scope = 0;
    scratch.flow.ends = [client, *server, client, *server, client];
    scratch.flow.state = 0;
    (scratch.flow.roles, scratch.role) = if scratch.role < SOURCE_STAGE {
        (NEW_DESTINATION, REQUEST)
    } else {
        (NEW_SOURCE, SOURCE_STAGE)
    };
    Step::Open
}

#[inline(always)]
fn choose_backend(skb: Skb, scratch: &mut Scratch, is_continued: bool) -> Step {
    let Some(device) = DEVICES.lookup(&skb.ifindex()) else { return Step::Pass };
    // A bridge's port cannot tell a frame for the bridge from one for another host.
    if skb.pkt_type() != PACKET_HOST && device.is_bridge_port == 0 {
        return Step::Pass;
    }
    let Scratch { packet, flow, choice, .. } = scratch;
    let sender = Sender {
        address: &packet.key.source,
        is_outside: device.faces_pods == 0 && skb.tc_index() != TURNED_ROUND,
        backend: is_continued.then_some(&flow.ends[BACKEND]),
    };
    choice.set.frontend = packet.key.destination;
    match pick(choice, &sender) {
        Pick::Backend => witness::asking(&choice.backend),
        Pick::NoService => return Step::Pass,
        Pick::OutOfRange => {
            note(Event::SourceRange, packet);
            return Step::Drop;
        }
        Pick::NoLocalBackend => {
            note(Event::DroppedNoLocalBackend, packet);
            return Step::Drop;
        }
        // Nothing listens on port 0, so this node's stack refuses as the protocol has it.
        Pick::NoBackend => {
            note(Event::NoBackend, packet);
            let ip = *packet.source_on(device);
            choice.backend = Address { ip, port: 0, ..packet.key.destination };
        }
    }
    if is_continued && choice.backend.same(&flow.ends[BACKEND]) {
        return Step::Follow;
    }
    lay_out_flow(skb, scratch, device.faces_pods == 0);
    Step::Open
}

/// Out of line, since `decide` lies on the deepest chain of calls, which has 512 bytes of stack in all.
#[inline(never)]
fn lay_out_flow(skb: Skb, scratch: &mut Scratch, is_from_an_uplink: bool) {
    let Scratch { packet, flow, choice, .. } = scratch;
    flow.ends[CLIENT] = packet.key.source;
    flow.ends[FRONTEND] = packet.key.destination;
    flow.ends[INNER] = packet.key.source;
    flow.ends[BACKEND] = choice.backend;
    flow.ends[SOURCE] = packet.key.source;
    flow.state = 0;
    if skb.tc_index() == TURNED_ROUND {
        (flow.ends[INNER].ip, flow.state) = (packet.key.destination.ip, FROM_HOST);
    }
    scratch.role = REQUEST;
    // A Local policy's set is all on this node, and keeps the client's address.
    let may_leave = is_from_an_uplink && choice.set.frontend.scope == Address::INSIDE;
    scratch.flow.roles =
        if route::choose_source(skb, scratch, may_leave) { DIRECT } else { NEW_DESTINATION };
}
