//! Decides whether the hooks may translate in a socket's network namespace.
//!
//! The agent lists the namespaces that it has inspected. That takes it a moment, and it may not be
//! running, so the hooks also look for the listener of a service mesh's proxy themselves. Such a
//! proxy cannot accept a connection before it listens, so that test is never too late.

use lb_common::{Address, Namespace, Path, Protocol};

use super::{is_on_the_host, loopback};
use crate::{
    kernel::{self, Entries, Shared, Socket},
    shared::maps::{NAMESPACES, NEW_NAMESPACES, PLAIN_NAMESPACES, PLAIN_SLOTS},
};

/// Istio, Consul and Kuma redirect outgoing TCP to the first port, and Linkerd to the second. The
/// third is the health port of kube-proxy and of nearside, which reveals a nested cluster even if
/// its rules are in legacy iptables, whose changes the kernel does not announce.
const PROXY_PORTS: [u16; 3] = [15001, 4140, 10256];

/// Whether the namespace's packets must carry the address that the socket has dialled.
///
/// The answer "no" is cached until the kernel's next tick, so a namespace that connects often pays
/// one array lookup for each connection.
#[inline(always)]
pub fn is_left_alone(socket: &Socket, dialled: &Address) -> bool {
    let key = key(socket, dialled);
    // Each CPU hands out cookies from its own block of 4,096, so their low bits alone collide.
    let index = (key as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - PLAIN_SLOTS.ilog2());
    let Some(slot) = PLAIN_NAMESPACES.lookup(&index) else { return false };
    slot.get() != stamp(key, kernel::ticks()) && examine(socket, key, slot)
}

#[inline(always)]
fn key(socket: &Socket, dialled: &Address) -> u64 {
    Namespace::key(socket.namespace_cookie(), dialled.is_ipv4())
}

/// Packs the key and the tick into one word, so that no CPU can read half of another's write.
#[inline(always)]
fn stamp(key: u64, tick: u32) -> u64 {
    key << 32 | u64::from(tick)
}

#[inline(never)]
fn examine(socket: &Socket, key: u64, slot: Shared<u64>) -> bool {
    let (now, path) = (kernel::ticks(), path_of(key));
    let is_unknown = path == Path::Unknown as u16 && !is_on_the_host(socket);
    if is_unknown && slot.get() >> 32 != key << 32 >> 32 {
        // The kernel does not tell the agent about a namespace that has no device on the node. If
        // the ring is full, the agent has been woken already.
        kernel::send_record(&NEW_NAMESPACES, |record: &mut u64| *record = key);
    }
    let is_left_alone = match is_unknown || path == Path::Pod as u16 {
        true => has_a_proxy(socket, key == Namespace::key(key >> 1, true)),
        false => path == Path::PacketsOnly as u16,
    };
    // The answer "yes" is stamped with the previous tick, so it is not cached. The stamp then only
    // records that the namespace has been reported.
    slot.set(&stamp(key, now.wrapping_sub(is_left_alone.into())));
    is_left_alone
}

#[inline(never)]
fn has_a_proxy(socket: &Socket, is_ipv4: bool) -> bool {
    let address = &mut loopback(is_ipv4, 0, Protocol::Tcp as u8);
    PROXY_PORTS.iter().any(|&port| {
        address.port = port;
        socket.finds_a_listener(address)
    })
}

#[inline(always)]
fn path_of(key: u64) -> u16 {
    let entry = NAMESPACES.lookup(&key).or_else(|| NAMESPACES.lookup(&Namespace::UNLISTED));
    entry.map_or(Path::HooksOnly as u16, |entry| entry.read(|entry| &entry.path))
}

/// Returns the agent's entry for the socket's namespace, in the family of the dialled address.
#[inline(always)]
pub fn entry(socket: &Socket, dialled: &Address) -> Option<Shared<Namespace>> {
    NAMESPACES.lookup(&key(socket, dialled))
}

#[inline(always)]
pub fn may_park() -> bool {
    NAMESPACES
        .lookup(&Namespace::UNLISTED)
        .is_some_and(|entry| entry.read(|entry| &entry.may_park) != 0)
}
