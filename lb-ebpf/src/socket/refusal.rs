//! Fails a system call that cannot be served, and counts it.

use core::net::{Ipv4Addr, Ipv6Addr};

use aya_log_ebpf::debug;
use lb_common::{Address, Counter, Protocol};

use super::{ALLOW, DENY};
use crate::{
    kernel::{Family, Socket},
    shared::{picker::Pick, reports},
};

const ENOMEM: i32 = 12;
const ECONNREFUSED: i32 = 111;

#[inline(always)]
pub fn refuse(socket: &Socket, family: Family, dialled: &Address, reason: Pick) -> i32 {
    log_refusal(socket, dialled);
    count_refusal(socket, dialled, reason);
    deny(socket, family, dialled)
}

/// Fails the call with `ECONNREFUSED`. A plain denial would give `EPERM`, on which the kernel's NFS
/// client retries in a busy loop.
#[inline(always)]
pub fn deny(socket: &Socket, family: Family, dialled: &Address) -> i32 {
    if socket.set_error(ECONNREFUSED) {
        return DENY;
    }
    // This kernel does not let the hook set an error. A TCP socket is sent to port 0 of loopback,
    // where nothing can listen. A UDP socket is left untranslated, and the packet path refuses its
    // datagrams.
    if dialled.has_protocol(Protocol::Tcp) {
        socket.set_address(family, &loopback(dialled.is_ipv4(), 0, dialled.protocol));
    }
    ALLOW
}

#[inline(always)]
pub fn loopback(is_ipv4: bool, port: u16, protocol: u8) -> Address {
    let mut address = Address { ip: Ipv6Addr::LOCALHOST.octets(), port, protocol, scope: 0 };
    if is_ipv4 {
        address.set_ip_words(Address::mapped(Ipv4Addr::LOCALHOST.to_bits().to_be()));
    }
    address
}

#[inline(always)]
pub fn count_refusal(socket: &Socket, dialled: &Address, reason: Pick) {
    match reason {
        Pick::NoLocalBackend => reports::failure(Counter::RefusedNoLocalBackend, socket, dialled),
        _ => reports::failure(Counter::NoBackend, socket, dialled),
    }
}

#[cold]
#[inline(always)]
pub fn log_refusal(socket: &Socket, dialled: &Address) {
    if dialled.is_ipv4() {
        let ip = u32::from_be(dialled.ip_words()[3]);
        debug!(&socket.context, "{:i}:{} has no backend", ip, dialled.port);
    } else {
        debug!(&socket.context, "[{:i}]:{} has no backend", dialled.ip, dialled.port);
    }
}

/// Handles a failure to allocate socket storage. Reverse NAT would be impossible without the
/// storage, so the call fails or, where the hook cannot set an error, stays untranslated.
#[inline(always)]
pub fn out_of_memory(socket: &Socket, dialled: &Address) -> i32 {
    reports::failure(Counter::NoMemory, socket, dialled);
    if socket.set_error(ENOMEM) { DENY } else { ALLOW }
}
