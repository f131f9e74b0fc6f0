//! The kinds of node that the agent must attach on, and what other tools do to it there.

mod audit;
mod containers;
mod raspberry_pi;

use std::net::SocketAddr;

pub use audit::displace_a_hook;
use nearside_lab::{Host, at, eventually_eq};

use crate::VIP;

/// Whether the socket hooks translate this client's calls. The packet path would serve the client
/// too, but only the hooks give the socket itself a backend's port.
fn is_hooked(client: &Host) -> bool {
    let socket = client.transient_udp(at(VIP), std::time::Duration::from_secs(1));
    socket.connect(at(VIP)).unwrap();
    let table = client.within(|| std::fs::read_to_string("/proc/thread-self/net/udp").unwrap());
    let [local, backend] = [socket.local_addr().unwrap().port(), crate::TARGET_PORT]
        .map(|port| format!(":{port:04X} "));
    table.lines().any(|row| row.contains(&local) && row.contains(&backend))
}

#[track_caller]
fn wait_for_status(client: &Host, server: SocketAddr, path: &str, code: u16) {
    eventually_eq(|| client.get(server, path).ok().map(|got| got.0), Some(code));
}
