//! Looks into a pod's network namespace, to learn whether its replies must come through this node.

use std::io;

use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressMessage},
    link::{LinkAttribute, LinkFlags, LinkMessage},
};

use super::{
    Pod,
    rtnetlink::{addresses, links},
};

/// Reads a pod's devices and addresses. `namespace` is the id by which the node's network namespace
/// refers to the pod's.
pub fn inspect(namespace: i32) -> io::Result<Pod> {
    let (mut of_links, mut of_addresses) = (LinkMessage::default(), AddressMessage::default());
    of_links.attributes.push(LinkAttribute::IfNetnsId(namespace));
    of_addresses.attributes.push(AddressAttribute::TargetNetNsId(namespace));
    let in_use = links(Message::GetLink(of_links))?
        .into_iter()
        .filter(|link| link.header.flags & (LinkFlags::Up | LinkFlags::Loopback) == LinkFlags::Up);
    let addresses = addresses(Message::GetAddress(of_addresses))?;
    Ok(Pod {
        addresses: addresses.into_iter().map(|(_, net)| net.addr()).collect(),
        is_single_homed: in_use.count() == 1,
    })
}
