//! The address families and packet fields that both the rules and the keys of sets are made of.

use std::net::IpAddr;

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

    /// As netfilter numbers it.
    pub fn number(self) -> u8 {
        match self {
            Self::V4 => libc::NFPROTO_IPV4 as u8,
            Self::V6 => libc::NFPROTO_IPV6 as u8,
        }
    }

    pub fn address_length(self) -> u32 {
        match self {
            Self::V4 => 4,
            Self::V6 => 16,
        }
    }

    /// The name of a chain or a set that each family has one of.
    pub fn name(self, stem: &str) -> String {
        format!("{stem}{}", if self == Self::V4 { 4 } else { 6 })
    }
}

/// Something that a rule can read of a packet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Field {
    Priority,
    Mark,
    Family,
    Protocol,
    InputDevice,
    OutputDevice,
    /// Such as `veth`.
    InputDeviceKind,
    Source,
    Destination,
    SourcePort,
    DestinationPort,
    TcpFlags,
    ConnectionState,
    ConnectionStatus,
    /// Some versions of `nft` cannot load a set of intervals that is asked by [`Self::Protocol`].
    ConnectionProtocol,
    /// What the client has dialled.
    OriginalDestination,
    OriginalPort,
    /// What the routing table says of the destination, such as `RTN_LOCAL`.
    DestinationType,
}

impl Field {
    pub fn length(self, family: Family) -> u32 {
        match self {
            Self::Source | Self::Destination | Self::OriginalDestination => family.address_length(),
            Self::Family | Self::Protocol | Self::ConnectionProtocol | Self::TcpFlags => 1,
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
