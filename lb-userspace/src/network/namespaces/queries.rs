//! Asks the kernel about the network namespace that the calling thread is in.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    os::fd::AsRawFd,
};

use netlink_packet_core::{NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload};
use netlink_packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    link::LinkMessage,
    nsid::{NsidAttribute, NsidMessage},
    route::{RouteAddress, RouteAttribute, RouteMessage, RouteType},
};

use crate::network::{
    Kind,
    netlink::{Socket, Writer},
    rtnetlink::{device, links, peer_namespace},
};

/// Addresses that are reserved for documentation (RFC 5737 and RFC 3849). Like a Service's address,
/// they normally match only the default route. They are only looked up, and nothing is sent to
/// them.
const ELSEWHERE: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 51, 100, 213)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 0xdb8, 0x6e73, 0, 0, 0, 0, 1)),
];

const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;

pub struct Route {
    pub device: u32,
    pub source: Option<IpAddr>,
}

/// Maps the index of each veth or netkit device whose other end is in another namespace to the id
/// of that namespace.
pub fn pairs() -> io::Result<BTreeMap<u32, i32>> {
    let links = links(Message::GetLink(LinkMessage::default()))?;
    let pairs = links.iter().filter(|link| device(link).kind == Kind::Pair);
    Ok(pairs.filter_map(|link| Some((link.header.index, peer_namespace(link)?))).collect())
}

/// Returns the default routes of IPv4 and IPv6.
pub fn default_routes(socket: &Socket) -> [Option<Route>; 2] {
    ELSEWHERE.map(|ip| {
        let mut request = RouteMessage::default();
        (request.header.address_family, request.header.destination_prefix_length) = match ip {
            IpAddr::V4(_) => (AddressFamily::Inet, 32),
            IpAddr::V6(_) => (AddressFamily::Inet6, 128),
        };
        request.attributes.push(RouteAttribute::Destination(ip.into()));
        let Message::NewRoute(route) = ask(socket, Message::GetRoute(request))? else {
            return None;
        };
        let (mut device, mut source) = (None, None);
        for attribute in route.attributes {
            match attribute {
                RouteAttribute::Oif(index) => device = Some(index),
                RouteAttribute::PrefSource(RouteAddress::Inet(ip)) => source = Some(ip.into()),
                RouteAttribute::PrefSource(RouteAddress::Inet6(ip)) => source = Some(ip.into()),
                _ => {}
            }
        }
        (route.header.kind == RouteType::Unicast).then_some(Route { device: device?, source })
    })
}

/// Returns the id by which the socket's namespace refers to another.
pub fn id_of(socket: &Socket, namespace: &File) -> Option<i32> {
    let Message::NewNsId(answer) = ask(socket, Message::GetNsId(about(namespace)))? else {
        return None;
    };
    answer.attributes.into_iter().find_map(|attribute| match attribute {
        NsidAttribute::Id(id @ 0..) => Some(id),
        _ => None,
    })
}

/// Gives a namespace an id in the socket's namespace, unless it has one. Only then does the kernel
/// pass its notifications on.
pub fn assign_id(socket: &Socket, namespace: &File) {
    let mut request = about(namespace);
    request.attributes.push(NsidAttribute::Id(-1));
    ask(socket, Message::NewNsId(request));
}

fn about(namespace: &File) -> NsidMessage {
    let mut message = NsidMessage::default();
    message.attributes.push(NsidAttribute::Fd(namespace.as_raw_fd() as u32));
    message
}

/// Returns `None` if the kernel answers with an error, as it does for an address without a route.
fn ask(socket: &Socket, request: Message) -> Option<Message> {
    let mut request = NetlinkMessage::from(request);
    request.header.flags = NLM_F_REQUEST;
    request.finalize();
    let (mut bytes, mut answer) = (vec![0; request.buffer_len()], None);
    request.serialize(&mut bytes);
    socket.exchange(&bytes, |message| answer = NetlinkMessage::deserialize(message).ok()).ok()?;
    match answer?.payload {
        NetlinkPayload::InnerMessage(message) => Some(message),
        _ => None,
    }
}

/// Whether the namespace has rules that can redirect its own sockets' packets.
pub fn has_output_nat() -> io::Result<bool> {
    let mut has_nat = ["ip_tables_names", "ip6_tables_names"].iter().any(|list| {
        let legacy_tables = fs::read_to_string(format!("/proc/thread-self/net/{list}"));
        legacy_tables.is_ok_and(|tables| tables.lines().any(|table| table == "nat"))
    });
    let mut request = Writer::default();
    let kind = (libc::NFNL_SUBSYS_NFTABLES << 8 | libc::NFT_MSG_GETCHAIN) as u16;
    request.message(kind, NLM_F_DUMP, libc::NFPROTO_UNSPEC as u8, |_| {});
    Socket::netfilter(0)?.query(&request, |chain| {
        has_nat |= chain.text(NFTA_CHAIN_TYPE) == Some("nat")
            && chain.number(&[NFTA_CHAIN_HOOK, NFTA_HOOK_HOOKNUM])
                == Some(libc::NF_INET_LOCAL_OUT as u64);
    })?;
    Ok(has_nat)
}
