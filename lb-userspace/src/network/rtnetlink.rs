//! Reads the devices and addresses whole, and again after each notice of a change.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{
        InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType,
        LinkMessage,
    },
    tc::{TcAttribute, TcHandle, TcMessage},
};

use super::{
    Device, Kind,
    netlink::{HEADER, Socket},
};

pub(super) fn links(request: Message) -> io::Result<Vec<LinkMessage>> {
    let link = |message| if let Message::NewLink(link) = message { Some(link) } else { None };
    Ok(dump(request)?.into_iter().filter_map(link).collect())
}

/// Those of global scope, each with its device.
pub(super) fn addresses(request: Message) -> io::Result<Vec<(u32, IpNet)>> {
    let messages = dump(request)?;
    let addresses = messages.iter().filter_map(|message| match message {
        Message::NewAddress(message) => Some((&message.header, address(message)?)),
        _ => None,
    });
    let mut addresses: Vec<_> = addresses.collect();
    // Floating and temporary addresses go last.
    let transient = AddressHeaderFlags::Secondary
        | AddressHeaderFlags::Tentative
        | AddressHeaderFlags::Deprecated;
    addresses.sort_by_key(|(header, net)| {
        (header.flags.intersects(transient), net.prefix_len() == net.max_prefix_len())
    });
    Ok(addresses.into_iter().map(|(header, net)| (header.index, net)).collect())
}

/// Where its peer or its parent is, if that is another network namespace.
pub(super) fn peer_namespace(link: &LinkMessage) -> Option<i32> {
    link.attributes.iter().find_map(|attribute| match attribute {
        LinkAttribute::LinkNetNsId(id) => Some(*id),
        _ => None,
    })
}

pub(super) fn device(link: &LinkMessage) -> Device {
    use LinkLayerType::{Ether, Loopback, Ppp, Rawip};
    let layer = link.header.link_layer_type;
    let mut device = Device {
        index: link.header.index,
        name: String::new(),
        kind: if layer == Loopback { Kind::Passive } else { Kind::Other },
        is_ethernet: layer == Ether,
        mac: None,
        controller: None,
        addresses: Vec::new(),
        is_self_contained: matches!(layer, Ether | Ppp | Rawip | LinkLayerType::None),
        pod: None,
    };
    for attribute in &link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name.clone(),
            LinkAttribute::Address(mac) if link.header.flags.contains(LinkFlags::Running) => {
                device.mac = mac[..].try_into().ok();
            }
            LinkAttribute::Controller(index) => device.controller = Some(*index),
            LinkAttribute::LinkInfo(infos) => {
                device.is_self_contained &= infos.iter().all(is_self_contained);
                for info in infos {
                    let LinkInfo::Kind(kind) = info else { continue };
                    device.kind = match kind {
                        InfoKind::Bridge => Kind::Bridge,
                        InfoKind::Dummy => Kind::Dummy,
                        InfoKind::Veth | InfoKind::Netkit => Kind::Pair,
                        InfoKind::MacVlan | InfoKind::IpVlan if peer_namespace(link).is_some() => {
                            Kind::Other
                        }
                        InfoKind::Tun if device.is_ethernet => Kind::Pair,
                        InfoKind::MacVlan
                        | InfoKind::MacVtap
                        | InfoKind::IpVlan
                        | InfoKind::IpVtap
                        | InfoKind::Ifb
                        | InfoKind::Vrf => Kind::Passive,
                        _ => Kind::Other,
                    };
                }
            }
            _ => {}
        }
    }
    device
}

/// Real hardware has no kind. Of the virtual kinds, only those are listed that are known to be.
fn is_self_contained(info: &LinkInfo) -> bool {
    use InfoKind::{Bond, Dsa, MacVlan, Other, Team, Tun, Veth, Vlan, Vxlan, Wireguard};
    match info {
        LinkInfo::Kind(Other(kind)) => kind == "ppp",
        LinkInfo::Kind(kind) => {
            matches!(kind, Bond | Dsa | MacVlan | Team | Tun | Veth | Vlan | Vxlan | Wireguard)
        }
        LinkInfo::Data(InfoData::Vxlan(data)) => !data.contains(&InfoVxlan::CollectMetadata(true)),
        _ => true,
    }
}

fn address(message: &AddressMessage) -> Option<IpNet> {
    let header = &message.header;
    if header.scope != AddressScope::Universe
        || header.flags.contains(AddressHeaderFlags::Dadfailed)
    {
        return None;
    }
    // On a point-to-point link, the plain address is the peer's.
    let ips = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Local(ip) => Some((0, *ip)),
        AddressAttribute::Address(ip) => Some((1, *ip)),
        _ => None,
    });
    IpNet::new(ips.min()?.1, header.prefix_len).ok()
}

/// Whether the device has the old `ingress` qdisc, which keeps clsact off it.
pub fn has_ingress_qdisc(index: u32) -> io::Result<bool> {
    let kind = TcAttribute::Kind("ingress".into());
    Ok(dump(Message::GetQueueDiscipline(TcMessage::default()))?.iter().any(|message| {
        matches!(message, Message::NewQueueDiscipline(qdisc) if qdisc.header.index as u32 == index && qdisc.attributes.contains(&kind))
    }))
}

/// The devices that have a real qdisc of any kind.
pub fn devices_with_qdiscs() -> io::Result<Vec<u32>> {
    let none = TcAttribute::Kind("noqueue".into());
    let qdiscs = dump(Message::GetQueueDiscipline(TcMessage::default()))?;
    let devices = qdiscs.into_iter().filter_map(|message| match message {
        Message::NewQueueDiscipline(qdisc) if !qdisc.attributes.contains(&none) => {
            Some(qdisc.header.index as u32)
        }
        _ => None,
    });
    Ok(devices.collect())
}

/// The handle of each filter on the device's `ingress` or `clsact` qdisc.
pub fn ingress_filters(index: u32) -> io::Result<Vec<u32>> {
    let mut request = TcMessage::with_index(index as i32);
    request.header.parent =
        TcHandle { major: TcHandle::CLSACT.major, minor: TcHandle::MIN_INGRESS };
    let mut handles = Vec::new();
    // By the header alone, since the library cannot read every kind of filter.
    Socket::route(0)?.exchange(&dump_request(Message::GetTrafficFilter(request)), |message| {
        let handle = message.get(HEADER + 8..).and_then(|rest| rest.first_chunk());
        // Each priority is listed first with no handle.
        handles
            .extend(handle.map(|&handle| u32::from_ne_bytes(handle)).filter(|&handle| handle != 0));
    })?;
    Ok(handles)
}

/// A dump that a change has interrupted can lack anything.
fn dump(request: Message) -> io::Result<Vec<Message>> {
    let (socket, request) = (Socket::route(0)?, dump_request(request));
    // Without it, the kernel ignores which namespace a dump of addresses names.
    socket.enable_option(libc::NETLINK_GET_STRICT_CHK)?;
    for _ in 0..10 {
        let mut messages = Vec::new();
        let is_whole = socket.exchange(&request, |message| {
            match NetlinkMessage::deserialize(message).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(message)) => messages.push(message),
                Ok(_) => {}
                // One odd device must not hide the others.
                Err(error) => tracing::warn!("cannot read a device or address: {error}"),
            }
        })?;
        if is_whole {
            return Ok(messages);
        }
    }
    Err(io::Error::other("changes keep interrupting the netlink dump"))
}

fn dump_request(request: Message) -> Vec<u8> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
}
