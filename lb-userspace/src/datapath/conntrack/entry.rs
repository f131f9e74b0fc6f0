//! Parses a conntrack entry from a ctnetlink message, and encodes the tuples that identify one.

use std::net::IpAddr;

use lb_common::{Address, Protocol, Tuple};

use crate::network::netlink::{Attribute, Writer};

/// The attribute numbers of `linux/netfilter/nfnetlink_conntrack.h`.
pub(super) mod attribute {
    pub const ORIGINAL: u16 = 1;
    pub const REPLY: u16 = 2;
    pub const STATUS: u16 = 3;
    pub const PROTOCOL_INFO: u16 = 4;
    pub const HELPER: u16 = 5;
    pub const NAT_SOURCE: u16 = 6;
    pub const TIMEOUT: u16 = 7;
    pub const ID: u16 = 12;
    pub const NAT_DESTINATION: u16 = 13;
    pub const ZONE: u16 = 18;
    pub const FILTER: u16 = 25;
    /// These three attributes are nested in a tuple.
    pub const IPS: u16 = 1;
    pub const PORTS: u16 = 2;
    pub const TUPLE_ZONE: u16 = 3;
    /// These attributes are nested in `PROTOCOL_INFO`.
    pub const TCP: u16 = 1;
    pub const SCTP: u16 = 3;
    pub const STATE: u16 = 1;
    pub const TCP_FLAGS: [u16; 2] = [4, 5];
}
use attribute as cta;

pub(super) struct Status;

impl Status {
    pub const EXPECTED: u32 = 1;
    pub const SEEN_REPLY: u32 = 1 << 1;
    pub const ASSURED: u32 = 1 << 2;
    pub const CONFIRMED: u32 = 1 << 3;
    pub const DNAT: u32 = 1 << 5;
    pub const SEQUENCE_ADJUSTED: u32 = 1 << 6;
    pub const OFFLOADED: u32 = 1 << 14;
}

pub(super) mod tcp {
    pub const ESTABLISHED: u8 = 3;
    pub const FIN_WAIT: u8 = 4;
    pub const CLOSE_WAIT: u8 = 5;
    pub const LAST_ACK: u8 = 6;
    pub const CLOSE: u8 = 8;

    pub const BE_LIBERAL: u8 = 0x08;
    const DATA_UNACKNOWLEDGED: u8 = 0x10;
    const MAXACK_SET: u8 = 0x20;
    pub const RELAXED_MASK: u8 = BE_LIBERAL | DATA_UNACKNOWLEDGED | MAXACK_SET;
}

pub(super) mod sctp {
    pub const CLOSED: u8 = 1;
    pub const ESTABLISHED: u8 = 4;
    pub const SHUTDOWN_SENT: u8 = 5;
    pub const SHUTDOWN_ACK_SENT: u8 = 7;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Unreplied,
    Replied,
    Established,
    Closing,
    Closed,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    /// The tuple of a request before NAT, from the client to the frontend.
    pub original: Tuple,
    /// The tuple of a reply before reverse NAT, from the backend to the client's address as the
    /// backend sees it.
    pub reply: Tuple,
    /// The time until the entry expires.
    pub seconds_left: u32,
    pub(super) status: u32,
    /// The TCP or SCTP state, or zero for UDP.
    pub(super) state: u8,
    pub(super) id: u32,
    pub(super) zone: u16,
    tcp_flags: [u8; 2],
    has_helper: bool,
}

impl Entry {
    /// Returns `None` for an entry whose protocol no Service can have.
    pub(super) fn read(entry: Attribute) -> Option<Self> {
        let info = entry.at(&[cta::PROTOCOL_INFO]);
        let info = info.and_then(|info| info.at(&[cta::TCP]).or(info.at(&[cta::SCTP])));
        let byte = |kind| info.and_then(|info| info.at(&[kind])?.0.first().copied()).unwrap_or(0);
        let zone = entry.number(&[cta::ZONE]).or(entry.number(&[cta::ORIGINAL, cta::TUPLE_ZONE]));
        Some(Self {
            original: read_tuple(entry.at(&[cta::ORIGINAL])?)?,
            reply: read_tuple(entry.at(&[cta::REPLY])?)?,
            seconds_left: entry.number(&[cta::TIMEOUT]).unwrap_or(0) as u32,
            status: entry.number(&[cta::STATUS])? as u32,
            state: byte(cta::STATE),
            id: entry.number(&[cta::ID])? as u32,
            zone: zone.unwrap_or(0) as u16,
            tcp_flags: cta::TCP_FLAGS.map(byte),
            has_helper: entry.at(&[cta::HELPER]).is_some(),
        })
    }

    pub fn has_protocol(&self, protocol: Protocol) -> bool {
        self.original.source.has_protocol(protocol)
    }

    pub fn is_dnat(&self) -> bool {
        self.status & Status::DNAT != 0
    }

    /// Whether conntrack does nothing to the flow's packets except rewrite their addresses and
    /// ports.
    pub fn is_plain(&self) -> bool {
        let special = Status::EXPECTED | Status::SEQUENCE_ADJUSTED | Status::OFFLOADED;
        self.status & special == 0 && !self.has_helper && self.zone == 0
    }

    /// Whether the TCP flags are as [`Conntrack::relax`](super::Conntrack::relax) sets them.
    pub fn is_relaxed(&self) -> bool {
        self.tcp_flags.iter().all(|flags| flags & tcp::RELAXED_MASK == tcp::BE_LIBERAL)
    }

    pub fn progress(&self) -> Progress {
        let (is_tcp, is_sctp) =
            (self.has_protocol(Protocol::Tcp), self.has_protocol(Protocol::Sctp));
        match self.state {
            _ if self.status & Status::SEEN_REPLY == 0 => Progress::Unreplied,
            tcp::ESTABLISHED if is_tcp => Progress::Established,
            tcp::FIN_WAIT | tcp::CLOSE_WAIT if is_tcp => Progress::Closing,
            tcp::LAST_ACK..=tcp::CLOSE if is_tcp => Progress::Closed,
            sctp::ESTABLISHED if is_sctp => Progress::Established,
            sctp::SHUTDOWN_SENT..=sctp::SHUTDOWN_ACK_SENT if is_sctp => Progress::Closing,
            sctp::CLOSED if is_sctp => Progress::Closed,
            _ => Progress::Replied,
        }
    }
}

/// Parses a tuple. Its source and destination addresses are the attributes 1 and 2 for IPv4, or 3
/// and 4 for IPv6. Its protocol, source port and destination port are the attributes 1, 2 and 3 of
/// `PORTS`.
fn read_tuple(tuple: Attribute) -> Option<Tuple> {
    let (ips, ports) = (tuple.at(&[cta::IPS])?, tuple.at(&[cta::PORTS])?);
    let number = ports.number(&[1])? as u8;
    let protocol = Protocol::ALL.into_iter().find(|&protocol| protocol as u8 == number)?;
    let end = |side: u16| {
        let ip = match ips.at(&[side]) {
            Some(ip) => IpAddr::from(<[u8; 4]>::try_from(ip.0).ok()?),
            None => IpAddr::from(<[u8; 16]>::try_from(ips.at(&[side + 2])?.0).ok()?),
        };
        Some(Address::new(ip, ports.number(&[side + 1])? as u16, protocol))
    };
    Some(Tuple { source: end(1)?, destination: end(2)? })
}

pub(super) fn write_tuple(request: &mut Writer, kind: u16, tuple: &Tuple) {
    let Tuple { source, destination } = tuple;
    let (first, skipped) = if source.is_ipv4() { (1, 12) } else { (3, 0) };
    request.nest(kind, |tuple| {
        tuple.nest(cta::IPS, |ips| {
            ips.bytes(first, &source.ip[skipped..]).bytes(first + 1, &destination.ip[skipped..]);
        });
        tuple.nest(cta::PORTS, |ports| {
            ports.bytes(1, &[source.protocol]).bytes(2, &source.port.to_be_bytes());
            ports.bytes(3, &destination.port.to_be_bytes());
        });
    });
}
