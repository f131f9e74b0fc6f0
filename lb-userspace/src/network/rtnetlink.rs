//! Reads devices, addresses, qdiscs and filters from the kernel over rtnetlink.

use std::io;

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_DUMP, NLM_F_ECHO, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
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
    netlink::{Attribute, HEADER, Socket, none_if_missing},
};

pub(super) fn links(request: Message) -> io::Result<Vec<LinkMessage>> {
    let link = |message| if let Message::NewLink(link) = message { Some(link) } else { None };
    Ok(dump(request)?.into_iter().filter_map(link).collect())
}

/// Returns the addresses of global scope, each with the index of its device.
pub(super) fn addresses(request: Message) -> io::Result<Vec<(u32, IpNet)>> {
    let messages = dump(request)?;
    let addresses = messages.iter().filter_map(|message| match message {
        Message::NewAddress(message) => Some((&message.header, address(message)?)),
        _ => None,
    });
    let mut addresses: Vec<_> = addresses.collect();
    // Floating and temporary addresses are sorted last, so that a device's first address is its
    // most permanent one.
    let transient = AddressHeaderFlags::Secondary
        | AddressHeaderFlags::Tentative
        | AddressHeaderFlags::Deprecated;
    addresses.sort_by_key(|(header, net)| {
        (header.flags.intersects(transient), net.prefix_len() == net.max_prefix_len())
    });
    Ok(addresses.into_iter().map(|(header, net)| (header.index, net)).collect())
}

/// Returns the id of the network namespace that holds the link's peer or parent, if that is another
/// namespace.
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

/// Physical devices have no kind, and count as self-contained. A virtual device counts only if its
/// kind is known to be so.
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
    // The local address is preferred, because on a point-to-point link `IFA_ADDRESS` is the peer's
    // address.
    let ips = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Local(ip) => Some((0, *ip)),
        AddressAttribute::Address(ip) => Some((1, *ip)),
        _ => None,
    });
    IpNet::new(ips.min()?.1, header.prefix_len).ok()
}

/// Returns the kind of the qdisc that holds the device's ingress filters, which is `clsact` or
/// `ingress`. The kernel is asked for that one qdisc, since a dump lists those of every device.
pub fn ingress_qdisc(index: u32) -> io::Result<Option<String>> {
    const TCMSG: usize = 20;
    let (mut request, mut kind) = (TcMessage::with_index(index as i32), None);
    request.header.parent = TcHandle::CLSACT;
    // Older kernels answer with a notification, which reaches the sender only as an echo.
    let request = encode(Message::GetQueueDiscipline(request), NLM_F_ECHO);
    none_if_missing(Socket::route(0)?.exchange(&request, |message| {
        let attributes = Attribute(message.get(HEADER + TCMSG..).unwrap_or_default());
        kind = attributes.text(libc::TCA_KIND).map(String::from);
    }))?;
    Ok(kind)
}

/// Returns the indexes of the devices that have any qdisc other than `noqueue`.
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

/// Returns the handle of each ingress or egress filter on the device's `ingress` or `clsact` qdisc.
pub fn filters(index: u32, is_ingress: bool) -> io::Result<Vec<u32>> {
    let mut request = TcMessage::with_index(index as i32);
    let minor = if is_ingress { TcHandle::MIN_INGRESS } else { TcHandle::MIN_EGRESS };
    request.header.parent = TcHandle { major: TcHandle::CLSACT.major, minor };
    let mut handles = Vec::new();
    // Only the header is parsed, because the library cannot parse every kind of filter.
    Socket::route(0)?.exchange(
        &encode(Message::GetTrafficFilter(request), NLM_F_DUMP),
        |message| {
            let handle = message.get(HEADER + 8..).and_then(|rest| rest.first_chunk());
            // The kernel starts each priority with an entry whose handle is zero, which is not a
            // filter.
            handles.extend(
                handle.map(|&handle| u32::from_ne_bytes(handle)).filter(|&handle| handle != 0),
            );
        },
    )?;
    Ok(handles)
}

/// Runs a dump, and repeats it if a concurrent change has interrupted it, because such a dump can
/// be incomplete.
pub(super) fn dump(request: Message) -> io::Result<Vec<Message>> {
    let (socket, request) = (Socket::route(0)?, encode(request, NLM_F_DUMP));
    // Without strict checking, the kernel ignores the namespace that a dump of addresses asks for.
    socket.set_option(libc::NETLINK_GET_STRICT_CHK, 1)?;
    for _ in 0..10 {
        let mut messages = Vec::new();
        let is_whole = socket.exchange(&request, |message| {
            match NetlinkMessage::deserialize(message).map(|message| message.payload) {
                Ok(NetlinkPayload::InnerMessage(message)) => messages.push(message),
                Ok(_) => {}
                // One message that cannot be parsed must not hide the other devices.
                Err(error) => tracing::warn!("cannot read a device or address: {error}"),
            }
        })?;
        if is_whole {
            return Ok(messages);
        }
    }
    Err(io::Error::other("changes keep interrupting the netlink dump"))
}

pub(super) fn encode(request: Message, flags: u16) -> Vec<u8> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | flags;
    request.finalize();
    let mut bytes = vec![0; request.buffer_len()];
    request.serialize(&mut bytes);
    bytes
}
