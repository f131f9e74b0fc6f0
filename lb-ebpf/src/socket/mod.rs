//! The socket path: cgroup hooks that replace a frontend with a backend in system calls.
//!
//! This file has the hooks' entry points, and the DNAT that `connect` and `sendmsg` do. `shortcut`
//! is the fast path of a TCP `connect`. `streams` and `datagrams` remember each translation, so
//! that `reverse_nat` can undo it. `sock_ops` is an optional hook for passive health.

mod datagrams;
mod reverse_nat;
mod shortcut;
mod sock_ops;
mod streams;

use core::net::{Ipv4Addr, Ipv6Addr};

use aya_ebpf::{
    bindings::{BPF_TCP_CLOSE, BPF_TCP_SYN_SENT},
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use aya_log_ebpf::debug;
use datagrams::Table;
use lb_common::{
    Address, BYPASS_PRIORITY, Connection, Counter, Frontend, Ip, PARKING_PORT, PickMethod,
    Protocol, Scope, SetId,
};
use reverse_nat::{leave_as_dialled, peer_name, receive};

use crate::{
    kernel::{self, Entries, Family, Shared, Socket},
    shared::{
        maps::{CONNECTIONS, HOST},
        passive_health,
        picker::{Choice, Client, Pick, is_in_a_frontend_block, pick},
        reports,
    },
};

const DENY: i32 = 0;
const ALLOW: i32 = 1;
const ENOMEM: i32 = 12;
const ECONNREFUSED: i32 = 111;

macro_rules! hooks {
    ($($hook:ident: $family:ident => $handler:ident,)+) => {$(
        #[cgroup_sock_addr($hook)]
        pub fn $hook(context: SockAddrContext) -> i32 {
            $handler(&Socket { context }, Family::$family)
        }
    )+};
}

hooks! {
    connect4: V4 => connect,
    connect6: V6 => connect,
    sendmsg4: V4 => send,
    sendmsg6: V6 => send,
    recvmsg4: V4 => receive,
    recvmsg6: V6 => receive,
    getpeername4: V4 => peer_name,
    getpeername6: V6 => peer_name,
}

#[cgroup_sock(sock_release)]
pub fn sock_release(context: SockContext) -> i32 {
    if let Some(backend) = streams::release(kernel::socket_cookie(&context)) {
        let tag = passive_health::tag(backend.into(), Protocol::Tcp as u8);
        let state = kernel::tcp_state(&context);
        passive_health::on_close(tag, state == BPF_TCP_CLOSE || state == BPF_TCP_SYN_SENT);
    }
    ALLOW
}

impl Client for Socket {
    /// A socket has no source address before it connects, so its network namespace identifies the
    /// pod.
    #[inline(always)]
    fn identity(&self) -> Ip {
        let mut identity = [0xff; 16];
        identity[8..].copy_from_slice(&self.namespace_cookie().to_be_bytes());
        identity
    }

    #[inline(always)]
    fn is_outside(&self) -> bool {
        false
    }

    #[inline(always)]
    fn scope_at(&self, frontend: &Address) -> Scope {
        if frontend.is_localhost() && is_on_the_host(self) { Scope::Host } else { Scope::Inside }
    }

    /// A socket has no source address before it connects, so only the host's sockets can be allowed
    /// here. A pod's socket stays untranslated, and the packet path checks its packets.
    #[inline(always)]
    fn is_in_range(&self, _: &SetId, flags: u8) -> bool {
        flags & Frontend::ADMITS_HOST != 0 && is_on_the_host(self)
    }

    /// A pod's hook cannot see the host's listeners, so it leaves that check to the packet path.
    #[inline(always)]
    fn skips(&self, frontend: &Address, flags: u8) -> bool {
        flags & (Frontend::HELD_BY_NODE | Frontend::ONLY_OUTSIDE) != 0
            || flags & Frontend::YIELDS_TO_HOST != 0
                && (!is_on_the_host(self) || self.finds_a_listener(frontend))
    }

    #[inline(always)]
    fn remembered(&self, frontend: &Address) -> Option<Shared<Address>> {
        if !frontend.has_protocol(Protocol::Udp) {
            return None;
        }
        // A connected socket receives only from its peer, so `sendto` must use the backend that
        // `connect` chose.
        match self.stored(&CONNECTIONS) {
            Some(connection) if connection.frontend.same(frontend) => {
                Some(Shared::of(&mut connection.backend))
            }
            _ => Table::Choices.get(self, frontend),
        }
    }

    #[inline(always)]
    fn random_number(&self) -> u32 {
        kernel::random()
    }

    #[inline(always)]
    fn on_pick(&self, method: PickMethod, choice: &Choice, frontend: Shared<Frontend>) {
        frontend.at(|frontend| &frontend.connections).increment();
        reports::choice(method, self, &choice.frontend, &choice.backend);
    }
}

#[inline(always)]
fn is_on_the_host(socket: &Socket) -> bool {
    HOST.lookup(&0)
        .is_some_and(|host| host.read(|host| &host.namespace_cookie) == socket.namespace_cookie())
}

#[inline(always)]
fn is_out_of_scope(socket: &Socket) -> bool {
    kernel::hooks_host_only() && !is_on_the_host(socket)
}

/// Handles most TCP connects in a short stretch of code, which the processor can fetch quickly, and
/// leaves the rest to the slow path.
#[inline(always)]
fn connect(socket: &Socket, family: Family) -> i32 {
    let dialled = &socket.address(family);
    let is_done = dialled.has_protocol(Protocol::Tcp)
        && socket.priority() != BYPASS_PRIORITY
        && !is_out_of_scope(socket)
        && match is_in_a_frontend_block(dialled) {
            true => shortcut::try_connect(socket, family, dialled).is_some(),
            // The address is not a frontend. Only a socket that has connected before can have a
            // translation to forget.
            false => !socket.has_dialled(family),
        };
    match family {
        _ if is_done => ALLOW,
        Family::V4 => connect4_slow_path(socket),
        Family::V6 => connect6_slow_path(socket),
    }
}

#[inline(never)]
fn connect4_slow_path(socket: &Socket) -> i32 {
    connect_slow_path(socket, Family::V4)
}

#[inline(never)]
fn connect6_slow_path(socket: &Socket) -> i32 {
    connect_slow_path(socket, Family::V6)
}

#[inline(always)]
fn connect_slow_path(socket: &Socket, family: Family) -> i32 {
    let choice = &mut Choice::default();
    choice.frontend = socket.address(family);
    if socket.priority() == BYPASS_PRIORITY {
        // Before Linux 5.14 there is no `SO_NETNS_COOKIE`, so the agent learns its namespace's
        // cookie by connecting a marked socket.
        if let Some(host) = HOST.lookup(&0)
            && socket.mark() != 0
            && host.read(|host| &host.token) == u64::from(socket.mark())
        {
            host.write(|host| &host.namespace_cookie, socket.namespace_cookie());
        }
        ALLOW
    } else if is_out_of_scope(socket) {
        ALLOW
    } else if choice.frontend.has_protocol(Protocol::Udp) {
        connect_udp(socket, family, choice)
    } else {
        connect_tcp(socket, family, choice)
    }
}

#[inline(always)]
fn connect_tcp(socket: &Socket, family: Family, choice: &mut Choice) -> i32 {
    let cookie = socket.cookie();
    streams::prefetch(cookie);
    match pick(choice, socket) {
        Pick::Backend => {
            passive_health::on_connect(&choice.backend);
            if !streams::record(cookie, &choice.frontend, &choice.backend) {
                return store_connection(socket, family, choice);
            }
            socket.set_address(family, &choice.backend);
            ALLOW
        }
        reason @ (Pick::NoBackend | Pick::NoLocalBackend) => {
            refuse(socket, family, &choice.frontend, reason)
        }
        Pick::NoService | Pick::OutOfRange => {
            streams::forget(cookie);
            forget_connection(socket);
            ALLOW
        }
    }
}

#[inline(always)]
fn connect_udp(socket: &Socket, family: Family, choice: &mut Choice) -> i32 {
    let dialled = &choice.frontend;
    if let Some(connection) = socket.stored(&CONNECTIONS)
        && connection.frontend.port != 0
    {
        // Datagrams from the previous backend may still be queued on the socket, and will need
        // reverse NAT.
        Table::Replies.put(socket, &connection.backend, &connection.frontend);
        if dialled.port == PARKING_PORT && socket.has_source(family, dialled) {
            connection.backend = *dialled;
            return ALLOW;
        }
    }
    match pick(choice, socket) {
        Pick::Backend => {}
        reason @ (Pick::NoBackend | Pick::NoLocalBackend) => {
            return refuse(socket, family, &choice.frontend, reason);
        }
        Pick::NoService | Pick::OutOfRange => {
            forget_connection(socket);
            return leave_as_dialled(socket, &choice.frontend);
        }
    }
    passive_health::watch(&choice.backend);
    store_connection(socket, family, choice)
}

#[inline(always)]
fn store_connection(socket: &Socket, family: Family, choice: &Choice) -> i32 {
    let Some(connection) = socket.stored_or_new(&CONNECTIONS) else {
        return out_of_memory(socket, &choice.frontend);
    };
    connection.frontend = choice.frontend;
    connection.backend = choice.backend;
    socket.set_address(family, &choice.backend);
    ALLOW
}

#[inline(always)]
fn forget_connection(socket: &Socket) {
    if let Some(connection) = socket.stored(&CONNECTIONS) {
        *connection = Connection::default();
    }
}

#[inline(always)]
fn send(socket: &Socket, family: Family) -> i32 {
    if is_out_of_scope(socket) {
        return ALLOW;
    }
    let choice = &mut Choice::default();
    choice.frontend = socket.address(family);
    let outcome = pick(choice, socket);
    let (frontend, backend) = (&choice.frontend, &choice.backend);
    match outcome {
        Pick::Backend => {}
        Pick::NoBackend | Pick::NoLocalBackend => return refuse(socket, family, frontend, outcome),
        Pick::NoService | Pick::OutOfRange => {
            // No hook runs when a socket disconnects, so the record of its old connection is
            // cleared here.
            if let Some(connection) = socket.stored(&CONNECTIONS)
                && connection.backend.same(frontend)
                && !socket.is_connected()
            {
                *connection = Connection::default();
            }
            return leave_as_dialled(socket, frontend);
        }
    }
    if !Table::Choices.put(socket, frontend, backend) {
        return out_of_memory(socket, frontend);
    }
    Table::Replies.put(socket, backend, frontend);
    passive_health::on_request(backend);
    socket.set_address(family, backend);
    ALLOW
}

/// Refuses a client with `ECONNREFUSED`. A plain denial would give `EPERM`, on which the kernel's
/// NFS client retries in a busy loop.
#[inline(always)]
fn refuse(socket: &Socket, family: Family, dialled: &Address, reason: Pick) -> i32 {
    log_refusal(socket, dialled);
    match reason {
        Pick::NoLocalBackend => reports::failure(Counter::RefusedNoLocalBackend, socket, dialled),
        _ => reports::failure(Counter::NoBackend, socket, dialled),
    }
    if socket.set_error(ECONNREFUSED) {
        return DENY;
    }
    // This kernel does not let the hook set an error. A TCP socket is sent to port 0 of loopback,
    // where nothing can listen. A UDP socket is left untranslated, and the packet path refuses its
    // datagrams.
    if dialled.has_protocol(Protocol::Tcp) {
        let mut closed = Address { ip: Ipv6Addr::LOCALHOST.octets(), ..Address::default() };
        if dialled.is_ipv4() {
            closed.set_ip_words(Address::mapped(Ipv4Addr::LOCALHOST.to_bits().to_be()));
        }
        socket.set_address(family, &closed);
    }
    ALLOW
}

#[cold]
#[inline(always)]
fn log_refusal(socket: &Socket, dialled: &Address) {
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
fn out_of_memory(socket: &Socket, dialled: &Address) -> i32 {
    reports::failure(Counter::NoMemory, socket, dialled);
    if socket.set_error(ENOMEM) { DENY } else { ALLOW }
}
