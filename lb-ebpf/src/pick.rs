//! The backend picker. The agent has applied locality and policy, so all backends are equal here.

use aya_ebpf::{bindings::BPF_ANY, maps::lpm_trie::Key};
use lb_common::{
    Address, Affinity, AffinityKey, Decision, Frontend, Ip, MemberKey, Sealed, SetId, SlotKey,
};

use crate::{
    kernel::{self, Entries},
    maps::{AFFINITY, BACKENDS, FRONTEND_FILTER, FRONTENDS, MEMBER_SPILL, MEMBERS},
    report::{self, Origin},
};

#[derive(Clone, Copy, PartialEq)]
pub enum Pick {
    NoService,
    NoBackend,
    /// A Local policy has left no backend, though other nodes have some.
    NoLocalBackend,
    OutOfRange,
    Backend,
}

pub trait Client: Origin {
    /// What ClientIP affinity goes by.
    fn identity(&self) -> Ip;

    /// The backend that this client's flow has used so far. It is kept if it is still in use.
    fn remembered(&self, frontend: &Address) -> Option<&Address>;

    fn is_outside(&self) -> bool;

    /// Asked only of a frontend that has source ranges.
    fn is_in_range(&self, set: &SetId, frontend: &Frontend) -> bool;
}

#[inline(always)]
pub fn frontend_filter_has(bit: u32) -> bool {
    FRONTEND_FILTER.lookup(&(bit / 64)).is_some_and(|word| word >> (bit % 64) & 1 != 0)
}

/// The coarser of the filter's two answers, which stays in the processor's cache.
#[inline(always)]
pub fn may_be_near_a_frontend(address: &Address) -> bool {
    frontend_filter_has(address.block_bit())
}

/// Fills in `choice.backend` for `choice.set.frontend`.
///
/// Addresses are passed by reference throughout: by value, they overflow the 512-byte stack.
#[inline(always)]
pub fn pick(choice: &mut MemberKey, client: &impl Client) -> Pick {
    if !may_be_near_a_frontend(&choice.set.frontend) {
        return Pick::NoService;
    }
    // A lookup that races with the replacement of its entry can miss it or read it torn, so only
    // a second failure is believed.
    match attempt(choice, client) {
        Pick::Backend => Pick::Backend,
        _ if !frontend_filter_has(choice.set.frontend.filter_bit()) => Pick::NoService,
        _ => attempt(choice, client),
    }
}

#[inline(never)]
fn attempt(choice: &mut MemberKey, client: &impl Client) -> Pick {
    choice.set.frontend.scope = Address::INSIDE;
    let Some(mut frontend) = FRONTENDS.lookup_mut(&choice.set.frontend) else {
        return Pick::NoService;
    };
    choice.set.generation = frontend.generation;
    if frontend.ranges != 0 && !client.is_in_range(&choice.set, frontend) {
        return Pick::OutOfRange;
    }
    if frontend.flags & (Frontend::HAS_OUTSIDE | Frontend::ONLY_INSIDE) != 0 && client.is_outside()
    {
        if frontend.flags & Frontend::ONLY_INSIDE != 0 {
            return Pick::NoService;
        }
        choice.set.frontend.scope = Address::OUTSIDE;
        let Some(outside) = FRONTENDS.lookup_mut(&choice.set.frontend) else {
            return Pick::NoLocalBackend;
        };
        frontend = outside;
        choice.set.generation = frontend.generation;
    }
    let way = match client.remembered(&choice.set.frontend) {
        Some(backend) if take_if_member(choice, backend) => return Pick::Backend,
        _ if frontend.affinity_seconds != 0 => by_affinity(choice, frontend, client),
        _ => at_random(choice, frontend).then_some(Decision::AT_RANDOM),
    };
    match way {
        Some(way) => {
            kernel::increment(&mut frontend.connections);
            report::trace(way, client, &choice.set.frontend, &choice.backend);
            Pick::Backend
        }
        None if frontend.flags & Frontend::ONLY_ELSEWHERE != 0 => Pick::NoLocalBackend,
        None => Pick::NoBackend,
    }
}

/// Checks a copy, so it does not matter if the entry that `backend` lies in is reused meanwhile.
#[inline(always)]
fn take_if_member(choice: &mut MemberKey, backend: &Address) -> bool {
    choice.backend = *backend;
    MEMBERS.lookup(choice).is_some() || has_spilled(choice)
}

#[inline(never)]
fn has_spilled(member: &MemberKey) -> bool {
    MEMBER_SPILL.get(&Key::new(MemberKey::BITS, *member)).is_some()
}

#[inline(always)]
fn at_random(choice: &mut MemberKey, frontend: &Frontend) -> bool {
    let Some(slot) = kernel::random().checked_rem(frontend.count) else { return false };
    if let Some(first) = frontend.first.get(slot as usize) {
        choice.backend = first.backend;
        return first.seal == Sealed::seal(&choice.set.frontend, &choice.backend);
    }
    let backend = BACKENDS.lookup(&SlotKey { set: choice.set, slot });
    backend.map(|backend| choice.backend = *backend).is_some()
}

#[inline(always)]
fn by_affinity(choice: &mut MemberKey, frontend: &Frontend, client: &impl Client) -> Option<u32> {
    let key = AffinityKey { service_port: frontend.service_port, client: client.identity() };
    let now = kernel::seconds_since_boot();
    if let Some(held) = AFFINITY.lookup_mut(&key)
        // Saturating, because another CPU may have renewed it a second later than `now`.
        && now.saturating_sub(held.last_used) <= frontend.affinity_seconds
        && take_if_member(choice, &held.backend)
    {
        // In place: replacing the entry could hide it from another CPU.
        held.last_used = now;
        return Some(Decision::BY_AFFINITY);
    }
    if !at_random(choice, frontend) {
        return None;
    }
    // On failure this connection is still served, and the next one tries again.
    let _ =
        AFFINITY.insert(key, Affinity { backend: choice.backend, last_used: now }, BPF_ANY.into());
    Some(Decision::AT_RANDOM)
}
