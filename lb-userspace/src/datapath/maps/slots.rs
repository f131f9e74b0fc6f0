//! The slots of the `backends` map, each of which holds a backend or a source range.
//!
//! A frontend's set has its backends first, then its source ranges, and then its draining backends.
//! Only this file knows how a source range is encoded, in a slot and in the `source_ranges` trie.

use std::{
    io,
    net::{IpAddr, Ipv6Addr},
};

use aya::maps::{self, HashMap, LpmTrie, MapData, lpm_trie::Key};
use ipnet::IpNet;
use lb_common::{Address, Ip, RangeKey, SetId, SlotKey};

use super::access::{Map, WriteMap, found, hash_map, into_io};

/// The length of the prefix `::ffff:0:0/96`, which holds the IPv4-mapped addresses.
const MAPPED_PREFIX_LEN: u16 = 96;

/// One of a Service's `loadBalancerSourceRanges`.
///
/// Like every address in the maps it is kept in IPv6 form, so `10.1.0.0/16` and
/// `::ffff:10.1.0.0/112` are the same range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceRange {
    ip: Ip,
    /// The length of the prefix, counted over all 128 bits.
    prefix_len: u16,
}

impl From<IpNet> for SourceRange {
    fn from(net: IpNet) -> Self {
        let (ip, skipped_bits) = match net.addr() {
            IpAddr::V4(ip) => (ip.to_ipv6_mapped(), MAPPED_PREFIX_LEN),
            IpAddr::V6(ip) => (ip, 0),
        };
        Self { ip: ip.octets(), prefix_len: skipped_bits + u16::from(net.prefix_len()) }
    }
}

impl SourceRange {
    /// Converts the range to its own address family. Returns `None` for a mapped address whose
    /// prefix is too short for an IPv4 range.
    pub fn to_net(self) -> Option<IpNet> {
        let ip = Ipv6Addr::from(self.ip).to_canonical();
        let skipped_bits = if ip.is_ipv4() { MAPPED_PREFIX_LEN } else { 0 };
        IpNet::new(ip, self.prefix_len.checked_sub(skipped_bits)? as u8).ok()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Backend(Address),
    SourceRange(SourceRange),
}

impl Slot {
    pub fn backend(self) -> Option<Address> {
        if let Self::Backend(backend) = self { Some(backend) } else { None }
    }

    pub fn source_range(self) -> Option<SourceRange> {
        if let Self::SourceRange(range) = self { Some(range) } else { None }
    }

    /// The map's values are declared as addresses. A source range is stored in the same 20 bytes,
    /// with the protocol 0 and with the length of its prefix in place of the port.
    fn encode(self) -> Address {
        match self {
            Self::Backend(backend) => backend,
            Self::SourceRange(SourceRange { ip, prefix_len }) => {
                Address { ip, port: prefix_len, ..Address::default() }
            }
        }
    }

    fn decode(stored: Address) -> Self {
        match stored.protocol {
            0 => Self::SourceRange(SourceRange { ip: stored.ip, prefix_len: stored.port }),
            _ => Self::Backend(stored),
        }
    }
}

/// Reads a set's slots from `first` up to the first one that is missing. That is the only way to
/// find the draining backends, since the frontend's entry does not count them.
pub fn slots_from(
    backends: &dyn Map<SlotKey, Slot>,
    set: SetId,
    first: u32,
) -> impl Iterator<Item = io::Result<Slot>> {
    (first..).map_while(move |slot| backends.get(&SlotKey { set, slot }).transpose())
}

/// The `backends` map.
pub struct Slots(HashMap<MapData, SlotKey, Address>);

impl Slots {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        hash_map(map).map(Self)
    }
}

impl Map<SlotKey, Slot> for Slots {
    fn get(&self, key: &SlotKey) -> io::Result<Option<Slot>> {
        Ok(Map::get(&self.0, key)?.map(Slot::decode))
    }

    fn keys(&self) -> Box<dyn Iterator<Item = io::Result<SlotKey>> + '_> {
        Map::keys(&self.0)
    }
}

impl WriteMap<SlotKey, Slot> for Slots {
    fn put(&mut self, key: &SlotKey, slot: &Slot) -> io::Result<()> {
        self.0.put(key, &slot.encode())
    }

    fn delete(&mut self, key: &SlotKey) -> io::Result<()> {
        self.0.delete(key)
    }
}

/// The `source_ranges` trie, in which TC looks up a client's address.
pub struct RangeTrie(LpmTrie<MapData, RangeKey, u32>);

impl RangeTrie {
    pub fn new(map: MapData) -> anyhow::Result<Self> {
        Ok(Self(maps::Map::LpmTrie(map).try_into()?))
    }
}

impl WriteMap<(SetId, SourceRange), u32> for RangeTrie {
    fn put(&mut self, key: &(SetId, SourceRange), slot: &u32) -> io::Result<()> {
        self.0.insert(&trie_key(key), slot, 0).map_err(into_io)
    }

    fn delete(&mut self, key: &(SetId, SourceRange)) -> io::Result<()> {
        found(self.0.remove(&trie_key(key))).map(drop)
    }
}

fn trie_key(&(set, range): &(SetId, SourceRange)) -> Key<RangeKey> {
    Key::new(RangeKey::SET_BITS + u32::from(range.prefix_len), RangeKey { set, client: range.ip })
}

#[cfg(test)]
mod tests {
    use lb_common::Protocol;

    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    #[test]
    fn every_slot_is_read_back_as_it_was_written() {
        let ranges = [
            "10.1.0.0/16",
            "0.0.0.0/0",
            "::/0",
            "fd00::1/128",
            "::ffff:10.1.0.0/112",
            "::ffff:0:0/80",
        ];
        let ranges = ranges.map(|text| Slot::SourceRange(net(text).into()));
        let backend = Slot::Backend(Address::new([10, 244, 0, 1].into(), 112, Protocol::Udp));
        for slot in ranges.into_iter().chain([backend]) {
            assert_eq!(Slot::decode(slot.encode()), slot);
        }
    }

    #[test]
    fn a_source_range_is_stored_in_the_format_of_pinned_maps() {
        let stored = Slot::SourceRange(net("10.1.0.0/16").into()).encode();
        let ip = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 10, 1, 0, 0];
        assert_eq!(stored, Address { ip, port: 112, protocol: 0, scope: 0 });
    }

    #[test]
    fn a_mapped_range_converts_to_ipv4_if_its_prefix_is_long_enough() {
        let convert = |text| SourceRange::from(net(text)).to_net();
        assert_eq!(convert("::ffff:10.1.0.0/112"), Some(net("10.1.0.0/16")));
        assert_eq!(convert("fd00::/64"), Some(net("fd00::/64")));
        assert_eq!(convert("::ffff:0:0/80"), None);
    }
}
