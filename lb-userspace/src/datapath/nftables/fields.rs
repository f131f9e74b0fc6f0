//! The address families and packet fields that both the rules and the keys of sets are made of.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Returns netfilter's number for the family.
    pub fn number(self) -> u8 {
        match self {
            Self::V4 => libc::NFPROTO_IPV4 as u8,
            Self::V6 => libc::NFPROTO_IPV6 as u8,
        }
    }

    pub fn loopback(self) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::LOCALHOST.into(),
            Self::V6 => Ipv6Addr::LOCALHOST.into(),
        }
    }

    pub fn address_length(self) -> u32 {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    /// Returns the name of this family's copy of a chain or a set, such as `frontends4`.
    pub fn name(self, stem: &str) -> String {
        format!("{stem}{}", if self == Self::V4 { 4 } else { 6 })
    }
}

/// A property of a packet or of its connection that a rule can read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Priority,
    Mark,
    Family,
    Protocol,
    InputDevice,
    OutputDevice,
    /// The kind of the input device, such as `veth`.
    InputDeviceKind,
    Source,
    Destination,
    HopLimit,
    SourcePort,
    DestinationPort,
    TcpFlags,
    ConnectionState,
    ConnectionStatus,
    /// The protocol according to conntrack. Some versions of `nft` cannot load a ruleset that looks
    /// up [`Self::Protocol`] in a set of intervals.
    ConnectionProtocol,
    /// The destination address before DNAT.
    OriginalDestination,
    OriginalPort,
    /// The type of the destination's route, such as `RTN_LOCAL`.
    DestinationType,
    /// Whether the host's socket for the packet is transparent. With no such socket, the rule ends.
    SocketIsTransparent,
}

impl Field {
    pub fn length(self, family: Family) -> u32 {
        match self {
            Self::Source | Self::Destination | Self::OriginalDestination => family.address_length(),
            Self::Family | Self::Protocol | Self::ConnectionProtocol | Self::TcpFlags => 1,
            Self::SocketIsTransparent | Self::HopLimit => 1,
            Self::SourcePort | Self::DestinationPort | Self::OriginalPort => 2,
            Self::InputDeviceKind => libc::IFNAMSIZ as u32,
            _ => 4,
        }
    }

    pub fn meta_key(self) -> Option<i32> {
        const INPUT_KIND: i32 = 26;
        Some(match self {
            Self::Priority => libc::NFT_META_PRIORITY,
            Self::Mark => libc::NFT_META_MARK,
            Self::Family => libc::NFT_META_NFPROTO,
            Self::Protocol => libc::NFT_META_L4PROTO,
            Self::InputDevice => libc::NFT_META_IIF,
            Self::OutputDevice => libc::NFT_META_OIF,
            Self::InputDeviceKind => INPUT_KIND,
            _ => return None,
        })
    }
}
