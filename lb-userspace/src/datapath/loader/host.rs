//! Tells the hooks which network namespace is the host's. That is the agent's own namespace, which
//! need not be the kernel's initial one.

use std::{
    hash::{BuildHasher, RandomState},
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsFd,
};

use aya::maps::{Array, Map, MapData};
use lb_common::{BYPASS_PRIORITY, Host, PARKING_PORT};
use socket2::{Domain, Socket, Type};

use crate::datapath::sys;

/// Stores the namespace's cookie in the `host` map, and calls `attach` to attach the hooks. If the
/// kernel has `SO_NETNS_COOKIE`, the cookie is stored first. Otherwise the hooks are attached
/// first, and one of them stores the cookie.
pub fn identify(map: MapData, attach: impl FnOnce() -> anyhow::Result<()>) -> anyhow::Result<()> {
    let mut map: Array<_, Host> = Map::Array(map).try_into()?;
    let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
    if let Some(namespace_cookie) = sys::namespace_cookie(socket.as_fd()) {
        map.set(0, Host { namespace_cookie, token: 0 }, 0)?;
        return attach();
    }
    attach()?;
    let token = RandomState::new().hash_one(0) as u32 | 1;
    socket.set_priority(BYPASS_PRIORITY)?;
    socket.set_mark(token)?;
    map.set(0, Host { token: token.into(), ..map.get(&0, 0)? }, 0)?;
    // The hook runs whether or not the `connect` succeeds, and no packet is sent.
    let _ = socket.connect(&SocketAddr::from((Ipv4Addr::LOCALHOST, PARKING_PORT)).into());
    let host = Host { token: 0, ..map.get(&0, 0)? };
    if host.namespace_cookie == 0 {
        tracing::warn!("the agent is outside --cgroup, so the host's sockets count as a pod's");
    }
    Ok(map.set(0, host, 0)?)
}
