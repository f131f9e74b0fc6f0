//! Reverse NAT for sockets: `recvmsg` and `getpeername` show the frontend in place of the backend.
//!
//! Applications such as DNS resolvers discard a reply from an address that they did not send to.

use lb_common::Address;

use super::{ALLOW, datagrams::Table, streams};
use crate::{
    kernel::{Family, Shared, Socket},
    shared::{maps::CONNECTIONS, passive_health},
};

/// Turns reverse NAT off for an address that the socket has dialled directly. Replies must then
/// show that address, even if the socket has earlier reached it through a Service.
#[inline(always)]
pub fn leave_as_dialled(socket: &Socket, dialled: &Address) -> i32 {
    if Table::Replies.get(socket, dialled).is_some() {
        Table::Replies.put(socket, dialled, dialled);
    }
    ALLOW
}

#[inline(always)]
pub fn receive(socket: &Socket, family: Family) -> i32 {
    passive_health::on_reply_from(&socket.address(family));
    reverse_nat(socket, family)
}

#[inline(always)]
pub fn peer_name(socket: &Socket, family: Family) -> i32 {
    match streams::frontend(socket.cookie(), &socket.address(family)) {
        Some(frontend) => socket.set_address(family, &frontend),
        None => return reverse_nat(socket, family),
    }
    ALLOW
}

#[inline(always)]
fn reverse_nat(socket: &Socket, family: Family) -> i32 {
    let peer = &socket.address(family);
    let frontend = match socket.stored(&CONNECTIONS) {
        Some(connection) if connection.backend.same(peer) => {
            Some(Shared::of(&mut connection.frontend))
        }
        _ => Table::Replies.get(socket, peer),
    };
    if let Some(frontend) = frontend {
        socket.set_address(family, &frontend.get());
    }
    ALLOW
}
