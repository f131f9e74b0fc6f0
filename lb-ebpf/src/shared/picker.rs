//! The backend picker, which both the socket hooks and TC use.
//!
//! The agent has already applied locality and traffic policies. All backends in a set are equal
//! here, unless the frontend has a share table.

use core::hint::black_box;

use aya_ebpf::bindings::BPF_ANY;
use lb_common::{
    Address, Affinity, AffinityKey, CheckedBackend, Column, Frontend, Ip, MemberKey, Membership,
    PickMethod, Scope, SetId, SlotKey,
};

use super::{
    maps::{AFFINITY, BACKENDS, FRONTEND_FILTER, FRONTENDS, MEMBERS},
    shares,
};
use crate::kernel::{self, Entries, Shared};

#[derive(Clone, Copy, PartialEq)]
pub enum Pick {
    NoService,
    NoBackend,
    /// A Local traffic policy has left no backend, although other nodes have some.
    NoLocalBackend,
    OutOfRange,
    Backend,
}

/// The address that a client has dialled, and what the picker has found for it.
#[derive(Default)]
#[repr(C, align(8))]
pub struct Choice {
    pub frontend: Address,
    set: SetId,
    pub backend: Address,
    _padding: u32,
}

/// What the picker needs to know about a client, which is a socket for the hooks and a packet for
/// TC.
pub trait Client {
    /// Returns the key under which ClientIP affinity remembers this client.
    fn identity(&self) -> Ip;

    fn is_outside(&self) -> bool;

    /// Returns the scope of the first entry to look up for this client at the frontend's address.
    fn scope_at(&self, frontend: &Address) -> Scope;

    /// Whether the source ranges allow this client. It is called only for a frontend that has some.
    fn is_in_range(&self, set: &SetId, flags: u8) -> bool;

    /// Whether a frontend with these flags must be treated as if it were no Service, for this
    /// client.
    fn skips(&self, frontend: &Address, flags: u8) -> bool;

    /// Returns the backend that this client's flow has used so far. The picker keeps that backend
    /// for as long as it is in the frontend's set.
    fn remembered(&self, frontend: &Address) -> Option<Shared<Address>>;

    /// Returns the number that selects one of the backends.
    fn random_number(&self) -> u32;

    /// Returns the [`hash_of_ip`](lb_common::hash_of_ip) of the address from which the client
    /// reaches the frontend. It takes the place of the random number under `client-hash`.
    fn address_hash(&self, frontend: &Address) -> u32;

    /// The picker calls this for each pick, except when it keeps a remembered backend.
    fn on_pick(&self, method: PickMethod, choice: &Choice, frontend: Shared<Frontend>);
}

#[inline(always)]
pub fn frontend_filter_has(bit: u32) -> bool {
    FRONTEND_FILTER.lookup(&(bit / 64)).is_some_and(|word| word.get() >> (bit % 64) & 1 != 0)
}

/// Asks the coarse part of the prefilter, which stays in the processor's cache. False means that
/// the address is certainly not a frontend.
#[inline(always)]
pub fn is_in_a_frontend_block(address: &Address) -> bool {
    frontend_filter_has(address.block_bit())
}

/// Picks a backend for `choice.frontend`, and writes it to `choice.backend`.
///
/// Addresses are passed by reference throughout, because copies would overflow the 512-byte stack.
#[inline(always)]
pub fn pick(choice: &mut Choice, client: &impl Client) -> Pick {
    if !is_in_a_frontend_block(&choice.frontend) {
        return Pick::NoService;
    }
    // A lookup that races with the agent's update of the entry can miss the entry or read a torn
    // one. So a failed pick is tried once more.
    match attempt(choice, client) {
        Pick::Backend => Pick::Backend,
        _ if !frontend_filter_has(choice.frontend.filter_bit()) => Pick::NoService,
        _ => attempt(choice, client),
    }
}

#[inline(never)]
fn attempt(choice: &mut Choice, client: &impl Client) -> Pick {
    choice.frontend.scope = client.scope_at(&choice.frontend) as u8;
    kernel::untrack(choice);
    let Some(mut frontend) = FRONTENDS.lookup(&choice.frontend) else {
        return Pick::NoService;
    };
    let range_set = frontend.read(|frontend| &frontend.range_set);
    if !take_set(choice, frontend, range_set) {
        return Pick::NoBackend;
    }
    let flags = frontend.read(|frontend| &frontend.flags);
    if client.skips(&choice.frontend, flags) {
        return Pick::NoService;
    }
    if range_set != 0 && !client.is_in_range(&range_set, flags) {
        return Pick::OutOfRange;
    }
    if flags & Frontend::HAS_OUTSIDE != 0 && client.is_outside() {
        choice.frontend.scope = Scope::Outside as u8;
        let Some(outside) = FRONTENDS.lookup(&choice.frontend) else {
            return Pick::NoLocalBackend;
        };
        frontend = outside;
        if !take_set(choice, frontend, frontend.read(|frontend| &frontend.range_set)) {
            return Pick::NoLocalBackend;
        }
    }
    if let Some(backend) = client.remembered(&choice.frontend)
        && take_if_member(choice, backend) != 0
    {
        return Pick::Backend;
    }
    let has_affinity = || frontend.read(|frontend| &frontend.affinity_seconds) != 0;
    if has_affinity() && by_affinity(choice, frontend, client) {
        client.on_pick(PickMethod::ByAffinity, choice, frontend);
        return Pick::Backend;
    }
    if !at_random(choice, frontend, client) {
        return match frontend.read(|frontend| &frontend.flags) & Frontend::ONLY_ELSEWHERE {
            0 => Pick::NoBackend,
            _ => Pick::NoLocalBackend,
        };
    }
    if has_affinity() {
        let affinity =
            Affinity { backend: choice.backend, last_used: kernel::seconds_since_boot() };
        // If the insertion fails, this connection is still served and the next one tries again.
        let _ = AFFINITY.insert(affinity_key(frontend, client), affinity, BPF_ANY.into());
    }
    client.on_pick(PickMethod::AtRandom, choice, frontend);
    Pick::Backend
}

/// Notes the frontend's set in `choice`. Returns false if the entry is torn, so that the ids may be
/// another frontend's.
#[inline(always)]
fn take_set(choice: &mut Choice, frontend: Shared<Frontend>, range_set: SetId) -> bool {
    choice.set = frontend.read(|frontend| &frontend.set);
    frontend.read(|frontend| &frontend.seal)
        == Frontend::checksum(&choice.frontend, choice.set, range_set)
}

/// Copies a remembered backend into `choice`, and returns its [`Membership`] of the set, or zero if
/// it has left. The check is made on the copy, so it does no harm if the kernel reuses the
/// original's memory meanwhile.
#[inline(never)]
fn take_if_member(choice: &mut Choice, backend: Shared<Address>) -> u32 {
    backend.copy_to(&mut choice.backend);
    let key = MemberKey { set: choice.set, backend: choice.backend };
    MEMBERS.lookup(&key).map_or(0, |membership| membership.get())
}

#[inline(always)]
fn at_random(choice: &mut Choice, frontend: Shared<Frontend>, client: &impl Client) -> bool {
    let count = frontend.read(|frontend| &frontend.count);
    let slot = match frontend.read(|frontend| &frontend.share_table) {
        0 => client.random_number().checked_rem(count),
        _ => Some(by_shares(choice, frontend, client)),
    };
    let Some(slot) = slot else { return false };
    let checked = match count as usize <= Frontend::COPIES {
        // The compiler would drop the bounds check, and the verifier cannot follow a remainder.
        true => frontend.at(|frontend| &frontend.copies).element(black_box(slot as usize)),
        false => BACKENDS.lookup(&SlotKey { set: choice.set, slot }),
    };
    let Some(checked) = checked else { return false };
    checked.at(|checked| &checked.backend).copy_to(&mut choice.backend);
    checked.read(|checked| &checked.seal) == CheckedBackend::checksum(choice.set, &choice.backend)
}

/// A torn entry can give a wrong slot here. That is safe, because the caller checks that the slot's
/// backend belongs to the frontend's set.
#[inline(always)]
fn by_shares(choice: &Choice, frontend: Shared<Frontend>, client: &impl Client) -> u32 {
    let (number, columns) = match frontend.read(|frontend| &frontend.is_hashed) {
        0 => (client.random_number(), frontend.read(|frontend| &frontend.count)),
        _ => (client.address_hash(&choice.frontend), Column::HASHED),
    };
    shares::slot(frontend.read(|frontend| &frontend.share_table), columns, number)
}

#[inline(always)]
fn affinity_key(frontend: Shared<Frontend>, client: &impl Client) -> AffinityKey {
    let service_port = frontend.read(|frontend| &frontend.service_port);
    AffinityKey { service_port, client: client.identity() }
}

/// Takes the backend that the client has an affinity to, and returns false if there is none.
#[inline(always)]
fn by_affinity(choice: &mut Choice, frontend: Shared<Frontend>, client: &impl Client) -> bool {
    let Some(affinity) = AFFINITY.lookup(&affinity_key(frontend, client)) else { return false };
    let now = kernel::seconds_since_boot();
    // The subtraction saturates, because another CPU may have stored a time later than `now`.
    if now.saturating_sub(affinity.read(|affinity| &affinity.last_used))
        <= frontend.read(|frontend| &frontend.affinity_seconds)
        && let membership = take_if_member(choice, affinity.at(|affinity| &affinity.backend))
        && (membership == Membership::Active as u32 || membership == Membership::Paused as u32)
    {
        // The time is updated in place, because replacing the entry could briefly hide it from
        // another CPU.
        affinity.write(|affinity| &affinity.last_used, now);
        return true;
    }
    false
}
