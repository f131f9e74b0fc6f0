//! Picks a backend for a packet that may open a connection, and passes the choice to nftables in a
//! tag.
//!
//! Nothing is rewritten, dropped or counted here. If conntrack already knows the packet's flow, the
//! NAT chains do not run and the tag has no effect.

use core::cell::Cell;

use aya_ebpf::maps::lpm_trie::Key;
use lb_common::{
    Address, Frontend, Ip, PickMethod, RangeKey, Scope, SetId, Tag, Verdict, hash_of_ip,
};

use super::{health, parse::Packet};
use crate::{
    kernel::{self, Entries, Shared, Skb},
    shared::{
        maps::{BACKEND_IDS, DEVICES, SOURCE_RANGES},
        picker::{Choice, Client, Pick, pick},
    },
};

pub const PACKET_HOST: u32 = 0;
const MAY_SKIP: u8 = Frontend::ONLY_OUTSIDE | Frontend::YIELDS_TO_HOST;

struct Sender<'a> {
    skb: Skb,
    address: &'a Address,
    /// The hash of the packet's tuple.
    flow: u32,
    is_outside: bool,
    is_by_affinity: Cell<bool>,
    /// The flags of the frontend that the picker has found.
    flags: Cell<u8>,
}

impl Client for Sender<'_> {
    #[inline(always)]
    fn identity(&self) -> Ip {
        self.address.ip
    }

    #[inline(always)]
    fn is_outside(&self) -> bool {
        self.is_outside
    }

    #[inline(always)]
    fn scope_at(&self, _: &Address) -> Scope {
        Scope::Inside
    }

    #[inline(always)]
    fn is_in_range(&self, set: &SetId, _: u8) -> bool {
        let client = RangeKey { set: *set, client: self.address.ip };
        SOURCE_RANGES.get(&Key::new(RangeKey::SET_BITS + 128, client)).is_some()
    }

    #[inline(always)]
    fn skips(&self, frontend: &Address, flags: u8) -> bool {
        self.flags.set(flags);
        let for_others =
            if self.is_outside { Frontend::ONLY_INSIDE } else { Frontend::ONLY_OUTSIDE };
        flags & for_others != 0
            || flags & Frontend::YIELDS_TO_HOST != 0 && self.skb.finds_a_listener(frontend)
    }

    /// TC remembers nothing, because conntrack keeps each flow on its backend.
    #[inline(always)]
    fn remembered(&self, _: &Address) -> Option<Shared<Address>> {
        None
    }

    /// The flow's hash is used, so that the picks for a flow's later packets, which conntrack
    /// ignores, mostly agree with the first pick.
    #[inline(always)]
    fn random_number(&self) -> u32 {
        self.flow
    }

    #[inline(always)]
    fn address_hash(&self, _: &Address) -> u32 {
        hash_of_ip(self.address.ip_words())
    }

    #[inline(always)]
    fn on_pick(&self, method: PickMethod, _: &Choice, _: Shared<Frontend>) {
        self.is_by_affinity.set(method == PickMethod::ByAffinity);
    }
}

/// Tags the packet with a backend or a verdict. If the packet is left without a tag, nftables gives
/// it the one backend that the agent has chosen for the frontend.
#[inline(never)]
pub fn choose(skb: Skb, packet: &Packet) {
    let Some(device) = DEVICES.lookup(&skb.ifindex()).map(Shared::get) else { return };
    // Frames for other hosts are skipped, except on a bridge port. There, even a frame for the
    // bridge itself looks like one for another host.
    if skb.pkt_type() != PACKET_HOST && device.is_bridge_port == 0 {
        return;
    }
    let sender = Sender {
        skb,
        address: &packet.tuple.source,
        flow: packet.tuple.flow_hash(kernel::seed()),
        is_outside: device.faces_pods == 0,
        is_by_affinity: Cell::new(false),
        flags: Cell::new(0),
    };
    let choice = &mut Choice::default();
    choice.frontend = packet.tuple.destination;
    let tag = match pick(choice, &sender) {
        // Without a verdict, nftables would decide again, and it knows less about the device.
        Pick::NoService if sender.flags.get() & MAY_SKIP != 0 => Tag::verdict(Verdict::NotDiverted),
        Pick::NoService => return,
        Pick::NoBackend => Tag::verdict(Verdict::NoBackend),
        Pick::NoLocalBackend => Tag::verdict(Verdict::NoLocalBackend),
        Pick::OutOfRange => Tag::verdict(Verdict::OutOfRange),
        Pick::Backend => {
            let Some(id) = BACKEND_IDS.lookup(&choice.backend).map(Shared::get) else { return };
            if !packet.is_known {
                health::on_pick(sender.flow, &choice.backend);
            }
            // With a Local policy all backends are on this node, so the client's address can be
            // kept without SNAT.
            let is_outside_set = choice.frontend.has_scope(Scope::Outside);
            let is_local_policy =
                is_outside_set && sender.flags.get() & Frontend::OUTSIDE_MAY_BE_REMOTE == 0;
            let is_hairpin = choice.backend.has_ip_of(sender.address);
            Tag::backend(id)
                .with(Tag::MASQUERADE, sender.is_outside && !is_local_policy || is_hairpin)
                .with(Tag::OUTSIDE_SET, is_outside_set)
                .with(Tag::BY_AFFINITY, sender.is_by_affinity.get())
        }
    };
    let is_only_outside = sender.flags.get() & Frontend::ONLY_OUTSIDE != 0;
    skb.set_priority(tag.with(Tag::ONLY_OUTSIDE, is_only_outside).0);
}
