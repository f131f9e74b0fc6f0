//! The socket path: cgroup hooks that replace a frontend with a backend in system calls.
//!
//! This file has the hooks' entry points, and the DNAT that `connect` and `sendmsg` do. `streams`
//! and `datagrams` remember each translation, so that `reverse_nat` can undo it. `sock_ops` is an
//! optional hook for passive health. `namespaces` and `doubts` decide which sockets are left to the
//! packet path. `client` describes a socket to the picker, and `refusal` fails the calls that
//! cannot be served.

mod client;
mod datagrams;
mod doubts;
mod namespaces;
mod refusal;
mod reverse_nat;
mod sock_ops;
mod streams;

use aya_ebpf::{
    bindings::{BPF_TCP_CLOSE, BPF_TCP_SYN_SENT},
    macros::{cgroup_sock, cgroup_sock_addr},
    programs::{SockAddrContext, SockContext},
};
use client::is_on_the_host;
use datagrams::Table;
use doubts::Handling;
use lb_common::{Address, BYPASS_PRIORITY, Connection, PARKING_PORT, Path, Protocol};
use refusal::{count_refusal, deny, log_refusal, loopback, out_of_memory, refuse};
use reverse_nat::{leave_as_dialled, peer_name, receive};

use crate::{
    kernel::{self, Entries, Family, Socket},
    shared::{
        maps::{CONNECTIONS, HOST, NAMESPACE_COOKIES},
        passive_health,
        picker::{Choice, Pick, is_in_a_frontend_block, pick},
    },
};

const DENY: i32 = 0;
const ALLOW: i32 = 1;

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
    let cookie = kernel::socket_cookie(&context);
    if let Some(backend) = streams::release(cookie) {
        let state = kernel::tcp_state(&context);
        let is_waiting = state == BPF_TCP_SYN_SENT;
        // A refused connection and one that was reset later both end in `BPF_TCP_CLOSE`. So that
        // state counts as a refusal only if the backend's watch slot still waits for a reply to
        // this socket.
        let opener = (!is_waiting).then(|| passive_health::opener(cookie));
        passive_health::on_close(backend, is_waiting || state == BPF_TCP_CLOSE, opener);
    }
    ALLOW
}

#[inline(always)]
fn is_out_of_scope(socket: &Socket) -> bool {
    kernel::hooks_host_only() && !is_on_the_host(socket)
}

#[inline(always)]
fn may_translate(socket: &Socket, dialled: &Address) -> bool {
    is_in_a_frontend_block(dialled) && !namespaces::is_left_alone(socket, dialled)
}

#[inline(always)]
fn connect(socket: &Socket, family: Family) -> i32 {
    let choice = &mut Choice::default();
    choice.frontend = socket.address(family);
    kernel::untrack(choice);
    if socket.priority() == BYPASS_PRIORITY {
        // Before Linux 5.14 there is no `SO_NETNS_COOKIE`, so the agent learns its namespace's
        // cookie by connecting a marked socket.
        if let Some(host) = HOST.lookup(&0)
            && socket.mark() != 0
            && host.read(|host| &host.token) == u64::from(socket.mark())
        {
            host.write(|host| &host.namespace_cookie, socket.namespace_cookie());
        }
        // The agent learns any other namespace's cookie from the storage of a socket that it has
        // opened in that namespace.
        if choice.frontend.port == PARKING_PORT
            && let Some(cookie) = socket.stored_or_new(&NAMESPACE_COOKIES)
        {
            *cookie = socket.namespace_cookie();
        }
        return ALLOW;
    }
    if is_out_of_scope(socket) || is_parking(socket, family, &choice.frontend) {
        return ALLOW;
    }
    let handling = doubts::at_connect(socket, &choice.frontend);
    if handling == Handling::Leave {
        // Only a TCP socket that has connected before can have a translation to forget.
        let is_new = choice.frontend.has_protocol(Protocol::Tcp) && !socket.has_dialled(family);
        return if is_new { ALLOW } else { leave_connect(socket, &choice.frontend) };
    }
    streams::prefetch(socket.cookie());
    // All cases share this call, because the verifier walks the whole picker for each one.
    let outcome = pick(choice, socket);
    if handling == Handling::LeaveWithAffinity {
        if outcome == Pick::Backend {
            doubts::share_affinity(socket, choice);
        }
        leave_connect(socket, &choice.frontend)
    } else if choice.frontend.has_protocol(Protocol::Udp) {
        connect_udp(socket, family, choice, outcome)
    } else {
        connect_tcp(socket, family, choice, outcome)
    }
}

/// Retires the translation of a UDP socket that connects again, and returns whether this `connect`
/// is the agent parking the socket.
#[inline(always)]
fn is_parking(socket: &Socket, family: Family, dialled: &Address) -> bool {
    if dialled.has_protocol(Protocol::Udp)
        && let Some(connection) = socket.stored(&CONNECTIONS)
        && connection.frontend.port != 0
    {
        // Datagrams from the previous backend may still be queued on the socket, and will need
        // reverse NAT.
        Table::Replies.put(socket, &connection.backend, &connection.frontend);
        if dialled.port == PARKING_PORT
            && (socket.has_source(family, dialled) || dialled.is_localhost())
        {
            connection.backend = *dialled;
            return true;
        }
    }
    false
}

/// Lets the socket connect to the address that it has dialled, and forgets any earlier translation.
#[inline(never)]
fn leave_connect(socket: &Socket, dialled: &Address) -> i32 {
    forget_connection(socket);
    if dialled.has_protocol(Protocol::Udp) {
        return leave_as_dialled(socket, dialled);
    }
    streams::forget(socket.cookie());
    ALLOW
}

#[inline(always)]
fn connect_tcp(socket: &Socket, family: Family, choice: &Choice, outcome: Pick) -> i32 {
    match outcome {
        Pick::Backend => {
            let cookie = socket.cookie();
            passive_health::on_connect(&choice.backend, passive_health::opener(cookie));
            if !streams::record(cookie, &choice.frontend, &choice.backend) {
                return store_connection(socket, family, choice);
            }
            socket.set_address(family, &choice.backend);
            ALLOW
        }
        reason @ (Pick::NoBackend | Pick::NoLocalBackend) => {
            refuse(socket, family, &choice.frontend, reason)
        }
        Pick::NoService | Pick::OutOfRange => leave_connect(socket, &choice.frontend),
    }
}

#[inline(always)]
fn connect_udp(socket: &Socket, family: Family, choice: &mut Choice, outcome: Pick) -> i32 {
    match outcome {
        Pick::Backend => {
            passive_health::watch(&choice.backend);
            return store_connection(socket, family, choice);
        }
        // Clients such as statsd's give up if a UDP `connect` fails, so it succeeds wherever the
        // socket can get a backend later. A socket on a pod's packet path gets one by itself, and a
        // parked socket gets one from the agent.
        reason @ (Pick::NoBackend | Pick::NoLocalBackend) => {
            log_refusal(socket, &choice.frontend);
            let path = doubts::packet_path(socket, &choice.frontend);
            let parks = path != Path::Pod && namespaces::may_park();
            if parks || path == Path::HooksOnly {
                count_refusal(socket, &choice.frontend, reason);
                if !parks {
                    return deny(socket, family, &choice.frontend);
                }
                choice.backend =
                    loopback(choice.frontend.is_ipv4(), PARKING_PORT, Protocol::Udp as u8);
                return store_connection(socket, family, choice);
            }
        }
        Pick::NoService | Pick::OutOfRange => {}
    }
    leave_connect(socket, &choice.frontend)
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
    let dialled = &choice.frontend;
    let outcome =
        match may_translate(socket, dialled) && !is_left_connected(socket, family, dialled) {
            true => pick(choice, socket),
            false => Pick::NoService,
        };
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
    // The choice has been stored, so later datagrams get here too and the flow keeps to one path.
    if doubts::shares_its_backend(socket, choice) {
        doubts::share_affinity(socket, choice);
        return leave_as_dialled(socket, frontend);
    }
    Table::Replies.put(socket, backend, frontend);
    passive_health::on_request(backend);
    socket.set_address(family, backend);
    ALLOW
}

/// Whether the socket's `connect` to this IP address was left untranslated. Such a socket would not
/// receive a reply that came straight from a backend.
#[inline(always)]
fn is_left_connected(socket: &Socket, family: Family, dialled: &Address) -> bool {
    socket.is_connected()
        && socket.has_destination(family, dialled)
        && socket.stored(&CONNECTIONS).is_none_or(|connection| connection.frontend.port == 0)
}
