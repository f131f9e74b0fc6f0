//! Reads the kernel's neighbour tables, and keeps devices in solicited-node multicast groups.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv6Addr},
};

use netlink_packet_core::NLM_F_CREATE;
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourFlags, NeighbourMessage},
    route::RouteProtocol,
};

use super::{
    netlink::{Socket, none_if_missing},
    rtnetlink::{dump, encode},
    sysctl,
};

/// This distinguishes nearside's proxy entries from other tools'. No routing daemon has the number.
const OURS: NeighbourAttribute = NeighbourAttribute::Protocol(RouteProtocol::Other(110));

/// Returns each neighbour whose MAC address the kernel knows.
pub fn neighbours() -> io::Result<Vec<(IpAddr, [u8; 6])>> {
    let with_mac = |entry: NeighbourMessage| {
        let mac = entry.attributes.iter().find_map(|attribute| match attribute {
            NeighbourAttribute::LinkLayerAddress(mac) => mac[..].try_into().ok(),
            _ => None,
        });
        ip_of(&entry).zip(mac)
    };
    Ok(entries(NeighbourMessage::default())?.filter_map(with_mac).collect())
}

/// Makes each device receive the neighbour solicitations for its address even after the agent has
/// exited, and undoes that for all other addresses.
///
/// A socket's membership of a multicast group ends with the process, after which the network card
/// and any switch that snoops MLD drop those solicitations. A proxy entry joins the same group, and
/// does nothing else while the device's `proxy_ndp` is off. Where it is on, the kernel would answer
/// for the address with no lease, so no entry is made.
pub fn keep_solicited_groups(mut wanted: BTreeSet<(u32, Ipv6Addr)>) -> io::Result<()> {
    let socket = Socket::route(0)?;
    wanted.retain(|&(device, _)| {
        let name = rustix::net::netdevice::index_to_name(&socket, device).unwrap_or_default();
        let is_off =
            |name| sysctl(&format!("ipv6/conf/{name}/proxy_ndp")).is_some_and(|v| v == "0");
        is_off("all") && is_off(&name)
    });
    let mut request = NeighbourMessage::default();
    (request.header.family, request.header.flags) = (AddressFamily::Inet6, NeighbourFlags::Proxy);
    let entry_for = |(device, ip)| {
        let mut entry = request.clone();
        entry.header.ifindex = device;
        entry.attributes = vec![NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)), OURS];
        entry
    };
    for entry in entries(request.clone())? {
        let Some(IpAddr::V6(ip)) = ip_of(&entry) else { continue };
        let key = (entry.header.ifindex, ip);
        if !wanted.remove(&key) && entry.attributes.contains(&OURS) {
            let removal = encode(Message::DelNeighbour(entry_for(key)), 0);
            none_if_missing(socket.exchange(&removal, |_| {}))?;
        }
    }
    for key in wanted {
        socket.exchange(&encode(Message::NewNeighbour(entry_for(key)), NLM_F_CREATE), |_| {})?;
    }
    Ok(())
}

fn entries(request: NeighbourMessage) -> io::Result<impl Iterator<Item = NeighbourMessage>> {
    Ok(dump(Message::GetNeighbour(request))?.into_iter().filter_map(|message| match message {
        Message::NewNeighbour(entry) => Some(entry),
        _ => None,
    }))
}

fn ip_of(entry: &NeighbourMessage) -> Option<IpAddr> {
    entry.attributes.iter().find_map(|attribute| match *attribute {
        NeighbourAttribute::Destination(NeighbourAddress::Inet(ip)) => Some(ip.into()),
        NeighbourAttribute::Destination(NeighbourAddress::Inet6(ip)) => Some(ip.into()),
        _ => None,
    })
}
