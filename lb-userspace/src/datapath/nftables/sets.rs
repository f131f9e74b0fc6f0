//! Defines the table's sets and maps, and encodes their elements for the kernel.

use std::net::IpAddr;

use ipnet::IpNet;
use lb_common::{Address, Scope, Tag};

use super::fields::{
    Family,
    Field::{
        self, Destination, DestinationPort, InputDevice, OutputDevice, Priority, Protocol, Source,
        SourcePort,
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Set {
    Frontends,
    /// Maps each frontend to the tag for packets that no TC program has tagged.
    Untagged,
    /// Overrides [`Self::Untagged`] for outside clients, at the frontends that serve them
    /// differently.
    UntaggedOutside,
    SourceRanges,
    Backends,
    /// Holds the address of every backend in [`Self::Backends`], so that packets from a backend can
    /// be recognised.
    Endpoints,
    ClusterIps,
    /// Holds the ClusterIPs of the Services that are left to another service proxy.
    ForeignIps,
    ServiceRanges,
    /// Holds the floating IPs that this node answers for.
    HeldAddresses,
    /// Maps each of those floating IPs to the node's own address on the same subnet, which answers
    /// its pings.
    PingTargets,
    Uplinks,
    /// Holds each device that faces pods, paired with itself, to match a packet that leaves by the
    /// device it came in on.
    PodDevices,
    /// Holds each local pod's address, paired with itself, to match a packet that a pod has sent to
    /// itself.
    Hairpins,
    /// Holds the pods whose replies must come through this node, each with its device. Packets to
    /// them need no SNAT.
    SingleHomed,
    /// This set is in [a separate table](super::Untracked), which exists only during an upgrade.
    Untracked,
    /// Counts each frontend's connections. The kernel fills this set and all that follow it, and
    /// the methods below rely on that order.
    Connections,
    ConnectionsOutside,
    /// This set and the next two exist only during a trace. There is one for each protocol, because
    /// `nft` could not read a key with the protocol as a sixth field.
    TcpDecisions,
    UdpDecisions,
    SctpDecisions,
}

impl Set {
    const ALL: [(Self, &str); 21] = [
        (Self::Frontends, "frontends"),
        (Self::Untagged, "untagged"),
        (Self::UntaggedOutside, "untagged_outside"),
        (Self::SourceRanges, "source_ranges"),
        (Self::Backends, "backends"),
        (Self::Endpoints, "endpoints"),
        (Self::ClusterIps, "cluster_ips"),
        (Self::ForeignIps, "foreign_ips"),
        (Self::ServiceRanges, "service_ranges"),
        (Self::HeldAddresses, "held_addresses"),
        (Self::PingTargets, "ping_targets"),
        (Self::Uplinks, "uplinks"),
        (Self::PodDevices, "pod_devices"),
        (Self::Hairpins, "hairpins"),
        (Self::SingleHomed, "single_homed"),
        (Self::Untracked, "untracked"),
        (Self::Connections, "connections"),
        (Self::ConnectionsOutside, "connections_outside"),
        (Self::TcpDecisions, "tcp_decisions"),
        (Self::UdpDecisions, "udp_decisions"),
        (Self::SctpDecisions, "sctp_decisions"),
    ];

    pub const DECISIONS: [(Self, lb_common::Protocol); 3] = [
        (Self::TcpDecisions, lb_common::Protocol::Tcp),
        (Self::UdpDecisions, lb_common::Protocol::Udp),
        (Self::SctpDecisions, lb_common::Protocol::Sctp),
    ];

    /// Lists the sets of the main table. A set without IP addresses serves both families, and is
    /// listed once.
    pub fn all() -> impl Iterator<Item = (Self, Family)> {
        let all =
            Self::ALL.into_iter().flat_map(|(set, _)| Family::BOTH.map(|family| (set, family)));
        all.filter(|&(set, family)| {
            set != Self::Untracked && (set.has_addresses() || family == Family::V4)
        })
    }

    fn has_addresses(self) -> bool {
        !matches!(self, Self::Uplinks | Self::PodDevices)
    }

    pub fn name(self, family: Family) -> String {
        let stem = Self::ALL[self as usize].1;
        if self.has_addresses() { family.name(stem) } else { stem.into() }
    }

    pub fn counting(frontend: &Address) -> Self {
        if frontend.has_scope(Scope::Outside) {
            Self::ConnectionsOutside
        } else {
            Self::Connections
        }
    }

    pub fn key(self) -> &'static [Field] {
        match self {
            Self::Frontends
            | Self::Untagged
            | Self::UntaggedOutside
            | Self::Connections
            | Self::ConnectionsOutside => &[Destination, Protocol, DestinationPort],
            Self::SourceRanges => {
                &[Destination, Field::ConnectionProtocol, DestinationPort, Source]
            }
            Self::Backends => &[Priority],
            Self::Endpoints => &[Source, Protocol, SourcePort],
            Self::ClusterIps | Self::ForeignIps | Self::ServiceRanges => &[Destination],
            Self::HeldAddresses | Self::PingTargets => &[Destination],
            Self::Uplinks => &[InputDevice],
            Self::PodDevices => &[InputDevice, OutputDevice],
            Self::Hairpins => &[Source, Destination],
            Self::SingleHomed => &[Destination, OutputDevice],
            Self::Untracked => &[Destination, Protocol, DestinationPort, Source, SourcePort],
            Self::TcpDecisions | Self::UdpDecisions | Self::SctpDecisions => {
                &[Destination, DestinationPort, Source, SourcePort, Priority]
            }
        }
    }

    /// Returns the fields of a map's values, or nothing for a plain set.
    pub fn value(self) -> &'static [Field] {
        match self {
            Self::Untagged | Self::UntaggedOutside => &[Priority],
            Self::Backends => &[Destination, DestinationPort],
            Self::PingTargets => &[Destination],
            _ => &[],
        }
    }

    pub fn is_map(self) -> bool {
        !self.value().is_empty()
    }

    pub fn has_intervals(self) -> bool {
        matches!(self, Self::SourceRanges | Self::ServiceRanges)
    }

    pub fn holds_decisions(self) -> bool {
        self >= Self::TcpDecisions
    }

    pub fn is_filled_by_the_kernel(self) -> bool {
        self >= Self::Connections
    }
}

/// An element of one of the sets that the agent fills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    Frontend(Address),
    /// The frontend's scope decides whether this goes into `untagged` or `untagged_outside`.
    Untagged(Address, Tag),
    SourceRange(Address, IpNet),
    Backend(u32, Address),
    Endpoint(Address),
    ClusterIp(IpAddr),
    ForeignIp(IpAddr),
    ServiceRange(IpNet),
    HeldAddress(IpAddr),
    PingTarget(IpAddr, IpAddr),
    Uplink(u32),
    PodDevice(u32),
    Hairpin(IpAddr),
    SingleHomed(IpAddr, u32),
}

/// An encoded key or value, in which each field is padded to a multiple of four bytes.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Words(pub Vec<u8>);

impl Words {
    fn field(mut self, bytes: &[u8]) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    fn ip(self, ip: IpAddr) -> Self {
        match ip {
            IpAddr::V4(ip) => self.field(&ip.octets()),
            IpAddr::V6(ip) => self.field(&ip.octets()),
        }
    }

    fn number(self, number: u32) -> Self {
        self.field(&number.to_ne_bytes())
    }

    pub fn ip_and_port(self, address: &Address) -> Self {
        self.ip(address.ip_addr()).field(&address.port.to_be_bytes())
    }

    pub fn of(address: &Address) -> Self {
        let ip = Self::default().ip(address.ip_addr());
        ip.field(&[address.protocol]).field(&address.port.to_be_bytes())
    }
}

/// Decodes the fields of a key or a value, from front to back.
pub struct Reader<'a>(pub &'a [u8], pub Family);

impl Reader<'_> {
    fn field<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N.next_multiple_of(4))?.first_chunk().copied()
    }

    fn ip(&mut self) -> Option<IpAddr> {
        match self.1 {
            Family::V4 => self.field::<4>().map(IpAddr::from),
            Family::V6 => self.field::<16>().map(IpAddr::from),
        }
    }

    /// Decodes what [`Words::of`] has encoded.
    pub fn address(&mut self) -> Option<Address> {
        let (ip, [protocol], port) = (self.ip()?, self.field()?, u16::from_be_bytes(self.field()?));
        Some(Address { protocol, port, ..Address::default().at(ip) })
    }

    /// Decodes an address and a port, and leaves the protocol at zero.
    pub fn ip_and_port(&mut self) -> Option<Address> {
        let ip = self.ip()?;
        Some(Address { port: u16::from_be_bytes(self.field()?), ..Address::default().at(ip) })
    }

    pub fn tag(&mut self) -> Option<Tag> {
        self.field().map(u32::from_ne_bytes).map(Tag)
    }
}

/// An element in the form that the kernel takes.
pub struct Encoded {
    pub set: Set,
    pub family: Family,
    pub key: Words,
    pub extra: Extra,
}

pub enum Extra {
    None,
    Value(Words),
    /// In a set with concatenated keys, an interval is one element that also carries its last key.
    LastKey(Words),
    /// In a set with plain keys, an interval needs a second element, with the first key after the
    /// interval.
    EndsBefore(Words),
}

impl Element {
    pub fn encode(&self) -> Encoded {
        let (words, none) = (Words::default, Extra::None);
        let at = |set, ip, key, extra| Encoded { set, family: Family::of(ip), key, extra };
        let by_device = |set, key| Encoded { set, family: Family::V4, key, extra: Extra::None };
        match *self {
            Self::Frontend(f) => at(Set::Frontends, f.ip_addr(), Words::of(&f), none),
            Self::Untagged(f, tag) => {
                let map =
                    if f.has_scope(Scope::Outside) { Set::UntaggedOutside } else { Set::Untagged };
                at(map, f.ip_addr(), Words::of(&f), Extra::Value(words().number(tag.0)))
            }
            Self::SourceRange(f, range) => {
                let [first, last] =
                    [range.network(), range.broadcast()].map(|ip| Words::of(&f).ip(ip));
                at(Set::SourceRanges, f.ip_addr(), first, Extra::LastKey(last))
            }
            Self::Backend(id, b) => {
                let value = words().ip_and_port(&b);
                at(
                    Set::Backends,
                    b.ip_addr(),
                    words().number(Tag::backend(id).0),
                    Extra::Value(value),
                )
            }
            Self::Endpoint(b) => at(Set::Endpoints, b.ip_addr(), Words::of(&b), none),
            Self::ClusterIp(ip) => at(Set::ClusterIps, ip, words().ip(ip), none),
            Self::ForeignIp(ip) => at(Set::ForeignIps, ip, words().ip(ip), none),
            Self::ServiceRange(range) => {
                let end = following(range.broadcast())
                    .map_or(none, |ip| Extra::EndsBefore(words().ip(ip)));
                at(Set::ServiceRanges, range.addr(), words().ip(range.network()), end)
            }
            Self::HeldAddress(ip) => at(Set::HeldAddresses, ip, words().ip(ip), none),
            Self::PingTarget(ip, own) => {
                at(Set::PingTargets, ip, words().ip(ip), Extra::Value(words().ip(own)))
            }
            Self::Uplink(device) => by_device(Set::Uplinks, words().number(device)),
            Self::PodDevice(device) => {
                by_device(Set::PodDevices, words().number(device).number(device))
            }
            Self::Hairpin(ip) => at(Set::Hairpins, ip, words().ip(ip).ip(ip), none),
            Self::SingleHomed(ip, device) => {
                at(Set::SingleHomed, ip, words().ip(ip).number(device), none)
            }
        }
    }
}

fn following(ip: IpAddr) -> Option<IpAddr> {
    Some(match ip {
        IpAddr::V4(ip) => IpAddr::V4(ip.to_bits().checked_add(1)?.into()),
        IpAddr::V6(ip) => IpAddr::V6(ip.to_bits().checked_add(1)?.into()),
    })
}
