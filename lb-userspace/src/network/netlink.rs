//! Reads the devices and addresses whole, and again after each notice of a change.

use std::{io, os::fd::OwnedFd, thread, time::Duration};

use ipnet::IpNet;
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::{
    RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage},
    tc::{TcAttribute, TcMessage},
};
use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, bind, netlink::SocketAddrNetlink,
    recv, send, socket_with,
};
use tokio::sync::watch;

use super::{Device, Kind, Network};

const GROUPS: u32 =
    (libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR) as u32;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Follows the network from a new thread, until the receiver goes away.
pub fn watch() -> io::Result<watch::Receiver<Network>> {
    let notices = open()?;
    bind(&notices, &SocketAddrNetlink::new(0, GROUPS))?;
    let (sender, receiver) = watch::channel(Network::read()?);
    thread::Builder::new().name("netlink".into()).spawn(move || {
        while !sender.is_closed() {
            // What a notice says does not matter, nor whether some were lost.
            let _ = recv(&notices, &mut [0; 1], RecvFlags::empty());
            while recv(&notices, &mut [0; 1], RecvFlags::DONTWAIT).is_ok() {}
            let new = loop {
                match Network::read() {
                    Ok(network) => break network,
                    Err(error) => tracing::warn!("cannot list the network devices: {error}"),
                }
                thread::sleep(RETRY_AFTER);
            };
            sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    })?;
    Ok(receiver)
}

impl Network {
    pub fn read() -> io::Result<Self> {
        let links = dump(Message::GetLink(LinkMessage::default()))?.into_iter();
        let links =
            links.filter_map(|m| if let Message::NewLink(link) = m { Some(link) } else { None });
        let mut devices: Vec<_> = links.map(device).collect();
        let messages = dump(Message::GetAddress(AddressMessage::default()))?;
        let addresses = messages.iter().filter_map(|message| match message {
            Message::NewAddress(message) => Some((&message.header, address(message)?)),
            _ => None,
        });
        let mut addresses: Vec<_> = addresses.collect();
        // Floating and temporary addresses go last.
        let fleeting = AddressHeaderFlags::Secondary
            | AddressHeaderFlags::Tentative
            | AddressHeaderFlags::Deprecated;
        addresses.sort_by_key(|(header, net)| {
            (header.flags.intersects(fleeting), net.prefix_len() == net.max_prefix_len())
        });
        for (header, net) in addresses {
            let owner = devices.iter_mut().find(|device| device.index == header.index);
            owner.into_iter().for_each(|device| device.addresses.push(net));
        }
        Ok(Self { devices })
    }
}

fn device(link: LinkMessage) -> Device {
    let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
    let kind = if link.header.link_layer_type == LinkLayerType::Loopback {
        Kind::Passive
    } else {
        Kind::Other
    };
    let (index, name, addresses) = (link.header.index, String::new(), Vec::new());
    let mut device =
        Device { index, name, kind, is_ethernet, mac: None, controller: None, addresses };
    let has_parent_elsewhere =
        link.attributes.iter().any(|a| matches!(a, LinkAttribute::LinkNetNsId(_)));
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => device.name = name,
            LinkAttribute::Address(mac) if link.header.flags.contains(LinkFlags::Running) => {
                device.mac = mac.try_into().ok();
            }
            LinkAttribute::Controller(index) => device.controller = Some(index),
            LinkAttribute::LinkInfo(infos) => {
                for info in infos {
                    let LinkInfo::Kind(kind) = info else { continue };
                    device.kind = match kind {
                        InfoKind::Bridge => Kind::Bridge,
                        InfoKind::Dummy => Kind::Dummy,
                        InfoKind::Veth | InfoKind::Netkit => Kind::Pair,
                        InfoKind::MacVlan | InfoKind::IpVlan if has_parent_elsewhere => Kind::Other,
                        InfoKind::Tun if is_ethernet => Kind::Pair,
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

fn open() -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?)
}

/// Whether the device has the old `ingress` qdisc, which keeps clsact off it.
pub fn has_ingress_qdisc(index: u32) -> io::Result<bool> {
    let kind = TcAttribute::Kind("ingress".into());
    Ok(dump(Message::GetQueueDiscipline(TcMessage::default()))?.iter().any(|message| {
        matches!(message, Message::NewQueueDiscipline(qdisc) if qdisc.header.index as u32 == index && qdisc.attributes.contains(&kind))
    }))
}

/// A dump that a change has interrupted can lack anything.
fn dump(request: Message) -> io::Result<Vec<Message>> {
    let whole = (0..10).find_map(|_| try_dump(request.clone()).transpose());
    whole.unwrap_or_else(|| Err(io::Error::other("they keep changing")))
}

fn try_dump(request: Message) -> io::Result<Option<Vec<Message>>> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST | NLM_F_DUMP;
    request.finalize();
    let (socket, mut buffer) = (open()?, vec![0; 64 << 10]);
    request.serialize(&mut buffer[..request.buffer_len()]);
    send(&socket, &buffer[..request.buffer_len()], SendFlags::empty())?;

    let mut messages = Vec::new();
    loop {
        let (length, _) = recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let Some(header) = rest.first_chunk() {
            let message = NetlinkMessage::deserialize(rest);
            if message.as_ref().is_ok_and(|message| message.header.flags & NLM_F_DUMP_INTR != 0) {
                return Ok(None);
            }
            match message.map(|message| message.payload) {
                Ok(NetlinkPayload::Done(_)) => return Ok(Some(messages)),
                Ok(NetlinkPayload::Error(error)) => return Err(error.to_io()),
                Ok(NetlinkPayload::InnerMessage(message)) => messages.push(message),
                Ok(_) => {}
                // One odd device must not hide the others.
                Err(error) => tracing::warn!("cannot read a device or address: {error}"),
            }
            let length = (u32::from_ne_bytes(*header) as usize).next_multiple_of(4).max(4);
            rest = rest.get(length..).unwrap_or_default();
        }
    }
}
